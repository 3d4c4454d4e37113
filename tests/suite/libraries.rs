//! What a library holds, and linking one.

use crate::support::*;

const CALLER: &str = include_str!("../../kernels/caller.ptx");
const CALLEE: &str = include_str!("../../kernels/callee.ptx");

#[test]
fn a_library_lists_its_kernels_and_gives_its_module() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(LIBRARY)?;
        let names = ["_ZN4tour7reverseIfEEvPT_", "weigh"];
        assert_eq!(
            (library.kernel_count()?, library.kernel_names()?),
            (2, names.map(String::from).to_vec())
        );
        assert!(library.kernels()?.iter().map(Kernel::name).eq(names));
        #[cfg(feature = "demangle")]
        assert_eq!(library.kernel(names[0])?.demangled_name(), "void tour::reverse<float>(float*)");
        assert_eq!(gpu.ctx.load_library(CALLEE)?.kernel_count()?, 0);

        let (_current, mut module) = (gpu.ctx.enter()?, std::ptr::null_mut());
        raw!(cuLibraryGetModule(&mut module, library.as_raw()));
        assert_eq!(library.as_raw_module(), module);
        Ok(())
    });
}

#[test]
fn variables_of_each_kind_are_buffers_that_keep_their_library() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(LIBRARY)?;
        let (calls, balance) = (library.global::<u32>("calls")?, library.global::<i32>("balance")?);
        let mut weights = library.global::<f32>("weights")?;
        assert_eq!(gpu.a.download(&weights)?, [1.0, 2.0, 3.0, 4.0]);
        gpu.a.upload_into(&[10.0], &mut weights.slice_mut(1..2))?;
        let (x, mut y) = (gpu.a.upload(&[1f32; 3])?, gpu.a.zeros::<f32>(3)?);
        // SAFETY: it reads and writes 3 floats, and its variables are used on this stream.
        unsafe { gpu.a.launch(&library.kernel("weigh")?, threads(3), (&x, &mut y, 3u32))? };
        drop((library, weights));
        assert_eq!(gpu.a.download(&y)?, [1.0, 10.0, 3.0]);
        assert_eq!((gpu.a.download(&calls)?, gpu.a.download(&balance)?), (vec![8], vec![-1, 0]));
        Ok(())
    });
}

#[test]
fn a_variable_is_kept_in_order_across_handles_and_owned_by_a_graph() {
    anywhere(|gpu| {
        let (library, mut out) = (gpu.ctx.load_library(LIBRARY)?, gpu.a.zeros::<u32>(1)?);
        gpu.stall(&gpu.b)?;
        gpu.b.fill(&mut library.global("calls")?, 5u32)?;
        let graph = gpu.a.capture(|| gpu.mix(&gpu.a, &mut out, &library.global("calls")?, 0))?;
        drop(library);
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [5]);
        Ok(())
    });
}

#[test]
fn a_wrong_variable_is_an_error_that_says_why() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(LIBRARY)?;
        assert_eq!(library.global::<[f32; 4]>("weights")?.len(), 1);
        fails(
            library.global::<[f32; 3]>("weights"),
            ErrorKind::InvalidInput,
            &["\"weights\"", "16 bytes"],
        );
        fails(library.global::<f64>("calls"), ErrorKind::InvalidInput, &["4 bytes", "f64"]);
        fails(library.global::<u8>("weight"), ErrorKind::NotFound, &["nearest are \"weights\""]);
        fails(library.global::<u8>("ca\0lls"), ErrorKind::NotFound, &["nearest are \"calls\""]);
        Ok(())
    });
}

