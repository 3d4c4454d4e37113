//! Switching an executable's nodes off and on.
//!
//! Driver 580 can't switch a memset node off: later work then overtakes the kernels before that node, and
//! the context may fault. So a fill that is switched off still runs, on a word that nothing reads.

use super::{GraphExec, Node, NodeKind};
use crate::alloc::Buffer;
use crate::base::{AccessKind, error};
use crate::driver::call;
use crate::sys::CUDA_MEMSET_NODE_PARAMS;
use crate::{AsView, ErrorKind, Result};

impl GraphExec {
    /// Switches a kernel, copy or fill node off, or on again.
    ///
    /// A node that is off keeps its buffers, and stays off through updates.
    ///
    /// For a kernel or a copy, calls
    /// [`cuGraphNodeSetEnabled`](crate::sys::Driver::cuGraphNodeSetEnabled). A fill that is off
    /// still runs, on a word that nothing reads. The first time a fill is switched off, this call
    /// allocates that word and waits for the allocation.
    ///
    /// # Errors
    /// A fill can't be switched off if it has two dimensions or was captured on a green context.
    /// Nor can a fill be switched off after an [`update`](Self::update) that could have paired its
    /// branch with another branch of the same shape. Switch such a fill off before the update.
    #[doc(alias = "cuGraphNodeSetEnabled")]
    pub fn set_enabled(&mut self, node: Node, enabled: bool) -> Result<()> {
        drop(self.lock_at(node, &[NodeKind::Kernel, NodeKind::Copy, NodeKind::Fill])?);
        let position = self.positions[&node.key()];
        if enabled == self.disabled.contains(&position) {
            self.switch(position, enabled)?;
            match enabled {
                true => self.disabled.remove(&position),
                false => self.disabled.insert(position),
            };
        }
        Ok(())
    }

    /// Switches nodes off again after a change. No launch goes ahead until that has succeeded.
    #[inline]
    pub(super) fn apply_pending_switches(&mut self) -> Result<()> {
        while let Some(&position) = self.pending_switches.last() {
            if self.disabled.contains(&position) {
                self.switch(position, false)?;
            }
            self.pending_switches.pop();
        }
        Ok(())
    }

    fn switch(&mut self, position: usize, enabled: bool) -> Result<()> {
        let node = &self.outline.nodes[position];
        match (node.kind, node.fill) {
            (NodeKind::Fill, Some(fill)) if enabled => self.set_memset(position, &fill),
            (NodeKind::Fill, Some(fill)) => self
                .divert(position, fill)
                .map_err(|error| error.prefix("cannot switch this fill off")),
            (NodeKind::Fill, None) => Err(error!(
                Unsupported,
                "cannot switch this fill off, because the driver does not say which of several similar fills \
                 the last update paired it with: switch it off before the update"
            )),
            _ => {
                let guard = self.lock_source()?;
                let (exec, node) = (self.raw.raw(), node.as_raw());
                // SAFETY: the executable and the node are live.
                unsafe { call!(guard, cuGraphNodeSetEnabled(exec, node, enabled.into())) }
            }
        }
    }

    /// Points a fill at a word that nothing reads.
    fn divert(&mut self, position: usize, fill: CUDA_MEMSET_NODE_PARAMS) -> Result<()> {
        let point_at = |sink: Buffer| {
            let dst = sink.region().address();
            let params = CUDA_MEMSET_NODE_PARAMS { dst, width: 1, height: 1, ..fill };
            self.set_memset(position, &params).map(|()| sink)
        };
        // The driver may require the node to keep its kind of memory, device or pinned.
        let or_else = |tried: Result<Buffer>, next: &dyn Fn() -> Result<Buffer>| match tried {
            Err(error) if error.kind() == ErrorKind::InvalidInput => point_at(next()?),
            tried => tried,
        };
        let on_device = match self.sinks.get(&position) {
            Some(sink) => or_else(point_at(sink.clone()), &|| self.device_word()),
            None => point_at(self.device_word()?),
        };
        let sink =
            or_else(on_device, &|| self.context.alloc_pinned(1).map(|word| buffer_of(&word)))?;
        let previous = self.sinks.insert(position, sink);
        self.retire(previous);
        Ok(())
    }

    fn device_word(&self) -> Result<Buffer> {
        let stream = self.context.create_stream()?;
        let word = stream.alloc(1)?;
        stream.synchronize().map(|()| buffer_of(&word))
    }

    fn set_memset(&self, position: usize, params: &CUDA_MEMSET_NODE_PARAMS) -> Result<()> {
        let guard = self.lock_source()?;
        let (exec, context) = (self.raw.raw(), self.context.as_raw());
        let node = self.outline.nodes[position].as_raw();
        // SAFETY: the node is live, and the executable owns the memory.
        unsafe { call!(guard, cuGraphExecMemsetNodeSetParams(exec, node, params, context)) }
    }
}

fn buffer_of(word: &impl AsView<u32>) -> Buffer {
    word.as_view().access(AccessKind::Write).to_buffer()
}
