//! All the arguments of a launch.

use std::ffi::c_void;
use std::fmt;

use super::{Arg, KernelArg};

/// The arguments of a launch: a tuple of up to 24 [`KernelArg`]s, an [`Args`] list, or a slice of
/// [`Arg`] or of `&dyn KernelArg`.
#[diagnostic::on_unimplemented(
    note = "pass a tuple of kernel arguments, such as `(&x, &mut y, n)`; one alone is `(x,)`"
)]
pub trait LaunchArgs: private::Visit {}

impl<A: private::Visit> LaunchArgs for A {}

pub(super) mod private {
    use super::{Arg, c_void};

    pub trait Visit {
        /// Calls `visitor` with the arguments and their `kernelParams` array.
        fn visit<R>(&self, visitor: impl FnOnce(&[Arg<'_>], &mut [*mut c_void]) -> R) -> R;
    }
}

use private::Visit;

/// A list of arguments that is built at run time.
///
/// ```
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let stream = cudrive::Context::new(0)?.create_stream()?;
/// # let (x, mut y) = (stream.zeros::<f32>(8)?, stream.zeros::<f32>(8)?);
/// let mut args = cudrive::Args::new();
/// args.push(2.0f32).push(&x).push(&mut y).push(8u32);
/// assert_eq!(args.len(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[doc(alias = "launch_builder")]
pub struct Args<'a>(Vec<Box<dyn KernelArg + 'a>>);

impl<'a> Args<'a> {
    /// Creates an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an argument.
    pub fn push(&mut self, arg: impl KernelArg + 'a) -> &mut Self {
        self.0.push(Box::new(arg));
        self
    }

    /// Returns the number of arguments.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns whether the list has no arguments.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a, A: KernelArg + 'a> Extend<A> for Args<'a> {
    fn extend<I: IntoIterator<Item = A>>(&mut self, args: I) {
        args.into_iter().for_each(|arg| _ = self.push(arg));
    }
}

impl fmt::Debug for Args<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.visit(|args, _| args.fmt(f))
    }
}

impl Visit for &[Arg<'_>] {
    fn visit<R>(&self, visitor: impl FnOnce(&[Arg<'_>], &mut [*mut c_void]) -> R) -> R {
        let addresses: Vec<u64> = self.iter().map(Arg::address).collect();
        let params = self.iter().zip(&addresses).map(|(arg, address)| arg.as_param(address));
        visitor(self, &mut params.collect::<Vec<_>>())
    }
}

macro_rules! list {
    ($($ty:ty, $this:ident => $items:expr;)*) => {$(
        impl Visit for $ty {
            fn visit<R>(&self, visitor: impl FnOnce(&[Arg<'_>], &mut [*mut c_void]) -> R) -> R {
                let $this = self;
                let args: Vec<Arg<'_>> = $items.iter().map(|arg| (**arg).as_arg()).collect();
                args.as_slice().visit(visitor)
            }
        }
    )*};
}

list! {
    Args<'_>, args => args.0;
    &Args<'_>, args => args.0;
    &mut Args<'_>, args => args.0;
    &[&dyn KernelArg], args => args;
}

macro_rules! tuple {
    ($($index:tt $name:ident $other:ident)*) => {
        impl<$($name: KernelArg),*> Visit for ($($name,)*) {
            #[inline(always)]
            #[allow(unused_variables, reason = "for the empty tuple")]
            fn visit<Z>(&self, visitor: impl FnOnce(&[Arg<'_>], &mut [*mut c_void]) -> Z) -> Z {
                let args = [$(self.$index.as_arg()),*];
                let addresses: &[u64] = &[$(args[$index].address()),*];
                visitor(&args, &mut [$(args[$index].as_param(&addresses[$index])),*])
            }
        }
    };
}

for_each_tuple!(tuple);
