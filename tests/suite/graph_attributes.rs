//! Launch attributes through capture, `instantiate`, `update` and `set_kernel`.

use crate::support::*;

/// Each kernel writes `100 * tag + blocks in its cluster`. Two have their cluster in their code.
pub fn ptx() -> String {
    let kernel = |(name, directive)| {
        format!(
            ".visible .entry {name}(.param .u64 out, .param .u32 tag) {directive} {{
                .reg .u64 at; .reg .u32 size, word;
                ld.param.u64 at, [out]; ld.param.u32 word, [tag]; mov.u32 size, %cluster_nctarank;
                mad.lo.u32 word, word, 100, size; atom.global.exch.b32 word, [at], word; ret;
            }}\n"
        )
    };
    let kernels = [
        ("any", ""),
        ("other", ""),
        ("two", ".explicitcluster .reqnctapercluster 2, 1, 1"),
        ("four", ".explicitcluster .reqnctapercluster 4, 1, 1"),
    ];
    format!(".version 8.0\n.target sm_90\n.address_size 64\n{}", kernels.map(kernel).concat())
}

/// A kernel, its launch, and the cluster size that it must then see.
#[derive(Clone, Copy, Debug)]
struct Shape(&'static str, LaunchConfig, u32);

fn shapes() -> Vec<Shape> {
    let with_grid = |grid| {
        let config = LaunchConfig::new(grid, 1);
        [
            Shape("any", config, 1),
            Shape("any", config.cluster(2), 2),
            Shape("other", config.cluster(4), 4),
            Shape("two", config, 2),
            Shape("four", config, 4),
        ]
    };
    [with_grid(8), with_grid(16)].concat()
}

#[derive(Clone, Copy, Debug)]
enum Maker {
    Capture,
    Builder,
    Child,
    OtherLibrary,
}

struct Rig<'a> {
    gpu: &'a Gpu,
    library: Library,
    out: DeviceSlice<u32>,
}

impl<'a> Rig<'a> {
    fn new(gpu: &'a Gpu) -> Result<Self> {
        Ok(Self { gpu, library: gpu.ctx.load_library(ptx())?, out: gpu.a.zeros(2)? })
    }

    fn launch(&self, stream: &Stream, shape: Shape, word: usize, tag: u32) -> Result<()> {
        let args = (self.out.slice(word..=word).shared_mut(), tag);
        // SAFETY: the kernel writes one word.
        unsafe { stream.launch(&self.library.kernel(shape.0)?, shape.1, args) }
    }

    fn graph(&self, maker: Maker, shape: Shape, tag: u32) -> Result<Graph> {
        let (Gpu { ctx, a, .. }, kernel) = (self.gpu, self.library.kernel(shape.0)?);
        let graph = ctx.create_graph()?;
        match maker {
            Maker::Capture => return a.capture(|| self.launch(a, shape, 0, tag)),
            Maker::OtherLibrary => {
                let launch = |out| raw_launch(a, &kernel, shape.1, out, tag);
                return a.capture(|| a.with_ptrs(self.out.shared_mut(), launch));
            }
            // SAFETY: the kernel writes one word.
            Maker::Builder => unsafe {
                graph.add_kernel(&[], &kernel, shape.1, (self.out.shared_mut(), tag))?
            },
            Maker::Child => graph.add_child(&[], &self.graph(Maker::Capture, shape, tag)?)?,
        };
        Ok(graph)
    }

    fn set(&self, exec: &mut GraphExec, node: Node, shape: Shape, tag: u32) -> Result<()> {
        let args = (self.out.shared_mut(), tag);
        // SAFETY: the kernel writes one word.
        unsafe { exec.set_kernel(node, &self.library.kernel(shape.0)?, shape.1, args) }
    }

    fn results(&self, exec: &mut GraphExec) -> Result<Vec<u32>> {
        self.gpu.a.zero(&mut self.out.shared_mut())?;
        replay(exec, &self.gpu.a)?;
        self.gpu.a.download(&self.out)
    }

    /// Two branches that the driver can tell apart only by the order in which they are joined.
    fn branches(&self, shapes: [Shape; 2], joins: [usize; 2], tag: u32) -> Result<Graph> {
        let streams = [self.gpu.b.clone(), self.gpu.ctx.create_stream()?];
        self.gpu.a.capture(|| {
            streams.iter().try_for_each(|stream| stream.wait_for_stream(&self.gpu.a))?;
            (0..2).try_for_each(|word| self.launch(&streams[word], shapes[word], word, tag))?;
            joins.into_iter().try_for_each(|index| self.gpu.a.wait_for_stream(&streams[index]))
        })
    }
}

