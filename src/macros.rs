//! Shapes of declaration that several modules share.

/// Calls `$each!` with every way to hand over a buffer of `T`, and whether it says "writes".
macro_rules! for_each_buffer {
    ($each:ident) => {
        $each! {
            &$crate::DeviceSlice<T>: false,
            &mut $crate::DeviceSlice<T>: true,
            &$crate::PinnedSlice<T>: false,
            &mut $crate::PinnedSlice<T>: true,
            &$crate::ManagedSlice<T>: false,
            &mut $crate::ManagedSlice<T>: true,
            &$crate::GrowableSlice<T>: false,
            &mut $crate::GrowableSlice<T>: true,
            &$crate::Global<T>: false,
            &mut $crate::Global<T>: true,
            $crate::DeviceView<'_, T>: false,
            &$crate::DeviceView<'_, T>: false,
            $crate::DeviceViewMut<'_, T>: true,
            &$crate::DeviceViewMut<'_, T>: false,
            &mut $crate::DeviceViewMut<'_, T>: true,
        }
    };
}

/// Makes a buffer of a struct that has an `allocation` and the `len` of its elements.
macro_rules! buffer_type {
    ($name:ident) => {
        impl<T> $crate::sealed::Sealed<T> for $name<T> {}
        impl<T> $crate::sealed::Writable for $name<T> {}

        impl<T: bytemuck::Pod> $crate::AsView<T> for $name<T> {
            #[inline]
            fn as_view(&self) -> $crate::DeviceView<'_, T> {
                $crate::DeviceView::whole(&self.allocation, self.len)
            }
        }

        impl<T: bytemuck::Pod> $crate::AsViewMut<T> for $name<T> {}

        impl<T: bytemuck::Pod> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $crate::AsView::as_view(self).debug(stringify!($name), f)
            }
        }
    };
}

/// Calls `$each!` for every tuple of up to 24 fields, with each one's index and two type names.
macro_rules! for_each_tuple {
    ($each:ident) => {
        for_each_tuple!($each []
            0 A A2 1 B B2 2 C C2 3 D D2 4 E E2 5 F F2 6 G G2 7 H H2 8 I I2 9 J J2 10 K K2 11 L L2
            12 M M2 13 N N2 14 O O2 15 P P2 16 Q Q2 17 R R2 18 S S2 19 T T2 20 U U2 21 V V2 22 W W2 23 X X2);
    };
    ($each:ident [$($done:tt)*]) => {
        $each!($($done)*);
    };
    ($each:ident [$($done:tt)*] $index:tt $name:ident $other:ident $($rest:tt)*) => {
        $each!($($done)*);
        for_each_tuple!($each [$($done)* $index $name $other] $($rest)*);
    };
}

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
