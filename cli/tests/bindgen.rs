//! `cudrive bindgen`, and what `inspect` says of its images. Most of these tests need nvcc.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels");

fn cudrive(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cudrive"));
    command.current_dir(dir);
    command
}

/// Its errors if it fails, and otherwise its output.
fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn folder_with(files: &[(&str, &[u8])]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    dir
}

#[track_caller]
fn fails(command: &mut Command, words: &[&str]) {
    let error = outcome(command).unwrap_err();
    words.iter().for_each(|word| assert!(error.contains(word), "{word:?} is not in: {error}"));
}

#[test]
fn with_no_nvcc_the_error_says_how_to_get_one() {
    let dir = folder_with(&[("k.cu", b"")]);
    let bindgen = || {
        let mut command = cudrive(dir.path());
        command.env_clear().args(["bindgen", "k.cu", "--out", "out"]);
        command
    };
    fails(bindgen().env("CUDRIVE_NVCC", "nowhere/nvcc"), &["CUDRIVE_NVCC is \"nowhere/nvcc\""]);
    // These two folders are searched whatever the environment says.
    let has_toolkit = ["/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc"]
        .iter()
        .any(|path| Path::new(path).exists());
    fails(
        &mut bindgen(),
        if has_toolkit { &["k.cu"] } else { &["cannot find nvcc", "pip install", "CUDRIVE_NVCC"] },
    );
    assert!(!dir.path().join("out").exists());
}

#[test]
fn nothing_is_overwritten_and_no_name_reaches_a_shell() {
    let hostile = "a$(touch hit).cu";
    let dir = folder_with(&[
        ("main.cu", b""),
        ("main.rs", b"fn main() {}"),
        (hostile, b""),
        ("wide.cu", b"\xff\xfe/\0/\0"),
    ]);
    for (file, words) in [
        ("main.cu", "was not generated"),
        (hostile, "shell"),
        ("wide.cu", "UTF-16"),
        ("none.cu", "cannot read"),
    ] {
        let mut command = cudrive(dir.path());
        // Each is refused before this would be run as the compiler.
        command
            .env("CUDRIVE_NVCC", env!("CARGO_BIN_EXE_cudrive"))
            .args(["bindgen", file, "--out", "."]);
        fails(&mut command, &[words]);
    }
    assert_eq!(fs::read(dir.path().join("main.rs")).unwrap(), b"fn main() {}");
    assert_eq!(dir.path().read_dir().unwrap().count(), 4);
}

#[test]
#[ignore = "needs nvcc"]
fn any_toolkit_writes_the_bindings_that_are_checked_in() {
    let dir = tempfile::tempdir().unwrap();
    let source = format!("{KERNELS}/bindings.cu");
    outcome(cudrive(dir.path()).args(["bindgen", &source, "--out=.", "--map=float2=[f32; 2]"]))
        .unwrap();
    let [fresh, checked_in] = [dir.path(), Path::new(KERNELS)].map(|dir| {
        let text = fs::read_to_string(dir.join("bindings.rs")).unwrap();
        let mut lines = Vec::from_iter(
            text.lines().filter(|line| !line.contains("static IMAGES")).map(str::to_owned),
        );
        lines.push(
            outcome(cudrive(dir).args(["inspect", "--name=many", "bindings.fatbin"]))
                .unwrap()
                .split_once("\n\n")
                .unwrap()
                .1
                .into(),
        );
        lines
    });
    assert_eq!(fresh, checked_in);
}

