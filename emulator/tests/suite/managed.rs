//! Managed memory.

use cudrive_emulator::{ReportKind, live_objects};

use crate::checks::{emulated, expect};
use crate::raw::{CUmem_advise as Advice, CUmem_range_attribute as Range, *};

/// A multiple of any host's page size.
const HALF: usize = 64 << 10;

#[test]
fn the_host_and_the_device_use_one_address() {
    anywhere(|gpu| {
        let address: u64 = made!(gpu, cuMemAllocManaged(8, 1));
        let host = std::ptr::with_exposed_provenance_mut::<[u32; 2]>(address as usize);
        unsafe { host.write([1, 2]) };
        gpu.store(gpu.a, address + 4, 5);
        assert_eq!((gpu.read(address, 2), unsafe { host.read() }), (vec![1, 5], [1, 5]));
        assert_eq!(
            status!(gpu, cuMemFreeAsync(address, gpu.a)),
            CUresult::CUDA_ERROR_NOT_SUPPORTED
        );
        ok!(gpu, cuMemFree_v2(address));
    });
}

#[test]
fn a_range_has_an_attribute_if_all_its_pages_do() {
    anywhere(|gpu| {
        let (address, plain) = (made!(gpu, cuMemAllocManaged(2 * HALF, 1)), gpu.alloc(4));
        ok!(gpu, cuMemAdvise(address, HALF, Advice::CU_MEM_ADVISE_SET_READ_MOSTLY, 0));
        ok!(
            gpu,
            cuMemAdvise(address, HALF, Advice::CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CU_DEVICE_CPU)
        );
        ok!(gpu, cuMemAdvise(address, HALF, Advice::CU_MEM_ADVISE_SET_ACCESSED_BY, 0));
        ok!(gpu, cuMemPrefetchAsync(address, HALF, 0, gpu.a));
        ok!(gpu, cuStreamSynchronize(gpu.a));
        let read = |bytes| {
            [1, 2, 3, 4].map(|attribute| {
                let mut value = 9i32;
                ok!(
                    gpu,
                    cuMemRangeGetAttribute(
                        (&raw mut value).cast(),
                        4,
                        Range(attribute),
                        address,
                        bytes
                    )
                );
                value
            })
        };
        assert_eq!([read(HALF), read(2 * HALF)], [[1, CU_DEVICE_CPU, 0, 0], [0, -2, -2, -2]]);
        assert_eq!(status!(gpu, cuMemPrefetchAsync(plain, 4, 0, gpu.a)), INVALID_VALUE);
        let captured = gpu.try_capture(THREAD_LOCAL, || {
            _ = status!(gpu, cuMemPrefetchAsync(address, HALF, 0, gpu.a))
        });
        assert_eq!(captured, Err(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
        [address, plain].into_iter().for_each(|block| ok!(gpu, cuMemFree_v2(block)));
    });
}

#[test]
fn races_leaks_and_late_uses_are_reported() {
    emulated(|gpu| {
        let address = made!(gpu, cuMemAllocManaged(4, 1));
        assert!(live_objects().iter().any(|name| name.contains("managed")));
        [gpu.a, gpu.b].into_iter().for_each(|stream| gpu.store(stream, address, 1));
        expect(gpu, ReportKind::Race, &["managed allocation"]);
        ok!(gpu, cuMemFree_v2(address));
        gpu.store(gpu.a, address, 1);
        expect(gpu, ReportKind::UseAfterFree, &["managed allocation"]);
    });
}
