//! The same model on the CPU, one sequence at a time.

use crate::model::{Answers, LAYERS, Shape};

fn scramble(x: u32) -> u32 {
    (x ^ x >> 15).wrapping_mul(0x2c1b_3c6d)
}

fn dot<'a>(a: &[u32], b: impl IntoIterator<Item = &'a u32>) -> u32 {
    a.iter().zip(b).fold(0, |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b)))
}

fn project(weights: &[u32], input: &[u32]) -> Vec<u32> {
    let columns = weights.len() / input.len();
    (0..columns).map(|j| scramble(dot(input, weights[j..].iter().step_by(columns)))).collect()
}

/// `seen` has the query, key and value of each token so far.
fn attend(seen: &[Vec<u32>], width: usize) -> Vec<u32> {
    let query = &seen[seen.len() - 1][..width];
    let scores: Vec<u32> = seen.iter().map(|qkv| scramble(dot(query, &qkv[width..]))).collect();
    (0..width).map(|j| dot(&scores, seen.iter().map(|qkv| &qkv[2 * width + j]))).collect()
}

pub fn serve(shape: Shape, weights: &[u32]) -> Answers {
    let weights = shape.cut(|range| &weights[range]);
    std::array::from_fn(|sequence| {
        let (mut token, mut seen) = (sequence, [const { Vec::new() }; LAYERS]);
        let mut next = |position: usize| {
            let embedded = &weights.embedding[token * shape.width..][..shape.width];
            let mut hidden: Vec<u32> =
                embedded.iter().map(|x| x.wrapping_add(position as u32)).collect();
            for ([before, after], seen) in weights.layers.iter().zip(&mut seen) {
                seen.push(project(before, &hidden));
                let change = project(after, &attend(seen, shape.width));
                hidden.iter_mut().zip(change).for_each(|(x, change)| *x = x.wrapping_add(change));
            }
            let logits = project(weights.unembedding, &hidden);
            token = (0..logits.len()).rev().max_by_key(|&token| logits[token]).unwrap_or(0);
            token as u32
        };
        (0..shape.lifetime(sequence).len()).map(&mut next).collect()
    })
}
