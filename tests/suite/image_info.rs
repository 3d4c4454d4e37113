//! Reading images with no driver. None of these loads one.

use crate::images::{COMPRESSED_FATBIN, CUBIN, FATBIN, OLD_CUBIN, SEVEN, ZSTD_FATBIN, saved_forms};
use crate::support::*;

const HEADER: &str = ".version 8.0\n.target sm_75\n.address_size 64\n";

fn params_of(image: impl AsRef<[u8]>, name: &str) -> Result<Vec<Param>> {
    let kernels = ImageInfo::parse(image)?.kernels()?;
    Ok(kernels.iter().find(|kernel| kernel.name() == name).unwrap().params().unwrap().to_vec())
}

fn layout(params: &[Param]) -> Vec<(usize, usize)> {
    params.iter().map(|param| (param.offset(), param.size())).collect()
}

fn targets(image: impl AsRef<[u8]>) -> Vec<String> {
    ImageInfo::parse(image).unwrap().variants().iter().map(ToString::to_string).collect()
}

#[test]
fn every_form_gives_the_drivers_layout() -> Outcome {
    let plain = saved_forms().into_iter().chain([CUBIN, OLD_CUBIN, FATBIN].map(<[u8]>::to_vec));
    for image in plain {
        let params = params_of(&image, "seven")?;
        assert_eq!(
            (layout(&params), ImageInfo::parse(&image)?.kernels()?.len()),
            (SEVEN.to_vec(), 3)
        );
        assert!(params.iter().all(Param::is_offset_exact));
    }
    assert_eq!(targets(FATBIN), ["a cubin for sm_75", "PTX 8.0 for sm_75"]);
    let kinds: Vec<_> = params_of(FATBIN, "seven")?.iter().map(Param::kind).collect();
    assert_eq!(
        kinds[..4],
        [ParamKind::Integer, ParamKind::Float, ParamKind::Integer, ParamKind::Unknown]
    );
    Ok(())
}

#[test]
fn compressed_variants_give_their_targets_and_with_the_feature_their_kernels() -> Outcome {
    for image in [COMPRESSED_FATBIN, ZSTD_FATBIN] {
        let info = ImageInfo::parse(image)?;
        assert!(
            info.variants()
                .iter()
                .all(|variant| variant.is_compressed() && variant.target() == "sm_75")
        );
        if cfg!(feature = "decompress") {
            assert_eq!(layout(&params_of(image, "seven")?), SEVEN);
        } else {
            fails(info.kernels(), ErrorKind::Unsupported, &["feature `decompress`"]);
        }
    }
    Ok(())
}

#[test]
fn an_offset_that_depends_on_the_gpu_is_marked() -> Outcome {
    let exact = |params: Vec<Param>| params.iter().map(Param::is_offset_exact).collect::<Vec<_>>();
    assert_eq!(exact(params_of(TESTING, "by_value")?), [true, true, false, false, false]);
    if cfg!(feature = "decompress") {
        let fatbin = include_bytes!("../../kernels/testing.fatbin");
        let third = |variant: &ImageVariant| {
            let param = variant
                .kernels()
                .unwrap()
                .iter()
                .find(|k| k.name() == "by_value")
                .unwrap()
                .params()
                .unwrap()[2];
            (variant.to_string(), param.offset(), param.is_offset_exact())
        };
        let mut found: Vec<_> = ImageInfo::parse(fatbin)?.variants().iter().map(third).collect();
        found.sort();
        let expected = [
            ("PTX 8.0 for sm_75", 64, false),
            ("a cubin for sm_75", 32, true),
            ("a cubin for sm_90", 48, true),
        ];
        assert_eq!(found, expected.map(|(name, offset, exact)| (name.to_owned(), offset, exact)));
        assert_eq!(exact(params_of(fatbin, "by_value")?), [true, true, false, false, false]);
    }
    Ok(())
}

#[test]
fn variables_are_listed_with_their_size_and_place() -> Outcome {
    for image in [LIBRARY.as_bytes(), include_bytes!("../../kernels/library.sm_90.cubin")] {
        let globals = ImageInfo::parse(image)?.globals()?;
        let found: Vec<_> =
            globals.iter().map(|global| (global.name(), global.size(), global.kind())).collect();
        assert_eq!(
            found,
            [
                ("calls", 4, GlobalKind::Device),
                ("weights", 16, GlobalKind::Constant),
                ("balance", 8, GlobalKind::Managed)
            ]
        );
    }
    Ok(())
}

