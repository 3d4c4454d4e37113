//! All the arguments of a launch.

use std::ffi::c_void;
use std::fmt;

use super::erased::ErasedArg;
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

const MOST_INLINE: usize = 16;

/// A list of arguments that is built at run time. Up to 16 arguments of up to 32 bytes need no heap
/// allocation.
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
pub struct Args<'a> {
    first: [Option<ErasedArg<'a>>; MOST_INLINE],
    rest: Vec<ErasedArg<'a>>,
    len: usize,
}

impl<'a> Args<'a> {
    /// Creates an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an argument.
    #[inline]
    pub fn push(&mut self, arg: impl KernelArg + 'a) -> &mut Self {
        match self.first.get_mut(self.len) {
            Some(slot) => *slot = Some(ErasedArg::new(arg)),
            None => self.rest.push(ErasedArg::new(arg)),
        }
        self.len += 1;
        self
    }

    /// Returns the number of arguments.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the list has no arguments.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn get(&self, index: usize) -> Arg<'_> {
        let inline = self.first.get(index).and_then(Option::as_ref);
        inline.unwrap_or_else(|| &self.rest[index - MOST_INLINE]).as_arg()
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

/// Gives `action` a list of `len` items, which is on the stack unless it is long.
#[inline(always)]
fn with_list<T: Copy, R>(
    len: usize,
    filler: T,
    item: impl Fn(usize) -> T,
    action: impl FnOnce(&mut [T]) -> R,
) -> R {
    let (mut short, mut long) = ([filler; MOST_INLINE], Vec::new());
    let list = short.get_mut(..len).unwrap_or_else(|| {
        long.resize(len, filler);
        &mut long
    });
    list.iter_mut().zip(0..).for_each(|(slot, index)| *slot = item(index));
    action(list)
}

impl Visit for &[Arg<'_>] {
    #[inline]
    fn visit<R>(&self, visitor: impl FnOnce(&[Arg<'_>], &mut [*mut c_void]) -> R) -> R {
        with_list(
            self.len(),
            0,
            |index| self[index].address(),
            |addresses| {
                let param = |index: usize| self[index].as_param(&addresses[index]);
                with_list(self.len(), std::ptr::null_mut(), param, |params| visitor(self, params))
            },
        )
    }
}

macro_rules! list {
    ($($ty:ty, ($this:ident, $index:ident) => $arg:expr;)*) => {$(
        impl Visit for $ty {
            #[inline]
            fn visit<R>(&self, visitor: impl FnOnce(&[Arg<'_>], &mut [*mut c_void]) -> R) -> R {
                let $this = self;
                with_list(self.len(), Arg::null(), |$index| $arg, |args| (&*args).visit(visitor))
            }
        }
    )*};
}

list! {
    Args<'_>, (args, index) => args.get(index);
    &Args<'_>, (args, index) => args.get(index);
    &mut Args<'_>, (args, index) => args.get(index);
    &[&dyn KernelArg], (args, index) => args[index].as_arg();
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
