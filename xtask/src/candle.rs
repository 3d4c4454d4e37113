//! Builds `candle-bundle/`: candle's GPU tests on cudrive, and its models on cudarc and on cudrive.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell;

const TOOLKIT: [&str; 9] = [
    "cuda-version=13.0",
    "cuda-nvcc-tools",
    "cuda-nvcc-impl",
    "cuda-cudart-dev",
    "cuda-cccl",
    "cuda-driver-dev",
    "cuda-nvrtc-dev",
    "libcublas-dev",
    "libcurand-dev",
];
const MODEL: &str = "https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2/resolve/main";
const MODEL_FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
/// The files of candle's tests that use a GPU have one of these.
const GPU_MARKS: [&str; 2] = ["test_device!", "new_cuda"];

struct Builder {
    toolkit: PathBuf,
    /// Holds cargo's output, and what is fetched or generated.
    work: PathBuf,
    programs: PathBuf,
}

pub fn build() -> Result<()> {
    let toolkit = shell::conda_prefix("cuda-13.0", "bin/nvcc", &TOOLKIT.map(String::from))?;
    let (work, bundle) = (shell::root().join("target/candle"), shell::root().join("candle-bundle"));
    let builder = Builder { toolkit, programs: work.join("programs"), work };
    for dir in [&bundle, &builder.programs] {
        shell::empty_dir(dir)?;
    }
    let check = shell::root().join("ports/candle/check");
    builder.make(builder.cargo(&check, "build")?, "check-cudarc")?;
    let (core, nn) =
        (shell::source_of("candle-core", &check)?, shell::source_of("candle-nn", &check)?);
    let mut tests = builder.patched(&check, "test")?;
    tests.env("CANDLE_TEST_MODULES", builder.list_tests(&[&core, &nn])?);
    builder.make(
        tests.args(["--no-run", "--features=cudrive", "--test=upstream"]),
        "integration-tests",
    )?;
    builder.make(builder.patched(&check, "build")?.arg("--features=cudrive"), "check-cudrive")?;
    let mut unit_tests = builder.patched(&builder.copy_of(&core)?, "test")?;
    builder.make(unit_tests.args(["--no-run", "--features=cuda", "--lib"]), "unit-tests")?;
    builder.add_model()?;

    // The programs share most of their bytes, which only a large dictionary finds.
    let (archive, mut tar) = (bundle.join("programs.tar.xz"), Command::new("tar"));
    tar.env("XZ_OPT", "--lzma2=preset=4,dict=256MiB").arg("-cJf").arg(&archive);
    shell::run(tar.arg("--sort=name").arg("-C").arg(&builder.programs).arg("."))?;
    fs::copy(check.join("run.sh"), bundle.join("run.sh"))?;
    println!("candle-bundle/ is ready ({} MiB)", fs::metadata(archive)?.len() >> 20);
    Ok(())
}

impl Builder {
    /// candle's kernels are compiled for the GPU that `CUDA_COMPUTE_CAP` names, and otherwise for an H100.
    fn cargo(&self, dir: &Path, command: &str) -> Result<Command> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path = [self.toolkit.join("bin")].into_iter().chain(std::env::split_paths(&path));
        let mut cargo = shell::cargo();
        cargo.current_dir(dir).args([
            command,
            "--release",
            "--message-format=json-render-diagnostics",
        ]);
        cargo.env("CUDA_COMPUTE_CAP", std::env::var_os("CUDA_COMPUTE_CAP").unwrap_or("90".into()));
        cargo.env("PATH", std::env::join_paths(path)?).env("CUDA_HOME", &self.toolkit);
        cargo
            .env("LIBRARY_PATH", self.toolkit.join("lib"))
            .env("CARGO_TARGET_DIR", self.work.join("target"));
        cargo.env("CARGO_PROFILE_RELEASE_STRIP", "true");
        Ok(cargo)
    }

    fn patched(&self, dir: &Path, command: &str) -> Result<Command> {
        let mut cargo = self.cargo(dir, command)?;
        cargo.arg(format!(
            "--config=patch.crates-io.cudarc.path={:?}",
            shell::root().join("ports/candle")
        ));
        Ok(cargo)
    }

    /// Runs `cargo`, and copies the last program that it builds.
    fn make(&self, mut cargo: impl std::borrow::BorrowMut<Command>, name: &str) -> Result<()> {
        let output = shell::output(cargo.borrow_mut())?;
        let messages =
            output.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let is_patched = messages.iter().any(|message| {
            message["package_id"].as_str().is_some_and(|id| id.contains("ports/candle#"))
        });
        ensure!(is_patched != name.ends_with("cudarc"), "{name} was built on the wrong cudarc");
        let is_test = name.ends_with("tests");
        let wanted = messages.iter().rev().filter(|message| message["profile"]["test"] == is_test);
        let program = { wanted }
            .find_map(|message| message["executable"].as_str())
            .context("cargo built no program")?;
        Ok(fs::copy(program, self.programs.join(name)).map(drop)?)
    }

    /// Writes a module for each file of GPU tests, and returns where.
    fn list_tests(&self, crates: &[&Path]) -> Result<PathBuf> {
        let mut modules = Vec::new();
        for dir in crates {
            for entry in dir.join("tests").read_dir()? {
                let path = entry?.path();
                let is_rust = path.extension().is_some_and(|extension| extension == "rs");
                if is_rust
                    && fs::read_to_string(&path)
                        .is_ok_and(|code| GPU_MARKS.iter().any(|mark| code.contains(mark)))
                {
                    modules.push(format!(
                        "#[path = {path:?}]\nmod {};\n",
                        path.file_stem().unwrap_or_default().display()
                    ));
                }
            }
        }
        modules.sort();
        let list = self.work.join("modules.rs");
        fs::write(&list, modules.concat())?;
        Ok(list)
    }

    /// The copy gets the same versions of dependencies.
    fn copy_of(&self, core: &Path) -> Result<PathBuf> {
        let copy = self.work.join("candle-core");
        shell::copy_as_workspace(core, &copy)?;
        fs::copy(shell::root().join("ports/candle/check/Cargo.lock"), copy.join("Cargo.lock"))?;
        Ok(copy)
    }

    fn add_model(&self) -> Result<()> {
        let whole = self.work.join("model");
        fs::create_dir_all(&whole)?;
        for name in MODEL_FILES.into_iter().filter(|name| !whole.join(name).exists()) {
            let mut curl = Command::new("curl");
            curl.args([
                "--fail",
                "--silent",
                "--show-error",
                "--location",
                "--remove-on-error",
                "--output",
            ]);
            shell::run(curl.arg(whole.join(name)).arg(format!("{MODEL}/{name}")))?;
        }
        let mut trim = Command::new(self.programs.join("check-cudrive"));
        trim.env("LD_LIBRARY_PATH", self.toolkit.join("lib"));
        shell::run(trim.arg("trim").arg(whole).arg(self.programs.join("model")))
    }
}
