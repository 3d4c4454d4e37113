//! Telling an emulator that checks kernels which bytes an operation has been given.

use crate::alloc::Access;
use crate::base::AccessKind;
use crate::sys;
use crate::sys::checker::{Declare, Extent};

/// It is empty on any other driver.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Extents(Option<Box<[Extent]>>);

/// The extents hold for this thread's driver calls until this is dropped.
#[must_use]
pub(crate) struct Told(Declare);

fn checker() -> Option<Declare> {
    sys::driver().ok()?.checker()
}

impl Extents {
    /// The driver has been loaded.
    #[inline]
    pub fn of<'a>(accesses: impl Iterator<Item = Access<'a>>) -> Self {
        let extent = |access: Access<'_>| Extent {
            address: access.address(),
            bytes: access.bytes(),
            tenant: access.buffer.tenant(),
            is_writable: access.kind == AccessKind::Write,
        };
        let mut accesses = accesses.peekable();
        Self(accesses.peek().and_then(|_| checker()).map(|_| accesses.map(extent).collect()))
    }

    #[inline]
    pub fn tell(&self) -> Option<Told> {
        let (extents, declare) = (self.0.as_ref()?, checker()?);
        // SAFETY: the array has that many extents.
        unsafe { declare(extents.as_ptr(), extents.len()) };
        Some(Told(declare))
    }
}

impl Drop for Told {
    fn drop(&mut self) {
        // SAFETY: the array is empty.
        unsafe { self.0([].as_ptr(), 0) }
    }
}
