//! Semaphores that order a stream with another API's queues.

use super::ExternalHandle;
use super::handle::keep;
use crate::alloc::{Access, Region};
use crate::base::AccessKind;
use crate::driver::{Owned, Raw, call, out, process};
use crate::memory::declared;
use crate::op::{Semaphore, SemaphoreOp, SemaphoreVerb};
use crate::sys::{self, CUexternalSemaphore, CUexternalSemaphoreHandleType as Type};
use crate::{Buffers, Context, Result, Stream};

/// A semaphore of another API's that is either signaled or not. A wait resets it.
///
/// Each wait must be enqueued after its signal has been submitted, and each signal needs a wait
/// before the next signal.
#[derive(Clone)]
#[doc(alias = "CUexternalSemaphore")]
pub struct BinarySemaphore(Semaphore, Context);

/// A semaphore of another API's that holds a count, which only grows.
///
/// A wait ends when the count has reached its value, and may be enqueued before the signal.
#[derive(Clone)]
#[doc(alias = "CUexternalSemaphore")]
pub struct TimelineSemaphore(Semaphore, Context);

/// What a stream waits for or signals: `&binary`, or [`timeline.at(value)`](TimelineSemaphore::at).
#[derive(Clone, Copy)]
pub struct SemaphoreState<'a> {
    pub(crate) semaphore: &'a Semaphore,
    pub(crate) value: u64,
}

impl TimelineSemaphore {
    /// Returns the state in which the count has reached `value`.
    pub fn at(&self, value: u64) -> SemaphoreState<'_> {
        SemaphoreState { semaphore: &self.0, value }
    }
}

impl<'a> From<&'a BinarySemaphore> for SemaphoreState<'a> {
    fn from(binary: &'a BinarySemaphore) -> Self {
        Self { semaphore: &binary.0, value: 0 }
    }
}

/// # Importing a graphics API's semaphores
///
/// A semaphore is released after its handles, the graphs that use it, and its enqueued waits and
/// signals are gone.
impl Context {
    /// Imports a binary semaphore.
    ///
    /// Calls [`cuImportExternalSemaphore`](crate::sys::Driver::cuImportExternalSemaphore).
    ///
    /// # Errors
    /// [`WrongContext`](crate::ErrorKind::WrongContext) if the semaphore belongs to another GPU.
    ///
    /// # Safety
    /// The handle must be a binary semaphore's, and its waits and signals must keep the exporting
    /// API's rules.
    #[doc(alias = "cuImportExternalSemaphore")]
    pub unsafe fn import_binary_semaphore(
        &self,
        handle: ExternalHandle,
    ) -> Result<BinarySemaphore> {
        let kind = match cfg!(windows) {
            true => Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_WIN32,
            false => Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD,
        };
        // SAFETY: as the caller promises, and the semaphore is new.
        Ok(unsafe { BinarySemaphore::from_raw(self, self.import_semaphore(handle, kind)?) })
    }

    /// As [`import_binary_semaphore`](Self::import_binary_semaphore), for a timeline semaphore.
    ///
    /// # Safety
    /// The handle must be a timeline semaphore's, and each signal must raise the count.
    #[doc(alias = "cuImportExternalSemaphore")]
    pub unsafe fn import_timeline_semaphore(
        &self,
        handle: ExternalHandle,
    ) -> Result<TimelineSemaphore> {
        let kind = match cfg!(windows) {
            true => Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_WIN32,
            false => Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD,
        };
        // SAFETY: as the caller promises, and the semaphore is new.
        Ok(unsafe { TimelineSemaphore::from_raw(self, self.import_semaphore(handle, kind)?) })
    }

    /// # Safety
    /// The handle is of that kind.
    unsafe fn import_semaphore(
        &self,
        handle: ExternalHandle,
        kind: Type,
    ) -> Result<CUexternalSemaphore> {
        handle.import(self, "a semaphore", |cu, handle| {
            let mut description =
                sys::CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC { type_: kind, ..Default::default() };
            #[cfg(unix)]
            {
                description.handle.fd = handle;
            }
            #[cfg(windows)]
            {
                description.handle.win32.handle = handle;
            }
            // SAFETY: as the caller promises, and the pointers are to live values.
            out(|raw| unsafe { call!(cu, cuImportExternalSemaphore(raw, &description)) })
        })
    }
}

