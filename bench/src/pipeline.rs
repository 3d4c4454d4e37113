//! Upload, compute and download, overlapped on three streams.

use anyhow::{Result, ensure};

use crate::api::Api;
use crate::measure::{Round, time};

const BATCHES: usize = 16;
const LEN: usize = 1 << 20;
const SLOTS: usize = 2;

/// The device's memory for one batch, and an event after each stage's use of it.
struct Slot<A: Api> {
    input: A::Buffer,
    output: A::Buffer,
    passed: [A::Event; 3],
}

struct Pipeline<A: Api> {
    batches: Vec<[A::Pinned; 2]>,
    slots: Vec<Slot<A>>,
    streams: [A::Stream; 3],
}

impl<A: Api> Pipeline<A> {
    fn run(&mut self, api: &A, by_hand: bool) -> Result<()> {
        let wait =
            |stream, event: &A::Event| if by_hand { api.wait(stream, event) } else { Ok(()) };
        let record =
            |stream, event: &A::Event| if by_hand { api.record(stream, event) } else { Ok(()) };
        let [up, compute, down] = &self.streams;
        for (index, [source, result]) in self.batches.iter_mut().enumerate() {
            let Slot { input, output, passed: [uploaded, computed, downloaded] } =
                &mut self.slots[index % SLOTS];
            wait(up, computed)?;
            api.copy_in(up, source, input)?;
            record(up, uploaded)?;
            wait(compute, uploaded)?;
            wait(compute, downloaded)?;
            // SAFETY: both have `LEN` elements, and the events or the API keep them in order.
            unsafe { api.add(compute, [input, input], output, LEN as u32)? };
            record(compute, computed)?;
            wait(down, computed)?;
            api.copy_out(down, output, result)?;
            record(down, downloaded)?;
        }
        api.synchronize(down)
    }
}

/// An API that does not order memory by itself always gets the events.
pub fn pipeline<A: Api>(api: &A, by_hand: bool) -> Result<Option<Round<'_>>> {
    let streams = [api.stream()?, api.stream()?, api.stream()?];
    let batch = |index| Ok([api.pinned(&vec![index as f32; LEN])?, api.pinned(&vec![-1.0; LEN])?]);
    let buffer = || api.filled(&streams[1], 0.0, LEN);
    let slot = |_| {
        Ok(Slot {
            input: buffer()?,
            output: buffer()?,
            passed: [api.event()?, api.event()?, api.event()?],
        })
    };
    let (batches, slots) = (
        (0..BATCHES).map(batch).collect::<Result<_>>()?,
        (0..SLOTS).map(slot).collect::<Result<_>>()?,
    );
    let mut pipeline = Pipeline::<A> { batches, slots, streams };
    Ok(Some(Box::new(move |check| {
        let time = time(|| pipeline.run(api, by_hand || !api.orders_memory()))?;
        for (index, [_, result]) in pipeline.batches.iter().enumerate().filter(|_| check) {
            ensure!(
                api.read_pinned(result)? == vec![2.0 * index as f32; LEN],
                "batch {index} is wrong"
            );
        }
        Ok(time)
    })))
}
