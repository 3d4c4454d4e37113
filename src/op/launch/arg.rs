//! One argument of a launch.

use std::any::TypeId;
use std::ffi::c_void;
use std::fmt;

use super::Signature;
use crate::alloc::Access;
use crate::base::{AccessKind, Retained};
use crate::driver::RawContext;
use crate::image::ParamKind;

/// The argument for one kernel parameter.
#[derive(Clone, Copy)]
pub struct Arg<'a> {
    /// Bytes that are borrowed for `'a`, and may include padding. Null for a pointer.
    start: *const u8,
    pub(crate) shape: Shape,
    pub(super) is_padded: bool,
    /// The memory that the kernel reaches through the argument.
    pub(super) access: Option<Access<'a>>,
    /// The access is a write, unless the kernel's code shows that it only reads.
    pub(crate) is_inferred: bool,
    /// For a buffer. It is a function so that it costs nothing unless it is checked.
    pub(crate) element: Option<fn() -> Element>,
    pub(super) object: Option<Object<'a>>,
}

/// The type of a buffer's elements.
pub(crate) struct Element {
    pub name: &'static str,
    pub shape: Shape,
}

/// A driver object that a graph must retain, and the only context in which the object is valid.
type Object<'a> = (&'a Retained, &'a RawContext);

impl<'a> Arg<'a> {
    /// Creates a null pointer argument.
    #[inline]
    pub fn null() -> Self {
        let (start, shape) = (std::ptr::null(), Shape::POINTER);
        Self {
            start,
            shape,
            is_padded: false,
            access: None,
            is_inferred: false,
            element: None,
            object: None,
        }
    }

    #[inline]
    pub(crate) fn pointer<T: 'static>(access: Access<'a>) -> Self {
        let element = || Element { name: std::any::type_name::<T>(), shape: Shape::of::<T>() };
        Self { access: Some(access), element: Some(element), ..Self::null() }
    }

    /// What a kernel does to the memory, if this is its argument number `index`.
    #[inline(always)]
    pub(super) fn access_by(&self, kernel: &Signature, index: usize) -> Option<Access<'a>> {
        match self.is_inferred && kernel.is_written(index) == Some(false) {
            true => self.access.map(|access| Access { kind: AccessKind::Read, ..access }),
            false => self.access,
        }
    }

    #[inline]
    pub(crate) fn declares_a_read(&self) -> bool {
        self.access.is_some_and(|access| access.kind == AccessKind::Read)
    }

    #[inline]
    pub(crate) fn by_value<T: ?Sized>(value: &'a T, kind: ParamKind, is_padded: bool) -> Self {
        let shape = Shape { size: size_of_val(value), kind, is_pointer: false };
        Self { start: std::ptr::from_ref(value).cast(), shape, is_padded, ..Self::null() }
    }

    /// Bytes through which the kernel reaches memory, such as a texture's handle.
    pub(crate) fn describing<T>(
        value: &'a T,
        access: Access<'a>,
        object: Option<Object<'a>>,
    ) -> Self {
        Self { access: Some(access), object, ..Self::by_value(value, ParamKind::Unknown, false) }
    }

    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.access.map_or(0, Access::address)
    }

    /// Returns the argument's entry in `kernelParams`, which the driver only reads. For a pointer,
    /// the entry points to `address`, a copy: with no pointer into the arguments, the compiler can
    /// fold their checks.
    #[inline]
    pub(crate) fn as_param(&self, address: &u64) -> *mut c_void {
        let value =
            if self.shape.is_pointer { std::ptr::from_ref(address).cast() } else { self.start };
        value.cast_mut().cast()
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
        write!(f, "Arg({})", self.shape.describe())
    }
}
