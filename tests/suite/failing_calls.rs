//! Whole workflows, run once for each of their driver calls with that call failing.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use cudrive_emulator::{call_count, fail_call, live_objects, on_call, take_reports};

use crate::support::*;

/// A workflow gives an error, or asserts that its result is right.
fn fail_each_call(config: Config, workflow: impl Fn() -> Result<()> + Sync) {
    test_harness::emulated_messily(config, || {
        let handled = handled_errors();
        let made = Arc::new(Mutex::new(Vec::new()));
        let log = made.clone();
        on_call(move |function| log.lock().unwrap().push(function.name()));
        for nth in 1.. {
            let (start, before) = (call_count(), live_objects());
            made.lock().unwrap().clear();
            let result = on_another_thread(|| {
                fail_call(nth, CUresult::CUDA_ERROR_UNKNOWN);
                let result = workflow();
                fail_call(0, CUresult::CUDA_SUCCESS);
                (call_count() - start, check_thread_is_as_found(), result)
            });
            let (calls, (), result) = result;
            let failed = made.lock().unwrap().get(nth as usize - 1).copied().unwrap_or_default();
            let context = format!("call {nth} ({failed}) gave {result:?}");

            let handled = std::mem::take(&mut *handled.lock().unwrap());
            assert!(
                handled.iter().chain(result.as_ref().err()).all(|error| error.code() == Some(999)),
                "{context}: {handled:?}"
            );
            assert_eq!(take_reports(), [], "{context}");
            let leaked: Vec<_> =
                live_objects().into_iter().filter(|object| !before.contains(object)).collect();
            let is_release = ["Destroy", "Free", "Unload", "Unregister", "Release"]
                .iter()
                .any(|word| failed.contains(word));
            let may_leak = is_release && (!handled.is_empty() || result.is_err());
            assert!(
                leaked.len() <= usize::from(may_leak) && !leaked.concat().contains("capture"),
                "{context}: leaked {leaked:?}"
            );
            if calls < nth {
                assert!(nth > 50);
                return Ok(result?);
            }
        }
        unreachable!("the workflow makes finitely many calls")
    });
}

fn check_thread_is_as_found() {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    raw!(cuInit(0));
    raw!(cuThreadExchangeStreamCaptureMode(&mut mode));
    assert!(
        current_context().is_null()
            && mode == sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
    );
}

fn compute_on_two_streams() -> Result<()> {
    let gpu = Gpu::open(0)?;
    let (input, mut out) = (gpu.a.upload(&[1u32, 2])?, gpu.b.zeros::<u32>(2)?);
    gpu.mix(&gpu.b, &mut out, &input, 1)?;
    drop(input);
    gpu.a.with_ptrs(&mut out, |ptr| gpu.run(&gpu.a, "bump", (ptr, 1u32, 1u32)))??;
    let copy = gpu.a.duplicate(&out)?;
    out.free_sync()?;
    assert_eq!(gpu.b.download(&copy)?, [3, 3]);
    Ok(())
}

#[test]
fn computing_on_two_streams() {
    fail_each_call(Config::new(), compute_on_two_streams);
}

#[test]
fn computing_with_no_pools_on_an_old_driver() {
    fail_each_call(Config::new().pools(false).driver_version(12, 0), compute_on_two_streams);
}

#[test]
fn capturing_forking_and_replaying() {
    fail_each_call(Config::new(), || {
        let gpu = Gpu::open(0)?;
        let (mut state, mut pinned) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.alloc_pinned::<u32>(1)?);
        let graph = gpu.a.capture(|| {
            gpu.b.wait_for_stream(&gpu.a)?;
            let addend = gpu.a.upload(&[2u32])?;
            gpu.mix(&gpu.b, &mut state, &addend, 0)?;
            gpu.b.copy(&state, &mut pinned)
        });
        // Whatever happened, neither stream is left capturing.
        for stream in [&gpu.a, &gpu.b] {
            stream.is_done().inspect_err(|error| assert_eq!(error.code(), Some(999), "{error}"))?;
        }
        let mut exec = graph?.instantiate()?;
        replay(&mut exec, &gpu.a)?;
        replay(&mut exec, &gpu.b)?;
        drop((exec, state));
        assert_eq!(*pinned.read()?, [8]);
        Ok(())
    });
}

