//! A refused launch names the bound that it breaks, with no help from the driver's log.

use crate::support::*;

const BOUNDED: &str = "
.version 8.0
.target sm_90
.address_size 64
.visible .entry exact() .reqntid 128 { ret; }
.visible .entry tile() .reqntid 16, 4, 2 { ret; }
.visible .entry at_most() .maxntid 32, 2 { ret; }
.visible .entry pairs() .reqnctapercluster 2 .explicitcluster { ret; }
.visible .entry clustered() .explicitcluster { ret; }
.visible .entry ranked() .maxclusterrank 2 { ret; }
.visible .entry free() { ret; }
";

fn launch(gpu: &Gpu, kernel: &Kernel, config: LaunchConfig) -> Result<()> {
    // SAFETY: the kernels do nothing.
    unsafe { gpu.a.launch(kernel, config, ()) }
}

fn names_each_bound(gpu: &Gpu) -> Outcome {
    let (library, shape) = (gpu.ctx.load_library(BOUNDED)?, LaunchConfig::new(8, 1));
    let block = |threads: [u32; 3]| LaunchConfig::new(1, threads);
    for (name, good, bad, words) in [
        ("exact", block([128, 1, 1]), block([32, 1, 1]), "requires (128, 1, 1) by its .reqntid"),
        ("exact", block([128, 1, 1]), block([256, 1, 1]), "requires (128, 1, 1) by its .reqntid"),
        ("tile", block([16, 4, 2]), block([128, 1, 1]), "requires (16, 4, 2) by its .reqntid"),
        ("at_most", block([64, 1, 1]), block([65, 1, 1]), "64; its launch bounds (.maxntid)"),
        ("pairs", shape, shape.cluster(4), "requires (2, 1, 1) by its .reqnctapercluster"),
        ("pairs", shape.cluster(2), LaunchConfig::new(3, 1), "whole number of clusters (2, 1, 1)"),
        ("clustered", shape.cluster(2), shape, "requires a cluster by its .explicitcluster"),
        (
            "ranked",
            shape.cluster(2),
            LaunchConfig::new(16, 1).cluster(16),
            ".maxclusterrank limits it to 2",
        ),
    ] {
        let kernel = library.kernel(name)?;
        launch(gpu, &kernel, good)?;
        fails(launch(gpu, &kernel, bad), ErrorKind::InvalidLaunch, &[words]);
    }
    // SAFETY: the kernel does nothing.
    let node = unsafe {
        gpu.ctx.create_graph()?.add_kernel(&[], &library.kernel("exact")?, block([32, 1, 1]), ())
    };
    fails(node, ErrorKind::InvalidLaunch, &["requires (128, 1, 1) by its .reqntid"]);
    Ok(gpu.a.synchronize()?)
}

#[test]
fn a_launch_that_breaks_a_kernels_bound_is_told_the_bound() {
    anywhere(names_each_bound);
}

#[test]
fn a_driver_with_no_log_gives_the_same_errors() {
    emulated_as(Config::new().driver_version(12, 8), names_each_bound);
}

#[test]
fn a_cooperative_launch_with_clusters_is_told_how_many_blocks_fit() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(BOUNDED)?;
        for (name, size, is_given) in [("free", 2, true), ("free", 8, true), ("pairs", 2, false)] {
            let kernel = library.kernel(name)?;
            let shape = |blocks: u32| LaunchConfig::new(blocks, 256);
            let most = size * kernel.max_active_clusters(shape(size).cluster(size))?;
            let config = |blocks| match is_given {
                true => shape(blocks).cooperative(true).cluster(size),
                false => shape(blocks).cooperative(true),
            };
            launch(gpu, &kernel, config(most))?;
            for blocks in [most + size, 100 * most] {
                let words = format!("only {most} can be resident at once, in clusters of ({size},");
                fails(launch(gpu, &kernel, config(blocks)), ErrorKind::InvalidLaunch, &[&words]);
            }
        }
        Ok(gpu.a.synchronize()?)
    });
}

#[test]
fn the_suggested_block_size_is_the_required_one() {
    anywhere(|gpu| {
        let kernel = gpu.ctx.load_library(BOUNDED)?.kernel("exact")?;
        let suggested = kernel.suggested_block_size(0)?;
        assert_eq!(suggested.threads, 128);
        launch(gpu, &kernel, LaunchConfig::new(suggested.min_blocks, 128).cooperative(true))?;
        Ok(gpu.a.synchronize()?)
    });
}
