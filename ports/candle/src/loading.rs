//! Loading NVIDIA's libraries at run time, so that building needs no toolkit.

use libloading::Library;

/// Loads the first of `names` that the system finds.
pub(crate) fn open(names: &[&str]) -> Result<Library, String> {
    // SAFETY: the files are NVIDIA's libraries, and are trusted as such.
    let mut attempts = names.iter().map(|name| unsafe { Library::new(*name) });
    attempts.find_map(Result::ok).ok_or_else(|| {
        format!("cannot load {}: add its folder to the library path", names.join(" or "))
    })
}

/// Declares `fn $table() -> Result<&'static Functions, String>`. Each function returns a status.
macro_rules! functions {
    ($table:ident from $names:expr; $(fn $name:ident($($ty:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "system" fn($($ty),*) -> u32,)*
            _library: libloading::Library,
        }

        pub(crate) fn $table() -> Result<&'static Functions, String> {
            static LOADED: std::sync::LazyLock<Result<Functions, String>> = std::sync::LazyLock::new(|| {
                let library = $crate::loading::open(&$names)?;
                let missing = |name| format!("the library has no function {name}");
                Ok(Functions {
                    // SAFETY: the type is that of NVIDIA's header, and the table keeps the library loaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| missing(stringify!($name)))?,)*
                    _library: library,
                })
            });
            LOADED.as_ref().map_err(Clone::clone)
        }
    };
}

/// Declares the error of a library whose functions return zero for success.
macro_rules! library_error {
    ($name:ident, $library:literal) => {
        #[doc = concat!("A failure of ", $library, ", or of the driver under it.")]
        #[derive(Clone, Debug, thiserror::Error)]
        pub enum $name {
            /// The status that a function returned.
            #[error("{library} failed with status {0}", library = $library)]
            Status(u32),
            /// The library cannot be loaded or used, for this reason.
            #[error("{0}")]
            Unusable(String),
            /// The driver failed.
            #[error(transparent)]
            Driver(#[from] cudrive::Error),
        }

        impl $name {
            pub(crate) fn check(status: u32) -> Result<(), Self> {
                if status == 0 { Ok(()) } else { Err(Self::Status(status)) }
            }
        }
    };
}

/// Declares a C enum, with the values that candle names.
macro_rules! c_enum {
    ($name:ident { $($variant:ident = $value:literal),* }) => {
        #[doc = concat!("`", stringify!($name), "` in C.")]
        #[allow(missing_docs, non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        pub enum $name {
            $($variant = $value),*
        }
    };
}
