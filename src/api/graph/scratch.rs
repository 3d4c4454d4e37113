//! The memory that graphs allocate while they are captured, and sharing it between them.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::{Graph, GraphExec};
use crate::alloc::{SharedPages, page_bytes};
use crate::base::bail;
use crate::driver::process;
use crate::{Context, Result};

/// Memory that several graphs take turns in, such as one model's graphs for many batch sizes.
///
/// Graphs that are captured with the same pool share the memory of their temporaries: the buffers
/// that they allocate and drop during the capture. So together they hold little more than the
/// largest one does. cudrive keeps their replays in order, on any streams. A buffer that outlives
/// its capture gets memory of its own, which no other graph overwrites.
///
/// Cloning the handle is cheap. The memory is released with the last graph that uses it.
///
/// ```
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let scratch = ctx.create_scratch()?;
/// let options = cudrive::CaptureOptions::new().scratch(&scratch);
/// let step = |batch: usize| {
///     let temporary = stream.zeros::<u8>(batch << 20)?;
///     stream.duplicate(&temporary.slice(..batch))
/// };
/// let (_small, _small_output) = stream.capture_with(&options, || step(2))?;
/// let (_large, _large_output) = stream.capture_with(&options, || step(4))?;
/// assert_eq!(scratch.byte_len(), 4 << 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias = "graph_pool_handle")]
pub struct ScratchPool {
    pub(super) pages: Arc<SharedPages>,
    context: Context,
}

// No user code runs while its pages are being changed.
impl UnwindSafe for ScratchPool {}
impl RefUnwindSafe for ScratchPool {}

/// # Scratch memory for graphs
impl Context {
    /// Creates an empty pool for [`CaptureOptions::scratch`](crate::CaptureOptions::scratch).
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no memory pools or no
    /// virtual memory management. Capture without a pool there.
    pub fn create_scratch(&self) -> Result<ScratchPool> {
        page_bytes(self.raw_context())?;
        if !self.has_pools() {
            bail!(Unsupported, "the device has no memory pools");
        }
        Ok(ScratchPool { pages: Arc::default(), context: self.clone() })
    }
}

impl ScratchPool {
    /// Returns the context whose graphs can use the pool.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the bytes of device memory that the pool's graphs share.
    pub fn byte_len(&self) -> usize {
        if process::is_forked() { 0 } else { self.pages.bytes() }
    }
}

debug_fields!(ScratchPool, |it| { bytes: it.byte_len(), context: it.context });

impl Graph {
    /// Returns the bytes of device memory that were allocated while the graph was captured, and
    /// that the graph keeps: its temporaries, its outputs and its copies of uploaded slices.
    ///
    /// That includes the graph's part of a [`ScratchPool`], which other graphs count too. Buffers
    /// from before the capture are left out.
    pub fn scratch_bytes(&self) -> usize {
        if process::is_forked() { 0 } else { self.resources.lock().scratch_bytes() }
    }
}

impl GraphExec {
    /// Returns what [`Graph::scratch_bytes`] does for the graph that the next launch runs.
    pub fn scratch_bytes(&self) -> usize {
        self.resources.scratch_bytes()
    }
}
