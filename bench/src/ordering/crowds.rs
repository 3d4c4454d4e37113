//! How the time for each stream or view grows with their number.

use anyhow::{Result, ensure};

use crate::api::{Api, Cudrive, Parts};
use crate::graphs::churned;
use crate::measure::{Round, time};

#[derive(Clone, Copy)]
pub enum Memory {
    Pool,
    Plain,
}

/// A main stream, many others, and a word for each of those. The fields are in the order in which they must be dropped.
struct Crowd<A: Parts> {
    input: A::Buffer,
    outputs: A::Buffer,
    events: Vec<A::Event>,
    workers: Vec<A::Stream>,
    main: A::Stream,
}

impl<A: Parts> Crowd<A> {
    fn new(api: &A, count: usize, memory: Memory) -> Result<Self> {
        let main = api.stream()?;
        let filled = |value, len| {
            let mut buffer = match memory {
                Memory::Pool => api.alloc(&main, len)?,
                Memory::Plain => api.alloc_plain(&main, len)?,
            };
            api.upload(&main, &vec![value; len], &mut buffer)?;
            api.synchronize(&main).map(|()| buffer)
        };
        Ok(Self {
            input: filled(1.0, 1)?,
            outputs: filled(0.0, count)?,
            events: (0..count).map(|_| api.event()).collect::<Result<_>>()?,
            workers: api.streams(count)?,
            main,
        })
    }

    fn read_input(&self, api: &A, worker: usize) -> Result<()> {
        api.double(&self.workers[worker], (&self.input, 0..1), (&self.outputs, worker..worker + 1))
    }

    /// Waits, and gives `time` for each worker.
    fn finish(&self, api: &A, time: f64, expected: Option<f32>) -> Result<f64> {
        api.synchronize(&self.main)?;
        if let Some(expected) = expected {
            ensure!(
                api.download(&self.main, &self.outputs)?.iter().all(|&sum| sum == expected),
                "a result is wrong"
            );
        }
        Ok(time / self.workers.len() as f64)
    }
}

/// The host's time for a read on each stream and one write after them all.
pub fn write_after_readers<A: Parts>(api: &A, count: usize) -> Result<Round<'_>> {
    let crowd = Crowd::new(api, count, Memory::Pool)?;
    Ok(Box::new(move |check| {
        let Crowd { input, events, workers, main, .. } = &crowd;
        let time = time(|| {
            (0..count).try_for_each(|worker| crowd.read_input(api, worker))?;
            for (worker, event) in workers.iter().zip(events) {
                api.record_by_hand(worker, event).and_then(|()| api.wait_by_hand(main, event))?;
            }
            api.churn_part(main, (input, 0..1), 1)
        })?;
        crowd.finish(api, time, check.then_some(2.0))
    }))
}

/// The host's time for two rounds of a fork, a launch on each stream and a join. Both sides place their events by hand.
pub fn fork_and_join<A: Parts>(api: &A, count: usize, memory: Memory) -> Result<Round<'_>> {
    let (crowd, fork) = (Crowd::new(api, count, memory)?, api.event()?);
    Ok(Box::new(move |check| {
        let Crowd { events, workers, main, .. } = &crowd;
        let round = |_| {
            api.record(main, &fork)?;
            for (index, (worker, event)) in workers.iter().zip(events).enumerate() {
                api.wait(worker, &fork).and_then(|()| crowd.read_input(api, index))?;
                api.record(worker, event)?;
            }
            events.iter().try_for_each(|event| api.wait(main, event))
        };
        crowd.finish(api, time(|| (0..2).try_for_each(round))? / 2.0, check.then_some(2.0))
    }))
}

/// The host's time for an upload of 64 bytes on each stream, while all wait for a kernel of `steps`.
pub fn small_uploads<A: Parts>(api: &A, count: usize, steps: u32) -> Result<Round<'_>> {
    let crowd = Crowd::new(api, count, Memory::Pool)?;
    let buffers =
        crowd.workers.iter().map(|worker| api.alloc(worker, 16)).collect::<Result<Vec<_>>>()?;
    let mut all = (buffers, crowd);
    Ok(Box::new(move |check| {
        let (buffers, Crowd { input, events, workers, main, .. }) = &mut all;
        api.churn_part(main, (input, 0..1), steps).and_then(|()| api.record(main, &events[0]))?;
        workers.iter().try_for_each(|worker| api.wait(worker, &events[0]))?;
        let upload = |(worker, buffer)| api.upload(worker, &[1.0; 16], buffer);
        let time = time(|| workers.iter().zip(&mut *buffers).try_for_each(upload))?;
        for (worker, buffer) in workers.iter().zip(buffers) {
            ensure!(!check || api.download(worker, buffer)? == [1.0; 16], "an upload is wrong");
            api.synchronize(worker)?;
        }
        Ok(time / count as f64)
    }))
}

/// The time for a launch on each word of a buffer, to completion. Two streams take the words in turn.
pub fn interleaved_views<A: Parts>(api: &A, count: usize) -> Result<Round<'_>> {
    let streams = api.streams(2)?;
    let all = (api.filled(&streams[0], 0.0, count)?, streams);
    Ok(Box::new(move |check| {
        let (words, streams) = &all;
        let time = time(|| {
            (0..count).try_for_each(|word| {
                api.churn_part(&streams[word % 2], (words, word..word + 1), 1)
            })?;
            streams.iter().try_for_each(|stream| api.synchronize(stream))
        })?;
        let is_right = |word: &f32| word.to_bits() == churned(1);
        ensure!(
            !check || api.download(&streams[0], words)?.iter().all(is_right),
            "a word is wrong"
        );
        Ok(time / count as f64)
    }))
}

/// The host's time for each view of one `with_ptrs` call, which has no raw counterpart.
pub fn declared_views(api: &Cudrive, count: usize) -> Result<Round<'_>> {
    let stream = api.stream()?;
    let words = api.alloc(&stream, 2 * count)?;
    Ok(Box::new(move |_| {
        let views = Vec::from_iter(words.chunks(1).step_by(2).map(|word| word.shared_mut()));
        let time = time(|| Ok(stream.with_ptrs(views, |ptrs| assert_eq!(ptrs.len(), count))?))?;
        api.synchronize(&stream).map(|()| time / count as f64)
    }))
}
