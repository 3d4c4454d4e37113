//! Tensors to and from the C structs.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::abi::*;
use super::{Layout, Tensor};
use crate::base::{bail, error};
use crate::{Deleter, DevicePtr, DeviceSpan, Exported, Result, Stream};

const MAJOR_VERSION: u32 = 1;

/// The allocation behind an exported pointer: the C struct, and the data that the struct points to.
#[repr(C)]
struct Handed<M> {
    managed: M,
    _layout: Layout,
    _memory: Exported<u8>,
}

/// # Safety
/// `managed` came from `export`, and this is the only call for it.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: as the caller promises, and it is the first field of its box.
    drop(unsafe { Box::from_raw(managed.cast::<Handed<M>>()) });
}

/// # Safety
/// `deleter` may be called once with `managed`, from any thread.
unsafe fn owner<M: 'static>(
    managed: NonNull<M>,
    deleter: Option<unsafe extern "C" fn(*mut M)>,
) -> Deleter {
    let address = managed.as_ptr().expose_provenance();
    Deleter::new(move || {
        deleter
            .into_iter()
            // SAFETY: as the caller promises.
            .for_each(|deleter| unsafe { deleter(std::ptr::with_exposed_provenance_mut(address)) })
    })
}

impl Tensor {
    /// Imports a producer's tensor, with no copy.
    ///
    /// The producer must have made the tensor ready on `stream`, so pass
    /// [`stream_code`](super::stream_code) to the producer. The tensor's deleter runs once, when
    /// [`Stream::import`] would drop an owner. The deleter also runs if the import fails.
    ///
    /// # Errors
    /// Fails if the tensor is not DLPack version 1, is not in CUDA memory, is on another GPU than
    /// `stream`, has an invalid shape, or has elements that are not whole bytes.
    ///
    /// # Safety
    /// `managed` must be valid by DLPack's rules, and the caller gives up ownership. Other code's
    /// uses of the data must be ordered as [`Stream::import`] requires.
    pub unsafe fn from_versioned(
        stream: &Stream,
        managed: NonNull<DLManagedTensorVersioned>,
    ) -> Result<Self> {
        let fields = managed.as_ptr();
        // SAFETY: as the caller promises. Every version has the first fields, and this one the rest.
        unsafe {
            let (owner, [major, minor]) = (owner(managed, (*fields).deleter), (*fields).version);
            if major != MAJOR_VERSION {
                bail!(
                    Unsupported,
                    "the tensor uses DLPack {major}.{minor}, but cudrive supports only version 1"
                );
            }
            Self::import(stream, (*fields).dl_tensor, (*fields).flags, owner)
        }
    }

