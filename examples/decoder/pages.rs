//! Handing out pages of the key and value cache, and the table that tells kernels where they are.

use bytemuck::{Pod, Zeroable};
use cudrive::{DevicePtr, DeviceSlice};

use crate::model::{LAYERS, SEQUENCES, Shape};

/// These and `Row` are as in `decoder.cu`.
const PAGE_TOKENS: usize = 8;
const MOST_PAGES: usize = 25;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    sequence: u32,
    position: u32,
    pages: [DevicePtr<u32>; MOST_PAGES],
}

pub struct Pages {
    shape: Shape,
    free: Vec<DevicePtr<u32>>,
    held: [Vec<DevicePtr<u32>>; SEQUENCES],
}

fn page_len(shape: Shape) -> usize {
    LAYERS * PAGE_TOKENS * 2 * shape.width
}

/// The elements of a cache that just serves the busiest step, so that pages must be reused.
pub fn cache_len(shape: Shape) -> usize {
    let held = |step, sequence| (step - shape.lifetime(sequence).start) / PAGE_TOKENS + 1;
    let needed = |step| shape.running(step).map(|sequence| held(step, sequence)).sum::<usize>();
    (0..shape.steps).map(needed).max().unwrap_or(0) * page_len(shape)
}

impl Pages {
    pub fn new(shape: Shape, cache: &DeviceSlice<u32>) -> Self {
        let free = cache.chunks(page_len(shape)).map(|page| page.as_ptr()).collect();
        Self { shape, free, held: Default::default() }
    }

    /// The batch for the next step, padded to a power of two.
    pub fn schedule(&mut self, step: usize) -> Vec<Row> {
        for (sequence, held) in self.held.iter_mut().enumerate() {
            if self.shape.lifetime(sequence).end == step {
                self.free.append(held);
            }
        }
        let mut rows = Vec::new();
        for sequence in self.shape.running(step) {
            let (position, held) =
                (step - self.shape.lifetime(sequence).start, &mut self.held[sequence]);
            if position.is_multiple_of(PAGE_TOKENS) {
                held.push(self.free.pop().expect("the cache serves the busiest step"));
            }
            let mut row =
                Row { sequence: sequence as u32, position: position as u32, ..Row::zeroed() };
            row.pages[..held.len()].copy_from_slice(held);
            rows.push(row);
        }
        rows.resize(rows.len().next_power_of_two(), Row::zeroed());
        rows
    }
}
