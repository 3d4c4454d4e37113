//! Sharing memory and events with other processes, on Unix.
//!
//! A handle is plain bytes, for a pipe or a file. A pool and physical memory go as file descriptors, by
//! inheritance or over a Unix socket. cudrive orders only one process's work: order the rest with a shared event.
//!
//! ```no_run
//! # let stream = cudrive::Context::new(0)?.create_stream()?;
//! let buffer = stream.alloc_plain::<f32>(1000)?;
//! let message = cudrive::bytemuck::bytes_of(&buffer.ipc_handle()?).to_vec();
//!
//! // In the other process:
//! let handle = cudrive::bytemuck::pod_read_unaligned(&message);
//! // SAFETY: the first process keeps the buffer until this one has exited, and leaves it alone meanwhile.
//! let mut shared = unsafe { stream.open_ipc_buffer::<f32>(&handle)? };
//! stream.fill(&mut shared, 1.0)?;
//! # Ok::<(), cudrive::Error>(())
//! ```

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::alloc::Region;
use crate::base::{Retained, error};
use crate::driver::{Destroy, Owned, RawContext, call, out};
use crate::memory::{MemoryPool, PhysicalMemory};
use crate::sys::{self, CUmemAllocationHandleType};
use crate::{Context, DeviceSlice, Event, EventFlags, Refused, Result, Stream};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(C)]
        pub struct $name {
            words: [u64; 8],
            /// Of the memory. It is zero for an event.
            bytes: u64,
        }

        // SAFETY: it consists of 64-bit integers, which may be zero.
        unsafe impl Zeroable for $name {}
        // SAFETY: it consists of 64-bit integers, with no padding between them.
        unsafe impl Pod for $name {}
    )*};
}

handles! {
    /// Names a plain allocation to another process.
    BufferHandle,
    /// Names a buffer to a process that has its pool.
    PoolBufferHandle,
    /// Names an event to another process.
    EventHandle,
}

fn to_words<T: Pod>(raw: [T; 64]) -> [u64; 8] {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&raw))
}

fn from_words<T: Pod>(words: &[u64; 8]) -> [T; 64] {
    bytemuck::pod_read_unaligned(bytemuck::bytes_of(words))
}

/// Another process's plain allocation.
struct Opened(u64);

impl Destroy for Opened {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: it was opened, and its owner has outlasted its uses.
        unsafe { call!(context.driver, cuIpcCloseMemHandle(self.0)) }
    }
}

/// A block of another process's pool, which must outlast it.
struct OpenedBlock(u64, #[allow(dead_code, reason = "it is only held")] Retained);

impl Destroy for OpenedBlock {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        let idle = context.free_stream();
        // SAFETY: it was imported, and its owner has outlasted its uses. The wait is over at once, and
        // lets the other process free it.
        unsafe {
            call!(context.driver, cuMemFreeAsync(self.0, idle))?;
            call!(context.driver, cuStreamSynchronize(idle))
        }
    }
}

impl<T: Pod> DeviceSlice<T> {
    /// A handle for [`Stream::open_ipc_buffer`]. It must be from [`alloc_plain`](Stream::alloc_plain).
    #[doc(alias = "cuIpcGetMemHandle")]
    pub fn ipc_handle(&self) -> Result<BufferHandle> {
        let (cu, region) = (self.context().raw_context().enter()?, self.region());
        if !region.is_plain() {
            return Err(error!(
                InvalidInput,
                "only memory from alloc_plain has such a handle: for a pool's, use a shareable pool"
            ));
        }
        // SAFETY: the address starts a live allocation, and the pointer is to a live handle.
        let raw: sys::CUipcMemHandle =
            out(|raw| unsafe { call!(cu, cuIpcGetMemHandle(raw, region.address())) })?;
        Ok(BufferHandle { words: to_words(raw.reserved), bytes: self.byte_len() as u64 })
    }

