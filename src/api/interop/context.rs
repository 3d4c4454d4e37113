//! Borrowing, taking and giving away raw contexts.

use crate::base::{bail, not_owned};
use crate::driver::{self, Ownership, RawContext, Relaxed, call, out, report, retry_once};
use crate::queue::ContextState;
use crate::sys::CUcontext;
use crate::{Context, Device, Result};

/// # Raw handles
impl Context {
    /// Wraps another library's context, which cudrive never destroys. For a primary context, such
    /// as the CUDA runtime's, this is the same as [`new`](Self::new).
    ///
    /// # Safety
    /// `raw` must be a live context. Unless it is a primary context, it must stay live until all of
    /// these are gone: this handle, its clones, everything created with them, and any other
    /// context's memory that their streams have used.
    pub unsafe fn borrow_raw(raw: CUcontext) -> Result<Self> {
        if let Some(known) = ContextState::find(|own| own.raw() == raw)? {
            return Ok(Self(known));
        }
        // SAFETY: as the caller promises.
        let device = unsafe { device_of(raw) }?;
        let primary =
            has_primary_context(device)?.then(|| Self::new(device.ordinal())).transpose()?;
        match primary.filter(|primary| primary.as_raw() == raw) {
            Some(primary) => Ok(primary),
            // SAFETY: as the caller promises.
            None => Self::share(unsafe { RawContext::new(device, raw, Ownership::Borrowed) }?),
        }
    }

    /// Wraps this thread's current context like [`borrow_raw`](Self::borrow_raw), or returns `None`
    /// if no context is current.
    ///
    /// Calls [`cuCtxGetCurrent`](crate::sys::Driver::cuCtxGetCurrent).
    ///
    /// # Safety
    /// As for `borrow_raw`.
    #[doc(alias = "cuCtxGetCurrent")]
    pub unsafe fn borrow_current() -> Result<Option<Self>> {
        let driver = driver::get()?;
        // SAFETY: the pointer is to a live handle, and the caller vouches for the context.
        unsafe {
            let raw: CUcontext = out(|raw| call!(driver, cuCtxGetCurrent(raw)))?;
            (!raw.is_null()).then(|| Self::borrow_raw(raw)).transpose()
        }
    }

    /// Takes ownership of a created context, or of one retain of a primary context. After an error,
    /// the caller still has ownership.
    ///
    /// # Safety
    /// `raw` must be a live context, and the caller gives up the right to destroy or release it.
    pub unsafe fn from_raw(raw: CUcontext) -> Result<Self> {
        // SAFETY: the context is live, and from now on lasts as long as the handle.
        let context = unsafe { Self::borrow_raw(raw) }?;
        let (own, _relaxed) = (context.raw_context(), Relaxed::new(context.raw_context().driver)?);
        if !own.change_ownership(Ownership::Borrowed, Ownership::Created) {
            // SAFETY: this is the caller's retain. The handle has one of its own.
            unsafe { call!(own.driver, cuDevicePrimaryCtxRelease_v2(own.device.as_raw())) }?;
        }
        Ok(context)
    }

    /// Gives the caller one retain of a primary context, or ownership of a created context.
    ///
    /// Other handles to a created context only borrow it from then on. See
    /// [`borrow_raw`](Self::borrow_raw) for when the caller may destroy the context.
    ///
    /// # Errors
    /// Fails if the context is not primary, and is borrowed or was given away already.
    pub fn into_raw(self) -> Result<CUcontext> {
        let (own, _relaxed) = (self.raw_context(), Relaxed::new(driver::get()?)?);
        if own.is_primary() {
            let device = own.device.as_raw();
            // SAFETY: the pointer is to a live handle.
            return out(|raw| unsafe { call!(own.driver, cuDevicePrimaryCtxRetain(raw, device)) });
        }
        let was_owned = own.change_ownership(Ownership::Created, Ownership::Borrowed);
        was_owned.then(|| own.raw()).ok_or_else(|| not_owned("context"))
    }
}

/// # Safety
/// `raw` is null or a live context.
unsafe fn device_of(raw: CUcontext) -> Result<Device> {
    if raw.is_null() {
        bail!(InvalidInput, "the context is null");
    }
    let driver = driver::get()?;
    // SAFETY: the context is live, the pop undoes the push, and the pointers are to live values.
    let device = unsafe {
        call!(driver, cuCtxPushCurrent_v2(raw))?;
        let device = out(|device| call!(driver, cuCtxGetDevice(device)));
        report(retry_once(|| call!(driver, cuCtxPopCurrent_v2(&mut CUcontext::default()))));
        device?
    };
    Device::from_raw(device)
}

fn has_primary_context(device: Device) -> Result<bool> {
    let driver = driver::get()?;
    let mut active = 0;
    // SAFETY: both pointers are to live integers.
    unsafe { call!(driver, cuDevicePrimaryCtxGetState(device.as_raw(), &mut 0, &mut active)) }?;
    Ok(active != 0)
}
