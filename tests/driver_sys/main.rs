//! cudrive beside `cuda-driver-sys`, which links libcuda. With no GPU, `.ci/run` puts the emulator's
//! shared library under that name.

use cuda_driver_sys as theirs;
use cudrive::driver_sys::{ToCudrive, ToDriverSys, check};
use cudrive::{Context, ErrorKind, Stream, sys as ours};

macro_rules! structs {
    ($found:ident; $($name:ident { $($field:ident)* })*) => {$(
        if (size_of::<ours::$name>(), align_of::<ours::$name>()) != (size_of::<theirs::$name>(), align_of::<theirs::$name>()) {
            $found.push(stringify!($name).to_owned());
        }
        $(if std::mem::offset_of!(ours::$name, $field) != std::mem::offset_of!(theirs::$name, $field) {
            $found.push(concat!(stringify!($name), ".", stringify!($field)).to_owned());
        })*
    )*};
}

macro_rules! enums {
    ($found:ident; $($name:ident { $($value:ident)* })*) => {$(
        assert_eq!(size_of::<ours::$name>(), size_of::<theirs::$name>());
        $(if i64::from(ours::$name::$value.0) != theirs::$name::$value as i64 {
            $found.push(stringify!($value).to_owned());
        })*
    )*};
}

macro_rules! constants {
    ($found:ident; $($name:ident)*) => {$(
        if ours::$name as i64 != theirs::$name as i64 {
            $found.push(stringify!($name).to_owned());
        }
    )*};
}

mod names;

/// What NVIDIA has changed since CUDA 10.2.
///
/// These are gone or renamed, and so not compared: `CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_MEM_OPS`,
/// `CU_TARGET_COMPUTE_20` and `_21`, and `CU_GRAPH_NODE_TYPE_COUNT`. `CUmemLocation`'s `id` is now in a union.
/// The profiler's and the libraries' types are in other headers.
const CHANGED: [&str; 13] = [
    "CU_CTX_FLAGS_MASK",
    "CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS",
    "CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR",
    "CU_DEVICE_ATTRIBUTE_MAX",
    "CU_FUNC_ATTRIBUTE_MAX",
    "CU_JIT_NUM_OPTIONS",
    "CU_JIT_NUM_INPUT_TYPES",
    "CU_LIMIT_MAX",
    "CU_MEM_HANDLE_TYPE_MAX",
    "CU_MEM_ACCESS_FLAGS_PROT_MAX",
    "CU_MEM_LOCATION_TYPE_MAX",
    "CU_MEM_ALLOCATION_TYPE_MAX",
    "CUDA_VERSION",
];

#[test]
fn layouts_and_constants_are_equal_but_for_the_listed_changes() {
    let mut found = Vec::new();
    names::compare(&mut found);
    assert_eq!(found, CHANGED);
}

#[test]
fn handles_go_both_ways() {
    // The driver must be the library that is linked, so no emulator is installed.
    test_harness::in_child("", &[], || {
        let ctx = Context::new(0)?;
        let (_current, mut raw_stream, mut current) =
            (ctx.enter()?, std::ptr::null_mut(), std::ptr::null_mut());
        let (store, event) = (
            ctx.load_library(include_str!("../../kernels/testing.ptx"))?.kernel("store")?,
            ctx.create_event()?,
        );
        // SAFETY: the handles are live, the stream is taken over once, and the kernel writes one word.
        unsafe {
            check(theirs::cuCtxGetCurrent(&mut current))?;
            assert_eq!(
                (current, Context::borrow_raw(current.to_cudrive())?),
                (ctx.to_driver_sys(), ctx.clone())
            );
            check(theirs::cuStreamCreate(&mut raw_stream, 1))?;
            let stream = Stream::from_raw(&ctx, raw_stream.to_cudrive())?;
            let mut word = stream.zeros::<u32>(1)?;
            check(stream.with_ptrs(&mut word, |mut address| {
                let (mut value, no_extra) = (42u32, std::ptr::null_mut());
                let mut args = [(&raw mut address).cast(), (&raw mut value).cast()];
                theirs::cuLaunchKernel(
                    store.to_driver_sys(),
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    stream.to_driver_sys(),
                    args.as_mut_ptr(),
                    no_extra,
                )
            })?)?;
            check(theirs::cuEventRecord(event.to_driver_sys(), raw_stream))?;
            event.synchronize()?;
            assert_eq!(stream.download(&word)?, [42]);
            assert_eq!(
                check(theirs::cuDeviceGet(&mut 0, 99)).unwrap_err().kind(),
                ErrorKind::NoDevice
            );
        }
        Ok(())
    });
}