/// # Safety
/// `raw` is a live semaphore of `context` that nothing else destroys.
unsafe fn adopt(context: &Context, raw: CUexternalSemaphore) -> Semaphore {
    // SAFETY: as the caller promises. No view of the region exists, so its null address is never used.
    let region = unsafe {
        let owner = keep(context, Owned::new(context.raw_context(), Raw(raw)));
        Region::foreign(context.raw_context(), 0, 1, None, Some(owner))
    };
    Semaphore { raw: Raw(raw), token: region.into() }
}

/// # Waiting for and signaling semaphores
///
/// Both calls name the `buffers` that change hands: any of the [`Buffers`], or `()` for none. It makes no
/// difference whether a buffer is named by `&` or by `&mut`.
///
/// Both can be captured. A replay uses the captured value, unless
/// [`GraphExec::set_semaphore`](crate::GraphExec::set_semaphore) changes it. In a
/// [`GraphCache`](crate::GraphCache)'s step, both run between graphs.
impl Stream {
    /// Makes this stream's later work, and later uses of `buffers` on any stream, wait until the
    /// semaphore has reached `state`. The host does not wait.
    ///
    /// Enqueue any signal that the other API needs first. If the signal never comes, the stream
    /// hangs, with the effects that [`wait_value`](Self::wait_value) describes.
    ///
    /// Calls [`cuWaitExternalSemaphoresAsync`](crate::sys::Driver::cuWaitExternalSemaphoresAsync).
    #[doc(alias = "cuWaitExternalSemaphoresAsync")]
    pub fn wait_semaphore<'a>(
        &self,
        state: impl Into<SemaphoreState<'a>>,
        buffers: impl Buffers,
    ) -> Result<()> {
        process::check_usable()?;
        // A loop over frames may make no other call that does this.
        self.raw_context().collect_deferred();
        self.0.mark_before_wait_value(SemaphoreVerb::Wait.info())?;
        self.submit_semaphore(SemaphoreVerb::Wait, state.into(), &buffers)
    }

    /// Enqueues a signal that takes the semaphore to `state`. The signal follows this stream's
    /// earlier work, and earlier uses of `buffers` on any stream.
    ///
    /// Calls [`cuSignalExternalSemaphoresAsync`](crate::sys::Driver::cuSignalExternalSemaphoresAsync).
    #[doc(alias = "cuSignalExternalSemaphoresAsync")]
    pub fn signal_semaphore<'a>(
        &self,
        state: impl Into<SemaphoreState<'a>>,
        buffers: impl Buffers,
    ) -> Result<()> {
        self.submit_semaphore(SemaphoreVerb::Signal, state.into(), &buffers)
    }

    fn submit_semaphore(
        &self,
        verb: SemaphoreVerb,
        SemaphoreState { semaphore, value }: SemaphoreState<'_>,
        buffers: &impl Buffers,
    ) -> Result<()> {
        // The other API may read or write whatever changes hands.
        let buffers = declared(buffers).map(|access| match access.region().is_read_only {
            true => access,
            false => Access { kind: AccessKind::Write, ..access },
        });
        self.0.submit(SemaphoreOp { verb, semaphore, value, buffers })
    }
}

macro_rules! semaphores {
    ($($name:ident)*) => {$(
        impl $name {
            /// Takes ownership of an imported semaphore, which may be of any kind of handle.
            ///
            /// # Safety
            /// `raw` must be a live semaphore of `context` that works as this type describes, and that
            /// nothing else destroys. Its waits and signals must keep the exporting API's rules.
            pub unsafe fn from_raw(context: &Context, raw: CUexternalSemaphore) -> Self {
                // SAFETY: as the caller promises.
                Self(unsafe { adopt(context, raw) }, context.clone())
            }

            /// Returns the context that the semaphore was imported into.
            pub fn context(&self) -> &Context {
                &self.1
            }

            /// Returns the driver's handle, which is valid while this value lives. Work that uses
            /// the handle is not tracked.
            pub fn as_raw(&self) -> CUexternalSemaphore {
                self.0.raw.0
            }
        }

        debug_fields!($name, |it| { raw: it.as_raw(), context: it.1 });
    )*};
}

semaphores!(BinarySemaphore TimelineSemaphore);
debug_fields!(SemaphoreState<'_>, |it| { semaphore: it.semaphore.raw.0, value: it.value });
