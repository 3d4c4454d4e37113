//! What a launcher tells of the bytes that its next operation has been given.

use std::cell::RefCell;
use std::sync::Arc;

use cudrive_sys::checker::Extent;

thread_local! {
    static DECLARED: RefCell<Arc<[Extent]>> = RefCell::default();
}

/// # Safety
/// `first` points to `count` extents.
pub(crate) unsafe extern "C" fn declare(first: *const Extent, count: usize) {
    // SAFETY: as the caller promises.
    let extents = unsafe { std::slice::from_raw_parts(first, count) };
    _ = DECLARED.try_with(|declared| declared.replace(extents.into()));
}

pub(super) fn declared() -> Arc<[Extent]> {
    DECLARED.try_with(|declared| declared.borrow().clone()).unwrap_or_default()
}
