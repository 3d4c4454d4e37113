//! Clusters and other attributes: on launches, in graphs, and through updates.

use std::ptr::null_mut;

use crate::raw::{CUlaunchAttributeID as Name, *};

const BAD_CLUSTER: CUresult = CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE;
const HOPPER: &str = include_str!("../../../kernels/hopper.ptx");
const AUTO_FREE: u64 = 1;
const USE_NODE_PRIORITY: u64 = 8;

/// Each block writes its six cluster registers for x.
const REPORT: &str = ".reg .b32 %r<7>; .reg .b64 %at;
    mov.u32 %r0, %cluster_nctaid.x; mov.u32 %r1, %cluster_ctaid.x; mov.u32 %r2, %cluster_ctarank;
    mov.u32 %r3, %cluster_nctarank; mov.u32 %r4, %clusterid.x; mov.u32 %r5, %nclusterid.x;
    mov.u32 %r6, %ctaid.x; mad.wide.u32 %at, %r6, 24, %out;
    st.v2.u32 [%at], {%r0, %r1}; st.v2.u32 [%at+8], {%r2, %r3}; st.v2.u32 [%at+16], {%r4, %r5};";

/// An attribute whose value is these words.
pub fn attribute(id: Name, words: &[u32]) -> CUlaunchAttribute {
    let mut attribute = CUlaunchAttribute { id, ..Default::default() };
    unsafe { (&raw mut attribute.value).cast::<u32>().copy_from(words.as_ptr(), words.len()) };
    attribute
}

pub fn cluster(blocks: u32) -> CUlaunchAttribute {
    attribute(Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[blocks, 1, 1])
}

fn priority(value: i32) -> CUlaunchAttribute {
    attribute(Name::CU_LAUNCH_ATTRIBUTE_PRIORITY, &[value as u32])
}

pub fn cooperative() -> CUlaunchAttribute {
    attribute(Name::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &[1])
}

pub fn config(stream: CUstream, blocks: u32, attributes: &[CUlaunchAttribute]) -> CUlaunchConfig {
    CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 1,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream,
        attrs: attributes.as_ptr().cast_mut(),
        numAttrs: attributes.len() as u32,
    }
}

fn words_of<const N: usize>(gpu: &Gpu, node: CUgraphNode, id: Name) -> [u32; N] {
    let value: CUlaunchAttributeValue = asked!(gpu, cuGraphKernelNodeGetAttribute(node, id));
    unsafe { (&raw const value).cast::<[u32; N]>().read() }
}

/// The kernel that reports its cluster, and its output.
struct Reporter<'a> {
    gpu: &'a Gpu,
    library: CUlibrary,
    function: CUfunction,
    out: u64,
}

impl<'a> Reporter<'a> {
    fn new(gpu: &'a Gpu, directives: &str) -> Self {
        let text = kernel(90, REPORT).replacen(") {", &format!(") {directives} {{"), 1);
        let library = gpu.load(text.as_bytes());
        Self { gpu, library, function: gpu.function(library, c"k"), out: gpu.alloc(24 * 64) }
    }

    fn launch_with(&self, config: CUlaunchConfig) -> CUresult {
        let args: &mut [_] = args![self.out, self.out];
        status!(self.gpu, cuLaunchKernelEx(&config, self.function, args.as_mut_ptr(), null_mut()))
    }

    fn launch(&self, blocks: u32, attributes: &[CUlaunchAttribute]) -> CUresult {
        self.launch_with(config(self.gpu.a, blocks, attributes))
    }

    fn graph(&self, blocks: u32, attributes: &[CUlaunchAttribute]) -> CUgraph {
        let work = || assert_eq!(self.launch(blocks, attributes), SUCCESS);
        self.gpu.try_capture(THREAD_LOCAL, work).unwrap()
    }

    fn cluster_in_replay(&self, exec: CUgraphExec) -> u32 {
        ok!(self.gpu, cuGraphLaunch(exec, self.gpu.a));
        self.gpu.read(self.out, 1)[0]
    }

