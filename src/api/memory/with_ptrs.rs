//! Declaring the buffers that other code's device work uses.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::AsView;
use crate::alloc::Access;
use crate::base::AccessKind;
use crate::driver::report;
use crate::op::{self, CaptureSupport, Nodes, Op, OpInfo};
use crate::queue::OpenSubmission;
use crate::{Array, DevicePtr, Error, Result, Stream, Texel};

/// # Passing buffers to other libraries
impl Stream {
    /// Calls `work` with the addresses of `buffers`, and declares that `work` enqueues device work
    /// on this stream that uses those buffers. Use this method to order cuBLAS calls, C launchers
    /// and pointers inside structs.
    ///
    /// `&buffer` declares a read, and `&mut buffer` or a mutable view declares a write. The device
    /// work follows earlier conflicting uses on any stream, and later conflicting uses follow the
    /// work. During a capture, the graph keeps the buffers alive.
    ///
    /// A buffer may belong to another context, since `work` may have its own way to reach it.
    ///
    /// `work` runs with the context current, and may use cudrive. Until `work` returns, other
    /// threads' conflicting uses of the buffers block, as they would on a lock.
    ///
    /// In a [`GraphCache`](crate::GraphCache)'s step, the device work runs between graphs, or
    /// [on request](crate::GraphCacheOptions::capture_other_code) inside them.
    ///
    /// ```
    /// # fn c_launcher(_: u64, _: u64, _: cudrive::sys::CUstream) {}
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// let (x, mut y) = (stream.zeros::<f32>(8)?, stream.zeros::<f32>(8)?);
    /// stream.with_ptrs((&x, &mut y), |(x, y)| c_launcher(x.as_raw(), y.as_raw(), stream.as_raw()))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "device_ptr", alias = "device_ptr_mut")]
    #[track_caller]
    pub fn with_ptrs<B: Buffers, R>(
        &self,
        buffers: B,
        work: impl FnOnce(B::Ptrs) -> R,
    ) -> Result<R> {
        let site = Some(std::panic::Location::caller());
        self.0.submit_while(declaration(&buffers), site, || work(buffers.ptrs()))
    }

    /// As [`with_ptrs`](Self::with_ptrs), for work that depends only on `key` and on the buffers'
    /// addresses and sizes, such as a cuBLAS product with its dimensions as the key.
    ///
    /// A [`GraphCache`](crate::GraphCache) that [captures other code](crate::GraphCacheOptions::capture_other_code)
    /// keeps what `work` has enqueued, if `work` succeeds. When a step reaches this call again
    /// with the same stream, key and buffers, the cache enqueues that again and does not call `work`.
    /// That saves the other library's time on the host. Everywhere else, `work` is simply called.
    ///
    /// ```
    /// # fn c_scale(_: u64, _: f32, _: cudrive::sys::CUstream) -> cudrive::Result<()> { Ok(()) }
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// let (mut x, factor) = (stream.zeros::<f32>(8)?, 2.0f32);
    /// // SAFETY: the launcher's work depends only on its arguments, and its code stays loaded.
    /// unsafe {
    ///     stream.with_ptrs_keyed(factor.to_bits(), &mut x, |x| c_scale(x.as_raw(), factor, stream.as_raw()))?
    /// };
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// Calls from one place in the source enqueue the same work if their buffers have the same
    /// addresses and sizes, and their keys feed the same bytes to a hasher. Once something that the
    /// work needs is destroyed, such as a library or a cuBLAS handle, its keys are not used again.
    #[track_caller]
    pub unsafe fn with_ptrs_keyed<B: Buffers, E: From<Error>>(
        &self,
        key: impl Hash,
        buffers: B,
        work: impl FnOnce(B::Ptrs) -> Result<(), E>,
    ) -> Result<(), E> {
        let site = std::panic::Location::caller();
        self.0.submit_keyed(declaration(&buffers), key, site, || work(buffers.ptrs()))?
    }

    /// Declares `buffers` as [`with_ptrs`](Self::with_ptrs) does, until the returned guard is dropped. Use
    /// this method where the work cannot be put in a closure.
    ///
    /// The guard differs from `with_ptrs` in two ways. It does not make the context current. And in a
    /// [`GraphCache`](crate::GraphCache)'s step, all of the stream's work runs directly while the guard lives.
    ///
    /// Guards can be dropped in any order. Like locks, they can deadlock if two threads take guards with
    /// conflicting uses in opposite orders, so declare several buffers with one guard where you can. A guard that
    /// is leaked keeps other threads' conflicting uses waiting, and their captures of the stream.
    ///
    /// ```
    /// # fn c_launcher(_: u64, _: u64, _: cudrive::sys::CUstream) {}
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// let (x, mut y) = (stream.zeros::<f32>(8)?, stream.zeros::<f32>(8)?);
    /// let guard = stream.declare((&x, &mut y))?;
    /// let (x_ptr, y_ptr) = guard.ptrs();
    /// c_launcher(x_ptr.as_raw(), y_ptr.as_raw(), stream.as_raw());
    /// drop(guard);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "device_ptr", alias = "device_ptr_mut", alias = "SyncOnDrop")]
    pub fn declare<B: Buffers>(&self, buffers: B) -> Result<PtrGuard<B>> {
        let (submission, _) = self.0.open(&declaration(&buffers), None)?;
        Ok(PtrGuard { stream: self.clone(), buffers, submission, not_send: PhantomData })
    }
}

