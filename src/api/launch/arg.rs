//! One argument of a launch.

use bytemuck::{NoUninit, Pod};

use crate::base::AccessKind;
use crate::op::Shape;
use crate::{Arg, AsView, AsViewMut, DeviceView, DeviceViewMut, ParamKind};

/// A value that can be passed to a kernel.
///
/// - Numbers, [`DevicePtr`](crate::DevicePtr) and any [`NoUninit`] struct are passed by value.
/// - `&buffer` and views pass a pointer to memory that the kernel reads. `&mut buffer`, mutable
///   views and [`shared_mut`](crate::DeviceSlice::shared_mut) pass a pointer to memory that the
///   kernel may also write.
/// - [`null`](crate::launch::null) and [`OrNull`](crate::launch::OrNull) pass a null pointer and an
///   optional buffer.
/// - [`Arg`] covers the other cases: a buffer whose use the kernel's code decides, a padded struct
///   and raw bytes.
///
/// To implement the trait for your own type, return the `Arg` of the value that the type wraps. For
/// a buffer that the kernel writes, return `Arg::from(self.buffer.shared_mut())`, because `as_arg`
/// takes `&self`.
#[doc(alias = "DeviceRepr", alias = "PushKernelArg")]
#[diagnostic::on_unimplemented(
    note = "pass a buffer as `&buffer` or `&mut buffer` and a number by value; derive \
            `bytemuck::NoUninit` for a struct, or wrap it in `Arg::padded`"
)]
pub trait KernelArg {
    /// Returns the argument to pass to the kernel.
    fn as_arg(&self) -> Arg<'_>;
}

impl<'a> Arg<'a> {
    /// Creates a pointer argument for a buffer that the kernel reads, like passing `&buffer`.
    #[inline]
    pub fn reading<T: Pod>(buffer: &'a impl AsView<T>) -> Self {
        Self::pointer::<T>(buffer.as_view().access(AccessKind::Read))
    }

    /// Creates a pointer argument for a buffer that the kernel may write, like passing `&mut
    /// buffer`.
    #[inline]
    pub fn writing<T: Pod>(buffer: &'a mut impl AsViewMut<T>) -> Self {
        Self::from(AsView::as_view(buffer).shared_mut())
    }

    /// Creates a pointer argument that declares what the kernel's code does with the buffer: a read if
    /// [`Param::is_written`](crate::Param::is_written) is `Some(false)`, and otherwise a write.
    ///
    /// Use this where the caller does not know which buffers are outputs. The first such launch of a kernel
    /// reads the kernel's PTX.
    ///
    /// ```
    /// use cudrive::{Arg, LaunchConfig};
    ///
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// # let saxpy = stream.context().load_library_file("kernels/vector.ptx")?.kernel("saxpy")?;
    /// let (x, y) = (stream.upload(&[1.0f32])?, stream.zeros::<f32>(1)?);
    /// let args = (2.0f32, Arg::inferred(&x), Arg::inferred(&y), 1u32);
    /// // SAFETY: saxpy reads one float of x and updates one of y.
    /// unsafe { stream.launch(&saxpy, LaunchConfig::for_elements(1), args)? };
    /// assert_eq!(stream.download(&y)?, [2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn inferred<T: Pod>(buffer: &'a impl AsView<T>) -> Self {
        let mut arg = Self::pointer::<T>(buffer.as_view().access(AccessKind::Write));
        arg.is_inferred = true;
        arg
    }

    /// Creates a pointer argument for `buffer`, or a null pointer for `None`.
    ///
    /// Pass `&Some(&buffer)` if the kernel reads the buffer, and `&Some(&mut buffer)` if the kernel
    /// writes it.
    #[inline]
    pub fn optional(buffer: &'a Option<impl KernelArg>) -> Self {
        buffer.as_ref().map_or_else(Self::null, KernelArg::as_arg)
    }

    /// Creates a by-value argument from a `#[repr(C)]` struct that has padding.
    ///
    /// Padding is uninitialised, so cudrive never reads the value.
    /// [`Graph::kernel_node`](crate::Graph::kernel_node) returns no bytes for the argument, and
    /// [`Graph::parallelize`](crate::Graph::parallelize) leaves the launch in its place.
    #[inline]
    pub fn padded<T: Copy>(value: &'a T) -> Self {
        Self::by_value(value, ParamKind::Unknown, true)
    }

    /// Creates an argument that passes `bytes` as one parameter.
    #[inline]
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self::by_value(bytes, ParamKind::Unknown, false)
    }
}

impl<'a, T: Pod> From<DeviceView<'a, T>> for Arg<'a> {
    fn from(view: DeviceView<'a, T>) -> Self {
        Self::pointer::<T>(view.access(AccessKind::Read))
    }
}

impl<'a, T: Pod> From<DeviceViewMut<'a, T>> for Arg<'a> {
    fn from(view: DeviceViewMut<'a, T>) -> Self {
        Self::pointer::<T>(view.into_view().access(AccessKind::Write))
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
                Arg::pointer::<T>(self.as_view().access(AccessKind::$kind))
            }
        }
    )*};
}

for_each_buffer!(buffer);
