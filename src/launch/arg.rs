//! One argument of a launch.

use std::any::TypeId;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod};

use crate::library::ValueClass;
use crate::order::Access;
use crate::{AsView, AsViewMut, DeviceView, DeviceViewMut};

/// Something that can be passed to a kernel.
///
/// - Numbers, [`DevicePtr`](crate::DevicePtr) and any [`NoUninit`] struct are passed by value.
/// - `&buffer` and views pass a pointer that the kernel reads. `&mut buffer`, mutable views and
///   [`shared_mut`](crate::DeviceSlice::shared_mut) pass one that it may also write.
/// - [`Arg`] has the rest: null, an optional buffer, a padded struct, raw bytes.
///
/// Implement it for a type of your own by returning the `Arg` of what it wraps, such as
/// [`Arg::reading`] of its buffer or [`Arg::from`] a view.
#[doc(alias = "DeviceRepr", alias = "PushKernelArg")]
#[diagnostic::on_unimplemented(
    note = "pass a buffer as `&buffer` or `&mut buffer` and a number by value; derive \
            `bytemuck::NoUninit` for a struct, or wrap it in `Arg::padded`"
)]
pub trait KernelArg {
    /// What the kernel gets.
    fn as_arg(&self) -> Arg<'_>;
}

/// What a kernel gets for one parameter.
#[derive(Clone, Copy)]
pub struct Arg<'a>(Value<'a>);

#[derive(Clone, Copy)]
enum Value<'a> {
    /// Borrowed bytes, which may include padding and so can't be a slice.
    Bytes {
        start: *const u8,
        size: usize,
        class: ValueClass,
        borrow: PhantomData<&'a [u8]>,
    },
    Pointer {
        address: u64,
        access: Option<Access<'a>>,
    },
}

impl<'a> Arg<'a> {
    /// A null pointer.
    #[inline]
    pub fn null() -> Self {
        Self(Value::Pointer { address: 0, access: None })
    }

    /// A pointer to a buffer that the kernel reads, as `&buffer` gives.
    #[inline]
    pub fn reading<T: Pod>(buffer: &'a impl AsView<T>) -> Self {
        Self::pointer(buffer.as_view().access(false))
    }

    /// A pointer to a buffer that the kernel may write, as `&mut buffer` gives.
    #[inline]
    pub fn writing<T: Pod>(buffer: &'a mut impl AsViewMut<T>) -> Self {
        Self::from(buffer.as_view_mut())
    }

    #[inline]
    fn pointer(access: Access<'a>) -> Self {
        Self(Value::Pointer { address: access.address(), access: Some(access) })
    }

    /// The buffer if there is one, or else a null pointer.
    ///
    /// Pass `&Some(&buffer)` for one that is read, and `&Some(&mut buffer)` for one that is written.
    #[inline]
    pub fn optional(buffer: &'a Option<impl KernelArg>) -> Self {
        buffer.as_ref().map_or_else(Self::null, KernelArg::as_arg)
    }

    /// A `#[repr(C)]` struct by value, though it has padding.
    #[inline]
    pub fn padded<T: Copy>(value: &'a T) -> Self {
        Self::by_value(value, ValueClass::Opaque)
    }

    /// These bytes, as one parameter.
    #[inline]
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self::by_value(bytes, ValueClass::Opaque)
    }

    #[inline]
    fn by_value<T: ?Sized>(value: &'a T, class: ValueClass) -> Self {
        let (start, size) = (std::ptr::from_ref(value).cast(), size_of_val(value));
        Self(Value::Bytes { start, size, class, borrow: PhantomData })
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        match self.0 {
            Value::Bytes { size, .. } => size,
            Value::Pointer { .. } => size_of::<u64>(),
        }
    }

    #[inline]
    pub(super) fn class(&self) -> ValueClass {
        match self.0 {
            Value::Bytes { class, .. } => class,
            Value::Pointer { .. } => ValueClass::Integer,
        }
    }

    #[inline]
    pub(super) fn access(&self) -> Option<Access<'a>> {
        match self.0 {
            Value::Bytes { .. } => None,
            Value::Pointer { access, .. } => access,
        }
    }

    /// Its entry in `kernelParams`, valid while `self` stays where it is. The driver only reads it.
    #[inline]
    pub(super) fn as_param(&self) -> *mut c_void {
        match &self.0 {
            Value::Bytes { start, .. } => start.cast_mut().cast(),
            Value::Pointer { address, .. } => std::ptr::from_ref(address).cast_mut().cast(),
        }
    }

    /// Such as "a float (8 bytes)".
    pub(super) fn describe(&self) -> String {
        match self.0 {
            Value::Bytes { size, class, .. } => describe(size, class, "integer"),
            Value::Pointer { .. } => "a pointer (8 bytes)".to_owned(),
        }
    }
}

pub(super) fn describe(size: usize, class: ValueClass, integer: &str) -> String {
    let (noun, plural) =
        (if class == ValueClass::Float { "a float" } else { "a value" }, size != 1);
    let noun = if class == ValueClass::Integer { format!("an {integer}") } else { noun.to_owned() };
    format!("{noun} ({size} byte{})", if plural { "s" } else { "" })
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arg({})", self.describe())
    }
}

impl<'a, T: Pod> From<DeviceView<'a, T>> for Arg<'a> {
    fn from(view: DeviceView<'a, T>) -> Self {
        Self::pointer(view.access(false))
    }
}

impl<'a, T: Pod> From<DeviceViewMut<'a, T>> for Arg<'a> {
    fn from(view: DeviceViewMut<'a, T>) -> Self {
        Self::pointer(view.into_access())
    }
}

impl KernelArg for Arg<'_> {
    #[inline]
    fn as_arg(&self) -> Arg<'_> {
        *self
    }
}

impl<T: NoUninit> KernelArg for T {
    #[inline]
    fn as_arg(&self) -> Arg<'_> {
        macro_rules! is_one_of {
            ($($ty:ty)*) => { $(TypeId::of::<T>() == TypeId::of::<$ty>())||* };
        }
        let class = if is_one_of!(f32 f64) {
            ValueClass::Float
        } else if is_one_of!(u8 i8 u16 i16 u32 i32 u64 i64 usize isize bool) {
            ValueClass::Integer
        } else {
            ValueClass::Opaque
        };
        Arg::by_value(self, class)
    }
}

macro_rules! buffer {
    ($($ty:ty: $writes:literal),* $(,)?) => {$(
        impl<T: Pod> KernelArg for $ty {
            #[inline]
            fn as_arg(&self) -> Arg<'_> {
                Arg::pointer(self.as_view().access($writes))
            }
        }
    )*};
}

for_each_buffer!(buffer);
