//! The steps of a random program, which mutate from call to call.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::Commons;
use super::program::Program;
use crate::support::*;

/// A step and its cache.
pub struct Script {
    cache: GraphCache,
    stream: Stream,
    lines: Vec<Line>,
}

#[derive(Clone, Copy)]
struct Line {
    kind: Kind,
    /// Decides the buffers, ranges and values.
    seed: u64,
}

#[derive(Clone, Copy)]
enum Kind {
    Capturable(u32),
    AnyOperation,
    OtherStep,
}

fn line(random: &mut Rng) -> Line {
    let kind = match random.u32(..100) {
        0..3 => Kind::AnyOperation,
        3 => Kind::OtherStep,
        4..20 => Kind::Capturable(random.u32(..21)),
        // Most kinds depend on the buffers that there are, and would leave few chunks to be seen twice.
        _ => Kind::Capturable(random.u32(12..21)),
    };
    Line { kind, seed: random.u64(..) }
}

impl Script {
    pub fn for_program(program: &mut Program<'_>) -> Vec<Self> {
        let script = |(limit, captures, len): (usize, bool, usize)| {
            let options = GraphCacheOptions::new().limit(limit).capture_other_code(captures);
            let lines = (0..len).map(|_| line(&mut program.random)).collect();
            Self { cache: GraphCache::with_options(&options), stream: program.any_stream(), lines }
        };
        [(64 << 20, false, 12), (64 << 20, true, 20), (400 << 10, true, 70)].map(script).into()
    }

    pub fn count_replays(&self, commons: &Commons<'_>) {
        commons.replayed.fetch_add(self.cache.stats().replayed, Ordering::Relaxed);
    }
}

impl Program<'_> {
    pub fn step(&mut self) -> Result<()> {
        if self.scripts.is_empty() {
            return Ok(());
        }
        let mut script = self.scripts.swap_remove(self.random.usize(..self.scripts.len()));
        self.mutate(&mut script);
        let Script { cache, stream, lines } = &mut script;
        step(cache, stream, || lines.iter().try_for_each(|&line| self.play(line, stream)))?;
        self.scripts.push(script);
        Ok(())
    }

    fn mutate(&mut self, Script { stream, lines, .. }: &mut Script) {
        let [place, other] = [(); 2].map(|()| self.random.usize(..lines.len()));
        match self.random.u8(..40) {
            0 => *stream = self.any_stream(),
            1 => lines.insert(place, line(&mut self.random)),
            2 if lines.len() > 1 => _ = lines.remove(place),
            3 => lines[place] = line(&mut self.random),
            4 => lines.swap(place, other),
            5..10 => lines.iter_mut().for_each(|line| line.seed = self.random.u64(..)),
            10..30 => lines[place].seed = self.random.u64(..),
            _ => {}
        }
    }

    fn play(&mut self, Line { kind, seed }: Line, stream: &Stream) -> Result<()> {
        match kind {
            Kind::Capturable(choice) if self.buffers.len() >= 2 => {
                self.left = self.left.saturating_sub(1);
                let fresh = std::mem::replace(&mut self.random, Rng::with_seed(seed));
                let done = self.capturable_of_kind(choice, stream)?;
                self.random = fresh;
                done.iter().for_each(|done| done.apply(&self.commons.sums));
                Ok(())
            }
            Kind::OtherStep => self.step(),
            _ => self.operation(),
        }
    }
}
