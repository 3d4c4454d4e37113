//! The driver's own account of a failure.

use super::text_of;
use crate::sys::{CUresult, Driver};

/// The most that the driver's log holds, by the header.
const LOG_BYTES: usize = 25_600;

/// What the driver logged for the call that just failed with `code` on this thread.
pub(super) fn reason(driver: &Driver, code: CUresult) -> Option<String> {
    // An exiting process has no log left to read.
    if code == CUresult::CUDA_ERROR_DEINITIALIZED {
        return None;
    }
    let mut buffer = vec![0u8; LOG_BYTES + 1];
    let mut size = LOG_BYTES;
    let whole_log = std::ptr::null_mut();
    // SAFETY: the buffer holds `size` bytes.
    let status =
        unsafe { driver.cuLogsDumpToMemory(whole_log, buffer.as_mut_ptr().cast(), &mut size, 0) };
    (status == CUresult::CUDA_SUCCESS).then(|| last_reason(&text_of(&buffer), thread_id(), code))?
}

/// Lines read `[time][thread][CUDA][E] text`, and a failure's last one starts with `Returning`.
fn last_reason(log: &str, thread: usize, code: CUresult) -> Option<String> {
    let tag = format!("[{thread}][CUDA][");
    let mut texts =
        log.lines().rev().filter_map(|line| Some(line.split_once(&tag)?.1.split_once("] ")?.1));
    if !texts.next()?.starts_with(&format!("Returning {} ", code.0)) {
        return None;
    }
    let mut reasons: Vec<&str> = texts.take_while(|text| !text.starts_with("Returning ")).collect();
    reasons.reverse();
    (!reasons.is_empty()).then(|| reasons.join("\n"))
}

fn thread_id() -> usize {
    #[cfg(unix)]
    unsafe extern "C" {
        #[link_name = "pthread_self"]
        safe fn current() -> usize;
    }
    #[cfg(windows)]
    #[link(name = "kernel32")]
    unsafe extern "system" {
        #[link_name = "GetCurrentThreadId"]
        safe fn current() -> u32;
    }
    current() as _
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "[1][7][CUDA][E] old reason\n[1][7][CUDA][E] Returning 1 (X) from a\n\
        [2][7][CUDA][E] too wide\n[2][8][CUDA][E] not ours\n[2][7][CUDA][E] Returning 1 (X) from b\n\
        [3][8][CUDA][E] Returning 2 (Y) from c\n";

    #[test]
    fn only_this_threads_latest_failure_counts() {
        assert_eq!(last_reason(LOG, 7, CUresult(1)).as_deref(), Some("too wide"));
        assert_eq!(last_reason(LOG, 7, CUresult(2)), None);
        assert_eq!(last_reason(LOG, 9, CUresult(1)), None);
    }
}
