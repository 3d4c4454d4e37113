//! Sharing with the emulator's stand-ins for Vulkan and OpenGL. The crate in `graphics/` tests the real ones.
#![cfg(unix)]

use std::os::fd::OwnedFd;

use cudrive::interop::graphics::*;
use cudrive_emulator::graphics::{GlContext, Memory, Semaphore};
use cudrive_emulator::{hold, live_objects};

use crate::support::*;

const TEXTURE_2D: u32 = 0x0de1;

pub fn handle(ctx: &Context, fd: OwnedFd) -> Result<ExternalHandle> {
    Ok(ExternalHandle::opaque_fd(fd, ctx.device().uuid()?))
}

pub fn import(ctx: &Context, memory: &Memory) -> Result<ExternalMemory> {
    // SAFETY: that is its size, and the tests order its uses.
    unsafe { ctx.import_memory(handle(ctx, memory.export())?, memory.read().len() as u64) }
}

pub fn timeline(ctx: &Context, semaphore: &Semaphore) -> Result<TimelineSemaphore> {
    // SAFETY: the tests' values grow.
    unsafe { ctx.import_timeline_semaphore(handle(ctx, semaphore.export())?) }
}

pub fn words(memory: &Memory) -> Vec<u32> {
    memory.read().chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

pub fn gl_buffer(ctx: &Context, gl: &GlContext, memory: &Memory) -> Result<GlBuffer<u32>> {
    // SAFETY: the tests drop it before the context, and leave the memory alone while it is mapped.
    unsafe { ctx.register_gl_buffer(gl.create_buffer(memory)) }
}

/// It has two rows.
pub fn gl_texture<T: Texel>(
    ctx: &Context,
    gl: &GlContext,
    memory: &Memory,
) -> Result<GlTexture<T>> {
    let description = sys::CUDA_ARRAY3D_DESCRIPTOR {
        Width: memory.read().len() / 8,
        Height: 2,
        Format: sys::CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32,
        NumChannels: 1,
        ..Default::default()
    };
    // SAFETY: as for a buffer.
    unsafe { ctx.register_gl_texture(gl.create_texture(memory, description), TEXTURE_2D) }
}

fn is_live(object: &str) -> bool {
    live_objects().iter().any(|one| one.starts_with(object))
}

/// The graphics API's side of frames that `change` must add 1 to, between the timeline's two values.
fn check_frames(
    memory: &Memory,
    semaphore: &Semaphore,
    mut change: impl FnMut(u64, u64) -> Result<()>,
) -> Outcome {
    for frame in 1..=5 {
        let (written, changed) = (2 * frame, 2 * frame + 1);
        change(written, changed)?;
        // Work that did not wait has time to show it.
        std::thread::sleep(std::time::Duration::from_millis(5));
        memory.write(0, &(10 * frame as u32).to_le_bytes());
        semaphore.signal(written);
        semaphore.wait(changed);
        assert_eq!(words(memory), [10 * frame as u32 + 1]);
    }
    Ok(())
}

/// Gives `test` one shared word and a timeline, as each side sees them.
fn with_a_word(
    test: impl FnOnce(&Gpu, (&Memory, &Semaphore), DeviceSlice<u32>, TimelineSemaphore) -> Outcome,
) {
    emulated(|gpu| {
        let (memory, semaphore) = (Memory::new(0, 4), Semaphore::timeline(0));
        let word = import(&gpu.ctx, &memory)?.map_buffer(&gpu.a, 0, 1)?;
        test(gpu, (&memory, &semaphore), word, timeline(&gpu.ctx, &semaphore)?)
    });
}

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

#[test]
fn what_is_imported_into_one_context_is_refused_in_another() {
    emulated_as(Config::new().devices(2), |gpu| {
        let (theirs, stream) = (Memory::new(0, 4), Context::new(1)?.create_stream()?);
        let (timeline, gl) = (timeline(&gpu.ctx, &Semaphore::timeline(0))?, GlContext::new(0));
        let wrong = |result: Result<()>, what| fails(result, ErrorKind::WrongContext, &[what]);
        wrong(import(&gpu.ctx, &theirs)?.map_buffer::<u8>(&stream, 0, 1).map(drop), "the memory");
        wrong(stream.signal_semaphore(timeline.at(1), ()), "the semaphore");
        wrong(gl_buffer(&gpu.ctx, &gl, &theirs)?.map(&stream, |_| Ok(())), "the OpenGL object");
        wrong(gl_buffer(stream.context(), &gl, &theirs).map(drop), "another GPU");
        Ok(())
    });
}

#[test]
fn uses_on_any_stream_lie_between_the_wait_and_the_signal() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let third = gpu.ctx.create_stream()?;
        check_frames(memory, semaphore, |written, changed| {
            gpu.a.wait_semaphore(timeline.at(written), &word)?;
            gpu.stall(&gpu.b).and(gpu.bump(&gpu.b, &word, 1))?;
            third.signal_semaphore(timeline.at(changed), &word)
        })
    });
}

