//! Which parameters a kernel writes through, and the launches that use the answer.

use half::{bf16, f16};

use crate::joined_fatbins::fatbin_of_ptx;
use crate::support::*;

const WRITES: &str = include_str!("../../kernels/writes.ptx");

/// A letter for each parameter: written, read or unknown.
fn letters(params: &[Param]) -> String {
    params
        .iter()
        .map(|param| param.is_written().map_or('?', |is| if is { 'w' } else { 'r' }))
        .collect()
}

fn in_image(image: impl AsRef<[u8]>, name: &str) -> String {
    let kernels = ImageInfo::parse(image).unwrap().kernels().unwrap();
    letters(kernels.iter().find(|kernel| kernel.name() == name).unwrap().params().unwrap())
}

/// For a kernel that has loaded its two pointers into `a` and `b`.
fn in_body(functions: &str, body: &str) -> String {
    let ptx = format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n{functions}
        .visible .entry k(.param .u64 first, .param .u64 second) {{
            .reg .b64 a, b, t, %rd<4>; .reg .b32 r; .reg .pred p; .reg .v2 .b64 v;
            ld.param.u64 a, [first]; ld.param.u64 b, [second];
            {body}
        }}"
    );
    in_image(ptx, "k")
}

#[test]
fn compiled_kernels_are_judged_by_what_they_do() {
    for (name, expected) in [
        ("scatter", "rrw"),
        ("atomics", "wwr"),
        ("casts_const_away", "w"),
        ("only_reads", "rw"),
        ("chooses", "wwr"),
        ("calls", "rw"),
        ("recurses", "wr"),
        ("calls_indirectly", "?rr"),
        ("tests_alignment", "rw"),
        ("rounds_up", "w"),
        ("shuffles", "?"),
        ("shares", "?"),
        ("stages", "rw"),
        ("in_struct", "wr"),
        ("follows_links", "?"),
        ("prints", "?r"),
        ("in_assembly", "wr"),
    ] {
        assert_eq!(in_image(WRITES, name), expected, "{name}");
    }
}

#[test]
fn every_kind_of_store_is_a_write_and_no_kind_of_load_is() {
    for body in [
        "ld.global.nc.L2::128B.v2.u32 {r, r}, [a]; @!p st.global.L1::no_allocate.u32 [b+8], r;",
        "prefetch.global.L2 [a]; red.release.gpu.global.add.u32 [b], 1;",
        "cp.async.ca.shared.global [r], [a], 4; cp.async.bulk.global.shared::cta.bulk_group [b], [r], 16;",
        "cp.async.bulk.tensor.1d.cta_group::1.shared::cluster.global [r], [a, {r}], [r]; discard.global.L2 [b], 128;",
        "cp.async.bulk.prefetch.L2.global [a], 16; cp.reduce.async.bulk.global.shared::cta.add.u32 [b], [r], 16;",
        "wmma.load.a.sync.aligned.row.m8n8k4.f64 {t}, [a], r; wmma.store.d.sync.aligned.row.m8n8k4.f64 [b], {t, t}, r;",
        "tex.1d.v4.u32.s32 {r, r, r, r}, [a, {r}]; sust.b.1d.b32.trap [b, {r}], r;",
        "multimem.ld_reduce.add.u32 r, [a]; multimem.st.u32 [b], r;",
        "ld.u32 r, [a];\n.loc 1 2 3\nst.u32 [b], r;",
        "ld.u32 r, [a];\n.loc 1 2 3, function_name $L__name+4, inlined_at 1 2 3\nst.u32 [b], r;",
        "/* st.u32 [a], 0; } */ .pragma \"st [a];\"; st .global .u32 [ b ] , 0 ; // st.u32 [a], 0;\n",
    ] {
        assert_eq!(in_body("", body), "rw", "{body}");
    }
}

#[test]
fn a_register_that_is_reused_loses_no_write() {
    for (body, expected) in [
        ("mov.b64 t, a; ld.u32 r, [t]; mov.b64 t, b; st.u32 [t], r;", "rw"),
        ("mov.b64 t, a; @p mov.b64 t, b; st.u32 [t], r;", "ww"),
        ("mov.b64 t, a; @p bra on; mov.b64 t, b; on: st.u32 [t], r;", "ww"),
        ("mov.b64 t, a; again: st.u32 [t], r; mov.b64 t, b; @p bra again;", "ww"),
        ("mov.b64 t, a; { .reg .b64 t; mov.b64 t, b; } st.u32 [t], r;", "wr"),
        ("mov.b64 %rd1, a; { .reg .b64 %rd<2>; mov.b64 %rd1, 0; } st.u32 [%rd1], r;", "wr"),
        ("mov.b64 v.x, a; mov.b64 v.y, 0; mov.b64 t, v.x; st.u32 [t], r;", "?r"),
    ] {
        assert_eq!(in_body("", body), expected, "{body}");
    }
}