    /// Updates an executable of `old` with `new`, and destroys both.
    fn update(&self, flags: u64, old: CUgraph, new: CUgraph) -> CUgraphExecUpdateResult {
        let gpu = self.gpu;
        let exec = made!(gpu, cuGraphInstantiateWithFlags(old, flags));
        let mut info = CUgraphExecUpdateResultInfo::default();
        let read: u64 = asked!(gpu, cuGraphExecGetFlags(exec));
        assert_eq!(read, flags & !USE_NODE_PRIORITY);
        let status = status!(gpu, cuGraphExecUpdate_v2(exec, new, &mut info));
        assert_eq!(status == SUCCESS, info.result.0 == 0);
        ok!(gpu, cuGraphExecDestroy(exec));
        [old, new].into_iter().for_each(|graph| ok!(gpu, cuGraphDestroy(graph)));
        info.result
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        status!(self.gpu, cuMemFree_v2(self.out));
        status!(self.gpu, cuLibraryUnload(self.library));
    }
}

#[test]
fn a_kernel_reads_its_place_in_its_cluster() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        for (attributes, last) in
            [(&[cluster(4)][..], [4, 3, 3, 4, 2, 3]), (&[], [1, 0, 0, 1, 11, 12])]
        {
            assert_eq!(reporter.launch(12, attributes), SUCCESS);
            assert_eq!(gpu.read(reporter.out + 24 * 11, 6), last);
        }
    });
}

#[test]
fn a_cluster_divides_the_grid_and_is_portable_unless_allowed() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        let (function, wide) = (reporter.function, [cluster(16)]);
        let largest = || -> i32 {
            made!(gpu, cuOccupancyMaxPotentialClusterSize(function, &config(gpu.a, 16, &[])))
        };
        assert_eq!(
            [reporter.launch(8, &[cluster(3)]), reporter.launch(16, &wide)],
            [BAD_CLUSTER; 2]
        );
        assert_eq!(largest(), 8);
        let allowed = CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
        ok!(gpu, cuFuncSetAttribute(function, allowed, 1));
        assert_eq!(
            [reporter.launch(16, &wide), reporter.launch(32, &[cluster(32)])],
            [SUCCESS, BAD_CLUSTER]
        );
        let active: i32 =
            made!(gpu, cuOccupancyMaxActiveClusters(function, &config(gpu.a, 16, &wide)));
        assert!(largest() == 16 && active > 0);
    });
}

#[test]
fn a_kernels_directives_limit_its_launches() {
    anywhere(|gpu| {
        let fixed = Reporter::new(gpu, ".explicitcluster .reqnctapercluster 2, 1, 1");
        assert_eq!(fixed.launch(4, &[]), SUCCESS);
        assert_eq!(gpu.read(fixed.out, 1), [2]);
        let graph = fixed.graph(4, &[]);
        assert_eq!(words_of(gpu, gpu.nodes(graph)[0], cluster(0).id), [2, 1, 1]);
        ok!(gpu, cuGraphDestroy(graph));
        assert_eq!([fixed.launch(3, &[]), fixed.launch(4, &[cluster(4)])], [BAD_CLUSTER; 2]);
        for (directive, good, bad) in [(".reqntid 32", 32, 16), (".maxntid 32", 16, 33)] {
            let reporter = Reporter::new(gpu, directive);
            let launch = |threads| {
                reporter.launch_with(CUlaunchConfig { blockDimX: threads, ..config(gpu.a, 1, &[]) })
            };
            assert_eq!([launch(good), launch(bad)], [SUCCESS, INVALID_VALUE], "{directive}");
        }
    });
}

#[test]
fn a_cooperative_launch_must_fit_the_device() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        assert_eq!(reporter.launch(32, &[cooperative()]), SUCCESS);
        assert_eq!(
            reporter.launch(100_000, &[cooperative()]),
            CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
        );
    });
}

