//! Error names, and the log of reasons.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_uint};
use std::sync::{Mutex, PoisonError};

use cudrive_sys::{CUlogIterator, CUresult, Function};

use super::Call;
use super::c_values::{Out, required, write_text};
use crate::machine::{Failure, Status, fail};

const LOG_LINES: usize = 100;

impl Call {
    /// Logs in the driver's format: the reasons, then a line with the status.
    pub(super) fn log_failure(
        &mut self,
        function: Function,
        Failure(code, reason): Failure,
    ) -> CUresult {
        if code != CUresult::CUDA_ERROR_NOT_READY {
            #[cfg(unix)]
            // SAFETY: it has no preconditions.
            let thread = unsafe { libc::pthread_self() } as usize;
            #[cfg(not(unix))]
            let thread = 0;
            let last = format!("Returning {} ({code:?}) from {}", code.0, function.name());
            for line in reason.lines().take(8).chain([&*last]) {
                self.log.push_back(format!("[00:00:00.000][{thread}][CUDA][E] {line}\n"));
            }
            let excess = self.log.len().saturating_sub(LOG_LINES);
            self.log.drain(..excess);
        }
        code
    }

    pub(super) unsafe fn cuLogsDumpToMemory(
        &mut self,
        iterator: Out<CUlogIterator>,
        buffer: *mut c_char,
        size: Option<&mut usize>,
        _flags: c_uint,
    ) -> Status {
        if !iterator.is_null() {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement log iterators"
            ));
        }
        let (size, log) =
            (required(size)?, self.log.iter().map(String::as_str).collect::<String>());
        // The newest lines are kept.
        let start = (log.len().saturating_sub(size.saturating_sub(1))..)
            .find(|&at| log.is_char_boundary(at));
        // SAFETY: the caller gives a buffer of `size` bytes.
        *size = unsafe { write_text(buffer, *size, &log[start.unwrap_or_default()..]) }?;
        Ok(())
    }

    pub(super) fn cuGetErrorName(&mut self, code: CUresult, text: Out<*const c_char>) -> Status {
        static NAMES: Mutex<BTreeMap<u32, CString>> = Mutex::new(BTreeMap::new());
        text.set(std::ptr::null())?;
        let name = code.name().ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))?;
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        text.set(
            names.entry(code.0).or_insert_with(|| CString::new(name).unwrap_or_default()).as_ptr(),
        )
    }

    pub(super) fn cuGetErrorString(&mut self, code: CUresult, text: Out<*const c_char>) -> Status {
        self.cuGetErrorName(code, text)
    }
}