#[test]
fn reads_lie_between_them_too() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let (mut copy, held) = (gpu.b.zeros::<u32>(1)?, hold(gpu.b.as_raw()));
        gpu.a.wait_semaphore(timeline.at(1), &word)?;
        gpu.b.copy(&word, &mut copy)?;
        gpu.a.signal_semaphore(timeline.at(2), &word)?;
        memory.write(0, &[7]);
        semaphore.signal(1);
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(semaphore.value(), 1);
        drop(held);
        semaphore.wait(2);
        memory.write(0, &[9]);
        assert_eq!(gpu.b.download(&copy)?, [7]);
        Ok(())
    });
}

#[test]
fn a_wait_does_not_hold_back_those_who_need_earlier_work_of_its_stream() {
    with_a_word(|gpu, (_, semaphore), word, timeline| {
        let other = gpu.a.zeros::<u32>(1)?;
        gpu.bump(&gpu.a, &other, 3)?;
        gpu.a.wait_semaphore(timeline.at(1), &word)?;
        let found = gpu.b.download(&other);
        semaphore.signal(1);
        assert_eq!(found?, [3]);
        Ok(())
    });
}

#[test]
fn a_replay_keeps_its_semaphore_and_takes_new_values() {
    with_a_word(|gpu, (memory, semaphore), word, first| {
        let mut nodes = Vec::new();
        let graph = gpu.a.capture(|| {
            gpu.b.wait_for_stream(&gpu.a)?;
            gpu.a.wait_semaphore(first.at(0), &word)?;
            nodes.push(gpu.a.last_captured_node()?);
            gpu.stall(&gpu.b).and(gpu.bump(&gpu.b, &word, 1))?;
            gpu.a.signal_semaphore(first.at(0), &word)?;
            gpu.a.last_captured_node().map(|node| nodes.push(node))
        })?;
        assert_eq!(
            [graph.node_kind(nodes[0])?, graph.node_kind(nodes[1])?],
            [NodeKind::SemaphoreWait, NodeKind::SemaphoreSignal]
        );
        let (mut exec, kernel) = (graph.instantiate()?, graph.nodes()?[1]);
        fails(exec.set_semaphore(kernel, first.at(1)), ErrorKind::InvalidInput, &["a Kernel node"]);
        drop((graph, word, first));
        check_frames(memory, semaphore, |written, changed| {
            let again = timeline(&gpu.ctx, semaphore)?;
            exec.set_semaphore(nodes[0], again.at(written))?;
            exec.set_semaphore(nodes[1], again.at(changed))?;
            drop(again);
            replay(&mut exec, &gpu.b)
        })
    });
}

#[test]
fn a_node_that_is_given_a_new_value_still_orders_its_buffers() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let graph = gpu.a.capture(|| gpu.a.wait_semaphore(timeline.at(0), &word))?;
        let (mut exec, node) = (graph.instantiate()?, graph.nodes()?[0]);
        check_frames(memory, semaphore, |written, changed| {
            exec.set_semaphore(node, timeline.at(written)).and(replay(&mut exec, &gpu.a))?;
            gpu.bump(&gpu.b, &word, 1).and(gpu.b.signal_semaphore(timeline.at(changed), ()))
        })
    });
}

#[test]
fn a_step_has_graphs_between_its_semaphores() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let (mut cache, other) = (GraphCache::new(), gpu.a.zeros::<u32>(1)?);
        check_frames(memory, semaphore, |written, changed| {
            step(&mut cache, &gpu.a, || {
                gpu.a.wait_semaphore(timeline.at(written), &word)?;
                (0..20).try_for_each(|_| gpu.bump(&gpu.a, &other, 1))?;
                gpu.bump(&gpu.a, &word, 1)?;
                gpu.b.signal_semaphore(timeline.at(changed), &word)
            })
        })?;
        assert!(cache.stats().replayed > 0, "{:?}", cache.stats());
        Ok(())
    });
}

