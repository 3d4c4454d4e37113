//! Times the same work through the raw driver, cudarc and cudrive.
//!
//! `bench OUTDIR [PREFIX...]` runs the rows whose names start so, or all. `bench --own [PREFIX...]` runs those
//! that need no GPU, and `bench --emulator` times the emulator.

mod api;
mod bindings;
mod copies;
mod emulator;
mod graphs;
mod launches;
mod measure;
mod ordering;
mod overhead;
mod pipeline;
mod plot;
mod steps;
mod weights;

use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::api::{Cudarc, Cudrive, Raw};
use crate::copies::Direction;
use crate::graphs::Kernels;
use crate::measure::{Round, Row};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
/// Powers of two, close together where cudrive changes its method.
const COPY_SIZES: [u32; 18] =
    [6, 9, 12, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 28, 30, 32];
const DIRECTIONS: [(&str, Direction); 2] =
    [("up", Direction::Upload), ("down", Direction::Download)];

type Contenders<'a> = Vec<(&'static str, Option<Round<'a>>)>;

struct Apis {
    raw: Raw,
    cudarc: Cudarc,
    untracked: Cudarc,
    cudrive: Cudrive,
}

/// The rounds that `$row` makes for each API, with `$raw` in the driver's place if it is given.
macro_rules! all {
    ($apis:ident, $row:path $(, $arg:expr)*) => { all!($apis with &$apis.raw, $row $(, $arg)*) };
    ($apis:ident with $raw:expr, $row:path $(, $arg:expr)*) => {
        || Ok(vec![
            ("raw", $row($raw $(, $arg)*)?),
            ("cudarc", $row(&$apis.cudarc $(, $arg)*)?),
            ("cudarc_untracked", $row(&$apis.untracked $(, $arg)*)?),
            ("cudrive", $row(&$apis.cudrive $(, $arg)*)?),
        ])
    };
}

struct Table {
    prefixes: Vec<String>,
    rows: Vec<Row>,
}

impl Table {
    fn wants(&self, name: &str) -> bool {
        self.prefixes.is_empty() || self.prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    fn add<'a>(
        &mut self,
        name: &str,
        rounds: usize,
        contenders: impl FnOnce() -> Result<Contenders<'a>>,
    ) -> Result<()> {
        if self.wants(name) {
            self.rows.push(Row::measure(name, rounds, contenders()?)?);
        }
        Ok(())
    }

    fn add_calls(&mut self, apis: &Apis) -> Result<()> {
        let (raw, mut pushing) = (&apis.raw, apis.raw.clone());
        pushing.pushes_context = true;
        self.add("launch", 601, all!(apis, launches::launch))?;
        self.add(
            "launch_no_context",
            201,
            all!(apis with &pushing, launches::launch_with_no_context, raw),
        )?;
        self.add("tensor_op", 301, all!(apis, launches::allocate_and_launch, 256, false))?;
        self.add("tensor_op_args", 301, all!(apis, launches::allocate_and_launch_lists))?;
        self.add("step_256m", 61, all!(apis, launches::allocate_and_launch, 256 * MIB / 4, true))?;
        self.add("launch_8_threads", 41, all!(apis, launches::launch_on_threads, raw))?;
        self.add("replay_200", 501, all!(apis, graphs::replay, Kernels::TINY, false))?;
        self.add("pipeline", 61, all!(apis, pipeline::pipeline, true))?;
        self.add("pipeline_no_events", 61, all!(apis, pipeline::pipeline, false))?;
        self.add("graph_parallel", 101, all!(apis, graphs::replay, Kernels::NARROW, true))?;
        self.add("graph_parallel_tiny", 301, all!(apis, graphs::replay, Kernels::TINY, true))?;
        self.add("graph_parallel_full", 41, all!(apis, graphs::replay, Kernels::FILLING, true))?;
        [1000, 10_000, 100_000].into_iter().try_for_each(|nodes| {
            let round = || Ok(vec![("cudrive", Some(graphs::parallelize(&apis.cudrive, nodes)?))]);
            self.add(&format!("parallelize_{nodes}"), 3, round)
        })
    }

