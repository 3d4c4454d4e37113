//! One step of the model on the device. The same code runs eagerly, in a cache and under capture.

use std::sync::Arc;

use cudrive::{
    Arg, DeviceSlice, DeviceView, GraphExec, Kernel, LaunchArgs, LaunchConfig, Node, Result, Stream,
};

use crate::model::{SEQUENCES, Shape};
use crate::pages::{self, Row};

pub struct Network {
    pub shape: Shape,
    pub stream: Stream,
    /// Kernels reach it only through the rows' pointers.
    pub cache: DeviceSlice<u32>,
    /// Each sequence's last token, so that no step waits for the host.
    pub latest: DeviceSlice<u32>,
    /// The tokens of every step and sequence.
    history: DeviceSlice<u32>,
    weights: Arc<DeviceSlice<u32>>,
    embed: Kernel,
    project: Kernel,
    attend: Kernel,
    sample: Kernel,
}

/// What a step's last kernel reads.
pub struct Scored {
    pub rows: DeviceSlice<Row>,
    logits: DeviceSlice<u32>,
}

fn blocks(batch: usize, threads: usize) -> LaunchConfig {
    LaunchConfig::new(batch as u32, threads as u32)
}

impl Network {
    pub fn new(shape: Shape, weights: Arc<DeviceSlice<u32>>) -> Result<Self> {
        let stream = weights.context().create_stream()?;
        let library = weights.context().load_library(include_str!("../../kernels/decoder.ptx"))?;
        Ok(Self {
            cache: stream.alloc(pages::cache_len(shape))?,
            latest: stream.alloc(SEQUENCES)?,
            history: stream.zeros(shape.steps * SEQUENCES)?,
            embed: library.kernel("embed")?,
            project: library.kernel("project")?,
            attend: library.kernel("attend")?,
            sample: library.kernel("sample")?,
            shape,
            stream,
            weights,
        })
    }

    pub fn tokens_of(&self, step: usize) -> DeviceView<'_, u32> {
        self.history.slice(step * SEQUENCES..(step + 1) * SEQUENCES)
    }

    /// Runs the layers on `rows`, which are from [`pages::Pages`] for this cache.
    pub fn score(&self, rows: DeviceSlice<Row>) -> Result<Scored> {
        let (Self { stream, shape, .. }, batch) = (self, rows.len());
        let (weights, config) =
            (shape.cut(|range| self.weights.slice(range)), blocks(batch, shape.width));
        let mut hidden = stream.alloc::<u32>(batch * shape.width)?;
        // SAFETY: each latest token is within the vocabulary, and there is a thread for each element of `hidden`.
        unsafe {
            stream.launch(
                &self.embed,
                config,
                (&rows, &self.latest, weights.embedding, &mut hidden),
            )?
        };
        for (layer, [before, after]) in (0u32..).zip(weights.layers) {
            let qkv = self.project(before, &hidden, None)?;
            let mut attended = stream.alloc::<u32>(hidden.len())?;
            // SAFETY: the rows point to pages of the cache, which is declared, up to their positions.
            stream.with_ptrs(self.cache.shared_mut(), |_| unsafe {
                stream.launch(&self.attend, config, (&rows, &qkv, layer, &mut attended))
            })??;
            hidden = self.project(after, &attended, Some(&hidden))?;
        }
        Ok(Scored { logits: self.project(weights.unembedding, &hidden, None)?, rows })
    }

    fn project(
        &self,
        matrix: DeviceView<'_, u32>,
        input: &DeviceSlice<u32>,
        residual: Option<&DeviceSlice<u32>>,
    ) -> Result<DeviceSlice<u32>> {
        let width = self.shape.width;
        let (batch, columns) = (input.len() / width, matrix.len() / width);
        let mut out = self.stream.alloc(batch * columns)?;
        let args = (matrix, input, width as u32, Arg::optional(&residual), &mut out);
        // SAFETY: the sizes follow from the buffers', and callers give a residual only with a square matrix.
        unsafe { self.stream.launch(&self.project, blocks(batch, columns), args)? };
        Ok(out)
    }

    /// Picks the tokens of `step`.
    pub fn sample(&self, scored: &Scored, step: usize) -> Result<()> {
        let (config, args) = self.sampling(scored, step);
        // SAFETY: each row has its logits, and a sequence that both outputs have room for.
        unsafe { self.stream.launch(&self.sample, config, args) }
    }

    /// Makes a captured `sample` one for another step.
    pub fn resample(
        &self,
        exec: &mut GraphExec,
        node: Node,
        scored: &Scored,
        step: usize,
    ) -> Result<()> {
        let (config, args) = self.sampling(scored, step);
        // SAFETY: as in `sample`.
        unsafe { exec.set_kernel(node, &self.sample, config, args) }
    }

    fn sampling(&self, scored: &Scored, step: usize) -> (LaunchConfig, impl LaunchArgs) {
        let (Scored { rows, logits }, vocabulary) = (scored, self.shape.vocabulary as u32);
        let (latest, tokens) = (self.latest.shared_mut(), self.tokens_of(step).shared_mut());
        (blocks(rows.len(), 1), (rows, logits, vocabulary, latest, tokens))
    }
}
