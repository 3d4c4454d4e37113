//! Managed memory.

use crate::context_settings::isolated;
use crate::support::*;

#[test]
fn managed_memory_is_a_buffer() {
    isolated(|gpu| check_is_a_buffer(gpu, || gpu.ctx.alloc_managed(64), AsView::as_view));
}

#[test]
fn the_host_takes_turns_with_the_device_by_a_guard() {
    isolated(|gpu| {
        let mut shared = gpu.ctx.alloc_managed::<u32>(1024)?;
        shared.write()?[1] = 5;
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &shared, 1)?;
        let guard = shared.read_range(..2)?;
        assert_eq!(guard[..], [1, 6]);
        fails(gpu.bump(&gpu.a, &shared, 1), ErrorKind::Busy, &["guard"]);
        gpu.bump(&gpu.a, &shared.slice(2..), 1)?;
        drop(guard);
        assert_eq!(pollster::block_on(shared.read_async())?[..3], [1, 6, 2]);
        assert!(gpu.ctx.alloc_managed::<u32>(0)?.read()?.is_empty());
        Ok(())
    });
}

fn range_attribute(shared: &ManagedSlice<u32>, which: sys::CUmem_range_attribute) -> i32 {
    let (_current, mut value) = (shared.context().enter().unwrap(), 0);
    raw!(cuMemRangeGetAttribute(
        (&raw mut value).cast(),
        4,
        which,
        shared.as_ptr().as_raw(),
        shared.byte_len()
    ));
    value
}

#[test]
fn advice_and_prefetches_reach_the_driver_and_change_no_value() {
    use sys::CUmem_range_attribute as Range;
    isolated(|gpu| {
        let (shared, device) =
            (gpu.ctx.alloc_managed::<u32>(1 << 18)?, Location::Device(gpu.ctx.device()));
        let (mostly, preferred) = (
            Range::CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
            Range::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
        );
        for (advice, attribute, value) in [
            (Advice::ReadMostly(true), mostly, 1),
            (Advice::ReadMostly(false), mostly, 0),
            (Advice::PreferredLocation(Some(Location::Host)), preferred, sys::CU_DEVICE_CPU),
            (Advice::PreferredLocation(None), preferred, sys::CU_DEVICE_INVALID),
            (Advice::AccessedBy(device, true), Range::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, 0),
            (
                Advice::AccessedBy(device, false),
                Range::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY,
                sys::CU_DEVICE_INVALID,
            ),
        ] {
            shared.advise(.., advice)?;
            assert_eq!(range_attribute(&shared, attribute), value, "{advice:?}");
        }
        for (location, id) in [(device, 0), (Location::Host, sys::CU_DEVICE_CPU)] {
            gpu.a.prefetch(&shared, location)?;
            gpu.a.synchronize()?;
            assert_eq!(
                range_attribute(&shared, Range::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION),
                id
            );
            gpu.bump(&gpu.b, &shared, 1)?;
        }
        assert!(shared.read()?.iter().all(|&value| value == 2));
        assert!(gpu.a.prefetch(&gpu.a.alloc_plain::<u32>(4)?, device).is_err());
        gpu.a.capture(|| {
            fails(gpu.a.prefetch(&shared, device), ErrorKind::RefusedInCapture, &["prefetch"]);
            Result::<()>::Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_device_without_it_says_so() {
    emulated_as(Config::new().managed_memory(false), |gpu| {
        fails(gpu.ctx.alloc_managed::<u8>(1), ErrorKind::Unsupported, &["managed", "use pinned"]);
        Ok(())
    });
}
