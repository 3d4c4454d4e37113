//! Plain device addresses, for structs and tables that kernels read.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::sys::CUdeviceptr;

/// A device address: `T *` to a kernel.
///
/// The pointer keeps nothing alive and is not tracked. When work reaches a buffer through a
/// pointer, declare that buffer with [`Stream::with_ptrs`](crate::Stream::with_ptrs).
#[repr(transparent)]
#[doc(alias = "CUdeviceptr")]
pub struct DevicePtr<T>(u64, PhantomData<fn() -> T>);

/// A device address and a count of elements: `struct { T *ptr; size_t len; }` to a kernel.
///
/// Like a [`DevicePtr`], a span keeps nothing alive and is not tracked.
#[repr(C)]
pub struct DeviceSpan<T> {
    ptr: DevicePtr<T>,
    len: usize,
}

impl<T> DevicePtr<T> {
    /// Returns the null pointer.
    pub const fn null() -> Self {
        Self::from_raw(0)
    }

    /// Creates a pointer to `address`.
    pub const fn from_raw(address: CUdeviceptr) -> Self {
        Self(address, PhantomData)
    }

    /// Returns the address.
    pub const fn as_raw(self) -> CUdeviceptr {
        self.0
    }

    /// Returns whether the pointer is null. A buffer of zero bytes has a null pointer.
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Returns the same address as a pointer to `U`.
    pub const fn cast<U>(self) -> DevicePtr<U> {
        DevicePtr::from_raw(self.0)
    }

    /// Returns the pointer advanced by `count` elements. Nothing is checked.
    #[must_use]
    pub const fn wrapping_add(self, count: usize) -> Self {
        Self::from_raw(self.0.wrapping_add(count.wrapping_mul(size_of::<T>()) as u64))
    }
}

impl<T> DeviceSpan<T> {
    /// Creates a span of `len` elements that starts at `ptr`.
    pub const fn new(ptr: DevicePtr<T>, len: usize) -> Self {
        Self { ptr, len }
    }

    /// Returns a pointer to the first element.
    pub const fn ptr(self) -> DevicePtr<T> {
        self.ptr
    }

    /// Returns the number of elements.
    pub const fn len(self) -> usize {
        self.len
    }

    /// Returns whether the span has no elements.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }
}

/// Implements the traits of plain data. Deriving them would require `T` to implement them too.
macro_rules! plain_data {
    ($name:ident, $this:ident => $key:expr, $null:expr) => {
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl<T> Default for $name<T> {
            fn default() -> Self {
                $null
            }
        }

        impl<T> PartialEq for $name<T> {
            fn eq(&self, other: &Self) -> bool {
                let key = |$this: &Self| $key;
                key(self) == key(other)
            }
        }

        impl<T> Eq for $name<T> {}

        impl<T> Hash for $name<T> {
            fn hash<H: Hasher>(&self, state: &mut H) {
                let $this = self;
                $key.hash(state);
            }
        }

        // SAFETY: it consists of 64-bit integers, which may be zero.
        unsafe impl<T> Zeroable for $name<T> {}
        // SAFETY: it consists of 64-bit integers, with no padding between them.
        unsafe impl<T: 'static> Pod for $name<T> {}
    };
}

plain_data!(DevicePtr, ptr => ptr.0, Self::null());
plain_data!(DeviceSpan, span => (span.ptr, span.len), Self::new(DevicePtr::null(), 0));

impl<T> fmt::Debug for DevicePtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DevicePtr({:#x})", self.0)
    }
}

impl<T> fmt::Debug for DeviceSpan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceSpan").field("ptr", &self.ptr).field("len", &self.len).finish()
    }
}
