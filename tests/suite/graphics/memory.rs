//! Imported memory, as buffers and as arrays.

use super::*;

#[test]
fn imported_memory_is_a_buffer_like_any_other() {
    emulated(|gpu| {
        let make = || import(&gpu.ctx, &Memory::new(0, 300))?.map_buffer::<u32>(&gpu.a, 8, 64);
        check_is_a_buffer(gpu, make, |buffer| buffer.as_view())
    });
}

#[test]
fn buffers_that_overlap_are_ordered_and_others_are_not() {
    emulated(|gpu| {
        let theirs = Memory::new(0, 12);
        // SAFETY: that is its size.
        let memory =
            unsafe { gpu.ctx.import_dedicated_memory(handle(&gpu.ctx, theirs.export())?, 12)? };
        let [front, middle, back] = [(0, 2), (4, 1), (8, 1)]
            .map(|(offset, len)| memory.map_buffer::<u32>(&gpu.a, offset, len).unwrap());
        let held = hold(gpu.a.as_raw());
        gpu.bump(&gpu.a, &front, 1)?;
        gpu.bump(&gpu.b, &back, 5)?;
        gpu.b.synchronize()?;
        gpu.bump(&gpu.b, &middle, 2)?;
        drop(held);
        gpu.b.synchronize()?;
        assert_eq!(words(&theirs), [1, 3, 5]);
        Ok(())
    });
}

#[test]
fn an_array_and_its_memory_are_released_after_their_last_use() {
    emulated(|gpu| {
        let theirs = Memory::new(0, 20);
        let mut array =
            import(&gpu.ctx, &theirs)?.map_array::<u32>(4, &[2, 2], &ImageOptions::new())?;
        let (source, held) = (gpu.a.upload(&[1u32, 2, 3, 4, 5])?, hold(gpu.b.as_raw()));
        gpu.b.copy_to_array(&source.slice(..4), &mut array)?;
        drop(array);
        gpu.a.synchronize()?;
        assert!(is_live("the 16-byte") && is_live("external memory"));
        drop(held);
        gpu.b.synchronize()?;
        assert!(!is_live("the 16-byte") && !is_live("external memory"));
        assert_eq!(words(&theirs), [0, 1, 2, 3, 4]);
        Ok(())
    });
}

#[test]
fn nothing_is_mapped_beyond_the_allocation() {
    emulated(|gpu| {
        let theirs = Memory::new(0, 16);
        let (memory, options) = (import(&gpu.ctx, &theirs)?, &ImageOptions::new());
        let beyond =
            |result: Result<()>| fails(result, ErrorKind::InvalidInput, &["beyond the allocation"]);
        for (offset, len) in [(0, 5), (4, 4), (20, 0), (u64::MAX - 3, 1)] {
            beyond(memory.map_buffer::<u32>(&gpu.a, offset, len).map(drop));
        }
        beyond(memory.map_array::<u32>(4, &[2, 2], options).map(drop));
        fails(
            memory.map_buffer::<u32>(&gpu.a, 2, 1),
            ErrorKind::InvalidInput,
            &["not aligned for u32"],
        );
        assert_eq!(memory.map_buffer::<u32>(&gpu.a, 16, 0)?.len(), 0);
        // SAFETY: nothing of it can be mapped.
        let too_large = unsafe { gpu.ctx.import_memory(handle(&gpu.ctx, theirs.export())?, 32)? };
        beyond(too_large.map_buffer::<u32>(&gpu.a, 0, 1).map(drop));
        beyond(too_large.map_array::<u32>(0, &[8], options).map(drop));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_descriptor_is_closed_once_whether_or_not_the_import_fails() {
    emulated_as(Config::new().devices(2), |gpu| {
        let (own, foreign, semaphore) =
            (Memory::new(0, 4), Memory::new(1, 4), Semaphore::timeline(0));
        let count = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (ctx, before, other) = (&gpu.ctx, count(), Device::new(1)?.uuid()?);
        drop((import(ctx, &own)?, timeline(ctx, &semaphore)?));
        let file = || handle(ctx, std::fs::File::open("/dev/null").unwrap().into());
        // SAFETY: each is refused. The standard library aborts if a descriptor is closed twice.
        unsafe {
            let labelled = ExternalHandle::opaque_fd(foreign.export(), other);
            fails(
                ctx.import_memory(labelled, 4),
                ErrorKind::WrongContext,
                &["another GPU", &other.to_string()],
            );
            fails(import(ctx, &foreign), ErrorKind::InvalidInput, &["on this GPU"]);
            fails(
                ctx.import_memory(file()?, 4),
                ErrorKind::InvalidInput,
                &["must be an allocation"],
            );
            fails(
                ctx.import_memory(handle(ctx, own.export())?, 0),
                ErrorKind::InvalidInput,
                &["no bytes"],
            );
            fails(
                ctx.import_binary_semaphore(file()?),
                ErrorKind::InvalidInput,
                &["must be a semaphore"],
            );
        }
        assert_eq!(count(), before);
        Ok(())
    });
}
