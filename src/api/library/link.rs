//! Linking several images into one library.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use super::jit::JitArrays;
use super::load::Origin;
use super::{ImageFormat, ImageInfo, JitOptions, Library};
use crate::base::bail;
use crate::driver::{Destroy, Owned, Raw, RawContext, call, out};
use crate::image::{Loadable, Padded};
use crate::sys::{CUjitInputType, CUlinkState_st};
use crate::{Context, Error, ErrorKind, Result, driver_version};

struct Linker {
    raw: Raw<CUlinkState_st>,
    jit: JitArrays,
}

impl Destroy for Linker {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: the linker is live, and its output has been copied.
        unsafe { call!(context.driver, cuLinkDestroy(self.raw.0)) }
    }
}

/// # Linking libraries
impl Context {
    /// Links `inputs` and loads the result.
    ///
    /// Each input is PTX, a cubin or a fatbin that was compiled as relocatable (`nvcc -rdc=true`),
    /// or a static library such as `libcudadevrt.a`. The linker's log is in [`Library::jit_log`],
    /// or in [`Error::jit_log`] after a failure.
    ///
    /// Calls [`cuLinkCreate_v2`](crate::sys::Driver::cuLinkCreate_v2),
    /// [`cuLinkAddData_v2`](crate::sys::Driver::cuLinkAddData_v2) and
    /// [`cuLinkComplete`](crate::sys::Driver::cuLinkComplete).
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if there are no inputs.
    /// - [`InvalidImage`](crate::ErrorKind::InvalidImage) if an input is damaged or a symbol is
    ///   unresolved.
    #[doc(alias = "cuLinkCreate", alias = "cuLinkAddData", alias = "cuLinkComplete")]
    pub fn link_library(&self, inputs: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Library> {
        self.link_library_with(&JitOptions::new(), inputs)
    }

    /// Links and loads `inputs` like [`link_library`](Self::link_library), with `options`.
    pub fn link_library_with(
        &self,
        options: &JitOptions,
        inputs: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Library> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let inputs: Vec<&[u8]> = inputs.iter().map(AsRef::as_ref).collect();
        self.link(options, &inputs).map_err(|error| error.prefix("cannot link the library"))
    }

    fn link(&self, options: &JitOptions, inputs: &[&[u8]]) -> Result<Library> {
        if inputs.is_empty() {
            bail!(InvalidInput, "there are no inputs");
        }
        let cu = self.raw_context().enter()?;
        let jit = JitArrays::new(options)?;
        let (keys, values, count) = jit.as_raw();
        // SAFETY: the arrays have `count` entries and outlive the linker, which the call stores.
        let linker = unsafe {
            let raw = Raw(out(|raw| call!(cu, cuLinkCreate_v2(count, keys, values, raw)))?);
            Owned::new(self.raw_context(), Linker { raw, jit })
        };
        let mut origin = Origin::default();
        for (index, input) in inputs.iter().enumerate() {
            let locate =
                |error: Error| error.prefix(format_args!("input {index} (counted from 0)"));
            origin.inputs.extend(linker.add(self.raw_context(), index, input).map_err(locate)?);
        }
        let (mut start, mut len) = (null_mut::<c_void>(), 0);
        // SAFETY: the pointers are to live values. The output has that length, and lives as long as the linker.
        let output = unsafe {
            call!(cu, cuLinkComplete(linker.raw.0, &mut start, &mut len)).map_err(|error| {
                let inputs = origin.inputs.iter();
                inputs.fold(linker.explain(error), |error, input| input.explain_left_out(error))
            })?;
            std::slice::from_raw_parts(start.cast::<u8>(), len)
        };
        origin.log = linker.log();
        self.load(options, output, origin)
    }
}

impl Linker {
    /// Adds an input to the link. Returns what cudrive read from the input, or `None` for a static
    /// library.
    fn add(&self, context: &RawContext, index: usize, input: &[u8]) -> Result<Option<ImageInfo>> {
        let (kind, bytes, info) = match Padded::static_library(input)? {
            Some(bytes) => (CUjitInputType::CU_JIT_INPUT_LIBRARY, bytes, None),
            None => {
                let Loadable { bytes, info } = Loadable::new(input, driver_version()?)?;
                let kind = match info.format() {
                    ImageFormat::Ptx => CUjitInputType::CU_JIT_INPUT_PTX,
                    ImageFormat::Cubin => CUjitInputType::CU_JIT_INPUT_CUBIN,
                    _ => CUjitInputType::CU_JIT_INPUT_FATBINARY,
                };
                (kind, bytes, Some(info))
            }
        };
        // The length of PTX includes its NUL.
        let len = bytes.len() + usize::from(kind == CUjitInputType::CU_JIT_INPUT_PTX);
        let name = CString::new(format!("input {index}")).expect("it has no NUL");
        let cu = context.driver;
        let raw = self.raw.0;
        let (data, name) = (bytes.as_ptr().cast_mut(), name.as_ptr());
        // SAFETY: the data has that length, and its offsets were checked to stay within it. The driver
        // only reads it, and keeps no reference to it.
        unsafe {
            call!(cu, cuLinkAddData_v2(raw, kind, data, len, name, 0, null_mut(), null_mut()))
        }
        .map_err(|error| self.explain(error))?;
        Ok(info)
    }

    fn log(&self) -> String {
        // SAFETY: only this thread knows of the linker, and the driver has returned.
        unsafe { self.jit.log() }
    }

    /// Attaches the linker's log. The driver has no error code for an unresolved symbol, so a vague
    /// error with a log is blamed on the inputs.
    fn explain(&self, mut error: Error) -> Error {
        let log = self.log();
        if !log.is_empty() && matches!(error.kind(), ErrorKind::Driver | ErrorKind::NotFound) {
            error = error.with_kind(ErrorKind::InvalidImage);
        }
        error.with_jit_log(log)
    }
}
