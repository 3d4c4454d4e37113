//! The crate that `docs/bindings.md` shows, built outside the checkout as a user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::shell;

/// The toolkit of the oldest driver that the GPU tests run on.
const WHEELS: &str = "cuda-toolkit[nvcc,cccl]==13.0.*";

/// Returns a folder of Python packages that has nvcc, after pip has fetched it.
fn nvcc_wheels() -> Result<PathBuf> {
    let dir = shell::tool_dir("nvcc-wheels");
    if !dir.join("nvidia").exists() {
        shell::run(
            Command::new("python3")
                .args(["-m", "pip", "install", "--quiet", WHEELS, "--target"])
                .arg(&dir),
        )?;
    }
    Ok(dir)
}

/// Writes each of the page's code blocks that starts with a comment to the file that the comment names.
pub fn create() -> Result<TempDir> {
    let (dir, page) =
        (tempfile::tempdir()?, fs::read_to_string(shell::root().join("docs/bindings.md"))?);
    for block in page.split("```").skip(1).step_by(2) {
        let (_, code) = block.split_once('\n').unwrap_or_default();
        let first = code.lines().next().unwrap_or_default();
        if let Some(name) = first.strip_prefix("// ").or(first.strip_prefix("# ")) {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(dir.path()))?;
            let root = format!("{:?}", shell::root());
            fs::write(path, code.replace("\"../cudrive", root.trim_end_matches('"')))?;
        }
    }
    Ok(dir)
}

pub fn cargo_test(dir: &Path) -> Result<Command> {
    let mut cargo = shell::cargo();
    cargo.current_dir(dir).env("PYTHONPATH", nvcc_wheels()?);
    cargo
        .env("CARGO_TARGET_DIR", shell::root().join("target/outside"))
        .args(["test", "--quiet", "--lib"]);
    Ok(cargo)
}

/// Runs the crate's test, and checks that cargo notices a change to an included file.
pub fn test() -> Result<()> {
    let dir = create()?;
    let (source, header) =
        (dir.path().join("kernels/saxpy.cu"), dir.path().join("kernels/the sign.cuh"));
    let passes = || -> Result<bool> {
        let output = cargo_test(dir.path())?.output()?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(stdout.contains("running 1 test"), "the crate does not build:\n{stderr}");
        Ok(output.status.success())
    };
    ensure!(passes()?, "the test fails");
    fs::write(
        &source,
        format!(
            "#include \"the sign.cuh\"\n{}",
            fs::read_to_string(&source)?.replace("+= a", "+= SIGN a")
        ),
    )?;
    fs::write(&header, "#define SIGN -")?;
    ensure!(!passes()?, "a change to the source goes unnoticed");
    fs::write(&header, "#define SIGN +")?;
    ensure!(passes()?, "a change to an included file goes unnoticed");
    Ok(())
}
