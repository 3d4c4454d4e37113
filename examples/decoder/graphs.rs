//! A graph for each batch size, of which only a few are kept.

use cudrive::{CaptureOptions, DeviceView, GraphExec, Node, Result};

use crate::network::{Network, Scored};
use crate::pages::Row;

/// Fewer than there are sizes, so that one is evicted and captured again.
const MOST_GRAPHS: usize = 3;

#[derive(Default)]
pub struct Graphs {
    /// The least recently used is first.
    kept: Vec<Step>,
    pub captures: usize,
}

struct Step {
    batch: usize,
    exec: GraphExec,
    input: Node,
    output: Node,
    scored: Scored,
}

impl Step {
    fn capture(network: &Network, staged: DeviceView<'_, Row>) -> Result<Self> {
        let stream = &network.stream;
        let capture = stream.begin_capture(&CaptureOptions::new())?;
        let (rows, input) = (stream.duplicate(&staged)?, stream.last_captured_node()?);
        let scored = network.score(rows)?;
        network.sample(&scored, 0)?;
        let output = stream.last_captured_node()?;
        Ok(Self {
            batch: staged.len(),
            exec: capture.finish()?.instantiate()?,
            input,
            output,
            scored,
        })
    }
}

impl Graphs {
    /// Queues `step`, on the rows in `staged`.
    pub fn replay(
        &mut self,
        network: &Network,
        staged: DeviceView<'_, Row>,
        step: usize,
    ) -> Result<()> {
        let mut graph = match self.kept.iter().position(|graph| graph.batch == staged.len()) {
            Some(index) => self.kept.remove(index),
            None => {
                if self.kept.len() == MOST_GRAPHS {
                    self.kept.remove(0);
                }
                self.captures += 1;
                Step::capture(network, staged)?
            }
        };
        graph.exec.set_copy(graph.input, &staged, &mut graph.scored.rows)?;
        network.resample(&mut graph.exec, graph.output, &graph.scored, step)?;
        // SAFETY: the rows keep to the cache, and every token that is sampled is within the vocabulary.
        unsafe { graph.exec.launch(&network.stream)? };
        self.kept.push(graph);
        Ok(())
    }
}
