//! Rows for the cost of single calls.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Barrier;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::api::{Api, Raw, call};
use crate::measure::{Round, time_each};

/// Few enough that the driver's queue never fills, which would time the device and not the host.
const CALLS: usize = 200;
const LEN: usize = 256;
const STREAMS: usize = 8;
const THREADS: usize = 8;

/// A stream, and buffers for `1 + 2`. They are dropped before it.
struct Sum<A: Api> {
    inputs: [A::Buffer; 2],
    sum: A::Buffer,
    stream: A::Stream,
}

impl<A: Api> Sum<A> {
    fn new(api: &A) -> Result<Self> {
        let stream = api.stream()?;
        let inputs = [api.filled(&stream, 1.0, LEN)?, api.filled(&stream, 2.0, LEN)?];
        Ok(Self { inputs, sum: api.filled(&stream, 0.0, LEN)?, stream })
    }

    /// Launches on `inputs`, which have `LEN` elements that nothing writes any more.
    #[inline]
    fn launch(&mut self, api: &A, inputs: Option<&[A::Buffer; 2]>) -> Result<()> {
        let inputs = inputs.unwrap_or(&self.inputs).each_ref();
        // SAFETY: all three have `LEN` elements, and only this stream writes one.
        unsafe { api.add(&self.stream, inputs, &mut self.sum, LEN as u32) }
    }

    fn launch_into_new(&self, api: &A, len: usize) -> Result<A::Buffer> {
        let mut sum = api.alloc(&self.stream, len.max(LEN))?;
        // SAFETY: all three have `LEN` elements or more, and only this stream uses them.
        unsafe { api.add(&self.stream, self.inputs.each_ref(), &mut sum, LEN as u32) }.map(|()| sum)
    }

    /// One input is `upload` if that is given, as a strided operation uploads its layout.
    fn launch_list_into_new(&self, api: &A, upload: Option<&[f32]>) -> Result<A::Buffer> {
        let (stream, [ones, twos]) = (&self.stream, &self.inputs);
        let uploaded = upload.map(|values| api.upload_new(stream, values)).transpose()?;
        let (mut sum, len) = (api.alloc(stream, LEN)?, upload.map_or(LEN, <[f32]>::len));
        let inputs = [uploaded.as_ref().unwrap_or(ones), twos];
        // SAFETY: all three have `len` elements or more, and only this stream uses them.
        unsafe { api.add_with_list(stream, inputs, &mut sum, len as u32) }.map(|()| sum)
    }

    fn finish(&self, api: &A, check: Option<&A::Buffer>) -> Result<()> {
        if let Some(sum) = check {
            ensure!(api.download(&self.stream, sum)?[..LEN] == [3.0; LEN], "the sum is wrong");
        }
        api.synchronize(&self.stream)
    }
}

/// Rounds that take turns on several streams, since some streams are faster than others.
fn in_turns<'a, A: Api + 'a>(
    api: &A,
    streams: usize,
    mut round: impl FnMut(&mut Sum<A>, bool) -> Result<f64> + 'a,
) -> Result<Option<Round<'a>>> {
    let mut all = (0..streams).map(|_| Sum::new(api)).collect::<Result<VecDeque<_>>>()?;
    Ok(Some(Box::new(move |check| {
        all.rotate_left(1);
        let turns = if check { streams } else { 1 };
        all.iter_mut().take(turns).try_fold(0.0, |_, work| round(work, check))
    })))
}

pub fn launch<A: Api>(api: &A) -> Result<Option<Round<'_>>> {
    in_turns(api, STREAMS, |work, check| {
        let time = time_each(CALLS, || work.launch(api, None))?;
        work.finish(api, check.then_some(&work.sum)).map(|()| time)
    })
}

