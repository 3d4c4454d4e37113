//! Any bytes give an answer or an error, and an answer is consistent.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match cudrive::ImageInfo::parse(bytes).and_then(|image| image.globals().and(image.kernels())) {
        Ok(kernels) => kernels.iter().for_each(|kernel| {
            assert!(kernel.demangled_name().len() <= 64 * kernel.name().len());
            assert!(
                kernel.params().unwrap_or_default().iter().all(|p| p.size() <= u32::MAX as usize)
            );
        }),
        Err(error) => assert!(!error.to_string().contains('\x1b')),
    }
});
