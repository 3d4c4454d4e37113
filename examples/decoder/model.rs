//! The model's shape and weights, and the requests that it serves.

use std::ops::Range;

pub const LAYERS: usize = 2;
pub const SEQUENCES: usize = 8;

#[derive(Clone, Copy)]
pub struct Shape {
    pub width: usize,
    pub vocabulary: usize,
    pub steps: usize,
}

/// The parts of one slab of weights, on the host or on the device.
pub struct Weights<Part> {
    pub embedding: Part,
    /// The matrices before and after each layer's attention.
    pub layers: [[Part; 2]; LAYERS],
    pub unembedding: Part,
}

/// The tokens that each sequence got.
pub type Answers = [Vec<u32>; SEQUENCES];

impl Shape {
    /// Cuts a slab into its parts, each of which `slice` gives.
    pub fn cut<Part>(self, mut slice: impl FnMut(Range<usize>) -> Part) -> Weights<Part> {
        let mut end = 0;
        let mut next = |columns: usize| {
            let start = end;
            end += self.width * columns;
            slice(start..end)
        };
        Weights {
            embedding: next(self.vocabulary),
            layers: std::array::from_fn(|_| [next(3 * self.width), next(self.width)]),
            unembedding: next(self.vocabulary),
        }
    }

    pub fn random_weights(self) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(1);
        let len = self.cut(|range| range.end).unembedding;
        (0..len).map(|_| random.u32(..)).collect()
    }

    /// The steps in which a sequence runs. Its prompt is its own number.
    ///
    /// They come and go so that the batch grows from 1 to 8 and shrinks again.
    pub fn lifetime(self, sequence: usize) -> Range<usize> {
        const TWENTIETHS: [(usize, usize); SEQUENCES] =
            [(0, 20), (1, 18), (2, 13), (3, 16), (4, 10), (5, 14), (6, 11), (7, 15)];
        let (start, end) = TWENTIETHS[sequence];
        start * self.steps / 20..end * self.steps / 20
    }

    pub fn running(self, step: usize) -> impl Iterator<Item = usize> {
        (0..SEQUENCES).filter(move |&sequence| self.lifetime(sequence).contains(&step))
    }
}