/// cudarc makes its context current at the first call, and leaves it so.
pub fn launch_with_no_context<'a, A: Api>(api: &'a A, raw: &'a Raw) -> Result<Option<Round<'a>>> {
    in_turns(api, STREAMS, |work, check| {
        call!(raw.driver, cuCtxSetCurrent(null_mut()))?;
        let time = time_each(CALLS, || work.launch(api, None))?;
        call!(raw.driver, cuCtxSetCurrent(raw.context))?;
        work.finish(api, check.then_some(&work.sum)).map(|()| time)
    })
}

/// Allocates `len` elements, launches and drops them; and then waits if `waits`.
pub fn allocate_and_launch<A: Api>(api: &A, len: usize, waits: bool) -> Result<Option<Round<'_>>> {
    // A step is long beside that difference, and is meant to get its stream's own block back.
    in_turns(api, if waits { 1 } else { STREAMS }, move |work, check| {
        let time = time_each(if waits { CALLS / 10 } else { CALLS }, || {
            drop(work.launch_into_new(api, len)?);
            if waits { api.synchronize(&work.stream) } else { Ok(()) }
        })?;
        let last = check.then(|| work.launch_into_new(api, len)).transpose()?;
        work.finish(api, last.as_ref()).map(|()| time)
    })
}

/// As a tensor library does it: with run-time lists, and an upload of 64 bytes in every third operation.
pub fn allocate_and_launch_lists<A: Api>(api: &A) -> Result<Option<Round<'_>>> {
    in_turns(api, STREAMS, move |work, check| {
        let mut uploads = [None, None, Some(&[1.0; 16][..])].into_iter().cycle();
        let mut operate = || work.launch_list_into_new(api, uploads.next().flatten());
        let time = time_each(CALLS, || operate().map(drop))?;
        for _ in (0..3).filter(|_| check) {
            let sum = api.download(&work.stream, &operate()?)?;
            ensure!(sum[..16] == [3.0; 16], "the sum is wrong");
        }
        work.finish(api, None).map(|()| time)
    })
}

/// Runs `launch` on a thread for each of `states`, `calls` times each. Gives the time from the first thread's start
/// to the last one's end, for each launch of any thread.
pub fn time_on_threads<S: Send>(
    enter: &(dyn Fn() -> Result<()> + Sync),
    states: &mut [S],
    calls: usize,
    launch: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<f64> {
    let start_line = Barrier::new(states.len());
    let run = |state: &mut S| -> Result<(Instant, Instant)> {
        let entered = enter().and_then(|()| launch(state, 0));
        start_line.wait();
        let start = Instant::now();
        entered.and_then(|()| (0..calls).try_for_each(|call| launch(state, call)))?;
        Ok((start, Instant::now()))
    };
    let spans = std::thread::scope(|scope| {
        let threads: Vec<_> = states.iter_mut().map(|state| scope.spawn(|| run(state))).collect();
        let spans =
            threads.into_iter().map(|thread| thread.join().expect("a launch does not panic"));
        spans.collect::<Result<Vec<_>>>()
    })?;
    let (start, end) = spans.iter().fold(spans[0], |all, one| (all.0.min(one.0), all.1.max(one.1)));
    Ok((end - start).as_secs_f64() * 1e6 / (states.len() * calls) as f64)
}

/// Each thread has its own stream, and all read the same buffers.
pub fn launch_on_threads<'a, A: Api>(api: &'a A, raw: &'a Raw) -> Result<Option<Round<'a>>> {
    let shared = Sum::new(api)?;
    let mut all = (0..THREADS).map(|_| Sum::new(api)).collect::<Result<Vec<_>>>()?;
    Ok(Some(Box::new(move |check| {
        let shared = &shared;
        let launch = |work: &mut Sum<A>, _| work.launch(api, Some(&shared.inputs));
        let time = time_on_threads(&|| raw.enter(), &mut all, CALLS, launch)?;
        all.iter().try_for_each(|work| work.finish(api, check.then_some(&work.sum))).map(|()| time)
    })))
}
