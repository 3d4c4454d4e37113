//! Pipelines through two slots, whose kernel takes as long as their copy.

use anyhow::{Result, ensure};

use crate::api::{Part, Parts};
use crate::measure::{Round, time};

const BATCHES: usize = 16;
/// One block, so that the slow kernel leaves the device's memory to the copies.
const STATE_LEN: usize = 256;

/// Where a round's input goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Slots {
    Buffers,
    /// Of one buffer.
    Halves,
    /// A buffer that is allocated for the round, and freed after its kernel.
    Fresh,
}

#[derive(Clone, Copy)]
pub struct Pipeline {
    pub len: usize,
    pub steps: u32,
    pub slots: Slots,
    /// A third stream downloads each result.
    pub downloads: bool,
}

/// The steps for which `churn` takes as long as an upload of `len` elements.
pub fn steps_as_long_as_a_copy<A: Parts>(api: &A, len: usize) -> Result<u32> {
    const TRIAL_STEPS: u32 = 100_000;
    let stream = api.stream()?;
    let (source, buffer) = (api.pinned(&vec![0.0; len])?, api.alloc(&stream, len)?);
    let fastest = |work: &dyn Fn() -> Result<()>| {
        let once = || time(|| work().and_then(|()| api.synchronize(&stream)));
        (0..5).try_fold(f64::MAX, |best, _| once().map(|time| best.min(time)))
    };
    let copy = fastest(&|| api.copy_in_part(&stream, &source, (&buffer, 0..len)))?;
    let kernel = fastest(&|| api.churn_part(&stream, (&buffer, 0..STATE_LEN), TRIAL_STEPS))?;
    Ok((f64::from(TRIAL_STEPS) * copy / kernel) as u32)
}

/// The fields are in the order in which they must be dropped.
struct State<A: Parts> {
    sources: [A::Pinned; 3],
    results: [A::Pinned; 2],
    inputs: Vec<A::Buffer>,
    outputs: Vec<A::Buffer>,
    churned: A::Buffer,
    /// For each slot, an event after each stage.
    passed: Vec<[A::Event; 3]>,
    streams: Vec<A::Stream>,
}

impl Pipeline {
    fn slot<A: Parts>(self, buffers: &[A::Buffer], slot: usize) -> Part<'_, A> {
        match self.slots {
            Slots::Halves => (&buffers[0], slot * self.len..(slot + 1) * self.len),
            Slots::Buffers | Slots::Fresh => (&buffers[slot], 0..self.len),
        }
    }

    fn run<A: Parts>(self, api: &A, state: &mut State<A>) -> Result<()> {
        let [up, compute, down] = &state.streams[..] else { unreachable!("there are three") };
        for batch in 0..BATCHES {
            let (slot, [uploaded, computed, downloaded]) = (batch % 2, &state.passed[batch % 2]);
            let fresh =
                (self.slots == Slots::Fresh).then(|| api.alloc(up, self.len)).transpose()?;
            let input = fresh
                .as_ref()
                .map_or_else(|| self.slot::<A>(&state.inputs, slot), |fresh| (fresh, 0..self.len));
            let output = self.slot::<A>(&state.outputs, slot);
            if fresh.is_none() {
                api.wait_by_hand(up, computed)?;
            }
            api.copy_in_part(up, &state.sources[batch % 3], input.clone())?;
            api.record_by_hand(up, uploaded)?;
            api.wait_by_hand(compute, uploaded)?;
            api.wait_by_hand(compute, downloaded)?;
            // The slot is in use before and after the slow kernel, as if that kernel read it.
            api.double(compute, (input.0, input.1.start..input.1.start + 1), output.clone())?;
            api.churn_part(compute, (&state.churned, 0..STATE_LEN), self.steps)?;
            api.double(compute, input, output.clone())?;
            api.record_by_hand(compute, computed)?;
            fresh.into_iter().for_each(|fresh| api.free_after(compute, fresh));
            if self.downloads {
                api.wait_by_hand(down, computed)?;
                api.copy_out_part(down, output, &mut state.results[slot])?;
                api.record_by_hand(down, downloaded)?;
            }
        }
        api.synchronize(if self.downloads { down } else { compute })
    }
}

pub fn pipeline<A: Parts>(api: &A, pipeline: Pipeline) -> Result<Round<'_>> {
    let (streams, len) = (api.streams(3)?, pipeline.len);
    let (count, each) = if pipeline.slots == Slots::Halves { (1, 2 * len) } else { (2, len) };
    let slots = || (0..count).map(|_| api.filled(&streams[1], 0.0, each)).collect::<Result<_>>();
    let pinned = |value| api.pinned(&vec![value; len]);
    let mut state = State::<A> {
        sources: [pinned(1.0)?, pinned(2.0)?, pinned(3.0)?],
        results: [pinned(0.0)?, pinned(0.0)?],
        inputs: slots()?,
        outputs: slots()?,
        churned: api.filled(&streams[1], 0.0, STATE_LEN)?,
        passed: (0..2)
            .map(|_| Ok([api.event()?, api.event()?, api.event()?]))
            .collect::<Result<_>>()?,
        streams,
    };
    Ok(Box::new(move |check| {
        let time = time(|| pipeline.run(api, &mut state))?;
        for batch in (BATCHES - 2..BATCHES).filter(|_| check) {
            let (buffer, range) = pipeline.slot::<A>(&state.outputs, batch % 2);
            let found = match pipeline.downloads {
                true => api.read_pinned(&state.results[batch % 2])?,
                false => api.download(&state.streams[1], buffer)?[range].to_vec(),
            };
            ensure!(found == vec![2.0 * (batch % 3 + 1) as f32; len], "batch {batch} is wrong");
        }
        Ok(time)
    }))
}