    /// A handle for [`Stream::open_ipc_pool_buffer`]. It must be from a [shareable](crate::PoolOptions::shareable) pool.
    #[doc(alias = "cuMemPoolExportPointer")]
    pub fn ipc_pool_handle(&self) -> Result<PoolBufferHandle> {
        let (cu, address) = (self.context().raw_context().enter()?, self.as_ptr().as_raw());
        // SAFETY: the pointer is to a live handle, and the driver checks the address.
        let raw = out(|raw| unsafe { call!(cu, cuMemPoolExportPointer(raw, address)) });
        let raw: sys::CUmemPoolPtrExportData = raw.map_err(|error| {
            error.prefix("cannot share the buffer, which must be from a shareable pool")
        })?;
        Ok(PoolBufferHandle { words: to_words(raw.reserved), bytes: self.byte_len() as u64 })
    }
}

impl Stream {
    /// Another process's buffer, as elements of `T`.
    ///
    /// # Safety
    /// The handle is as that process made it. It keeps the buffer until this one has closed it, which is
    /// when an [import's](Self::import) owner would be dropped, and the two keep their uses in order. If it is
    /// opened twice, the caller keeps those buffers' uses in order too.
    #[doc(alias = "cuIpcOpenMemHandle")]
    pub unsafe fn open_ipc_buffer<T: Pod>(&self, handle: &BufferHandle) -> Result<DeviceSlice<T>> {
        let cu = self.raw_context().enter()?;
        let raw = sys::CUipcMemHandle { reserved: from_words(&handle.words) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0;
        // SAFETY: as the caller promises, and the pointer is to a live integer.
        unsafe {
            let address = out(|address| call!(cu, cuIpcOpenMemHandle_v2(address, raw, flags)))
                .map_err(|error| {
                    error.prefix("cannot open the handle, which must be another process's")
                })?;
            self.shared(address, handle.bytes, Opened(address))
        }
    }

    /// A buffer of another process's `pool`, as elements of `T`.
    ///
    /// # Safety
    /// As for [`open_ipc_buffer`](Self::open_ipc_buffer). That process's allocation of it has also finished before any use here.
    #[doc(alias = "cuMemPoolImportPointer")]
    pub unsafe fn open_ipc_pool_buffer<T: Pod>(
        &self,
        pool: &MemoryPool,
        handle: &PoolBufferHandle,
    ) -> Result<DeviceSlice<T>> {
        pool.context().raw_context().check_same(self.raw_context(), "the pool")?;
        let cu = self.raw_context().enter()?;
        let mut raw = sys::CUmemPoolPtrExportData { reserved: from_words(&handle.words) };
        // SAFETY: as the caller promises, and both pointers are to live values.
        unsafe {
            let address =
                out(|address| call!(cu, cuMemPoolImportPointer(address, pool.as_raw(), &mut raw)))?;
            self.shared(address, handle.bytes, OpenedBlock(address, pool.pool.clone()))
        }
    }

    /// # Safety
    /// `opened` is new, and this context can use the bytes until it is destroyed.
    unsafe fn shared<T: Pod>(
        &self,
        address: u64,
        bytes: u64,
        opened: impl Destroy,
    ) -> Result<DeviceSlice<T>> {
        let (context, bytes) = (self.raw_context(), bytes as usize);
        // SAFETY: as the caller promises.
        let region = unsafe {
            let owner = Arc::new(Owned::new(context, opened));
            Region::foreign(context, address, bytes, Some(self.clock()), Some(owner))
        };
        let buffer = DeviceSlice::<u8>::new(region.into(), self.clone(), bytes);
        buffer.into_cast().map_err(Refused::into_error)
    }
}

impl Event {
    /// A handle for [`Context::open_ipc_event`]. It must have [`EventFlags::INTERPROCESS`].
    #[doc(alias = "cuIpcGetEventHandle")]
    pub fn ipc_handle(&self) -> Result<EventHandle> {
        let cu = self.context().raw_context().enter()?;
        // SAFETY: the event is live, and the pointer is to a live handle. `as_raw` notes that others may record it.
        let raw = out(|raw| unsafe { call!(cu, cuIpcGetEventHandle(raw, self.as_raw())) });
        let raw: sys::CUipcEventHandle = raw.map_err(|error| {
            error.prefix("cannot share the event, which needs EventFlags::INTERPROCESS")
        })?;
        Ok(EventHandle { words: to_words(raw.reserved), bytes: 0 })
    }
}

/// # Safety
/// If `export` succeeds, it has stored a new descriptor.
unsafe fn exported(what: &str, export: impl FnOnce(*mut c_void) -> Result<()>) -> Result<OwnedFd> {
    let descriptor = out(|descriptor: &mut c_int| export(std::ptr::from_mut(descriptor).cast()));
    // SAFETY: as the caller promises.
    let descriptor = descriptor.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) });
    descriptor.map_err(|error| {
        error.prefix(format_args!("cannot share the {what}, which must have been made shareable"))
    })
}

