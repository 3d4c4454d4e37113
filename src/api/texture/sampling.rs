//! How a texture turns coordinates into values.

use super::Texel;
use crate::Result;
use crate::base::bail;
use crate::sys::{self, CUDA_TEXTURE_DESC, CUaddress_mode, CUarray_format, CUfilter_mode};

/// What a texture returns for coordinates that are out of range.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[doc(alias = "CUaddress_mode")]
pub enum AddressMode {
    /// Returns the nearest edge element.
    #[default]
    Clamp,
    /// Returns this border color.
    Border([f32; 4]),
    /// Repeats the texture. Needs normalized coordinates.
    Wrap,
    /// Repeats the texture, mirrored. Needs normalized coordinates.
    Mirror,
}

/// Settings for [`Array::create_texture`](crate::Array::create_texture).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TextureOptions {
    address_mode: AddressMode,
    interpolates: bool,
    has_normalized_coordinates: bool,
    has_normalized_values: bool,
}

impl TextureOptions {
    /// Creates the default options: coordinates count elements, and a fetch returns the nearest
    /// element unconverted.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what the texture returns for coordinates that are out of range.
    pub fn address_mode(mut self, mode: AddressMode) -> Self {
        self.address_mode = mode;
        self
    }

    /// Sets whether to interpolate linearly between the nearest elements. The values must be
    /// floats, or be [normalized](Self::normalized_values).
    pub fn interpolate(mut self, on: bool) -> Self {
        self.interpolates = on;
        self
    }

    /// Sets whether coordinates run from 0 to 1.
    pub fn normalized_coordinates(mut self, on: bool) -> Self {
        self.has_normalized_coordinates = on;
        self
    }

    /// Sets whether 8-bit and 16-bit integers are read as floats: from 0 to 1 if unsigned, and from
    /// -1 to 1 if signed.
    pub fn normalized_values(mut self, on: bool) -> Self {
        self.has_normalized_values = on;
        self
    }

    /// Builds the driver's descriptor. Rejects the combinations for which the driver would silently
    /// do something else.
    pub(super) fn to_raw<T: Texel>(&self) -> Result<CUDA_TEXTURE_DESC> {
        let is_float = T::FORMAT == CUarray_format::CU_AD_FORMAT_FLOAT;
        let reads_integers = !is_float && !self.has_normalized_values;
        let is_narrow = size_of::<T>() < 4 * T::CHANNELS as usize;
        let (mode, border) = match self.address_mode {
            AddressMode::Clamp => (CUaddress_mode::CU_TR_ADDRESS_MODE_CLAMP, [0.0; 4]),
            AddressMode::Border(colour) => (CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER, colour),
            mode if !self.has_normalized_coordinates => {
                bail!(InvalidInput, "{mode:?} needs normalised coordinates");
            }
            AddressMode::Wrap => (CUaddress_mode::CU_TR_ADDRESS_MODE_WRAP, [0.0; 4]),
            AddressMode::Mirror => (CUaddress_mode::CU_TR_ADDRESS_MODE_MIRROR, [0.0; 4]),
        };
        if self.has_normalized_values && !is_narrow {
            bail!(InvalidInput, "only integers of 8 or 16 bits can be normalised");
        } else if self.interpolates && reads_integers {
            bail!(InvalidInput, "integers must be normalised to be interpolated");
        }
        let flag = |on: bool, flag: u32| if on { flag } else { 0 };
        Ok(CUDA_TEXTURE_DESC {
            addressMode: [mode; 3],
            filterMode: match self.interpolates {
                true => CUfilter_mode::CU_TR_FILTER_MODE_LINEAR,
                false => CUfilter_mode::CU_TR_FILTER_MODE_POINT,
            },
            flags: flag(self.has_normalized_coordinates, sys::CU_TRSF_NORMALIZED_COORDINATES)
                | flag(reads_integers, sys::CU_TRSF_READ_AS_INTEGER),
            borderColor: border,
            ..Default::default()
        })
    }
}
