//! Sequences of work that are recorded once and replayed with one call.

mod capture;
mod exec;

use std::fmt;
use std::sync::{Arc, Mutex};

pub use self::capture::{Capture, CaptureMode, CaptureOptions};
pub use self::exec::GraphExec;
use crate::context::Owned;
use crate::driver::release::UserValue;
use crate::driver::{Raw, call, lock, out, process};
use crate::order::Footprint;
use crate::sys::{CUgraph, CUgraph_st};
use crate::{Context, Result};

/// Recorded work, which [`instantiate`](Self::instantiate) makes ready to run.
///
/// It owns the buffers, pinned memory, libraries, events and callbacks that it touches. They live
/// until it, its executables and their queued launches are gone, whatever the program drops.
#[doc(alias = "CUgraph")]
pub struct Graph {
    shared: Arc<Shared>,
    context: Context,
}

struct Shared {
    graph: Owned<Raw<CUgraph_st>>,
    /// The driver forbids overlapping calls on one graph.
    in_use: Mutex<()>,
    footprint: Footprint,
}

impl Graph {
    /// The context that it runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The number of its nodes.
    #[doc(alias = "cuGraphGetNodes")]
    pub fn node_count(&self) -> Result<usize> {
        let cu = self.context.core().enter_relaxed()?;
        let _in_use = lock(&self.shared.in_use);
        // SAFETY: the graph is live and locked, and with no array the call only counts.
        out(|count| unsafe {
            call!(cu, cuGraphGetNodes(self.as_raw(), std::ptr::null_mut(), count))
        })
    }

    /// Makes it own `value` too: something that its work needs and cudrive can't see.
    pub fn keep_alive(&self, value: impl Send + 'static) {
        let value = Arc::new(UserValue::new(value));
        if !process::is_forked() {
            lock(&self.shared.footprint.kept).push(value);
        }
    }

    /// The driver's handle, valid while this graph lives. Calls on it must not overlap with any other
    /// use of the graph.
    pub fn as_raw(&self) -> CUgraph {
        self.shared.graph.raw()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffers = self.shared.footprint.touched.len();
        f.debug_struct("Graph").field("buffers", &buffers).field("context", &self.context).finish()
    }
}
