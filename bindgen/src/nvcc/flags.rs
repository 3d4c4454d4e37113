//! nvcc's flags, split into those that choose architectures and the rest.

use std::path::Path;

use crate::Build;
use crate::error::{Result, bail};

/// The oldest architecture that every toolkit from CUDA 12.0 to 13 compiles for.
const DEFAULT_ARCHITECTURE: &str = "75";
const ARCHITECTURE_FLAGS: [&str; 2] = ["-arch", "--gpu-architecture"];
const CODE_FLAGS: [&str; 4] = ["-code", "--gpu-code", "-gencode", "--generate-code"];
/// With these, nvcc makes something else than one image that loads by itself.
const OUTPUT_FLAGS: &str = "-o -c -dc -ptx -cubin -lib -E -M -dlto -rdc=true --output-file --compile --device-c --ptx --cubin \
    --relocatable-device-code=true";

pub(super) struct Flags {
    pub targets: Vec<String>,
    pub others: Vec<String>,
}

impl Flags {
    pub fn new(build: &Build) -> Result<Self> {
        let (mut targets, mut others) = (Vec::new(), Vec::new());
        for dir in &build.includes {
            match plain_path(dir)? {
                dir if dir.contains(',') => {
                    bail!("nvcc cannot take the folder {dir:?}, which has a comma")
                }
                dir => others.push(format!("-I{dir}")),
            }
        }
        let mut given = build.flags.iter();
        while let Some(flag) = given.next() {
            let name = flag.split('=').next().unwrap_or_default();
            if !ARCHITECTURE_FLAGS.contains(&name) && !CODE_FLAGS.contains(&name) {
                others.push(flag.clone());
            } else if name == flag {
                targets.push(format!("{flag}={}", given.next().map_or("", String::as_str)));
            } else {
                targets.push(flag.clone());
            }
        }
        if let Some(flag) =
            targets.iter().chain(&others).find(|flag| flag.contains(['$', '`', '\n']))
        {
            bail!("the flag {flag:?} has a character that nvcc would pass to a shell");
        }

        if let Some(flag) =
            others.iter().find(|flag| OUTPUT_FLAGS.split_whitespace().any(|known| known == *flag))
        {
            bail!(
                "leave out the flag {flag}: each file becomes a fatbin that is not linked with others"
            );
        }

        let mut numbers =
            build.architectures.iter().map(|name| number_of(name)).collect::<Result<Vec<_>>>()?;
        if numbers.is_empty() && targets.is_empty() {
            numbers.push(DEFAULT_ARCHITECTURE.to_owned());
        }
        targets.extend(
            numbers.iter().map(|n| format!("-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]")),
        );
        targets
            .extend(missing_ptx(&targets).map(|name| format!("-gencode=arch={name},code={name}")));
        Ok(Self { targets, others })
    }
}

/// Returns `90a` for `sm_90a`, `compute_90a`, `90a` and `9.0a`.
fn number_of(architecture: &str) -> Result<String> {
    let name = architecture.trim().to_ascii_lowercase().replace('.', "");
    let number =
        name.trim_start_matches("compute").trim_start_matches("sm").trim_start_matches('_');
    match number.trim_end_matches(['a', 'f']).parse::<u32>() {
        Ok(10..) => Ok(number.to_owned()),
        _ => bail!("{architecture:?} is not an architecture: write one as sm_80 or sm_90a"),
    }
}

/// If the flags ask for machine code alone, returns the oldest virtual architecture that they name.
fn missing_ptx(targets: &[String]) -> Option<String> {
    let codes =
        Vec::from_iter(targets.iter().filter_map(|flag| Some(flag.rsplit_once("code=")?.1)));
    let is_ptx =
        |code: &&str| code.split("arch=").next().is_some_and(|code| code.contains("compute_"));
    if codes.is_empty() || codes.iter().any(is_ptx) {
        return None;
    }
    let words = targets
        .iter()
        .flat_map(|flag| flag.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    let names = words.filter(|word| word.starts_with("compute_"));
    names.min_by_key(|name| (name.trim_end_matches(['a', 'f']).len(), *name)).map(str::to_owned)
}

/// Returns a path as text, if nvcc can take it. nvcc gives its tools their arguments through a shell.
pub(super) fn plain_path(path: &Path) -> Result<&str> {
    match path.to_str() {
        Some(text) if !text.contains(['$', '`', '"', '\n']) && !text.ends_with('\\') => Ok(text),
        Some(_) => bail!(
            "the path {path:?} has a character that nvcc would pass to a shell: rename or move it"
        ),
        None => bail!("the path {path:?} is not UTF-8: rename or move it"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_choice_of_architectures_has_ptx() {
        let targets = |build: Build| Flags::new(&build).unwrap().targets;
        assert_eq!(targets(Build::new()), ["-gencode=arch=compute_75,code=[sm_75,compute_75]"]);
        assert_eq!(
            targets(Build::new().architecture("9.0a")),
            ["-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"]
        );
        assert_eq!(targets(Build::new().flags(["-O3", "-arch", "sm_90"])), ["-arch=sm_90"]);
        let cubins =
            ["-gencode=arch=compute_100,code=sm_100", "-gencode", "code=sm_86,arch=compute_80"];
        assert_eq!(
            targets(Build::new().flags(cubins))[2..],
            ["-gencode=arch=compute_80,code=compute_80"]
        );
        assert_eq!(
            targets(Build::new().flags(["-arch=compute_80", "-code=sm_80,compute_80"])).len(),
            2
        );
    }

    #[test]
    fn what_a_shell_would_expand_is_refused() {
        for build in [
            Build::new().define("A", "$(date)"),
            Build::new().include("`date`"),
            Build::new().include("a\"b"),
        ] {
            assert!(Flags::new(&build).err().unwrap().to_string().contains("shell"));
        }
        assert!(Flags::new(&Build::new().architecture("hopper")).is_err());
        assert!(Flags::new(&Build::new().flag("-rdc=true")).is_err());
    }
}