    fn add_steps(&mut self, apis: &Apis) -> Result<()> {
        steps::ROWS.into_iter().try_for_each(|(name, kind, operations)| {
            self.add(name, if operations > 1000 { 41 } else { 301 }, || {
                let has_products = kind == steps::Kind::Cublas;
                let cached = |captures| steps::cached(&apis.cudrive, kind, operations, captures);
                let mut all = vec![
                    ("raw", steps::direct(&apis.raw, kind, operations)?),
                    ("cudarc", steps::direct(&apis.cudarc, kind, operations)?),
                    ("cudarc_untracked", steps::direct(&apis.untracked, kind, operations)?),
                    ("cudrive", cached(has_products)?),
                    ("cudrive_direct", steps::direct(&apis.cudrive, kind, operations)?),
                    ("replay", steps::replayed(&apis.cudrive, kind, operations)?),
                ];
                if has_products {
                    all.push(("cudrive_uncaptured", cached(false)?));
                }
                Ok(all)
            })
        })
    }

    fn add_copies(&mut self, apis: &Apis) -> Result<()> {
        let data = std::cell::LazyCell::new(|| copies::pattern(4 * GIB));
        let first = |bytes: usize| &data[..bytes / 4];
        self.add("upload_64m", 21, all!(apis, copies::plain, Direction::Upload, first(64 * MIB)))?;
        self.add("upload_1g", 3, all!(apis, copies::plain, Direction::Upload, first(GIB)))?;
        self.add("download_1g", 3, all!(apis, copies::download_into_new_vec, first(GIB)))?;
        for threads in [1, 2, 4, 8, 16, 12] {
            apis.cudrive
                .ctx
                .set_staging_threads(NonZeroUsize::new(threads).expect("it is not zero"));
            let round = || {
                Ok(vec![(
                    "cudrive",
                    copies::plain(&apis.cudrive, Direction::Upload, first(GIB / 2))?,
                )])
            };
            self.add(&format!("threads_{threads}_up_512m"), 3, round)?;
        }
        self.add_copy_sizes(apis, "copy", &first, 4 * GIB, 256 * MIB)?;
        // That is what a process that started on two cores would choose.
        apis.cudrive.ctx.set_staging_threads(NonZeroUsize::new(2).expect("it is not zero"));
        copies::on_two_cores(|| self.add_copy_sizes(apis, "two_cores", &first, 256 * MIB, 0))
    }

    fn add_copy_sizes<'a>(
        &mut self,
        apis: &'a Apis,
        prefix: &str,
        first: &dyn Fn(usize) -> &'a [f32],
        most: usize,
        most_pinned: usize,
    ) -> Result<()> {
        for bytes in COPY_SIZES.map(|power| 1 << power).into_iter().filter(|&bytes| bytes <= most) {
            for (name, direction) in DIRECTIONS {
                let name = format!("{prefix}_{name}_{}", plot::size_name(bytes));
                self.add(&name, (256 * MIB / bytes).clamp(2, 100) + 1, || {
                    let pinned = (bytes <= most_pinned)
                        .then(|| copies::pinned(&apis.raw, direction, first(bytes)));
                    Ok(vec![
                        ("raw", copies::plain(&apis.raw, direction, first(bytes))?),
                        ("cudrive", copies::plain(&apis.cudrive, direction, first(bytes))?),
                        ("pinned", pinned.transpose()?),
                    ])
                })?;
            }
        }
        Ok(())
    }

    fn draw(&self, path: &Path) -> Result<()> {
        let panel = |direction| {
            let find = |bytes: usize| {
                let name = format!("copy_{direction}_{}", plot::size_name(bytes));
                Some((bytes, self.rows.iter().find(|row| row.name == name)?))
            };
            COPY_SIZES.into_iter().filter_map(|power| find(1 << power)).collect()
        };
        plot::draw(path, [("Upload", panel("up")), ("Download", panel("down"))])
    }
}

