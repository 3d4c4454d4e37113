//! Arrays, textures and surfaces.

use crate::support::*;

fn with_features(test: impl FnOnce(&Gpu) -> Outcome) {
    on_gpu(|gpu| {
        let features = Gpu { library: gpu.ctx.load_library(FEATURES)?, ..Gpu::open(0)? };
        features.library.kernels()?;
        test(&features)
    });
}

fn array_of<T: Texel>(gpu: &Gpu, shape: &[usize], values: &[T]) -> Result<Array<T>> {
    let mut array = gpu.ctx.alloc_array(shape)?;
    gpu.a.copy_to_array(&gpu.a.upload(values)?, &mut array).map(|()| array)
}

#[test]
#[ignore = "needs a GPU"]
fn a_texture_samples_as_its_options_say() {
    with_features(|gpu| {
        let (floats, bytes) = (
            array_of(gpu, &[2, 2], &[0.0f32, 1.0, 2.0, 3.0])?,
            array_of(gpu, &[2, 1], &[0u8, 255])?,
        );
        let (plain, mut out) = (TextureOptions::new, gpu.a.zeros::<f32>(1)?);
        let beyond = |mode| plain().normalized_coordinates(true).address_mode(mode);
        for (texture, x, y, expected) in [
            (floats.create_texture(&plain())?, 1.2f32, 0.7f32, 1.0),
            (floats.create_texture(&plain())?, -5.0, 9.0, 2.0),
            (floats.create_texture(&plain().interpolate(true))?, 1.0, 1.0, 1.5),
            (floats.create_texture(&beyond(AddressMode::Border([9.0; 4])))?, 1.25, 0.25, 9.0),
            (floats.create_texture(&beyond(AddressMode::Wrap))?, 1.25, 0.75, 2.0),
            (floats.create_texture(&beyond(AddressMode::Mirror))?, 1.25, 0.75, 3.0),
            (bytes.create_texture(&plain().normalized_values(true))?, 1.5, 0.5, 1.0),
        ] {
            gpu.run(&gpu.b, "sample", (&texture, x, y, &mut out))?;
            drop(texture);
            assert_eq!(gpu.a.download(&out)?, [expected], "at {x}, {y}");
        }
        fails(
            floats.create_texture(&plain().address_mode(AddressMode::Wrap)),
            ErrorKind::InvalidInput,
            &["normalised coordinates"],
        );
        fails(
            floats.create_texture(&plain().normalized_values(true)),
            ErrorKind::InvalidInput,
            &["8 or 16 bits"],
        );
        fails(
            bytes.create_texture(&plain().interpolate(true)),
            ErrorKind::InvalidInput,
            &["interpolated"],
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_texture_over_a_buffer_follows_its_writes_and_keeps_it() {
    with_features(|gpu| {
        let (mut pixels, mut out) = (gpu.a.zeros::<[u8; 4]>(300)?, gpu.a.zeros::<[u8; 4]>(1)?);
        fails(gpu.ctx.create_texture(&pixels.slice(1..)), ErrorKind::InvalidInput, &["multiple"]);
        let too_long = gpu.ctx.create_texture(&gpu.a.alloc::<u8>((1 << 31) + 1)?);
        fails(too_long, ErrorKind::InvalidInput, &["2147483649 elements", "limit for a texture"]);
        let texture = gpu.ctx.create_texture(&pixels)?;
        Gpu::open(0)?.stall(&gpu.a)?;
        gpu.a.fill(&mut pixels.slice_mut(299..), [1, 2, 3, 4])?;
        drop(pixels);
        gpu.run(&gpu.b, "fetch", (&texture, 299, &mut out))?;
        drop(texture);
        assert_eq!(gpu.a.download(&out)?, [[1, 2, 3, 4]]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_surface_writes_a_volume_in_order_with_its_copies() {
    with_features(|gpu| {
        let (testing, mut out) = (Gpu::open(0)?, gpu.ctx.alloc_pinned::<i32>(24)?);
        let mut volume = array_of(gpu, &[4, 3, 2], &Vec::from_iter(0..24))?;
        let mut surface = volume.create_surface()?;
        testing.stall(&gpu.b)?;
        gpu.launch(&gpu.b, "double_volume", LaunchConfig::new(1, (4, 3, 2)), (&mut surface,))?;
        drop(surface);
        gpu.a.copy_from_array(&volume, &mut out)?;
        fails(
            gpu.a.copy_to_array(&out.slice(1..), &mut volume),
            ErrorKind::InvalidInput,
            &["23", "24"],
        );
        drop(volume);
        assert_eq!(out.read()?[..], Vec::from_iter((0..48).step_by(2)));

        let (line, mut pairs) = (array_of(gpu, &[2], &[[1u16, 2], [3, 4]])?, gpu.a.alloc(2)?);
        gpu.b.copy_from_array(&line, &mut pairs)?;
        assert_eq!(gpu.a.download(&pairs)?, [[1, 2], [3, 4]]);
        fails(gpu.ctx.alloc_array::<u8>(&[1 << 24, 2]), ErrorKind::InvalidInput, &["as large as"]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn captured_built_and_updated_graphs_own_their_textures() {
    with_features(|gpu| {
        let texture_of =
            |value: f32| array_of(gpu, &[1, 1], &[value])?.create_texture(&TextureOptions::new());
        let (out, sample, graph) =
            (gpu.a.zeros::<f32>(3)?, gpu.library.kernel("sample")?, gpu.ctx.create_graph()?);
        let at = |index: usize| out.slice(index..=index).shared_mut();
        let first = texture_of(1.0)?;
        let captured = gpu.a.capture(|| gpu.run(&gpu.a, "sample", (&first, 0f32, 0f32, at(0))))?;
        drop(first);
        // SAFETY: the kernel reads the texture and writes one float.
        let (mut built, mut updated) = unsafe {
            let node = graph.add_kernel(
                &[],
                &sample,
                threads(1),
                (&texture_of(2.0)?, 0f32, 0f32, at(1)),
            )?;
            let mut updated = graph.instantiate()?;
            updated.set_kernel(
                node,
                &sample,
                threads(1),
                (&texture_of(3.0)?, 0f32, 0f32, at(2)),
            )?;
            (graph.instantiate()?, updated)
        };
        drop(graph);
        gpu.ctx.synchronize()?;
        let _in_their_place = [texture_of(9.0)?, texture_of(9.0)?, texture_of(9.0)?];
        run_once(&captured, &gpu.a)?;
        replay(&mut built, &gpu.b)?;
        replay(&mut updated, &gpu.b)?;
        drop((captured, built, updated));
        assert_eq!(gpu.a.download(&out)?, [1.0, 2.0, 3.0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn array_copies_are_captured() {
    on_gpu(|gpu| {
        let (mut array, mut out) = (gpu.ctx.alloc_array::<u32>(&[2, 2])?, gpu.a.zeros::<u32>(4)?);
        let graph = gpu.a.capture(|| {
            gpu.a.copy_to_array(&gpu.a.upload(&[1, 2, 3, 4])?, &mut array)?;
            gpu.a.copy_from_array(&array, &mut out)
        })?;
        drop(array);
        run_once(&graph, &gpu.b)?;
        assert_eq!(gpu.a.download(&out)?, [1, 2, 3, 4]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn each_can_be_dropped_during_a_capture() {
    on_gpu(|gpu| {
        check_drops_in_capture(gpu, || {
            let array = gpu.ctx.alloc_array::<f32>(&[8, 8])?;
            Ok((array.create_texture(&TextureOptions::new())?, array.create_surface()?, array))
        })
    });
}

#[test]
fn a_side_that_the_driver_would_cut_to_32_bits_is_refused_with_the_limit() {
    anywhere(|gpu| {
        let huge = (1 << 32) + 4;
        for shape in [&[huge][..], &[huge, 2], &[2, huge], &[2, 2, huge]] {
            let words = [&format!("{shape:?}"), "the limit is ["];
            fails(gpu.ctx.alloc_array::<u8>(shape), ErrorKind::InvalidInput, &words);
        }
        Ok(())
    });
}

#[test]
fn a_bad_shape_and_a_device_without_textures_are_refused() {
    emulated(|gpu| {
        for shape in [&[][..], &[4, 0], &[1; 4]] {
            fails(gpu.ctx.alloc_array::<u8>(shape), ErrorKind::InvalidInput, &["1 to 3 sizes"]);
        }
        fails(
            gpu.ctx.alloc_array::<u32>(&[usize::MAX; 2]),
            ErrorKind::InvalidInput,
            &["more bytes"],
        );
        fails(gpu.ctx.alloc_array::<u8>(&[4]), ErrorKind::Unsupported, &["cuArray3DCreate"]);
        fails(
            gpu.ctx.create_texture(&gpu.a.alloc::<u8>(4)?),
            ErrorKind::Unsupported,
            &["no textures"],
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn another_librarys_array_is_borrowed_or_taken_over() {
    on_gpu(|gpu| {
        let (_current, mut raw) = (gpu.ctx.enter()?, sys::CUarray::default());
        let (format, mut out) =
            (sys::CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32, gpu.a.zeros::<u32>(2)?);
        let description =
            sys::CUDA_ARRAY_DESCRIPTOR { Width: 2, Height: 1, Format: format, NumChannels: 1 };
        raw!(cuArrayCreate_v2(&mut raw, &description));
        // SAFETY: it has that shape and format, and one stream orders its uses.
        let (owned, mut borrowed) = unsafe {
            (Array::from_raw(&gpu.ctx, raw, &[2, 1]), Array::borrow_raw(&gpu.ctx, raw, &[2, 1]))
        };
        gpu.a.copy_to_array(&gpu.a.upload(&[5u32, 6])?, &mut borrowed)?;
        drop(borrowed);
        gpu.a.copy_from_array(&owned, &mut out)?;
        assert_eq!(gpu.a.download(&out)?, [5, 6]);
        Ok(())
    });
}
