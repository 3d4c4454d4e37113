//! Prepares the manual for rustdoc and, with the feature `cuda-driver-sys`, finds libcuda.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PREFIXES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"];

/// The hidden lines before an example of the manual, unless it installs the emulator itself.
const EXAMPLE_START: &str = "\
# cudrive_emulator::install_if_no_gpu()?;
# let ctx = cudrive::Context::new(0)?;
# let stream = ctx.create_stream()?;
";

/// The hidden line after every example of the manual, which lets the example use `?`.
const EXAMPLE_END: &str = "# Ok::<(), Box<dyn std::error::Error>>(())\n";

const PICTURES: [(&str, &str); 2] = [(".svg", "image/svg+xml"), (".png", "image/png")];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Only rustdoc needs the manual, so a copy of the source without it must still build.
    if let Err(error) = write_manual() {
        println!("cargo::warning=cannot prepare the manual in docs/ for rustdoc: {error}");
    }
    if env::var_os("CARGO_FEATURE_CUDA_DRIVER_SYS").is_some() {
        find_libcuda();
    }
}

/// Writes each page of `docs/` to `OUT_DIR`, from where `src/manual.rs` includes it.
fn write_manual() -> io::Result<()> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let entries = fs::read_dir("docs")?;
    println!("cargo::rerun-if-changed=docs");
    for entry in entries {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "md") {
            let page = fs::read_to_string(entry.path())?;
            fs::write(out_dir.join(entry.file_name()), for_rustdoc(&page)?)?;
        }
    }
    Ok(())
}

/// Turns a page that is written for a git host into one for rustdoc.
fn for_rustdoc(page: &str) -> io::Result<String> {
    let mut parts = Vec::new();
    for (index, part) in page.split("```").enumerate() {
        let is_code = index % 2 == 1;
        parts.push(if is_code { with_hidden_lines(part) } else { with_rustdoc_links(part)? });
    }
    Ok(parts.join("```"))
}

fn with_hidden_lines(block: &str) -> String {
    match block.split_once('\n') {
        Some((language, code)) if language.starts_with("rust") => {
            let start = if code.contains("cudrive_emulator::install") { "" } else { EXAMPLE_START };
            format!("{language}\n{start}{code}{EXAMPLE_END}")
        }
        _ => block.to_owned(),
    }
}

/// Points links to pages at their modules, and embeds pictures, since rustdoc copies no files.
fn with_rustdoc_links(mut prose: &str) -> io::Result<String> {
    let mut result = String::new();
    while let Some((before, rest)) = prose.split_once("](")
        && let Some((target, after)) = rest.split_once(')')
    {
        let picture = PICTURES.iter().find(|(extension, _)| target.ends_with(extension));
        let target = if let Some((_, media_type)) = picture {
            data_url(media_type, &fs::read(Path::new("docs").join(target))?)
        } else if let Some((page, heading)) = target.split_once(".md") {
            format!("crate::manual::{page}{heading}")
        } else {
            target.to_owned()
        };
        result += &format!("{before}]({target})");
        prose = after;
    }
    Ok(result + prose)
}

fn data_url(media_type: &str, bytes: &[u8]) -> String {
    let mut url = format!("data:{media_type},");
    for byte in bytes {
        url += &format!("%{byte:02X}");
    }
    url
}

/// Tells the linker where libcuda is. The crate `cuda-driver-sys` looks only in `CUDA_LIBRARY_PATH`
/// and in the toolkit's usual folders.
fn find_libcuda() {
    PREFIXES.iter().for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
    let target = match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("aarch64") => "targets/sbsa-linux/lib/stubs",
        _ => "targets/x86_64-linux/lib/stubs",
    };
    let inner = ["lib64/stubs", "lib/stubs", target, "lib64", "lib", "lib/x64", "Library/lib"];
    let prefixes = PREFIXES.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let dirs = prefixes
        .filter(|prefix| prefix.is_absolute())
        .flat_map(|prefix| inner.map(|dir| prefix.join(dir)));
    let mut dirs = dirs.chain(["/usr/lib/wsl/lib".into()]);
    let found =
        dirs.find(|dir| ["libcuda.so", "cuda.lib"].iter().any(|file| dir.join(file).exists()));
    // A line break would end the instruction and start another.
    if let Some(dir) = found.as_ref().and_then(|dir| dir.to_str()).filter(|dir| !dir.contains('\n'))
    {
        println!("cargo::rustc-link-search=native={dir}");
    }
}
