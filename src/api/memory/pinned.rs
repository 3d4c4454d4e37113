//! Host memory that the device can use while the host goes on.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::slice::{check_can_be_given_away, give_away};
use crate::alloc::{Buffer, Kind, RawMemory, Region, byte_count, host_ptr};
use crate::base::{Mutex, Rank};
use crate::driver::{Destroy, Owned, RawContext, call, out, report, retry_once};
use crate::{Context, Error, Refused, Result, sys};

/// Elements in page-locked host memory, which is mapped into the device's addresses.
///
/// To the device it is a buffer like any other: [`Stream::copy`](crate::Stream::copy) moves it or
/// its views at the link's full speed without blocking, and kernels can take it. The host gets at
/// it through a guard, which first waits for the device. While a guard lives, device work that
/// conflicts with it fails.
///
/// Pinning is slow and dropping waits for the device, so keep these and reuse them.
#[doc(alias = "PinnedHostSlice")]
pub struct PinnedSlice<T> {
    buffer: Buffer,
    context: Context,
    len: usize,
    element: PhantomData<T>,
}

buffer_type!(PinnedSlice);

/// A vector that stays where it is for as long as the driver has it pinned.
struct Registered<T> {
    start: u64,
    /// It is leaked if unpinning fails, since the driver may still have it.
    elements: Mutex<ManuallyDrop<Vec<T>>>,
}

impl<T: Send + 'static> Destroy for Registered<T> {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: this is the start that was registered, and its owner has outlasted its uses.
        unsafe { call!(context.driver, cuMemHostUnregister(host_ptr(self.start).cast())) }?;
        drop(std::mem::take(&mut **self.elements.lock()));
        Ok(())
    }
}

impl Context {
    /// Allocates `len` elements of pinned host memory, whose bytes are all zero.
    #[doc(alias = "cuMemHostAlloc", alias = "cuMemAllocHost")]
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedSlice<T>> {
        self.pin(len, 0)
    }

    /// As [`alloc_pinned`](Self::alloc_pinned), but not cached by the processor. Some systems upload from
    /// it faster, and all read it very slowly on the host.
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

    /// Pins `elements` where they are, with no copy. They come back with the error if that fails.
    ///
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
        mut elements: Vec<T>,
    ) -> Result<PinnedSlice<T>, Refused<Vec<T>>> {
        let len = elements.len();
        let bytes = size_of_val(&elements[..]);
        let start = elements.as_mut_ptr().expose_provenance() as u64;
        if bytes == 0 {
            return Ok(PinnedSlice::new(self, Region::empty(), len));
        }
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the vector has these bytes, and is kept until they are unregistered.
        let registered = self.raw_context().enter().and_then(|cu| unsafe {
            call!(cu, cuMemHostRegister_v2(host_ptr(start).cast(), bytes, flags))?;
            self.device_address_of(start).inspect_err(|_| {
                report(retry_once(|| call!(cu, cuMemHostUnregister(host_ptr(start).cast()))))
            })
        });
        let cannot_pin = |error: Error| error.prefix(format_args!("cannot pin {bytes} bytes"));
        let address = match registered {
            Ok(address) => address,
            Err(error) => return Err(Refused::new(cannot_pin(error), elements)),
        };
        let elements = Mutex::new(Rank::Table, ManuallyDrop::new(elements));
        // SAFETY: it was just registered, and the device reaches it at that address until it no longer is.
        let region = unsafe {
            let owner = Owned::new(self.raw_context(), Registered { start, elements });
            Region::foreign(self.raw_context(), address, bytes, None, Some(Arc::new(owner)))
        };
        Ok(PinnedSlice::new(self, region.on_host(start, address), len))
    }

    fn pin<T: Pod>(&self, len: usize, flags: u32) -> Result<PinnedSlice<T>> {
        let bytes = byte_count::<T>(len)?;
        if bytes == 0 {
            return Ok(PinnedSlice::new(self, Region::empty(), len));
        }
        let allocate = || RawMemory::pinned(self.raw_context(), bytes, flags);
        let block = self.0.make_room_for(bytes, "pinned", allocate)?;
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

    /// The context that made it. Every context's streams can use it, unless it is registered or
    /// write-combined on a system that maps those to other addresses.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Takes over pinned memory.
    ///
    /// # Safety
    /// `elements` are at the start of a live allocation by `cuMemHostAlloc` in `context`, portable, mapped and
    /// not write-combined, and are initialised. Nothing else uses or frees it.
    pub unsafe fn from_raw(context: &Context, elements: NonNull<[T]>) -> Self {
        let (start, len) = (elements.cast::<T>(), elements.len());
        // What `into_raw` gives for no bytes was never allocated.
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

    /// Waits for its uses, and hands over the duty to free it, by `cuMemFreeHost` or
    /// [`from_raw`](Self::from_raw). With no bytes, the pointer is dangling. It is valid while its context lives.
    ///
    /// If it is registered, or a graph or an export shares it, it comes back with the error.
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
