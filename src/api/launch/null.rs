//! Null pointers that typed launches accept.

use std::fmt;
use std::marker::PhantomData;

use super::{Arg, ArgFor, In, KernelArg, Out};

/// A null pointer to `T`, which [`null`] returns.
pub struct Null<T>(PhantomData<fn() -> T>);

/// Returns a null pointer, which is an argument for both [`In<T>`] and [`Out<T>`].
///
/// ```
/// use cudrive::launch::null;
/// use cudrive::{In, LaunchConfig, Out};
///
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let stream = cudrive::Context::new(0)?.create_stream()?;
/// # let library = stream.context().load_library_file("kernels/vector.ptx")?;
/// let saxpy = library.kernel("saxpy")?.typed::<(f32, In<f32>, Out<f32>, u32)>()?;
/// // SAFETY: with a length of zero, saxpy touches no memory.
/// unsafe { stream.launch_typed(&saxpy, LaunchConfig::new(1, 1), (2.0, null(), null(), 0))? };
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub const fn null<T>() -> Null<T> {
    Null(PhantomData)
}

/// A buffer argument that is a null pointer for `None`, as in `OrNull(bias.as_ref())`.
#[derive(Clone, Copy, Debug)]
pub struct OrNull<A>(pub Option<A>);

impl<T> KernelArg for Null<T> {
    #[inline]
    fn as_arg(&self) -> Arg<'_> {
        Arg::null()
    }
}

impl<A: KernelArg> KernelArg for OrNull<A> {
    #[inline]
    fn as_arg(&self) -> Arg<'_> {
        Arg::optional(&self.0)
    }
}

impl<T> ArgFor<In<T>> for Null<T> {}
impl<T> ArgFor<Out<T>> for Null<T> {}
impl<T, A: ArgFor<In<T>>> ArgFor<In<T>> for OrNull<A> {}
impl<T, A: ArgFor<Out<T>>> ArgFor<Out<T>> for OrNull<A> {}

impl<T> Clone for Null<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Null<T> {}

impl<T> fmt::Debug for Null<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Null<{}>", std::any::type_name::<T>())
    }
}
