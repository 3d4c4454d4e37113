//! The shapes that the generated declarations are written in.

macro_rules! c_enum {
    ($name:ident($repr:ty) { $($value:ident = $number:expr,)* }) => {
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub $repr);

        impl $name {
            $(pub const $value: Self = Self($number);)*

            /// The header's name for this value, if it has one.
            pub const fn name(self) -> Option<&'static str> {
                #[allow(unreachable_patterns, reason = "some values have two names")]
                match self {
                    $(Self::$value => Some(stringify!($value)),)*
                    _ => None,
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{}({})", stringify!($name), self.0),
                }
            }
        }
    };
}

macro_rules! zeroed_default {
    ($name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: C structs hold only numbers, raw pointers and optional function pointers.
                unsafe { core::mem::zeroed() }
            }
        }
    };
}

macro_rules! functions {
    ($($name:ident = $since:literal,)*) => {
        /// Names one export of the driver.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Function {
            $($name,)*
        }

        impl Function {
            /// Every export, less the per-thread-stream twins, in the order of their names.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// The exported symbol.
            pub const fn name(self) -> &'static str {
                const NAMES: &[&str] = &[$(stringify!($name),)*];
                NAMES[self as usize]
            }

            /// The CUDA version that introduced it, as `1000 * major + 10 * minor`.
            pub const fn since(self) -> u32 {
                const VERSIONS: &[u32] = &[$($since,)*];
                VERSIONS[self as usize]
            }
        }
    };
}

/// Hands the signature of every export to a macro of yours, a batch at a time.
///
/// This is for code that implements or wraps the whole driver. Each function returns
/// [`CUresult`](crate::CUresult). The types are bare names, from this crate and `core::ffi`.
///
/// ```
/// macro_rules! check_names {
///     ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {
///         $(assert_eq!(cudrive_sys::Function::$name.name(), stringify!($name));)*
///     };
/// }
/// cudrive_sys::for_each_function!(check_names);
/// ```
#[macro_export]
macro_rules! for_each_function {
    ($callback:ident) => {
        $crate::__all_functions!($callback);
    };
}