    /// Imports a tensor from the struct that predates DLPack 1.0. See
    /// [`from_versioned`](Self::from_versioned).
    ///
    /// # Safety
    /// As for `from_versioned`.
    pub unsafe fn from_legacy(stream: &Stream, managed: NonNull<DLManagedTensor>) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe {
            let DLManagedTensor { dl_tensor, deleter, .. } = managed.read();
            Self::import(stream, dl_tensor, 0, owner(managed, deleter))
        }
    }

    /// # Safety
    /// `tensor` is valid while `owner` lives.
    unsafe fn import(
        stream: &Stream,
        tensor: DLTensor,
        flags: u64,
        owner: Deleter,
    ) -> Result<Self> {
        let DLTensor { device_type, device_id, ndim, dtype, .. } = tensor;
        let own = stream.context().device().ordinal();
        if ![DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED].contains(&device_type) {
            bail!(
                Unsupported,
                "the tensor is on a device of DLPack's type {device_type}, which is not CUDA"
            );
        } else if device_type == DEVICE_CUDA && device_id as usize != own {
            bail!(WrongContext, "the tensor is on GPU {device_id}, but the stream is on GPU {own}");
        } else if ndim < 0 || (ndim > 0 && tensor.shape.is_null()) {
            bail!(InvalidInput, "the tensor has no shape for its {ndim} dimensions");
        }
        let is_padded = flags & FLAG_SUBBYTE_TYPE_PADDED != 0 && !dtype.bits.is_multiple_of(8);
        let read = |array: *mut i64| {
            // SAFETY: each array is null, or has an entry for each dimension.
            (ndim > 0 && !array.is_null())
                .then(|| unsafe { std::slice::from_raw_parts(array, ndim as usize) })
        };
        let layout = Layout::new(read(tensor.shape).unwrap_or_default(), read(tensor.strides))?;
        let size = dtype.bytes(is_padded)?;
        let first = (tensor.data as u64).wrapping_add(tensor.byte_offset);
        let lowest =
            DevicePtr::from_raw(first.wrapping_sub(layout.before.saturating_mul(size) as u64));
        let span = DeviceSpan::new(lowest, layout.span.saturating_mul(size));
        // SAFETY: as the caller promises.
        let storage = unsafe {
            if flags & FLAG_READ_ONLY != 0 {
                stream.import_read_only(span, owner)
            } else {
                stream.import(span, owner)
            }
        }?;
        Ok(Self { storage, dtype, offset: layout.before, layout, device_type, is_padded })
    }

    /// Exports the tensor, with no copy, to a consumer that will use the data on `stream`. See
    /// [`Stream::export`].
    ///
    /// The consumer must call the result's deleter once. The memory stays allocated until then.
    pub fn to_versioned(&self, stream: &Stream) -> Result<NonNull<DLManagedTensorVersioned>> {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(self.is_read_only(), FLAG_READ_ONLY)
            | flag(self.is_padded, FLAG_SUBBYTE_TYPE_PADDED);
        // The oldest version that can describe the tensor.
        let minor = u32::from(self.is_padded || self.dtype.is_newer_than_1_0());
        let manager_ctx = std::ptr::null_mut();
        self.export(stream, |dl_tensor| DLManagedTensorVersioned {
            version: [MAJOR_VERSION, minor],
            manager_ctx,
            deleter: Some(delete),
            flags,
            dl_tensor,
        })
    }

    /// Exports the tensor in the struct that predates DLPack 1.0. See
    /// [`to_versioned`](Self::to_versioned).
    ///
    /// # Errors
    /// Fails if the tensor is read-only or [padded](Self::is_padded), because the older struct has
    /// no flags.
    pub fn to_legacy(&self, stream: &Stream) -> Result<NonNull<DLManagedTensor>> {
        if self.is_read_only() {
            bail!(
                ReadOnly,
                "the tensor is read-only, which only the versioned struct can express: use to_versioned"
            );
        } else if self.is_padded {
            bail!(
                Unsupported,
                "the tensor's sub-byte elements are padded, which only the versioned struct can express: use to_versioned"
            );
        }
        self.export(stream, |dl_tensor| DLManagedTensor {
            dl_tensor,
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(delete),
        })
    }

    fn export<M>(&self, stream: &Stream, wrap: impl FnOnce(DLTensor) -> M) -> Result<NonNull<M>> {
        let memory = match self.is_read_only() {
            true => stream.export(&self.storage),
            false => stream.export_mut(&mut self.storage.shared_mut()),
        }?;
        let mut layout = self.layout.clone();
        let ndim = i32::try_from(layout.shape.len())
            .map_err(|_| error!(InvalidInput, "DLPack allows at most {} dimensions", i32::MAX))?;
        let offset = self.offset * self.dtype.bytes(self.is_padded)?;
        let first = memory.as_span().ptr().wrapping_add(offset).as_raw() as *mut c_void;
        let (device_type, device_id) = self.device();
        let managed = wrap(DLTensor {
            // Some consumers ignore a byte offset, so the pointer is to the first element.
            data: if layout.span == 0 { std::ptr::null_mut() } else { first },
            device_type,
            device_id,
            ndim,
            dtype: self.dtype,
            shape: layout.shape.as_mut_ptr(),
            strides: layout.strides.as_mut_ptr(),
            byte_offset: 0,
        });
        let handed = Box::new(Handed { managed, _layout: layout, _memory: memory });
        Ok(NonNull::from(Box::leak(handed)).cast())
    }
}
