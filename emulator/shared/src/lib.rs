//! Exports the emulator under the driver's symbols, for `CUDRIVE_DRIVER` to name.

use std::ffi::*;
use std::sync::LazyLock;

use cudrive_sys::*;

static EMULATOR: LazyLock<Driver> = LazyLock::new(cudrive_emulator::driver);

macro_rules! export {
    ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        #[unsafe(no_mangle)]
        unsafe extern "system" fn $name($($param: $ty),*) -> CUresult {
            // SAFETY: the caller keeps this function's contract, which is the same.
            unsafe { EMULATOR.$name($($param),*) }
        }
    )*};
}

for_each_function!(export);

/// See `cudrive_sys::checker`.
#[allow(non_snake_case)]
#[unsafe(no_mangle)]
extern "C" fn cudriveCheckerV1() -> Option<checker::Declare> {
    EMULATOR.checker()
}
