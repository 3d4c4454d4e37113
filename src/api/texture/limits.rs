//! Checks against a device's size limits for arrays, textures and surfaces.
//!
//! The driver accepts some sizes beyond the limits: it truncates a size to 32 bits, and never
//! checks a buffer's length.

use super::Texel;
use crate::base::error;
use crate::driver::{call, out};
use crate::sys::CUdevice_attribute as Attribute;
use crate::{Context, Device, DeviceAttribute, Result};

/// The attributes that hold the maximum shapes in one, two and three dimensions. A 3-D texture has
/// two alternative maximums.
const TEXTURE_SHAPES: [&[Attribute]; 4] = [
    &[Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH],
    &[
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_HEIGHT,
    ],
    &[
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_HEIGHT,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_DEPTH,
    ],
    &[
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_HEIGHT_ALTERNATE,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_DEPTH_ALTERNATE,
    ],
];
const SURFACE_SHAPES: [&[Attribute]; 3] = [
    &[Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_WIDTH],
    &[
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_WIDTH,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_HEIGHT,
    ],
    &[
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_WIDTH,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_HEIGHT,
        Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_DEPTH,
    ],
];

/// Every array can be a surface and a texture, so the limits of both apply.
pub(super) fn check_array(device: Device, shape: &[usize]) -> Result<()> {
    check_shape(|limit| device.attribute(DeviceAttribute::from_raw(limit.0)), shape)
}

fn check_shape(ask: impl Fn(Attribute) -> Result<i32>, shape: &[usize]) -> Result<()> {
    check_against(&ask, &SURFACE_SHAPES, shape)?;
    check_against(&ask, &TEXTURE_SHAPES, shape)
}

fn check_against(
    ask: impl Fn(Attribute) -> Result<i32>,
    table: &[&[Attribute]],
    shape: &[usize],
) -> Result<()> {
    let mut limits = Vec::<Vec<usize>>::new();
    for sides in table.iter().filter(|sides| sides.len() == shape.len()) {
        let sides = sides.iter().map(|&side| ask(side).map(|size| size.max(0) as usize));
        let limit = sides.collect::<Result<Vec<_>>>()?;
        if !limit.contains(&0) {
            limits.push(limit);
        }
    }
    // If the device reports no limit, use the largest value that an attribute can hold.
    if limits.is_empty() {
        limits.push(vec![i32::MAX as usize; shape.len()]);
    }
    let fits = |limit: &Vec<usize>| shape.iter().zip(limit).all(|(size, most)| size <= most);
    if limits.iter().any(fits) {
        return Ok(());
    }
    let limits: Vec<_> = limits.iter().map(|limit| format!("{limit:?}")).collect();
    let limits = limits.join(" or ");
    Err(error!(
        InvalidInput,
        "the device has no arrays as large as {shape:?}: the limit is {limits}"
    ))
}

/// Checks the limit for a texture over a buffer of `len` elements.
pub(super) fn check_linear<T: Texel>(context: &Context, len: usize) -> Result<()> {
    let cu = context.raw_context().enter()?;
    let device = context.device().as_raw();
    // SAFETY: the pointer is to a live integer.
    let limit: usize = out(|limit| unsafe {
        call!(cu, cuDeviceGetTexture1DLinearMaxWidth(limit, T::FORMAT, T::CHANNELS, device))
    })?;
    match len <= limit {
        true => Ok(()),
        false => Err(error!(
            InvalidInput,
            "the buffer has {len} elements, and the limit for a texture is {limit}: use a view of part of it"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_exceeded_by(shape: &[usize]) -> Option<String> {
        let limits: [&[i32]; 7] =
            [&[100], &[90, 80], &[7, 7, 7], &[3, 3, 20], &[50], &[95, 70], &[9, 9, 30]];
        let attributes = TEXTURE_SHAPES.concat().into_iter().chain(SURFACE_SHAPES.concat());
        let device: Vec<_> = attributes.zip(limits.concat()).collect();
        let ask = |asked| Ok(device.iter().find(|(attribute, _)| *attribute == asked).unwrap().1);
        let error = check_shape(ask, shape).err()?.to_string();
        Some(error.split_once("the limit is ").unwrap().1.to_owned())
    }

    #[test]
    fn an_array_keeps_within_the_limits_of_surfaces_and_of_textures() {
        for (shape, limit) in [
            (&[50][..], None),
            (&[51], Some("[50]")),
            (&[(1 << 32) + 4], Some("[50]")),
            (&[90, 70], None),
            (&[91, 1], Some("[90, 80]")),
            (&[1, 71], Some("[95, 70]")),
            (&[7, 7, 7], None),
            (&[3, 3, 20], None),
            (&[4, 3, 20], Some("[7, 7, 7] or [3, 3, 20]")),
        ] {
            assert_eq!(limit_exceeded_by(shape).as_deref(), limit, "{shape:?}");
        }
    }
}
