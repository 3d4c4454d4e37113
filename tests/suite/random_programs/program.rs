//! One thread's random operations, done on the device and in the model.

use std::ops::Range;

use fastrand::Rng;

use super::model::{Part, Step, Words};
use super::{Commons, TABLE};
use crate::support::*;

const MOST_BUFFERS: usize = 8;

enum Memory {
    Device(DeviceSlice<u32>),
    Pinned(PinnedSlice<u32>),
}

struct Buffer {
    memory: Memory,
    words: Words,
}

impl Buffer {
    fn new(memory: Memory, words: Vec<u32>) -> Self {
        Self { memory, words: Words::new(words.into()) }
    }

    fn view(&self) -> DeviceView<'_, u32> {
        match &self.memory {
            Memory::Device(slice) => slice.as_view(),
            Memory::Pinned(slice) => slice.as_view(),
        }
    }

    fn part(&self, range: Range<usize>) -> (DeviceView<'_, u32>, Part) {
        (self.view().slice(range.clone()), Part(self.words.clone(), range))
    }
}

pub struct Program<'a> {
    commons: &'a Commons<'a>,
    seed: u64,
    random: Rng,
    /// Only these are ever captured.
    own_streams: Vec<Stream>,
    buffers: Vec<Buffer>,
    graphs: Vec<(GraphExec, Vec<Step>)>,
}

impl<'a> Program<'a> {
    pub fn new(commons: &'a Commons<'a>, seed: u64) -> Result<Self> {
        let own_streams = (0..3).map(|_| commons.gpu.ctx.create_stream()).collect::<Result<_>>()?;
        Ok(Self {
            commons,
            seed,
            random: Rng::with_seed(seed),
            own_streams,
            buffers: Vec::new(),
            graphs: Vec::new(),
        })
    }

    pub fn run(mut self, operations: u64) -> Result<()> {
        (0..operations).try_for_each(|_| self.operation())?;
        (0..self.buffers.len()).try_for_each(|index| self.check(index))
    }

    fn operation(&mut self) -> Result<()> {
        let (Commons { gpu, sums, events, .. }, stream) = (self.commons, self.any_stream());
        let (buffer, graph) =
            (self.random.usize(..self.buffers.len().max(1)), self.random.usize(..4));
        let event = &events[self.random.usize(..2)];
        match self.random.u32(..200) {
            _ if self.buffers.len() < 2 => self.allocate(&stream)?.apply(sums),
            0..6 if self.buffers.len() < MOST_BUFFERS => {
                let words = self.words();
                let mut slice = self.any_stream().alloc(words.len())?;
                stream.upload_into(&words, &mut slice)?;
                self.buffers.push(Buffer::new(Memory::Device(slice), words));
            }
            0..130 => self.capturable(&stream)?.into_iter().for_each(|step| step.apply(sums)),
            130..140 => stream.record(event)?,
            140..150 => stream.wait(event)?,
            150..168 if graph < self.graphs.len() => {
                replay(&mut self.graphs[graph].0, &stream)?;
                self.graphs[graph].1.iter().for_each(|step| step.apply(sums));
            }
            168..172 if graph < self.graphs.len() => drop(self.graphs.swap_remove(graph)),
            150..172 => self.capture()?,
            172..176 => self.own_streams[graph % 3] = gpu.ctx.create_stream()?,
            176..186 => gpu.run(&stream, "spin", (self.random.u32(..150),))?,
            186..192 => self.check(buffer)?,
            192 => stream.synchronize()?,
            193 => event.synchronize()?,
            194 => _ = stream.is_done()?,
            195 if self.random.u8(..4) == 0 => {
                let words = self.words();
                self.buffers
                    .push(Buffer::new(Memory::Pinned(gpu.ctx.alloc_pinned_from(&words)?), words));
            }
            196 => match self.buffers.swap_remove(buffer).memory {
                Memory::Device(slice) => slice.free_sync()?,
                Memory::Pinned(slice) => drop(slice),
            },
            _ => {
                let Buffer { memory: Memory::Pinned(pinned), words } = &mut self.buffers[buffer]
                else {
                    return Ok(());
                };
                let (index, value) = (self.random.usize(..pinned.len()), self.random.u32(..));
                (pinned.write_range(index..=index)?[0], words.borrow_mut()[index]) = (value, value);
            }
        }
        Ok(())
    }