#[test]
fn large_transfers() {
    for (bytes, limit) in [(1 << 20, 2 << 20), ((4 << 20) + 1, 8 << 20), ((4 << 20) + 1, 0)] {
        let data = crate::transfers::pattern(bytes);
        fail_each_call(Config::new().memory((1 << 30) + limit), || {
            let ctx = Context::new(0)?;
            ctx.set_staging_limit(limit)?;
            let stream = ctx.create_stream()?;
            assert!(stream.download(&stream.upload(&data)?)? == data);
            Ok(())
        });
    }
}

#[test]
fn callbacks_futures_and_timing() {
    fail_each_call(Config::new(), || {
        let (ctx, runs) = (Context::new(0)?, Arc::new(AtomicU32::new(0)));
        let (stream, start) = (ctx.create_stream()?, ctx.create_event_with(EventFlags::TIMING)?);
        let counter = || {
            let runs = runs.clone();
            move || _ = runs.fetch_add(1, Ordering::SeqCst)
        };
        stream.record(&start)?;
        stream.launch_host_fn(counter())?;
        stream.keep_alive(counter())?;
        replay(&mut stream.capture(|| stream.launch_host_fn(counter()))?.instantiate()?, &stream)?;
        pollster::block_on(stream.record_event()?.completion())?;
        assert_eq!(
            (runs.load(Ordering::SeqCst), start.duration_since(&start)?),
            (2, std::time::Duration::ZERO)
        );
        Ok(())
    });
}

#[test]
fn building_cloning_and_updating_a_graph() {
    fail_each_call(Config::new(), || {
        let gpu = Gpu::open(0)?;
        let (mut out, input, graph) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[2u32])?, gpu.ctx.create_graph()?);
        let fill = graph.add_fill(&[], &mut out, 1)?;
        gpu.a.capture_into(&CaptureOptions::new(), &graph, &[fill], || {
            gpu.mix(&gpu.a, &mut out, &input, 0)
        })?;
        // SAFETY: the launch declared its buffers.
        unsafe { graph.parallelize()? };
        let (mut exec, clone) = (graph.instantiate()?, graph.try_clone()?);
        exec.update(&clone)?;
        exec.set_fill(fill, &mut out, 10)?;
        drop((graph, clone, input));
        replay(&mut exec, &gpu.b)?;
        assert_eq!(gpu.a.download(&out)?, [32]);
        Ok(())
    });
}

#[test]
fn looping_on_the_device() {
    fail_each_call(Config::new(), || {
        let gpu = Gpu::open(0)?;
        let (total, graph) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_graph()?);
        let left = gpu.a.upload(&[3u32])?;
        crate::graph_conditions::add_loop(&gpu, &graph, &[], &left, |_| {
            gpu.bump(&gpu.a, &total, 2)
        })?;
        run_once(&graph, &gpu.b)?;
        assert_eq!(gpu.a.download(&total)?, [6]);
        Ok(())
    });
}

#[test]
fn sharing_scratch() {
    fail_each_call(Config::new(), || {
        let gpu = Gpu::open(0)?;
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        let capture = |value: u32| {
            gpu.a.capture_with(&options, || {
                let mut temporary = gpu.a.alloc::<u32>(600_000)?;
                gpu.a.fill(&mut temporary, value)?;
                gpu.a.duplicate(&temporary.slice(..10_000))
            })
        };
        let graphs = [capture(1)?, capture(2)?];
        run_once(&graphs[0].0, &gpu.a)?;
        run_once(&graphs[1].0, &gpu.b)?;
        assert_eq!(
            [gpu.a.download(&graphs[0].1.slice(..1))?, gpu.a.download(&graphs[1].1.slice(..1))?],
            [[1], [2]]
        );
        Ok(())
    });
}

#[test]
fn caching_and_running_out() {
    fail_each_call(Config::new().memory(128 << 20), || {
        let gpu = Gpu::open(0)?;
        let free = gpu.ctx.memory_usage()?.free;
        for _ in 0..2 {
            drop([gpu.a.alloc::<u8>(3 << 20)?, gpu.a.alloc::<u8>(3 << 20)?]);
        }
        gpu.use_new(&gpu.b, &gpu.a.alloc::<u32>(1 << 20)?.slice(..1))?;
        // The first fits once everything is given back, unless a free fails. The second never does.
        let outcomes = [gpu.b.alloc_plain::<u8>(free - (4 << 20)), gpu.a.alloc::<u8>(free + 1)];
        // A failed free of nearly the whole device would starve the next run.
        fail_call(0, CUresult::CUDA_SUCCESS);
        assert!(outcomes[1].is_err());
        outcomes.into_iter().try_for_each(|outcome| match outcome {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        })
    });
}

