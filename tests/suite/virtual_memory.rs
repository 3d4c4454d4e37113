//! Address ranges, and buffers that grow in place.

use crate::context_settings::isolated;
use crate::support::*;

fn map_page(range: &mut AddressRange, offset: usize) -> Result<()> {
    let (ctx, memory) = (range.context(), range.context().alloc_physical(1)?);
    let (bytes, raw) = (memory.byte_len(), memory.into_raw());
    // SAFETY: the handle was just given away, and is of that size.
    range
        .map(offset, unsafe { PhysicalMemory::from_raw(ctx, raw, bytes) })
        .map_err(Refused::into_error)
}

#[test]
fn a_growable_buffer_is_a_buffer() {
    isolated(|gpu| {
        let make = || {
            let mut buffer = gpu.ctx.alloc_growable(1 << 30)?;
            buffer.grow_to(64).map(|()| buffer)
        };
        check_is_a_buffer(gpu, make, AsView::as_view)?;
        check_drops_in_capture(gpu, || gpu.ctx.alloc_physical(1))
    });
}

#[test]
fn growing_keeps_the_address_the_values_and_captured_graphs() {
    isolated(|gpu| {
        let mut cache = gpu.ctx.alloc_growable::<u32>(1 << 36)?;
        assert!(cache.is_empty() && cache.capacity() == 1 << 36);
        cache.grow_to(4)?;
        gpu.a.fill(&mut cache, 1)?;
        let (start, large) = (cache.as_ptr(), 3 << 20);
        let mut exec = gpu.a.capture(|| gpu.bump(&gpu.a, &cache, 1))?.instantiate()?;
        gpu.stall(&gpu.a)?;
        replay(&mut exec, &gpu.a)?;
        let later = gpu.a.capture(|| {
            cache.grow_to(large)?;
            gpu.a.fill(&mut cache.slice_mut(4..), 7)
        })?;
        run_once(&later, &gpu.b)?;
        replay(&mut exec, &gpu.b)?;
        cache.grow_to(2)?;
        fails(cache.grow_to(usize::MAX), ErrorKind::InvalidInput, &["capacity"]);
        fails(cache.grow_to(1 << 36), ErrorKind::OutOfMemory, &["free"]);
        let values = gpu.a.download(&cache)?;
        assert_eq!((cache.as_ptr(), values.len(), &values[..4]), (start, large, &[3; 4][..]));
        assert!(values[4..].iter().all(|&value| value == 7));
        Ok(())
    });
}

#[test]
fn a_range_gives_views_only_of_what_is_mapped() {
    isolated(|gpu| {
        let page = gpu.ctx.mapping_granularity()?;
        let mut range = gpu.ctx.reserve_addresses(4 * page - 1)?;
        assert_eq!(range.byte_len(), 4 * page);
        [page, 0, 3 * page].into_iter().try_for_each(|offset| map_page(&mut range, offset))?;
        fails(map_page(&mut range, page), ErrorKind::InvalidInput, &["mapped already"]);
        for offset in [2 * page + 1, 4 * page, usize::MAX - page + 1] {
            fails(map_page(&mut range, offset), ErrorKind::InvalidInput, &["multiple"]);
        }
        fails(
            range.view::<u8>(page..4 * page),
            ErrorKind::InvalidInput,
            &[&format!("byte {}", 2 * page)],
        );
        fails(range.view::<u8>(3 * page..5 * page), ErrorKind::InvalidInput, &[]);
        fails(range.view::<u32>(1..5), ErrorKind::InvalidInput, &[]);

        range.grant_access(&gpu.ctx)?;
        gpu.a.upload_into(&[1u32, 2, 3, 4], &mut range.view_mut(page - 8..page + 8)?)?;
        gpu.bump(&gpu.b, &range.view(page - 4..page + 4)?, 10)?;
        assert_eq!(gpu.a.download(&range.view::<u32>(page - 8..page + 8)?)?, [1, 12, 13, 4]);
        Ok(())
    });
}

#[test]
fn dropped_ranges_give_their_memory_back() {
    isolated(|gpu| {
        let quarter = gpu.ctx.memory_info()?.total / 4;
        for _ in 0..5 {
            let mut buffer = gpu.ctx.alloc_growable::<u8>(quarter)?;
            buffer.grow_to(quarter)?;
            gpu.stall(&gpu.a)?;
            gpu.a.fill(&mut buffer.slice_mut(quarter - 1..), 3)?;
            assert_eq!(gpu.b.download(&buffer.slice(quarter - 1..))?, [3]);
        }
        Ok(())
    });
}

#[test]
fn a_device_without_it_says_so() {
    emulated_as(Config::new().virtual_memory(false), |gpu| {
        fails(gpu.ctx.alloc_growable::<u8>(1), ErrorKind::Unsupported, &["virtual memory"]);
        fails(gpu.ctx.alloc_physical(1), ErrorKind::Unsupported, &["virtual memory"]);
        Ok(())
    });
}
