//! Graphs of tiny kernels that are hard on `parallelize`, beside the same graphs as captured.

use anyhow::{Result, ensure};
use cudrive::{DeviceSlice, Graph, Stream};

use super::{SCALES, Size};
use crate::Table;
use crate::api::{Api, Cudrive, Parts};
use crate::measure::{Round, time};

/// Launches kernel number `node`. The buffer has two words for each node, and two more.
type Shape = fn(&Cudrive, &Stream, &DeviceSlice<f32>, usize) -> Result<()>;

const SHAPES: [(&str, Shape); 4] = [
    ("independent", |api, stream, words, node| api.churn_part(stream, (words, node..node + 1), 1)),
    // Every second kernel appends a word, and the next one reads all words so far.
    ("append", |api, stream, words, node| match (node % 2, node / 2, words.len() / 2) {
        (0, step, _) => api.churn_part(stream, (words, step..step + 1), 1),
        (_, step, outputs) => {
            api.double(stream, (words, 0..step + 1), (words, outputs + step..outputs + step + 1))
        }
    }),
    // Two independent kernels, and then one that follows both.
    ("diamonds", |api, stream, words, node| {
        api.churn_part(stream, (words, [0..1, 1..2, 0..2][node % 3].clone()), 1)
    }),
    // Each kernel follows two of the 8 in the layer before.
    ("mesh", |api, stream, words, node| {
        let (from, to) = (node / 8 % 2 * 9 + node % 8, (node / 8 + 1) % 2 * 9 + node % 8);
        api.double(stream, (words, from..from + 2), (words, to..to + 1))
    }),
];

pub fn add_rows(table: &mut Table, api: &Cudrive, size: Size) -> Result<()> {
    for ((suffix, scale), (name, shape)) in
        SCALES.into_iter().flat_map(|scale| SHAPES.map(|shape| (scale, shape)))
    {
        let nodes = size.of(1000 * scale).max(16);
        let rows: [(&str, usize, MakeRound); 2] =
            [("replay", 31, replay), ("instantiate", 5, instantiate)];
        for (verb, rounds, round) in rows {
            table.add(&format!("shape_{name}_{verb}{suffix}"), size.of(rounds), || {
                let round = |is_parallel| {
                    Ok::<_, anyhow::Error>(Some(round(
                        api,
                        Captured::new(api, shape, nodes, is_parallel)?,
                    )?))
                };
                Ok(vec![("as_captured", round(false)?), ("cudrive", round(true)?)])
            })?;
        }
    }
    Ok(())
}

type MakeRound = for<'a> fn(&'a Cudrive, Captured) -> Result<Round<'a>>;

struct Captured {
    graph: Graph,
    words: DeviceSlice<f32>,
    /// The bits that the kernels give when they are launched one by one.
    expected: Vec<u32>,
}

impl Captured {
    fn new(api: &Cudrive, shape: Shape, nodes: usize, is_parallel: bool) -> Result<Self> {
        let stream = api.stream()?;
        let [direct, words] =
            [api.filled(&stream, 1.0, 2 * nodes + 2)?, api.filled(&stream, 1.0, 2 * nodes + 2)?];
        let issue = |words| (0..nodes).try_for_each(|node| shape(api, &stream, words, node));
        issue(&direct)?;
        let graph = stream.capture(|| issue(&words))?;
        if is_parallel {
            // SAFETY: both kernels touch only their arguments.
            unsafe { graph.parallelize() }?;
        }
        Ok(Self { graph, expected: stream.download(&direct.cast()?)?, words })
    }
}

/// One replay to completion.
fn replay(api: &Cudrive, Captured { graph, words, expected }: Captured) -> Result<Round<'_>> {
    let (stream, mut exec) = (api.stream()?, graph.instantiate()?);
    Ok(Box::new(move |check| {
        let time = time(|| {
            // SAFETY: the executable owns the buffer.
            unsafe { api.replay(&stream, &mut exec) }.and_then(|()| api.synchronize(&stream))
        })?;
        ensure!(
            !check || stream.download(&words.cast::<u32>()?)? == expected,
            "the result is wrong"
        );
        Ok(time)
    }))
}

/// The time for each node.
fn instantiate(_: &Cudrive, Captured { graph, words, .. }: Captured) -> Result<Round<'_>> {
    let nodes = words.len() / 2 - 1;
    Ok(Box::new(move |_| {
        let mut exec = None;
        Ok(time(|| {
            exec = Some(graph.instantiate()?);
            Ok(())
        })? / nodes as f64)
    }))
}