#[test]
fn ptx_that_people_write_is_read_too() -> Outcome {
    let text = format!(
        "{HEADER}.extern .global .u32 elsewhere;\n.global .texref texture;\n.const .v2 .f32 grid[2][0x3];\n\
         .global .u16 open[] = {{1, 2, 3}};\n.extern .entry declared(.param .u32 a);\n\
         .func (.param .b32 r) helper(.param .b64 p) {{ ld.global.u32 %r, [p]; }}\n\
         .entry bare {{ ret; }} .entry textured(.param .texref t) {{ }}\n\
         .entry k(.param .u8 a, .param .u64 .ptr .global .align 256 b, .param .align 4 .b8 c[010], .param .f16 d)\n\
         .maxntid 32, 1, 1 .pragma \"nounroll\"; {{ {{ }} }}"
    );
    let info = ImageInfo::parse(&text)?;
    let kernels: Vec<_> =
        info.kernels()?.iter().map(|k| (k.name().to_owned(), k.params().map(layout))).collect();
    let expected = [
        ("bare", Some(vec![])),
        ("textured", None),
        ("k", Some(vec![(0, 1), (8, 8), (16, 8), (24, 2)])),
    ];
    assert_eq!(kernels, expected.map(|(name, params)| (name.to_owned(), params)));
    let globals = info.globals()?;
    assert!(
        globals.iter().map(|global| (global.name(), global.size())).eq([("grid", 48), ("open", 6)])
    );
    Ok(())
}

/// The offset of each after one byte, in the cubins of `ptxas` 13.0.
pub const ALIGNED_PARAMS: [(&str, usize); 10] = [
    (".align 1 .u32 p", 4),
    (".align 2 .u64 p[2]", 8),
    (".align 2 .v2 .u32 p[2]", 8),
    (".align 4 .align 16 .b8 p[16]", 16),
    (".align 16 .align 4 .b8 p[16]", 16),
    (".u32 .align 16 p", 4),
    (".u64 .align 1 p", 8),
    (".b8 .align 16 p[16]", 1),
    (".align 8 .u32 .align 16 p", 8),
    (".align 16 .u64 .ptr .align 32 p", 16),
];

#[test]
fn a_parameter_has_the_largest_alignment_stated_up_to_its_type() -> Outcome {
    for (declaration, offset) in ALIGNED_PARAMS {
        let text = format!("{HEADER}.entry k(.param .u8 a, .param {declaration}) {{ ret; }}");
        let param = &params_of(text, "k")?[1];
        assert_eq!((param.offset(), param.is_offset_exact()), (offset, true), "{declaration}");
    }
    Ok(())
}

#[test]
fn damaged_ptx_is_an_error_with_the_line_and_the_cause() {
    for (text, words) in [
        (".entry k(.param .u32 a) {", "cut short at line 4"),
        (".entry k(.param .u32", "cut short"),
        ("/* .entry k() {}", "cut short"),
        (".entry k() {\n.entry l() {}", "line 5: a kernel starts inside another"),
        (".entry k() {} }", "outside any function"),
        (".entry k(.param .u32 a .param .u32 b) {}", "parameter is malformed"),
        (".entry k(.param .u33 a) {}", "parameter is malformed"),
        (".entry k(.param .align 0 .b8 a[4]) {}", "parameter is malformed"),
        (".entry k(.param .b64 a[9999999999999999999]) {}", "parameter is malformed"),
        (".entry (.param .u32 a) {}", "no name"),
        (HEADER, "a second file"),
    ] {
        fails(ImageInfo::parse(format!("{HEADER}{text}")), ErrorKind::InvalidImage, &[words]);
    }
    fails(ImageInfo::parse(".entry k() {}"), ErrorKind::InvalidImage, &[".version and .target"]);
}

#[test]
fn ptx_cut_inside_a_kernel_is_never_taken_for_whole() {
    let start = IMAGES.rfind(".entry").unwrap() + ".entry".len();
    for len in start..=IMAGES.rfind('}').unwrap() {
        fails(ImageInfo::parse(&IMAGES[..len]), ErrorKind::InvalidImage, &["cut short"]);
    }
}

#[test]
fn what_is_beyond_a_limit_is_refused_before_the_work_is_done() -> Outcome {
    let nested = |depth| {
        ImageInfo::parse(format!("{HEADER}.entry k {}{}", "{".repeat(depth), "}".repeat(depth)))
    };
    nested(ImageInfo::MAX_NESTING)?;
    fails(nested(ImageInfo::MAX_NESTING + 1), ErrorKind::InvalidImage, &["limit of 256"]);

    let huge = tempfile::NamedTempFile::new()?;
    huge.as_file().set_len(1 << 40)?;
    fails(ImageInfo::parse_file(huge.path()), ErrorKind::InvalidImage, &["limit of 1073741824"]);

    // The first entry's full size.
    let with_size =
        |size: u64| [&ZSTD_FATBIN[..72], &size.to_le_bytes(), &ZSTD_FATBIN[80..]].concat();
    fails(
        ImageInfo::parse(with_size(1 << 30)),
        ErrorKind::InvalidImage,
        &["decompresses to", "limit"],
    );
    if cfg!(feature = "decompress") {
        fails(ImageInfo::parse(with_size(1 << 29)), ErrorKind::InvalidImage, &["should give"]);
        fails(ImageInfo::parse(with_size(1)), ErrorKind::InvalidImage, &["should give"]);
    }
    Ok(())
}

