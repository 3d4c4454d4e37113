//! Rows for steps that change from call to call. Each is the time to completion of one step.

use anyhow::{Result, ensure};
use cudarc::cublas::result as blas;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::sys::{cublasHandle_t, cublasSetWorkspace_v2};
use cudrive::{GraphCache, GraphCacheOptions};
use fastrand::Rng;

use crate::api::{Api, Cudrive};
use crate::measure::{Round, time};

/// The elements of a buffer, unless lengths change. Only the first half is sure to be written.
const LEN: usize = 512;
const LONGEST: usize = 16_384;
const WORKSPACE_FLOATS: usize = 8 << 20;
/// A cache has all its graphs after fewer steps.
const CHECKED_STEPS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Every tenth operation has a new scalar.
    Changing,
    /// Every length and grid is drawn anew.
    Shapes,
    /// As `Changing`, with a cuBLAS product after every four operations.
    Cublas,
    /// Each operation is one of two kernels, drawn anew.
    Unique,
}

/// Each row's name, kind and operations, without the products.
pub const ROWS: [(&str, Kind, usize); 9] = [
    ("step_changing", Kind::Changing, 640),
    ("step_changing_10x", Kind::Changing, 6400),
    ("step_shapes", Kind::Shapes, 640),
    ("step_shapes_10x", Kind::Shapes, 6400),
    ("step_cublas", Kind::Cublas, 240),
    ("step_cublas_10x", Kind::Cublas, 2400),
    ("step_unique", Kind::Unique, 640),
    ("step_unique_10x", Kind::Unique, 6400),
    ("step_short", Kind::Changing, 3),
];

/// Adds ones again and again. Its buffers are dropped before its stream.
struct Model<'a, A: Api> {
    api: &'a A,
    kind: Kind,
    operations: usize,
    ones: A::Buffer,
    product: Option<Product<A>>,
    stream: A::Stream,
}

/// Multiplies by the identity.
struct Product<A: Api> {
    handle: cublasHandle_t,
    identity: A::Buffer,
    _workspace: A::Buffer,
}

impl<A: Api> Product<A> {
    const SIDE: usize = LEN / 2;

    fn new(api: &A, stream: &A::Stream) -> Result<Self> {
        let cells =
            (0..Self::SIDE * Self::SIDE).map(|cell| f32::from(cell % (Self::SIDE + 1) == 0));
        let identity = api.upload_new(stream, &Vec::from_iter(cells))?;
        let (handle, mut workspace) =
            (blas::create_handle()?, api.alloc(stream, WORKSPACE_FLOATS)?);
        // SAFETY: the handle is destroyed before the workspace and the stream.
        api.lend(stream, [&identity; 2], &mut workspace, |[.., workspace], stream| unsafe {
            blas::set_stream(handle, stream.cast())?;
            Ok(cublasSetWorkspace_v2(handle, workspace as _, 4 * WORKSPACE_FLOATS).result()?)
        })?;
        Ok(Self { handle, identity, _workspace: workspace })
    }

    fn apply(&self, api: &A, stream: &A::Stream, x: &A::Buffer) -> Result<A::Buffer> {
        let (mut y, side, plain) = (api.alloc(stream, LEN)?, Self::SIDE as i32, CUBLAS_OP_N);
        api.lend(stream, [&self.identity, x], &mut y, |[a, x, y], _| {
            let (handle, a, x, y) = (self.handle, a as _, x as _, y as _);
            // SAFETY: the matrix is square, and both vectors are longer than its side.
            Ok(unsafe {
                blas::sgemm(
                    handle, plain, plain, side, 1, side, &1.0, a, side, x, side, &0.0, y, side,
                )
            }?)
        })?;
        Ok(y)
    }
}

impl<A: Api> Drop for Product<A> {
    fn drop(&mut self) {
        // SAFETY: each round has waited for its work.
        _ = unsafe { blas::destroy_handle(self.handle) };
    }
}

