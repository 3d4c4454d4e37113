//! A kernel that this project did not compile, launched from what `params` says of it.

use std::process::Command;

use crate::support::*;

#[test]
#[ignore = "needs a GPU, and Python with Triton"]
fn a_triton_kernel_runs_as_ptx_and_as_cubin() {
    anywhere(|gpu| {
        let dir = std::env::temp_dir().join(format!("cudrive-triton-{}", std::process::id()));
        std::fs::create_dir_all(&dir)?;
        std::fs::write(dir.join("compile.py"), include_str!("triton_axpy.py"))?;
        let capability = gpu.ctx.device().compute_capability()?;
        let architecture = format!("{}{}", capability.major(), capability.minor());
        let compiled = Command::new("python3")
            .args(["compile.py", &architecture])
            .current_dir(&dir)
            .output()?;
        assert!(compiled.status.success(), "{compiled:?}");
        let block: u32 = String::from_utf8(compiled.stdout)?.trim().parse()?;

        let x: Vec<f32> = (0..1000u16).map(f32::from).collect();
        let (xs, ys) = (gpu.a.upload(&x)?, gpu.a.upload(&[0.5f32; 1000])?);
        for file in ["axpy.ptx", "axpy.cubin"] {
            let (kernel, mut out) = (
                gpu.ctx.load_library_file(dir.join(file))?.kernel("axpy")?,
                gpu.a.zeros::<f32>(1000)?,
            );
            let sizes: Vec<_> = kernel.params()?.iter().map(Param::size).collect();
            assert_eq!(sizes[..5], [8, 8, 8, 4, 4]);
            let mut args = Args::new();
            args.push(&xs).push(&ys).push(&mut out).push(2f32).push(1000i32);
            // Triton adds pointers to scratch memory, which this kernel does not use.
            args.extend(sizes[5..].iter().map(|&size| Arg::bytes(&[0; 8][..size])));
            // SAFETY: each of 4 blocks handles up to 256 of the 1000 elements.
            unsafe { gpu.a.launch(&kernel, LaunchConfig::new(4, block), args)? };
            assert!(
                gpu.a.download(&out)?.into_iter().eq(x.iter().map(|x| 2.0 * x + 0.5)),
                "{file}"
            );
        }
        Ok(std::fs::remove_dir_all(dir)?)
    });
}
