//! Rows for graphs.

use anyhow::{Result, ensure};

use crate::api::{Api, Cudrive};
use crate::measure::{Round, time};

const KERNELS: usize = 200;
const BUFFERS: usize = 8;

/// The size of each kernel in a graph.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub steps: u32,
    pub len: u32,
}

impl Kernels {
    pub const TINY: Self = Self { steps: 1, len: 256 };
    /// One block, for about 10 µs on an H100.
    pub const NARROW: Self = Self { steps: 1200, len: 256 };
    pub const FILLING: Self = Self { steps: 50, len: 1 << 21 };

    /// Issues `count` of them, on each buffer in turn.
    fn issue<A: Api>(
        self,
        api: &A,
        stream: &A::Stream,
        buffers: &mut [A::Buffer],
        count: usize,
    ) -> Result<()> {
        // SAFETY: callers make buffers of `len` elements, which only this stream uses.
        (0..count).try_for_each(|index| unsafe {
            api.churn(stream, &mut buffers[index % BUFFERS], self.steps, self.len)
        })
    }

    fn buffers<A: Api>(self, api: &A, stream: &A::Stream) -> Result<Vec<A::Buffer>> {
        (0..BUFFERS).map(|_| api.filled(stream, 0.0, self.len as usize)).collect()
    }
}

/// What `churn` makes of a zero in that many steps.
pub fn churned(steps: usize) -> u32 {
    (0..steps).fold(0, |value: u32, _| {
        (value ^ value >> 15).wrapping_mul(1_664_525).wrapping_add(1_013_904_223)
    })
}

/// One replay to completion.
pub fn replay<A: Api>(api: &A, kernels: Kernels, parallel: bool) -> Result<Option<Round<'_>>> {
    if !api.can_capture() {
        return Ok(None);
    }
    let stream = api.stream()?;
    let mut buffers = kernels.buffers(api, &stream)?;
    let exec =
        api.capture(&stream, parallel, || kernels.issue(api, &stream, &mut buffers, KERNELS))?;
    // In the order in which they must be dropped.
    let mut all = (exec, buffers, stream);
    Ok(Some(Box::new(move |check| {
        let (exec, buffers, stream) = &mut all;
        // SAFETY: this closure owns the buffers.
        let time =
            time(|| unsafe { api.replay(stream, exec) }.and_then(|()| api.synchronize(stream)))?;
        if check {
            let expected = churned(kernels.steps as usize * KERNELS / BUFFERS);
            for buffer in buffers {
                ensure!(
                    api.download(stream, buffer)?.iter().all(|value| value.to_bits() == expected),
                    "the result is wrong"
                );
            }
        }
        Ok(time)
    })))
}

/// What `Graph::parallelize` itself takes for each of `nodes`.
pub fn parallelize(api: &Cudrive, nodes: usize) -> Result<Round<'_>> {
    let stream = api.stream()?;
    let mut buffers = Kernels::TINY.buffers(api, &stream)?;
    Ok(Box::new(move |_| {
        let graph = stream.capture(|| Kernels::TINY.issue(api, &stream, &mut buffers, nodes))?;
        // SAFETY: the kernel touches only its argument.
        let time = time(|| Ok(unsafe { graph.parallelize() }?))?;
        ensure!(
            graph.edges()?.len() == nodes - BUFFERS,
            "the graph is not one chain for each buffer"
        );
        Ok(time / nodes as f64)
    }))
}