#[test]
fn loading_a_file_and_sleeping() {
    let data = crate::transfers::pattern(1 << 20);
    fail_each_call(Config::new(), || {
        let (gpu, file) = (Gpu::open(0)?, crate::files::file_of(&data));
        let mut weights = gpu.ctx.alloc_growable::<u8>(data.len())?;
        weights.grow_to(data.len())?;
        gpu.a.upload_file_into(&file, 0, &mut weights)?;
        let slept = weights.save_and_sleep().and_then(|()| weights.wake());
        // Only one call fails, so this restores whatever that has left.
        weights.wake()?;
        assert!(gpu.b.download(&weights)? == data);
        slept
    });
}

#[test]
fn stepping_through_a_graph_cache() {
    // A step learns of a failed upload after it has listed the kernels that read it.
    fail_each_call(Config::new().check_kernels(false), || {
        let (gpu, mut cache) = (Gpu::open(0)?, crate::step_neighbours::capturing_cache());
        let (total, mut expected) = (gpu.a.zeros::<u32>(1)?, 0);
        for k in 0..3 {
            step(&mut cache, &gpu.a, || {
                let (input, large) = (gpu.a.upload(&[k])?, gpu.a.alloc::<u32>(2 << 20)?);
                gpu.a.copy(&input, &mut large.slice(..1).shared_mut())?;
                gpu.mix(&gpu.a, &mut total.shared_mut(), &large.slice(..1), 1)?;
                drop(large);
                gpu.foreign_mix(&gpu.a, &total, &input, 2)?;
                gpu.bump(&gpu.a, &total, k)?;
                expected = 3 * (3 * expected + k + 1) + k + 2 + k;
                gpu.b.download(&total).map(drop)
            })?;
            assert_eq!(gpu.b.download(&total)?, [expected]);
        }
        Ok(())
    });
}

#[test]
#[cfg(unix)]
fn sharing_with_vulkan() {
    use cudrive_emulator::graphics::{Memory, Semaphore};

    use crate::graphics::{import, timeline, words};

    fail_each_call(Config::new(), || {
        let (ctx, theirs, semaphore) =
            (Context::new(0)?, Memory::new(0, 8), Semaphore::timeline(0));
        let (stream, memory, timeline) =
            (ctx.create_stream()?, import(&ctx, &theirs)?, timeline(&ctx, &semaphore)?);
        let mut word = memory.map_buffer::<u32>(&stream, 0, 1)?;
        let mut array = memory.map_array(4, &[1], &Default::default())?;
        semaphore.signal(1);
        stream.wait_semaphore(timeline.at(1), (&word, &array))?;
        stream.fill(&mut word, 7)?;
        stream.copy_to_array(&word, &mut array)?;
        stream.signal_semaphore(timeline.at(2), (&word, &array))?;
        semaphore.wait(2);
        assert_eq!(words(&theirs), [7, 7]);
        Ok(())
    });
}

#[test]
#[cfg(unix)]
fn sharing_with_opengl() {
    use cudrive_emulator::graphics::{GlContext, Memory};

    use crate::graphics::{gl_buffer, gl_texture, words};

    fail_each_call(Config::new(), || {
        let (ctx, gl, theirs) =
            (Context::new(0)?, GlContext::new(0), [8, 8].map(|bytes| Memory::new(0, bytes)));
        let (a, b) = (ctx.create_stream()?, ctx.create_stream()?);
        let (mut buffer, mut texture) =
            (gl_buffer(&ctx, &gl, &theirs[0])?, gl_texture(&ctx, &gl, &theirs[1])?);
        buffer.map(&a, |mut words| {
            b.fill(&mut words, 7)?;
            texture.map(&a, |array| b.copy_to_array(&words, array))
        })?;
        a.synchronize()?;
        assert_eq!(words(&theirs[1]), [7, 7]);
        Ok(())
    });
}