#[test]
fn blocks_meet_in_a_cluster_and_in_a_cooperative_grid() {
    anywhere(|gpu| {
        let (library, out) = (gpu.load(HOPPER.as_bytes()), gpu.alloc(4 * 9));
        let run = |name, attribute, args: &mut [_]| {
            ok!(gpu, cuMemsetD32Async(out, 0, 9, gpu.a));
            let function = gpu.function(library, name);
            ok!(
                gpu,
                cuLaunchKernelEx(
                    &config(gpu.a, 8, &[attribute]),
                    function,
                    args.as_mut_ptr(),
                    null_mut()
                )
            );
            gpu.read(out, 8)
        };
        assert_eq!(run(c"ring", cluster(4), args![out]), [1, 2, 3, 0, 5, 6, 7, 4]);
        assert_eq!(run(c"census", cooperative(), args![out + 32, out]), [8; 8]);
        ok!(gpu, cuMemFree_v2(out));
        ok!(gpu, cuLibraryUnload(library));
    });
}

#[test]
fn attributes_last_through_capture_clone_and_child() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        let hints = [
            (Name::CU_LAUNCH_ATTRIBUTE_PRIORITY, -2i32 as u32),
            (Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE, 2),
            (Name::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, 1),
            (Name::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1),
        ];
        let all: Vec<_> =
            hints.iter().map(|&(id, word)| attribute(id, &[word])).chain([cluster(2)]).collect();
        let graph = reporter.graph(4, &all);
        let (clone, parent) = (made!(gpu, cuGraphClone(graph)), made!(gpu, cuGraphCreate(0)));
        let holder = made!(gpu, cuGraphAddChildGraphNode(parent, null_mut(), 0, clone));
        let child = asked!(gpu, cuGraphChildGraphNodeGetGraph(holder));
        for node in [graph, clone, child].map(|graph| gpu.nodes(graph)[0]) {
            assert_eq!(words_of(gpu, node, cluster(0).id), [2, 1, 1]);
            hints
                .iter()
                .for_each(|&(id, word)| assert_eq!(words_of(gpu, node, id), [word], "{id:?}"));
        }
        let exec = made!(gpu, cuGraphInstantiateWithFlags(parent, 0));
        assert_eq!(reporter.cluster_in_replay(exec), 2);
        ok!(gpu, cuGraphExecDestroy(exec));
        [graph, clone, parent].into_iter().for_each(|graph| ok!(gpu, cuGraphDestroy(graph)));
    });
}

#[test]
fn a_captured_node_has_its_streams_priority_and_window() {
    anywhere(|gpu| {
        let (reporter, urgent) =
            (Reporter::new(gpu, ""), made!(gpu, cuStreamCreateWithPriority(1, -3)));
        let words =
            [reporter.out as u32, (reporter.out >> 32) as u32, 1024, 0, 0.5f32.to_bits(), 2, 1];
        let window = attribute(Name::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, &words);
        ok!(gpu, cuStreamSetAttribute(urgent, window.id, &window.value));
        ok!(gpu, cuStreamBeginCapture_v2(urgent, THREAD_LOCAL));
        assert_eq!(reporter.launch_with(config(urgent, 1, &[])), SUCCESS);
        assert_eq!(reporter.launch_with(config(urgent, 1, &[priority(-1)])), SUCCESS);
        let graph = asked!(gpu, cuStreamEndCapture(urgent));
        for (node, expected) in gpu.nodes(graph).into_iter().zip([-3i32, -1]) {
            assert_eq!(words_of(gpu, node, priority(0).id), [expected as u32]);
            assert_eq!(words_of(gpu, node, window.id), words);
            assert_eq!(words_of(gpu, node, cluster(0).id), [0; 3]);
        }
        ok!(gpu, cuGraphDestroy(graph));
        ok!(gpu, cuStreamDestroy_v2(urgent));
    });
}