#[test]
fn a_binary_semaphore_is_reset_by_each_wait_and_outlasts_its_work() {
    emulated(|gpu| {
        let (theirs, count) =
            ([Semaphore::binary(0), Semaphore::binary(0)], gpu.a.zeros::<u32>(1)?);
        // SAFETY: each signal has one wait.
        let import = |one: &Semaphore| unsafe {
            gpu.ctx.import_binary_semaphore(handle(&gpu.ctx, one.export())?)
        };
        for round in 1..=3 {
            let (ready, done, held) =
                (import(&theirs[0])?, import(&theirs[1])?, hold(gpu.a.as_raw()));
            theirs[0].signal(1);
            gpu.a.wait_semaphore(&ready, ()).and(gpu.bump(&gpu.a, &count, 1))?;
            gpu.a.signal_semaphore(&done, ())?;
            drop((ready, done));
            assert!(is_live("semaphore"));
            drop(held);
            theirs[1].wait(1);
            assert_eq!((theirs[0].value(), gpu.a.download(&count)?), (0, vec![round]));
            gpu.a.synchronize()?;
            assert!(!is_live("semaphore"));
        }
        check_drops_in_capture(gpu, || import(&theirs[0]))
    });
}

#[test]
fn a_mapping_covers_uses_on_other_streams_and_does_not_block() {
    emulated(|gpu| {
        let (memory, gl) = (Memory::new(0, 10), GlContext::new(0));
        let (mut buffer, held) = (gl_buffer(&gpu.ctx, &gl, &memory)?, hold(gpu.b.as_raw()));
        for (mapper, user) in [(&gpu.a, &gpu.b), (&gpu.b, &gpu.a), (&gpu.a, &gpu.a)] {
            assert_eq!(
                buffer.map(mapper, |words| gpu.bump(user, &words, 1).map(|()| words.len()))?,
                2
            );
        }
        assert!(!gpu.a.is_done()?);
        drop((held, buffer));
        assert_eq!(memory.read(), [3, 0, 0, 0, 3, 0, 0, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_texture_is_an_array_of_its_own_type() {
    emulated(|gpu| {
        let (memory, gl) = (Memory::new(0, 24), GlContext::new(0));
        let source = gpu.a.upload(&[1u32, 2, 3, 4, 5, 6])?;
        gl_texture::<u32>(&gpu.ctx, &gl, &memory)?.map(&gpu.a, |array| {
            assert_eq!(array.shape(), [3, 2]);
            gpu.b.copy_to_array(&source, array)
        })?;
        assert_eq!(words(&memory), [1, 2, 3, 4, 5, 6]);
        let mut floats = gl_texture::<f32>(&gpu.ctx, &gl, &memory)?;
        for _ in 0..2 {
            fails(
                floats.map(&gpu.a, |_| Ok(())),
                ErrorKind::InvalidInput,
                &["UNSIGNED_INT32", "f32"],
            );
        }
        // SAFETY: it is refused.
        fails(
            unsafe { gpu.ctx.register_gl_texture::<u8>(1, 0x8513) },
            ErrorKind::InvalidInput,
            &["0x8513"],
        );
        Ok(())
    });
}

#[test]
fn whatever_outlives_a_mapping_is_refused() {
    emulated(|gpu| {
        let (memory, gl, mut out) = (Memory::new(0, 8), GlContext::new(0), gpu.a.zeros::<u32>(2)?);
        let mut exec = gl_buffer(&gpu.ctx, &gl, &memory)?.map(&gpu.a, |words| {
            let mut exec = gpu.a.capture(|| gpu.bump(&gpu.a, &words, 1))?.instantiate()?;
            (0..4).try_for_each(|_| replay(&mut exec, &gpu.b)).map(|()| exec)
        })?;
        assert_eq!(words(&memory), [4, 4]);
        fails(replay(&mut exec, &gpu.b), ErrorKind::Busy, &["unmapped"]);

        let mut array =
            import(&gpu.ctx, &Memory::new(0, 8))?.map_array(0, &[1, 2], &ImageOptions::new())?;
        gl_texture::<u32>(&gpu.ctx, &gl, &memory)?.map(&gpu.a, |mapped| {
            std::mem::swap(mapped, &mut array);
            Result::<_>::Ok(())
        })?;
        fails(gpu.a.copy_from_array(&array, &mut out), ErrorKind::Busy, &["unmapped"]);
        fails(
            gpu.a.capture(|| gpu.a.copy_from_array(&array, &mut out)),
            ErrorKind::Busy,
            &["unmapped"],
        );
        fails(array.create_surface(), ErrorKind::Busy, &["unmapped"]);
        Ok(())
    });
}

#[test]
fn an_error_a_panic_or_an_unfinished_capture_leaves_the_object_usable() {
    emulated(|gpu| {
        let (memory, gl) = (Memory::new(0, 4), GlContext::new(0));
        let mut buffer = gl_buffer(&gpu.ctx, &gl, &memory)?;
        fails(
            buffer.map(&gpu.a, |mut words| gpu.a.upload_into(&[1, 2], &mut words)),
            ErrorKind::InvalidInput,
            &[],
        );
        let panics =
            || buffer.map(&gpu.a, |_| -> Result<()> { std::panic::resume_unwind(Box::new(())) });
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
        let mut capture = None;
        let begin = |_: DeviceViewMut<'_, u32>| {
            gpu.a.begin_capture(&CaptureOptions::new()).map(|begun| capture = Some(begun))
        };
        fails(buffer.map(&gpu.a, begin), ErrorKind::RefusedInCapture, &["OpenGL"]);
        fails(buffer.map(&gpu.a, |_| Ok(())), ErrorKind::RefusedInCapture, &["OpenGL"]);
        capture.unwrap().finish()?;
        buffer.map(&gpu.a, |words| gpu.bump(&gpu.a, &words, 1))?;
        gpu.a.capture(|| {
            drop(buffer);
            Result::<_>::Ok(())
        })?;
        assert_eq!(words(&memory), [1]);
        Ok(())
    });
}

#[test]
fn with_no_opengl_context_or_no_such_name_the_error_says_so() {
    emulated(|gpu| {
        // SAFETY: it is refused.
        let register = || unsafe { gpu.ctx.register_gl_buffer::<u8>(9) };
        fails(register(), ErrorKind::InvalidInput, &["no OpenGL context"]);
        let _gl = GlContext::new(0);
        fails(register(), ErrorKind::InvalidInput, &["buffer 9"]);
        Ok(())
    });
}

#[test]
fn what_was_registered_through_sys_can_be_adopted() {
    emulated(|gpu| {
        let (memory, gl, mut raw) = (Memory::new(0, 4), GlContext::new(0), std::ptr::null_mut());
        let _current = gpu.ctx.enter()?;
        raw!(cuGraphicsGLRegisterBuffer(&mut raw, gl.create_buffer(&memory), 0));
        // SAFETY: the resource is new.
        let mut buffer = unsafe { GlBuffer::<u32>::from_raw(&gpu.ctx, raw) };
        buffer.map(&gpu.a, |words| gpu.bump(&gpu.a, &words, 5))?;
        drop(buffer);
        assert_eq!(words(&memory), [5]);
        Ok(())
    });
}

#[test]
fn a_loop_over_frames_releases_what_it_has_dropped() {
    with_a_word(|gpu, (memory, semaphore), _, timeline| {
        let mut counts = Vec::new();
        check_frames(memory, semaphore, |written, changed| {
            let word = import(&gpu.ctx, memory)?.map_buffer::<u32>(&gpu.a, 0, 1)?;
            gpu.a.wait_semaphore(timeline.at(written), &word).and(gpu.bump(&gpu.a, &word, 1))?;
            counts.push(live_objects().iter().filter(|one| one.starts_with("external")).count());
            gpu.a.signal_semaphore(timeline.at(changed), &word)
        })?;
        // The marker after a frame's signal may still be on its way.
        assert!(counts.iter().all(|&count| count <= 3), "{counts:?}");
        Ok(())
    });
}

#[test]
fn no_release_waits_for_a_signal_that_has_yet_to_come() {
    with_a_word(|gpu, (_, semaphore), mut word, timeline| {
        let held = hold(gpu.b.as_raw());
        gpu.b.zero(&mut word)?;
        let idle = import(&gpu.ctx, &Memory::new(0, 4))?.map_array::<u32>(
            0,
            &[1],
            &ImageOptions::new(),
        )?;
        gpu.a.wait_semaphore(timeline.at(1), ())?;
        drop((word, idle, held));
        gpu.b.synchronize()?;
        gpu.b.alloc::<u8>(1)?;
        assert!(is_live("external memory"));
        semaphore.signal(1);
        gpu.a.synchronize()?;
        assert!(!is_live("external memory"));
        Ok(())
    });
}

#[test]
fn the_emulator_reports_a_replay_that_repeats_its_signal() {
    with_a_word(|gpu, (_, semaphore), word, timeline| {
        let graph = gpu.a.capture(|| gpu.a.signal_semaphore(timeline.at(3), &word))?;
        run_once(&graph, &gpu.a).and(gpu.a.synchronize())?;
        fails(
            run_once(&graph, &gpu.a).and(gpu.a.synchronize()),
            ErrorKind::Driver,
            &["3 does not raise"],
        );
        let kinds =
            Vec::from_iter(cudrive_emulator::take_reports().iter().map(|report| report.kind()));
        assert_eq!(
            (kinds, semaphore.value()),
            (vec![cudrive_emulator::ReportKind::InvalidSignal], 3)
        );
        Ok(())
    });
}
