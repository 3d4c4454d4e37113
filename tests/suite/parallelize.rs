//! Rewriting a graph's edges to its true dependencies.

use std::collections::HashMap;

use crate::support::*;

const LANES: usize = 16;

fn parallelize(graph: &Graph) -> Result<()> {
    // SAFETY: the test kernels touch only their arguments.
    unsafe { graph.parallelize() }
}

/// The edges of the rewritten capture, by the positions of their nodes.
fn true_edges(gpu: &Gpu, work: impl FnOnce() -> Result<()>) -> Result<Vec<(usize, usize)>> {
    let graph = gpu.a.capture(work)?;
    let nodes = graph.nodes()?;
    parallelize(&graph)?;
    let positions: HashMap<Node, usize> = nodes.into_iter().zip(0..).collect();
    let mut edges: Vec<_> =
        graph.edges()?.iter().map(|(a, b)| (positions[a], positions[b])).collect();
    edges.sort_unstable();
    Ok(edges)
}

#[test]
fn reads_and_disjoint_views_are_independent_and_conflicts_are_not() {
    anywhere(|gpu| {
        let (mut slab, mut weights) = (gpu.a.alloc::<u32>(8)?, gpu.a.alloc::<u32>(4)?);
        let edges = true_edges(gpu, || {
            gpu.a.fill(&mut weights, 1)?;
            gpu.mix(&gpu.a, &mut slab.slice_mut(..4), &weights, 0)?;
            gpu.mix(&gpu.a, &mut slab.slice_mut(4..), &weights, 0)?;
            gpu.a.zero(&mut weights)?;
            gpu.bump(&gpu.a, &slab.slice(3..5), 1)
        })?;
        assert_eq!(edges, [(0, 1), (0, 2), (1, 3), (1, 4), (2, 3), (2, 4)]);
        Ok(())
    });
}

#[test]
fn reused_scratch_stays_in_order() {
    anywhere(|gpu| {
        let mut outs = [gpu.a.alloc::<u32>(1)?, gpu.a.alloc::<u32>(1)?];
        let edges = true_edges(gpu, || {
            outs.iter_mut().try_for_each(|out| gpu.a.copy(&gpu.a.zeros(1)?, out))
        })?;
        assert_eq!(edges, [(0, 1), (1, 2), (2, 3)]);
        Ok(())
    });
}

#[test]
fn what_the_crate_cannot_see_into_stays_a_barrier() {
    anywhere(|gpu| {
        let (x, hidden, out) =
            (gpu.a.alloc::<u32>(4)?, gpu.a.alloc::<u32>(1)?, gpu.a.alloc::<u32>(1)?);
        let foreign = || {
            let _current = gpu.ctx.enter()?;
            raw!(cuMemsetD8Async(hidden.as_ptr().as_raw(), 0, 4, gpu.a.as_raw()));
            Ok(())
        };
        let barriers: [&dyn Fn() -> Result<()>; 5] = [
            &foreign,
            &|| gpu.a.launch_host_fn(|| ()),
            &|| gpu.run(&gpu.a, "store", (hidden.as_ptr(), 1u32)),
            &|| gpu.run(&gpu.a, "sum_span", (hidden.as_span(), out.shared_mut())),
            &|| gpu.a.with_ptrs(&hidden, |_| gpu.bump(&gpu.a, &out, 1))?,
        ];
        for barrier in barriers {
            let bump = |index| gpu.bump(&gpu.a, &x.slice(index..=index), 1);
            let edges =
                true_edges(gpu, || bump(0).and(bump(1)).and(barrier()).and(bump(2)).and(bump(3)))?;
            assert_eq!(edges, [(0, 2), (1, 2), (2, 3), (2, 4)]);
        }
        Ok(())
    });
}