#[test]
fn an_update_succeeds_and_may_keep_the_old_cluster() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        let graph = |(blocks, size): (u32, Option<u32>)| {
            reporter.graph(blocks, size.map(cluster).as_slice())
        };
        let cluster_after = |old, new, was_launched| {
            let [old, new] = [old, new].map(graph);
            let exec = made!(gpu, cuGraphInstantiateWithFlags(old, 0));
            if was_launched {
                reporter.cluster_in_replay(exec);
            }
            ok!(gpu, cuGraphExecUpdate_v2(exec, new, &mut Default::default()));
            let size = reporter.cluster_in_replay(exec);
            ok!(gpu, cuGraphExecDestroy(exec));
            [old, new].into_iter().for_each(|graph| ok!(gpu, cuGraphDestroy(graph)));
            size
        };
        // Each case is a grid and a cluster before and after, and the cluster that the kernel then sees.
        for (old, new, was_launched, seen) in [
            ((8, Some(2)), (8, Some(4)), false, 4),
            ((8, None), (16, Some(4)), false, 4),
            ((8, Some(2)), (8, None), false, 2),
            ((8, Some(2)), (16, None), false, 2),
            ((8, Some(2)), (8, Some(4)), true, 2),
            ((8, Some(2)), (16, Some(4)), true, 2),
            ((8, Some(2)), (16, None), true, 2),
            ((8, None), (16, Some(4)), true, 1),
        ] {
            assert_eq!(
                cluster_after(old, new, was_launched),
                seen,
                "{old:?} to {new:?}, {was_launched}"
            );
        }
    });
}

#[test]
fn an_update_cannot_change_cooperation_or_a_priority_that_counts() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        let update =
            |flags, new| reporter.update(flags, reporter.graph(2, &[]), reporter.graph(2, &[new]));
        let changed = CUgraphExecUpdateResult::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED;
        assert_eq!(
            [
                update(AUTO_FREE, priority(-1)),
                update(USE_NODE_PRIORITY, priority(-1)),
                update(0, cooperative())
            ],
            [CUgraphExecUpdateResult(0), changed, changed]
        );
    });
}

#[test]
fn setting_an_executables_kernel_keeps_its_cluster() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        let (graph, wanted) = (reporter.graph(4, &[]), cluster(2));
        let node = gpu.nodes(graph)[0];
        ok!(gpu, cuGraphKernelNodeSetAttribute(node, wanted.id, &wanted.value));
        let exec = made!(gpu, cuGraphInstantiateWithFlags(graph, 0));
        let params: CUDA_KERNEL_NODE_PARAMS = asked!(gpu, cuGraphKernelNodeGetParams_v2(node));
        ok!(
            gpu,
            cuGraphExecKernelNodeSetParams_v2(
                exec,
                node,
                &CUDA_KERNEL_NODE_PARAMS { gridDimX: 12, ..params }
            )
        );
        assert_eq!(reporter.cluster_in_replay(exec), 2);
        assert_eq!(gpu.read(reporter.out + 24 * 11, 6), [2, 1, 1, 2, 5, 6]);
        ok!(gpu, cuGraphExecDestroy(exec));
        ok!(gpu, cuGraphDestroy(graph));
    });
}

#[test]
fn a_programmatic_dependency_is_captured_as_an_edge_with_data() {
    anywhere(|gpu| {
        let reporter = Reporter::new(gpu, "");
        let early = attribute(Name::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
        let work = || (0..2).for_each(|_| assert_eq!(reporter.launch(1, &[early]), SUCCESS));
        let graph = gpu.try_capture(THREAD_LOCAL, work).unwrap();
        let (mut from, mut to, mut data) = (null_mut(), null_mut(), CUgraphEdgeData::default());
        ok!(gpu, cuGraphGetEdges_v2(graph, &mut from, &mut to, &mut data, &mut 1));
        assert_eq!([data.from_port, data.to_port, data.type_], [1, 0, 1]);
        assert_eq!(
            status!(gpu, cuGraphNodeGetDependencies(to, &mut null_mut(), &mut 1)),
            CUresult::CUDA_ERROR_LOSSY_QUERY
        );
        let plain = made!(gpu, cuGraphClone(graph));
        let [first, second] = gpu.nodes(plain)[..] else { panic!("the clone has two nodes") };
        ok!(gpu, cuGraphRemoveDependencies_v2(plain, &first, &second, &data, 1));
        ok!(gpu, cuGraphAddDependencies(plain, &first, &second, 1));
        assert_eq!(
            reporter.update(0, graph, plain),
            CUgraphExecUpdateResult::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED
        );
    });
}
