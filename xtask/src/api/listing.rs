//! The text of a listing, and the rule for when one listing keeps the promises of another.
//!
//! A line is `ITEM: CLAIM`. It ends in `[in BUILDS]` if only some builds of the crate have it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

/// The one build that is not for Unix.
pub const WINDOWS: &str = "windows";
/// Starts a claim that a type has a trait. A line joins several of these with `+`.
pub const IS: &str = "is ";
/// Starts a claim that a path is a further name for an item.
pub const SAME_AS: &str = "same as ";

/// Something that a program may rely on. A compatible change only ever adds facts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fact {
    pub item: String,
    pub claim: String,
}

/// The builds in which a fact holds.
#[derive(Clone, Debug, PartialEq)]
enum Builds {
    All,
    Unix,
    Only(BTreeSet<String>),
}

impl Builds {
    fn include(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::All, _) | (Self::Unix, Self::Unix) => true,
            (Self::Unix, Self::Only(other)) => !other.contains(WINDOWS),
            (Self::Only(these), Self::Only(other)) => these.is_superset(other),
            _ => false,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Listing(BTreeMap<Fact, Builds>);

pub struct Line<'a> {
    pub fact: Fact,
    builds: &'a Builds,
}

impl Listing {
    /// Merges the facts of each named build.
    pub fn of(builds: &[(String, BTreeSet<Fact>)]) -> Self {
        let facts: BTreeSet<&Fact> = builds.iter().flat_map(|(_, facts)| facts).collect();
        let entries = facts.into_iter().map(|fact| {
            let (with, without): (Vec<_>, Vec<_>) =
                builds.iter().partition(|(_, facts)| facts.contains(fact));
            let holds_in = match without[..] {
                [] => Builds::All,
                [(name, _)] if name == WINDOWS => Builds::Unix,
                _ => Builds::Only(with.iter().map(|(name, _)| name.clone()).collect()),
            };
            (fact.clone(), holds_in)
        });
        Self(entries.collect())
    }

    /// The facts of this listing that `other` lacks, in any of their builds.
    pub fn missing_from(&self, other: &Self) -> Vec<Line<'_>> {
        self.lines().filter(|line| !other.keeps(line)).collect()
    }

    /// The paths under which items are described.
    pub fn main_paths(&self) -> BTreeSet<&str> {
        let described = self.0.keys().filter(|fact| !fact.claim.starts_with(SAME_AS));
        described.map(|fact| &*fact.item).collect()
    }

    fn keeps(&self, line: &Line<'_>) -> bool {
        // A function may become `const`.
        let made_const = Fact { claim: format!("const {}", line.fact.claim), ..line.fact.clone() };
        // An item may lose all of its bounds.
        let unbounded = line
            .fact
            .claim
            .split_once(" where ")
            .map(|(claim, _)| Fact { claim: claim.to_owned(), ..line.fact.clone() });
        let unbounded = unbounded.filter(|fact| !fact.claim.starts_with("trait"));
        let found = [&line.fact, &made_const]
            .into_iter()
            .chain(&unbounded)
            .find_map(|fact| self.0.get(fact));
        found.is_some_and(|builds| builds.include(line.builds))
    }

    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.0.iter().map(|(fact, builds)| Line { fact: fact.clone(), builds })
    }
}

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.fact.item, self.fact.claim)?;
        match self.builds {
            Builds::All => Ok(()),
            Builds::Unix => f.write_str(" [in unix]"),
            Builds::Only(names) => write!(f, " [in {}]", Vec::from_iter(names.clone()).join(", ")),
        }
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.lines().peekable();
        while let Some(mut line) = lines.next() {
            while let Some(next) = lines.next_if(|next| {
                (&next.fact.item, next.builds) == (&line.fact.item, line.builds)
                    && [&line, next].iter().all(|line| line.fact.claim.starts_with(IS))
            }) {
                line.fact.claim += &format!(" + {}", &next.fact.claim[IS.len()..]);
            }
            writeln!(f, "{line}")?;
        }
        Ok(())
    }
}

impl FromStr for Listing {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut listing = Self::default();
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let suffix = line.strip_suffix(']').and_then(|line| line.rsplit_once(" [in "));
            let (fact, builds) = match suffix {
                None => (line, Builds::All),
                Some((fact, "unix")) => (fact, Builds::Unix),
                Some((fact, names)) => {
                    (fact, Builds::Only(names.split(", ").map(Into::into).collect()))
                }
            };
            let (item, claim) =
                fact.split_once(": ").with_context(|| format!("{line:?} is not `ITEM: CLAIM`"))?;
            let claims = match claim.strip_prefix(IS) {
                Some(traits) => traits.split(" + ").map(|name| format!("{IS}{name}")).collect(),
                None => vec![claim.to_owned()],
            };
            for claim in claims {
                listing.0.insert(Fact { item: item.to_owned(), claim }, builds.clone());
            }
        }
        Ok(listing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lost(released: &str, today: &str) -> Vec<String> {
        let [released, today] = [released, today].map(|text| text.parse::<Listing>().unwrap());
        released.missing_from(&today).iter().map(Line::to_string).collect()
    }

    #[test]
    fn a_listing_reads_back_as_it_was_written() {
        let text = "A: is Send + Sync\nA: is Unpin [in unix]\nf: fn() -> [u8; 2] [in a, b]\n";
        assert_eq!(text.parse::<Listing>().unwrap().to_string(), text);
    }

    #[test]
    fn a_trait_may_be_gained_but_not_lost() {
        assert_eq!(lost("A: is Send", "A: is Clone + Send"), [""; 0]);
        assert_eq!(lost("A: is Send + Sync", "A: is Sync"), ["A: is Send"]);
    }

    #[test]
    fn a_function_may_become_const_but_not_the_reverse() {
        assert_eq!(lost("f: fn()", "f: const fn()"), [""; 0]);
        assert_eq!(lost("f: const fn()", "f: fn()"), ["f: const fn()"]);
    }

    #[test]
    fn an_item_may_reach_more_builds_but_not_fewer() {
        let widening = ["f: fn() [in a]", "f: fn() [in a, b]", "f: fn() [in unix]", "f: fn()"];
        for (i, released) in widening.into_iter().enumerate() {
            for (j, today) in widening.into_iter().enumerate() {
                assert_eq!(lost(released, today).is_empty(), i <= j, "{released} to {today}");
            }
        }
        assert_eq!(lost("f: fn() [in windows]", "f: fn() [in unix]").len(), 1);
    }
}
