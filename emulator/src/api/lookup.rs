//! Finding a function by its name without a suffix, and a CUDA version.

use std::ffi::{c_int, c_void};

use cudrive_sys::{CUdriverProcAddress_flags, CUdriverProcAddressQueryResult as Found, Function};

use super::c_values::{Out, Text};
use super::{Call, entry_point};
use crate::machine::{Status, fail};

const PER_THREAD: u64 =
    CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.0 as u64;

impl Call {
    fn look_up(
        &self,
        Text(name): Text<'_>,
        version: c_int,
        flags: u64,
    ) -> Status<Result<Function, Found>> {
        let version = u32::try_from(version)
            .ok()
            .filter(|&version| version <= self.config.version && flags <= PER_THREAD);
        let version = version.ok_or_else(|| {
            fail!(CUDA_ERROR_INVALID_VALUE, "the version is too new, or the flags are unknown")
        })?;
        if flags == PER_THREAD {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator has no functions whose stream 0 is the thread's"
            ));
        }
        let is_a_form = |function: &&Function| {
            let base = function.name().split("_v").next().unwrap_or_default();
            base.as_bytes() == name.to_bytes() && function.since() <= self.config.version
        };
        let forms = Function::ALL.iter().filter(is_a_form);
        let newest = forms
            .clone()
            .filter(|function| function.since() <= version)
            .max_by_key(|function| function.since());
        Ok(newest.copied().ok_or(match forms.count() {
            0 => Found::CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
            _ => Found::CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT,
        }))
    }

    pub(super) fn cuGetProcAddress_v2(
        &mut self,
        name: Text<'_>,
        address: Out<*mut c_void>,
        version: c_int,
        flags: u64,
        found: Out<Found>,
    ) -> Status {
        let function = self.look_up(name, version, flags)?;
        found.offer(function.err().unwrap_or(Found::CU_GET_PROC_ADDRESS_SUCCESS));
        address
            .set(function.map_or(std::ptr::null_mut(), |function| entry_point(function).cast_mut()))
    }

    pub(super) fn cuGetProcAddress(
        &mut self,
        name: Text<'_>,
        address: Out<*mut c_void>,
        version: c_int,
        flags: u64,
    ) -> Status {
        let function =
            self.look_up(name, version, flags)?.map_err(|_| fail!(CUDA_ERROR_NOT_FOUND))?;
        address.set(entry_point(function).cast_mut())
    }
}
