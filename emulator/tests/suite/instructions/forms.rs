//! Expands the patterns of `forms.txt`, whose opening comment gives their syntax.

use std::collections::{BTreeSet, HashMap};

/// A few instructions of PTX, and the registers that hold their inputs and results.
pub struct Form {
    pub code: String,
    pub inputs: Vec<Register>,
    pub results: Vec<Register>,
}

/// A name such as `a_f32`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Register {
    pub letter: char,
    pub ty: String,
}

impl Register {
    fn parse(word: &str) -> Option<Self> {
        let (letter, ty) = word.split_once('_').filter(|(_, ty)| !ty.is_empty())?;
        Some(Self { letter: letter.parse().ok()?, ty: ty.to_owned() })
    }

    /// The register's width. A predicate has one bit.
    pub fn bits(&self) -> u32 {
        match self.ty.as_str() {
            "pred" => 1,
            "count" | "f16x2" | "bf16x2" | "u16x2" | "s16x2" | "modest" | "modest16x2"
            | "modestb16x2" | "modest8x4" => 32,
            ty => ty.trim_start_matches(char::is_alphabetic).parse::<u32>().unwrap().max(16),
        }
    }
}

impl std::fmt::Display for Register {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}_{}", self.letter, self.ty)
    }
}

impl Form {
    fn new(code: String) -> Self {
        let registers: BTreeSet<_> = words(&code).filter_map(Register::parse).collect();
        let (inputs, results) = registers.into_iter().partition(|register| register.letter < 'w');
        Self { code, inputs, results }
    }

    /// The name of each instruction, such as `add.rn.f32`, among the form's other words.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        words(&self.code)
    }

    pub fn is_approximate(&self) -> bool {
        self.code.contains(".approx") || self.code.contains(".full")
    }
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_ascii_alphanumeric() && !"_.:%".contains(c))
}

/// The forms of each pattern.
pub fn families() -> Vec<Vec<Form>> {
    let (mut variables, mut snippets, mut families) = (HashMap::new(), Vec::new(), Vec::new());
    let lines = include_str!("forms.txt").lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match line.split_once(" = ") {
            Some((name, values)) if name.starts_with('&') => snippets.push((name, values)),
            Some((name, values)) => _ = variables.insert(format!("${name}"), values),
            None => {
                let pattern = snippets
                    .iter()
                    .rev()
                    .fold(line.to_owned(), |line, (name, code)| line.replace(name, code));
                families.push(expand(&pattern, &variables).into_iter().map(Form::new).collect());
            }
        }
    }
    families
}

fn expand(pattern: &str, variables: &HashMap<String, &str>) -> Vec<String> {
    let narrower: Vec<String> = if let Some((before, rest)) = pattern.split_once('<') {
        let (choices, after) = rest.split_once('>').expect(pattern);
        choices.split('|').map(|choice| format!("{before}{choice}{after}")).collect()
    } else if let Some(at) = pattern.find('$') {
        let name = &pattern[at..at + 2];
        variables[name].split(' ').map(|value| pattern.replace(name, value)).collect()
    } else {
        return vec![pattern.replace('^', "|")];
    };
    narrower.iter().flat_map(|pattern| expand(pattern, variables)).collect()
}
