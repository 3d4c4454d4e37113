//! Reserving addresses, and mapping physical memory at them.

use cudrive_emulator::{ReportKind, live_objects};

use crate::checks::{emulated, expect};
use crate::raw::*;

const PAGE: usize = 2 << 20;
const SECOND: u64 = PAGE as u64;

fn properties() -> CUmemAllocationProp {
    let mut properties =
        CUmemAllocationProp { type_: CUmemAllocationType(1), ..Default::default() };
    properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties
}

fn create_page(gpu: &Gpu) -> u64 {
    made!(gpu, cuMemCreate(PAGE, &properties(), 0))
}

fn reserve_two_pages(gpu: &Gpu) -> u64 {
    made!(gpu, cuMemAddressReserve(2 * PAGE, 0, 0, 0))
}

fn map(gpu: &Gpu, address: u64, page: u64) {
    let access = CUmemAccessDesc { location: properties().location, flags: CUmemAccess_flags(3) };
    ok!(gpu, cuMemMap(address, PAGE, 0, page, 0));
    ok!(gpu, cuMemSetAccess(address, PAGE, &access, 1));
}

fn unmap_and_free(gpu: &Gpu, start: u64) {
    ok!(gpu, cuMemUnmap(start, 2 * PAGE));
    ok!(gpu, cuMemAddressFree(start, 2 * PAGE));
}

#[test]
fn work_crosses_mappings_which_outlast_their_handles() {
    anywhere(|gpu| {
        let granularity: usize = made!(
            gpu,
            cuMemGetAllocationGranularity(&properties(), CUmemAllocationGranularity_flags(0))
        );
        let start = reserve_two_pages(gpu);
        for address in [start, start + SECOND] {
            let page = create_page(gpu);
            map(gpu, address, page);
            ok!(gpu, cuMemRelease(page));
        }
        ok!(gpu, cuMemsetD32Async(start + SECOND - 8, 7, 4, gpu.a));
        gpu.store(gpu.a, start + SECOND, 9);
        assert_eq!((granularity, gpu.read(start + SECOND - 8, 4)), (PAGE, vec![7, 7, 9, 7]));
        unmap_and_free(gpu, start);
    });
}

#[test]
fn a_graph_follows_what_is_mapped_during_its_capture_and_later() {
    anywhere(|gpu| {
        let (start, pages) = (reserve_two_pages(gpu), [create_page(gpu), create_page(gpu)]);
        let exec = gpu.capture(|| {
            map(gpu, start, pages[0]);
            gpu.store(gpu.a, start, 1);
            ok!(gpu, cuMemsetD32Async(start + 4, 2, 1, gpu.a));
            ok!(gpu, cuMemcpyDtoDAsync_v2(start + 8, start, 8, gpu.a));
        });
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        assert_eq!(gpu.read(start, 4), [1, 2, 1, 2]);
        ok!(gpu, cuMemUnmap(start, PAGE));
        [start, start + SECOND].into_iter().for_each(|address| map(gpu, address, pages[1]));
        ok!(gpu, cuMemsetD32Async(start + SECOND, 0, 4, gpu.a));
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        assert_eq!(gpu.read(start + SECOND, 4), [1, 2, 1, 2]);
        ok!(gpu, cuGraphExecDestroy(exec));
        pages.into_iter().for_each(|page| ok!(gpu, cuMemRelease(page)));
        unmap_and_free(gpu, start);
    });
}

#[test]
fn sizes_and_places_are_checked() {
    anywhere(|gpu| {
        let (start, page) = (reserve_two_pages(gpu), create_page(gpu));
        map(gpu, start, page);
        let refusals = [
            status!(gpu, cuMemCreate(&mut 0, PAGE + 1, &properties(), 0)),
            status!(gpu, cuMemAddressReserve(&mut 0, 1, 0, 0, 0)),
            status!(gpu, cuMemMap(start, PAGE, 0, page, 0)),
            status!(gpu, cuMemMap(start + SECOND + 4, PAGE, 0, page, 0)),
            status!(gpu, cuMemUnmap(start, PAGE / 2)),
            status!(gpu, cuMemAddressFree(start, PAGE)),
            status!(gpu, cuMemAddressFree(start, 2 * PAGE)),
        ];
        assert_eq!(refusals, [INVALID_VALUE; 7]);
        ok!(gpu, cuMemRelease(page));
        // The second page is not mapped, which is no obstacle.
        unmap_and_free(gpu, start);
    });
}

#[test]
fn races_through_two_addresses_early_unmaps_and_leaks_are_reported() {
    emulated(|gpu| {
        let (start, page) = (reserve_two_pages(gpu), create_page(gpu));
        [start, start + SECOND].into_iter().for_each(|address| map(gpu, address, page));
        assert_eq!(gpu.read(start + 4, 1), [0xa5a5_a5a5]);
        let live = live_objects().join("\n");
        assert!(
            ["physical", "reserved", "mapping"].iter().all(|word| live.contains(word)),
            "{live}"
        );
        gpu.store(gpu.a, start, 1);
        gpu.store(gpu.b, start + SECOND, 2);
        expect(gpu, ReportKind::Race, &["physical allocation"]);

        // The store either has run, which the host has not waited for, or it comes too late.
        gpu.store(gpu.a, start, 3);
        ok!(gpu, cuMemUnmap(start, 2 * PAGE));
        assert_ne!(status!(gpu, cuCtxSynchronize()), SUCCESS);
        assert!(cudrive_emulator::take_reports()[0].to_string().contains("map"));
    });
}

#[test]
fn a_mapping_without_access_and_a_released_handle_are_reported() {
    emulated(|gpu| {
        let (start, page) = (reserve_two_pages(gpu), create_page(gpu));
        ok!(gpu, cuMemMap(start, PAGE, 0, page, 0));
        ok!(gpu, cuMemRelease(page));
        assert_eq!(status!(gpu, cuMemRelease(page)), INVALID_VALUE);
        expect(gpu, ReportKind::StaleHandle, &["physical memory"]);
        gpu.store(gpu.a, start, 1);
        expect(gpu, ReportKind::WrongContext, &["cuMemSetAccess"]);
    });
}
