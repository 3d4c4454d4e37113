//! One thread's random operations, done on the device and in the model.

use std::ops::Range;

use fastrand::Rng;

use super::graphs::Replayable;
use super::model::{Part, Step, Words};
use super::steps::Script;
use super::{Commons, TABLE};
use crate::files::file_of;
use crate::support::*;

const MOST_BUFFERS: usize = 8;
/// The length of the buffers that are used through hundreds of views.
const LARGE: Range<usize> = 400..800;

pub enum Memory {
    Device(DeviceSlice<u32>),
    Pinned(PinnedSlice<u32>),
    Growable(GrowableSlice<u32>),
}

pub struct Buffer {
    pub memory: Memory,
    words: Words,
}

impl Buffer {
    fn new(memory: Memory, words: Vec<u32>) -> Self {
        Self { memory, words: Words::new(words.into()) }
    }

    pub fn view(&self) -> DeviceView<'_, u32> {
        match &self.memory {
            // A few are longer than their model, so that they lie in a capture's pages.
            Memory::Device(slice) => slice.slice(..self.words.borrow().len()),
            Memory::Pinned(slice) => slice.as_view(),
            Memory::Growable(slice) => slice.as_view(),
        }
    }

    pub fn part(&self, range: Range<usize>) -> (DeviceView<'_, u32>, Part) {
        (self.view().slice(range.clone()), Part(self.words.clone(), range))
    }
}

pub struct Program<'a> {
    pub commons: &'a Commons<'a>,
    seed: u64,
    pub random: Rng,
    /// Only these are ever captured.
    pub own_streams: Vec<Stream>,
    pub buffers: Vec<Buffer>,
    pub graphs: Vec<Replayable>,
    /// Each is taken out while it runs.
    pub scripts: Vec<Script>,
    /// The operations that are still to do.
    pub left: u64,
}

impl<'a> Program<'a> {
    pub fn new(commons: &'a Commons<'a>, seed: u64) -> Result<Self> {
        let own_streams = (0..3).map(|_| commons.create_stream()).collect::<Result<_>>()?;
        Ok(Self {
            commons,
            seed,
            random: Rng::with_seed(seed),
            own_streams,
            buffers: Vec::new(),
            graphs: Vec::new(),
            scripts: Vec::new(),
            left: 0,
        })
    }

    pub fn run(mut self, operations: u64) -> Result<()> {
        self.left = operations;
        self.scripts = Script::for_program(&mut self);
        while self.left > 0 {
            if self.commons.has_steps && self.random.bool() {
                self.step()
            } else {
                self.operation()
            }?;
        }
        self.scripts.iter().for_each(|script| script.count_replays(self.commons));
        (0..self.buffers.len()).try_for_each(|index| self.check(index))
    }

