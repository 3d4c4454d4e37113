//! What a launch checks, and what arrives.

use bytemuck::{Pod, Zeroable};

use crate::support::*;

#[test]
fn the_wrong_number_size_or_class_of_arguments_is_refused() {
    anywhere(|gpu| {
        let (saxpy, x) = (gpu.ctx.load_library(VECTOR)?.kernel("saxpy")?, gpu.a.upload(&[1f32])?);
        macro_rules! refused {
            ($args:expr, $($words:literal),*) => {
                // SAFETY: it never reaches the device.
                let result = unsafe { gpu.a.launch(&saxpy, threads(1), $args) };
                fails(result, ErrorKind::ArgumentMismatch, &["\"saxpy\"", $($words),*]);
            };
        }
        refused!((2f32, &x, x.shared_mut()), "takes 4", "got 3");
        refused!((2f32, &x, x.shared_mut(), 1u32, 1u32), "takes 4", "got 5");
        refused!(
            (2f32, &x, x.shared_mut(), 1f64),
            "argument 3",
            "is a float (8 bytes)",
            "takes an integer (4 bytes)"
        );
        refused!((2f32, &x, x.shared_mut(), 1usize), "argument 3", "an integer (8 bytes)");
        refused!(
            (2i32, &x, x.shared_mut(), 1u32),
            "argument 0",
            "is an integer (4 bytes)",
            "takes a float (4 bytes)"
        );
        refused!((2f32, &x, x.shared_mut(), 1f32), "argument 3");
        refused!((&x, &x, x.shared_mut(), 1u32), "argument 0", "a pointer");
        refused!((2f32, 1f64, x.shared_mut(), 1u32), "argument 1", "integer or pointer");
        refused!(Args::new().push(2f32).push(&x), "got 2");
        fails(
            gpu.launch(&gpu.a, "spin", LaunchConfig::for_elements(0), ()),
            ErrorKind::ArgumentMismatch,
            &[],
        );
        assert_eq!(gpu.a.download(&x)?, [1.0]);

        // SAFETY: these are the bits of a float, and the kernel updates one element.
        unsafe {
            gpu.a.launch_unchecked(
                &saxpy,
                threads(1),
                (2f32.to_bits(), &x, x.shared_mut(), 1u32),
            )?
        };
        assert_eq!(gpu.a.download(&x)?, [3.0]);
        Ok(())
    });
}

#[test]
fn bytes_and_aligned_and_padded_structs_arrive_intact() {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(16))]
    struct Aligned16([u32; 4]);
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(64))]
    struct Aligned64([u32; 16]);
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Padded(u8, f64);

    anywhere(|gpu| {
        let (mut out, wide) =
            (gpu.a.zeros::<u32>(7)?, Aligned64(std::array::from_fn(|i| 100 + i as u32)));
        gpu.run(
            &gpu.a,
            "by_value",
            (200u8, Aligned16([1, 2, 3, 4]), wide, Arg::padded(&Padded(5, 6.0)), &mut out),
        )?;
        assert_eq!(gpu.a.download(&out)?, [200, 1, 4, 100, 115, 5, 6]);

        let (seven, mut out) =
            (gpu.ctx.load_library(IMAGES)?.kernel("seven")?, gpu.a.zeros::<f32>(6)?);
        let args =
            (1i8, 2f64, -3i16, Aligned16([0, 0, 0, 4]), Arg::bytes(&[0, 0, 5]), &mut out, true);
        // SAFETY: the kernel writes six floats.
        unsafe { gpu.a.launch(&seven, threads(1), args)? };
        assert_eq!(gpu.a.download(&out)?, [1.0, 2.0, -3.0, 4.0, 5.0, 1.0]);
        Ok(())
    });
}

#[test]
fn a_struct_of_8000_bytes_arrives_intact() {
    // PTX 8.1 is the first to allow more than 4 KiB of parameters.
    const COPY_WORD: &str = ".version 8.1\n.target sm_75\n.address_size 64
        .visible .entry copy_word(.param .align 4 .b8 words[8000], .param .u64 out) {
            .reg .b32 %word; .reg .b64 %from, %to;
            mov.u32 %word, %ctaid.x; mov.b64 %from, words; ld.param.u64 %to, [out];
            mad.wide.u32 %from, %word, 4, %from; mad.wide.u32 %to, %word, 4, %to;
            ld.param.u32 %word, [%from]; st.u32 [%to], %word; ret;
        }";
    anywhere(|gpu| {
        let (kernel, mut out) =
            (gpu.ctx.load_library(COPY_WORD)?.kernel("copy_word")?, gpu.a.zeros::<u32>(2000)?);
        let words: [u32; 2000] = std::array::from_fn(|i| (i * i) as u32);
        // SAFETY: each block copies one of 2000 words.
        unsafe { gpu.a.launch(&kernel, LaunchConfig::new(2000, 1), (words, &mut out))? };
        assert_eq!(gpu.a.download(&out)?, words);
        Ok(())
    });
}

#[test]
fn lists_built_at_run_time_work_like_tuples() {
    struct Tensor(DeviceSlice<u32>);
    impl KernelArg for &Tensor {
        fn as_arg(&self) -> Arg<'_> {
            Arg::reading(&self.0)
        }
    }
    anywhere(|gpu| {
        let (mut out, input) = (gpu.a.zeros::<u32>(1)?, Tensor(gpu.b.upload(&[1u32])?));
        let mut args = Args::new();
        args.push(&mut out).push(&input).extend([0u32, 1]);
        gpu.run(&gpu.a, "mix", &args)?;
        gpu.run(&gpu.a, "mix", args)?;
        gpu.run(&gpu.a, "mix", &[&out.shared_mut() as &dyn KernelArg, &&input, &0u32, &1u32][..])?;
        gpu.run(
            &gpu.a,
            "mix",
            &[Arg::writing(&mut out), Arg::reading(&input.0), 0u32.as_arg(), 1u32.as_arg()][..],
        )?;
        assert_eq!(gpu.a.download(&out)?, [40]);
        Ok(())
    });
}

