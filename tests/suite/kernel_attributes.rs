//! A kernel's attributes, occupancy and signature.

use crate::support::*;

type A = KernelAttribute;

#[test]
fn attributes_are_read_and_those_that_can_be_are_set() {
    anywhere(|gpu| {
        let kernel = gpu.ctx.load_library(LIBRARY)?.kernel("_ZN4tour7reverseIfEEvPT_")?;
        let read = |attribute| kernel.attribute(attribute).unwrap();
        assert_eq!(
            [A::MAX_THREADS_PER_BLOCK, A::STATIC_SHARED_MEMORY, A::PTX_VERSION].map(read),
            [128, 512, 75]
        );
        assert_eq!(
            [A::BINARY_VERSION, A::LOCAL_MEMORY, A::REQUIRED_CLUSTER_WIDTH].map(read),
            [90, 0, 0]
        );
        assert!((0..=15).all(|number| kernel.attribute(A::from_raw(number)).is_ok()));

        kernel.set_attribute(A::PREFERRED_SHARED_MEMORY_CARVEOUT, 50)?;
        kernel.set_max_dynamic_shared_memory(100_000)?;
        assert_eq!(
            [A::PREFERRED_SHARED_MEMORY_CARVEOUT, A::MAX_DYNAMIC_SHARED_MEMORY].map(read),
            [50, 100_000]
        );
        kernel.set_cache_config(CacheConfig::PreferL1)?;
        fails(
            kernel.set_attribute(A::REGISTERS, 1),
            ErrorKind::InvalidInput,
            &["REGISTERS", "reverse"],
        );
        fails(kernel.attribute(A::from_raw(9999)), ErrorKind::InvalidInput, &["9999"]);
        Ok(())
    });
}

#[test]
fn occupancy_follows_threads_and_shared_memory() {
    anywhere(|gpu| {
        let (kernel, narrow) =
            (gpu.ctx.load_library(VECTOR)?.kernel("add")?, gpu.library.kernel("narrow")?);
        let blocks = |threads, bytes| kernel.max_active_blocks(threads, bytes).unwrap();
        assert_eq!(
            [blocks(32, 0), blocks(256, 0), blocks(1024, 0), blocks(256, 48 << 10)],
            [32, 8, 2, 4]
        );
        assert_eq!([blocks(256, 64 << 10), narrow.max_active_blocks(2048, 0)?], [0, 0]);
        fails(kernel.max_active_blocks(0, 0), ErrorKind::InvalidInput, &["occupancy of \"add\""]);

        let multiprocessors =
            gpu.ctx.device().attribute(DeviceAttribute::MULTIPROCESSOR_COUNT)? as u32;
        let (best, bounded) = (kernel.suggested_block_size(0)?, narrow.suggested_block_size(0)?);
        assert_eq!(
            (best.threads, best.min_blocks, bounded.threads),
            (1024, 2 * multiprocessors, 64)
        );
        let available = kernel.available_shared_memory(8, 256)?;
        assert!((27 << 10..=29 << 10).contains(&available), "{available}");
        Ok(())
    });
}

#[test]
fn a_typed_kernel_takes_bare_literals_in_launches_and_in_nodes() {
    anywhere(|gpu| {
        let saxpy = gpu
            .ctx
            .load_library(VECTOR)?
            .kernel("saxpy")?
            .typed::<(f32, In<f32>, Out<f32>, u32)>()?;
        let (x, mut y, graph) =
            (gpu.a.upload(&[1.0, 2.0])?, gpu.a.zeros(2)?, gpu.ctx.create_graph()?);
        // SAFETY: it reads and updates up to 2 floats.
        unsafe {
            gpu.b.launch_typed(&saxpy, threads(2), (3.0, &x, &mut y, 2))?;
            gpu.a.launch_typed(
                &saxpy.clone(),
                threads(1),
                (1.0, x.slice(1..), y.shared_mut(), 1),
            )?;
            graph.add_kernel(
                &[],
                saxpy.untyped(),
                threads(2),
                saxpy.args((10.0, &x, &mut y, 2)),
            )?;
        }
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&y)?, [15.0, 26.0]);
        Ok(())
    });
}

#[test]
fn a_wrong_signature_is_refused_once_with_both_sides() {
    anywhere(|gpu| {
        let (saxpy, kind) =
            (gpu.ctx.load_library(VECTOR)?.kernel("saxpy")?, ErrorKind::ArgumentMismatch);
        fails(saxpy.typed::<(f32, In<f32>, Out<f32>)>(), kind, &["\"saxpy\"", "takes 4 arguments"]);
        fails(
            saxpy.typed::<(i32, In<f32>, Out<f32>, u32)>(),
            kind,
            &["argument 0", "an integer", "a float"],
        );
        fails(
            saxpy.typed::<(f32, In<f32>, Out<f32>, In<u32>)>(),
            kind,
            &["argument 3", "a pointer"],
        );
        saxpy.typed::<(f32, DevicePtr<f32>, Out<f32>, u32)>()?;
        gpu.library.kernel("narrow")?.typed::<()>()?;
        Ok(())
    });
}