#[test]
fn what_cannot_be_followed_is_unknown() {
    let call = "{ .param .b64 x; st.param.b64 [x], a; call f, (x); }";
    for (functions, body, expected) in [
        (".extern .func f(.param .b64 x);", call, "?r"),
        (".func f(.param .b64 x) { .mystery; }", call, "?r"),
        ("", "future.store [a], r;", "?r"),
        ("", ".mystery st.u32 [a], r;", "??"),
        ("", "st.local.u64 [r], a;", "?r"),
        ("", "mov.b64 t, first; cvta.param.u64 t, t;", "?r"),
        ("", "mov.b64 {r, _}, a; cvt.u64.u32 t, r; st.u32 [t], r;", "?r"),
        ("", "shr.u64 t, a, 16; and.b64 t, t, 65535; shl.b64 t, t, 16; st.u32 [t], r;", "?r"),
        ("", "sub.s64 t, a, 8; sub.s64 t, t, a; add.s64 t, b, t; st.u32 [t], r;", "?w"),
        // The source says `if (b == a) *b = 0`, and the compiler stores through the other.
        ("", "setp.eq.s64 p, b, a; @p st.u32 [a], 0;", "w?"),
        // Only `b` is written, by way of its distance from `a`.
        ("", "cvta.to.global.u64 a, a; sub.s64 t, b, a; add.s64 t, a, t; st.u32 [t], r;", "??"),
    ] {
        assert_eq!(in_body(functions, body), expected, "{functions} {body}");
    }
}

#[test]
fn calls_that_fan_out_or_nest_deeply_end() {
    // Following each call by itself would take 2⁵⁰ steps, and following the longer chain would overflow the stack.
    for (depth, expected) in [(50, "wr"), (20_000, "?r")] {
        let function = |n: u32| match n {
            0 => ".func f0(.reg .b64 x) { st.u32 [x], 0; }".to_owned(),
            _ => format!(".func f{n}(.reg .b64 x) {{ call f{0}, (x); call f{0}, (x); }}", n - 1),
        };
        let functions = String::from_iter((0..=depth).map(function));
        assert_eq!(in_body(&functions, &format!("call f{depth}, (a);")), expected);
    }
}

#[test]
fn only_code_whose_ptx_is_known_is_said_to_read() {
    // The fatbin's cubin for sm_90 writes, and its PTX for sm_75 does not.
    let mixed = include_bytes!("../../kernels/writes.fatbin");
    assert_eq!(
        [in_image(WRITES, "depends_on_target"), in_image(mixed, "depends_on_target")],
        ["r", "?"]
    );
    assert_eq!(in_image(mixed, "scatter"), "??w");
    assert_eq!(in_image(include_bytes!("../../kernels/saxpy.fatbin"), "saxpy"), "rrwr");
    assert_eq!(in_image(crate::images::CUBIN, "add_one"), "?r");
    #[cfg(feature = "decompress")]
    assert_eq!(in_image(include_bytes!("../../kernels/testing.fatbin"), "mix"), "wrrr");

    let writing = WRITES.replace("ld.global.f32 \t%f1, [%rd4];", "st.global.f32 [%rd4], %f1;");
    let both = [fatbin_of_ptx(WRITES), fatbin_of_ptx(&writing)].concat();
    assert_eq!(in_image(both, "only_reads"), "ww");
}

#[test]
fn parameters_stay_equal_whatever_is_written() -> Outcome {
    let kernels = ImageInfo::parse(WRITES)?.kernels()?;
    let [a, b] = ["scatter", "atomics"]
        .map(|name| kernels.iter().find(|k| k.name() == name).unwrap().params());
    assert_eq!(a, b);
    Ok(())
}

