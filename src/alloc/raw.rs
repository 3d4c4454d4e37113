//! Raw memory of each kind: getting it, and giving it back at once.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::sync::Arc;

use crate::base::{Result, bail, error};
use crate::driver::{Destroy, Owned, RawContext, call, out};
use crate::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUmemAttach_flags};

/// What the driver aligns every allocation to.
pub(crate) const ALIGNMENT: usize = 256;

/// The bytes in `len` elements, if that can be allocated at all.
#[inline]
pub(crate) fn byte_count<T>(len: usize) -> Result<usize> {
    let (size, align, name) = (size_of::<T>(), align_of::<T>(), std::any::type_name::<T>());
    if align > ALIGNMENT {
        bail!(InvalidInput, "{name} is aligned to {align} bytes, and memory to {ALIGNMENT}");
    }
    let bytes = len.checked_mul(size).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        error!(InvalidInput, "{len} elements of {name} are more bytes than can exist")
    })
}

/// Memory with no record of its uses. Whoever drops it knows that the device is done with it.
pub(crate) struct RawMemory {
    pub address: u64,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Pool,
    /// Managed memory too, which is freed the same way.
    Plain,
    /// Host memory, whose address is the host's.
    Pinned,
    /// Ordinary host memory, for staging when no pinned memory is to be had.
    Heap(Layout),
}

impl RawMemory {
    pub fn plain(context: &Arc<RawContext>, bytes: usize) -> Result<Owned<Self>> {
        let cu = context.enter()?;
        // SAFETY: the pointer is to a live integer.
        let address = out(|address| unsafe { call!(cu, cuMemAlloc_v2(address, bytes)) })?;
        // SAFETY: it was just allocated in this context.
        Ok(unsafe { Owned::new(context, Self { address, kind: Kind::Plain }) })
    }

    pub fn managed(context: &Arc<RawContext>, bytes: usize) -> Result<Owned<Self>> {
        let (cu, flags) = (context.enter()?, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0);
        // SAFETY: the pointer is to a live integer.
        let address = out(|at| unsafe { call!(cu, cuMemAllocManaged(at, bytes, flags)) })?;
        // SAFETY: it was just allocated in this context.
        Ok(unsafe { Owned::new(context, Self { address, kind: Kind::Plain }) })
    }

    pub fn pinned(context: &Arc<RawContext>, bytes: usize, flags: u32) -> Result<Owned<Self>> {
        let cu = context.enter()?;
        let flags = flags | CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointer is to a live pointer.
        let start: *mut c_void = out(|at| unsafe { call!(cu, cuMemHostAlloc(at, bytes, flags)) })?;
        let address = start.expose_provenance() as u64;
        // SAFETY: it was just allocated in this context.
        Ok(unsafe { Owned::new(context, Self { address, kind: Kind::Pinned }) })
    }

    pub fn heap(context: &Arc<RawContext>, bytes: usize) -> Result<Owned<Self>> {
        let failed = || error!(OutOfMemory, "cannot allocate {bytes} bytes of staging memory");
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| failed())?;
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance() as u64;
        if address == 0 {
            return Err(failed());
        }
        // SAFETY: it was just allocated, with the layout that it will be freed with.
        Ok(unsafe { Owned::new(context, Self { address, kind: Kind::Heap(layout) }) })
    }
}

/// The host's pointer to an address in pinned or heap memory.
pub(crate) fn host_ptr(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

impl Destroy for RawMemory {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        let cu = context.driver;
        // SAFETY: each kind goes back the way it came, and its owner has outlasted its uses.
        unsafe {
            match self.kind {
                // After `cuMemFree` the pool would go on counting the block as used.
                Kind::Pool => call!(cu, cuMemFreeAsync(self.address, context.free_stream())),
                Kind::Plain => call!(cu, cuMemFree_v2(self.address)),
                Kind::Pinned => call!(cu, cuMemFreeHost(host_ptr(self.address).cast())),
                Kind::Heap(layout) => {
                    alloc::dealloc(host_ptr(self.address), layout);
                    Ok(())
                }
            }
        }
    }
}
