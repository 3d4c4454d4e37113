//! Turns PTX as editors save it into the plain ASCII that the driver demands.

use super::ptx::has_definitions;
use super::tokens::Tokens;
use crate::base::{Result, error};

pub(super) const UNKNOWN_FORMAT: &str = "this is not PTX, a cubin or a fatbin";

/// Converts PTX to ASCII with Unix line endings. Line numbers do not change, so the compiler's
/// messages stay correct. A NUL and the text after the NUL are kept.
pub(super) fn normalize(image: &[u8]) -> Result<String> {
    let text = decode(image).replace("\r\n", "\n");
    let plain = |c: char| match c {
        '\r' => '\n',
        '\0' | '\n' | '\t' | ' '..='~' => c,
        // A byte-order mark, a pasted no-break space, or DOS's end-of-file mark.
        _ if c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}') => ' ',
        // Harmless in a comment or a file's name, and a syntax error anywhere else.
        _ => '?',
    };
    let whole: String = text.chars().map(plain).collect();
    let (text, after_nul) = whole.split_once('\0').unwrap_or((&whole, ""));
    let first = Tokens::new(text).next().unwrap_or_default();
    // A NUL before the end of the first directive, as in the `//` of a comment, is for the reader to name.
    let may_start_ptx = first == "/" || ".version".starts_with(first);
    if first == ".version" || (may_start_ptx && has_definitions(after_nul)) {
        return Ok(whole);
    }
    let line = text.trim();
    let looks_like = if image.is_empty() || (line.is_empty() && !image.contains(&0)) || image == [0]
    {
        "the image is empty"
    } else if ["__global__", "__device__", "#include"].iter().any(|word| text.contains(word)) {
        "this looks like CUDA C++ source: compile it first, for example with `nvcc -ptx`"
    } else if Tokens::new(text).any(|token| matches!(token, ".version" | ".entry")) {
        // The compiler will say what is wrong with it.
        return Ok(whole);
    } else if is_path(line) {
        "this looks like a path: use load_library_file, or pass the file's contents"
    } else {
        UNKNOWN_FORMAT
    };
    Err(error!(InvalidImage, "{looks_like}"))
}

fn is_path(text: &str) -> bool {
    let has_extension = [".ptx", ".cubin", ".fatbin", ".cu"].iter().any(|end| text.ends_with(end));
    let has_folder = text.contains(['/', '\\']) && !text.contains('?') && !text.starts_with("//");
    !text.contains('\n') && (has_extension || has_folder)
}

fn decode(image: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = image.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    // PTX starts with ASCII, so UTF-16 shows even without its mark.
    match image {
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(image).into_owned(),
    }
}
