//! An image in the form that the driver takes.

use std::ffi::c_void;

use super::ImageInfo;
use super::unpack::Budget;
use crate::{Result, Version};

/// Decompressing more than this would slow a load down, for the check of floats against integers alone.
const WORTH_DECOMPRESSING: usize = 16 << 20;

/// An aligned and NUL-terminated copy of an image.
///
/// The driver is given no length, and crashes on an image that is cut short. So this has been checked
/// to lie within its slice.
pub(crate) struct Loadable {
    words: Vec<u128>,
    len: usize,
    pub info: ImageInfo,
}

impl Loadable {
    pub fn new(image: &[u8]) -> Result<Self> {
        let driver_tells_params = crate::driver_version()? >= Version::new(12, 4);
        let budget = if driver_tells_params {
            WORTH_DECOMPRESSING
        } else {
            ImageInfo::MAX_DECOMPRESSED_BYTES
        };
        let (info, checked) = ImageInfo::read(image, Budget::Skipping(budget))?;
        let mut words = vec![0u128; checked.len() / size_of::<u128>() + 1];
        bytemuck::cast_slice_mut(&mut words)[..checked.len()].copy_from_slice(&checked);
        Ok(Self { words, len: checked.len(), info })
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }

    /// Without the NUL.
    pub fn len(&self) -> usize {
        self.len
    }
}