impl<'a, A: Api> Model<'a, A> {
    fn new(api: &'a A, kind: Kind, operations: usize) -> Result<Self> {
        let stream = api.stream()?;
        let product = (kind == Kind::Cublas).then(|| Product::new(api, &stream)).transpose()?;
        Ok(Self {
            api,
            kind,
            operations,
            ones: api.filled(&stream, 1.0, LONGEST)?,
            product,
            stream,
        })
    }

    /// Gives the result, and what its first element should be.
    fn step(&self, dice: &mut Rng) -> Result<(A::Buffer, f32)> {
        let Self { api, kind, ones, stream, .. } = self;
        let (mut x, mut x_len, mut sum) = (None, LONGEST, 1.0);
        for index in 0..self.operations {
            let len = if *kind == Kind::Shapes { dice.usize(1..=LONGEST) } else { LEN };
            let mut next = api.alloc(stream, len)?;
            if *kind == Kind::Unique && index > 0 && dice.bool() {
                // SAFETY: the buffer has that many elements.
                unsafe { api.churn(stream, &mut next, 1, len as u32) }?;
                continue;
            }
            let is_new = *kind != Kind::Shapes && index % 10 == 0;
            let count = if is_new { dice.usize(LEN / 2 + 1..=LEN) } else { len.min(x_len) };
            // SAFETY: all three have `count` elements or more, and only this stream uses them.
            unsafe {
                api.add(stream, [x.as_ref().unwrap_or(ones), ones], &mut next, count as u32)
            }?;
            if let Some(product) = self.product.as_ref().filter(|_| index % 4 == 3) {
                next = product.apply(*api, stream, &next)?;
            }
            (x, x_len, sum) = (Some(next), len, sum + 1.0);
        }
        Ok((x.expect("a step has operations"), sum))
    }

    /// `run` enqueues one step.
    fn round(
        self,
        mut run: impl FnMut(&Self, &mut Rng) -> Result<(A::Buffer, f32)> + 'a,
    ) -> Option<Round<'a>> {
        let mut dice = Rng::with_seed(1);
        Some(Box::new(move |check| {
            for _ in (0..CHECKED_STEPS).filter(|_| check) {
                let (result, sum) = run(&self, &mut dice)?;
                ensure!(self.api.download(&self.stream, &result)?[0] == sum, "the sum is wrong");
            }
            time(|| run(&self, &mut dice).and_then(|_| self.api.synchronize(&self.stream)))
        }))
    }
}

pub fn direct<A: Api>(api: &A, kind: Kind, operations: usize) -> Result<Option<Round<'_>>> {
    Ok(Model::new(api, kind, operations)?.round(Model::step))
}

pub fn cached(
    api: &Cudrive,
    kind: Kind,
    operations: usize,
    captures_products: bool,
) -> Result<Option<Round<'_>>> {
    let options = GraphCacheOptions::new().capture_other_code(captures_products);
    let mut cache = GraphCache::with_options(&options);
    // SAFETY: cuBLAS gets the stream only in `lend`, can be captured, and outlasts the step.
    let run = move |model: &Model<'_, Cudrive>, dice: &mut Rng| unsafe {
        cache.run(&model.stream, || model.step(dice))
    };
    Ok(Model::new(api, kind, operations)?.round(run))
}

/// The limit: one step, captured once, in which nothing changes.
pub fn replayed(api: &Cudrive, kind: Kind, operations: usize) -> Result<Option<Round<'_>>> {
    let (model, mut output) = (Model::new(api, kind, operations)?, None);
    model.step(&mut Rng::with_seed(1))?;
    let step = || model.step(&mut Rng::with_seed(1)).map(|result| output = Some(result));
    let mut exec = api.capture(&model.stream, false, step)?;
    let (result, sum) = output.expect("the capture has succeeded");
    Ok(Some(Box::new(move |check| {
        let Model { stream, .. } = &model;
        // SAFETY: the model keeps the product's workspace, and the graph all else.
        let time = time(|| unsafe { api.replay(stream, &mut exec) }.and(api.synchronize(stream)))?;
        ensure!(!check || api.download(stream, &result)?[0] == sum, "the sum is wrong");
        Ok(time)
    })))
}
