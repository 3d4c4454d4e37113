//! The graphs of a random program: captured or built, perhaps parallelized, and updated.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use super::model::Step;
use super::program::{Memory, Program};
use crate::support::*;

pub struct Replayable {
    exec: GraphExec,
    steps: Vec<Step>,
    /// One for each step of a chain, whose nodes can take any work. Other graphs have none.
    links: Vec<Link>,
}

#[derive(Clone, Copy)]
struct Link {
    node: Node,
    kind: Kind,
    is_enabled: bool,
}

/// The driver may refuse a fill of another length, so a node keeps its length.
#[derive(Clone, Copy)]
enum Kind {
    Fill(usize),
    Copy(usize),
    Mix(usize),
}

/// One node's work, on parts of buffers that are named by their index.
struct Work {
    kind: Kind,
    out: (usize, Range<usize>),
    input: (usize, Range<usize>),
    k: u32,
}

enum Target<'a> {
    Stream(&'a Stream),
    Graph(&'a Graph, &'a mut Vec<Node>),
    Node(&'a mut GraphExec, Node),
}

impl Replayable {
    pub fn replay(&mut self, stream: &Stream, sums: &[AtomicU32]) -> Result<()> {
        replay(&mut self.exec, stream)?;
        for (index, step) in self.steps.iter().enumerate() {
            if self.links.get(index).is_none_or(|link| link.is_enabled) {
                step.apply(sums);
            }
        }
        Ok(())
    }
}

impl Program<'_> {
    pub fn capture(&mut self) -> Result<()> {
        self.random.shuffle(&mut self.own_streams);
        let members = self.own_streams[..self.random.usize(1..=self.commons.most_members)].to_vec();
        let options = match (self.random.bool(), &self.commons.scratch) {
            (true, Some(scratch)) => CaptureOptions::new().scratch(scratch),
            _ => CaptureOptions::new(),
        };
        let (graph, steps) = members[0].capture_with(&options, || {
            members[1..].iter().try_for_each(|member| member.wait_for_stream(&members[0]))?;
            let mut steps = Vec::new();
            for _ in 0..self.random.usize(..8) {
                let [stream, other] =
                    [(); 2].map(|()| &members[self.random.usize(..members.len())]);
                if self.random.u8(..6) == 0 {
                    stream.wait_for_stream(other)?;
                }
                steps.extend(self.capturable(stream)?);
            }
            Result::<_>::Ok(steps)
        })?;
        self.adopt(&graph, steps, Vec::new())
    }

    pub fn build(&mut self) -> Result<()> {
        let count = if self.random.u8(..10) == 0 { 100..200 } else { 1..8 };
        let kinds = Vec::from_iter((0..self.random.usize(count)).map(|_| {
            [Kind::Fill, Kind::Copy, Kind::Mix][self.random.usize(..3)](self.random.usize(1..3))
        }));
        let Some((graph, steps)) = self.chain(&kinds)? else { return Ok(()) };
        let link = |(node, kind)| Link { node, kind, is_enabled: true };
        let links = graph.nodes()?.into_iter().zip(kinds).map(link).collect();
        self.adopt(&graph, steps, links)
    }

    /// Changes one node of a chain, or all of them.
    pub fn update(&mut self, index: usize) -> Result<()> {
        // The driver does not let a node move between a green context and its primary one.
        if self.commons.green.is_some()
            || self.graphs.get(index).is_none_or(|graph| graph.links.is_empty())
        {
            return Ok(());
        }
        let mut graph = self.graphs.swap_remove(index);
        let position = self.random.usize(..graph.links.len());
        let Link { node, kind, is_enabled } = graph.links[position];
        match self.random.u8(..4) {
            0 => {
                graph.exec.set_enabled(node, !is_enabled)?;
                graph.links[position].is_enabled = !is_enabled;
            }
            1 => {
                let kinds = Vec::from_iter(graph.links.iter().map(|link| link.kind));
                if let Some((new, steps)) = self.chain(&kinds)? {
                    graph.exec.update(&new)?;
                    graph.steps = steps;
                }
            }
            _ => {
                if let Some(work) = self.work(kind) {
                    graph.steps[position] =
                        self.issue(work, Target::Node(&mut graph.exec, node))?;
                }
            }
        }
        if self.random.bool() {
            graph.replay(&self.any_stream(), &self.commons.sums)?;
        }
        self.graphs.push(graph);
        Ok(())
    }

    fn adopt(&mut self, graph: &Graph, steps: Vec<Step>, mut links: Vec<Link>) -> Result<()> {
        if self.commons.most_members > 1 && self.random.u8(..3) == 0 {
            // SAFETY: each launch declares all that it touches, or is inside `with_ptrs`.
            unsafe { graph.parallelize()? };
            links.clear();
        }
        let mut graph = Replayable { exec: graph.instantiate()?, steps, links };
        graph.replay(&self.any_stream(), &self.commons.sums)?;
        self.graphs.push(graph);
        Ok(())
    }

    /// Captures or builds random work of these kinds, if there are buffers for it.
    fn chain(&mut self, kinds: &[Kind]) -> Result<Option<(Graph, Vec<Step>)>> {
        let Some(all) = kinds.iter().map(|&kind| self.work(kind)).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let all = all.into_iter();
        if self.random.bool() {
            let stream = &self.own_streams[0];
            let issue = || all.map(|work| self.issue(work, Target::Stream(stream))).collect();
            return stream.capture_with(&CaptureOptions::new(), issue).map(Some);
        }
        let (graph, mut last) = (self.commons.gpu.ctx.create_graph()?, Vec::new());
        let steps = all.map(|work| self.issue(work, Target::Graph(&graph, &mut last)));
        let steps = steps.collect::<Result<_>>()?;
        Ok(Some((graph, steps)))
    }

    /// On two device buffers, since an update can't change the kind of memory.
    fn work(&mut self, kind: Kind) -> Option<Work> {
        let (Kind::Fill(len) | Kind::Copy(len) | Kind::Mix(len)) = kind;
        let serves = |&index: &usize| {
            matches!(self.buffers[index].memory, Memory::Device(_))
                && self.buffers[index].view().len() >= len
        };
        let mut indices = Vec::from_iter((0..self.buffers.len()).filter(serves));
        self.random.shuffle(&mut indices);
        let part = |index: usize| (index, self.range(len, self.buffers[index].view().len()));
        let [out, input] = indices.first_chunk().copied()?.map(part);
        Some(Work { kind, out, input, k: self.random.u32(..) })
    }

    fn issue(&self, Work { kind, out, input, k }: Work, target: Target<'_>) -> Result<Step> {
        let [(to, out), (from, input)] =
            [out, input].map(|(index, range)| self.buffers[index].part(range));
        let (gpu, mut to, len) = (self.commons.gpu, to.shared_mut(), to.len());
        match (target, kind) {
            (Target::Stream(stream), Kind::Fill(_)) => stream.fill(&mut to, k)?,
            (Target::Stream(stream), Kind::Copy(_)) => stream.copy(&from, &mut to)?,
            (Target::Stream(stream), Kind::Mix(_)) => gpu.mix(stream, &mut to, &from, k)?,
            (Target::Graph(graph, last), _) => {
                *last = vec![match kind {
                    Kind::Fill(_) => graph.add_fill(last, &mut to, k)?,
                    Kind::Copy(_) => graph.add_copy(last, &from, &mut to)?,
                    Kind::Mix(_) => gpu.add_mix(graph, last, &to, &from, k)?,
                }];
            }
            (Target::Node(exec, node), Kind::Fill(_)) => exec.set_fill(node, &mut to, k)?,
            (Target::Node(exec, node), Kind::Copy(_)) => exec.set_copy(node, &from, &mut to)?,
            (Target::Node(exec, node), Kind::Mix(_)) => {
                let (mix, len) = (gpu.library.kernel("mix")?, len as u32);
                // SAFETY: both views have `len` words.
                unsafe { exec.set_kernel(node, &mix, threads(len), (to, from, k, len))? }
            }
        }
        Ok(match kind {
            Kind::Fill(_) => Step::Write(out, vec![k; len]),
            Kind::Copy(_) => Step::Copy { to: out, from: input },
            Kind::Mix(_) => Step::Mix { out, input, k },
        })
    }
}
