//! Interleaved rounds, and their medians.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

/// Does one round of a row's work and gives its time in µs. If told to, it also checks the result.
pub type Round<'a> = Box<dyn FnMut(bool) -> Result<f64> + 'a>;

/// The µs that `work` takes.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6)
}

/// The µs that each of `count` runs of `work` takes.
#[inline]
pub fn time_each(count: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(time(|| (0..count).try_for_each(|_| work()))? / count as f64)
}

pub struct Row {
    pub name: String,
    /// Each contender's quartiles in µs, unless it can't do the work.
    pub times: Vec<(&'static str, Option<[f64; 3]>)>,
}

impl Row {
    /// Runs one checked round of each contender to warm up, and then `rounds` timed ones.
    pub fn measure(
        name: &str,
        rounds: usize,
        mut contenders: Vec<(&'static str, Option<Round<'_>>)>,
    ) -> Result<Self> {
        let count = contenders.len();
        let mut samples = vec![Vec::new(); count];
        for round in 0..=rounds {
            // The order rotates and reverses, so that nobody always follows the same contender.
            let place =
                |turn| (round / 2 + if round % 2 == 0 { turn } else { count - 1 - turn }) % count;
            for index in (0..count).map(place) {
                if let (who, Some(run)) = &mut contenders[index] {
                    let time =
                        run(round == 0).with_context(|| format!("{name} failed for {who}"))?;
                    samples[index].extend((round > 0).then_some(time));
                }
            }
        }
        let times = contenders.iter().map(|(who, _)| *who).zip(samples.into_iter().map(quartiles));
        let row = Self { name: name.to_owned(), times: times.collect() };
        println!("{row}");
        Ok(row)
    }

    pub fn median(&self, who: &str) -> Option<f64> {
        self.times.iter().find(|(name, _)| *name == who)?.1.map(|[_, median, _]| median)
    }

    pub fn to_json(&self) -> Value {
        let mut fields = Map::from_iter([("name".to_owned(), json!(self.name))]);
        fields.extend(["raw", "cudarc"].map(|who| (who.to_owned(), Value::Null)));
        fields.extend(self.times.iter().map(|&(who, _)| (who.to_owned(), json!(self.median(who)))));
        let quartiles = self.times.iter().map(|(who, times)| (who.to_string(), json!(times)));
        fields.insert("quartiles".to_owned(), quartiles.collect());
        fields.into()
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:32}", self.name)?;
        for (who, times) in &self.times {
            let text = times.map_or("-".to_owned(), |[low, median, high]| {
                let digits = (3.0 - median.log10().floor()).clamp(0.0, 4.0) as usize;
                format!("{median:.digits$} ±{:.0}%", 50.0 * (high - low) / median)
            });
            write!(f, " {who} {text:13}")?;
        }
        let first = self.times[0].0;
        match (self.median("cudrive"), self.median(first)) {
            (Some(own), Some(other)) if first != "cudrive" => {
                write!(f, " cudrive/{first} {:.3}", own / other)
            }
            _ => Ok(()),
        }
    }
}

fn quartiles(mut samples: Vec<f64>) -> Option<[f64; 3]> {
    samples.sort_by(f64::total_cmp);
    (!samples.is_empty()).then(|| [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4]))
}
