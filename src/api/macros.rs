//! Shapes of declaration that several modules share.

/// Calls `$each!` with every way to hand over a buffer of `T`, and how that accesses it.
macro_rules! for_each_buffer {
    ($each:ident) => {
        $each! {
            &$crate::DeviceSlice<T>: Read,
            &mut $crate::DeviceSlice<T>: Write,
            &$crate::PinnedSlice<T>: Read,
            &mut $crate::PinnedSlice<T>: Write,
            &$crate::ManagedSlice<T>: Read,
            &mut $crate::ManagedSlice<T>: Write,
            &$crate::GrowableSlice<T>: Read,
            &mut $crate::GrowableSlice<T>: Write,
            &$crate::Global<T>: Read,
            &mut $crate::Global<T>: Write,
            $crate::DeviceView<'_, T>: Read,
            &$crate::DeviceView<'_, T>: Read,
            $crate::DeviceViewMut<'_, T>: Write,
            &$crate::DeviceViewMut<'_, T>: Read,
            &mut $crate::DeviceViewMut<'_, T>: Write,
        }
    };
}

/// Makes a buffer of a struct that has a `buffer`, the `len` of its elements and a `context()`.
macro_rules! buffer_type {
    ($name:ident) => {
        impl<T> $name<T> {
            #[inline]
            pub(crate) fn whole(&self) -> $crate::DeviceView<'_, T> {
                $crate::DeviceView::whole(&self.buffer, self.context(), self.len)
            }
        }

        impl<T: bytemuck::Pod> $crate::AsView<T> for $name<T> {
            #[inline]
            fn as_view(&self) -> $crate::DeviceView<'_, T> {
                self.whole()
            }
        }

        impl<T: bytemuck::Pod> $crate::AsViewMut<T> for $name<T> {}

        impl<T> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.whole().debug(stringify!($name), f)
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

/// Implements `Debug` for a handle, which shows these fields.
macro_rules! debug_fields {
    ($name:ident $(<$lifetime:lifetime>)?, |$this:ident| { $($field:ident: $value:expr),* }) => {
        impl std::fmt::Debug for $name $(<$lifetime>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &$value))*.finish()
            }
        }
    };
}