#[test]
fn an_inferred_argument_is_ordered_as_the_kernel_uses_it() {
    anywhere(|gpu| {
        let mix = gpu.library.kernel("mix")?;
        assert_eq!(letters(mix.params()?), "wrrr");
        let (input, out, mut other) =
            (gpu.a.upload(&[5u32])?, gpu.a.zeros::<u32>(1)?, gpu.b.zeros::<u32>(1)?);
        gpu.ctx.synchronize()?;
        let gate = gpu.gate(&gpu.a)?;
        gpu.run(&gpu.a, "mix", (Arg::inferred(&out), Arg::inferred(&input), 1u32, 1u32))?;
        // Another read does not wait for the gate.
        gpu.mix(&gpu.b, &mut other, &input, 0)?;
        gpu.b.synchronize()?;
        // A read of the output does.
        gpu.mix(&gpu.b, &mut other, &out, 0)?;
        assert!(!gpu.b.is_done()?);
        gate.open();
        assert_eq!(gpu.b.download(&other)?, [3 * 5 + 6]);
        Ok(())
    });
}

#[test]
fn an_inferred_argument_of_unknown_use_is_a_write() {
    anywhere(|gpu| {
        let shares = gpu.ctx.load_library(WRITES)?.kernel("shares")?;
        let out = gpu.a.zeros::<f32>(1)?;
        gpu.ctx.synchronize()?;
        gpu.stall(&gpu.a)?;
        // SAFETY: it writes one float.
        unsafe { gpu.a.launch(&shares, LaunchConfig::new(1, 1), (Arg::inferred(&out),))? };
        assert_eq!(gpu.b.download(&out)?, [1.0]);
        Ok(())
    });
}

fn with_checks(value: &str, test: impl FnOnce(&Gpu) -> Outcome) {
    test_harness::in_child(value, &[("CUDRIVE_CHECK", value)], || {
        test_harness::backend();
        test(&Gpu::open(0)?)
    });
}

#[test]
fn checks_refuse_a_shared_borrow_of_an_output() {
    with_checks("all", |gpu| {
        let (input, out) = (gpu.a.upload(&[5u32])?, gpu.a.zeros::<u32>(1)?);
        let words = ["\"mix\"", "argument 0", "writes through", "Arg::inferred"];
        fails(
            gpu.run(&gpu.a, "mix", (&out, &input, 0u32, 1u32)),
            ErrorKind::ArgumentMismatch,
            &words,
        );
        let mix = gpu.library.kernel("mix")?;
        // SAFETY: the graph never runs.
        let node = unsafe {
            gpu.ctx.create_graph()?.add_kernel(&[], &mix, threads(1), (&out, &input, 0u32, 1u32))
        };
        fails(node, ErrorKind::ArgumentMismatch, &words);
        gpu.run(&gpu.a, "mix", (Arg::inferred(&out), input.shared_mut(), 0u32, 1u32))?;
        assert_eq!(gpu.a.download(&out)?, [5]);
        Ok(())
    });
    with_checks("", |gpu| {
        let out = gpu.a.upload(&[5u32])?;
        gpu.run(&gpu.a, "mix", (&out, &out, 0u32, 1u32))?;
        assert_eq!(gpu.a.download(&out)?, [20]);
        Ok(())
    });
}

#[test]
fn checks_refuse_elements_that_a_mangled_name_contradicts() {
    with_checks("all", |gpu| {
        // typed(const float *, const __half *, const void *, const float4 *, const int *const *)
        let typed =
            gpu.ctx.load_library(WRITES)?.kernel("_Z5typedPKfPK6__halfPKvPK6float4PKPKi")?;
        let bytes = gpu.a.zeros::<u8>(64)?;
        macro_rules! launch {
            ($index:literal, $element:ty) => {{
                let mut args = [Arg::null(); 5];
                args[$index] = bytes.cast::<$element>()?.into();
                // SAFETY: the kernel does nothing.
                unsafe { gpu.a.launch(&typed, threads(1), &args[..]) }
            }};
        }
        for fitting in [
            launch!(0, f32),
            launch!(0, [f32; 2]),
            launch!(1, f16),
            launch!(1, u16),
            launch!(2, f64),
            launch!(3, f32),
            launch!(4, DevicePtr<i32>),
            launch!(4, u64),
        ] {
            fitting?;
        }
        for (refused, words) in [
            (launch!(0, f64), ["argument 0", "buffer of f64", "pointer to float"]),
            (launch!(0, u32), ["argument 0", "u32", "float"]),
            (launch!(0, f16), ["argument 0", "f16", "float"]),
            (launch!(1, bf16), ["argument 1", "bf16", "__half"]),
            (launch!(1, f32), ["argument 1", "f32", "__half"]),
            (launch!(4, i32), ["argument 4", "i32", "pointer to a pointer"]),
        ] {
            fails(refused, ErrorKind::ArgumentMismatch, &words);
        }
        Ok(())
    });
}
