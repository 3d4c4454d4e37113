//! Tensor maps.

use crate::support::*;

/// Tiles of 8 by 4 words, which is what `move_tile` moves.
fn tiled(shape: [usize; 2]) -> TensorMapOptions {
    TensorMapOptions::new(TensorElement::U32, &shape, &[8, 4])
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn the_copy_engine_moves_tiles_in_order_through_maps_that_own_their_buffers() {
    on_gpu(|gpu| {
        let kernel = gpu.ctx.load_library(FEATURES)?.kernel("move_tile")?;
        let (matrix, tile) = (gpu.a.upload(&Vec::from_iter(0..160u32))?, gpu.a.zeros::<u32>(32)?);
        let from = gpu
            .ctx
            .create_tensor_map(&tiled([12, 10]).strides(&[16]).l2_promotion(128), &matrix)?;
        let mut to = gpu.ctx.create_tensor_map(&tiled([8, 4]), &tile)?;
        let expected = |left: u32, top: u32| {
            let value = |x, y| if x < 12 && y < 10 { 1 + x + 16 * y } else { 0 };
            Vec::from_iter((0..32).map(|index| value(left + index % 8, top + index / 8)))
        };
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &matrix, 1)?;
        drop(matrix);
        // SAFETY: both maps have the kernel's tile.
        unsafe { gpu.b.launch(&kernel, threads(1), (&from, &mut to, 4, 2)) }?;
        assert_eq!(gpu.a.download(&tile)?, expected(4, 2));

        // SAFETY: as above.
        let graph = gpu
            .a
            .capture(|| unsafe { gpu.a.launch(&kernel, threads(1), (&from, &mut to, 8, 8)) })?;
        drop((from, to));
        let _in_its_place = gpu.a.zeros::<u32>(160)?;
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.b.download(&tile)?, expected(8, 8));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn the_driver_takes_what_the_rules_allow() {
    on_gpu(|gpu| {
        let (buffer, floats) = (gpu.a.alloc::<f32>(1 << 16)?, |shape: &[usize], tile: &[u32]| {
            TensorMapOptions::new(TensorElement::F32, shape, tile)
        });
        for options in [
            floats(&[1], &[4]),
            floats(&[1000], &[256]).fill_with_nan(true),
            floats(&[4; 5], &[4; 5]).steps(&[1, 2, 3, 4, 8]),
            floats(&[64, 64], &[8, 8]).swizzle(32).l2_promotion(256),
            floats(&[64, 64], &[32, 8]).swizzle(128),
            floats(&[64, 64], &[4, 1]).strides(&[4]),
        ] {
            let map = gpu.ctx.create_tensor_map(&options, &buffer.slice(4..));
            assert!(map.is_ok(), "{options:?} gives {map:?}");
        }
        Ok(())
    });
}

#[test]
fn each_broken_rule_is_named() {
    emulated(|gpu| {
        let (buffer, words) = (gpu.a.alloc::<u32>(160)?, |shape: &[usize], tile: &[u32]| {
            TensorMapOptions::new(TensorElement::U32, shape, tile)
        });
        for (options, rule) in [
            (TensorMapOptions::new(TensorElement::F16, &[8], &[8]), "F16 is not of 4 bytes"),
            (TensorMapOptions::new(TensorElement::from_raw(99), &[8], &[8]), "not of 4 bytes"),
            (tiled([16, 10]).fill_with_nan(true), "no NaN"),
            (words(&[], &[]), "0 dimensions"),
            (words(&[4; 6], &[4; 6]), "6 dimensions"),
            (tiled([16, 0]), "from 1 to 2^31"),
            (words(&[16, 10], &[8]), "needs 2 sizes"),
            (words(&[16], &[260]), "from 1 to 256"),
            (words(&[16], &[3]), "12 bytes"),
            (tiled([16, 10]).steps(&[1, 9]), "steps from 1 to 8"),
            (tiled([16, 10]).swizzle(16), "swizzle is 16"),
            (words(&[16], &[16]).swizzle(32), "more than the swizzle's 32"),
            (tiled([16, 10]).l2_promotion(1), "promotion is 1"),
            (tiled([16, 10]).strides(&[]), "needs 1 strides"),
            (tiled([15, 10]), "[60] bytes"),
            (tiled([16, 10]).strides(&[usize::MAX]), "below 2^40"),
            (TensorMapOptions::new(TensorElement::U32, &[161], &[8]), "reaches 164 elements"),
            (tiled([16, 11]), "reaches 176 elements, and the buffer has 160"),
        ] {
            fails(gpu.ctx.create_tensor_map(&options, &buffer), ErrorKind::InvalidInput, &[rule]);
        }
        fails(
            gpu.ctx.create_tensor_map(&tiled([8, 4]), &buffer.slice(1..)),
            ErrorKind::InvalidInput,
            &["byte 4"],
        );
        fails(
            gpu.ctx.create_tensor_map(&tiled([16, 10]), &buffer),
            ErrorKind::Unsupported,
            &["9.0"],
        );
        Ok(())
    });
}
