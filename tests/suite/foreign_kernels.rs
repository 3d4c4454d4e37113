//! The parameters that are read from cuBLAS's images, against the driver's answers.

use std::path::Path;
use std::process::Command;

use crate::support::*;

const KERNELS_OF_EACH_FORM: usize = 500;

/// The fatbins that a host library holds, smallest first.
fn fatbins(library: &[u8]) -> Vec<&[u8]> {
    let starts = (0..library.len())
        .step_by(8)
        .filter(|&at| library[at..].starts_with(b"\x50\xed\x55\xba\x01\0\x10\0"));
    let cut = |at: usize| {
        library.get(at..at + 16 + bytemuck::pod_read_unaligned::<usize>(&library[at + 8..][..8]))
    };
    let mut found: Vec<_> = starts.filter_map(cut).collect();
    found.sort_by_key(|fatbin| fatbin.len());
    found
}

/// The cubins for `target` in `fatbin`, and its PTX with that target put in.
fn extract(fatbin: &[u8], target: &str) -> Outcome<[Vec<Vec<u8>>; 2]> {
    let (dir, [mut cubins, mut texts]) = (tempfile::tempdir()?, [vec![], vec![]]);
    std::fs::write(dir.path().join("x.fatbin"), fatbin)?;
    for flag in ["-xelf", "-xptx"] {
        Command::new("cuobjdump").args([flag, "all", "x.fatbin"]).current_dir(&dir).output()?;
    }
    for entry in dir.path().read_dir()? {
        let path = entry?.path();
        if path.to_string_lossy().ends_with(&format!("{target}.cubin")) {
            cubins.push(std::fs::read(path)?);
        } else if path.extension().is_some_and(|extension| extension == "ptx") {
            let own = format!(".target {}", ImageInfo::parse_file(&path)?.variants()[0].target());
            texts.push(
                std::fs::read_to_string(path)?
                    .replace(&own, &format!(".target {target}"))
                    .into_bytes(),
            );
        }
    }
    Ok([cubins, texts])
}

/// The numbers of kernels and of parameters that were compared.
fn compare(ctx: &Context, image: &[u8], target: &str) -> Outcome<[usize; 2]> {
    let info = ImageInfo::parse(image)?;
    let Some(variant) = info.variants().iter().find(|variant| variant.target() == target) else {
        return Ok([0; 2]);
    };
    let library = ctx.load_library_with(&JitOptions::new().optimization_level(0), image)?;
    let mut names: Vec<_> = variant.kernels()?.iter().map(KernelInfo::name).collect();
    names.sort_unstable();
    assert_eq!(library.kernel_names()?, names);
    let mut count = 0;
    for read in variant.kernels()? {
        let (kernel, read) = (library.kernel(read.name())?, read.params().unwrap());
        let layout = |params: &[Param]| {
            params.iter().map(|param| (param.offset(), param.size())).collect::<Vec<_>>()
        };
        assert_eq!(layout(read), layout(kernel.params()?), "{}", kernel.name());
        count += read.len();
    }
    Ok([names.len(), count])
}

#[test]
#[ignore = "needs a GPU, cuobjdump, and cuBLAS in CUDA_HOME"]
fn long_run_of_cublas_kernels_as_ptx_cubin_and_compressed_fatbin() {
    anywhere(|gpu| {
        let home = std::env::var("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
        let library = std::fs::read(Path::new(&home).join("lib64/libcublas.so"))?;
        let capability = gpu.ctx.device().compute_capability()?;
        let (target, mut totals) =
            (format!("sm_{}{}", capability.major(), capability.minor()), [[0; 2]; 3]);
        for fatbin in fatbins(&library) {
            let info = ImageInfo::parse(fatbin)?;
            let is_packed =
                |variant: &ImageVariant| variant.target() == target && variant.is_compressed();
            if info.kernels()?.is_empty() || !info.variants().iter().any(is_packed) {
                continue;
            }
            let [cubins, texts] = extract(fatbin, &target)?;
            for (images, total) in [vec![fatbin.to_vec()], cubins, texts].iter().zip(&mut totals) {
                for image in images {
                    let [kernels, params] = compare(&gpu.ctx, image, &target)?;
                    *total = [total[0] + kernels, total[1] + params];
                }
            }
            if totals.iter().all(|total| total[0] >= KERNELS_OF_EACH_FORM) {
                println!("kernels and parameters of fatbins, cubins and PTX: {totals:?}");
                return Ok(());
            }
        }
        Err(format!("too few kernels were compared: {totals:?}").into())
    });
}
