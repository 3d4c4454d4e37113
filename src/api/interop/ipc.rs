//! Sharing memory and events with other processes, on Unix.
//!
//! A handle is plain bytes, which you can send through a pipe or a file. Pools and physical memory
//! are shared as file descriptors, by inheritance or over a Unix socket.
//!
//! cudrive orders work only within one process. Use a shared event to order work between processes.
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
use crate::base::{Retained, bail};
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
            /// The size of the memory, or zero for an event.
            bytes: u64,
        }

        // SAFETY: it consists of 64-bit integers, which may be zero.
        unsafe impl Zeroable for $name {}
        // SAFETY: it consists of 64-bit integers, with no padding between them.
        unsafe impl Pod for $name {}
    )*};
}

handles! {
    /// Identifies a buffer from [`Stream::alloc_plain`] to another process.
    BufferHandle,
    /// Identifies a buffer to a process that has opened the buffer's pool.
    PoolBufferHandle,
    /// Identifies an event to another process.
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

/// A block of another process's pool. The pool must outlive the block.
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
    /// Returns a handle for [`Stream::open_ipc_buffer`].
    ///
    /// Calls [`cuIpcGetMemHandle`](crate::sys::Driver::cuIpcGetMemHandle).
    ///
    /// # Errors
    /// Fails unless the buffer is from [`alloc_plain`](Stream::alloc_plain).
    #[doc(alias = "cuIpcGetMemHandle")]
    pub fn ipc_handle(&self) -> Result<BufferHandle> {
        let (cu, region) = (self.context().raw_context().enter()?, self.region());
        if !region.is_plain() {
            bail!(
                InvalidInput,
                "only memory from alloc_plain has such a handle: to share pooled memory, use a shareable pool"
            );
        }
        // SAFETY: the address starts a live allocation, and the pointer is to a live handle.
        let raw: sys::CUipcMemHandle =
            out(|raw| unsafe { call!(cu, cuIpcGetMemHandle(raw, region.address())) })?;
        Ok(BufferHandle { words: to_words(raw.reserved), bytes: self.byte_len() as u64 })
    }

    /// Returns a handle for [`Stream::open_ipc_pool_buffer`].
    ///
    /// Calls [`cuMemPoolExportPointer`](crate::sys::Driver::cuMemPoolExportPointer).
    ///
    /// # Errors
    /// Fails unless the buffer is from a [shareable](crate::PoolOptions::shareable) pool.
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

/// # Opening other processes' buffers
impl Stream {
    /// Opens another process's buffer as elements of `T`.
    ///
    /// Calls [`cuIpcOpenMemHandle`](crate::sys::Driver::cuIpcOpenMemHandle_v2).
    ///
    /// # Safety
    /// The handle must be exactly as the exporting process made it. That process must keep the
    /// buffer until this process has closed it, which happens when an [import's](Self::import)
    /// owner would be dropped. The two processes must order their uses of the buffer. If the handle
    /// is opened twice, the caller must also order the uses of the two resulting buffers.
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

    /// Opens a buffer of another process's `pool` as elements of `T`.
    ///
    /// Calls [`cuMemPoolImportPointer`](crate::sys::Driver::cuMemPoolImportPointer).
    ///
    /// # Safety
    /// As for [`open_ipc_buffer`](Self::open_ipc_buffer). In addition, the exporting process's
    /// allocation of the buffer must have finished before any use in this process.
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
    /// Returns a handle for [`Context::open_ipc_event`].
    ///
    /// Calls [`cuIpcGetEventHandle`](crate::sys::Driver::cuIpcGetEventHandle).
    ///
    /// # Errors
    /// Fails unless the event has [`EventFlags::INTERPROCESS`].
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

/// Casts the descriptor, because the driver takes its number in a pointer parameter.
fn as_pointer(descriptor: BorrowedFd<'_>) -> *mut c_void {
    std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize)
}

impl MemoryPool {
    /// Returns a file descriptor for [`Context::open_ipc_pool`].
    ///
    /// Calls
    /// [`cuMemPoolExportToShareableHandle`](crate::sys::Driver::cuMemPoolExportToShareableHandle).
    ///
    /// # Errors
    /// Fails unless the pool is [shareable](crate::PoolOptions::shareable).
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
    /// Returns a file descriptor for [`Context::open_ipc_physical`]. The memory lives while any
    /// process holds the memory or a mapping of it.
    ///
    /// Calls [`cuMemExportToShareableHandle`](crate::sys::Driver::cuMemExportToShareableHandle).
    ///
    /// # Errors
    /// Fails unless the memory is [shareable](Context::alloc_physical_shareable).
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

/// # Sharing with other processes
impl Context {
    /// Allocates like [`alloc_physical`](Self::alloc_physical), but the memory can be
    /// [shared](PhysicalMemory::ipc_descriptor) with other processes.
    pub fn alloc_physical_shareable(&self, bytes: usize) -> Result<PhysicalMemory> {
        self.create_physical(bytes, true)
    }

    /// Opens another process's physical memory, whose [`byte_len`](PhysicalMemory::byte_len) is
    /// `bytes`.
    ///
    /// Calls
    /// [`cuMemImportFromShareableHandle`](crate::sys::Driver::cuMemImportFromShareableHandle).
    ///
    /// # Safety
    /// `descriptor` must have been exported from memory of that size. Everyone who maps the memory
    /// must order their uses of it.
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

    /// Opens another process's pool, for [`Stream::open_ipc_pool_buffer`]. Nothing can be allocated
    /// from the opened pool.
    ///
    /// Calls
    /// [`cuMemPoolImportFromShareableHandle`](crate::sys::Driver::cuMemPoolImportFromShareableHandle).
    ///
    /// # Safety
    /// `descriptor` must have been exported from a pool on this context's device.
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

    /// Opens another process's event.
    ///
    /// Calls [`cuIpcOpenEventHandle`](crate::sys::Driver::cuIpcOpenEventHandle).
    ///
    /// # Safety
    /// The handle must be exactly as the exporting process made it. That process must keep the
    /// event for as long as this process uses it.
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
