//! The parts of nvcc's PTX that bindings need. nvcc writes one declaration to a line.

use std::collections::{HashMap, HashSet};

/// How a parameter is passed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layout {
    pub size: u64,
    pub align: u64,
}

/// Returns the module's target, such as `sm_90a`.
pub(super) fn target(module: &str) -> &str {
    let list = module.lines().find_map(|line| line.strip_prefix(".target "));
    list.and_then(|list| list.split(',').next()).unwrap_or_default().trim()
}

/// Returns the name and the parameters of each kernel that the module defines.
pub(super) fn entries(module: &str) -> Vec<(&str, Vec<Layout>)> {
    let (mut lines, mut entries) = (module.lines().map(str::trim), Vec::new());
    while let Some(line) = lines.next() {
        let declaration = line.trim_start_matches(".visible ").trim_start_matches(".weak ");
        let Some((name, _)) =
            declaration.strip_prefix(".entry ").and_then(|rest| rest.split_once('('))
        else {
            continue;
        };
        let mut params = Vec::new();
        // A declaration with no body ends in a semicolon.
        for line in lines.by_ref().take_while(|line| !line.ends_with(';')) {
            if line.starts_with('{') {
                entries.push((name.trim(), params));
                break;
            }
            params.extend(line.strip_prefix(".param ").and_then(layout));
        }
    }
    entries
}

/// Returns the parameters that instructions name. A debug build loads each one that it describes.
pub(super) fn used_params(module: &str) -> HashSet<&str> {
    let lines = module.lines().filter(|line| line.contains("_param_") && line.ends_with(';'));
    lines
        .flat_map(|line| line.split([' ', '\t', '[', ']', '+', ';']))
        .filter(|word| word.contains("_param_"))
        .collect()
}

/// Reads `.u64 .ptr .align 1 name,` or `.align 8 .b8 name[48],`.
fn layout(declaration: &str) -> Option<Layout> {
    match Vec::from_iter(declaration.split([' ', '[', ']']))[..] {
        [".align", align, ".b8", _, size, ..] => {
            Some(Layout { size: size.parse().ok()?, align: align.parse().ok()? })
        }
        [scalar, ..] => width(scalar).map(|size| Layout { size, align: size }),
        [] => None,
    }
}

/// Returns the bytes in a type such as `.b32`.
fn width(scalar: &str) -> Option<u64> {
    Some(scalar.get(2..)?.parse::<u64>().ok()? / 8)
}

/// Assembles the module's debug sections. Addresses become zero, since nothing here needs them.
pub(super) fn debug_sections(module: &str) -> HashMap<&str, Vec<u8>> {
    // The first pass finds the labels, by which one section refers to strings in another.
    let (_, labels) = assemble(module, &HashMap::new());
    assemble(module, &labels).0
}

type Labels<'a> = HashMap<&'a str, u64>;

fn assemble<'a>(module: &'a str, known: &Labels<'_>) -> (HashMap<&'a str, Vec<u8>>, Labels<'a>) {
    let (mut sections, mut labels) = (HashMap::<_, Vec<u8>>::new(), Labels::new());
    let value = |term: &str| {
        let term = term.trim();
        let number = match term.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => term.parse::<i128>().ok().map(|number| number as u64),
        };
        number.or_else(|| known.get(term).copied()).unwrap_or(0)
    };
    let mut lines = module.lines().map(str::trim);
    while let Some(name) = lines.find_map(|line| line.strip_prefix(".section")) {
        let bytes = sections.entry(name.split_whitespace().next().unwrap_or_default()).or_default();
        if name.ends_with('}') {
            continue;
        }
        for line in lines.by_ref().take_while(|line| !line.ends_with('}')) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, bytes.len() as u64);
            } else if let Some((scalar, items)) = line.split_once(char::is_whitespace)
                && let Some(width @ ..=8) = width(scalar)
            {
                for item in items.split("//").next().unwrap_or_default().split(',') {
                    let sum = item.split('+').map(value).fold(0, u64::wrapping_add);
                    bytes.extend(&sum.to_le_bytes()[..width as usize]);
                }
            }
        }
    }
    (sections, labels)
}