fn raw_launch(
    stream: &Stream,
    kernel: &Kernel,
    config: LaunchConfig,
    mut out: DevicePtr<u32>,
    mut tag: u32,
) {
    launch_as_other_code(
        stream,
        kernel,
        config,
        &mut [(&raw mut out).cast(), (&raw mut tag).cast()],
    );
}

fn pairs() -> impl Iterator<Item = (Shape, Shape)> {
    shapes().into_iter().take(5).flat_map(|old| shapes().into_iter().map(move |new| (old, new)))
}

#[test]
fn an_update_runs_the_new_graphs_cluster() {
    anywhere(|gpu| {
        let rig = Rig::new(gpu)?;
        for maker in [Maker::Capture, Maker::Builder, Maker::Child, Maker::OtherLibrary] {
            for (old, new) in pairs() {
                let mut exec = rig.graph(maker, old, 1)?.instantiate()?;
                assert_eq!(rig.results(&mut exec)?[0], 100 + old.2);
                for (shape, tag) in [(new, 2), (old, 3)] {
                    exec.update(&rig.graph(maker, shape, tag)?)?;
                    let found = rig.results(&mut exec)?[0];
                    assert_eq!(found, 100 * tag + shape.2, "{maker:?} {old:?} {new:?}");
                }
            }
        }
        Ok(())
    });
}