#[test]
fn inputs_link_into_one_library_whose_launches_are_checked() {
    anywhere(|gpu| {
        let marked = format!("\u{feff}{CALLEE}");
        let library = gpu.ctx.link_library([CALLER, &marked])?;
        let (kernel, mut out) = (library.kernel("call_triple")?, gpu.a.zeros::<f32>(1)?);
        gpu.a.fill(&mut library.global("offset")?, 20u32)?;
        // SAFETY: it writes one float.
        unsafe {
            fails(
                gpu.a.launch(&kernel, threads(1), (2u32, &mut out)),
                ErrorKind::ArgumentMismatch,
                &["float"],
            );
            gpu.a.launch(&kernel, threads(1), (2f32, &mut out))?;
        }
        assert_eq!(gpu.a.download(&out)?, [26.0]);
        Ok(())
    });
}

#[test]
fn a_failed_link_has_the_log_and_names_the_input() {
    anywhere(|gpu| {
        let error = fails(
            gpu.ctx.link_library([CALLER]),
            ErrorKind::InvalidImage,
            &["Undefined reference"],
        );
        assert!(["triple", "offset"].iter().any(|name| error.jit_log().unwrap().contains(name)));
        let misspelt = CALLEE.replace("ret;", "retire;");
        fails(
            gpu.ctx.link_library([CALLER, &misspelt]),
            ErrorKind::InvalidImage,
            &["input 1", "retire"],
        );
        fails(gpu.ctx.link_library([CALLER, ""]), ErrorKind::InvalidImage, &["input 1", "empty"]);
        fails(gpu.ctx.link_library([""; 0]), ErrorKind::InvalidInput, &["no inputs"]);
        Ok(())
    });
}

#[test]
#[ignore = "needs the real linker"]
fn a_verbose_link_keeps_its_log() {
    anywhere(|gpu| {
        let library =
            gpu.ctx.link_library_with(&JitOptions::new().verbose(true), [CALLER, CALLEE])?;
        assert!(library.jit_log().contains("call_triple"), "{}", library.jit_log());
        Ok(())
    });
}

const UNIFIED: &str = "
.version 8.0
.target sm_90
.address_size 64
.visible .func .attribute(.unified(0x1234, 0x5678)) (.param .b32 result) answer() {
    st.param.b32 [result], 42;
    ret;
}
.visible .entry call_it(.param .u64 function, .param .u64 out) {
    .reg .b64 %function, %out;
    .reg .b32 %value;
    .param .b32 result;
    ld.param.u64 %function, [function];
    ld.param.u64 %out, [out];
    signature: .callprototype (.param .b32 _) _ ();
    call (result), %function, (), signature;
    ld.param.b32 %value, [result];
    st.u32 [%out], %value;
    ret;
}";

#[test]
fn a_missing_unified_function_is_not_found() {
    anywhere(|gpu| {
        fails(gpu.library.unified_function("question"), ErrorKind::NotFound, &["\"question\""]);
        Ok(())
    });
}

/// For a GPU, `nvlink` needs an index of such functions, whose format is not published.
#[test]
fn a_unified_function_is_called_through_its_address() {
    emulated(|gpu| {
        let (library, mut out) = (gpu.ctx.load_library(UNIFIED)?, gpu.a.zeros::<u32>(1)?);
        let args = (library.unified_function("answer")?, &mut out);
        // SAFETY: it calls a function of that signature, and writes one word.
        unsafe { gpu.a.launch(&library.kernel("call_it")?, threads(1), args)? };
        assert_eq!(gpu.a.download(&out)?, [42]);
        Ok(())
    });
}

#[test]
fn the_driver_aligns_parameters_as_the_reader_does() {
    anywhere(|gpu| {
        for (declaration, offset) in crate::image_info::ALIGNED_PARAMS {
            let header = ".version 8.0\n.target sm_75\n.address_size 64";
            let text = format!(
                "{header}\n.visible .entry k(.param .u8 a, .param {declaration}) {{ ret; }}"
            );
            let kernel = gpu.ctx.load_library(text)?.kernel("k")?;
            assert_eq!(kernel.params()?[1].offset(), offset, "{declaration}");
        }
        Ok(())
    });
}
