//! A process that runs the models in one way, whenever it is told to.

use std::path::Path;

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use crate::Size;
use crate::decode::Decoder;
use crate::embed::Embedder;

/// One run of a model.
#[derive(Default, Deserialize, Serialize)]
pub struct Outcome {
    /// For each token or sentence.
    pub micros: f64,
    pub tokens: Vec<u32>,
    /// The bits of the last logits, or of all embeddings.
    pub values: Vec<u32>,
    /// On cudrive, the most that the context's pool has taken from the GPU so far.
    pub peak_bytes: usize,
    /// On cudrive, the size of the cache's graphs, and its statistics.
    pub cache: (usize, String),
}

/// A device, and whether its steps go through the cache.
pub struct Runner {
    pub device: Device,
    pub is_cached: bool,
}

impl Runner {
    pub fn step(
        &self,
        forward: impl FnOnce() -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Tensor> {
        if self.is_cached { flavour::cached_step(&self.device, forward) } else { forward() }
    }
}

/// Answers each line of standard input, which names a model, with a line of JSON.
pub fn serve(mode: &str, model: &Path, size: Size) -> Result<()> {
    let runner = flavour::runner(mode)?;
    let (decoder, embedder) =
        (Decoder::new(&runner.device, size)?, Embedder::new(&runner.device, model, size)?);
    for line in std::io::stdin().lines() {
        let mut outcome = match &*line? {
            "decode" => decoder.run(&runner)?,
            "embed" => embedder.run(&runner)?,
            other => bail!("there is no model {other:?}"),
        };
        flavour::add_memory(&runner.device, &mut outcome)?;
        println!("{}", serde_json::to_string(&outcome)?);
    }
    Ok(())
}

pub use self::flavour::describe_gpu;

#[cfg(feature = "cudrive")]
mod flavour {
    use candle_core::cuda::cudarc::cudrive;

    use super::*;

    pub fn runner(mode: &str) -> Result<Runner> {
        Ok(Runner { device: Device::new_cuda(0)?, is_cached: mode == "cudrive_cached" })
    }

    pub fn cached_step(
        device: &Device,
        forward: impl FnOnce() -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Tensor> {
        // SAFETY: this thread alone uses the GPU, and only through candle.
        unsafe { device.as_cuda_device()?.cuda_stream().cached_step(forward) }
    }

    pub fn add_memory(device: &Device, outcome: &mut Outcome) -> Result<()> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let stats = stream.cache_stats();
        outcome.peak_bytes = stream.context().as_cudrive().pool_stats()?.peak_reserved;
        outcome.cache = (stats.bytes, format!("{stats:?}"));
        Ok(())
    }

    /// Returns the GPU's name and the driver's version.
    pub fn describe_gpu() -> Result<(String, String)> {
        Ok((cudrive::Device::new(0)?.name()?, cudrive::driver_version()?.to_string()))
    }
}

#[cfg(not(feature = "cudrive"))]
mod flavour {
    use candle_core::cuda::cudarc::driver::sys;

    use super::*;

    pub fn runner(mode: &str) -> Result<Runner> {
        if mode == "cudarc" {
            return Ok(Runner { device: Device::new_cuda(0)?, is_cached: false });
        }
        let device = Device::new_cuda_with_stream(0)?;
        let (cuda, mut pool, mut keep) = (device.as_cuda_device()?, std::ptr::null_mut(), u64::MAX);
        // SAFETY: there is one stream, and the pointers are to live values.
        unsafe {
            cuda.disable_event_tracking();
            sys::cuDeviceGetDefaultMemPool(&mut pool, cuda.cuda_stream().context().cu_device())
                .result()?;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result()?;
        }
        Ok(Runner { device, is_cached: false })
    }

    pub fn cached_step(
        _: &Device,
        _: impl FnOnce() -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Tensor> {
        candle_core::bail!("cudarc has no cache")
    }

    pub fn add_memory(_: &Device, _: &mut Outcome) -> Result<()> {
        Ok(())
    }

    pub fn describe_gpu() -> Result<(String, String)> {
        bail!("run the comparison from the build for cudrive")
    }
}
