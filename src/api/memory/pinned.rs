//! Page-locked host memory, which the device can use asynchronously.

use std::marker::PhantomData;

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::slice::{check_can_be_given_away, give_away};
use crate::alloc::{Buffer, Kind, RawMemory, Region, byte_count, host_ptr};

use crate::driver::{Destroy, Owned, Raw, RawContext, UserValue, call, out, report, retry_once};
use crate::queue::Need;
use crate::{Context, Error, Refused, Result, sys};

/// A buffer in page-locked host memory, which is mapped into the device's address space.
///
/// Device work uses it like any other buffer. [`Stream::copy`](crate::Stream::copy) transfers the
/// buffer or its views at the link's full speed without blocking, and kernels can take the buffer
/// as an argument.
///
/// The host accesses the elements through a guard, which first waits for the device. While a guard
/// lives, device work that conflicts with the guard fails.
///
/// Pinning is slow and dropping synchronizes the device, so reuse these buffers.
#[doc(alias = "PinnedHostSlice")]
pub struct PinnedSlice<T> {
    buffer: Buffer,
    context: Context,
    len: usize,
    element: PhantomData<T>,
}

buffer_type!(PinnedSlice);

impl<T> PinnedSlice<T> {
    /// Returns the context that created the buffer.
    ///
    /// Every context's streams can use the buffer, unless the memory is registered or
    /// write-combined on a system that maps such memory to different device addresses.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

/// The owner of some memory, which stays where it is for as long as the driver has that memory pinned.
struct Registered<O> {
    start: u64,
    /// From a box. Leaked if unpinning fails, since the driver may still use the memory.
    owner: Raw<O>,
}

impl<O: Send + 'static> Destroy for Registered<O> {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: this is the start that was registered, and its owner has outlasted its uses. Nothing else frees
        // the box, and nothing borrows from it any more.
        unsafe {
            call!(context.driver, cuMemHostUnregister(host_ptr(self.start).cast()))?;
            drop(UserValue::new(Box::from_raw(self.owner.0)));
        }
        Ok(())
    }
}

/// # Pinned host memory
impl Context {
    /// Allocates `len` elements of zeroed, pinned host memory.
    ///
    /// Calls [`cuMemHostAlloc`](crate::sys::Driver::cuMemHostAlloc).
    #[doc(alias = "cuMemHostAlloc", alias = "cuMemAllocHost")]
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedSlice<T>> {
        self.pin(len, 0)
    }

    /// Allocates like [`alloc_pinned`](Self::alloc_pinned), but the memory is write-combined, so
    /// the CPU does not cache it.
    ///
    /// Some systems upload faster from such memory. Reading it on the host is always very slow.
    #[doc(alias = "CU_MEMHOSTALLOC_WRITECOMBINED")]
    pub fn alloc_write_combined<T: Pod>(&self, len: usize) -> Result<PinnedSlice<T>> {
        self.pin(len, sys::CU_MEMHOSTALLOC_WRITECOMBINED)
    }

    /// Allocates a pinned copy of `source`.
    pub fn alloc_pinned_from<T: Pod>(&self, source: &[T]) -> Result<PinnedSlice<T>> {
        let mut pinned = self.alloc_pinned(source.len())?;
        pinned.write()?.copy_from_slice(source);
        Ok(pinned)
    }

    /// Pins `elements` in place, with no copy.
    ///
    /// Calls [`cuMemHostRegister`](crate::sys::Driver::cuMemHostRegister_v2).
    ///
    /// # Errors
    /// Gives the vector back if pinning fails.
    ///
    /// # Examples
    /// ```
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let ctx = cudrive::Context::new(0)?;
    /// # let stream = ctx.create_stream()?;
    /// let mut pinned = ctx.register_pinned(vec![1u8; 4096])?;
    /// stream.zero(&mut pinned.slice_mut(1..))?;
    /// assert_eq!(pinned.read()?[..2], [1, 0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "cuMemHostRegister")]
    pub fn register_pinned<T: Pod + Send>(
        &self,
        elements: Vec<T>,
    ) -> Result<PinnedSlice<T>, Refused<Vec<T>>> {
        self.register_owner(elements)
    }

