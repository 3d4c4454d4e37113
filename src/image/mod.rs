//! Reading PTX, cubins and fatbins, with no driver.
//!
//! The driver is given no length, and crashes on an image that is cut short. So each is checked to
//! lie within its slice first.

mod bytes;
mod cubin;
mod fatbin;
mod ptx;
mod text;

use std::collections::BTreeMap;
use std::ffi::c_void;

use crate::error::error;
use crate::{Param, Result};

/// A checked, aligned and NUL-terminated copy of an image.
pub(crate) struct Image {
    words: Vec<u128>,
    pub contents: Contents,
}

/// What could be read of an image. Compressed parts of a fatbin give only their targets.
#[derive(Default)]
pub(crate) struct Contents {
    /// Each kernel's parameters, unless they can't be read or its variants disagree.
    pub kernels: BTreeMap<String, Option<Vec<Param>>>,
    /// Such as `PTX 8.0 for sm_75`, for error messages.
    pub targets: Vec<String>,
}

impl Image {
    pub fn parse(image: &[u8]) -> Result<Self> {
        let mut contents = Contents::default();
        let ptx;
        let checked = if image.starts_with(cubin::MAGIC) {
            cubin::read(image, &mut contents).map(|()| image)?
        } else if image.starts_with(fatbin::MAGIC) {
            fatbin::read(image, &mut contents)?
        } else if image.starts_with(fatbin::WRAPPER_MAGIC) {
            return Err(error!(
                InvalidImage,
                "this is a fatbin wrapper, which holds only pointers: pass the fatbin that it points to"
            ));
        } else {
            ptx = text::normalize(image)?;
            ptx::read(&ptx, &mut contents);
            ptx.as_bytes()
        };
        let mut words = vec![0u128; checked.len() / size_of::<u128>() + 1];
        bytemuck::cast_slice_mut(&mut words)[..checked.len()].copy_from_slice(checked);
        Ok(Self { words, contents })
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }
}

impl Contents {
    fn add_kernel(&mut self, name: &str, params: Option<Vec<Param>>) {
        let Some(known) = self.kernels.get_mut(name) else {
            self.kernels.insert(name.to_owned(), params);
            return;
        };
        *known = known.take().zip(params).and_then(|(known, new)| Param::merge(known, &new));
    }
}
