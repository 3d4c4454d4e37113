//! Running nvcc.

mod find;
mod flags;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

pub(crate) use self::find::VARIABLES;
use self::flags::{Flags, plain_path};
use crate::Build;
use crate::error::{Result, bail, cannot};

pub(crate) struct Nvcc {
    pub path: PathBuf,
    flags: Flags,
}

/// A file that has been compiled for all of its architectures.
pub(crate) struct Compiled {
    pub image: Vec<u8>,
    /// One module for each virtual architecture.
    pub ptx: Vec<String>,
    /// The file and all that it includes.
    pub inputs: BTreeSet<PathBuf>,
    pub warnings: String,
}

impl Nvcc {
    pub fn new(build: &Build) -> Result<Self> {
        Ok(Self { flags: Flags::new(build)?, path: find::find(build.nvcc.as_deref())? })
    }

    pub fn compile(&self, file: &Path) -> Result<Compiled> {
        let (source, dir) = (fs::read(file).map_err(cannot("read", file))?, scratch_dir()?);
        if source.starts_with(b"\xff\xfe") || source.starts_with(b"\xfe\xff") {
            bail!("{file:?} is saved as UTF-16, which nvcc cannot read: save it as UTF-8");
        }
        let (image, mut command) = (dir.path().join("image"), self.command(file)?);
        // cudrive reads an uncompressed image with no feature, and a flag of the user's may still compress it.
        let has_choice = self.flags.others.iter().any(|flag| flag.contains("compress"));
        command.args((!has_choice).then_some("--no-compress")).args(&self.flags.targets);
        command.args(["-fatbin", "--keep", "--keep-dir"]).arg(dir.path()).arg("-o").arg(&image);
        let warnings = self.succeed(&mut command, &format!("compile {file:?}"))?;

        let (mut ptx, mut inputs) = (Vec::new(), BTreeSet::from([file.to_owned()]));
        let kept = dir.path().read_dir().map_err(cannot("read", dir.path()))?;
        for path in BTreeSet::from_iter(kept.flatten().map(|entry| entry.path())) {
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("ptx") => ptx.push(read_text(&path)?),
                Some("ii") => inputs.extend(included_files(&read_text(&path)?)),
                _ => {}
            }
        }
        Ok(Compiled {
            image: fs::read(&image).map_err(cannot("read", &image))?,
            ptx,
            inputs,
            warnings,
        })
    }

    /// Compiles to PTX with debug information. `target` is as PTX gives it, such as `sm_90a`.
    pub fn debug_ptx(&self, file: &Path, target: &str) -> Result<String> {
        let (dir, mut command) = (scratch_dir()?, self.command(file)?);
        let ptx = dir.path().join("debug.ptx");
        command.args(["-G", "-w", "-ptx", &virtual_architecture(target), "-o"]).arg(&ptx);
        self.succeed(
            &mut command,
            &format!("compile {file:?} with -G, which gives its kernels' types"),
        )?;
        read_text(&ptx)
    }

    /// As [`debug_ptx`](Self::debug_ptx), with `code` after the contents of `file`.
    pub fn debug_ptx_with(&self, file: &Path, target: &str, code: &str) -> Result<String> {
        let dir = scratch_dir()?;
        self.debug_ptx(&extend(file, code, &dir)?, target)
    }

    /// Compiles `code` after the contents of `file`, and returns all of the compiler's errors.
    pub fn errors_in(&self, file: &Path, target: &str, code: &str) -> Result<String> {
        let dir = scratch_dir()?;
        let mut command = self.command(&extend(file, code, &dir)?)?;
        command.args([
            "-w",
            "-Xcudafe=--error_limit=1000000",
            "-ptx",
            &virtual_architecture(target),
            "-o",
        ]);
        Ok(messages(&self.run(command.arg(dir.path().join("unused.ptx")))?))
    }

    fn command(&self, file: &Path) -> Result<Command> {
        let (mut command, file) = (Command::new(&self.path), plain_path(file)?);
        let file = if file.starts_with('-') { format!("./{file}") } else { file.to_owned() };
        command.args(["-x", "cu", &file]).args(&self.flags.others);
        Ok(command)
    }

    fn run(&self, command: &mut Command) -> Result<Output> {
        command.output().map_err(cannot("run", &self.path))
    }

    /// Returns the compiler's warnings.
    fn succeed(&self, command: &mut Command, task: &str) -> Result<String> {
        let output = self.run(command)?;
        let messages = messages(&output);
        if !output.status.success() {
            bail!(
                "nvcc cannot {task} ({}):\n\n{messages}\n\n{}\nThe command was {command:?}",
                output.status,
                remedy(&messages)
            );
        }
        Ok(messages)
    }
}

/// Writes a source file in `dir` that includes `file` and then has `code`.
fn extend(file: &Path, code: &str, dir: &TempDir) -> Result<PathBuf> {
    let (file, source) =
        (std::path::absolute(file).map_err(cannot("find", file))?, dir.path().join("extended.cu"));
    let include = format!("#include \"{}\"\n", plain_path(&file)?);
    fs::write(&source, include + code).map_err(cannot("write", &source))?;
    Ok(source)
}

fn remedy(messages: &str) -> &'static str {
    let mentions = |words: &[&str]| words.iter().any(|word| messages.contains(word));
    if mentions(&[
        "Failed to preprocess host compiler",
        "Cannot find compiler",
        "unsupported GNU version",
    ]) {
        "nvcc needs a C++ compiler that it supports: install one, and set NVCC_CCBIN to its path."
    } else if mentions(&["Unsupported gpu architecture"]) {
        "Choose an architecture that `nvcc --list-gpu-code` prints, or another toolkit."
    } else if mentions(&["No such file", "cannot open source file"]) {
        "Add the missing file's folder with Build::include or -I. CUDA's own headers may be a separate package."
    } else if mentions(&["nvcc fatal"]) {
        "Correct the flags."
    } else {
        "Correct the source. If it needs a newer GPU, choose one with Build::architecture or --arch."
    }
}

fn messages(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stderr[..], &output.stdout].concat()).trim().to_owned()
}

fn virtual_architecture(target: &str) -> String {
    format!("-arch={}", target.replace("sm_", "compute_"))
}

fn scratch_dir() -> Result<TempDir> {
    let parent = std::env::temp_dir();
    plain_path(&parent)?;
    tempfile::tempdir().map_err(cannot("create a folder in", &parent))
}

fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path).map_err(cannot("read", path))?).into_owned())
}

/// Returns the files that the line markers of preprocessed source name, as in `# 1 "a.cuh" 1`.
///
/// nvcc's own list of dependencies covers only one architecture.
fn included_files(preprocessed: &str) -> impl Iterator<Item = PathBuf> {
    let markers = preprocessed
        .lines()
        .filter(|line| line.starts_with("# 1 ") || line.starts_with("#line 1 "));
    let names = markers.filter_map(|line| Some(line.split_once('"')?.1.rsplit_once('"')?.0));
    let paths = names.map(|name| PathBuf::from(name.replace("\\\\", "\\").replace("\\\"", "\"")));
    paths.filter(|path| path.is_file())
}
