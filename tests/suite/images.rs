//! Loading PTX, cubins and fatbins, as people save them and as they get damaged.

use crate::support::*;

pub const CUBIN: &[u8] = include_bytes!("../../kernels/images.sm_90.cubin");
pub const OLD_CUBIN: &[u8] = include_bytes!("../../kernels/images.sm_50.cubin");
pub const FATBIN: &[u8] = include_bytes!("../../kernels/images.fatbin");
pub const COMPRESSED_FATBIN: &[u8] = include_bytes!("../../kernels/images.compressed.fatbin");
pub const ZSTD_FATBIN: &[u8] = include_bytes!("../../kernels/images.zstd.fatbin");
pub const SEVEN: [(usize, usize); 7] =
    [(0, 1), (8, 8), (16, 2), (32, 16), (48, 3), (56, 8), (64, 1)];

pub fn layout(kernel: &Kernel) -> Result<Vec<(usize, usize)>> {
    Ok(kernel.params()?.iter().map(|param| (param.offset(), param.size())).collect())
}

pub fn runs(gpu: &Gpu, library: Library) -> Outcome {
    let mut buffer = gpu.a.upload(&[1u32, 2])?;
    // SAFETY: the kernel updates two words.
    unsafe { gpu.a.launch(&library.kernel("add_one")?, threads(2), (&mut buffer, 2u32))? };
    assert_eq!(gpu.a.download(&buffer)?, [2, 3]);
    Ok(())
}

/// At an odd address, with junk after it.
fn loads_unaligned(gpu: &Gpu, image: &[u8]) -> Outcome {
    let padded = [&[0xff], image, b" junk }"].concat();
    let library = gpu.ctx.load_library(&padded[1..=image.len()])?;
    assert_eq!(layout(&library.kernel("seven")?)?, SEVEN);
    runs(gpu, library)
}

/// The same PTX, as different editors and programs save it.
pub fn saved_forms() -> Vec<Vec<u8>> {
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(order).collect::<Vec<u8>>()
    };
    let marked = format!("\u{feff}{IMAGES}");
    vec![
        IMAGES.into(),
        format!("{IMAGES}\0").into_bytes(),
        format!("{IMAGES}\0junk").into_bytes(),
        IMAGES.replace('\n', "\r\n").into_bytes(),
        IMAGES.replace('\n', "\r").into_bytes(),
        IMAGES.replace('\t', "\u{a0}").into_bytes(),
        format!("// Größe ≤ 😀\n/* é .entry ghost( */\n{IMAGES}").into_bytes(),
        [b"// Gr\xf6\xdfe\n", IMAGES.as_bytes()].concat(),
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(IMAGES, u16::to_le_bytes),
    ]
}

#[test]
fn ptx_loads_however_it_was_saved() {
    anywhere(|gpu| saved_forms().iter().try_for_each(|form| loads_unaligned(gpu, form)));
}

#[test]
fn a_nul_that_would_lose_code_is_an_error_that_names_it() {
    anywhere(|gpu| {
        for at in 0..=IMAGES.rfind('}').unwrap() {
            let text = format!("{}\0{}", &IMAGES[..at], &IMAGES[at..]);
            let line = format!("NUL byte at line {}", IMAGES[..at].matches('\n').count() + 1);
            fails(gpu.ctx.load_library(&text), ErrorKind::InvalidImage, &[&line]);
            fails(ImageInfo::parse(&text), ErrorKind::InvalidImage, &[&line]);
        }
        for more in [".global .u32 late;", "\0\0.func f() { ret; }", LIBRARY] {
            let text = format!("{IMAGES}\0{more}");
            let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            fails(gpu.ctx.load_library(wide), ErrorKind::InvalidImage, &["NUL"]);
            fails(gpu.ctx.link_library([text]), ErrorKind::InvalidImage, &["NUL"]);
        }
        for junk in [&b"\0\0\0\n"[..], b"\0\xff\xfe} {\"", b"\0config.global\0.version\0.entry"] {
            runs(gpu, gpu.ctx.load_library([IMAGES.as_bytes(), junk].concat())?)?;
        }
        let mut fatbin = FATBIN.to_vec();
        fatbin[FATBIN.windows(8).rposition(|word| word == b".visible").unwrap() - 1] = 0;
        fails(gpu.ctx.load_library(fatbin), ErrorKind::InvalidImage, &["NUL"]);
        Ok(())
    });
}