    /// Pins the memory of any `owner` in place, such as a mapped file or another crate's array. The
    /// owner is dropped after the buffer and its uses.
    ///
    /// # Errors
    /// Gives the owner back if pinning fails. Some systems cannot pin a file that is mapped shared
    /// and writable.
    pub fn register_owner<T: Pod, O: AsMut<[T]> + Send + 'static>(
        &self,
        owner: O,
    ) -> Result<PinnedSlice<T>, Refused<O>> {
        // SAFETY: the pointer is to a live owner, and the slice is its own to write.
        unsafe { self.register(owner, 0, |owner| (*owner).as_mut()) }
    }

    /// As [`register_owner`](Self::register_owner), for memory that must not be written, such as a
    /// file that is mapped read-only. Writing the buffer fails with
    /// [`ReadOnly`](crate::ErrorKind::ReadOnly).
    ///
    /// # Errors
    /// Also fails if the device cannot pin memory as read-only, or if the memory shares a page with
    /// memory that is pinned for writing.
    #[doc(alias = "CU_MEMHOSTREGISTER_READ_ONLY")]
    pub fn register_owner_read_only<T: Pod, O: AsRef<[T]> + Send + 'static>(
        &self,
        owner: O,
    ) -> Result<PinnedSlice<T>, Refused<O>> {
        // SAFETY: the pointer is to a live owner, and with that flag the slice is only read.
        unsafe {
            self.register(owner, sys::CU_MEMHOSTREGISTER_READ_ONLY, |owner| {
                std::ptr::from_ref((*owner).as_ref()).cast_mut()
            })
        }
    }

    /// # Safety
    /// `elements` gives a slice that lasts while the owner is neither moved nor used, and that may be written unless
    /// `flags` say that it is read-only.
    unsafe fn register<T: Pod, O: Send + 'static>(
        &self,
        owner: O,
        flags: u32,
        elements: impl FnOnce(*mut O) -> *mut [T],
    ) -> Result<PinnedSlice<T>, Refused<O>> {
        let owner = Box::into_raw(Box::new(owner));
        let elements = elements(owner);
        let (len, start) = (elements.len(), elements.expose_provenance() as u64);
        let bytes = len * size_of::<T>();
        // SAFETY: it came from a box, and each path below takes it back at most once.
        let take_back = || *unsafe { Box::from_raw(owner) };
        if bytes == 0 {
            drop(take_back());
            return Ok(PinnedSlice::new(self, Region::empty(), len));
        }
        let is_read_only = flags & sys::CU_MEMHOSTREGISTER_READ_ONLY != 0;
        let flags = flags | sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the owner has these bytes, and is kept until they are unregistered.
        let registered = self.raw_context().enter().and_then(|cu| unsafe {
            call!(cu, cuMemHostRegister_v2(host_ptr(start).cast(), bytes, flags))?;
            self.device_address_of(start).inspect_err(|_| {
                report(retry_once(|| call!(cu, cuMemHostUnregister(host_ptr(start).cast()))))
            })
        });
        let cannot_pin = |error: Error| error.prefix(format_args!("cannot pin {bytes} bytes"));
        let address = match registered {
            Ok(address) => address,
            Err(error) => return Err(Refused::new(cannot_pin(error), take_back())),
        };

        // SAFETY: it was just registered, and the device reaches it at that address until it no longer is.
        let mut region = unsafe {
            let owner = Owned::new(self.raw_context(), Registered { start, owner: Raw(owner) });
            Region::foreign(self.raw_context(), address, bytes, None, Some(Arc::new(owner)))
        };
        region.is_read_only = is_read_only;
        Ok(PinnedSlice::new(self, region.on_host(start, address), len))
    }

    fn pin<T: Pod>(&self, len: usize, flags: u32) -> Result<PinnedSlice<T>> {
        let bytes = byte_count::<T>(len)?;
        if bytes == 0 {
            return Ok(PinnedSlice::new(self, Region::empty(), len));
        }
        let allocate = || RawMemory::pinned(self.raw_context(), bytes, flags);
        let block = self.0.make_room_for(bytes, Need::Host("pinned"), allocate)?;
        let start = block.address;
        // SAFETY: the block has that many bytes, and nothing else knows of it yet.
        unsafe { host_ptr(start).write_bytes(0, bytes) };
        let address = if flags == 0 { start } else { self.device_address_of(start)? };
        Ok(PinnedSlice::new(self, Region::owning(block, bytes, None).on_host(start, address), len))
    }

    fn device_address_of(&self, start: u64) -> Result<u64> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the pointer is to a live integer, and the driver checks the other.
        out(|address| unsafe {
            call!(cu, cuMemHostGetDevicePointer_v2(address, host_ptr(start).cast(), 0))
        })
    }
}

impl<T: Pod> PinnedSlice<T> {
    fn new(context: &Context, region: Region, len: usize) -> Self {
        Self { buffer: region.into(), context: context.clone(), len, element: PhantomData }
    }

    /// Takes ownership of pinned memory.
    ///
    /// # Safety
    /// `elements` must be initialised, and be at the start of a live allocation that
    /// `cuMemHostAlloc` made in `context`. The allocation must be portable, mapped and not
    /// write-combined. Nothing else may use or free it.
    pub unsafe fn from_raw(context: &Context, elements: NonNull<[T]>) -> Self {
        let (start, len) = (elements.cast::<T>(), elements.len());
        // The dangling pointer that `into_raw` returns for zero bytes was never allocated.
        if start == NonNull::dangling() {
            return Self::new(context, Region::empty(), len);
        }
        let address = start.as_ptr().expose_provenance() as u64;
        let memory = RawMemory { address, kind: Kind::Pinned };
        // SAFETY: as the caller promises.
        let block = unsafe { Owned::new(context.raw_context(), memory) };
        let region = Region::owning(block, len * size_of::<T>(), None);
        Self::new(context, region.on_host(address, address), len)
    }

    /// Waits for the buffer's uses, and gives up ownership. The caller must free the memory with
    /// `cuMemFreeHost`, or pass it to [`from_raw`](Self::from_raw).
    ///
    /// The pointer is valid while the buffer's context lives. For a buffer of zero bytes, the
    /// pointer is dangling.
    ///
    /// # Errors
    /// Fails, and gives the buffer back, if the buffer is [registered](Context::register_pinned) or
    /// a graph or an export shares it.
    pub fn into_raw(mut self) -> Result<NonNull<[T]>, Refused<Self>> {
        let checked = check_can_be_given_away(&mut self.buffer, &self.context);
        match checked.and_then(|()| Ok(self.write()?.elements())) {
            Ok(elements) => {
                give_away(self.buffer);
                Ok(elements)
            }
            Err(error) => Err(Refused::new(error, self)),
        }
    }
}