    pub fn operation(&mut self) -> Result<()> {
        self.left = self.left.saturating_sub(1);
        let (Commons { gpu, sums, events, .. }, stream) = (self.commons, self.any_stream());
        let (buffer, graph) =
            (self.random.usize(..self.buffers.len().max(1)), self.random.usize(..4));
        let event = &events[self.random.usize(..2)];
        match self.random.u32(..230) {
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
            150..168 if graph < self.graphs.len() => self.graphs[graph].replay(&stream, sums)?,
            168..172 if graph < self.graphs.len() => drop(self.graphs.swap_remove(graph)),
            150..172 if self.random.bool() => self.capture()?,
            150..172 => self.build()?,
            200..221 => self.update(graph)?,
            221 => self.use_many_views(buffer)?,
            222..226 => self.upload_file(&stream, buffer)?.apply(sums),
            226..228 => self.sleep_and_wake(&stream)?,
            228 => gpu.ctx.trim_pool(0)?,
            229 => gpu.ctx.set_block_cache_limit([0, 64, 64 << 20][graph % 3])?,
            172..176 => self.own_streams[graph % 3] = self.commons.create_stream()?,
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
                other => drop(other),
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

    pub fn any_stream(&mut self) -> Stream {
        let gpu = self.commons.gpu;
        self.own_streams.iter().chain([&gpu.a, &gpu.b]).nth(self.random.usize(..5)).unwrap().clone()
    }

    fn words(&mut self) -> Vec<u32> {
        let lengths = if self.random.u8(..5) == 0 { LARGE } else { 1..TABLE.len() + 1 };
        (0..self.random.usize(lengths)).map(|_| self.random.u32(..)).collect()
    }

    /// `len` of `available` elements.
    pub fn range(&mut self, len: usize, available: usize) -> Range<usize> {
        let start = self.random.usize(..=available - len);
        start..start + len
    }

    fn allocate(&mut self, stream: &Stream) -> Result<Step> {
        let words = self.words();
        // In a capture nothing is written until the replay, which `capture` sees to.
        let spare = if self.random.u8(..4) == 0 { 20_000 } else { 0 };
        let mut slice = stream.alloc(words.len() + spare)?;
        stream.upload_into(&words, &mut slice.slice_mut(..words.len()))?;
        let buffer = Buffer::new(Memory::Device(slice), words.clone());
        let step = Step::Write(buffer.part(0..words.len()).1, words);
        self.buffers.push(buffer);
        Ok(step)
    }

    /// Issues an operation that may be part of a graph, and gives what it does.
    pub fn capturable(&mut self, stream: &Stream) -> Result<Option<Step>> {
        let choice = self.random.u32(..21);
        self.capturable_of_kind(choice, stream)
    }

    pub fn capturable_of_kind(&mut self, choice: u32, stream: &Stream) -> Result<Option<Step>> {
        let (Commons { gpu, table, counters, .. }, count) = (self.commons, self.buffers.len());
        let (k, first) = (self.random.u32(..), self.random.usize(..count));
        let second = (first + self.random.usize(1..count)) % count;
        let [first_len, second_len] = [first, second].map(|index| self.buffers[index].view().len());
        let len = self
            .random
            .usize(1..=first_len.min(second_len))
            .max(usize::from(self.random.bool()) * first_len.min(second_len));
        // Only fills and copies take a large buffer whole, since the emulator is slow at kernels.
        let len = if choice < 9 { len } else { len.min(TABLE.len()) };
        let [out_range, input_range] = [first_len, second_len].map(|all| self.range(len, all));
        if choice == 8 {
            return self
                .copy_through_temporary(stream, (second, input_range), (first, out_range))
                .map(Some);
        }
        let table_range = self.range(len.min(TABLE.len()), TABLE.len());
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
            // This hands out the stream's handle, which puts it on slower paths for good.
            20 if self.commons.has_steps => gpu
                .foreign_mix(stream, &out_view, &input_view, k)
                .map(|()| Step::Mix { out, input, k })?,
            _ => gpu.mix(stream, &mut out_view, &input_view, k).map(|()| Step::Mix {
                out,
                input,
                k,
            })?,
        }))
    }

    fn upload_file(&mut self, stream: &Stream, index: usize) -> Result<Step> {
        let available = self.buffers[index].view().len();
        let len = self.random.usize(1..=available);
        let (range, words) =
            (self.range(len, available), Vec::from_iter((0..=len).map(|_| self.random.u32(..))));
        let (view, part) = self.buffers[index].part(range);
        stream.upload_file_into(
            &file_of(bytemuck::cast_slice(&words)),
            4,
            &mut view.shared_mut(),
        )?;
        Ok(Step::Write(part, words[1..].to_vec()))
    }

    /// Puts the growable buffer through a sleep, or makes one.
    fn sleep_and_wake(&mut self, stream: &Stream) -> Result<()> {
        for buffer in &self.buffers {
            if let Memory::Growable(slice) = &buffer.memory {
                return slice.save_and_sleep().and_then(|()| slice.wake());
            }
        }
        let words = self.words();
        let mut slice = self.commons.gpu.ctx.alloc_growable(words.len())?;
        slice.grow_to(words.len()).and_then(|()| stream.upload_into(&words, &mut slice))?;
        self.buffers.push(Buffer::new(Memory::Growable(slice), words));
        Ok(())
    }

    /// Copies through a temporary that is large enough to lie in a capture's pages.
    fn copy_through_temporary(
        &mut self,
        stream: &Stream,
        from: (usize, Range<usize>),
        to: (usize, Range<usize>),
    ) -> Result<Step> {
        let temporary = stream.alloc::<u32>(self.random.usize(10_000..300_000))?;
        let middle = temporary.slice(self.range(from.1.len(), temporary.len()));
        let [(from_view, from), (to_view, to)] =
            [from, to].map(|(index, range)| self.buffers[index].part(range));
        stream.copy(&from_view, &mut middle.shared_mut())?;
        stream.copy(&middle, &mut to_view.shared_mut()).map(|()| Step::Copy { to, from })
    }

    /// Reads and writes hundreds of small parts of one buffer, on any streams.
    fn use_many_views(&mut self, index: usize) -> Result<()> {
        let len = self.buffers[index].view().len();
        for _ in 0..if LARGE.contains(&len) { self.random.usize(100..300) } else { 0 } {
            let (stream, width) = (self.any_stream(), self.random.usize(1..4));
            let [to, from] = [(); 2].map(|()| self.range(width, len));
            let overlap = to.start < from.end && from.start < to.end;
            let [(to_view, to), (from_view, from)] =
                [to, from].map(|range| self.buffers[index].part(range));
            let step = if overlap || self.random.bool() {
                let value = self.random.u32(..);
                stream.fill(&mut to_view.shared_mut(), value)?;
                Step::Write(to, vec![value; width])
            } else {
                stream.copy(&from_view, &mut to_view.shared_mut())?;
                Step::Copy { to, from }
            };
            step.apply(&self.commons.sums);
        }
        Ok(())
    }

    fn check(&mut self, index: usize) -> Result<()> {
        let stream = self.any_stream();
        let found = match &self.buffers[index].memory {
            Memory::Pinned(slice) => slice.read()?.to_vec(),
            _ => stream.download(&self.buffers[index].view())?,
        };
        assert_eq!(found, *self.buffers[index].words.borrow(), "thread seed {}", self.seed);
        Ok(())
    }
}
