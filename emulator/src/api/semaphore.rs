//! Waiting for and signaling a graphics API's semaphores.

use std::ffi::c_uint;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, required};
use crate::machine::{Action, Semaphore, SemaphoreUse, Status, Work, fail};

macro_rules! semaphore_functions {
    ($($enqueue:ident($params:ty), $patch:ident($node:ty) => $action:ident, $name:literal;)*) => {$(
        pub(super) fn $enqueue(
            &mut self,
            semaphore: Option<&CUexternalSemaphore>,
            params: Option<&$params>,
            count: c_uint,
            stream: CUstream,
        ) -> Status {
            let stream = self.stream_for_work(stream)?;
            let one = self.semaphore_use(semaphore, required(params)?.params.fence.value, count)?;
            self.issue(stream, $name, Action::$action(one))
        }

        pub(super) unsafe fn $patch(&mut self, exec: Handle, node: Handle, params: Option<&$node>) -> Status {
            let all = required(params)?;
            // SAFETY: the caller gives arrays that are null or not empty.
            let (semaphore, params) = unsafe { (all.extSemArray.as_ref(), all.paramsArray.as_ref()) };
            let one = self.semaphore_use(semaphore, required(params)?.params.fence.value, all.numExtSems)?;
            self.replace_work(exec, node, Work::Plain($name.into(), Action::$action(one)))
        }
    )*};
}

impl Call {
    semaphore_functions! {
        cuWaitExternalSemaphoresAsync(CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS),
        cuGraphExecExternalSemaphoresWaitNodeSetParams(CUDA_EXT_SEM_WAIT_NODE_PARAMS)
            => WaitSemaphore, "a wait for a semaphore";
        cuSignalExternalSemaphoresAsync(CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS),
        cuGraphExecExternalSemaphoresSignalNodeSetParams(CUDA_EXT_SEM_SIGNAL_NODE_PARAMS)
            => SignalSemaphore, "a signal of a semaphore";
    }

    pub(super) fn cuDestroyExternalSemaphore(&mut self, Handle(id): Handle) -> Status {
        self.take::<Semaphore>(id).map(drop)
    }

    fn semaphore_use(
        &mut self,
        semaphore: Option<&CUexternalSemaphore>,
        value: u64,
        count: c_uint,
    ) -> Status<SemaphoreUse> {
        if count != 1 {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator takes one semaphore at a time"
            ));
        }
        let semaphore = required(semaphore)?.addr();
        let Semaphore { context, payload } = self.get(semaphore)?;
        let (context, payload) = (*context, payload.clone());
        self.check_current("the semaphore", context).map(|()| SemaphoreUse {
            semaphore,
            payload,
            value,
        })
    }
}
