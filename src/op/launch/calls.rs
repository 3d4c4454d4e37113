//! A launch in the driver's two forms: a call, and a graph's node.

use std::ffi::c_void;

use super::{Attributes, LaunchConfig};
use crate::base::Result;
use crate::driver::{call, report, retry_once};
use crate::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraphNode, CUlaunchAttribute, CUstream, Driver,
};

impl LaunchConfig {
    /// # Safety
    /// The handles are live, and their context is current. The kernel is right for the values that `args` point to.
    #[inline(always)]
    pub(in crate::op) unsafe fn launch(
        self,
        cu: &Driver,
        raw: CUfunction,
        args: &[*mut c_void],
        stream: CUstream,
    ) -> Result<()> {
        let ([gx, gy, gz], [bx, by, bz]) = (self.grid().to_array(), self.block().to_array());
        let (args, none) = (args.as_ptr().cast_mut(), std::ptr::null_mut());
        // SAFETY: as the caller promises. The driver only reads the arguments, before it returns.
        unsafe {
            if self.attributes.is_empty() {
                let shared = self.raw_shared_bytes();
                call!(cu, cuLaunchKernel(raw, gx, gy, gz, bx, by, bz, shared, stream, args, none))
            } else {
                self.with_raw(stream, |config| call!(cu, cuLaunchKernelEx(config, raw, args, none)))
            }
        }
    }

    /// It has no attributes, and points to `args`.
    pub(in crate::op) fn to_node(
        self,
        func: CUfunction,
        args: &[*mut c_void],
    ) -> CUDA_KERNEL_NODE_PARAMS {
        let ([gx, gy, gz], [bx, by, bz]) = (self.grid().to_array(), self.block().to_array());
        CUDA_KERNEL_NODE_PARAMS {
            func,
            gridDimX: gx,
            gridDimY: gy,
            gridDimZ: gz,
            blockDimX: bx,
            blockDimY: by,
            blockDimZ: bz,
            sharedMemBytes: self.raw_shared_bytes(),
            kernelParams: args.as_ptr().cast_mut(),
            ..Default::default()
        }
    }
}

impl Attributes {
    /// Destroys the node if it fails.
    ///
    /// # Safety
    /// `node` is a kernel node that was just made, and its graph is locked.
    pub(in crate::op) unsafe fn set_on(self, cu: &Driver, node: CUgraphNode) -> Result<()> {
        // SAFETY: as the caller promises. A node that is destroyed again was never handed out.
        unsafe {
            let set = |one: CUlaunchAttribute| {
                call!(cu, cuGraphKernelNodeSetAttribute(node, one.id, &one.value))
            };
            let destroy = || report(retry_once(|| call!(cu, cuGraphDestroyNode(node))));
            self.to_raw().try_for_each(set).inspect_err(|_| destroy())
        }
    }
}
