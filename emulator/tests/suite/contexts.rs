//! Private and green contexts, and a context's settings.

use std::ptr::null_mut;

use cudrive_emulator::{Config, ReportKind, live_objects};

use crate::checks::{emulated, expect};
use crate::raw::*;

#[test]
fn a_private_context_has_its_own_settings_and_shares_the_devices_pools() {
    anywhere(|gpu| {
        let settings = || -> (u32, usize) {
            (made!(gpu, cuCtxGetFlags()), made!(gpu, cuCtxGetLimit(CUlimit::CU_LIMIT_STACK_SIZE)))
        };
        let (before, pool) = (settings(), gpu.create_pool());
        let private: CUcontext = made!(gpu, cuCtxCreate_v2(4, 0));
        assert_eq!(private, made!(gpu, cuCtxGetCurrent()));
        let refusals = [
            status!(gpu, cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, 1 << 40)),
            status!(gpu, cuCtxSetFlags(3)),
        ];
        let first = settings();
        ok!(gpu, cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, 2048));
        ok!(gpu, cuCtxSetFlags(2));
        let changed = settings();
        let block = made!(gpu, cuMemAllocFromPoolAsync(4, pool, null_mut()));
        gpu.store(null_mut(), block, 3);
        assert_eq!(gpu.read(block, 1), [3]);
        ok!(gpu, cuMemFreeAsync(block, null_mut()));
        ok!(gpu, cuCtxSynchronize());
        ok!(gpu, cuCtxDestroy_v2(private));
        ok!(gpu, cuMemPoolDestroy(pool));
        assert_eq!(gpu.context, made!(gpu, cuCtxGetCurrent()));
        assert_eq!(
            (refusals, [first, changed, settings()]),
            ([INVALID_VALUE; 2], [(4, 1024), (2, 2048), before])
        );
    });
}

#[test]
fn a_private_contexts_leaks_and_stale_objects_are_reported() {
    emulated(|gpu| {
        let private = made!(gpu, cuCtxCreate_v2(0, 0));
        let stream = made!(gpu, cuStreamCreate(1));
        assert!(live_objects().iter().any(|name| name.contains("private context")));
        assert_ne!(status!(gpu, cuLaunchHostFunc(gpu.a, None, null_mut())), SUCCESS);
        expect(gpu, ReportKind::WrongContext, &["private context"]);
        ok!(gpu, cuCtxDestroy_v2(private));
        assert_ne!(status!(gpu, cuStreamQuery(stream)), SUCCESS);
        expect(gpu, ReportKind::StaleHandle, &["stream"]);
    });
}

#[test]
fn a_green_context_has_a_multiple_of_eight_multiprocessors() {
    if test_harness::is_child() {
        cudrive_emulator::configure(Config::new().multiprocessors(20));
    }
    anywhere(|gpu| {
        let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        let count = |resource: CUdevResource| unsafe { resource.__bindgen_anon_1.sm.smCount };
        let [mut whole, mut part, mut rest, mut own] = [CUdevResource::default(); 4];
        ok!(gpu, cuDeviceGetDevResource(0, &mut whole, kind));
        ok!(gpu, cuDevSmResourceSplitByCount(&mut part, &mut 1, &whole, &mut rest, 0, 5));
        let description = made!(gpu, cuDevResourceGenerateDesc(&mut part, 1));
        let green = made!(gpu, cuGreenCtxCreate(description, 0, 1));
        ok!(gpu, cuGreenCtxGetDevResource(green, &mut own, kind));
        assert_eq!([count(own), count(rest)], [8, count(whole) - 8]);
        assert_eq!(
            status!(gpu, cuGreenCtxStreamCreate(&mut null_mut(), green, 0, 0)),
            INVALID_VALUE
        );
        let (stream, word) = (made!(gpu, cuGreenCtxStreamCreate(green, 1, 0)), gpu.alloc(4));
        gpu.store(stream, word, 6);
        assert_eq!(gpu.read(word, 1), [6]);
        ok!(gpu, cuStreamDestroy_v2(stream));
        ok!(gpu, cuGreenCtxDestroy(green));
        ok!(gpu, cuMemFree_v2(word));
    });
}
