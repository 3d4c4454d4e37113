//! Ownership of one driver object.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::RawContext;
use crate::base::Result;
use crate::driver::{Raw, call, out, retry_once, run_or_defer};
use crate::sys;

/// A driver object that must be destroyed.
pub(crate) trait Destroy: Send + Sync + 'static {
    /// # Safety
    /// The object is live and never used again, and its context is current.
    unsafe fn destroy(&self, context: &RawContext) -> Result<()>;
}

/// Destroys a driver object on drop, in its context, wherever that is allowed.
pub(crate) struct Owned<T: Destroy> {
    parts: ManuallyDrop<(T, Arc<RawContext>)>,
    /// Other code will destroy it.
    is_borrowed: AtomicBool,
}

impl<T: Destroy> Owned<T> {
    /// # Safety
    /// `object` is a live object of `context` that nothing else destroys.
    pub unsafe fn new(context: &Arc<RawContext>, object: T) -> Self {
        Self { parts: ManuallyDrop::new((object, context.clone())), is_borrowed: false.into() }
    }

    /// # Safety
    /// `object` is an object of `context` that stays live for as long as this does.
    pub unsafe fn borrowed(context: &Arc<RawContext>, object: T) -> Self {
        Self { parts: ManuallyDrop::new((object, context.clone())), is_borrowed: true.into() }
    }

    pub fn context(&self) -> &Arc<RawContext> {
        &self.parts.1
    }

    /// Leaves destroying it to other code. Tells whether that was this one's duty.
    pub fn disown(&self) -> bool {
        !self.is_borrowed.swap(true, Ordering::Relaxed)
    }

    pub fn is_disowned(&self) -> bool {
        self.is_borrowed.load(Ordering::Relaxed)
    }

    /// Makes destroying it this one's duty.
    ///
    /// # Safety
    /// Nothing else destroys it.
    pub unsafe fn own(&self) {
        self.is_borrowed.store(false, Ordering::Relaxed);
    }

    /// Like dropping it, but returns the error.
    pub fn destroy_now(self) -> Result<()> {
        // SAFETY: `self` is never dropped.
        unsafe { ManuallyDrop::new(self).take_if_owned() }.map_or(Ok(()), destroy)
    }

    /// # Safety
    /// This is the last use of `self`.
    unsafe fn take_if_owned(&mut self) -> Option<(T, Arc<RawContext>)> {
        // SAFETY: as the caller promises.
        let parts = unsafe { ManuallyDrop::take(&mut self.parts) };
        (!*self.is_borrowed.get_mut()).then_some(parts)
    }
}

impl<T> Owned<Raw<T>>
where
    Raw<T>: Destroy,
{
    /// # Safety
    /// If `create` succeeds, it has stored a new object of `context`.
    pub unsafe fn create(
        context: &Arc<RawContext>,
        create: impl FnOnce(&mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the object.
        out(create).map(|raw| unsafe { Self::new(context, Raw(raw)) })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.parts.0.0
    }
}

fn destroy<T: Destroy>((object, context): (T, Arc<RawContext>)) -> Result<()> {
    let _current = retry_once(|| context.enter())?;
    // SAFETY: the parts came out of the object's only owner, and the context is current.
    unsafe { object.destroy(&context) }
}

impl<T: Destroy> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.parts.0
    }
}

impl<T: Destroy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        if let Some(parts) = unsafe { self.take_if_owned() } {
            run_or_defer(move || destroy(parts));
        }
    }
}

macro_rules! destroyed_by {
    ($($object:ident => $function:ident,)*) => {$(
        impl Destroy for Raw<sys::$object> {
            unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
                // SAFETY: the handle is live. The header lets events, graphs and streams go while queued work
                // still uses them, and the owners of the others have outlasted their uses.
                unsafe { call!(context.driver, $function(self.0)) }
            }
        }
    )*};
}

destroyed_by! {
    CUarray_st => cuArrayDestroy,
    CUevent_st => cuEventDestroy_v2,
    CUextMemory_st => cuDestroyExternalMemory,
    CUextSemaphore_st => cuDestroyExternalSemaphore,
    CUgraph_st => cuGraphDestroy,
    CUgraphExec_st => cuGraphExecDestroy,
    CUgraphicsResource_st => cuGraphicsUnregisterResource,
    CUgreenCtx_st => cuGreenCtxDestroy,
    CUmipmappedArray_st => cuMipmappedArrayDestroy,
    CUstream_st => cuStreamDestroy_v2,
}

pub(crate) type OwnedEvent = Owned<Raw<sys::CUevent_st>>;

impl RawContext {
    pub fn create_event(self: &Arc<Self>, flags: u32) -> Result<OwnedEvent> {
        let cu = self.enter()?;
        // SAFETY: the call stores a new event of the current context.
        unsafe { Owned::create(self, |raw| call!(cu, cuEventCreate(raw, flags))) }
    }
}
