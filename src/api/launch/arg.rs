//! One argument of a launch.

use bytemuck::{NoUninit, Pod};

use crate::base::AccessKind;
use crate::op::Shape;
use crate::{Arg, AsView, AsViewMut, DeviceView, DeviceViewMut, ParamKind};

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

impl<'a> Arg<'a> {
    /// A pointer to a buffer that the kernel reads, as `&buffer` gives.
    #[inline]
    pub fn reading<T: Pod>(buffer: &'a impl AsView<T>) -> Self {
        Self::pointer(buffer.as_view().access(AccessKind::Read))
    }

    /// A pointer to a buffer that the kernel may write, as `&mut buffer` gives.
    #[inline]
    pub fn writing<T: Pod>(buffer: &'a mut impl AsViewMut<T>) -> Self {
        Self::from(buffer.as_view_mut())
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
}

impl<'a, T: Pod> From<DeviceView<'a, T>> for Arg<'a> {
    fn from(view: DeviceView<'a, T>) -> Self {
        Self::pointer(view.access(AccessKind::Read))
    }
}

impl<'a, T: Pod> From<DeviceViewMut<'a, T>> for Arg<'a> {
    fn from(view: DeviceViewMut<'a, T>) -> Self {
        Self::pointer(view.into_view().access(AccessKind::Write))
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
    ($($ty:ty: $kind:ident),* $(,)?) => {$(
        impl<T: Pod> KernelArg for $ty {
            #[inline]
            fn as_arg(&self) -> Arg<'_> {
                Arg::pointer(self.as_view().access(AccessKind::$kind))
            }
        }
    )*};
}

for_each_buffer!(buffer);
