//! Printing text that comes from files and drivers, so that it stays text.

use std::io::{self, Write};

use serde_json::Value;

/// Spells out whatever is not printable ASCII, which no real name has.
pub fn visible(text: &str) -> String {
    let mut spelled = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            ' '..='~' => spelled.push(c),
            _ => spelled.extend(c.escape_default()),
        }
    }
    spelled
}

/// Prints columns that line up.
pub fn table(out: &mut impl Write, indent: &str, rows: &[Vec<String>]) -> io::Result<()> {
    /// One long cell does not pad all the other rows.
    const WIDEST: usize = 48;
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.iter().map(|cell| visible(cell)).collect()).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0).min(WIDEST);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    rows.iter().try_for_each(|row| {
        let line: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(out, "{indent}{}", line.trim_end())
    })
}

/// Prints ASCII alone, since JSON lets through control characters that some terminals obey.
pub fn json(out: &mut impl Write, value: &Value) -> io::Result<()> {
    let mut text = String::new();
    for c in format!("{value:#}").chars() {
        match c {
            '\n' | ' '..='~' => text.push(c),
            _ => {
                text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")))
            }
        }
    }
    writeln!(out, "{text}")
}
