//! The types that an array or a texture can hold.

use bytemuck::Pod;

use crate::sys::CUarray_format;

/// An element type for an array or a texture: an `f32` or an integer of 8, 16 or 32 bits, alone or
/// as `[T; 2]` or `[T; 4]`.
pub trait Texel: Pod + private::Format {}

pub(super) mod private {
    pub trait Format {
        const FORMAT: super::CUarray_format;
        const CHANNELS: u32;
    }
}

macro_rules! texels {
    ($($scalar:ty => $format:ident,)*) => {$(texels!($format: $scalar = 1, [$scalar; 2] = 2, [$scalar; 4] = 4);)*};
    ($format:ident: $($ty:ty = $channels:literal),*) => {$(
        impl Texel for $ty {}

        impl private::Format for $ty {
            const FORMAT: CUarray_format = CUarray_format::$format;
            const CHANNELS: u32 = $channels;
        }
    )*};
}

texels! {
    u8 => CU_AD_FORMAT_UNSIGNED_INT8,
    u16 => CU_AD_FORMAT_UNSIGNED_INT16,
    u32 => CU_AD_FORMAT_UNSIGNED_INT32,
    i8 => CU_AD_FORMAT_SIGNED_INT8,
    i16 => CU_AD_FORMAT_SIGNED_INT16,
    i32 => CU_AD_FORMAT_SIGNED_INT32,
    f32 => CU_AD_FORMAT_FLOAT,
}