/// They need a driver of their own, and so a process. It prints its table, and then its rows as JSON.
fn own_rows() -> Result<Value> {
    let output =
        Command::new(std::env::current_exe()?).arg("--own").stderr(Stdio::inherit()).output()?;
    let text = String::from_utf8(output.stdout)?;
    let (table, rows) = text
        .trim_end()
        .rsplit_once('\n')
        .filter(|_| output.status.success())
        .context("`bench --own` failed")?;
    println!("{table}");
    Ok(serde_json::from_str(rows)?)
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (dir, prefixes) = match &args[..] {
        [flag, prefixes @ ..] if flag == "--own" => {
            let table = Table { prefixes: prefixes.to_vec(), rows: Vec::new() };
            println!(
                "{}",
                Value::from_iter(
                    overhead::rows(&|name| table.wants(name))?.iter().map(Row::to_json)
                )
            );
            return Ok(());
        }
        [flag] if flag == "--emulator" => return emulator::rows(),
        [dir, prefixes @ ..] if !dir.starts_with('-') => (Path::new(dir), prefixes.to_vec()),
        _ => bail!("usage: bench OUTDIR [PREFIX...], bench --own [PREFIX...], or bench --emulator"),
    };
    std::fs::create_dir_all(dir).with_context(|| format!("cannot make {dir:?}"))?;
    let cudrive = Cudrive::new()?;
    let (device, driver) = (cudrive.ctx.device().name()?, cudrive::driver_version()?.to_string());
    ensure!(!device.contains("emulator"), "the benchmark needs a real GPU");
    // cudarc leaves the context current on this thread.
    let (cudarc, untracked) = (Cudarc::new(true)?, Cudarc::new(false)?);
    let apis = Apis { raw: Raw::new(cudrive.ctx.as_raw())?, cudarc, untracked, cudrive };

    println!("{device}, CUDA {driver}. Medians in µs, ± half the distance between the quartiles.");
    let mut table = Table { prefixes, rows: Vec::new() };
    let own = if table.wants("own") { own_rows()? } else { json!([]) };
    table.add_calls(&apis)?;
    table.add_steps(&apis)?;
    weights::add_rows(&mut table, &apis.raw, &apis.cudrive, 2 * GIB)?;
    table.add_copies(&apis)?;
    // These come last. Once thousands of streams have followed a pool's work, every wait in the process is slower.
    ordering::add_rows(&mut table, &apis.raw, &apis.cudrive, ordering::Size::FULL)?;
    table.draw(&dir.join("copies.svg"))?;
    let rows = Value::from_iter(table.rows.iter().map(Row::to_json));
    let report = json!({ "device": device, "driver": driver, "rows": rows, "own": own });
    Ok(std::fs::write(dir.join("bench.json"), format!("{report:#}\n"))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The emulator would report a race if an event that the raw rows place by hand were missing.
    #[test]
    fn small_rows_give_the_right_results_with_no_race() -> Result<()> {
        cudrive_emulator::install()?;
        let cudrive = Cudrive::new()?;
        let _current = cudrive.ctx.enter()?;
        let raw = Raw::new(cudrive.ctx.as_raw())?;
        let mut table = Table { prefixes: Vec::new(), rows: Vec::new() };
        ordering::add_rows(&mut table, &raw, &cudrive, ordering::Size { divisor: 200 })?;
        weights::add_rows(&mut table, &raw, &cudrive, MIB)?;
        table.add("tensor_op_args", 1, || {
            Ok(vec![
                ("raw", launches::allocate_and_launch_lists(&raw)?),
                ("cudrive", launches::allocate_and_launch_lists(&cudrive)?),
            ])
        })?;
        for kind in [steps::Kind::Changing, steps::Kind::Shapes, steps::Kind::Unique] {
            table.add("step", 1, || {
                Ok(vec![
                    ("raw", steps::direct(&raw, kind, 6)?),
                    ("cudrive", steps::cached(&cudrive, kind, 6, false)?),
                    ("replay", steps::replayed(&cudrive, kind, 6)?),
                ])
            })?;
        }
        assert!(table.rows.len() > 40 && cudrive_emulator::take_reports().is_empty());
        Ok(())
    }
}
