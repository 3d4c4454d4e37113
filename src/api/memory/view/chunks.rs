//! Iterators over equal parts of a buffer.

use std::iter::FusedIterator;

use bytemuck::Pod;

use super::{DeviceView, DeviceViewMut};

/// An iterator over views of equal length. The last view may be shorter.
#[derive(Clone, Debug)]
#[must_use = "iterators are lazy"]
pub struct Chunks<'a, T: Pod> {
    rest: DeviceView<'a, T>,
    size: usize,
}

/// An iterator over mutable views of equal length. The last view may be shorter.
#[derive(Debug)]
#[must_use = "iterators are lazy"]
pub struct ChunksMut<'a, T: Pod>(pub(super) Chunks<'a, T>);

impl<'a, T: Pod> Chunks<'a, T> {
    #[track_caller]
    pub(super) fn new(rest: DeviceView<'a, T>, size: usize) -> Self {
        assert!(size != 0, "chunk size must be non-zero");
        Self { rest, size }
    }
}

impl<'a, T: Pod> Iterator for Chunks<'a, T> {
    type Item = DeviceView<'a, T>;

    fn next(&mut self) -> Option<Self::Item> {
        let (chunk, rest) = self.rest.split_at(self.size.min(self.rest.len));
        self.rest = rest;
        (chunk.len > 0).then_some(chunk)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let count = self.rest.len.div_ceil(self.size);
        (count, Some(count))
    }
}

impl<'a, T: Pod> Iterator for ChunksMut<'a, T> {
    type Item = DeviceViewMut<'a, T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(DeviceViewMut)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<T: Pod> ExactSizeIterator for Chunks<'_, T> {}
impl<T: Pod> ExactSizeIterator for ChunksMut<'_, T> {}
impl<T: Pod> FusedIterator for Chunks<'_, T> {}
impl<T: Pod> FusedIterator for ChunksMut<'_, T> {}
