//! Part of a file as the source of an upload, read straight into staging.

use std::fs::File;
use std::io;

use super::Piece;
use crate::alloc::host_ptr;
use crate::base::{Error, Result, bail, error};

#[derive(Clone, Copy)]
pub(crate) struct FileRange<'a> {
    file: &'a File,
    offset: u64,
    bytes: usize,
}

/// The length of a regular file. Anything else tells that it is too short only when it is read.
pub(crate) fn known_length(file: &File) -> Result<Option<u64>> {
    let metadata = file
        .metadata()
        .map_err(|reason| error!(Io, "cannot examine the file: {reason}").with_source(reason))?;
    Ok(metadata.is_file().then_some(metadata.len()))
}

impl<'a> FileRange<'a> {
    pub fn new(file: &'a File, length: Option<u64>, offset: u64, bytes: usize) -> Result<Self> {
        let Some(end) = offset.checked_add(bytes as u64).filter(|&end| i64::try_from(end).is_ok())
        else {
            bail!(InvalidInput, "{bytes} bytes at offset {offset} are beyond the end of any file");
        };
        if let Some(length) = length.filter(|&length| length < end) {
            bail!(
                Io,
                "cannot read {bytes} bytes at offset {offset}: the file has only {length} bytes"
            );
        }
        Ok(Self { file, offset, bytes })
    }

    /// Its pieces of at most `most` bytes.
    pub fn split(self, most: usize) -> impl Iterator<Item = Self> + Clone {
        let piece = move |start| Self {
            offset: self.offset + start as u64,
            bytes: most.min(self.bytes - start),
            ..self
        };
        (0..self.bytes).step_by(most).map(piece)
    }

    #[cold]
    fn explain(self, reason: io::Error) -> Error {
        let Self { offset, bytes, .. } = self;
        let cause = match (reason.kind(), known_length(self.file)) {
            (io::ErrorKind::UnexpectedEof, Ok(Some(length))) => {
                format!("the file has only {length} bytes")
            }
            (io::ErrorKind::UnexpectedEof, _) => "the file ends before that".to_owned(),
            (io::ErrorKind::NotSeekable, _) => {
                "the file cannot seek, as a pipe cannot: read it, and use upload".to_owned()
            }
            _ => reason.to_string(),
        };
        error!(Io, "cannot read {bytes} bytes at offset {offset}: {cause}").with_source(reason)
    }
}

impl Piece for FileRange<'_> {
    const IS_DOWNLOAD: bool = false;

    fn bytes(&self) -> usize {
        self.bytes
    }

    unsafe fn stage_in(&self, staged: u64, device: u64) -> Result<(u64, u64)> {
        // SAFETY: as the caller promises. Staging is initialised: it is the driver's memory, or zeroed.
        let room = unsafe { std::slice::from_raw_parts_mut(host_ptr(staged), self.bytes) };
        read_exact_at(self.file, room, self.offset).map_err(|reason| self.explain(reason))?;
        Ok((device, staged))
    }

    unsafe fn stage_out(self, _: u64, _: bool) {}
}

#[cfg(unix)]
fn read_exact_at(file: &File, room: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, room, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, room: &mut [u8], offset: u64) -> io::Result<()> {
    struct At<'a>(&'a File, u64);

    impl io::Read for At<'_> {
        fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
            std::os::windows::fs::FileExt::seek_read(self.0, room, self.1)
                .inspect(|&read| self.1 += read as u64)
        }
    }
    io::Read::read_exact(&mut At(file, offset), room)
}
