//! An image in the form that the driver takes.

use std::ffi::c_void;

use super::unpack::Budget;
use super::{ImageFormat, ImageInfo, archive, fatbin};
use crate::base::{Result, Version};

/// The most bytes to decompress at load. The contents serve only to check float against integer
/// arguments, which does not justify a slower load.
const WORTH_DECOMPRESSING: usize = 16 << 20;

/// Longer than any header that the driver might try to read past the end of an image.
const PADDING_BYTES: usize = 256;

/// An aligned copy of an image, with zeros after it.
///
/// The driver crashes on a truncated image, even when given a length. So the image's offsets are
/// checked before the copy is made.
pub(crate) struct Padded {
    words: Vec<u128>,
    len: usize,
}

impl Padded {
    fn new(checked: &[u8]) -> Self {
        let mut words = vec![0u128; (checked.len() + PADDING_BYTES).div_ceil(size_of::<u128>())];
        bytemuck::cast_slice_mut(&mut words)[..checked.len()].copy_from_slice(checked);
        Self { words, len: checked.len() }
    }

    /// Checks and copies a static library. Returns `None` if `input` is not a static library.
    pub fn static_library(input: &[u8]) -> Result<Option<Self>> {
        if !input.starts_with(archive::MAGIC) {
            return Ok(None);
        }
        archive::check(input, Budget::Skipping(WORTH_DECOMPRESSING))?;
        Ok(Some(Self::new(input)))
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }

    /// Returns the image's length, without the padding.
    pub fn len(&self) -> usize {
        self.len
    }
}

/// PTX, a cubin or one fatbin.
pub(crate) struct Loadable {
    pub bytes: Padded,
    pub info: ImageInfo,
}

impl Loadable {
    pub fn new(image: &[u8], driver: Version) -> Result<Self> {
        let tells_params = driver >= Version::new(12, 4);
        let budget =
            if tells_params { WORTH_DECOMPRESSING } else { ImageInfo::MAX_DECOMPRESSED_BYTES };
        // The driver reads only the first of several joined fatbins.
        let mut fatbins = fatbin::split(image);
        let (image, fatbins_left_out) = match image.starts_with(fatbin::MAGIC) {
            true => (fatbins.next().unwrap_or(Ok(image))?, fatbins.count()),
            false => (image, 0),
        };
        let (mut info, checked) = ImageInfo::read(image, Budget::Skipping(budget))?;
        info.fatbins_left_out = fatbins_left_out;
        let mut bytes = Padded::new(&checked);
        if info.format() == ImageFormat::Fatbin {
            fatbin::supply_missing_options(bytemuck::cast_slice_mut(&mut bytes.words))?;
        }
        Ok(Self { bytes, info })
    }
}
