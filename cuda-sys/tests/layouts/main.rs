//! Rust lays every struct and union out as the C compiler did when the bindings were generated.

macro_rules! layout {
    ($name:ident, size $size:literal, align $align:literal, [$($field:ident @ $offset:literal),*]) => {
        assert_eq!(size_of::<$name>(), $size, "size of {}", stringify!($name));
        assert_eq!(align_of::<$name>(), $align, "alignment of {}", stringify!($name));
        $(assert_eq!(offset_of!($name, $field), $offset, "{}.{}", stringify!($name), stringify!($field));)*
    };
}

mod recorded;

#[test]
fn layouts_equal_the_c_compilers() {
    recorded::check();
}

#[test]
fn tensor_maps_have_the_newest_alignment() {
    assert_eq!(align_of::<cudrive_sys::CUtensorMap>(), 128);
}
