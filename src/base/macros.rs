//! Declarations that several layers share.

/// A number from the driver's header, of which the common ones have names here.
macro_rules! open_enum {
    ($(#[$meta:meta])* $name:ident($raw:ident) { $($(#[$doc:meta])* $value:ident = $constant:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name($raw);

        impl $name {
            $($(#[$doc])* pub const $value: Self = Self($raw::$constant);)*

            /// The one with this number in the driver's header, which need not have a name here.
            pub const fn from_raw(number: u32) -> Self {
                Self($raw(number))
            }

            /// Its number in the driver's header.
            pub const fn as_raw(self) -> u32 {
                self.0.0
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {
                    $(Self::$value => f.write_str(stringify!($value)),)*
                    _ => self.0.fmt(f),
                }
            }
        }
    };
}
