//! Raw addresses of buffers, and declaring the work that uses them.
//!
//! candle takes an address for three purposes, and [`DevicePtr::device_ptr`] cannot tell which:
//!
//! - A cuBLAS product, or a launch that takes the address as an integer. Both come back to this crate while the
//!   guard lives. They find the buffer among this thread's loans, and declare what they really do with it.
//! - A C launcher. Its guard is often dropped before the launcher runs, and it writes through addresses that were
//!   taken for reading. So a loan that nothing has claimed ends by declaring a write, which also flushes a step.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use cudrive::{DeviceView, PtrGuard, Stream};

use super::memory::Bytes;
use super::{CudaSlice, CudaStream, CudaView, CudaViewMut, DeviceSlice, step, sys};

/// Memory whose address can be taken.
pub trait DevicePtr<T>: DeviceSlice<T> {
    /// Returns the address, for work on `stream` that is enqueued while the guard lives.
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>)
    where
        T: 'a,
    {
        SyncOnDrop::lend(self.as_view(), stream, false)
    }
}

/// Memory whose address can be taken for writing.
pub trait DevicePtrMut<T>: DeviceSlice<T> {
    /// Returns the address, for work on `stream` that is enqueued while the guard lives.
    fn device_ptr_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (sys::CUdeviceptr, SyncOnDrop<'a>)
    where
        T: 'a,
    {
        SyncOnDrop::lend((*self).as_view(), stream, true)
    }
}

impl<T> DevicePtr<T> for CudaSlice<T> {}
impl<T> DevicePtr<T> for CudaView<'_, T> {}
impl<T> DevicePtr<T> for CudaViewMut<'_, T> {}
impl<T> DevicePtrMut<T> for CudaSlice<T> {}
impl<T> DevicePtrMut<T> for CudaViewMut<'_, T> {}

/// Bytes whose address has been handed out. The buffer is shared, so a guard that is forgotten only leaks it.
struct Loan {
    id: u64,
    bytes: Bytes,
    range: Range<usize>,
    is_claimed: Cell<bool>,
}

impl Loan {
    /// Removes a loan, and returns it if its use has yet to be declared.
    fn end(loans: &mut Vec<Self>, id: u64) -> Option<Self> {
        let loan = loans.remove(loans.iter().rposition(|loan| loan.id == id)?);
        // candle's strided copy keeps the guard of a whole buffer, and drops that of the part which it uses.
        let covers = |other: &Self| {
            Arc::ptr_eq(&other.bytes, &loan.bytes)
                && other.range.start <= loan.range.start
                && loan.range.end <= other.range.end
        };
        let is_left_to_another = loans.iter().any(|other| covers(other) && !other.is_claimed.get());
        (!loan.is_claimed.get() && !is_left_to_another).then_some(loan)
    }
}

thread_local! {
    static LOANS: RefCell<Vec<Loan>> = const { RefCell::new(Vec::new()) };
    static LOANS_SO_FAR: Cell<u64> = const { Cell::new(0) };
}

/// This thread's open loans.
#[derive(Clone, Copy)]
pub(crate) struct Loans<'a>(&'a [Loan]);

impl<'a> Loans<'a> {
    pub fn with<R>(action: impl FnOnce(Loans<'_>) -> R) -> R {
        LOANS.with_borrow(|loans| action(Loans(loans)))
    }

    /// Returns the lent bytes from `address` on. The caller must declare its use of them.
    pub fn claim(self, address: u64) -> Option<DeviceView<'a, u8>> {
        let from_address = |loan: &'a Loan| {
            let start = address.checked_sub(loan.bytes.as_ptr().as_raw())? as usize;
            loan.range.contains(&start).then(|| {
                loan.is_claimed.set(true);
                loan.bytes.slice(start..loan.range.end)
            })
        };
        // Every loan that has the address is claimed, and the one that reaches furthest is returned.
        self.0.iter().filter_map(from_address).max_by_key(DeviceView::len)
    }
}

/// Ends the use of an address when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct SyncOnDrop<'a> {
    loan: Option<(u64, &'a Stream)>,
    /// Orders other code's work that is enqueued while this lives. A step has none, since one would cut its chunk,
    /// and a program with one stream needs none.
    guard: Option<PtrGuard<DeviceView<'a, u8>>>,
    not_send: PhantomData<*const ()>,
}

impl<'a> SyncOnDrop<'a> {
    pub(super) fn nothing() -> Self {
        Self { loan: None, guard: None, not_send: PhantomData }
    }

    fn lend<T>(view: CudaView<'a, T>, owner: &'a CudaStream, is_written: bool) -> (u64, Self) {
        let (bytes, id) = (view.as_bytes(), LOANS_SO_FAR.replace(LOANS_SO_FAR.get() + 1));
        let (address, mut this) = (bytes.as_ptr().as_raw(), Self::nothing());
        // A failure here is the stream's or the context's, so the next call that can fail reports it.
        let Ok(stream) = owner.as_cudrive() else { return (address, this) };
        if !CudaStream::is_the_only_one() && !step::is_listing(stream) {
            // Two threads could deadlock if each held a guard that writes, so the write is declared apart.
            if is_written {
                _ = stream.declare(bytes.shared_mut());
            }
            this.guard = stream.declare(bytes).ok();
        }
        let loan = Loan {
            id,
            bytes: view.bytes.clone(),
            range: view.range,
            is_claimed: Cell::new(bytes.is_empty()),
        };
        LOANS.with_borrow_mut(|loans| loans.push(loan));
        this.loan = Some((id, stream));
        (address, this)
    }
}

impl Drop for SyncOnDrop<'_> {
    fn drop(&mut self) {
        let Some((id, stream)) = self.loan else { return };
        self.guard = None;
        if let Some(loan) = LOANS.with_borrow_mut(|loans| Loan::end(loans, id)) {
            _ = stream.declare(loan.bytes.slice(loan.range.clone()).shared_mut());
        }
    }
}
