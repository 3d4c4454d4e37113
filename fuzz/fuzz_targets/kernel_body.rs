//! No text after a store can hide the store.
#![no_main]

libfuzzer_sys::fuzz_target!(|rest: &str| {
    let ptx = format!(
        ".version 8.0 .target sm_75 .entry k(.param .u64 p) {{ ld.param.u64 a, [p]; st.u32 [a], 0; {rest} }}"
    );
    if let Ok(kernels) = cudrive::ImageInfo::parse(ptx).and_then(|image| image.kernels()) {
        assert_ne!(kernels[0].params().unwrap()[0].is_written(), Some(false));
    }
});
