//! Looking inside a graph.

use crate::support::*;

#[test]
fn a_graph_tells_its_nodes_edges_kernels_and_arguments() {
    anywhere(|gpu| {
        let (mut x, mut y) = (gpu.a.alloc::<u32>(100)?, gpu.a.alloc::<u32>(100)?);
        let graph = gpu.a.capture(|| {
            gpu.a.zero(&mut x)?;
            gpu.a.copy(&x, &mut y)?;
            gpu.mix(&gpu.a, &mut y, &x, 7)?;
            gpu.a.launch_host_fn(|| ())
        })?;
        let (nodes, event) = (graph.nodes()?, gpu.ctx.create_event()?);
        assert_eq!(graph.edges()?, [0, 1, 2].map(|index| (nodes[index], nodes[index + 1])));
        graph.add_empty(&[])?;
        graph.add_event_record(&[], &event)?;
        graph.add_event_wait(&[], &event)?;
        graph.add_child(&[], &gpu.ctx.create_graph()?)?;
        graph.add_if(&[], graph.create_condition(0)?)?;
        use NodeKind::*;
        let kinds = graph.nodes()?.into_iter().map(|node| graph.node_kind(node).unwrap());
        assert!(kinds.eq([
            Fill,
            Copy,
            Kernel,
            HostFn,
            Empty,
            EventRecord,
            EventWait,
            Child,
            Conditional
        ]));

        let launch = graph.kernel_node(nodes[2])?;
        let [y, x] = [y, x].map(|buffer| buffer.as_ptr().as_raw().to_ne_bytes().to_vec());
        assert_eq!((launch.name.as_str(), launch.config), ("mix", threads(100)));
        assert_eq!(launch.args, Some(vec![y, x, vec![7, 0, 0, 0], vec![100, 0, 0, 0]]));
        fails(graph.kernel_node(nodes[0]), ErrorKind::InvalidInput, &["Fill node"]);
        Ok(())
    });
}

#[test]
fn another_librarys_kernel_is_read_from_the_driver() {
    anywhere(|gpu| {
        let (spin, mut time) = (gpu.library.kernel("spin")?.as_raw_function(), 5u32);
        let graph = gpu.a.capture(|| {
            let (mut args, extra) = ([(&raw mut time).cast()], std::ptr::null_mut());
            gpu.a.with_ptrs((), |()| {
                raw!(cuLaunchKernel(
                    spin,
                    2,
                    1,
                    1,
                    3,
                    1,
                    1,
                    16,
                    gpu.a.as_raw(),
                    args.as_mut_ptr(),
                    extra
                ))
            })
        })?;
        let launch = graph.kernel_node(graph.nodes()?[0])?;
        assert_eq!((launch.name.as_str(), launch.args), ("spin", Some(vec![vec![5, 0, 0, 0]])));
        assert_eq!(launch.config, LaunchConfig::new(2, 3).shared_memory(16));
        Ok(())
    });
}

#[test]
fn the_picture_names_kernels_and_boxes_bodies() {
    anywhere(|gpu| {
        let (graph, mut x) = (gpu.ctx.create_graph()?, gpu.a.alloc::<u32>(100)?);
        let fill = graph.add_fill(&[], &mut x, 1)?;
        gpu.add_mix(&graph.add_while(&[fill], graph.create_condition(0)?)?.1, &[], &x, &x, 0)?;
        let expected = r#"digraph {
node [shape=box, style=rounded, fontname=Helvetica]
n0 [label="Fill\n400 bytes"]
n1 [label="Conditional"]
subgraph cluster_n1_0_ {
label="body 0"
fontname=Helvetica
n1_0_0 [label="mix\n(2, 1, 1) x (64, 1, 1)"]
}
n1 -> n1_0_0 [style=dashed]
n0 -> n1
}
"#;
        assert_eq!(graph.to_dot()?, expected);
        Ok(())
    });
}

#[test]
fn an_argument_with_padding_is_never_read() {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Padded(u16, u64);
    anywhere(|gpu| {
        let (outs, value) = ([gpu.a.alloc::<u32>(1)?, gpu.a.alloc(1)?], Padded(0, 0));
        let kernel = gpu
            .ctx
            .load_library(
                ".version 8.0\n.target sm_75\n.address_size 64
            .visible .entry take(.param .align 8 .b8 value[16], .param .u64 out) { ret; }",
            )?
            .kernel("take")?;
        let args = |index: usize| (Arg::padded(&value), outs[index].shared_mut());
        // SAFETY: the kernel does nothing.
        let graph = unsafe {
            let graph = gpu.a.capture(|| gpu.a.launch(&kernel, threads(1), args(0)))?;
            graph.add_kernel(&graph.nodes()?, &kernel, threads(1), args(1))?;
            // It can't rule out an address among the bytes.
            graph.parallelize()?;
            graph.try_clone()?
        };
        assert_eq!(graph.edges()?.len(), 1);
        for (node, out) in graph.nodes()?.into_iter().zip(&outs) {
            let address = out.as_ptr().as_raw().to_ne_bytes().to_vec();
            assert_eq!(graph.kernel_node(node)?.args, Some(vec![vec![], address]));
        }
        Ok(())
    });
}
