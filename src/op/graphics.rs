//! Work that hands memory to a graphics API, or takes it back: semaphores, and mapping OpenGL's objects.

use std::sync::Arc;

use super::{CaptureSupport, Nodes, Op, OpInfo, Resources, Target};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, Result};
use crate::driver::{Raw, RawContext, call};
use crate::sync::Cut;
use crate::sys::{self, CUextSemaphore_st, CUgraphExec, CUgraphNode, CUgraphicsResource, Driver};

#[derive(Clone)]
pub(crate) struct Semaphore {
    pub raw: Raw<CUextSemaphore_st>,
    /// It owns the semaphore. Each wait and signal reads it, and so is outlasted by the semaphore.
    pub token: Buffer,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SemaphoreVerb {
    Wait,
    Signal,
}

impl SemaphoreVerb {
    pub fn info(self) -> OpInfo {
        let name = match self {
            Self::Wait => "wait for a semaphore",
            Self::Signal => "signal a semaphore",
        };
        OpInfo::new(name, CaptureSupport::OwnCapture, Nodes::One)
    }
}

pub(crate) struct SemaphoreOp<'a, A> {
    pub verb: SemaphoreVerb,
    pub semaphore: &'a Semaphore,
    pub value: u64,
    /// The bytes that change hands.
    pub buffers: A,
}

impl<A> SemaphoreOp<'_, A> {
    fn params(
        &self,
    ) -> (sys::CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS, sys::CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS)
    {
        let mut wait = sys::CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS::default();
        let mut signal = sys::CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS::default();
        (wait.params.fence.value, signal.params.fence.value) = (self.value, self.value);
        (wait, signal)
    }

    /// # Safety
    /// `node` is a node of `exec` with this verb. No other call uses `exec`, which will keep the semaphore.
    pub unsafe fn patch(&self, cu: &Driver, exec: CUgraphExec, node: CUgraphNode) -> Result<()> {
        let (mut raw, (wait, signal)) = (self.semaphore.raw.0, self.params());
        // SAFETY: as the caller promises, and each array has one element.
        unsafe {
            match self.verb {
                SemaphoreVerb::Wait => {
                    let params = sys::CUDA_EXT_SEM_WAIT_NODE_PARAMS {
                        extSemArray: &mut raw,
                        paramsArray: &wait,
                        numExtSems: 1,
                    };
                    call!(cu, cuGraphExecExternalSemaphoresWaitNodeSetParams(exec, node, &params))
                }
                SemaphoreVerb::Signal => {
                    let params = sys::CUDA_EXT_SEM_SIGNAL_NODE_PARAMS {
                        extSemArray: &mut raw,
                        paramsArray: &signal,
                        numExtSems: 1,
                    };
                    call!(cu, cuGraphExecExternalSemaphoresSignalNodeSetParams(exec, node, &params))
                }
            }
        }
    }
}

impl<'b, A: Iterator<Item = Access<'b>> + Clone> Op for SemaphoreOp<'b, A> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        self.verb.info()
    }

    /// The token comes last, where [`Resources::without_semaphore`] looks for it.
    #[allow(clippy::map_identity, reason = "it shortens the lifetime")]
    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        let buffers = self.buffers.clone().map(|access| -> Access<'_> { access });
        buffers.chain([self.semaphore.token.access(AccessKind::Read)])
    }

    /// The buffers are only ordered, so they may be another context's.
    fn check(&self, context: &RawContext) -> Result<()> {
        self.semaphore.token.region().check_visible(context, "the semaphore")
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.objects.push(Arc::new(self.semaphore.token.clone()));
        resources.waits_for_a_value = self.verb == SemaphoreVerb::Wait;
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let (raw, stream, (wait, signal)) = (self.semaphore.raw.0, target.raw(), self.params());
        // SAFETY: each array has one element, and the semaphore outlasts the work.
        unsafe {
            match self.verb {
                SemaphoreVerb::Wait => {
                    call!(target.cu, cuWaitExternalSemaphoresAsync(&raw, &wait, 1, stream))
                }
                SemaphoreVerb::Signal => {
                    call!(target.cu, cuSignalExternalSemaphoresAsync(&raw, &signal, 1, stream))
                }
            }
        }
    }
}

/// Maps or unmaps a registered object of OpenGL's.
pub(crate) struct SetMapped<'a> {
    resource: CUgraphicsResource,
    /// Each of these operations writes it, so that they are ordered on any streams.
    token: &'a Buffer,
    is_mapped: bool,
}

impl<'a> SetMapped<'a> {
    pub const INFO: OpInfo =
        OpInfo::not_capturable("map or unmap an OpenGL object", "its address may differ each time");

    /// # Safety
    /// The resource is live until the uses of `token` have finished. An unmapping follows all uses of the mapping.
    pub unsafe fn new(resource: CUgraphicsResource, token: &'a Buffer, is_mapped: bool) -> Self {
        Self { resource, token, is_mapped }
    }
}

impl Op for SetMapped<'_> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        Self::INFO
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.token.access(AccessKind::Write))
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let (resource, stream) = (&mut self.resource, target.raw());
        target.cu.relax()?;
        // SAFETY: as `new`'s caller promised.
        unsafe {
            match self.is_mapped {
                true => call!(target.cu, cuGraphicsMapResources(1, resource, stream)),
                false => call!(target.cu, cuGraphicsUnmapResources(1, resource, stream)),
            }
        }
    }
}
