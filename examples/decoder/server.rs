//! The loop that feeds the device and reads tokens back, one step ahead of it.

use cudrive::{Event, GraphCache, PinnedSlice, Result, Stream};

use crate::graphs::Graphs;
use crate::model::{Answers, SEQUENCES};
use crate::network::Network;
use crate::pages::{Pages, Row};

/// How a step reaches the device.
pub enum Launcher {
    Eager,
    /// The eager code, unchanged, through a cache that makes the graphs.
    Cached(GraphCache),
    /// Graphs that are captured and patched by hand.
    Replayed(Graphs),
}

pub struct Server {
    network: Network,
    pub launcher: Launcher,
    reader: Stream,
    /// The host works on one while the device has the other.
    slots: [Slot; 2],
}

struct Slot {
    rows: PinnedSlice<Row>,
    tokens: PinnedSlice<u32>,
    /// The step would be kept in order without these, but a wait would cover the next step too.
    sampled: Event,
    delivered: Event,
}

impl Server {
    pub fn new(network: Network, launcher: Launcher) -> Result<Self> {
        let ctx = network.stream.context();
        let slot = || -> Result<Slot> {
            let (rows, tokens) = (ctx.alloc_pinned(SEQUENCES)?, ctx.alloc_pinned(SEQUENCES)?);
            Ok(Slot { rows, tokens, sampled: ctx.create_event()?, delivered: ctx.create_event()? })
        };
        Ok(Self { reader: ctx.create_stream()?, slots: [slot()?, slot()?], network, launcher })
    }

    pub fn serve(&mut self) -> Result<Answers> {
        let Network { shape, stream, cache, latest, .. } = &mut self.network;
        stream.upload_into(&Vec::from_iter(0..SEQUENCES as u32), latest)?;
        let (steps, mut pages, mut answers) =
            (shape.steps, Pages::new(*shape, cache), Answers::default());
        for step in 0..=steps {
            if step < steps {
                self.queue(step, &pages.schedule(step))?;
            }
            if step > 0 {
                self.collect(step - 1, &mut answers)?;
            }
        }
        Ok(answers)
    }

    fn queue(&mut self, step: usize, rows: &[Row]) -> Result<()> {
        let (network, slot) = (&self.network, &mut self.slots[step % 2]);
        slot.sampled.synchronize()?;
        slot.rows.write()?[..rows.len()].copy_from_slice(rows);
        let staged = slot.rows.slice(..rows.len());
        let eager = || network.sample(&network.score(network.stream.duplicate(&staged)?)?, step);
        match &mut self.launcher {
            Launcher::Eager => eager()?,
            // SAFETY: no other code has the stream, no launch is rejected, and `with_ptrs` holds only a launch.
            Launcher::Cached(cache) => unsafe { cache.run(&network.stream, eager)? },
            Launcher::Replayed(graphs) => graphs.replay(network, staged, step)?,
        }
        network.stream.record(&slot.sampled)?;
        self.reader.wait(&slot.sampled)?;
        self.reader.copy(&network.tokens_of(step), &mut slot.tokens)?;
        self.reader.record(&slot.delivered)
    }

    fn collect(&self, step: usize, answers: &mut Answers) -> Result<()> {
        let slot = &self.slots[step % 2];
        slot.delivered.synchronize()?;
        let tokens = slot.tokens.read()?;
        self.network
            .shape
            .running(step)
            .for_each(|sequence| answers[sequence].push(tokens[sequence]));
        Ok(())
    }
}