#[test]
#[ignore = "needs nvcc"]
fn each_architecture_gets_code_and_may_have_kernels_of_its_own() {
    let source = "\u{feff}#include \"type.cuh\"\r\n\
        struct Big { int x[4]; };\r\n\
        extern \"C\" __global__ void old(const __grid_constant__ Big unused, const __grid_constant__ Big used, Real *x) { *x = used.x[N]; }\r\n\
        #if __CUDA_ARCH__ >= 900\r\nextern \"C\" __global__ void recent(const Real *y) {}\r\n#endif\r\n";
    let dir = folder_with(&[
        ("my kernels.cu", source.as_bytes()),
        ("my headers/type.cuh", b"typedef double Real;"),
    ]);
    let flags = [
        "-Imy headers",
        "-DN=1",
        "-gencode",
        "arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
    ];
    outcome(
        cudrive(dir.path())
            .args(["bindgen", "my kernels.cu", "--out", "new/folder", "--"])
            .args(flags),
    )
    .unwrap();
    let bindings = fs::read_to_string(dir.path().join("new/folder/my kernels.rs")).unwrap();
    for part in [
        "used: Big,\n            x: impl cudrive::ArgFor<cudrive::Out<f64>>",
        "fn recent(",
        "y: impl cudrive::ArgFor<cudrive::In<f64>>",
    ] {
        assert!(bindings.contains(part), "{part:?} is not in: {bindings}");
    }
    let targets =
        outcome(cudrive(dir.path()).args(["inspect", "new/folder/my kernels.fatbin"])).unwrap();
    assert!(
        ["cubin for sm_80", "cubin for sm_90"].iter().all(|target| targets.contains(target)),
        "{targets}"
    );
    assert!(
        targets.lines().any(|line| line.starts_with("  PTX") && line.ends_with("sm_80")),
        "{targets}"
    );
}

#[test]
#[ignore = "needs nvcc"]
fn structs_that_nvcc_describes_oddly_still_get_their_fields() {
    let source = "namespace geo { struct alignas(16) Unread { float x, y, z; }; }  struct Unknown;
        struct Base { float a = 1; char c = 0; };  struct Derived : Base { float e; union { int i; float f; }; struct { int n; } inner; };
        __global__ void k(const geo::Unread *unread, Unknown *unknown, Derived d, float *out) { *out = *(const float *)unread + d.a; }";
    let dir = folder_with(&[("odd.cu", source.as_bytes())]);
    outcome(cudrive(dir.path()).args(["bindgen", "odd.cu", "--out=."])).unwrap();
    let bindings = fs::read_to_string(dir.path().join("odd.rs")).unwrap();
    let bindings = Vec::from_iter(bindings.split_whitespace()).join(" ");
    for part in [
        "unread: impl cudrive::ArgFor<cudrive::In<Unread>>, unknown: impl cudrive::ArgFor<cudrive::Out<T0>>",
        "align(16))] pub struct Unread { pub x: f32,",
        "struct Derived { pub a: f32, pub c: i8, pub _padding_at_5: [u8; 3], pub e: f32, pub unnamed: Derived_unnamed, pub inner: Derived_inner, }",
    ] {
        assert!(bindings.contains(part), "{part:?} is not in: {bindings}");
    }
}

#[test]
#[ignore = "needs nvcc"]
fn several_files_share_the_types_that_are_the_same_and_no_name() {
    let source = |field| {
        format!(
            "struct Same {{ int x; }}; struct Other {{ {field} y; }}; __global__ void init(Same s, Other *o) {{ o->y = s.x + N; }}"
        )
    };
    let dir =
        folder_with(&[("a.cu", source("int").as_bytes()), ("b.cu", source("float").as_bytes())]);
    let build =
        cudrive_build::Build::new().files(["a.cu", "b.cu"].map(|name| dir.path().join(name)));
    build
        .define("N", "max(1, 2)")
        .out_dir(dir.path())
        .cargo_metadata(false)
        .generate("both")
        .unwrap();
    let bindings = fs::read_to_string(dir.path().join("both.rs")).unwrap();
    let parts = [
        "unsafe fn init_a(",
        "unsafe fn init_b(",
        "struct Same",
        "struct Other",
        "Out<Other_>",
        "libraries[1]",
    ];
    assert_eq!(parts.map(|part| bindings.matches(part).count()), [1, 1, 1, 2, 1, 1], "{bindings}");
    assert!(["both.0.fatbin", "both.1.fatbin"].iter().all(|name| dir.path().join(name).exists()));
}

