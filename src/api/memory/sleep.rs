//! Giving a buffer's device memory back for a while, and restoring it at the same addresses.

use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;

use super::{AddressRange, DeviceView, GrowableSlice, PinnedSlice};
use crate::alloc::{Buffer, Region};
use crate::base::{AccessKind, Mutex, Rank, bail};
use crate::driver::{process, report};
use crate::queue::refuse_if_captured;
use crate::sync::Barred;
use crate::{Result, Stream};

static ASLEEP: Barred = Barred { reason: "the buffer is asleep: wake it first", is_unmapped: true };

pub(super) struct Sleep {
    /// Changes under `saved`'s lock.
    is_asleep: AtomicBool,
    saved: Mutex<Saved>,
}

#[derive(Default)]
struct Saved {
    /// Kept for the next sleep, since pinning takes far longer than the copy.
    room: Option<PinnedSlice<u8>>,
    has_contents: bool,
}

impl Default for Sleep {
    fn default() -> Self {
        Self { is_asleep: AtomicBool::new(false), saved: Mutex::new(Rank::Sleep, Saved::default()) }
    }
}

/// # Sleeping
///
/// A buffer that is asleep holds no device memory, but keeps its addresses. So graphs that use it
/// work again once it is awake. Until then, any work on it, a replay or a capture included, fails with
/// [`Busy`](crate::ErrorKind::Busy). cudrive cannot stop other code that has the address, as through
/// an [export](Stream::export).
///
/// ```
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let mut weights = ctx.alloc_growable::<u32>(2)?;
/// weights.grow_to(2)?;
/// stream.upload_into(&[7, 8], &mut weights)?;
/// weights.save_and_sleep()?;
/// assert!(stream.download(&weights).is_err());
/// weights.wake()?;
/// assert_eq!(stream.download(&weights)?, [7, 8]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl<T: Pod> GrowableSlice<T> {
    /// Waits for the buffer's uses, and frees its device memory. The contents are lost, and so is a
    /// copy that [`save_and_sleep`](Self::save_and_sleep) has made.
    #[doc(alias = "pause")]
    pub fn sleep(&self) -> Result<()> {
        self.fall_asleep(false)
    }

    /// As [`sleep`](Self::sleep), but first copies the contents to pinned host memory, from which
    /// [`wake`](Self::wake) restores them. It does nothing to a buffer that is asleep.
    ///
    /// The buffer keeps that host memory for the next time, until it is dropped or `sleep` is called.
    ///
    /// # Errors
    /// If the contents cannot be saved, the buffer stays awake and unchanged.
    #[doc(alias = "offload")]
    pub fn save_and_sleep(&self) -> Result<()> {
        self.fall_asleep(true)
    }

    /// Gives the buffer device memory again, and blocks until any saved contents are back. It does
    /// nothing to a buffer that is awake.
    ///
    /// # Errors
    /// After an error, such as too little memory, the buffer is still asleep and has lost nothing.
    #[doc(alias = "resume")]
    pub fn wake(&self) -> Result<()> {
        process::check_usable()?;
        let mut saved = self.sleep.saved.lock();
        if !self.is_asleep() {
            return Ok(());
        }
        if self.mapped_bytes > 0 {
            self.range.try_map(0, &mut self.context().alloc_physical(self.mapped_bytes)?)?;
        }
        if let Some(contents) = saved.room.as_ref().filter(|_| saved.has_contents) {
            let restore = |stream: &Stream, device: DeviceView<'_, u8>| {
                stream.copy(&contents.slice(..device.len()), &mut device.shared_mut())
            };
            // SAFETY: it has just been mapped, and is barred. After a failed wait the device runs nothing more.
            unsafe {
                behind_the_bar(&self.range, self.byte_len(), restore)
                    .inspect_err(|_| report(self.range.unmap_all()))
            }?;
        }
        saved.has_contents = false;
        self.sleep.is_asleep.store(false, Ordering::Relaxed);
        self.range.buffer.region().lift_bar(&ASLEEP);
        Ok(())
    }

    /// Returns whether the buffer is asleep.
    pub fn is_asleep(&self) -> bool {
        self.sleep.is_asleep.load(Ordering::Relaxed)
    }

    pub(super) fn check_awake(&self) -> Result<()> {
        if self.is_asleep() {
            bail!(Busy, "{}", ASLEEP.reason);
        }
        Ok(())
    }

    fn fall_asleep(&self, saves: bool) -> Result<()> {
        process::check_usable()?;
        refuse_if_captured("put a buffer to sleep", self.range.buffer.access(AccessKind::Write))?;
        let (mut saved, region) = (self.sleep.saved.lock(), self.range.buffer.region());
        if !self.is_asleep() {
            if saves && saved.room.as_ref().is_none_or(|room| room.len() < self.byte_len()) {
                saved.room = None;
                saved.room = Some(self.context().alloc_pinned(self.byte_len())?);
            }
            region.bar(&ASLEEP)?;
            if let Some(room) = saved.room.as_mut().filter(|_| saves) {
                let save = |stream: &Stream, device: DeviceView<'_, u8>| {
                    stream.copy(&device, &mut room.slice_mut(..device.len()))
                };
                // SAFETY: it is mapped and barred.
                unsafe { behind_the_bar(&self.range, self.byte_len(), save) }
                    .inspect_err(|_| region.lift_bar(&ASLEEP))?;
            }
            saved.has_contents = saves;
            self.sleep.is_asleep.store(true, Ordering::Relaxed);
        }
        if !saves {
            *saved = Saved::default();
        }
        // SAFETY: its uses have finished, and the bar stays until it is mapped again.
        unsafe { self.range.unmap_all() }
    }
}

/// Runs `copy` on the first `bytes` of `range`, on a stream of its own, and waits for it.
///
/// # Safety
/// Those bytes are mapped, and a bar keeps all other work off them.
unsafe fn behind_the_bar(
    range: &AddressRange,
    bytes: usize,
    copy: impl FnOnce(&Stream, DeviceView<'_, u8>) -> Result<()>,
) -> Result<()> {
    let (context, stream) = (range.context().raw_context(), range.context().create_stream()?);
    // SAFETY: as the caller promises. The wait below ends the alias's last use.
    let alias = Buffer::from(unsafe {
        Region::foreign(context, range.as_ptr().as_raw(), bytes, None, None)
    });
    copy(&stream, DeviceView::whole(&alias, stream.context(), bytes))?;
    stream.synchronize().inspect_err(|_| report(stream.synchronize()))
}
