//! "Did you mean" for kernel names.

const MOST_SUGGESTIONS: usize = 5;
/// Only this much of two names is compared letter by letter, since templates make long ones.
const COMPARED_BYTES: usize = 128;

/// Returns advice for the name `wanted`, which is not among `names`.
pub(super) fn advice(wanted: &str, names: &[String]) -> String {
    let mangled = format!("{}{wanted}", wanted.len());
    let is_mangled_form = |name: &str| name.starts_with("_Z") && name.contains(&mangled);
    let mut ranked: Vec<_> = names
        .iter()
        .map(|name| (!is_mangled_form(name), !name.contains(wanted), distance(wanted, name), name))
        .collect();
    ranked.sort();
    let nearest: Vec<_> =
        ranked.iter().take(MOST_SUGGESTIONS).map(|(.., name)| format!("{name:?}")).collect();
    let nearest = nearest.join(", ");
    match ranked.first() {
        None => "it has none that can be listed".to_owned(),
        Some((false, ..)) => format!(
            "C++ mangles names, so use the mangled one or declare it extern \"C\"; the nearest are {nearest}"
        ),
        Some(_) => format!("the nearest are {nearest}"),
    }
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