#[test]
#[ignore = "needs nvcc"]
fn a_source_that_does_not_compile_gives_the_place_and_a_remedy() {
    let dir = folder_with(&[
        ("typo.cu", b"__global__ void k(int *x) {\n    *x = missing; // \x1b[2J\n}"),
        ("include.cu", b"\n#include \"absent.cuh\""),
        ("template.cu", b"template <class T> __global__ void k(T *x) {}"),
    ]);
    for (arguments, words) in [
        (&["typo.cu"][..], &["typo.cu(2): error", "\"missing\"", "Correct the source"][..]),
        (&["include.cu"], &["include.cu:2", "absent.cuh", "-I"]),
        (&["template.cu"], &["no kernels", "needs an instance"]),
        (&["template.cu", "--arch=sm_11"], &["--list-gpu-code"]),
    ] {
        let error = outcome(cudrive(dir.path()).args(["bindgen", "--out=out"]).args(arguments))
            .unwrap_err();
        assert!(
            words.iter().all(|word| error.contains(word)) && !error.contains('\x1b'),
            "{error}"
        );
    }
    assert!(!dir.path().join("out").exists());
}

/// Has cargo download a crate, and returns its folder.
fn fetch(name: &str, version: &str) -> PathBuf {
    outcome(
        Command::new(env!("CARGO"))
            .current_dir(std::env::temp_dir())
            .args(["info", &format!("{name}@{version}")]),
    )
    .unwrap();
    let home = std::env::var_os("CARGO_HOME")
        .map_or_else(|| std::env::home_dir().unwrap().join(".cargo"), PathBuf::from);
    let registries = home.join("registry/src").read_dir().unwrap();
    registries
        .map(|entry| entry.unwrap().path().join(format!("{name}-{version}")))
        .find(|dir| dir.exists())
        .unwrap()
}

#[test]
#[ignore = "needs nvcc, and downloads candle's kernels"]
fn what_candles_kernels_write_agrees_with_their_const() {
    let (sources, dir) =
        (fetch("candle-kernels", "0.11.1").join("src"), tempfile::tempdir().unwrap());
    let (mut kernels, mut pointers, mut disagreements) = (0, 0, Vec::new());
    for file in ["affine", "cast", "conv", "fill", "indexing", "reduce", "sort", "ternary", "unary"]
    {
        let mut bindgen = cudrive(dir.path());
        bindgen.arg("bindgen").arg(sources.join(format!("{file}.cu")));
        outcome(bindgen.args([
            "--out=.",
            "--",
            "-arch=compute_80",
            "-std=c++17",
            "--expt-relaxed-constexpr",
        ]))
        .unwrap();
        let bindings = fs::read_to_string(dir.path().join(format!("{file}.rs"))).unwrap();
        let report =
            outcome(cudrive(dir.path()).args(["inspect", "--json", &format!("{file}.fatbin")]))
                .unwrap();
        let report: Value = serde_json::from_str(&report).unwrap();
        // Both list the kernels in the order of the PTX.
        let (methods, listed) = (
            Vec::from_iter(bindings.split("pub unsafe fn ").skip(1)),
            report["kernels"].as_array().unwrap(),
        );
        assert_eq!(methods.len(), listed.len());
        for (method, kernel) in methods.into_iter().zip(listed) {
            kernels += 1;
            for (line, param) in method.lines().skip(4).zip(kernel["params"].as_array().unwrap()) {
                assert!(!line.contains("Bytes"), "{method}");
                if let Some(is_output) = line.contains("ArgFor").then(|| line.contains("::Out<")) {
                    pointers += 1;
                    assert!(!is_output || param["written"] != false, "{method}");
                    disagreements.extend(
                        (param["written"] != is_output)
                            .then(|| format!("{}:{line}", kernel["name"])),
                    );
                }
            }
        }
    }
    println!("{} of {pointers} pointers in {kernels} kernels disagree", disagreements.len());
    assert!(kernels > 400 && 100 * disagreements.len() <= pointers, "{kernels} {disagreements:?}");
}
