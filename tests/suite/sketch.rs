//! The main job from end to end, as a user writes it.

use cudrive::{CaptureOptions, Context, DeviceSlice, LaunchConfig};

#[test]
fn load_launch_capture_and_replay() {
    test_harness::anywhere(|| {
        let (image, n) = (crate::support::VECTOR, 8);
        let mut host: Vec<f32> = (0..n).map(|i| i as f32).collect();
        let c_launcher =
            |x: u64, y: u64, stream: cudrive::sys::CUstream| assert!(x != y && !stream.is_null());

        let ctx = Context::new(0)?;
        let stream = ctx.create_stream()?;
        let library = ctx.load_library(image)?;
        let saxpy = library.kernel("saxpy")?;
        for p in saxpy.params()? {
            println!("{} bytes at {}", p.size(), p.offset());
        }

        let x: DeviceSlice<f32> = stream.upload(&host)?;
        let mut y = stream.zeros::<f32>(n)?;
        let config = LaunchConfig::for_elements(n);
        let len = u32::try_from(n)?;

        let graph = stream.capture(|| {
            // SAFETY: saxpy reads `len` floats of x and updates `len` floats of y.
            unsafe { stream.launch(&saxpy, config, (2.0f32, &x, &mut y, len)) }
        })?;
        let mut exec = graph.instantiate()?;
        // SAFETY: what the captured launch needs still holds.
        unsafe { exec.launch(&stream)? };

        let (graph, out) = stream.capture_with(&CaptureOptions::new(), || stream.duplicate(&y))?;
        stream.with_ptrs((&x, y.shared_mut()), |(x, y)| {
            c_launcher(x.as_raw(), y.as_raw(), stream.as_raw())
        })?;
        stream.copy(&x.slice(..4), &mut y.slice_mut(4..8))?;
        // SAFETY: the graph only copies.
        unsafe { graph.instantiate()?.launch(&stream)? };
        stream.upload_into(&host, &mut y)?;
        stream.download_into(&y, &mut host)?;
        let result: Vec<f32> = stream.download(&y)?;
        stream.synchronize()?;

        assert_eq!(stream.download(&out)?, [0.0, 2.0, 4.0, 6.0, 0.0, 1.0, 2.0, 3.0]);
        assert_eq!(result, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
        assert_eq!(host, result);
        Ok(())
    });
}

#[test]
fn handles_can_be_shared_between_threads_and_errors_are_small() {
    use cudrive::*;
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Context, Stream, Event, Library, Kernel, Graph, GraphExec, Completion, Error)>();
    shareable::<(DeviceSlice<u8>, PinnedSlice<u8>, DeviceViewMut<'static, u8>, DeviceSpan<u8>)>();
    assert_eq!(
        [size_of::<Result<()>>(), size_of::<DevicePtr<u8>>(), size_of::<DeviceSpan<u8>>()],
        [8, 8, 16]
    );
}

#[test]
fn a_captures_closure_needs_no_type_in_a_function_that_gives_our_error() {
    fn nodes_for_zeroing(stream: &cudrive::Stream) -> cudrive::Result<usize> {
        let mut buffer = stream.alloc::<u32>(4)?;
        let graph = stream.capture(|| {
            stream.zero(&mut buffer)?;
            Ok(())
        })?;
        graph.node_count()
    }
    crate::support::anywhere(|gpu| {
        assert_eq!(nodes_for_zeroing(&gpu.a)?, 1);
        Ok(())
    });
}
