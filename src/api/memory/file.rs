//! Uploads from files.

use std::fs::File;

use bytemuck::Pod;

use super::{AsViewMut, DeviceSlice, DeviceViewMut};
use crate::alloc::byte_count;
use crate::base::AccessKind;
use crate::op::{FileRange, known_length};
use crate::{Result, Stream};

/// # Uploads from files
impl Stream {
    /// Allocates `len` elements, and fills them from `file`, starting at the byte `offset`.
    ///
    /// Several threads read the file straight into pinned staging, so the data is never in host
    /// memory as a whole. The call first waits for this stream, and returns when the file has been
    /// read. On Unix, the file's position does not change. A captured upload reads the file now, and
    /// replays those bytes.
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file is too short, or cannot be read at an offset, as a
    /// pipe cannot.
    ///
    /// # Examples
    /// ```
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// # let mut file = tempfile::tempfile()?;
    /// # std::io::Write::write_all(&mut file, &[0, 0, 0, 7, 0, 8, 0])?;
    /// let weights = stream.upload_file::<u16>(&file, 3, 2)?;
    /// assert_eq!(stream.download(&weights)?, [7, 8]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn upload_file<T: Pod>(
        &self,
        file: &File,
        offset: u64,
        len: usize,
    ) -> Result<DeviceSlice<T>> {
        // A length from a damaged header should not be reported as a lack of memory.
        FileRange::new(file, known_length(file)?, offset, byte_count::<T>(len)?)?;
        let mut buffer = self.alloc(len)?;
        self.upload_file_into(file, offset, &mut buffer).map(|()| buffer)
    }

    /// Fills `destination` from `file`, as [`upload_file`](Self::upload_file) does.
    ///
    /// If a read fails midway, part of `destination` has been written.
    pub fn upload_file_into<T: Pod>(
        &self,
        file: &File,
        offset: u64,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.upload_file_ranges(file, [(offset, destination.as_view().shared_mut())], |_, _| {})
    }

    /// Fills many buffers from one file, each from its own offset. This is faster than an
    /// [`upload_file_into`](Self::upload_file_into) for each, since the threads never pause between
    /// them. For buffers of several types, [cast](DeviceViewMut::into_cast) each view to `u8`.
    ///
    /// `progress` gets the bytes that have been read so far and the total. It is called on this
    /// thread, every few MiB and at the end. It must not use the destinations.
    ///
    /// # Errors
    /// As for `upload_file`, and if two destinations overlap. Every range is checked against the
    /// file's length before anything is written.
    pub fn upload_file_ranges<'a, T: Pod>(
        &self,
        file: &File,
        ranges: impl IntoIterator<Item = (u64, DeviceViewMut<'a, T>)>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<()> {
        let length = known_length(file)?;
        let pair = |(offset, view): (u64, DeviceViewMut<'a, T>)| {
            let destination = view.into_view().access(AccessKind::Write);
            Ok((FileRange::new(file, length, offset, destination.bytes())?, destination))
        };
        let ranges = ranges.into_iter().map(pair).collect::<Result<_>>()?;
        self.0.upload_file(ranges, &mut progress)
    }
}
