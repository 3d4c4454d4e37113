//! The values of the generated constants, most of which rustdoc's JSON leaves out.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;

use crate::shell;

/// Each constant's expression, by its name alone, since C has one namespace for all of them.
pub type Values = HashMap<String, String>;

pub fn of(package: &str) -> Result<Values> {
    let mut values = Values::new();
    if package == "cudrive-sys" {
        for file in fs::read_dir(shell::root().join("cuda-sys/src/generated/types"))? {
            values.extend(parse(&fs::read_to_string(file?.path())?));
        }
    }
    Ok(values)
}

fn parse(source: &str) -> Values {
    let source = Vec::from_iter(source.split_whitespace()).join(" ");
    let mut values = Values::new();
    for text in source.split("pub const ").skip(1) {
        if let (Some((name, _)), Some(value)) = (text.split_once(':'), between(text, " = ", ';')) {
            values.insert(name.to_owned(), value.to_owned());
        }
    }
    for text in source.split("c_enum! { ").skip(1) {
        let members = between(text, "{", '}').unwrap_or_default().split(',');
        let members = members.filter_map(|member| member.trim().split_once(" = "));
        values.extend(members.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
    values
}

fn between<'a>(text: &'a str, open: &str, close: char) -> Option<&'a str> {
    Some(text.split_once(open)?.1.split_once(close)?.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn constants_and_members_of_enums_are_found() {
        let source =
            "pub const A: Kind =\n Kind::B;\nc_enum! {\n Kind(i32) {\n B = -1,\n C = 2,\n }\n}";
        let expected = [("A", "Kind::B"), ("B", "-1"), ("C", "2")];
        assert_eq!(super::parse(source), expected.map(|(a, b)| (a.into(), b.into())).into());
    }
}
