//! Streams, graphs and threads that share one buffer, or many, and never conflict.

use anyhow::{Result, ensure};

use crate::api::Parts;
use crate::graphs::churned;
use crate::launches::time_on_threads;
use crate::measure::{Round, time};

const PAGE: usize = 256;

/// A `[layer][sequence]` cache. The fields are in the order in which they must be dropped.
struct Cache<A: Parts> {
    pages: A::Buffer,
    streams: Vec<A::Stream>,
    layers: usize,
}

impl<A: Parts> Cache<A> {
    /// With a stream for each sequence.
    fn new(api: &A, layers: usize, sequences: usize) -> Result<Self> {
        let streams = api.streams(sequences)?;
        Ok(Self {
            pages: api.filled(&streams[0], 0.0, layers * sequences * PAGE)?,
            streams,
            layers,
        })
    }

    fn update(&self, api: &A, layer: usize, sequence: usize, steps: u32) -> Result<()> {
        let start = (layer * self.streams.len() + sequence) * PAGE;
        api.churn_part(&self.streams[sequence], (&self.pages, start..start + PAGE), steps)
    }

    fn wait(&self, api: &A) -> Result<()> {
        self.streams.iter().try_for_each(|stream| api.synchronize(stream))
    }

    fn check(&self, api: &A, steps: u32) -> Result<()> {
        let (found, expected) =
            (api.download(&self.streams[0], &self.pages)?, churned(steps as usize));
        ensure!(found.iter().all(|value| value.to_bits() == expected), "a page is wrong");
        Ok(())
    }
}

/// One step of 4 sequences, to completion.
pub fn pages_on_streams<A: Parts>(api: &A, layers: usize, steps: u32) -> Result<Round<'_>> {
    const SEQUENCES: usize = 4;
    let cache = Cache::new(api, layers, SEQUENCES)?;
    Ok(Box::new(move |check| {
        let update = |page| cache.update(api, page / SEQUENCES, page % SEQUENCES, steps);
        let time = time(|| {
            (0..cache.layers * SEQUENCES).try_for_each(update).and_then(|()| cache.wait(api))
        })?;
        if check { cache.check(api, steps) } else { Ok(()) }.map(|()| time)
    }))
}

/// One step of 8 sequences, each a graph, to completion.
pub fn pages_in_graphs<A: Parts>(api: &A, layers: usize, steps: u32) -> Result<Round<'_>> {
    let cache = Cache::new(api, layers, 8)?;
    let capture = |(sequence, stream)| {
        api.capture(stream, false, || {
            (0..layers).try_for_each(|layer| cache.update(api, layer, sequence, steps))
        })
    };
    let mut all =
        (cache.streams.iter().enumerate().map(capture).collect::<Result<Vec<_>>>()?, cache);
    Ok(Box::new(move |check| {
        let (execs, cache) = &mut all;
        // SAFETY: this closure owns the cache.
        let replay = |(exec, stream)| unsafe { api.replay(stream, exec) };
        let time = time(|| {
            execs.iter_mut().zip(&cache.streams).try_for_each(replay).and_then(|()| cache.wait(api))
        })?;
        if check { cache.check(api, steps) } else { Ok(()) }.map(|()| time)
    }))
}

/// The host's time for a launch. Each thread has a stream, and goes round its own `views` of one buffer.
pub fn views_on_threads<'a, A: Parts>(
    api: &'a A,
    enter: &'a (dyn Fn() -> Result<()> + Sync),
    threads: usize,
    views: usize,
    calls: usize,
) -> Result<Round<'a>> {
    let cache = Cache::new(api, views, threads)?;
    Ok(Box::new(move |check| {
        if check {
            (0..views * threads)
                .try_for_each(|page| cache.update(api, page / threads, page % threads, 1))?;
            cache.wait(api).and_then(|()| cache.check(api, 1))?;
        }
        let launch = |thread: &mut usize, call| cache.update(api, call % views, *thread, 1);
        let time = time_on_threads(enter, &mut Vec::from_iter(0..threads), calls, launch)?;
        cache.wait(api).map(|()| time)
    }))
}

/// The host's time for a replay, for each weight. Two graphs read the same weights, each on its own stream.
pub fn shared_weights<A: Parts>(api: &A, count: usize) -> Result<Round<'_>> {
    let streams = api.streams(2)?;
    let weight = |_| api.filled(&streams[0], 1.0, 1);
    let weights = (0..count.next_multiple_of(2)).map(weight).collect::<Result<Vec<_>>>()?;
    let mut sums = [api.filled(&streams[0], 0.0, 1)?, api.filled(&streams[1], 0.0, 1)?];
    let capture = |(stream, sum): (_, &mut _)| {
        // SAFETY: each has one element, and nothing writes the weights any more.
        let add = |pair: &[A::Buffer]| unsafe { api.add(stream, [&pair[0], &pair[1]], sum, 1) };
        api.capture(stream, false, || weights.chunks(2).try_for_each(add))
    };
    let execs = streams.iter().zip(&mut sums).map(capture).collect::<Result<Vec<_>>>()?;
    // In the order in which they must be dropped.
    let mut all = (execs, weights, sums, streams);
    Ok(Box::new(move |check| {
        let (execs, weights, sums, streams) = &mut all;
        // SAFETY: this closure owns the buffers.
        let replay = |(exec, stream)| unsafe { api.replay(stream, exec) };
        let time = time(|| execs.iter_mut().zip(&*streams).try_for_each(replay))?;
        for (stream, sum) in streams.iter().zip(sums) {
            ensure!(!check || api.download(stream, sum)? == [2.0], "a sum is wrong");
            api.synchronize(stream)?;
        }
        Ok(time / (2 * weights.len()) as f64)
    }))
}
