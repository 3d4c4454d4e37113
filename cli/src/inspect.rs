//! `cudrive inspect`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use cudrive::{
    GlobalInfo, GlobalKind, ImageFormat, ImageInfo, ImageVariant, KernelInfo, Param, ParamKind,
    ScanOptions,
};
use serde_json::{Value, json};

use crate::output::{self, table, visible};

#[derive(clap::Args)]
pub struct Arguments {
    /// PTX, a cubin, a fatbin, an object file, a static or shared library, or an executable.
    file: PathBuf,
    /// Lists only the kernels and variables that have this text in their name or C++ signature.
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Reads only the code for these architectures, such as sm_90 or 80,90.
    #[arg(long, value_delimiter = ',', value_parser = architecture)]
    arch: Vec<u32>,
    /// Prints JSON, which also says whether each parameter is written.
    #[arg(long)]
    json: bool,
}

fn architecture(text: &str) -> Result<u32, &'static str> {
    let text = text.trim().to_ascii_lowercase().replace('.', "");
    let number =
        text.trim_start_matches("compute").trim_start_matches("sm").trim_start_matches('_');
    number.trim_end_matches(['a', 'f']).parse().map_err(|_| "write an architecture as sm_90 or 90")
}

pub fn run(out: &mut impl Write, arguments: &Arguments) -> Result<()> {
    let Arguments { file, name, arch, json: as_json } = arguments;
    let options = ScanOptions::new().skip_writes(!as_json);
    let image =
        ImageInfo::scan_file(file, &arch.iter().copied().fold(options, ScanOptions::architecture))?;
    // The targets of code that cannot be listed, such as LTO IR, are still worth printing.
    let is_other = |variant: &&ImageVariant| variant.format() == ImageFormat::Other;
    let others = || image.variants().iter().filter(is_other);
    let warning = others().find_map(|variant| variant.kernels().err()).map(|why| why.to_string());
    let (mut kernels, mut globals) = match others().count() == image.variants().len() {
        true => (Vec::new(), Vec::new()),
        false => (image.kernels()?, image.globals()?),
    };
    if let Some(text) = name {
        let squeeze = |text: &str| text.replace(' ', "");
        let text = squeeze(text);
        kernels.retain(|kernel| {
            kernel.name().contains(&text) || squeeze(&kernel.demangled_name()).contains(&text)
        });
        globals.retain(|global| global.name().contains(&text));
    }
    if *as_json {
        let report = json!({
            "format": format_name(image.format()),
            "targets": Value::from_iter(image.variants().iter().map(variant_json)),
            "kernels": Value::from_iter(kernels.iter().map(kernel_json)),
            "globals": Value::from_iter(globals.iter().map(global_json)),
            "warning": warning,
        });
        return Ok(output::json(out, &report)?);
    }

    if image.variants().is_empty() && !arch.is_empty() {
        writeln!(out, "No code is for those architectures\n")?;
        return Ok(print_targets(
            out,
            ImageInfo::scan_file(file, &ScanOptions::new().skip_writes(true))?.variants(),
        )?);
    }
    print_targets(out, image.variants())?;
    if let Some(warning) = warning {
        writeln!(out, "\nWarning: {warning}")?;
    } else if kernels.is_empty() {
        writeln!(
            out,
            "\nNo kernels{}",
            if name.is_some() { " have that in their name" } else { "" }
        )?;
    }
    kernels.iter().try_for_each(|kernel| print_kernel(out, kernel))?;
    if !globals.is_empty() {
        writeln!(out, "\nVariables")?;
        let row = |global: &GlobalInfo| {
            vec![
                place_name(global.kind()).to_owned(),
                global.size().to_string(),
                global.name().to_owned(),
            ]
        };
        let heading = ["kind", "size", "name"].map(String::from).to_vec();
        table(
            out,
            "  ",
            &[heading].into_iter().chain(globals.iter().map(row)).collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

/// A library has the same few targets hundreds of times, so each is printed once with its count.
fn print_targets(out: &mut impl Write, variants: &[ImageVariant]) -> io::Result<()> {
    let describe = |variant: &ImageVariant| {
        let packing = if variant.is_compressed() { ", compressed" } else { "" };
        format!("{}{packing}", visible(&variant.to_string()))
    };
    let targets = Vec::from_iter(variants.iter().map(describe));
    let mut counts = HashMap::<&str, usize>::new();
    targets.iter().for_each(|target| *counts.entry(target).or_default() += 1);
    writeln!(out, "{}", if targets.is_empty() { "No device code" } else { "Targets" })?;
    targets.iter().try_for_each(|target| match counts.remove(&**target) {
        None => Ok(()),
        Some(1) => writeln!(out, "  {target}"),
        Some(count) => writeln!(out, "  {target} ({count} times)"),
    })
}

fn print_kernel(out: &mut impl Write, kernel: &KernelInfo) -> io::Result<()> {
    writeln!(out, "\nKernel {}", visible(kernel.name()))?;
    let signature = kernel.demangled_name();
    if signature != kernel.name() {
        writeln!(out, "  {}", visible(&signature))?;
    }
    let params = match kernel.params() {
        None => return writeln!(out, "  its parameters have no known layout"),
        Some([]) => return writeln!(out, "  no parameters"),
        Some(params) => params,
    };
    let row = |(index, param): (usize, &Param)| {
        let offset =
            format!("{}{}", param.offset(), if param.is_offset_exact() { "" } else { "?" });
        vec![
            index.to_string(),
            offset,
            param.size().to_string(),
            kind_name(param.kind()).unwrap_or("-").to_owned(),
        ]
    };
    let heading = ["#", "offset", "size", "kind"].map(String::from).to_vec();
    table(
        out,
        "  ",
        &[heading].into_iter().chain(params.iter().enumerate().map(row)).collect::<Vec<_>>(),
    )?;
    if !params.iter().all(Param::is_offset_exact) {
        writeln!(out, "  ? depends on the GPU, since a parameter is aligned beyond 16 bytes")?;
    }
    Ok(())
}

fn variant_json(variant: &ImageVariant) -> Value {
    json!({
        "format": format_name(variant.format()),
        "target": variant.target(),
        "ptx_version": variant.ptx_version().map(|version| version.to_string()),
        "compressed": variant.is_compressed(),
    })
}

fn kernel_json(kernel: &KernelInfo) -> Value {
    let param = |param: &Param| {
        json!({
            "offset": param.offset(),
            "size": param.size(),
            "offset_exact": param.is_offset_exact(),
            "kind": kind_name(param.kind()),
            "written": param.is_written(),
        })
    };
    let params = kernel.params().map(|params| Value::from_iter(params.iter().map(param)));
    json!({ "name": kernel.name(), "demangled": kernel.demangled_name(), "params": params })
}

fn global_json(global: &GlobalInfo) -> Value {
    json!({ "name": global.name(), "size": global.size(), "kind": place_name(global.kind()) })
}

fn format_name(format: ImageFormat) -> &'static str {
    match format {
        ImageFormat::Ptx => "ptx",
        ImageFormat::Cubin => "cubin",
        ImageFormat::Fatbin => "fatbin",
        ImageFormat::HostCode => "host_code",
        ImageFormat::StaticLibrary => "static_library",
        _ => "other",
    }
}

fn kind_name(kind: ParamKind) -> Option<&'static str> {
    match kind {
        ParamKind::Float => Some("float"),
        ParamKind::Integer => Some("integer"),
        _ => None,
    }
}

fn place_name(kind: GlobalKind) -> &'static str {
    match kind {
        GlobalKind::Constant => "constant",
        GlobalKind::Managed => "managed",
        _ => "device",
    }
}
