//! Ownership of one driver object.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use super::ContextCore;
use crate::Result;
use crate::driver::release::{insist, release};
use crate::driver::{Raw, call, out};
use crate::sys;

/// A driver object that must be destroyed.
pub(crate) trait Destroy: Send + Sync + 'static {
    /// # Safety
    /// The object is live and never used again, and its context is current.
    unsafe fn destroy(&self, context: &ContextCore) -> Result<()>;
}

/// Destroys a driver object on drop, in its context, wherever that is allowed.
pub(crate) struct Owned<T: Destroy>(ManuallyDrop<(T, Arc<ContextCore>)>);

impl<T: Destroy> Owned<T> {
    /// # Safety
    /// `object` is a live object of `context` that nothing else destroys.
    pub unsafe fn new(context: &Arc<ContextCore>, object: T) -> Self {
        Self(ManuallyDrop::new((object, context.clone())))
    }

    pub fn context(&self) -> &Arc<ContextCore> {
        &self.0.1
    }

    /// Gives up ownership without destroying the object.
    pub fn into_parts(self) -> (T, Arc<ContextCore>) {
        // SAFETY: `self` is never dropped, so the parts are taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }

    /// Like dropping it, but returns the error.
    pub fn destroy_now(self) -> Result<()> {
        destroy(self.into_parts())
    }
}

impl<T> Owned<Raw<T>>
where
    Raw<T>: Destroy,
{
    /// # Safety
    /// If `create` succeeds, it has stored a new object of `context`.
    pub unsafe fn create(
        context: &Arc<ContextCore>,
        create: impl FnOnce(&mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the object.
        out(create).map(|raw| unsafe { Self::new(context, Raw(raw)) })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.0.0.0
    }
}

fn destroy<T: Destroy>((object, context): (T, Arc<ContextCore>)) -> Result<()> {
    let _current = insist(|| context.enter_relaxed())?;
    // SAFETY: the parts came out of the object's only owner, and the context is current.
    unsafe { object.destroy(&context) }
}

impl<T: Destroy> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.0
    }
}

impl<T: Destroy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        let parts = unsafe { ManuallyDrop::take(&mut self.0) };
        release(move || destroy(parts));
    }
}

macro_rules! destroyed_by {
    ($($object:ident => $function:ident,)*) => {$(
        impl Destroy for Raw<sys::$object> {
            unsafe fn destroy(&self, context: &ContextCore) -> Result<()> {
                // SAFETY: the handle is live, and the header lets each of these objects be destroyed
                // while queued work or live blocks still use it.
                unsafe { call!(context.driver, $function(self.0)) }
            }
        }
    )*};
}

destroyed_by! {
    CUevent_st => cuEventDestroy_v2,
    CUgraph_st => cuGraphDestroy,
    CUgraphExec_st => cuGraphExecDestroy,
    CUmemPoolHandle_st => cuMemPoolDestroy,
    CUstream_st => cuStreamDestroy_v2,
}
