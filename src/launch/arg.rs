//! One argument of a launch.

use std::any::TypeId;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod};

use crate::ParamKind;
use crate::context::RawContext;
use crate::order::{Access, Retained};
use crate::{AsView, AsViewMut, DeviceView, DeviceViewMut};

/// Something that can be passed to a kernel.
///
/// - Numbers, [`DevicePtr`](crate::DevicePtr) and any [`NoUninit`] struct are passed by value.
/// - `&buffer` and views pass a pointer that the kernel reads. `&mut buffer`, mutable views and
///   [`shared_mut`](crate::DeviceSlice::shared_mut) pass one that it may also write.
/// - [`Arg`] has the rest: null, an optional buffer, a padded struct, raw bytes.
///
/// Implement it for a type of your own by returning the `Arg` of what it wraps. For one that is written,
/// that is `Arg::from(self.buffer.shared_mut())`, since this takes `&self`.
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
        kind: ParamKind,
        is_padded: bool,
        borrow: PhantomData<&'a [u8]>,
    },
    Pointer {
        address: u64,
        access: Option<Access<'a>>,
    },
    /// Bytes through which the kernel reaches memory.
    Description {
        start: *const u8,
        size: usize,
        access: Access<'a>,
        object: Option<Object<'a>>,
    },
}

/// A driver object that a graph must own, and the only context in which it means anything.
type Object<'a> = (&'a Retained, &'a RawContext);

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
    ///
    /// Padding is uninitialised, so cudrive never reads the value. [`Graph::kernel_node`](crate::Graph::kernel_node)
    /// gives no bytes for it, and [`Graph::parallelize`](crate::Graph::parallelize) leaves the launch in its place.
    #[inline]
    pub fn padded<T: Copy>(value: &'a T) -> Self {
        Self::by_value(value, ParamKind::Unknown, true)
    }

    /// These bytes, as one parameter.
    #[inline]
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self::by_value(bytes, ParamKind::Unknown, false)
    }

    #[inline]
    fn by_value<T: ?Sized>(value: &'a T, kind: ParamKind, is_padded: bool) -> Self {
        let (start, size) = (std::ptr::from_ref(value).cast(), size_of_val(value));
        Self(Value::Bytes { start, size, kind, is_padded, borrow: PhantomData })
    }

    pub(crate) fn describing<T>(
        value: &'a T,
        access: Access<'a>,
        object: Option<Object<'a>>,
    ) -> Self {
        Self(Value::Description {
            start: std::ptr::from_ref(value).cast(),
            size: size_of::<T>(),
            access,
            object,
        })
    }

    #[inline]
    pub(super) fn object(&self) -> Option<Object<'a>> {
        if let Value::Description { object, .. } = self.0 { object } else { None }
    }

    pub(crate) fn is_padded(&self) -> bool {
        matches!(self.0, Value::Bytes { is_padded: true, .. })
    }

    #[inline]
    pub(super) fn shape(&self) -> Shape {
        match self.0 {
            Value::Bytes { size, kind, .. } => Shape { size, kind, is_pointer: false },
            Value::Pointer { .. } => Shape::POINTER,
            Value::Description { size, .. } => Shape::opaque(size),
        }
    }

    #[inline]
    pub(super) fn access(&self) -> Option<Access<'a>> {
        match self.0 {
            Value::Bytes { .. } => None,
            Value::Pointer { access, .. } => access,
            Value::Description { access, .. } => Some(access),
        }
    }

    #[inline]
    pub(super) fn address(&self) -> u64 {
        if let Value::Pointer { address, .. } = self.0 { address } else { 0 }
    }

    /// Its entry in `kernelParams`, which the driver only reads. That points to a copy of its
    /// `address`: with no pointer into the arguments, the compiler can fold their checks.
    #[inline]
    pub(super) fn as_param(&self, address: &u64) -> *mut c_void {
        match self.0 {
            Value::Bytes { start, .. } | Value::Description { start, .. } => {
                start.cast_mut().cast()
            }
            Value::Pointer { .. } => std::ptr::from_ref(address).cast_mut().cast(),
        }
    }
}

/// As much of an argument's type as can be checked.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub size: usize,
    pub kind: ParamKind,
    pub is_pointer: bool,
}

impl Shape {
    pub const POINTER: Self =
        Self { size: size_of::<u64>(), kind: ParamKind::Integer, is_pointer: true };

    #[inline]
    pub fn opaque(size: usize) -> Self {
        Self { size, kind: ParamKind::Unknown, is_pointer: false }
    }

    #[inline]
    pub fn of<T: 'static>() -> Self {
        macro_rules! is_one_of {
            ($($ty:ty)*) => { $(TypeId::of::<T>() == TypeId::of::<$ty>())||* };
        }
        let kind = if is_one_of!(f32 f64) {
            ParamKind::Float
        } else if is_one_of!(u8 i8 u16 i16 u32 i32 u64 i64 usize isize bool) {
            ParamKind::Integer
        } else {
            ParamKind::Unknown
        };
        Self { size: size_of::<T>(), kind, is_pointer: false }
    }

    /// Such as "a float (8 bytes)".
    pub fn describe(self) -> String {
        describe(self.size, self.kind, if self.is_pointer { "a pointer" } else { "an integer" })
    }
}

pub(super) fn describe(size: usize, kind: ParamKind, integer: &str) -> String {
    let noun = match kind {
        ParamKind::Float => "a float",
        ParamKind::Integer => integer,
        ParamKind::Unknown => "a value",
    };
    format!("{noun} ({size} byte{})", if size == 1 { "" } else { "s" })
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arg({})", self.shape().describe())
    }
}

impl<'a, T: Pod> From<DeviceView<'a, T>> for Arg<'a> {
    fn from(view: DeviceView<'a, T>) -> Self {
        Self::pointer(view.access(false))
    }
}

impl<'a, T: Pod> From<DeviceViewMut<'a, T>> for Arg<'a> {
    fn from(view: DeviceViewMut<'a, T>) -> Self {
        Self::pointer(view.into_view().access(true))
    }
}

impl KernelArg for Arg<'_> {
    #[inline]
    fn as_arg(&self) -> Arg<'_> {
        *self
    }
}

#[diagnostic::do_not_recommend]
impl<T: NoUninit> KernelArg for T {
    #[inline]
    fn as_arg(&self) -> Arg<'_> {
        Arg::by_value(self, Shape::of::<T>().kind, false)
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
