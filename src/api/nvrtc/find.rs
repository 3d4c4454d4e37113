//! Where NVRTC and its headers may be.

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use super::NVRTC_VARIABLE;
use crate::Version;

/// Newest first.
const NAMES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12"]
};
/// Within a toolkit or a conda prefix.
const PREFIX_DIRS: [&str; 5] = ["lib64", "lib", "bin/x64", "bin", "Library/bin"];
/// Within a folder of Python packages.
const WHEEL_DIRS: [&str; 4] =
    ["nvidia/cu13/lib", "nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/lib", "nvidia/cuda_nvrtc/bin"];

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Returns the entries of `dir` whose names begin with `start`, in descending order.
fn entries(dir: &Path, start: &str) -> Vec<PathBuf> {
    let all = dir.read_dir().into_iter().flatten().flatten();
    let matching = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut found = Vec::from_iter(matching.map(|entry| entry.path()));
    found.sort_unstable_by(|a, b| b.cmp(a));
    found
}

fn package_dirs(prefix: PathBuf) -> Vec<PathBuf> {
    let pythons = entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
    pythons.flat_map(|dir| [dir.join("site-packages"), dir.join("dist-packages")]).collect()
}

/// Returns the NVRTC files that exist, best first, and then bare names for the system's search.
pub(super) fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = variable(NVRTC_VARIABLE) {
        return vec![chosen];
    }
    let within =
        |dirs: &'static [&str]| move |root: PathBuf| dirs.iter().map(move |dir| root.join(dir));
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let environments =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).flat_map(package_dirs);
    let python_path: Vec<PathBuf> =
        variable("PYTHONPATH").iter().flat_map(env::split_paths).collect();
    let system_toolkits = ["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from);
    let user_python = variable("HOME").map(|home| home.join(".local"));
    let system_pythons = user_python.into_iter().chain(["/usr/local", "/usr"].map(PathBuf::from));
    let dirs = toolkits
        .flat_map(within(&PREFIX_DIRS))
        .chain(environments.chain(python_path).flat_map(within(&WHEEL_DIRS)))
        .chain(system_toolkits.into_iter().flat_map(within(&PREFIX_DIRS)))
        .chain(system_pythons.flat_map(package_dirs).flat_map(within(&WHEEL_DIRS)));
    // An empty entry in a search path must not load code from the current folder.
    let files =
        dirs.filter(|dir| dir.is_absolute()).flat_map(|dir| NAMES.map(|name| dir.join(name)));
    let mut found: Vec<_> =
        files.filter(|file| file.is_file()).chain(NAMES.map(PathBuf::from)).collect();
    // Asking for the version loads the driver, which a program may still want to choose. So ask only
    // if the answer can matter.
    let is_installed = |path: &PathBuf| path.is_absolute() || system_finds(path);
    if !is_nvrtc_12(&found[0]) && found.iter().filter(|path| is_nvrtc_12(path)).any(is_installed) {
        order_for_driver(&mut found, crate::driver_version().ok());
    }
    found
}

fn is_nvrtc_12(path: &Path) -> bool {
    path.ends_with(NAMES[1])
}

fn system_finds(name: &Path) -> bool {
    // SAFETY: the file is NVRTC's and is trusted as such, and nothing of it is used.
    unsafe { libloading::Library::new(name) }.is_ok()
}

/// A driver loads neither the PTX nor the cubins of a later major version.
fn order_for_driver(candidates: &mut [PathBuf], driver: Option<Version>) {
    if driver.is_some_and(|driver| driver.major() <= 12) {
        candidates.sort_by_key(|path| !is_nvrtc_12(path));
    }
}

/// Returns the file that `function` was loaded from, which the system's search does not report.
#[cfg(unix)]
pub(super) fn file_of(function: *const c_void) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr, c_char, c_int};
    use std::os::unix::ffi::OsStrExt;

    unsafe extern "C" {
        fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> c_int;
    }
    let mut info = [std::ptr::null(); 4];
    // SAFETY: a `Dl_info` is four pointers, and the first is null or the name of a loaded file.
    let name = unsafe {
        (dladdr(function, &mut info) != 0 && !info[0].is_null()).then(|| CStr::from_ptr(info[0]))
    }?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

#[cfg(not(unix))]
pub(super) fn file_of(_: *const c_void) -> Option<PathBuf> {
    None
}

/// Returns the libraries of built-in headers beside `library`. NVRTC opens such a library by name,
/// and the system finds the name only if the library is already loaded.
pub(super) fn builtins_beside(library: &Path) -> Vec<PathBuf> {
    let start = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
    library.parent().map(|dir| entries(dir, start)).unwrap_or_default()
}

/// Returns the folders of headers, such as `cuda_fp16.h`, that came with `library`.
pub(super) fn include_dirs_beside(library: &Path) -> Vec<PathBuf> {
    let library = library.canonicalize().ok().filter(|_| library.is_absolute()).unwrap_or_default();
    let roots = library.ancestors().skip(2).take(2);
    let dirs = roots.flat_map(|root| {
        let targets = entries(&root.join("targets"), "").into_iter();
        targets.chain([root.to_owned(), root.join("cuda_runtime")]).map(|root| root.join("include"))
    });
    let found = dirs.filter(|dir| dir.join("cuda_fp16.h").is_file()).take(1);
    found.flat_map(|dir| [dir.join("cccl"), dir]).filter(|dir| dir.is_dir()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cuda_12_driver_gets_nvrtc_12_from_the_best_place_that_has_it() {
        let [toolkit, wheel] = ["toolkit", "wheel"].map(Path::new);
        let found =
            [toolkit.join(NAMES[0]), wheel.join(NAMES[1]), NAMES[0].into(), NAMES[1].into()];
        let ordered = |driver| {
            let mut candidates = found.clone();
            order_for_driver(&mut candidates, driver);
            candidates
        };
        assert_eq!(ordered(Some(Version::new(12, 8))), [1, 3, 0, 2].map(|at| found[at].clone()));
        assert_eq!([ordered(Some(Version::new(13, 0))), ordered(None)], [found.clone(), found]);
    }
}
