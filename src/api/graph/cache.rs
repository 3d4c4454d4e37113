//! Graph speed for ordinary code whose steps change.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use super::GraphCacheStats;
use crate::launch::explain_listed;
use crate::queue::Step;
use crate::{Error, Stream};

const DEFAULT_LIMIT: usize = 256 << 20;

/// Runs ordinary code at nearly the speed of a graph, though its scalars, addresses, lengths and
/// kernels change from call to call.
///
/// Wrap a *step*, such as one token of a decoder, in [`run`](Self::run). The cache collects the
/// step's operations in *chunks* of a few dozen. For a chunk that it has seen before, it patches
/// the arguments that differ and replays a graph. Any other chunk is launched as usual.
///
/// ```
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let mut cache = cudrive::GraphCache::new();
/// let step = |position: u32| {
///     let mut x = stream.upload(&[position])?;
///     for _ in 0..10 {
///         x = stream.duplicate(&x)?;
///     }
///     Ok::<_, cudrive::Error>(x)
/// };
/// for position in 0..5 {
///     // SAFETY: no other code uses the stream.
///     let x = unsafe { cache.run(&stream, || step(position))? };
///     assert_eq!(stream.download(&x)?, [position]);
/// }
/// println!("{:?}", cache.stats());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// One cache can serve steps of any shapes on any streams. It keeps no buffer, library or stream
/// alive, but its graphs keep their contexts. Dropping it does not wait for the device, unless a
/// context ends with it. The manual's
/// [steps page](crate::manual::steps) says what goes into a graph, and how to read the statistics.
pub struct GraphCache {
    /// None while a step runs, and in a child that was forked meanwhile.
    step: Option<Box<Step>>,
}

// A panic in a step ends the step like an error.
impl UnwindSafe for GraphCache {}
impl RefUnwindSafe for GraphCache {}

/// The settings of a [`GraphCache`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GraphCacheOptions {
    limit: usize,
    captures_other_code: bool,
}

impl GraphCacheOptions {
    /// Creates the default options: a limit of 256 MiB, and other code's work between graphs.
    pub fn new() -> Self {
        Self { limit: DEFAULT_LIMIT, captures_other_code: false }
    }

    /// Bounds the memory of the cache's graphs, which is about 8 KiB for each operation. Graphs
    /// that have gone out of use make room for new ones, and chunks that find no room are launched
    /// directly.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Captures the work of each [`with_ptrs`](Stream::with_ptrs) in a step, such as a cuBLAS
    /// product, so that the work joins the graphs and does not cut them.
    ///
    /// This adds a condition to those of [`GraphCache::run`].
    pub fn capture_other_code(mut self, on: bool) -> Self {
        self.captures_other_code = on;
        self
    }
}

impl Default for GraphCacheOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl GraphCache {
    /// Creates an empty cache with the default options.
    pub fn new() -> Self {
        Self::with_options(&GraphCacheOptions::new())
    }

    /// Creates an empty cache.
    pub fn with_options(options: &GraphCacheOptions) -> Self {
        let step = Step::new(options.limit, options.captures_other_code, explain_listed);
        Self { step: Some(Box::new(step)) }
    }

    /// Calls `step` once, and enqueues its work on `stream` through the cache.
    ///
    /// `step` may do anything that it could do without the cache, with the same results. Only two
    /// things differ:
    /// - Work may reach the device later, at the latest when `run` returns, fails or panics.
    ///   Whatever depends on the work enqueues it first, on any thread: a wait, a download, an
    ///   event, a guard, or a conflicting use on another stream.
    /// - A launch that the driver rejects may be reported later.
    ///
    /// # Errors
    /// The error of `step`, or that of a rejected launch which no call in the step has reported.
    /// That error names its kernel, and takes the place of `step`'s result. A miss, a full cache or
    /// a graph that the driver refuses is never an error.
    ///
    /// # Safety
    /// - Until `run` returns, other code uses `stream`'s raw handle only inside
    ///   [`with_ptrs`](Stream::with_ptrs), under a [guard](Stream::declare), or to work on a buffer that is
    ///   [exported](Stream::export) on this stream. Such work may overtake the step's operations
    ///   that do not declare that buffer. For a [blocking](crate::StreamOptions::blocking) stream, the same
    ///   holds for work on the legacy stream.
    /// - The operations that follow a rejected launch may run before it is reported. If the driver
    ///   can reject a launch, those kernels must be safe on buffers that it has not written.
    /// - With [`capture_other_code`](GraphCacheOptions::capture_other_code), the work inside each
    ///   `with_ptrs` on `stream` follows the rules of stream capture, and waits neither for the
    ///   device nor for another thread. What the work needs beyond its declared buffers, such as a
    ///   cuBLAS handle, is not destroyed before `run` returns. No other thread synchronizes the
    ///   context by a raw call meanwhile. If the work forks to other streams, it does not call
    ///   cudrive until they have joined again.
    pub unsafe fn run<R, E: From<Error>>(
        &mut self,
        stream: &Stream,
        step: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        let mut running = stream.0.begin_step(&mut self.step)?;
        let output = step();
        running.end()?;
        output
    }

    /// Returns what the cache has done since it was created, or since
    /// [`reset_stats`](Self::reset_stats).
    pub fn stats(&self) -> GraphCacheStats {
        self.step.as_ref().map(|step| step.stats()).unwrap_or_default()
    }

    /// Sets the counts of [`stats`](Self::stats) to zero, for example after warming up.
    pub fn reset_stats(&mut self) {
        self.step.iter_mut().for_each(|step| step.reset_stats());
    }

    /// Drops all graphs. Their memory is released once their replays have finished.
    pub fn clear(&mut self) {
        self.step.iter_mut().for_each(|step| step.clear());
    }
}

impl Default for GraphCache {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for GraphCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphCache").field("stats", &self.stats()).finish()
    }
}
