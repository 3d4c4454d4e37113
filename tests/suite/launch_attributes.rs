//! Clusters, cooperative launches, programmatic dependencies and priorities.

use crate::context_settings::isolated;
use crate::support::*;

const HOPPER: &str = include_str!("../../kernels/hopper.ptx");

#[test]
fn a_launch_with_a_priority_runs_eagerly_captured_and_as_a_node() {
    anywhere(|gpu| {
        let (mut out, bump) = (gpu.a.zeros::<u32>(1)?, gpu.library.kernel("bump")?);
        let config = threads(1).priority(*gpu.ctx.stream_priorities()?.start());
        gpu.launch(&gpu.b, "bump", config, (&mut out, 1u32, 1u32))?;
        let graph =
            gpu.a.capture(|| gpu.launch(&gpu.a, "bump", config, (&mut out, 10u32, 1u32)))?;
        // SAFETY: it updates one word.
        unsafe {
            graph.add_kernel(&graph.nodes()?, &bump, config, (&mut out, 100u32, 1u32))?;
            let refused = graph.add_kernel(
                &[],
                &bump,
                config.programmatic_dependency(true),
                (&mut out, 1u32, 1u32),
            );
            fails(refused, ErrorKind::Unsupported, &["only be captured"]);
        }
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [111]);
        Ok(())
    });
}

#[test]
fn an_older_device_refuses_a_cluster_and_keeps_the_graph() {
    emulated_as(Config::new().compute_capability(8, 6), |gpu| {
        let (narrow, graph) = (gpu.library.kernel("narrow")?, gpu.ctx.create_graph()?);
        let config = threads(1).cluster(1);
        fails(gpu.launch(&gpu.a, "narrow", config, ()), ErrorKind::InvalidLaunch, &["9.0"]);
        // SAFETY: it does nothing.
        fails(
            unsafe { graph.add_kernel(&[], &narrow, config, ()) },
            ErrorKind::InvalidLaunch,
            &["9.0"],
        );
        assert_eq!(graph.node_count()?, 0);
        Ok(())
    });
}

#[test]
fn blocks_of_a_cluster_share_their_memory() {
    isolated(|gpu| {
        let (ring, mut out) =
            (gpu.ctx.load_library(HOPPER)?.kernel("ring")?, gpu.a.zeros::<u32>(16)?);
        let (config, graph) = (LaunchConfig::new(8, 1), gpu.ctx.create_graph()?);
        assert_eq!(ring.max_cluster_size(config)?, 8);
        assert!(ring.max_active_clusters(config.cluster(4))? > 8);
        // SAFETY: each of up to 16 blocks writes one word.
        unsafe {
            gpu.a.launch(&ring, config.cluster(4), (&mut out,))?;
            assert_eq!(gpu.a.download(&out)?[..8], [1, 2, 3, 0, 5, 6, 7, 4]);
            fails(
                gpu.a.launch(&ring, config.cluster(3), (&mut out,)),
                ErrorKind::InvalidLaunch,
                &["whole number of clusters"],
            );
            let wide = LaunchConfig::new(16, 1).cluster(16);
            fails(
                gpu.a.launch(&ring, wide, (&mut out,)),
                ErrorKind::InvalidLaunch,
                &["NON_PORTABLE"],
            );
            ring.set_attribute(KernelAttribute::NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
            gpu.a.launch(&ring, wide, (&mut out,))?;
            assert_eq!(gpu.a.download(&out)?[14..], [15, 0]);

            let node = graph.add_kernel(&[], &ring, config.cluster(2), (&mut out,))?;
            assert_eq!(graph.kernel_node(node)?.config, config.cluster(2));
            let mut exec = graph.instantiate()?;
            fails(
                exec.set_kernel(node, &ring, config, (&mut out,)),
                ErrorKind::InvalidInput,
                &["cluster"],
            );
            exec.set_kernel(node, &ring, LaunchConfig::new(4, 1).cluster(2), (&mut out,))?;
            exec.launch(&gpu.a)?;
        }
        assert_eq!(gpu.a.download(&out)?[..5], [1, 0, 3, 2, 5]);
        Ok(())
    });
}

#[test]
fn blocks_of_a_cooperative_launch_wait_for_one_another() {
    isolated(|gpu| {
        let (census, graph) =
            (gpu.ctx.load_library(HOPPER)?.kernel("census")?, gpu.ctx.create_graph()?);
        let (mut count, mut out) = (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(100_000)?);
        let config = |blocks| LaunchConfig::new(blocks, 1).cooperative(true);
        // SAFETY: each block adds to the count and writes one word.
        unsafe {
            gpu.a.launch(&census, config(100), (&mut count, &mut out))?;
            assert_eq!(gpu.a.download(&out.slice(..100))?, [100; 100]);
            let too_many = gpu.a.launch(&census, config(100_000), (&mut count, &mut out));
            fails(too_many, ErrorKind::InvalidLaunch, &["100000 blocks", "resident at once"]);
            graph.add_kernel(&[], &census, config(50), (&mut count, &mut out))?;
        }
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&out.slice(..50))?, [150; 50]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn a_dependent_kernel_starts_early_and_parallelize_keeps_its_edge() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(HOPPER)?;
        let (invite, follow, words) =
            (library.kernel("invite")?, library.kernel("follow")?, gpu.a.alloc::<u32>(3)?);
        // SAFETY: both use 3 words, and the second waits before it reads what the first writes.
        let work = |early| unsafe {
            gpu.a.zero(&mut words.shared_mut())?;
            gpu.a.launch(&invite, threads(1), (words.shared_mut(),))?;
            gpu.a.launch(&follow, threads(1).programmatic_dependency(early), (words.shared_mut(),))
        };
        for (early, expected) in [(false, [1, 0, 0]), (true, [1, 1, 1])] {
            work(early)?;
            assert_eq!(gpu.a.download(&words)?, expected);
            let graph = gpu.a.capture(|| work(early))?;
            // SAFETY: the launches declared their buffer.
            unsafe { graph.parallelize()? };
            run_once(&graph, &gpu.a)?;
            assert_eq!((gpu.a.download(&words)?, graph.edges()?.len()), (expected.to_vec(), 2));
        }
        Ok(())
    });
}

#[test]
fn a_config_tells_what_was_set() {
    let settings = |c: LaunchConfig| {
        (
            c.get_shared_memory(),
            c.get_cluster(),
            c.get_cooperative(),
            c.get_programmatic_dependency(),
            c.get_priority(),
        )
    };
    let plain = LaunchConfig::new([4, 2, 1], 1);
    assert_eq!(settings(plain.cooperative(true)), (0, None, true, false, None));
    let full = plain.shared_memory(8).cluster(2).programmatic_dependency(true).priority(-1);
    assert_eq!(settings(full), (8, Some(Dim3::new(2, 1, 1)), false, true, Some(-1)));
}
