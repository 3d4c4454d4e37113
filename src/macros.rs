//! Lists of types that several traits are implemented for.

/// Calls `$each!` with every way to hand over a buffer of `T`, and whether it says "writes".
macro_rules! for_each_buffer {
    ($each:ident) => {
        $each! {
            &$crate::DeviceSlice<T>: false,
            &mut $crate::DeviceSlice<T>: true,
            &$crate::PinnedSlice<T>: false,
            &mut $crate::PinnedSlice<T>: true,
            $crate::DeviceView<'_, T>: false,
            &$crate::DeviceView<'_, T>: false,
            $crate::DeviceViewMut<'_, T>: true,
            &$crate::DeviceViewMut<'_, T>: false,
            &mut $crate::DeviceViewMut<'_, T>: true,
        }
    };
}

/// Calls `$each!` with the indices and type names of every tuple of up to 24 fields.
macro_rules! for_each_tuple {
    ($each:ident) => {
        for_each_tuple!($each [] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K 11 L 12 M 13 N 14 O
            15 P 16 Q 17 R 18 S 19 T 20 U 21 V 22 W 23 X);
    };
    ($each:ident [$($done:tt)*]) => {
        $each!($($done)*);
    };
    ($each:ident [$($done:tt)*] $index:tt $name:ident $($rest:tt)*) => {
        $each!($($done)*);
        for_each_tuple!($each [$($done)* $index $name] $($rest)*);
    };
}
