//! Safe forms of the C functions' parameters, so that most of the functions need no `unsafe`.

use std::ffi::{CStr, c_char};

use crate::machine::{Id, Status, fail};

pub(super) trait FromC<C> {
    /// # Safety
    /// `value` is what the C function's documentation asks for, until that function returns.
    unsafe fn from_c(value: C) -> Self;
}

impl<T> FromC<T> for T {
    unsafe fn from_c(value: T) -> T {
        value
    }
}

/// The handle of one of the emulator's objects.
#[derive(Clone, Copy)]
pub(super) struct Handle(pub Id);

impl<T> FromC<*mut T> for Handle {
    unsafe fn from_c(value: *mut T) -> Self {
        Self(value.addr())
    }
}

/// Where to put a result. It may be null.
pub(super) struct Out<T>(*mut T);

impl<T> FromC<*mut T> for Out<T> {
    unsafe fn from_c(value: *mut T) -> Self {
        Self(value)
    }
}

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set(&self, value: T) -> Status {
        if self.is_null() {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the pointer for a result is null"));
        }
        // SAFETY: `from_c` was promised a pointer that is null or valid.
        unsafe { self.0.write(value) };
        Ok(())
    }

    /// For a result that the caller need not ask for.
    pub fn offer(&self, value: T) {
        _ = self.set(value);
    }
}

impl<T> Out<*mut T> {
    pub fn set_handle(&self, id: Id) -> Status {
        self.set(std::ptr::without_provenance_mut(id))
    }
}

impl<T> FromC<*const T> for Option<&T> {
    unsafe fn from_c(value: *const T) -> Self {
        // SAFETY: as the caller promises.
        unsafe { value.as_ref() }
    }
}

impl<T> FromC<*mut T> for Option<&mut T> {
    unsafe fn from_c(value: *mut T) -> Self {
        // SAFETY: as the caller promises.
        unsafe { value.as_mut() }
    }
}

/// A C string. Null reads as empty.
pub(super) struct Text<'a>(pub &'a CStr);

impl FromC<*const c_char> for Text<'_> {
    unsafe fn from_c(value: *const c_char) -> Self {
        // SAFETY: as the caller promises.
        Self(if value.is_null() { c"" } else { unsafe { CStr::from_ptr(value) } })
    }
}

pub(super) fn required<T>(value: Option<T>) -> Status<T> {
    value.ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE, "a required pointer is null"))
}

/// Writes as much of `text` as fits, and a NUL. Returns the length without it.
///
/// # Safety
/// `buffer` is null, or has room for `capacity` bytes.
pub(super) unsafe fn write_text(buffer: *mut c_char, capacity: usize, text: &str) -> Status<usize> {
    let room = capacity.checked_sub(1).filter(|_| !buffer.is_null());
    let len = text.len().min(required(room)?);
    // SAFETY: `len + 1` bytes fit, as the caller promises.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        buffer.add(len).write(0);
    }
    Ok(len)
}

/// A C array of handles.
///
/// # Safety
/// `first` points to `count` handles, unless that is zero.
pub(super) unsafe fn ids<T>(first: *const *mut T, count: usize) -> Status<Vec<Id>> {
    required(Some(()).filter(|()| count == 0 || !first.is_null()))?;
    // SAFETY: as the caller promises.
    Ok((0..count).map(|index| unsafe { *first.add(index) }.addr()).collect())
}

/// Answers a query for a list: with its length if there is no array, or else with what fits.
///
/// # Safety
/// `array` is null, or has room for `count` handles.
pub(super) unsafe fn write_ids<T>(array: *mut *mut T, count: &mut usize, ids: &[Id]) {
    for index in 0..if array.is_null() { 0 } else { *count } {
        let handle = std::ptr::without_provenance_mut(ids.get(index).copied().unwrap_or(0));
        // SAFETY: as the caller promises.
        unsafe { array.add(index).write(handle) };
    }
    *count = if array.is_null() { ids.len() } else { ids.len().min(*count) };
}
