//! One binary on drivers that lack the newer functions.

use crate::images::{COMPRESSED_FATBIN, FATBIN, SEVEN, layout, runs, suggests_names};
use crate::support::*;

#[test]
fn everything_works_on_old_drivers() {
    for minor in [0, 4] {
        emulated_as(Config::new().driver_version(12, minor), |gpu| {
            assert_eq!(driver_version()?, Version::new(12, minor));
            crate::contexts::use_everything(0, || {})?;
            crate::random_programs::run(gpu, 2, 2, 1000)
        });
    }
}

#[test]
fn before_12_4_parameters_and_names_come_from_the_image() {
    emulated_as(Config::new().driver_version(12, 0), |gpu| {
        for image in [IMAGES.as_bytes(), FATBIN] {
            let library = gpu.ctx.load_library(image)?;
            assert_eq!(layout(&library.kernel("seven")?)?, SEVEN);
            assert_eq!(library.kernel_names()?, ["_Z7mangledPi", "add_one", "seven"]);
            suggests_names(&library);
        }
        fails(gpu.run(&gpu.a, "spin", (1.0f32,)), ErrorKind::ArgumentMismatch, &[]);
        Ok(())
    });
}

#[test]
fn a_compressed_image_tells_only_with_the_feature_and_launches_work_either_way() {
    emulated_as(Config::new().driver_version(12, 0), |gpu| {
        let library = gpu.ctx.load_library(COMPRESSED_FATBIN)?;
        if cfg!(feature = "decompress") {
            assert_eq!(
                (layout(&library.kernel("seven")?)?, library.kernel_count()?),
                (SEVEN.to_vec(), 3)
            );
            return runs(gpu, library);
        }
        fails(library.kernel_names(), ErrorKind::DriverTooOld, &["CUDA 12.4"]);
        fails(
            library.kernel("add_one")?.params(),
            ErrorKind::DriverTooOld,
            &["CUDA 12.4", "for 12.0", "unchecked"],
        );
        runs(gpu, library)
    });
}

#[test]
fn a_driver_before_12_is_refused() {
    test_harness::emulated_as(Config::new().driver_version(11, 8), || {
        fails(Context::new(0), ErrorKind::DriverTooOld, &["12.0", "11.8"]);
        assert!(!is_available());
        Ok(())
    });
}
