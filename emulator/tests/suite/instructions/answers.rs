//! A GPU's results, as `answers.txt` keeps them.
//!
//! Each line is for one pattern: its first form, a tab, and hexadecimal numbers for each form in turn.
//! An exact form has one digest of all its results. An approximate form has its results in some rows.

use std::collections::HashMap;

use super::agreement::agree;
use super::forms::Form;
use super::kernels::Results;
use super::values::{Columns, EDGES, Noise, ROWS};

pub const HEADER: &str =
    "# Recorded on a GPU by the test `the_emulator_equals_the_gpu`. Do not edit.\n";

fn kept_rows() -> impl Iterator<Item = usize> {
    (0..EDGES).chain((EDGES..ROWS).step_by(7))
}

fn summary(form: &Form, results: &Results) -> Vec<u64> {
    if form.is_approximate() {
        return kept_rows().map(|row| results[0][row]).collect();
    }
    let mix = |digest: u64, &bits: &u64| Noise(digest ^ bits).next();
    vec![results.iter().flatten().fold(0, mix) >> 32]
}

pub fn line(family: &[Form], results: &[Results]) -> String {
    let numbers = family.iter().zip(results).flat_map(|(form, results)| summary(form, results));
    let numbers: Vec<_> = numbers.map(|number| format!("{number:x}")).collect();
    format!("{}\t{}\n", family[0].code, numbers.join(" "))
}

pub struct Answers(HashMap<&'static str, &'static str>);

impl Answers {
    pub fn recorded() -> Self {
        Self(include_str!("answers.txt").lines().filter_map(|line| line.split_once('\t')).collect())
    }

    /// One line for each form of the family whose results differ from the recorded ones.
    pub fn differences(
        &self,
        family: &[Form],
        results: &[Results],
        columns: &Columns,
    ) -> Vec<String> {
        let summaries: Vec<_> =
            family.iter().zip(results).map(|(form, results)| summary(form, results)).collect();
        let numbers = self.0.get(&*family[0].code).into_iter().flat_map(|line| line.split(' '));
        let numbers: Vec<_> = numbers.map(|hex| u64::from_str_radix(hex, 16).unwrap()).collect();
        if numbers.len() != summaries.iter().map(Vec::len).sum() {
            return vec![format!("{}: this pattern's answers are not recorded", family[0].code)];
        }
        let mut rest = &numbers[..];
        let difference = |(form, found): (&Form, Vec<u64>)| {
            let recorded = rest.split_off(..found.len()).unwrap();
            if !form.is_approximate() {
                return (found != recorded).then(|| format!("{}: the digest differs", form.code));
            }
            let pairs = recorded.iter().zip(found).map(|(&recorded, found)| [recorded, found]);
            let (row, pair) =
                kept_rows().zip(pairs).find(|&(row, pair)| !agree(form, columns, row, pair))?;
            Some(super::describe(form, columns, row, pair))
        };
        family.iter().zip(summaries).filter_map(difference).collect()
    }
}
