//! Solves a 2-D Poisson problem twice: with the host deciding after each iteration whether to go on,
//! and with the whole loop in one graph node. It needs a driver for CUDA 12.4.

use std::error::Error;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use cudrive::{CaptureOptions, Context, DeviceSlice, GraphExec, LaunchConfig, Library, Stream};
use cudrive_emulator::Backend;

/// The residual's length at which to stop, as a part of the source's.
const TOLERANCE: f64 = 1e-8;
const MOST_ITERATIONS: u32 = 5000;

/// As in `poisson.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct State {
    residual: f64,
    next_residual: f64,
    curvature: f64,
    iterations: u32,
    goes_on: u32,
}

struct Solver {
    stream: Stream,
    library: Library,
    side: u32,
    source: DeviceSlice<f64>,
    /// The square of the source's length.
    source_square: f64,
    solution: DeviceSlice<f64>,
    residual: DeviceSlice<f64>,
    direction: DeviceSlice<f64>,
    state: DeviceSlice<State>,
}

impl Solver {
    fn new(ctx: &Context, side: usize, source: &[f64]) -> cudrive::Result<Self> {
        let stream = ctx.create_stream()?;
        Ok(Self {
            library: ctx.load_library(include_str!("../kernels/poisson.ptx"))?,
            side: side as u32,
            source: stream.upload(source)?,
            source_square: source.iter().map(|value| value * value).sum(),
            solution: stream.alloc(source.len())?,
            residual: stream.alloc(source.len())?,
            direction: stream.alloc(source.len())?,
            state: stream.alloc(1)?,
            stream,
        })
    }

    fn reset(&mut self) -> cudrive::Result<()> {
        self.stream.zero(&mut self.solution)?;
        self.stream.copy(&self.source, &mut self.residual)?;
        self.stream.copy(&self.source, &mut self.direction)?;
        let state = State { residual: self.source_square, ..State::zeroed() };
        self.stream.upload_into(&[state], &mut self.state)
    }

    fn iterate(&mut self) -> cudrive::Result<()> {
        let Self { stream, library, solution: u, residual: r, direction: p, state, .. } = self;
        let (config, len) = (LaunchConfig::for_elements(p.len()), self.side * self.side);
        let mut ap = stream.alloc::<f64>(p.len())?;
        let goal = self.source_square * TOLERANCE * TOLERANCE;
        // SAFETY: each vector has `len` elements, and those that a kernel writes are passed as mutable.
        unsafe {
            stream.launch(
                &library.kernel("apply")?,
                config,
                (&*p, &mut ap, &mut *state, self.side),
            )?;
            stream.launch(
                &library.kernel("descend")?,
                config,
                (&*p, &ap, u, &mut *r, &mut *state, len),
            )?;
            stream.launch(&library.kernel("turn")?, config, (&*r, p, &*state, len))?;
            stream.launch(
                &library.kernel("conclude")?,
                LaunchConfig::new(1, 1),
                (state, goal, MOST_ITERATIONS),
            )
        }
    }

    fn solve_eagerly(&mut self) -> cudrive::Result<()> {
        self.reset()?;
        loop {
            self.iterate()?;
            if self.stream.download(&self.state)?[0].goes_on == 0 {
                return Ok(());
            }
        }
    }

    /// The same code, recorded once.
    fn record(&mut self) -> cudrive::Result<GraphExec> {
        let (stream, options) = (self.stream.clone(), CaptureOptions::new());
        let graph = stream.context().create_graph()?;
        let (reset, ()) = stream.capture_into(&options, &graph, &[], || self.reset())?;
        let goes_on = graph.create_condition(1)?;
        let (_, body) = graph.add_while(&reset, goes_on)?;
        stream.capture_into(&options, &body, &[], || {
            self.iterate()?;
            let steer = self.library.kernel("steer")?;
            // SAFETY: it reads the state, and sets a condition of this graph.
            unsafe { stream.launch(&steer, LaunchConfig::new(1, 1), (goes_on, &self.state)) }
        })?;
        graph.instantiate()
    }

    /// Runs `solve`, checks its solution on the CPU, and gives its best time.
    fn measure(
        &mut self,
        name: &str,
        rounds: usize,
        mut solve: impl FnMut(&mut Self) -> cudrive::Result<()>,
    ) -> Result<Duration, Box<dyn Error>> {
        let mut best = Duration::MAX;
        for _ in 0..rounds {
            self.stream.fill(&mut self.solution, f64::NAN)?;
            self.stream.synchronize()?;
            let start = Instant::now();
            solve(self)?;
            self.stream.synchronize()?;
            best = best.min(start.elapsed());
        }
        let (u, f) = (self.stream.download(&self.solution)?, self.stream.download(&self.source)?);
        let error = (residual_square(&u, &f, self.side as usize) / self.source_square).sqrt();
        let iterations = self.stream.download(&self.state)?[0].iterations;
        println!("{name}: {iterations} iterations leave a relative residual of {error:.1e}");
        if error <= 2.0 * TOLERANCE { Ok(best) } else { Err("that is too large".into()) }
    }
}

fn residual_square(u: &[f64], f: &[f64], side: usize) -> f64 {
    let at = |x: usize, y: usize| if x < side && y < side { u[y * side + x] } else { 0.0 };
    let square = |(x, y): (usize, usize)| {
        let around =
            at(x.wrapping_sub(1), y) + at(x + 1, y) + at(x, y.wrapping_sub(1)) + at(x, y + 1);
        (f[y * side + x] - (4.0 * at(x, y) - around)).powi(2)
    };
    (0..u.len()).map(|index| square((index % side, index / side))).sum()
}

fn main() -> Result<(), Box<dyn Error>> {
    let backend = cudrive_emulator::install_if_no_gpu()?;
    let ctx = Context::new(0)?;
    let (side, rounds) = if backend == Backend::Gpu { (128, 10) } else { (12, 1) };
    println!("Solving on a {side} by {side} grid, on {backend}: {}", ctx.device().name()?);
    let source: Vec<f64> = (0..side * side).map(|index| (index * 7 % 11) as f64 - 4.0).collect();
    let mut solver = Solver::new(&ctx, side, &source)?;

    let eager = solver.measure("Eager", rounds, Solver::solve_eagerly)?;
    let mut exec = solver.record()?;
    // SAFETY: the kernels are right for any values, and the loop has a limit.
    let looped =
        solver.measure("Graph", rounds, |solver| unsafe { exec.launch(&solver.stream) })?;
    if backend == Backend::Gpu {
        println!("It took {eager:.2?} eagerly, and {looped:.2?} with the loop on the device");
    }
    Ok(())
}
