//! The function table.

use core::ffi::*;
use core::fmt;
use core::ptr::NonNull;

use crate::*;

/// The driver's exports, each of which may be missing.
pub struct Driver {
    entries: [Option<NonNull<c_void>>; Function::ALL.len()],
    origin: String,
    checker: Option<checker::Declare>,
}

// SAFETY: the entries are addresses of functions that any thread may call.
unsafe impl Send for Driver {}
// SAFETY: as above, and the table never changes.
unsafe impl Sync for Driver {}

impl Driver {
    /// Fills a table from `lookup`, which returns null for an export that it lacks.
    ///
    /// `origin` tells people where the functions come from, such as a file's name.
    ///
    /// # Safety
    /// Each address must be a function with that export's signature and documented behaviour,
    /// callable from any thread for the rest of the process.
    pub unsafe fn from_lookup(
        origin: impl Into<String>,
        mut lookup: impl FnMut(Function) -> *const c_void,
    ) -> Self {
        let entries = core::array::from_fn(|i| NonNull::new(lookup(Function::ALL[i]).cast_mut()));
        Self { entries, origin: origin.into(), checker: None }
    }

    /// # Safety
    /// `checker` behaves as its type's documentation says.
    #[doc(hidden)]
    pub unsafe fn with_checker(self, checker: Option<checker::Declare>) -> Self {
        Self { checker, ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn checker(&self) -> Option<checker::Declare> {
        self.checker
    }

    /// Whether this driver exports `function`.
    pub fn has(&self, function: Function) -> bool {
        self.address(function).is_some()
    }

    /// The address of `function`, if this driver exports it.
    #[inline]
    pub fn address(&self, function: Function) -> Option<NonNull<c_void>> {
        self.entries[function as usize]
    }

    /// Where the functions come from: a library's name or path, or what an installer called itself.
    pub fn origin(&self) -> &str {
        &self.origin
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exports = self.entries.iter().flatten().count();
        f.debug_struct("Driver").field("origin", &self.origin).field("exports", &exports).finish()
    }
}

macro_rules! methods {
    ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {$(
            #[doc = concat!("Calls `", stringify!($name), "`.")]
            ///
            /// # Safety
            /// The call must be valid by NVIDIA's documentation of this function.
            #[inline]
            pub unsafe fn $name(&self, $($param: $ty),*) -> CUresult {
                type Signature = unsafe extern "system" fn($($ty),*) -> CUresult;
                let Some(address) = self.address(Function::$name) else {
                    return CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
                };
                // SAFETY: `from_lookup` was promised this signature; the caller vouches for the call.
                unsafe { core::mem::transmute::<NonNull<c_void>, Signature>(address)($($param),*) }
            }
        )*}
    };
}

crate::for_each_function!(methods);
