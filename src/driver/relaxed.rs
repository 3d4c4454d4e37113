//! The capture mode in which the driver polices none of a thread's calls.

use super::call;
use super::release::{insist, report};
use crate::Result;
use crate::sys::{CUstreamCaptureMode, Driver};

/// Keeps this thread in the relaxed capture mode.
pub(crate) struct Relaxed {
    driver: &'static Driver,
    previous: CUstreamCaptureMode,
}

impl Relaxed {
    #[inline]
    pub fn new(driver: &'static Driver) -> Result<Self> {
        let previous = exchange_mode(driver, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        Ok(Self { driver, previous })
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        report(insist(|| exchange_mode(self.driver, self.previous)).map(drop));
    }
}

fn exchange_mode(driver: &Driver, mut mode: CUstreamCaptureMode) -> Result<CUstreamCaptureMode> {
    // SAFETY: the pointer is to a live mode.
    unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
}
