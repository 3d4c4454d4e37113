//! Finding a symbol by its name in C++, and "did you mean" when there is none.

use crate::image::mangled::BUILTINS;

const MOST_SUGGESTIONS: usize = 5;
/// Only this much of two names is compared letter by letter, since templates make long ones.
const COMPARED_BYTES: usize = 128;

/// Other spellings of a type, and the one that a demangled name has.
const ALIASES: [(&str, &str); 16] = [
    ("unsigned", "unsigned int"),
    ("long int", "long"),
    ("short int", "short"),
    ("int8_t", "signed char"),
    ("uint8_t", "unsigned char"),
    ("int16_t", "short"),
    ("uint16_t", "unsigned short"),
    ("int32_t", "int"),
    ("uint32_t", "unsigned int"),
    ("int64_t", if cfg!(windows) { "long long" } else { "long" }),
    ("uint64_t", UNSIGNED_64),
    ("size_t", UNSIGNED_64),
    ("half", "__half"),
    ("nv_bfloat16", "__nv_bfloat16"),
    ("true", "1"),
    ("false", "0"),
];
const UNSIGNED_64: &str = if cfg!(windows) { "unsigned long long" } else { "unsigned long" };

/// Returns whether `name` has template arguments or a parameter list, which no symbol has.
pub(super) fn is_cpp(name: &str) -> bool {
    name.contains(['<', '('])
}

/// Returns those of the mangled `names` that C++ calls `wanted`, such as `ns::scale<float, 2>` or `over(float *)`.
#[cfg(feature = "demangle")]
pub(super) fn instances<'a>(wanted: &str, names: &'a [String]) -> Vec<&'a str> {
    let (base, wanted) = (mangled_base(wanted), canonical(wanted));
    let is_wanted = |name: &&str| {
        let whole = canonical(&crate::image::demangle(name));
        whole
            .strip_prefix(&wanted[..])
            .is_some_and(|rest| rest.first().is_none_or(|next| next == "("))
    };
    names.iter().map(String::as_str).filter(|name| name.contains(&base)).filter(is_wanted).collect()
}

/// Splits a C++ name into punctuation and words, with one spelling for each type and each number.
fn canonical(name: &str) -> Vec<String> {
    let name = name.trim().trim_start_matches("void ").replace("(anonymous namespace)::", "");
    let is_punctuation = |c: char| "<>(),*&[]".contains(c);
    let mut parts = Vec::<String>::new();
    for piece in name.split_inclusive(is_punctuation) {
        let text = piece.trim_end_matches(is_punctuation);
        let (mut words, mut is_const) = (Vec::new(), false);
        for word in text.split_whitespace() {
            match word.trim_start_matches("::").trim_start_matches("std::") {
                "const" => is_const = true,
                word => words.push(word),
            }
        }
        let mut words = words.join(" ");
        if let Some((_, usual)) = ALIASES.iter().find(|(alias, _)| *alias == words) {
            words = (*usual).to_owned();
        }
        if words.starts_with(|c: char| c.is_ascii_digit() || c == '-') {
            words.truncate(words.trim_end_matches(['u', 'U', 'l', 'L']).len());
            // The type of a value is written as a cast.
            if matches!(&parts[..], [.., open, _, close] if open == "(" && close == ")") {
                parts.truncate(parts.len() - 3);
            }
        }
        let found = [&*words, if is_const { "const" } else { "" }, &piece[text.len()..]];
        parts.extend(found.into_iter().filter(|part| !part.is_empty()).map(str::to_owned));
    }
    parts
}

/// Returns a function's own name as it appears in a mangled one: `5scale` for `ns::scale<float>`.
fn mangled_base(wanted: &str) -> String {
    let qualified = canonical(wanted).into_iter().next().unwrap_or_default();
    let base = qualified.rsplit(':').next().unwrap_or_default();
    format!("{}{base}", base.len())
}

/// Mangles the simplest types and values after the function's name, which is enough to rank instances by.
fn rough_arguments(wanted: &str) -> String {
    let mangle = |part: String| match BUILTINS.iter().find(|builtin| builtin.name == part) {
        Some(builtin) => builtin.code.to_owned(),
        None if part.starts_with(|c: char| c.is_ascii_digit()) => format!("Li{part}E"),
        None if part == "<" => "I".to_owned(),
        None if part == ">" => "E".to_owned(),
        None if part.len() == 1 => String::new(),
        None => format!("{}{part}", part.len()),
    };
    canonical(wanted).into_iter().skip(1).map(mangle).collect()
}

/// Returns advice for the name `wanted`, which is not among `names`.
pub(super) fn advice(wanted: &str, names: &[String]) -> String {
    let (base, arguments) = (mangled_base(wanted), rough_arguments(wanted));
    let as_instance = |name: &String| {
        let (_, rest) = name.strip_prefix("_Z")?.split_once(&base)?;
        Some(distance(&arguments, rest.get(..arguments.len()).unwrap_or(rest)))
    };
    let instances =
        Vec::from_iter(names.iter().filter_map(|name| Some((as_instance(name)?, name))));
    if instances.is_empty() {
        let rank = |name: &String| {
            // In a mangled name, each part starts with its length.
            let starts = name
                .match_indices(|c: char| c.is_ascii_digit())
                .filter(|_| name.starts_with("_Z"))
                .take(16);
            let parts = starts.filter_map(|(at, _)| name.get(at..at + base.len()));
            (
                !name.contains(wanted),
                parts.map(|part| distance(&base, part)).fold(distance(wanted, name), usize::min),
            )
        };
        return match names {
            [] => "it has none that can be listed".to_owned(),
            _ => nearest(names.iter().map(|name| (rank(name), name)).collect()),
        };
    }
    let remedy = match (is_cpp(wanted), cfg!(feature = "demangle")) {
        (false, false) => "C++ mangles names, so use the mangled one or declare it extern \"C\"",
        (false, true) => {
            "C++ mangles names, so add its parameter types or template arguments, or declare it extern \"C\""
        }
        (true, false) => "use the mangled name, or turn on cudrive's feature `demangle`",
        (true, true) => {
            "give its namespace, all of its template arguments with enums and characters as numbers, and for an overload its parameter types"
        }
    };
    format!("{remedy}; {}", nearest(instances))
}

fn nearest(mut ranked: Vec<(impl Ord, &String)>) -> String {
    ranked.sort();
    let describe = |(_, name): &(_, &String)| {
        #[cfg(feature = "demangle")]
        if name.starts_with("_Z") {
            return format!("{name:?} ({})", crate::image::demangle(name).escape_debug());
        }
        format!("{name:?}")
    };
    let list = Vec::from_iter(ranked.iter().take(MOST_SUGGESTIONS).map(describe));
    format!("the nearest are {}", list.join(", "))
}

/// Returns the edit distance, ignoring case.
fn distance(a: &str, b: &str) -> usize {
    let b = &b.as_bytes()[..b.len().min(COMPARED_BYTES)];
    let mut row: Vec<usize> = (0..=b.len()).collect();
    for (i, x) in a.bytes().take(COMPARED_BYTES).enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.iter().enumerate() {
            let best = (diagonal + usize::from(!x.eq_ignore_ascii_case(y)))
                .min(row[j].min(row[j + 1]) + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[b.len()]
}
