//! Where nvcc may be.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::{Result, bail};

const PROGRAM: &str = if cfg!(windows) { "nvcc.exe" } else { "nvcc" };
/// Each names the program itself.
const CHOICES: [&str; 3] = ["CUDRIVE_NVCC", "NVCC", "CUDACXX"];
/// Each names a folder that has nvcc in its `bin`.
const PREFIXES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"];

/// The variables whose change should cause a rebuild. `PATH` differs too often, as between an editor and a shell.
pub(crate) const VARIABLES: [&str; 11] = [
    CHOICES[0],
    CHOICES[1],
    CHOICES[2],
    PREFIXES[0],
    PREFIXES[1],
    PREFIXES[2],
    PREFIXES[3],
    "VIRTUAL_ENV",
    "NVCC_CCBIN",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
];

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Returns the absolute folders in a search path. An empty entry must not run code from the current folder.
fn search_path(name: &str) -> Vec<PathBuf> {
    variable(name).iter().flat_map(env::split_paths).filter(|dir| dir.is_absolute()).collect()
}

/// Returns the folders in which a Python installation keeps its packages.
fn package_dirs(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let pythons = pythons.map(|entry| entry.path()).chain([prefix.join("Lib")]);
    pythons.flat_map(|dir| ["site-packages", "dist-packages"].map(|name| dir.join(name)))
}

/// Returns the nvcc that is `given` or that a variable names, or else the first that exists.
pub(super) fn find(given: Option<&Path>) -> Result<PathBuf> {
    let named = CHOICES.into_iter().find_map(|name| Some((name, variable(name)?)));
    if let Some((chooser, choice)) = given.map(|path| ("Build::nvcc", path.to_owned())).or(named) {
        let is_bare = choice.components().count() == 1;
        let on_path =
            search_path("PATH").into_iter().filter(|_| is_bare).map(|dir| dir.join(&choice));
        match on_path.chain([choice.clone()]).find(|file| file.is_file()) {
            Some(found) => return Ok(Path::new(".").join(found)),
            None => {
                bail!("{chooser} is {choice:?}, which is not a file: give the path of nvcc itself")
            }
        }
    }
    let toolkits = PREFIXES.into_iter().filter_map(variable);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let user = variable("HOME").map(|home| home.join(".local"));
    // Some Pythons, such as pyenv's, are known only by their place on the path.
    let on_path = search_path("PATH").into_iter().filter_map(|dir| Some(dir.parent()?.to_owned()));
    let pythons =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).chain(user).chain(on_path);
    let packages = search_path("PYTHONPATH").into_iter().chain(pythons.flat_map(package_dirs));
    let mut dirs = search_path("PATH")
        .into_iter()
        .chain(toolkits.flat_map(|prefix| ["bin", "Library/bin"].map(|dir| prefix.join(dir))))
        .chain(packages.map(|packages| packages.join("nvidia/cu13/bin")));
    match dirs.find(|dir| dir.join(PROGRAM).is_file()) {
        Some(dir) => Ok(dir.join(PROGRAM)),
        None => bail!(
            "cannot find nvcc. It is not on PATH, in {}, in /usr/local/cuda or /opt/cuda, or among Python's packages.\n\
             Install the CUDA toolkit, conda-forge's cuda-nvcc, or NVIDIA's wheels \
             (pip install 'cuda-toolkit[nvcc,cccl]'), or set CUDRIVE_NVCC to the path of nvcc. No GPU is needed.\n\
             To let a crate build with no toolkit, check in what `cudrive bindgen` writes.",
            PREFIXES.join(", ")
        ),
    }
}
