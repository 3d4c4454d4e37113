//! Any bytes give an answer or an error, and an answer is consistent. Listing parameters also traces the PTX.
#![no_main]

use cudrive::{ImageInfo, Result, ScanOptions};

fn check(image: Result<ImageInfo>) {
    match image.and_then(|image| image.globals().and(image.kernels())) {
        Ok(kernels) => kernels.iter().for_each(|kernel| {
            assert!(kernel.demangled_name().len() <= 64 * kernel.name().len());
            for param in kernel.params().unwrap_or_default() {
                assert!(param.size() <= u32::MAX as usize);
                assert!(param.size() >= 8 || param.is_written() != Some(true));
            }
        }),
        Err(error) => assert!(!error.to_string().contains('\x1b')),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(ImageInfo::parse(bytes));
    check(ImageInfo::scan(bytes, &ScanOptions::new()));
});
