//! Kernels whose arguments the compiler checks.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod};

use super::{KernelArg, LaunchArgs, LaunchConfig, check};
use crate::op::Shape;
use crate::{Kernel, Result, Stream};

/// In a [`KernelSignature`], a pointer to elements of `T` that the kernel only reads.
#[derive(Debug)]
pub struct In<T>(PhantomData<T>);

/// In a [`KernelSignature`], a pointer to elements of `T` that the kernel writes, and may read.
#[derive(Debug)]
pub struct Out<T>(PhantomData<T>);

/// A tuple of up to 24 parameter types, each [`In`], [`Out`], a [`NoUninit`] type that is passed by value,
/// or a [`Texture`](crate::Texture), [`Surface`](crate::Surface), [`TensorMap`](crate::TensorMap) or
/// [`Condition`](crate::Condition).
pub trait KernelSignature: private::Shapes {}

impl<S: private::Shapes> KernelSignature for S {}

/// An argument for a parameter of type `P`.
///
/// Implement this trait for your own [`KernelArg`] type that wraps a matching buffer or value.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an argument for a parameter of type `{P}`",
    note = "`In<T>` takes `&buffer` or a view, `Out<T>` takes `&mut buffer` or a mutable view, both take `cudrive::launch::null()` and `OrNull(option)`, and any other type takes itself"
)]
pub trait ArgFor<P>: KernelArg {}

/// A tuple that has an [`ArgFor`] for each parameter of `S`.
pub trait ArgsFor<S>: LaunchArgs + private::Fits<S> {}

impl<S, A: LaunchArgs + private::Fits<S>> ArgsFor<S> for A {}

mod private {
    #[allow(missing_debug_implementations, reason = "users cannot name it")]
    pub struct Of(pub(super) super::Shape);

    pub trait HasShape {
        fn shape() -> Of;
    }

    pub trait Shapes {
        fn shapes() -> Vec<Of>;
    }

    pub trait Fits<S> {}
}

use private::{Fits, HasShape, Of, Shapes};

/// A kernel whose signature has been checked, so that a wrong argument does not compile.
///
/// ```
/// use cudrive::{In, LaunchConfig, Out};
///
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let stream = cudrive::Context::new(0)?.create_stream()?;
/// let library = stream.context().load_library_file("kernels/vector.ptx")?;
/// let saxpy = library.kernel("saxpy")?.typed::<(f32, In<f32>, Out<f32>, u32)>()?;
/// let (x, mut y) = (stream.upload(&[1.0, 2.0])?, stream.zeros(2)?);
/// // SAFETY: saxpy reads 2 floats of x and updates 2 of y.
/// unsafe { stream.launch_typed(&saxpy, LaunchConfig::for_elements(2), (3.0, &x, &mut y, 2))? };
/// assert_eq!(stream.download(&y)?, [3.0, 6.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TypedKernel<S> {
    kernel: Kernel,
    signature: PhantomData<fn(S)>,
}

impl Kernel {
    /// Checks the signature `S` against the kernel's parameters, and returns a typed kernel.
    ///
    /// As in a launch, the check covers the number and sizes of the parameters, and float against
    /// integer where PTX distinguishes them. The element type of a pointer is not checked. Nothing
    /// is checked if [`params`](Self::params) returns an error.
    ///
    /// # Errors
    /// [`ArgumentMismatch`](crate::ErrorKind::ArgumentMismatch) if `S` does not match the
    /// parameters.
    pub fn typed<S: KernelSignature>(&self) -> Result<TypedKernel<S>> {
        let shapes = S::shapes().into_iter().map(|shape| shape.0);
        check::shapes(self, shapes).map_err(|error| {
            let (name, signature) = (self.name(), std::any::type_name::<S>());
            error.prefix(format_args!("{name:?} does not have the signature {signature}"))
        })?;
        Ok(TypedKernel { kernel: self.clone(), signature: PhantomData })
    }
}

impl<S> TypedKernel<S> {
    /// Returns the kernel without its signature.
    pub fn untyped(&self) -> &Kernel {
        &self.kernel
    }

    /// Returns `args` unchanged, so that the compiler checks their types. Use this method for the
    /// arguments of a graph node.
    pub fn args<A: ArgsFor<S>>(&self, args: A) -> A {
        args
    }
}

/// # Typed launches
impl Stream {
    /// Enqueues a launch like [`launch`](Self::launch), with arguments that the compiler has also
    /// checked.
    ///
    /// # Safety
    /// As for `launch`. The types say nothing of how many elements the kernel touches.
    #[inline]
    pub unsafe fn launch_typed<S>(
        &self,
        kernel: &TypedKernel<S>,
        config: LaunchConfig,
        args: impl ArgsFor<S>,
    ) -> Result<()> {
        // SAFETY: as the caller promises. A user's `ArgFor` may lie, so the sizes are still checked.
        unsafe { self.launch(&kernel.kernel, config, args) }
    }
}

impl<S> Clone for TypedKernel<S> {
    fn clone(&self) -> Self {
        Self { kernel: self.kernel.clone(), signature: PhantomData }
    }
}

impl<S> fmt::Debug for TypedKernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TypedKernel")
            .field("name", &self.kernel.name())
            .field("signature", &std::any::type_name::<S>())
            .finish()
    }
}

impl<T: NoUninit> HasShape for T {
    fn shape() -> Of {
        Of(Shape::of::<T>())
    }
}

impl<T: Pod> HasShape for In<T> {
    fn shape() -> Of {
        Of(Shape::POINTER)
    }
}

impl<T: Pod> HasShape for Out<T> {
    fn shape() -> Of {
        Of(Shape::POINTER)
    }
}

macro_rules! descriptions {
    ($($name:ident: $raw:ident),*) => {$(
        impl HasShape for crate::$name {
            fn shape() -> Of {
                Of(Shape::opaque(size_of::<crate::sys::$raw>()))
            }
        }
    )*};
}

descriptions!(Surface: CUsurfObject, TensorMap: CUtensorMap, Texture: CUtexObject);

impl HasShape for crate::Condition {
    fn shape() -> Of {
        Of(Shape::of::<crate::sys::CUgraphConditionalHandle>())
    }
}

impl ArgFor<crate::Condition> for crate::Condition {}

impl<T: NoUninit> ArgFor<T> for T {}

macro_rules! pointer {
    (Read) => { In<T> };
    (Write) => { Out<T> };
}

macro_rules! buffer {
    ($($ty:ty: $kind:ident),* $(,)?) => {$(impl<T: Pod> ArgFor<pointer!($kind)> for $ty {})*};
}

for_each_buffer!(buffer);

macro_rules! tuple {
    ($($index:tt $name:ident $other:ident)*) => {
        impl<$($name: HasShape),*> Shapes for ($($name,)*) {
            fn shapes() -> Vec<Of> {
                vec![$($name::shape()),*]
            }
        }

        impl<$($name: ArgFor<$other>, $other),*> Fits<($($other,)*)> for ($($name,)*) {}
    };
}

for_each_tuple!(tuple);