#[test]
fn set_kernel_runs_the_cluster_that_was_asked_for_or_is_refused() {
    anywhere(|gpu| {
        let rig = Rig::new(gpu)?;
        for maker in [Maker::Capture, Maker::Builder, Maker::OtherLibrary] {
            for ((old, new), is_updated) in pairs().flat_map(|pair| [(pair, false), (pair, true)]) {
                let graph = rig.graph(maker, old, 1)?;
                let (mut exec, node) = (graph.instantiate()?, graph.nodes()?[0]);
                let mut expected = rig.results(&mut exec)?[0];
                if is_updated {
                    exec.update(&rig.graph(maker, new, 1)?)?;
                    expected = 100 + new.2;
                }
                for (shape, tag) in [(new, 2), (old, 3), (new, 4)] {
                    let case = format!("{maker:?} {old:?} {new:?} {is_updated} {tag}");
                    match rig.set(&mut exec, node, shape, tag) {
                        Ok(()) => expected = 100 * tag + shape.2,
                        Err(error) => {
                            assert!(error.to_string().contains("cluster"), "{case}: {error}");
                            assert!(!is_updated || tag > 2, "{case}: {error}");
                        }
                    }
                    assert_eq!(rig.results(&mut exec)?[0], expected, "{case}");
                }
                exec.update(&rig.graph(maker, old, 5)?)?;
                assert_eq!(rig.results(&mut exec)?[0], 500 + old.2, "{maker:?} {old:?} {new:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn branches_keep_their_own_clusters_in_whichever_order_they_are_joined() {
    anywhere(|gpu| {
        let (rig, all) = (Rig::new(gpu)?, shapes());
        let mut exec = rig.branches([all[0], all[1]], [0, 1], 1)?.instantiate()?;
        for (joins, tag) in [([1, 0], 2), ([0, 1], 3)] {
            exec.update(&rig.branches([all[0], all[1]], joins, tag)?)?;
            assert_eq!(rig.results(&mut exec)?, [100 * tag + 1, 100 * tag + 2]);
        }
        Ok(())
    });
}

#[test]
fn a_new_cluster_keeps_names_switches_and_the_order_of_launches() {
    anywhere(|gpu| {
        let (rig, all, log) =
            (Rig::new(gpu)?, shapes(), std::sync::Arc::new(std::sync::Mutex::new(Vec::new())));
        let capture = |shape, tag| {
            let log = log.clone();
            gpu.a.capture(|| {
                gpu.run(&gpu.a, "spin", (if tag == 1 { 60_000u32 } else { 0 },))?;
                gpu.a.launch_host_fn(move || log.lock().unwrap().push(tag))?;
                (0..2).try_for_each(|word| rig.launch(&gpu.a, shape, word, tag))
            })
        };
        let graph = capture(all[1], 1)?;
        let (mut exec, nodes) = (graph.instantiate()?, graph.nodes()?);
        drop(graph);
        exec.set_enabled(nodes[3], false)?;
        replay(&mut exec, &gpu.b)?;
        exec.update(&capture(all[7], 2)?)?;
        assert_eq!(rig.results(&mut exec)?, [204, 0]);
        exec.set_enabled(nodes[3], true)?;
        rig.set(&mut exec, nodes[2], all[2], 3)?;
        assert_eq!(rig.results(&mut exec)?, [304, 204]);
        assert_eq!(*log.lock().unwrap(), [1, 2, 2]);
        Ok(())
    });
}

#[test]
fn a_new_cluster_is_refused_once_other_code_has_the_handle() {
    anywhere(|gpu| {
        let (rig, all) = (Rig::new(gpu)?, shapes());
        let mut exec = rig.graph(Maker::Capture, all[1], 1)?.instantiate()?;
        let (handle, wider) = (exec.as_raw(), rig.graph(Maker::OtherLibrary, all[7], 2)?);
        let error = fails(exec.update(&wider), ErrorKind::UpdateRefused, &["cluster", "node 0"]);
        assert_eq!((error.node(), rig.results(&mut exec)?[0]), (Some(wider.nodes()?[0]), 102));
        let longer = rig.branches([all[7]; 2], [0, 1], 2)?;
        fails(exec.update(&longer), ErrorKind::UpdateRefused, &["nodes or edges differ"]);
        exec.update(&rig.graph(Maker::Capture, all[6], 3)?)?;
        assert_eq!((exec.as_raw(), rig.results(&mut exec)?[0]), (handle, 302));
        Ok(())
    });
}

#[test]
fn a_refused_update_changes_none_of_the_nodes_around_the_culprit() {
    anywhere(|gpu| {
        let (rig, plain) = (Rig::new(gpu)?, shapes()[0]);
        let middles: [&dyn Fn() -> Result<()>; 4] = [
            &|| gpu.launch(&gpu.a, "narrow", threads(1), ()),
            &|| gpu.launch(&gpu.a, "narrow", threads(1).cooperative(true), ()),
            &|| gpu.launch(&gpu.a, "narrow", threads(1).programmatic_dependency(true), ()),
            &|| gpu.a.launch_host_fn(|| ()),
        ];
        let capture = |middle: &dyn Fn() -> Result<()>, tag| {
            gpu.a.capture(|| {
                rig.launch(&gpu.a, plain, 0, tag)?;
                middle()?;
                rig.launch(&gpu.a, plain, 1, tag)
            })
        };
        let mut exec = capture(middles[0], 1)?.instantiate()?;
        for middle in &middles[1..] {
            fails(exec.update(&capture(middle, 2)?), ErrorKind::UpdateRefused, &[]);
            assert_eq!(rig.results(&mut exec)?, [101, 101]);
        }
        Ok(())
    });
}

#[test]
fn kernel_node_gives_the_drivers_attributes_for_any_librarys_node() {
    anywhere(|gpu| {
        let (rig, shape) = (Rig::new(gpu)?, shapes()[1]);
        for maker in [Maker::Capture, Maker::Builder, Maker::OtherLibrary] {
            let graph = rig.graph(maker, shape, 1)?;
            let node = graph.nodes()?[0];
            assert_eq!(graph.kernel_node(node)?.config, shape.1);
            let mut value = sys::CUlaunchAttributeValue::default();
            value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: 4, y: 1, z: 1 };
            let (id, _current) =
                (sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, gpu.ctx.enter()?);
            raw!(cuGraphKernelNodeSetAttribute(node.as_raw(), id, &value));
            assert_eq!(graph.kernel_node(node)?.config, shape.1.cluster(4));
        }
        Ok(())
    });
}

#[test]
fn a_node_that_starts_early_takes_only_kernels_that_expect_to() {
    anywhere(|gpu| {
        let (rig, Shape(_, config, _)) = (Rig::new(gpu)?, shapes()[0]);
        let early = config.programmatic_dependency(true);
        let graph = gpu.a.capture(|| {
            rig.launch(&gpu.a, Shape("any", config, 1), 1, 1)?;
            rig.launch(&gpu.a, Shape("any", early, 1), 0, 1)
        })?;
        let (mut exec, nodes) = (graph.instantiate()?, graph.nodes()?);
        let mut set = |node, name, config| rig.set(&mut exec, node, Shape(name, config, 1), 2);
        fails(
            set(nodes[1], "other", config),
            ErrorKind::InvalidInput,
            &["programmatic dependency"],
        );
        fails(set(nodes[0], "any", early), ErrorKind::Unsupported, &["only be captured"]);
        set(nodes[1], "any", config)?;
        set(nodes[1], "other", early)?;
        assert_eq!(rig.results(&mut exec)?, [201, 101]);
        Ok(())
    });
}

/// The driver does not report the flag, but only with it does it refuse a change of priority.
fn uses_node_priorities(rig: &Rig<'_>, maker: Maker, exec: GraphExec) -> Result<bool> {
    let other = rig.graph(maker, Shape("any", LaunchConfig::new(8, 1).priority(-3), 1), 1)?;
    let (driver, _current) = (sys::driver().unwrap(), rig.gpu.ctx.enter()?);
    // SAFETY: both are live, and the executable is never launched again.
    let status = unsafe {
        driver.cuGraphExecUpdate_v2(exec.as_raw(), other.as_raw(), &mut Default::default())
    };
    Ok(status == CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)
}

#[test]
fn priorities_reach_the_executable_and_can_change_in_an_update() {
    anywhere(|gpu| {
        let (rig, plain) = (Rig::new(gpu)?, shapes()[0]);
        let with = |priority| Shape("any", plain.1.priority(priority), 1);
        for maker in [Maker::Capture, Maker::Builder, Maker::Child] {
            for (old, new) in [(0, 0), (0, -1), (-1, 0), (-1, -2), (-2, -2)] {
                let graph = rig.graph(maker, with(old), 1)?;
                assert_eq!(uses_node_priorities(&rig, maker, graph.instantiate()?)?, old != 0);
                let mut exec = graph.instantiate()?;
                exec.update(&rig.graph(maker, with(new), 2)?)?;
                assert_eq!(rig.results(&mut exec)?[0], 201);
                assert_eq!(
                    uses_node_priorities(&rig, maker, exec)?,
                    new != 0,
                    "{maker:?} {old} {new}"
                );
            }
        }
        let urgent = gpu.ctx.create_stream_with(&StreamOptions::new().priority(-1))?;
        let graph = urgent.capture(|| rig.launch(&urgent, plain, 0, 1))?;
        assert!(uses_node_priorities(&rig, Maker::Capture, graph.instantiate()?)?);
        Ok(())
    });
}

/// Blocks take tickets as they start. The long kernel's blocks wait, so many of them are left queued.
const TICKETS: &str = ".version 8.0\n.target sm_75\n.address_size 64
.visible .entry take(.param .u64 counter, .param .u64 last, .param .u32 naps) {
    .reg .u64 a, b; .reg .u32 n, t; .reg .pred p;
    ld.param.u64 a, [counter]; ld.param.u64 b, [last]; ld.param.u32 n, [naps];
    mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;
    @p atom.global.add.u32 t, [a], 1; @p red.global.max.u32 [b], t;
    nap: nanosleep.u32 50000; sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra nap;
    ret;
}";

#[test]
#[ignore = "needs a GPU"]
fn urgent_kernels_overtake_a_long_one_in_a_replay_too() {
    anywhere(|gpu| {
        let (take, words) =
            (gpu.ctx.load_library(TICKETS)?.kernel("take")?, gpu.a.alloc::<u32>(3)?);
        let launch = |stream: &Stream, config, word: usize| {
            let (counter, last) = (words.as_ptr(), words.as_ptr().wrapping_add(word));
            // SAFETY: the kernel updates two words atomically, and `work` keeps them in order.
            unsafe { stream.launch(&take, config, (counter, last, 2u32)) }
        };
        let work = || {
            gpu.a.zero(&mut words.shared_mut())?;
            gpu.b.wait_for_stream(&gpu.a)?;
            launch(&gpu.a, LaunchConfig::new(40_000, 1024), 1)?;
            (0..5).try_for_each(|_| launch(&gpu.b, LaunchConfig::new(64, 1024).priority(-1), 2))?;
            gpu.a.wait_for_stream(&gpu.b)
        };
        run_once(&gpu.a.capture(work)?, &gpu.a)?;
        let [_, long, urgent] = gpu.a.download(&words)?[..] else { unreachable!() };
        assert!(
            urgent < long,
            "the last urgent block started as number {urgent}, the last other as {long}"
        );
        Ok(())
    });
}
