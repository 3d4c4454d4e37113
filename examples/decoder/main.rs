//! A batched token decoder, built as inference servers are: shared weights, a paged cache, and
//! graphs, which come from a `GraphCache` or are made by hand for each batch size. Its arithmetic wraps, so
//! the CPU, launches and replays agree exactly.

mod cpu;
mod graphs;
mod model;
mod network;
mod pages;
mod server;

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudrive::{Context, GraphCache, GraphCacheOptions};
use cudrive_emulator::Backend;

use crate::graphs::Graphs;
use crate::model::{Answers, Shape};
use crate::network::Network;
use crate::server::{Launcher, Server};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Serves the requests `rounds` times, checks the answers and the memory, and gives the best time.
fn measure(
    ctx: &Context,
    server: &mut Server,
    expected: &Answers,
    rounds: usize,
) -> Outcome<Duration> {
    let (mut best, mut memory) = (Duration::MAX, Vec::new());
    for _ in 0..rounds {
        let start = Instant::now();
        let answers = server.serve()?;
        best = best.min(start.elapsed());
        if answers != *expected {
            return Err("the tokens differ from the CPU's".into());
        }
        ctx.synchronize()?;
        memory.push(ctx.pool_stats()?.used);
    }
    if memory.iter().any(|&used| used != memory[0]) {
        return Err(format!("memory is not flat from round to round: {memory:?} bytes").into());
    }
    Ok(best)
}

fn main() -> Outcome<()> {
    let backend = cudrive_emulator::install_if_no_gpu()?;
    let ctx = Context::new(0)?;
    let (shape, rounds) = match backend {
        Backend::Gpu => (Shape { width: 64, vocabulary: 256, steps: 200 }, 10),
        _ => (Shape { width: 4, vocabulary: 16, steps: 40 }, 2),
    };
    let weights = shape.random_weights();
    let expected = cpu::serve(shape, &weights);
    let tokens: usize = expected.iter().map(Vec::len).sum();
    println!(
        "Decoding {tokens} tokens in {} steps, on {backend}: {}",
        shape.steps,
        ctx.device().name()?
    );
    println!("The first sequence starts with {:?}", &expected[0][..8]);

    let weights = Arc::new(ctx.create_stream()?.upload(&weights)?);
    let cache = GraphCache::with_options(&GraphCacheOptions::new().capture_other_code(true));
    for launcher in
        [Launcher::Eager, Launcher::Cached(cache), Launcher::Replayed(Graphs::default())]
    {
        let mut server = Server::new(Network::new(shape, weights.clone())?, launcher)?;
        let time = std::thread::scope(|scope| {
            scope.spawn(|| measure(&ctx, &mut server, &expected, rounds)).join()
        });
        let time = time.map_err(|_| "the server's thread panicked")??;
        let name = match &server.launcher {
            Launcher::Eager => "Eager".to_owned(),
            Launcher::Cached(cache) => {
                let stats = cache.stats();
                format!(
                    "Cached, with {} operations replayed and {} direct",
                    stats.replayed, stats.direct
                )
            }
            Launcher::Replayed(graphs) => format!("Replayed, with {} captures", graphs.captures),
        };
        println!("{name}: {rounds} rounds agree with the CPU, in flat memory");
        if backend == Backend::Gpu {
            println!("  {:.0} tokens per second", tokens as f64 / time.as_secs_f64());
        }
    }
    drop(weights);
    ctx.synchronize()?;
    match ctx.pool_stats()?.used {
        0 => Ok(()),
        left => Err(format!("{left} bytes were never freed").into()),
    }
}