    fn any_stream(&mut self) -> Stream {
        let gpu = self.commons.gpu;
        self.own_streams.iter().chain([&gpu.a, &gpu.b]).nth(self.random.usize(..5)).unwrap().clone()
    }

    fn words(&mut self) -> Vec<u32> {
        (0..self.random.usize(1..=TABLE.len())).map(|_| self.random.u32(..)).collect()
    }

    /// `len` of `available` elements.
    fn range(&mut self, len: usize, available: usize) -> Range<usize> {
        let start = self.random.usize(..=available - len);
        start..start + len
    }

    fn allocate(&mut self, stream: &Stream) -> Result<Step> {
        let words = self.words();
        // In a capture nothing is written until the replay, which `capture` sees to.
        let buffer = Buffer::new(Memory::Device(stream.upload(&words)?), words.clone());
        let step = Step::Write(buffer.part(0..words.len()).1, words);
        self.buffers.push(buffer);
        Ok(step)
    }

    /// Issues an operation that may be part of a graph, and gives what it does.
    fn capturable(&mut self, stream: &Stream) -> Result<Option<Step>> {
        let (Commons { gpu, table, counters, .. }, count) = (self.commons, self.buffers.len());
        let (choice, k, first) =
            (self.random.u32(..20), self.random.u32(..), self.random.usize(..count));
        let second = (first + self.random.usize(1..count)) % count;
        let [first_len, second_len] = [first, second].map(|index| self.buffers[index].view().len());
        let len = self
            .random
            .usize(1..=first_len.min(second_len))
            .max(usize::from(self.random.bool()) * first_len.min(second_len));
        let ranges =
            [first_len, second_len, TABLE.len()].map(|available| self.range(len, available));
        let [out_range, input_range, table_range] = ranges;
        let counted = self.range(len.min(counters.len()), counters.len());
        let ((out_view, out), (input_view, input)) =
            (self.buffers[first].part(out_range), self.buffers[second].part(input_range));
        let mut out_view = out_view.shared_mut();

        Ok(Some(match choice {
            0..2 if count < MOST_BUFFERS => self.allocate(stream)?,
            0..4 if count > 2 => {
                self.buffers.swap_remove(first);
                return Ok(None);
            }
            4..6 => stream.fill(&mut out_view, k).map(|()| Step::Write(out, vec![k; len]))?,
            6..9 => stream
                .copy(&input_view, &mut out_view)
                .map(|()| Step::Copy { to: out, from: input })?,
            9..11 => {
                let launch = |(out, input)| {
                    gpu.launch(stream, "mix", threads(len as u32), (out, input, k, len as u32))
                };
                stream.with_ptrs((out_view, input_view), launch)?.map(|()| Step::Mix {
                    out,
                    input,
                    k,
                })?
            }
            11 => {
                let len = counted.len() as u32;
                let launch =
                    |counters| gpu.launch(stream, "bump", threads(len), (counters, k, len));
                stream.with_ptrs(counters.slice(counted.clone()).shared_mut(), launch)??;
                Step::Count(counted, k)
            }
            12 => gpu
                .bump(stream, &counters.slice(counted.clone()), k)
                .map(|()| Step::Count(counted, k))?,
            13..15 => {
                gpu.mix(stream, &mut out_view, &table.slice(table_range.clone()), k)?;
                Step::Mix { out, input: Part(Words::new(TABLE.to_vec().into()), table_range), k }
            }
            _ => gpu.mix(stream, &mut out_view, &input_view, k).map(|()| Step::Mix {
                out,
                input,
                k,
            })?,
        }))
    }

    fn capture(&mut self) -> Result<()> {
        self.random.shuffle(&mut self.own_streams);
        let members = self.own_streams[..self.random.usize(1..=self.commons.most_members)].to_vec();
        let (graph, steps) = members[0].capture_with(&CaptureOptions::new(), || {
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
        let mut exec = graph.instantiate()?;
        replay(&mut exec, &self.any_stream())?;
        steps.iter().for_each(|step| step.apply(&self.commons.sums));
        self.graphs.push((exec, steps));
        Ok(())
    }

    fn check(&mut self, index: usize) -> Result<()> {
        let stream = self.any_stream();
        let found = match &self.buffers[index].memory {
            Memory::Device(slice) => stream.download(slice)?,
            Memory::Pinned(slice) => slice.read()?.to_vec(),
        };
        assert_eq!(found, *self.buffers[index].words.borrow(), "thread seed {}", self.seed);
        Ok(())
    }
}