/// The driver takes the number in place of a pointer.
fn as_pointer(descriptor: BorrowedFd<'_>) -> *mut c_void {
    std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize)
}

impl MemoryPool {
    /// A descriptor for [`Context::open_ipc_pool`].
    #[doc(alias = "cuMemPoolExportToShareableHandle")]
    pub fn ipc_descriptor(&self) -> Result<OwnedFd> {
        let cu = self.context().raw_context().enter()?;
        // SAFETY: the pool is live, and the call stores a new descriptor.
        unsafe {
            exported("pool", |to| {
                call!(cu, cuMemPoolExportToShareableHandle(to, self.as_raw(), DESCRIPTOR, 0))
            })
        }
    }
}

impl PhysicalMemory {
    /// A descriptor for [`Context::open_ipc_physical`]. The memory lasts while any process has it or a mapping.
    #[doc(alias = "cuMemExportToShareableHandle")]
    pub fn ipc_descriptor(&self) -> Result<OwnedFd> {
        let cu = self.handle.context().enter()?;
        // SAFETY: the handle is live, and the call stores a new descriptor.
        unsafe {
            exported("memory", |to| {
                call!(cu, cuMemExportToShareableHandle(to, self.as_raw(), DESCRIPTOR, 0))
            })
        }
    }
}

impl Context {
    /// As [`alloc_physical`](Self::alloc_physical), for memory that can be [shared](PhysicalMemory::ipc_descriptor).
    pub fn alloc_physical_shareable(&self, bytes: usize) -> Result<PhysicalMemory> {
        self.create_physical(bytes, true)
    }

    /// Another process's physical memory, whose [`byte_len`](PhysicalMemory::byte_len) is `bytes`.
    ///
    /// # Safety
    /// `descriptor` was exported from memory of that size, and all that map it keep their uses in order.
    #[doc(alias = "cuMemImportFromShareableHandle")]
    pub unsafe fn open_ipc_physical(
        &self,
        descriptor: BorrowedFd<'_>,
        bytes: usize,
    ) -> Result<PhysicalMemory> {
        let cu = self.raw_context().enter()?;
        let fd = as_pointer(descriptor);
        // SAFETY: as the caller promises, and the call stores a new handle.
        unsafe {
            let handle = out(|raw| call!(cu, cuMemImportFromShareableHandle(raw, fd, DESCRIPTOR)))?;
            Ok(PhysicalMemory::from_raw(self, handle, bytes))
        }
    }

    /// Another process's pool, for [`Stream::open_ipc_pool_buffer`]. Nothing can be allocated from it.
    ///
    /// # Safety
    /// `descriptor` was exported from a pool on this context's device.
    #[doc(alias = "cuMemPoolImportFromShareableHandle")]
    pub unsafe fn open_ipc_pool(&self, descriptor: BorrowedFd<'_>) -> Result<MemoryPool> {
        let cu = self.raw_context().enter()?;
        let fd = as_pointer(descriptor);
        // SAFETY: as the caller promises, and the call stores a new pool.
        unsafe {
            out(|raw| call!(cu, cuMemPoolImportFromShareableHandle(raw, fd, DESCRIPTOR, 0)))
                .map(|raw| MemoryPool::from_raw(self, raw))
        }
    }

    /// Another process's event.
    ///
    /// # Safety
    /// The handle is as that process made it, and it keeps the event for as long as this one uses it.
    #[doc(alias = "cuIpcOpenEventHandle")]
    pub unsafe fn open_ipc_event(&self, handle: &EventHandle) -> Result<Event> {
        let cu = self.raw_context().enter()?;
        let handle = sys::CUipcEventHandle { reserved: from_words(&handle.words) };
        // SAFETY: as the caller promises, and the call stores a new event.
        unsafe {
            out(|raw| call!(cu, cuIpcOpenEventHandle(raw, handle)))
                .map(|raw| Event::from_raw(self, raw, EventFlags::INTERPROCESS))
        }
    }
}