#[test]
fn null_optional_and_nested_pointers() {
    anywhere(|gpu| {
        let (mut out, input) = (gpu.a.zeros::<u32>(4)?, gpu.b.upload(&[1u32, 2, 3])?);
        let (some, none) = (Some(&input), None::<&DeviceSlice<u32>>);
        for (pointer, flag) in [Arg::null(), Arg::optional(&none), Arg::optional(&some)]
            .into_iter()
            .zip(out.chunks_mut(1))
        {
            gpu.run(&gpu.a, "is_null", (pointer, flag))?;
        }
        gpu.a.with_ptrs(&input, |_| {
            gpu.run(&gpu.a, "sum_span", (input.as_span(), out.slice_mut(3..)))
        })??;
        assert_eq!(gpu.a.download(&out)?, [1, 1, 0, 6]);
        Ok(())
    });
}

#[test]
fn a_grid_in_three_dimensions_reaches_every_element() {
    anywhere(|gpu| {
        let mut out = gpu.a.zeros::<u32>(2 * 3 * 4 * 5 * 2)?;
        gpu.launch(&gpu.a, "positions", LaunchConfig::new((2, 3, 4), (5, 2)), (&mut out,))?;
        assert!(gpu.a.download(&out)?.into_iter().eq(0..240));
        Ok(())
    });
}

#[test]
fn a_launch_beyond_a_limit_names_it() {
    anywhere(|gpu| {
        let refused = |name, config, words: &[&str]| {
            fails(gpu.launch(&gpu.a, name, config, ()), ErrorKind::InvalidLaunch, words)
        };
        let error = refused(
            "stop",
            LaunchConfig::new(1, 2048),
            &["\"stop\"", "2048 threads", "limit is 1024"],
        );
        assert_eq!(error.driver_log().is_some(), driver_version()? >= Version::new(12, 9));
        refused("narrow", LaunchConfig::new(1, 128), &["limit is 64", "launch bounds"]);
        refused("stop", LaunchConfig::new(1, (1, 1, 128)), &["limit in z is 64"]);
        refused("stop", LaunchConfig::new(1, (u32::MAX, u32::MAX, u32::MAX)), &["limit is 1024"]);
        refused("stop", LaunchConfig::new(1, 0), &["no threads"]);
        refused("stop", LaunchConfig::new((1, 70_000), 1), &["limit in y is 65535"]);
        refused("stop", LaunchConfig::for_elements((1 << 40) + 256), &["limit in x is 2147483647"]);
        refused(
            "stop",
            LaunchConfig::new(1, 1).shared_memory((1 << 32) + 16),
            &["4294967312 bytes"],
        );
        Ok(gpu.a.synchronize()?)
    });
}

#[test]
fn much_shared_memory_needs_the_opt_in_that_the_error_names() {
    anywhere(|gpu| {
        let (kernel, mut out) = (gpu.library.kernel("through_shared")?, gpu.a.zeros::<u32>(1)?);
        let mut launch = || {
            gpu.launch(
                &gpu.a,
                "through_shared",
                LaunchConfig::new(1, 2).shared_memory(64 << 10),
                (&mut out, 16_384u32),
            )
        };
        fails(
            launch(),
            ErrorKind::InvalidLaunch,
            &["65536 bytes", "limit is 49152", "set_max_dynamic_shared_memory"],
        );
        fails(
            kernel.set_max_dynamic_shared_memory(1 << 40),
            ErrorKind::InvalidInput,
            &["a block can have"],
        );
        kernel.set_max_dynamic_shared_memory(64 << 10)?;
        launch()?;
        assert_eq!(gpu.a.download(&out)?, [16_384]);
        Ok(())
    });
}

#[test]
fn a_list_of_any_length_keeps_and_drops_arguments_of_any_size() {
    struct Counted<const N: usize>(
        [u32; N],
        #[allow(dead_code, reason = "it is only held")] std::rc::Rc<()>,
    );

    impl<const N: usize> KernelArg for Counted<N> {
        fn as_arg(&self) -> Arg<'_> {
            self.0[N - 1].as_arg()
        }
    }

    anywhere(|gpu| {
        const COUNT: usize = 40;
        let params: String = (0..COUNT).map(|index| format!(", .param .u32 p{index}")).collect();
        let stores: String = (0..COUNT)
            .map(|index| format!("ld.param.u32 v, [p{index}]; st.u32 [to + {}], v;\n", 4 * index))
            .collect();
        let ptx = format!(
            ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry spread(.param .u64 out{params}) {{\n\
             .reg .u64 to; .reg .u32 v; ld.param.u64 to, [out];\n{stores} ret; }}"
        );
        let (kernel, mut out, alive) = (
            gpu.ctx.load_library(ptx)?.kernel("spread")?,
            gpu.a.zeros::<u32>(COUNT)?,
            std::rc::Rc::new(()),
        );
        let mut args = Args::new();
        args.push(&mut out);
        for value in (0..COUNT as u32).step_by(2) {
            args.push(Counted([value], alive.clone()))
                .push(Counted([value + 1; 50], alive.clone()));
        }
        // SAFETY: the kernel writes one word for each value.
        unsafe { gpu.a.launch(&kernel, threads(1), args) }?;
        assert_eq!(
            (gpu.a.download(&out)?, std::rc::Rc::strong_count(&alive)),
            (Vec::from_iter(0..COUNT as u32), 1)
        );
        Ok(())
    });
}
