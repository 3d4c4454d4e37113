//! Linking PTX, by putting it end to end.

use std::ffi::{c_char, c_uint, c_void};

use cudrive_sys::{CUjit_option, CUjitInputType, CUlinkState};

use super::c_values::{Handle, Out, write_text};
use super::library::error_log;
use super::{Call, image};
use crate::machine::{Id, Linker, Status, fail};
use crate::ptx;

impl Call {
    pub(super) unsafe fn cuLinkCreate_v2(
        &mut self,
        count: c_uint,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
        linker: Out<CUlinkState>,
    ) -> Status {
        self.current()?;
        // SAFETY: the caller gives arrays of `count` options.
        let log = unsafe { error_log(keys, values, count) }
            .map(|(buffer, size)| (buffer.expose_provenance(), size));
        linker.set_handle(self.linkers.add(Linker { text: String::new(), log }))
    }

    pub(super) unsafe fn cuLinkAddData_v2(
        &mut self,
        Handle(id): Handle,
        kind: CUjitInputType,
        data: *mut c_void,
        _size: usize,
        _name: *const c_char,
        _count: c_uint,
        _keys: *mut CUjit_option,
        _values: *mut *mut c_void,
    ) -> Status {
        if kind.0 > CUjitInputType::CU_JIT_INPUT_FATBINARY.0 {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator links only PTX"));
        }
        // SAFETY: the caller gives a whole image.
        let text = unsafe { image::ptx_of(data.cast(), self.config.architecture) }
            .and_then(|text| image::compile(&text, &self.config).map(|_| text));
        let text = self.logged(id, text)?;
        let linker = self.get::<Linker>(id)?;
        let without_header =
            text.split_once(".address_size 64").filter(|_| !linker.text.is_empty());
        linker.text += without_header.map_or(&text, |(_, rest)| rest);
        Ok(())
    }

    /// The output is PTX, not a cubin.
    pub(super) fn cuLinkComplete(
        &mut self,
        Handle(id): Handle,
        output: Out<*mut c_void>,
        size: Out<usize>,
    ) -> Status {
        let undefined = ptx::parse(&self.get::<Linker>(id)?.text)
            .map(|module| module.undefined().map(str::to_owned));
        self.logged(
            id,
            match undefined {
                Ok(None) => Ok(()),
                Ok(Some(name)) => {
                    Err(fail!(CUDA_ERROR_UNKNOWN, "error   : Undefined reference to '{name}'"))
                }
                Err(log) => Err(fail!(CUDA_ERROR_UNKNOWN, "{log}")),
            },
        )?;
        let text = &mut self.get::<Linker>(id)?.text;
        size.offer(text.len());
        output.set(text.as_mut_ptr().cast())
    }

    pub(super) fn cuLinkDestroy(&mut self, Handle(id): Handle) -> Status {
        self.take::<Linker>(id).map(drop)
    }

    fn logged<T>(&mut self, id: Id, result: Status<T>) -> Status<T> {
        if let (Err(failure), Some((buffer, size))) = (&result, self.get::<Linker>(id)?.log) {
            // SAFETY: whoever made the linker gave a log of that size, which lasts as long.
            unsafe { write_text(std::ptr::with_exposed_provenance_mut(buffer), size, &failure.1) }?;
        }
        result
    }
}
