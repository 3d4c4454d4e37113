//! What a graphics API has exported, and the driver's objects that refer to it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::PipeWriter;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use cudrive_sys::{CUDA_ARRAY3D_DESCRIPTOR, CUarray_format as Format};

use super::{Context, Id, Payload, SharedBytes, Status, Table, fail, lock};

thread_local! {
    /// The thread's OpenGL context, and its device.
    pub(crate) static CURRENT_OPENGL: Cell<Option<(Id, usize)>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(crate) struct Graphics {
    /// By the inode of the pipe that stands for each.
    exports: BTreeMap<u64, Shared>,
    /// Each OpenGL context's objects. A name is an index, counted from 1.
    pub opengl: BTreeMap<Id, Vec<GlObject>>,
    pub memories: Table<ExternalMemory>,
    pub images: Table<Image>,
    pub resources: Table<Resource>,
}

#[derive(Clone)]
pub(crate) enum Shared {
    Memory(Arc<SharedBytes>),
    Semaphore(Arc<Payload>),
}

/// Lets descriptors stand for an object, until it is dropped.
#[derive(Debug)]
pub(crate) struct Export(PipeWriter, u64);

#[derive(Clone)]
pub(crate) struct GlObject {
    pub bytes: Arc<SharedBytes>,
    pub image: Option<CUDA_ARRAY3D_DESCRIPTOR>,
}

pub(crate) struct ExternalMemory {
    pub context: Context,
    pub bytes: Arc<SharedBytes>,
    /// As it was imported.
    pub size: usize,
}

/// An array, whose texels lie row by row in a block. It is also a mipmapped array of one level.
pub(crate) struct Image {
    pub context: Context,
    pub address: u64,
    pub description: CUDA_ARRAY3D_DESCRIPTOR,
}

/// A registered object of OpenGL's.
pub(crate) struct Resource {
    pub context: Context,
    pub object: GlObject,
    /// While it is mapped: its block, and its image if it has one.
    pub mapped: Option<(u64, Option<Id>)>,
}

impl Export {
    pub fn new(object: Shared) -> Self {
        let (_, pipe) = std::io::pipe().expect("the emulator can open a pipe");
        let inode = inode_of(std::os::fd::AsFd::as_fd(&pipe)).expect("a pipe has an inode");
        lock().graphics.exports.insert(inode, object);
        Self(pipe, inode)
    }

    pub fn descriptor(&self) -> OwnedFd {
        self.0.try_clone().expect("the emulator can duplicate a descriptor").into()
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        lock().graphics.exports.remove(&self.1);
    }
}

fn inode_of(fd: BorrowedFd<'_>) -> std::io::Result<u64> {
    Ok(File::from(fd.try_clone_to_owned()?).metadata()?.ino())
}

impl Graphics {
    pub fn exported_as(&self, fd: BorrowedFd<'_>) -> Option<Shared> {
        self.exports.get(&inode_of(fd).ok()?).cloned()
    }

    /// An image is listed as its block.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        self.memories.describe().chain(self.resources.describe())
    }
}

/// The bytes in one row of an array, and the number of rows in one layer.
pub(crate) fn array_rows(array: &CUDA_ARRAY3D_DESCRIPTOR) -> Status<(usize, usize)> {
    let channel = match array.Format {
        Format::CU_AD_FORMAT_UNSIGNED_INT8 | Format::CU_AD_FORMAT_SIGNED_INT8 => 1,
        Format::CU_AD_FORMAT_UNSIGNED_INT16
        | Format::CU_AD_FORMAT_SIGNED_INT16
        | Format::CU_AD_FORMAT_HALF => 2,
        Format::CU_AD_FORMAT_UNSIGNED_INT32
        | Format::CU_AD_FORMAT_SIGNED_INT32
        | Format::CU_AD_FORMAT_FLOAT => 4,
        other => {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no arrays of {other:?}"));
        }
    };
    Ok((array.Width.saturating_mul(channel * array.NumChannels as usize), array.Height.max(1)))
}

pub(crate) fn array_bytes(array: &CUDA_ARRAY3D_DESCRIPTOR) -> Status<usize> {
    array_rows(array).map(|(row, rows)| row.saturating_mul(rows).saturating_mul(array.Depth.max(1)))
}