#[test]
fn random_graphs_give_the_same_bytes_before_and_after() {
    anywhere(|gpu| {
        const LEN: usize = 96;
        let start: Vec<u32> = (0..LEN as u32).collect();
        let (mut all_before, mut all_after) = (0, 0);
        for seed in 0..60 {
            let mut dice = fastrand::Rng::with_seed(seed);
            let buffers = [(); 3].map(|()| gpu.a.alloc::<u32>(LEN).unwrap());
            // Many narrow accesses and a few wide ones make it add joins.
            let (widest, wide_odds) = [(2, 12), (8, 6), (LEN, 1)][seed as usize % 3];
            let graph = gpu.a.capture(|| {
                gpu.b.wait_for_stream(&gpu.a)?;
                (0..dice.usize(1..150)).try_for_each(|_| {
                    let len = dice
                        .usize(1..=if dice.clone().usize(..wide_odds) == 0 { LEN } else { widest });
                    let (to, shift) = (dice.usize(..3), dice.usize(1..3));
                    let [out, input] = [to, (to + shift) % 3].map(|index| {
                        let offset = dice.usize(..=LEN - len);
                        buffers[index].slice(offset..offset + len)
                    });
                    let stream = if seed % 2 == 1 && dice.bool() { &gpu.b } else { &gpu.a };
                    match dice.u32(..40) {
                        0 => stream.with_ptrs(out.shared_mut(), |out| {
                            gpu.run(stream, "store", (out, 5u32))
                        })?,
                        1 => stream.fill(
                            &mut out.slice(..len / 2 * 2).cast::<[u32; 2]>()?.shared_mut(),
                            [1, 2],
                        ),
                        2..5 => {
                            gpu.mix(stream, &mut out.shared_mut(), &stream.duplicate(&input)?, 1)
                        }
                        5..8 => stream.fill(&mut out.shared_mut(), dice.u32(..)),
                        8..14 => stream.copy(&input, &mut out.shared_mut()),
                        k => gpu.mix(stream, &mut out.shared_mut(), &input, k),
                    }
                })
            })?;
            let run = || -> Result<Vec<Vec<u32>>> {
                buffers
                    .iter()
                    .try_for_each(|buffer| gpu.a.upload_into(&start, &mut buffer.shared_mut()))?;
                run_once(&graph, &gpu.a)?;
                buffers.iter().map(|buffer| gpu.a.download(buffer)).collect()
            };
            let before = run()?;
            all_before += depth(&graph)?;
            // A second rewrite meets the first one's joins.
            for _ in 0..2 {
                parallelize(&graph)?;
                assert_eq!(run()?, before, "seed {seed}");
            }
            all_after += depth(&graph)?;
        }
        assert!(3 * all_after < 2 * all_before, "{all_after} of {all_before}");
        Ok(())
    });
}

/// The number of edges on the longest path.
fn depth(graph: &Graph) -> Result<usize> {
    let (edges, mut depths) = (graph.edges()?, HashMap::<Node, usize>::new());
    let mut deepen = |&(earlier, later): &(Node, Node)| {
        let through = depths.get(&earlier).unwrap_or(&0) + 1;
        let known = depths.entry(later).or_default();
        std::mem::replace(known, through.max(*known)) < through
    };
    while edges.iter().filter(|edge| deepen(edge)).count() > 0 {}
    Ok(depths.into_values().max().unwrap_or(0))
}

#[test]
fn many_narrow_writes_and_wide_reads_need_few_edges() {
    anywhere(|gpu| {
        const COUNT: usize = 500;
        let (slab, outs) = (gpu.a.alloc::<u32>(COUNT)?, gpu.a.alloc::<u32>(COUNT)?);
        let write_each = || slab.chunks(1).try_for_each(|word| gpu.a.zero(&mut word.shared_mut()));
        let graph = gpu.a.capture(|| {
            write_each()?;
            outs.chunks(1).try_for_each(|out| gpu.mix(&gpu.a, &mut out.shared_mut(), &slab, 0))?;
            write_each()
        })?;
        parallelize(&graph)?;
        // An edge for each conflicting pair would make 500,000.
        assert!(graph.edges()?.len() <= 5 * COUNT);
        assert!(depth(&graph)? <= 3 * COUNT.div_ceil(LANES) + 2);
        Ok(())
    });
}

#[test]
fn a_built_graph_and_a_body_are_rewritten_and_a_cycle_is_an_error() {
    anywhere(|gpu| {
        let (graph, mut x) = (gpu.ctx.create_graph()?, gpu.a.zeros::<u32>(2)?);
        let body = graph.add_if(&[], graph.create_condition(1)?)?.1;
        let first = body.add_fill(&[], &mut x.slice_mut(..1), 1)?;
        let second = body.add_fill(&[first], &mut x.slice_mut(1..), 2)?;
        parallelize(&body)?;
        assert_eq!(body.edges()?, []);
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&x)?, [1, 2]);
        body.add_edge(first, second).and(body.add_edge(second, first))?;
        fails(parallelize(&body), ErrorKind::InvalidInput, &["cycle"]);
        Ok(())
    });
}