#[test]
fn a_fatbin_entry_that_points_outside_the_image_never_reaches_the_driver() {
    anywhere(|gpu| {
        let refuses = |image: &[u8], at: usize, value: u32, words| {
            let mut image = image.to_vec();
            image[at..at + 4].copy_from_slice(&value.to_le_bytes());
            let error = fails(gpu.ctx.load_library(image), ErrorKind::InvalidImage, &[words]);
            assert_eq!(error.code(), None);
        };
        // The first entry's header starts at byte 16.
        refuses(FATBIN, 16 + 20, 1 << 30, "cut short or damaged");
        refuses(FATBIN, 16 + 32, 1 << 30, "an entry's name");
        refuses(FATBIN, 16 + 36, 1 << 30, "an entry's name");
        if cfg!(feature = "decompress") {
            refuses(COMPRESSED_FATBIN, 16 + 16, 100, "fatbin is damaged");
            refuses(COMPRESSED_FATBIN, 16 + 56, 100, "fatbin is damaged");
        }
        Ok(())
    });
}

#[test]
fn fatbins_load_unaligned() {
    anywhere(|gpu| {
        [FATBIN, COMPRESSED_FATBIN, ZSTD_FATBIN]
            .into_iter()
            .try_for_each(|image| loads_unaligned(gpu, image))
    });
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn a_cubin_loads_unaligned() {
    anywhere(|gpu| loads_unaligned(gpu, CUBIN));
}

#[test]
fn the_emulator_says_that_it_cannot_run_a_cubin() {
    emulated(|gpu| {
        fails(gpu.ctx.load_library(CUBIN), ErrorKind::Unsupported, &["runs PTX, not cubins"]);
        Ok(())
    });
}

#[test]
fn a_binary_image_cut_at_any_length_is_an_error() {
    anywhere(|gpu| {
        for image in [CUBIN, OLD_CUBIN, FATBIN, COMPRESSED_FATBIN] {
            for len in 0..image.len() {
                let error =
                    fails(gpu.ctx.load_library(&image[..len]), ErrorKind::InvalidImage, &[]);
                assert!(
                    error.code().is_none() && (len < 4 || error.to_string().contains("cut short")),
                    "{len}: {error}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn damaged_images_never_panic() {
    emulated(|gpu| {
        let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
        for image in
            [CUBIN, FATBIN, COMPRESSED_FATBIN, IMAGES.as_bytes()].into_iter().cycle().take(4000)
        {
            let mut image = image.to_vec();
            for _ in 0..random.usize(1..6) {
                let at = random.usize(..if random.clone().bool() { 128 } else { image.len() });
                image[at] = [0, 0xff, b'9', random.u8(..)][random.usize(..4)];
            }
            refused += usize::from(
                gpu.ctx.load_library(image).and_then(|library| library.kernel("seven")).is_err(),
            );
        }
        assert!((1000..4000).contains(&refused), "{refused}");
        Ok(())
    });
}

#[test]
fn bad_code_fails_at_load_with_the_log_and_the_remedy() {
    anywhere(|gpu| {
        let capability = gpu.ctx.device().compute_capability()?;
        let (own, driver) = (
            format!("sm_{}{}", capability.major(), capability.minor()),
            driver_version()?.to_string(),
        );
        let load = |from: &str, to: &str| gpu.ctx.load_library(IMAGES.replacen(from, to, 1));

        let line = IMAGES.lines().position(|line| line.contains("ret;")).unwrap() + 1;
        let error = fails(
            load("ret;", "retire;"),
            ErrorKind::InvalidImage,
            &[&format!("line {line}"), "retire"],
        );
        assert!(error.jit_log().unwrap().contains("retire"));
        fails(
            load(".version 8.0", ".version 99.0"),
            ErrorKind::InvalidImage,
            &["PTX 99.0", &driver, "update the driver"],
        );
        fails(
            load("sm_75", "sm_999"),
            ErrorKind::InvalidImage,
            &["sm_999", &format!("must target {own}")],
        );
        fails(
            gpu.ctx.load_library(OLD_CUBIN),
            ErrorKind::InvalidImage,
            &["cubin for sm_50", &format!("compile for {own}")],
        );
        fails(gpu.ctx.load_library(&IMAGES[..IMAGES.len() / 2]), ErrorKind::InvalidImage, &[]);
        Ok(())
    });
}

#[test]
fn what_is_no_image_is_told_what_it_looks_like() {
    anywhere(|gpu| {
        let host_program = [&CUBIN[..18], &[62, 0], &CUBIN[20..]].concat();
        let cases: [(&[u8], &str); 10] = [
            (b"!<arch>\n", "link_library"),
            (b"", "empty"),
            (b" \n", "empty"),
            (b"kernels/vector.ptx", "path"),
            (br"C:\kernels\vector", "path"),
            (include_bytes!("../../kernels/vector.cu"), "CUDA C++"),
            (b"hello", "not PTX"),
            (b"\x89PNG\r\n\x1a\n\0\0", "not PTX"),
            (b"\xb1\x43\x62\x46\x01\0\0\0", "wrapper"),
            (&host_program, "host program"),
        ];
        cases.into_iter().for_each(|(image, words)| {
            _ = fails(gpu.ctx.load_library(image), ErrorKind::InvalidImage, &[words])
        });
        Ok(())
    });
}

#[test]
fn a_file_loads_with_options_and_its_errors_name_it() {
    anywhere(|gpu| {
        let path = std::env::temp_dir().join(format!("cudrive größe {}.ptx", std::process::id()));
        let missing = fails(gpu.ctx.load_library_file(&path), ErrorKind::Io, &["größe"]);
        assert!(std::error::Error::source(&missing).unwrap().is::<std::io::Error>());
        std::fs::write(&path, IMAGES)?;
        let options = JitOptions::new().optimization_level(1).max_registers(32).line_info(true);
        let loaded = gpu.ctx.load_library_file_with(&options, &path);
        let refused = gpu.ctx.load_library_file_with(&options.optimization_level(5), &path);
        std::fs::remove_file(&path)?;
        fails(refused, ErrorKind::InvalidInput, &["größe", "0 to 4"]);
        runs(gpu, loaded?)
    });
}

#[test]
#[ignore = "needs the real compiler"]
fn a_verbose_log_describes_the_kernels() {
    anywhere(|gpu| {
        // New text, so that the driver's cache does not answer.
        let fresh = format!("// {:?}\n{IMAGES}", std::time::SystemTime::now());
        let library = gpu.ctx.load_library_with(&JitOptions::new().verbose(true), fresh)?;
        assert!(
            library.jit_log().contains("add_one") && library.jit_log().contains("registers"),
            "{}",
            library.jit_log()
        );
        Ok(())
    });
}

pub fn suggests_names(library: &Library) {
    fails(
        library.kernel("ad_one"),
        ErrorKind::NotFound,
        &["\"ad_one\"", "nearest are \"add_one\""],
    );
    fails(
        library.kernel("mangled"),
        ErrorKind::NotFound,
        &["extern \"C\"", "nearest are \"_Z7mangledPi\""],
    );
    fails(library.kernel("sev\0en"), ErrorKind::NotFound, &["nearest are \"seven\""]);
    assert!(
        !fails(library.kernel("\x1b[2J"), ErrorKind::NotFound, &[]).to_string().contains('\x1b')
    );
}

#[test]
fn a_wrong_name_gets_the_nearest_ones() {
    anywhere(|gpu| {
        suggests_names(&gpu.ctx.load_library(IMAGES)?);
        suggests_names(&gpu.ctx.load_library(COMPRESSED_FATBIN)?);
        Ok(())
    });
}

#[test]
fn a_kernel_is_looked_up_once() {
    emulated(|gpu| {
        let first = gpu.library.kernel("narrow")?;
        let calls = driver_calls(|| {
            assert_eq!(gpu.library.clone().kernel("narrow")?.as_raw(), first.as_raw());
            Ok(())
        })?;
        assert_eq!((calls, first.name(), first.params()?), (vec![], "narrow", &[][..]));
        Ok(())
    });
}