fn declaration(buffers: &impl Buffers) -> impl Op {
    let info = OpInfo::new("declare buffers", CaptureSupport::AnyCapture, Nodes::Several);
    op::Declare::new(info, declared(buffers))
}

pub(crate) fn declared(buffers: &impl Buffers) -> impl Iterator<Item = Access<'_>> + Clone {
    buffers.declare().map(|declared| declared.0)
}

/// Declares that other code's work on a stream uses some buffers, until the guard is dropped.
/// [`Stream::declare`] returns it.
#[must_use = "only work that is enqueued while this lives is ordered"]
pub struct PtrGuard<B: Buffers> {
    stream: Stream,
    buffers: B,
    submission: OpenSubmission,
    /// The thread that declares the buffers is the one that may use them meanwhile.
    not_send: PhantomData<*const ()>,
}

impl<B: Buffers> PtrGuard<B> {
    /// Returns the addresses of the buffers.
    pub fn ptrs(&self) -> B::Ptrs {
        self.buffers.ptrs()
    }
}

impl<B: Buffers> Drop for PtrGuard<B> {
    fn drop(&mut self) {
        // The buffers must be unlocked even if the context cannot be entered.
        let _current = self.stream.raw_context().enter_to_enqueue();
        self.stream.0.close(&self.submission, &declaration(&self.buffers));
        report(self.stream.0.skip_if_nothing_was_captured(&self.submission));
    }
}

impl<B: Buffers> fmt::Debug for PtrGuard<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PtrGuard").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// The buffers that [`Stream::with_ptrs`] and [`Stream::declare`] accept. That is a view, or a reference to a
/// buffer, view or [`Array`]. It can also be an `Option`, array, `Vec` or tuple of those.
pub trait Buffers: private::Declare {
    /// A [`DevicePtr`] for each buffer, in the same shape. An [`Array`] has no address, and gives `()`.
    type Ptrs;

    #[doc(hidden)]
    fn ptrs(&self) -> Self::Ptrs;
}

mod private {
    #[allow(missing_debug_implementations, reason = "users cannot name it")]
    #[derive(Clone, Copy)]
    pub struct Declared<'a>(pub(super) super::Access<'a>);

    pub trait Declare {
        fn declare(&self) -> impl Iterator<Item = Declared<'_>> + Clone;
    }
}

use private::{Declare, Declared};

macro_rules! buffer {
    ($($ty:ty: $kind:ident),* $(,)?) => {$(
        impl<T: Pod> Declare for $ty {
            fn declare(&self) -> impl Iterator<Item = Declared<'_>> + Clone {
                std::iter::once(Declared(self.as_view().access(AccessKind::$kind)))
            }
        }

        impl<T: Pod> Buffers for $ty {
            type Ptrs = DevicePtr<T>;

            fn ptrs(&self) -> DevicePtr<T> {
                self.as_view().as_ptr()
            }
        }
    )*};
}

for_each_buffer!(buffer);

macro_rules! array {
    ($($ty:ty: $kind:ident),*) => {$(
        impl<T: Texel> Declare for $ty {
            fn declare(&self) -> impl Iterator<Item = Declared<'_>> + Clone {
                std::iter::once(Declared(self.access(AccessKind::$kind)))
            }
        }

        impl<T: Texel> Buffers for $ty {
            type Ptrs = ();

            fn ptrs(&self) {}
        }
    )*};
}

array!(&Array<T>: Read, &mut Array<T>: Write);

macro_rules! collection {
    ($([$($generics:tt)*] $ty:ty => $ptrs:ty, $this:ident => $map:expr;)*) => {$(
        impl<B: Buffers, $($generics)*> Declare for $ty {
            fn declare(&self) -> impl Iterator<Item = Declared<'_>> + Clone {
                self.iter().flat_map(B::declare)
            }
        }

        impl<B: Buffers, $($generics)*> Buffers for $ty {
            type Ptrs = $ptrs;

            fn ptrs(&self) -> $ptrs {
                let $this = self;
                $map
            }
        }
    )*};
}

collection! {
    [] Option<B> => Option<B::Ptrs>, all => all.as_ref().map(B::ptrs);
    [] Vec<B> => Vec<B::Ptrs>, all => all.iter().map(B::ptrs).collect();
    [const N: usize] [B; N] => [B::Ptrs; N], all => all.each_ref().map(B::ptrs);
}

macro_rules! tuple {
    ($($index:tt $name:ident $other:ident)*) => {
        impl<$($name: Buffers),*> Declare for ($($name,)*) {
            fn declare(&self) -> impl Iterator<Item = Declared<'_>> + Clone {
                std::iter::empty()$(.chain(self.$index.declare()))*
            }
        }

        impl<$($name: Buffers),*> Buffers for ($($name,)*) {
            type Ptrs = ($($name::Ptrs,)*);

            #[allow(clippy::unused_unit, reason = "the empty tuple")]
            fn ptrs(&self) -> Self::Ptrs {
                ($(self.$index.ptrs(),)*)
            }
        }
    };
}

for_each_tuple!(tuple);