#[test]
fn a_cubin_whose_sections_all_share_one_long_name_is_refused() {
    let (count, mut cubin) = (2000u16, CUBIN[..64].to_vec());
    cubin.extend([b'n'; 100_000].into_iter().chain([0]));
    let table = cubin.len() as u64;
    // Name 0 and type 3, then flags, address, offset and size.
    let section = bytemuck::cast::<_, [u8; 64]>([3u64 << 32, 0, 0, 64, 100_001, 0, 0, 0]);
    cubin.extend(section.repeat(count.into()));
    cubin[40..48].copy_from_slice(&table.to_le_bytes());
    cubin[56..64].copy_from_slice(bytemuck::cast_slice(&[0, 64, count, 0]));
    fails(ImageInfo::parse(cubin), ErrorKind::InvalidImage, &["overlap"]);
}

#[test]
fn random_signatures_read_back_whatever_stands_between_their_tokens() -> Outcome {
    let mut dice = fastrand::Rng::with_seed(7);
    for _ in 0..500 {
        let (mut text, mut expected, mut end) = (Vec::new(), Vec::new(), 0usize);
        for index in 0..dice.usize(..12) {
            let (width, align, count) =
                (1 << dice.usize(..4), 1 << dice.usize(..5), dice.usize(1..40));
            let (declaration, size, align) = match dice.bool() {
                true => (format!(".param .u{} p{index}", 8 * width), width, width),
                false => (format!(".param .align {align} .b8 p{index} [ {count} ]"), count, align),
            };
            text.push(declaration);
            expected.push((end.next_multiple_of(align), size));
            end = end.next_multiple_of(align) + size;
        }
        let gaps = [" ", "\t", "\r\n", " /* ) } .entry */ ", " // .param .u8 x,\n"];
        let tokens = format!(".visible .entry k ( {} ) {{ ret ; }}", text.join(" , "));
        let spaced: String =
            tokens.split(' ').flat_map(|token| [token, gaps[dice.usize(..gaps.len())]]).collect();
        assert_eq!(layout(&params_of(format!("{HEADER}{spaced}"), "k")?), expected, "{spaced}");
    }
    Ok(())
}

#[test]
fn random_damage_gives_an_answer_or_an_error() {
    let (mut dice, mut refused) = (fastrand::Rng::with_seed(2), 0);
    let images = [CUBIN, FATBIN, COMPRESSED_FATBIN, ZSTD_FATBIN, LIBRARY.as_bytes()];
    for image in images.into_iter().cycle().take(5000) {
        let mut image = image.to_vec();
        for _ in 0..dice.usize(1..8) {
            let at = dice.usize(..image.len());
            match dice.u8(..8) {
                0 => _ = image.remove(at),
                _ => image[at] = [0, 0xff, b'{', dice.u8(..)][dice.usize(..4)],
            }
        }
        if let Err(error) = ImageInfo::parse(image) {
            assert_eq!(error.kind(), ErrorKind::InvalidImage);
            refused += 1;
        }
    }
    assert!((1000..4900).contains(&refused), "{refused}");
}

#[cfg(feature = "demangle")]
#[test]
fn names_are_demangled_unless_that_would_explode() -> Outcome {
    let demangled = |name: &str| {
        ImageInfo::parse(format!("{HEADER}.entry {name} {{}}"))?
            .kernels()
            .map(|all| all[0].demangled_name())
    };
    assert_eq!(demangled("__nv_static_23__8e1b5f2c_4_a_cu_3f1d0c9b__Z4initPi")?, "init(int*)");
    assert_eq!(demangled("_ZN4tour7reverseIfEEvPT_")?, "void tour::reverse<float>(float*)");
    // Each substitution doubles the one before it.
    let doubling: String =
        "0123456789ABCDEFGHIJKLMNOPQRSTUV".chars().map(|c| format!("S_IS{c}_S{c}_E")).collect();
    for name in [
        "f",
        "_Z",
        "_Z99short",
        &format!("_Z1f1AS_IS_S_E{doubling}"),
        &format!("_Z1f{}i", "P".repeat(10_000)),
    ] {
        assert_eq!(demangled(name)?, name);
    }
    Ok(())
}
