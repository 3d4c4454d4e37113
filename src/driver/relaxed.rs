//! The capture mode in which the driver polices none of a thread's calls.

use super::{call, report, retry_once};
use crate::base::Result;
use crate::sys::{CUstreamCaptureMode, Driver};

/// Keeps this thread in the relaxed capture mode.
pub(crate) struct Relaxed {
    driver: &'static Driver,
    previous: CUstreamCaptureMode,
}

impl Relaxed {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        Self::begin(driver).map(|previous| Self { driver, previous })
    }

    /// Gives the mode that `end` must restore.
    #[inline]
    pub fn begin(driver: &Driver) -> Result<CUstreamCaptureMode> {
        exchange_mode(driver, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
    }

    pub fn end(driver: &Driver, previous: CUstreamCaptureMode) {
        report(retry_once(|| exchange_mode(driver, previous)).map(drop));
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        Self::end(self.driver, self.previous);
    }
}

#[inline]
fn exchange_mode(driver: &Driver, mut mode: CUstreamCaptureMode) -> Result<CUstreamCaptureMode> {
    // SAFETY: the pointer is to a live mode.
    unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
}
