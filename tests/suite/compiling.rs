//! Compiling CUDA C++ at run time, and the cache.

use std::fs;
use std::path::{Path, PathBuf};

use cudrive::nvrtc::{self, Cache, CompileOptions};

use crate::support::*;

const STORE: &str =
    "#include \"value.h\"\nextern \"C\" __global__ void k(unsigned *out) { *out = VALUE; }";

fn entries(dir: &Path) -> Vec<PathBuf> {
    dir.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn storing(value: u32, dir: &Path) -> CompileOptions {
    CompileOptions::new().header("value.h", format!("#define VALUE {value}")).cache(Cache::new(dir))
}

/// Whether it was a hit. The image must store `value` either way.
#[track_caller]
fn hits(options: &CompileOptions, value: u32) -> bool {
    let compiled = nvrtc::compile(options, STORE).unwrap();
    assert!(String::from_utf8_lossy(compiled.image()).contains(&format!(" {value};")));
    compiled.is_from_cache()
}

#[test]
fn with_no_nvrtc_the_error_says_what_was_tried_and_what_to_do() {
    test_harness::in_child("", &[(nvrtc::NVRTC_VARIABLE, "/no/such/nvrtc")], || {
        fails(
            nvrtc::compile(&CompileOptions::new(), ""),
            ErrorKind::NoCompiler,
            &["/no/such/nvrtc", "pip install"],
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn source_with_options_headers_and_templates_compiles_and_runs() {
    anywhere(|gpu| {
        let source = "\u{feff}#include <cuda_fp16.h>\r\n#include \"scale.h\"\r\n\
            namespace n { __device__ int bias = BIAS; }\n\
            template <class T> __global__ void k(T *x) { int unused; *x = scale(*x) + n::bias + sizeof(__half); }";
        let options = CompileOptions::new()
            .flag("-std=c++17")
            .define("BIAS", 100)
            .header("scale.h", "template <class T> __device__ T scale(T x) { return 3 * x; }")
            .name_expression("k<float>")
            .name_expression("k<int>")
            .name_expression("&n::bias");
        let library = gpu.ctx.compile_with(&options, source)?;
        let (mut float, mut int) = (gpu.a.upload(&[0.5f32])?, gpu.a.upload(&[2i32])?);
        // SAFETY: each updates one element.
        unsafe {
            gpu.a.launch(&library.kernel("k<float>")?, threads(1), (&mut float,))?;
            gpu.a.launch(&library.kernel("k<int>")?, threads(1), (&mut int,))?;
        }
        assert_eq!((gpu.a.download(&float)?, gpu.a.download(&int)?), (vec![103.5], vec![108]));
        assert_eq!(
            (
                library.kernel("k<int>")?.name(),
                gpu.a.download(&library.global::<i32>("&n::bias")?)?
            ),
            ("_Z1kIiEvPT_", vec![100])
        );
        assert!(library.jit_log().contains("unused"), "{}", library.jit_log());
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn errors_carry_the_compilers_log() {
    let (options, kind) = (CompileOptions::new().file_name("mine.cu"), ErrorKind::CompileFailed);
    let error =
        fails(nvrtc::compile(&options, "\n__global__ void k() { nope(); }"), kind, &["mine.cu(2)"]);
    assert!(error.jit_log().unwrap().contains("nope"));
    fails(nvrtc::compile(&options.clone().flag("--no-such-flag"), ""), kind, &["no-such-flag"]);
    fails(nvrtc::compile(&options.clone().target("sm_1"), ""), kind, &["arch"]);
    fails(nvrtc::compile(&options.clone().name_expression("absent<int>"), ""), kind, &["absent"]);
    fails(nvrtc::compile(&options, "int a;\0int b;"), ErrorKind::InvalidInput, &["NUL at byte 6"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn the_target_decides_between_ptx_and_a_cubin_with_the_same_parameters() -> Outcome {
    // More than 4 KiB of parameters changes a cubin's records.
    let source =
        "struct Big { char bytes[8000]; }; extern \"C\" __global__ void k(short, Big, double) {}";
    for (target, format) in [
        ("compute_80", ImageFormat::Ptx),
        ("sm_80", ImageFormat::Cubin),
        ("sm_100", ImageFormat::Cubin),
    ] {
        let image = ImageInfo::parse(
            nvrtc::compile(&CompileOptions::new().target(target), source)?.image(),
        )?;
        assert_eq!(
            (image.format(), image.variants()[0].target()),
            (format, &*target.replace("compute", "sm"))
        );
        let kernel = &image.kernels()?[0];
        assert!(kernel.params().unwrap().iter().map(|p| (p.offset(), p.size())).eq([
            (0, 2),
            (2, 8000),
            (8008, 8)
        ]));
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn a_driver_older_than_nvrtc_gets_a_cubin() {
    emulated_as(Config::new().driver_version(12, 0), |gpu| {
        fails(
            gpu.ctx.compile("__global__ void k() {}"),
            ErrorKind::Unsupported,
            &["runs PTX, not cubins"],
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn the_cache_serves_only_the_same_inputs_with_their_names_and_log() -> Outcome {
    let dir = tempfile::tempdir()?;
    let options = storing(71, dir.path());
    assert_eq!(
        [hits(&options, 71), hits(&options, 71), hits(&storing(72, dir.path()), 72)],
        [false, true, false]
    );
    for changed in [
        options.clone().define("OTHER", 1),
        options.clone().target("compute_80"),
        options.clone().name_expression("k"),
    ] {
        assert!(!hits(&changed, 71));
    }
    let source = "#include <cuda_fp16.h>\ntemplate <int> __global__ void t() { int unused; }";
    let [fresh, cached] =
        [(); 2].map(|()| nvrtc::compile(&options.clone().name_expression("t<1>"), source).unwrap());
    assert!(
        cached.is_from_cache()
            && cached.log().contains("unused")
            && cached.image() == fresh.image()
    );
    assert_eq!(cached.lowered_name("t<1>"), Some("_Z1tILi1EEvv"));
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn the_cache_notices_any_change_to_an_included_file() -> Outcome {
    let root = tempfile::tempdir()?;
    let [first, second, cache] =
        ["first", "second dir", "cache"].map(|name| root.path().join(name));
    fs::create_dir_all(&first).and(fs::create_dir_all(second.join("inner")))?;
    fs::write(second.join("value.h"), "#include \"inner/more.h\"")?;
    fs::write(second.join("inner/more.h"), "#pragma once\n#include \"../inner/last.h\"")?;
    let options = CompileOptions::new()
        .flag(format!("--include-path={}", first.display()))
        .include_dir(&second)
        .cache(Cache::new(cache));
    for value in [71, 72] {
        fs::write(second.join("inner/last.h"), format!("#define VALUE {value}"))?;
        assert_eq!([hits(&options, value), hits(&options, value)], [false, true]);
    }
    // A new file comes before the old one. It names the next by a macro, which no cache can follow.
    fs::write(first.join("value.h"), "#define NAME \"hidden.h\"\n#include NAME")?;
    for value in [73, 74] {
        fs::write(first.join("hidden.h"), format!("#define VALUE {value}"))?;
        assert!(!hits(&options, value));
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn a_damaged_entry_is_a_miss_and_an_unusable_folder_is_no_error() -> Outcome {
    let (dir, other) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let options = storing(71, dir.path());
    assert!(!hits(&options, 71) && !hits(&storing(72, other.path()), 72));
    let path = &entries(dir.path())[0];
    let whole = fs::read(path)?;
    let flipped = String::from_utf8_lossy(&whole).replace(" 71;", " 17;").into_bytes();
    for damaged in
        [&[][..], &whole[..whole.len() - 1], &flipped, &fs::read(&entries(other.path())[0])?]
    {
        fs::write(path, damaged)?;
        assert_eq!([hits(&options, 71), hits(&options, 71)], [false, true]);
    }
    assert!(!hits(&storing(71, &path.join("inside a file")), 71));
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn the_cache_drops_what_was_used_longest_ago_and_nothing_foreign() -> Outcome {
    let dir = tempfile::tempdir()?;
    assert!(!hits(&storing(70, dir.path()), 70));
    let cache =
        Cache::new(dir.path()).max_bytes(fs::metadata(&entries(dir.path())[0])?.len() * 5 / 2);
    fs::write(dir.path().join("notes.txt"), [0; 100_000])?;
    let used = |value| {
        // File times can be coarse.
        std::thread::sleep(std::time::Duration::from_millis(20));
        hits(&storing(value, dir.path()).cache(cache.clone()), value)
    };
    assert_eq!([71, 70, 72, 70, 71].map(used), [false, true, false, true, false]);
    assert_eq!((entries(dir.path()).len(), dir.path().join("notes.txt").exists()), (3, true));
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn processes_share_a_small_cache() -> Outcome {
    const VARIABLE: &str = "CUDRIVE_TEST_CACHE";
    let work = || {
        let dir = PathBuf::from(std::env::var(VARIABLE)?);
        let cache = Cache::new(&dir).max_bytes(2000);
        (0..30)
            .map(|round| 70 + round / 2 % 5)
            .for_each(|value| _ = hits(&storing(value, &dir).cache(cache.clone()), value));
        Ok(())
    };
    if test_harness::is_child() {
        test_harness::in_child("", &[], work);
        return Ok(());
    }
    let (dir, name) = (tempfile::tempdir()?, std::thread::current().name().unwrap().to_owned());
    let child = || test_harness::in_child("", &[(VARIABLE, dir.path().to_str().unwrap())], work);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| {
            _ = std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, child).unwrap()
        })
    });
    let bytes: u64 = entries(dir.path()).iter().map(|path| fs::metadata(path).unwrap().len()).sum();
    assert!((1..=2000).contains(&bytes), "{bytes}");
    Ok(())
}

#[test]
#[cfg(unix)]
#[ignore = "needs NVRTC"]
fn the_cache_follows_links_and_padded_flags_and_leaves_out_the_clock() -> Outcome {
    let root = tempfile::tempdir()?;
    let at = |name: &str| root.path().join(name);
    let plain = CompileOptions::new().cache(Cache::new(at("cache")));
    for value in ["71", "72"] {
        fs::create_dir(at(value))?;
        fs::write(at(value).join("value.h"), format!("#define VALUE {value}"))?;
    }
    let linked = plain.clone().include_dir(at("new")).include_dir(at("old"));
    for (new, old) in [("71", "72"), ("72", "71")] {
        for (link, target) in [("new", new), ("old", old)] {
            _ = fs::remove_file(at(link));
            std::os::unix::fs::symlink(at(target), at(link))?;
        }
        assert!(!hits(&linked, new.parse()?));
    }
    let padded = plain.flag(format!("-I{} ", at("71").display()));
    for value in [73, 74] {
        fs::write(at("71/value.h"), format!("#define VALUE {value}"))?;
        assert_eq!([hits(&padded, value), hits(&padded, value)], [false, true]);
    }
    let dated = padded.define("BUILT", "__TIME__");
    assert_eq!([hits(&dated, 74), hits(&dated, 74)], [false, false]);
    Ok(())
}
