//! Settings for the driver's PTX compiler, and its logs.

use std::cell::UnsafeCell;
use std::ffi::{c_uint, c_void};

use crate::Result;
use crate::base::bail;
use crate::driver::text_of;
use crate::sys::CUjit_option;

const LOG_BYTES: usize = 32 << 10;

/// Settings for compiling PTX at load time. A cubin ignores them.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "CUjit_option")]
pub struct JitOptions {
    optimization_level: Option<u32>,
    max_registers: Option<u32>,
    line_info: bool,
    debug_info: bool,
    verbose: bool,
}

impl JitOptions {
    /// Creates options with the compiler's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the optimization level, from 0 (none) to 4 (the default).
    pub fn optimization_level(mut self, level: u32) -> Self {
        self.optimization_level = Some(level);
        self
    }

    /// Limits the number of registers that a thread may use.
    pub fn max_registers(mut self, count: u32) -> Self {
        self.max_registers = Some(count);
        self
    }

    /// Keeps line numbers, for profilers and `compute-sanitizer`.
    pub fn line_info(mut self, on: bool) -> Self {
        self.line_info = on;
        self
    }

    /// Keeps full debug information.
    pub fn debug_info(mut self, on: bool) -> Self {
        self.debug_info = on;
        self
    }

    /// Makes the compiler describe each kernel in [`Library::jit_log`](crate::Library::jit_log).
    pub fn verbose(mut self, on: bool) -> Self {
        self.verbose = on;
        self
    }
}

/// The option arrays and log buffers that are passed to the driver. Loading may be lazy, and
/// `cuda.h` does not say when the driver stops using them, so they stay in place until the library
/// is unloaded.
pub(super) struct JitArrays {
    keys: Box<[UnsafeCell<CUjit_option>]>,
    values: Box<[UnsafeCell<*mut c_void>]>,
    /// The information log, then the error log. Each ends in a NUL beyond the size that the driver
    /// is given.
    logs: Vec<UnsafeCell<[u8; LOG_BYTES + 1]>>,
}

// SAFETY: the pointers are to its own heap buffers.
unsafe impl Send for JitArrays {}
// SAFETY: once the library is shared, only the driver touches the contents.
unsafe impl Sync for JitArrays {}

impl JitArrays {
    pub fn new(options: &JitOptions) -> Result<Self> {
        if let Some(level @ 5..) = options.optimization_level {
            bail!(InvalidInput, "the optimization level is {level}, and must be 0 to 4");
        }
        let logs: Vec<_> = (0..2).map(|_| UnsafeCell::new([0; LOG_BYTES + 1])).collect();
        let number = |value: u32| std::ptr::without_provenance_mut::<c_void>(value as usize);
        let flag = |on: bool| on.then_some(number(1));
        let settings = [
            (CUjit_option::CU_JIT_INFO_LOG_BUFFER, Some(logs[0].get().cast())),
            (CUjit_option::CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, Some(number(LOG_BYTES as u32))),
            (CUjit_option::CU_JIT_ERROR_LOG_BUFFER, Some(logs[1].get().cast())),
            (CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, Some(number(LOG_BYTES as u32))),
            (CUjit_option::CU_JIT_OPTIMIZATION_LEVEL, options.optimization_level.map(number)),
            (CUjit_option::CU_JIT_MAX_REGISTERS, options.max_registers.map(number)),
            (CUjit_option::CU_JIT_GENERATE_LINE_INFO, flag(options.line_info)),
            (CUjit_option::CU_JIT_GENERATE_DEBUG_INFO, flag(options.debug_info)),
            (CUjit_option::CU_JIT_LOG_VERBOSE, flag(options.verbose)),
        ];
        let cells =
            |(key, value): (_, Option<_>)| Some((UnsafeCell::new(key), UnsafeCell::new(value?)));
        let (keys, values): (Vec<_>, Vec<_>) = settings.into_iter().filter_map(cells).unzip();
        Ok(Self { keys: keys.into(), values: values.into(), logs })
    }

    pub fn as_raw(&self) -> (*mut CUjit_option, *mut *mut c_void, c_uint) {
        let (keys, values) = (self.keys.as_ptr(), self.values.as_ptr());
        (UnsafeCell::raw_get(keys), UnsafeCell::raw_get(values), self.keys.len() as c_uint)
    }

    /// # Safety
    /// The driver is not working on the library meanwhile.
    pub unsafe fn log(&self) -> String {
        // SAFETY: as the caller promises, nothing writes the buffers.
        let texts = self.logs.iter().map(|log| text_of(unsafe { &*log.get() }));
        texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n")
    }
}
