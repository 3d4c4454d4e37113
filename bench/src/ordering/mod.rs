//! Rows that compare automatic ordering with raw calls whose events are placed by hand.

mod crowds;
mod pipelines;
mod shapes;
mod views;

use anyhow::Result;

use self::crowds::Memory;
use self::pipelines::{Pipeline, Slots};
use crate::Table;
use crate::api::{Cudrive, Raw};
use crate::measure::Round;

/// Divides every size and count, so that the emulator can run the rows.
#[derive(Clone, Copy)]
pub struct Size {
    pub divisor: usize,
}

impl Size {
    pub const FULL: Self = Self { divisor: 1 };

    fn of(self, full: usize) -> usize {
        full.div_ceil(self.divisor)
    }
}

const SCALES: [(&str, usize); 2] = [("", 1), ("_10x", 10)];
const STREAM_COUNTS: [usize; 3] = [100, 1000, 3000];
const VIEW_COUNTS: [usize; 3] = [1000, 10_000, 50_000];

pub fn add_rows(table: &mut Table, raw: &Raw, cudrive: &Cudrive, size: Size) -> Result<()> {
    macro_rules! add {
        ($name:literal, $rounds:literal, $row:path $(, $arg:expr)*) => {
            table.add(&format!($name), size.of($rounds), || {
                Ok(vec![("raw", Some($row(raw $(, $arg)*)?)), ("cudrive", Some($row(cudrive $(, $arg)*)?))])
            })?
        };
    }
    let enter = &|| raw.enter();
    for (suffix, scale) in SCALES {
        let len = size.of(size.of(scale << 20));

        let steps =
            if size.divisor == 1 { pipelines::steps_as_long_as_a_copy(raw, len)? } else { 1 };
        for (form, slots) in
            [("buffers", Slots::Buffers), ("halves", Slots::Halves), ("fresh", Slots::Fresh)]
        {
            for streams in [2, 3] {
                let pipeline = Pipeline { len, steps, slots, downloads: streams == 3 };
                add!("order_pipeline_{form}_{streams}{suffix}", 31, pipelines::pipeline, pipeline);
            }
        }
        let (layers, steps) = (size.of(80 * scale), size.of(1200) as u32);
        add!("order_pages_4_streams{suffix}", 41, views::pages_on_streams, layers, steps);
        add!("order_pages_8_graphs{suffix}", 41, views::pages_in_graphs, layers, steps);
        add!(
            "order_views_8_threads{suffix}",
            41,
            views::views_on_threads,
            enter,
            8,
            size.of(20 * scale),
            size.of(200)
        );
        add!("order_shared_weights{suffix}", 21, views::shared_weights, size.of(10_000 * scale));
    }
    add!(
        "order_views_40_threads",
        41,
        views::views_on_threads,
        enter,
        size.of(40),
        size.of(20),
        size.of(200)
    );
    for count in STREAM_COUNTS {
        add!("order_readers_{count}", 11, crowds::write_after_readers, size.of(count));
        add!("order_fork_join_{count}", 11, crowds::fork_and_join, size.of(count), Memory::Pool);
        add!(
            "order_fork_join_plain_{count}",
            11,
            crowds::fork_and_join,
            size.of(count),
            Memory::Plain
        );
        add!(
            "order_small_uploads_{count}",
            11,
            crowds::small_uploads,
            size.of(count),
            size.of(size.of(2_000_000)) as u32
        );
    }
    for count in VIEW_COUNTS {
        add!("order_views_{count}", 11, crowds::interleaved_views, size.of(count));
        let declared =
            || Ok(vec![("cudrive", Some(crowds::declared_views(cudrive, size.of(count))?))]);
        table.add(&format!("order_declared_views_{count}"), size.of(11), declared)?;
    }
    shapes::add_rows(table, cudrive, size)
}

/// The rows whose cost is on the host, for a driver that does nothing.
pub fn own_rounds<'a>(
    api: &'a Cudrive,
    wants: &dyn Fn(&str) -> bool,
) -> Result<Vec<(String, Round<'a>)>> {
    type Make = fn(&Cudrive, usize) -> Result<Round<'_>>;
    let kinds: [(&str, &[usize], Make); 6] = [
        ("pages", &[80, 800], |api, layers| views::pages_on_streams(api, layers, 1)),
        ("shared_weights", &[10_000, 100_000], views::shared_weights),
        ("readers", &STREAM_COUNTS, crowds::write_after_readers),
        ("fork_join", &STREAM_COUNTS, |api, count| crowds::fork_and_join(api, count, Memory::Pool)),
        ("views", &VIEW_COUNTS, crowds::interleaved_views),
        ("declared_views", &VIEW_COUNTS, crowds::declared_views),
    ];
    let rows = kinds.into_iter().flat_map(|(name, counts, make)| {
        counts.iter().map(move |&count| (format!("own_{name}_{count}"), count, make))
    });
    rows.filter(|row| wants(&row.0))
        .map(|(name, count, make)| Ok((name, make(api, count)?)))
        .collect()
}