#[test]
fn two_buffers_over_the_same_bytes_stay_in_order() {
    anywhere(|gpu| {
        let (mut original, mut copy) = (gpu.a.alloc::<u32>(4)?, gpu.a.alloc::<u32>(4)?);
        let exported = gpu.a.export_mut(&mut original)?;
        // SAFETY: the export keeps the memory, and one stream uses it.
        let alias = unsafe { gpu.a.import(exported.as_span(), exported) }?;
        let work = || gpu.a.fill(&mut original, 7).and_then(|()| gpu.a.copy(&alias, &mut copy));
        assert_eq!(true_edges(gpu, work)?, [(0, 1)]);
        drop(alias);
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn kernels_that_set_one_condition_stay_in_order() {
    anywhere(|gpu| {
        let (graph, value) = (gpu.ctx.create_graph()?, gpu.a.zeros::<u32>(1)?);
        let (condition, set) = (
            graph.create_condition(0)?,
            gpu.ctx.load_library(CONDITIONAL)?.kernel("set_condition")?,
        );
        // SAFETY: the kernel reads one word.
        let add = |after: &[Node]| unsafe {
            graph.add_kernel(after, &set, threads(1), (condition, &value))
        };
        let first = add(&[])?;
        let second = add(&[first])?;
        parallelize(&graph)?;
        assert_eq!(graph.edges()?, [(first, second)]);
        Ok(())
    });
}

/// The most nodes that are at one depth.
fn width(graph: &Graph) -> Result<usize> {
    let edges = graph.edges()?;
    let (mut level, mut widest) = (graph.nodes()?, 0);
    let mut missing = HashMap::<Node, usize>::new();
    edges.iter().for_each(|&(_, later)| *missing.entry(later).or_default() += 1);
    level.retain(|node| !missing.contains_key(node));
    while !level.is_empty() {
        widest = widest.max(level.len());
        let next = edges.iter().filter(|(earlier, _)| level.contains(earlier)).map(|edge| edge.1);
        level = Vec::from_iter(next.filter(|later| {
            missing.entry(*later).and_modify(|count| *count -= 1);
            missing[later] == 0
        }));
    }
    Ok(widest)
}

#[test]
fn independent_nodes_become_a_few_even_branches() {
    anywhere(|gpu| {
        let slab = gpu.a.zeros::<u32>(100 * LANES)?;
        let graph =
            gpu.a.capture(|| slab.chunks(1).try_for_each(|word| gpu.bump(&gpu.a, &word, 1)))?;
        parallelize(&graph)?;
        assert_eq!((width(&graph)?, depth(&graph)?, graph.edges()?.len()), (LANES, 99, 99 * LANES));
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&slab)?, [1; 100 * LANES]);
        Ok(())
    });
}

#[test]
fn appending_to_a_cache_stays_narrow_and_needs_few_edges() {
    anywhere(|gpu| {
        const STEPS: usize = 400;
        let (cache, outs) = (gpu.a.zeros::<u32>(STEPS)?, gpu.a.zeros::<u32>(STEPS)?);
        let graph = gpu.a.capture(|| {
            (0..STEPS).try_for_each(|step| {
                gpu.a.fill(&mut cache.slice(step..=step).shared_mut(), 1)?;
                gpu.mix(&gpu.a, &mut outs.slice(step..=step).shared_mut(), &cache.slice(..=step), 0)
            })
        })?;
        parallelize(&graph)?;
        let nodes = graph.nodes()?.len();
        assert!(
            width(&graph)? <= LANES + 1 && graph.edges()?.len() <= 6 * nodes,
            "{}",
            graph.edges()?.len()
        );
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&outs)?, [1; STEPS]);
        Ok(())
    });
}

#[test]
fn the_limit_on_width_orders_nothing_that_was_unordered() {
    anywhere(|gpu| {
        let (graph, slab) = (gpu.ctx.create_graph()?, gpu.a.alloc::<u32>(10 * LANES)?);
        slab.chunks(1)
            .try_for_each(|word| graph.add_fill(&[], &mut word.shared_mut(), 1).map(drop))?;
        parallelize(&graph)?;
        assert_eq!(graph.edges()?, []);
        Ok(())
    });
}
