//! The structs of DLPack 1's C interface.

use std::ffi::c_void;

use super::DataType;

/// `kDLCUDA`.
pub const DEVICE_CUDA: i32 = 2;
/// `kDLCUDAHost`: pinned memory.
pub const DEVICE_CUDA_HOST: i32 = 3;
/// `kDLCUDAManaged`.
pub const DEVICE_CUDA_MANAGED: i32 = 13;
/// The flag of a tensor that must not be written.
pub const FLAG_READ_ONLY: u64 = 1;
/// The flag of a tensor whose sub-byte elements are each padded to whole bytes, from DLPack 1.1 on.
pub const FLAG_SUBBYTE_TYPE_PADDED: u64 = 4;

/// Where a tensor's data is, and its layout.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DLTensor {
    /// The device's address of the data, or null if the tensor has no elements.
    pub data: *mut c_void,
    /// The kind of memory, such as [`DEVICE_CUDA`].
    pub device_type: i32,
    /// The device's ordinal, or 0 for pinned and managed memory.
    pub device_id: i32,
    /// The number of dimensions.
    pub ndim: i32,
    /// The type of an element.
    pub dtype: DataType,
    /// The size of each dimension.
    pub shape: *mut i64,
    /// The stride of each dimension in elements, or null if the tensor is contiguous.
    pub strides: *mut i64,
    /// The offset in bytes from `data` to the first element.
    pub byte_offset: u64,
}

/// A tensor and its owner, in the form that predates DLPack 1.0. The Python capsule is named
/// `dltensor`.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensor {
    /// The tensor.
    pub dl_tensor: DLTensor,
    /// The producer's private context.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor. The consumer calls the deleter once, when done with the data.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A tensor and its owner. The Python capsule is named `dltensor_versioned`.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensorVersioned {
    /// The major and minor version. In another major version, the fields after `deleter` may
    /// differ.
    pub version: [u32; 2],
    /// The producer's private context.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor. The consumer calls the deleter once, when done with the data.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    /// A bit mask of flags such as [`FLAG_READ_ONLY`].
    pub flags: u64,
    /// The tensor.
    pub dl_tensor: DLTensor,
}
