//! One argument of a launch.

use std::any::TypeId;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use crate::alloc::Access;
use crate::base::Retained;
use crate::driver::RawContext;
use crate::image::ParamKind;

/// The argument for one kernel parameter.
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

/// A driver object that a graph must retain, and the only context in which the object is valid.
type Object<'a> = (&'a Retained, &'a RawContext);

impl<'a> Arg<'a> {
    /// Creates a null pointer argument.
    #[inline]
    pub fn null() -> Self {
        Self(Value::Pointer { address: 0, access: None })
    }

    #[inline]
    pub(crate) fn pointer(access: Access<'a>) -> Self {
        Self(Value::Pointer { address: access.address(), access: Some(access) })
    }

    #[inline]
    pub(crate) fn by_value<T: ?Sized>(value: &'a T, kind: ParamKind, is_padded: bool) -> Self {
        let (start, size) = (std::ptr::from_ref(value).cast(), size_of_val(value));
        Self(Value::Bytes { start, size, kind, is_padded, borrow: PhantomData })
    }

    pub(crate) fn describing<T>(
        value: &'a T,
        access: Access<'a>,
        object: Option<Object<'a>>,
    ) -> Self {
        let (start, size) = (std::ptr::from_ref(value).cast(), size_of::<T>());
        Self(Value::Description { start, size, access, object })
    }

    #[inline]
    pub(crate) fn object(&self) -> Option<Object<'a>> {
        if let Value::Description { object, .. } = self.0 { object } else { None }
    }

    pub(crate) fn is_padded(&self) -> bool {
        matches!(self.0, Value::Bytes { is_padded: true, .. })
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        match self.0 {
            Value::Bytes { size, kind, .. } => Shape { size, kind, is_pointer: false },
            Value::Pointer { .. } => Shape::POINTER,
            Value::Description { size, .. } => Shape::opaque(size),
        }
    }

    #[inline]
    pub(crate) fn access(&self) -> Option<Access<'a>> {
        match self.0 {
            Value::Bytes { .. } => None,
            Value::Pointer { access, .. } => access,
            Value::Description { access, .. } => Some(access),
        }
    }

    #[inline]
    pub(crate) fn address(&self) -> u64 {
        if let Value::Pointer { address, .. } = self.0 { address } else { 0 }
    }

    /// Returns the argument's entry in `kernelParams`, which the driver only reads. For a pointer,
    /// the entry points to `address`, a copy: with no pointer into the arguments, the compiler can
    /// fold their checks.
    #[inline]
    pub(crate) fn as_param(&self, address: &u64) -> *mut c_void {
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
pub(crate) struct Shape {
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

    /// Returns a description such as "a float (8 bytes)".
    pub fn describe(self) -> String {
        describe(self.size, self.kind, if self.is_pointer { "a pointer" } else { "an integer" })
    }
}

pub(crate) fn describe(size: usize, kind: ParamKind, integer: &str) -> String {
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
