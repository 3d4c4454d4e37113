//! Comparing the results and the times of the four ways to run the models.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use serde_json::{Value, json};

use crate::Size;
use crate::embed::Embedder;
use crate::measure::{Round, Row};
use crate::worker::{Outcome, Runner, describe_gpu};

const MODES: [&str; 4] = ["cudarc", "cudarc_tuned", "cudrive", "cudrive_cached"];
/// The embeddings' elements are about 0.2 in size, and the CPU adds in another order.
const ROUNDING: f32 = 1e-4;
/// The default of `GraphCacheOptions::limit`.
const CACHE_LIMIT: usize = 256 << 20;

struct Worker {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    fn start(program: &Path, mode: &str, model: &Path, size: Size) -> Result<RefCell<Self>> {
        let mut command = Command::new(program);
        command.args(["serve", mode]).arg(model).args((size == Size::Small).then_some("small"));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {program:?}"))?;
        let answers = BufReader::new(process.stdout.take().context("the worker has no output")?);
        Ok(RefCell::new(Self { process, answers }))
    }

    fn run(&mut self, model: &str) -> Result<Outcome> {
        writeln!(self.process.stdin.as_mut().context("the worker has no input")?, "{model}")?;
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "the worker has ended");
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        _ = self.process.wait();
    }
}

pub fn run(cudarc_build: &Path, model: &Path, out: &Path, size: Size) -> Result<()> {
    let ((device, driver), own_build) = (describe_gpu()?, std::env::current_exe()?);
    ensure!(size == Size::Small || !device.contains("emulator"), "the benchmark needs a real GPU");
    let start = |mode: &&str| {
        Worker::start(
            if mode.starts_with("cudarc") { cudarc_build } else { &own_build },
            mode,
            model,
            size,
        )
    };
    let workers = MODES.iter().map(start).collect::<Result<Vec<_>>>()?;
    let run_each = |model| {
        let run = |(worker, mode): (&RefCell<Worker>, &str)| {
            worker.borrow_mut().run(model).with_context(|| format!("{mode} cannot {model}"))
        };
        workers.iter().zip(MODES).map(run).collect::<Result<Vec<_>>>()
    };
    let (decoded, embedded) = (run_each("decode")?, run_each("embed")?);

    println!("{device}, CUDA {driver}. Medians in µs, ± half the distance between the quartiles.");
    let mut rows = Vec::new();
    for (model, first) in [("decode", &decoded), ("embed", &embedded)] {
        let contenders = workers.iter().zip(MODES).zip(first).map(|((worker, mode), first)| {
            let round = move |_| {
                let outcome = worker.borrow_mut().run(model)?;
                ensure!(
                    outcome.values == first.values,
                    "the results differ from those of the first run"
                );
                Ok(outcome.micros)
            };
            (mode, Some(Box::new(round) as Round<'_>))
        });
        let Row { times, .. } =
            Row::measure(model, if size == Size::Full { 9 } else { 1 }, contenders.collect())?;
        for (suffix, own) in [("eager", times[2].1), ("cached", times[3].1)] {
            rows.push(
                Row {
                    name: format!("{model}_{suffix}"),
                    times: vec![times[0], times[1], ("cudrive", own)],
                }
                .to_json(),
            );
        }
    }
    let last = run_each("embed")?;
    let (direct, cached) = (&last[2], &last[3]);
    println!("{}", cached.cache.1);
    let memory = json!({ "direct": direct.peak_bytes, "cached": cached.peak_bytes, "graphs": cached.cache.0 });
    let first_runs = [&decoded, &embedded]
        .map(|all| Value::from_iter(MODES.into_iter().zip(all.iter().map(|one| one.micros))));
    let report = json!({
        "device": device,
        "driver": driver,
        "rows": rows,
        "first_runs": { "decode": first_runs[0], "embed": first_runs[1] },
        "peak_bytes": memory,
    });
    std::fs::create_dir_all(out)?;
    std::fs::write(out.join("candle.json"), format!("{report:#}\n"))?;

    check_decoded(&decoded)?;
    check_embedded(&embedded, model, size)?;
    ensure!(cached.cache.0 > 0, "the cache has made no graph");
    ensure!(
        10 * cached.peak_bytes <= 11 * direct.peak_bytes && cached.cache.0 <= CACHE_LIMIT,
        "the cache takes too much memory: {memory}"
    );
    println!("All results agree. Peak bytes: {memory}");
    Ok(())
}

fn check_decoded(outcomes: &[Outcome]) -> Result<()> {
    let expected = &outcomes[0].tokens;
    let different = BTreeSet::from_iter(expected).len();
    ensure!(
        4 * different > expected.len().min(40),
        "the model repeats {different} tokens, so agreeing shows little"
    );
    for (outcome, mode) in outcomes.iter().zip(MODES) {
        ensure!(
            outcome.tokens == *expected,
            "{mode} decodes {:?}, and cudarc {expected:?}",
            outcome.tokens
        );
    }
    ensure!(outcomes[2].values == outcomes[3].values, "the cache changes the logits");
    Ok(())
}

fn check_embedded(outcomes: &[Outcome], model: &Path, size: Size) -> Result<()> {
    let cpu = Runner { device: Device::Cpu, is_cached: false };
    let expected = Embedder::new(&cpu.device, model, size)?.run(&cpu)?.values;
    for (outcome, mode) in outcomes.iter().zip(MODES) {
        let errors = outcome
            .values
            .iter()
            .zip(&expected)
            .map(|(&a, &b)| (f32::from_bits(a) - f32::from_bits(b)).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
        println!("{mode} embeds within {worst:e} of the CPU");
        ensure!(
            outcome.values.len() == expected.len() && worst <= ROUNDING,
            "{mode} differs from the CPU"
        );
    }
    ensure!(outcomes[2].values == outcomes[3].values, "the cache changes the embeddings");
    Ok(())
}
