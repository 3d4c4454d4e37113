//! A buffer gives its device memory back, and gets it again at the same addresses.

use crate::context_settings::isolated;
use crate::support::*;

const LEN: usize = 1 << 20;

/// It has two mappings.
fn weights(gpu: &Gpu) -> Result<GrowableSlice<u32>> {
    let mut weights = gpu.ctx.alloc_growable::<u32>(2 * LEN)?;
    weights.grow_to(1).and(weights.grow_to(LEN))?;
    gpu.a.fill(&mut weights, 5).map(|()| weights)
}

#[test]
fn contents_addresses_and_graphs_survive_a_sleep() {
    isolated(|gpu| {
        let mut weights = weights(gpu)?;
        let (address, last) = (weights.as_ptr(), weights.slice(LEN - 1..));
        let mut exec = gpu.b.capture(|| gpu.bump(&gpu.b, &last, 1))?.instantiate()?;
        for round in 1..=3 {
            gpu.stall(&gpu.b)?;
            (0..4).try_for_each(|_| replay(&mut exec, &gpu.b))?;
            weights.save_and_sleep().and(weights.save_and_sleep())?;
            assert!(weights.is_asleep() && gpu.ctx.memory_usage()?.live == 0);
            weights.wake().and(weights.wake())?;
            assert_eq!(gpu.a.download(&weights.slice(LEN - 2..))?, [5, 5 + 4 * round]);
        }
        weights.grow_to(2 * LEN).and(gpu.a.fill(&mut weights, 6))?;
        weights.save_and_sleep().and(weights.wake())?;
        assert_eq!(
            (weights.as_ptr(), gpu.a.download(&weights.slice(2 * LEN - 1..))?),
            (address, vec![6])
        );

        weights.sleep().and(weights.wake())?;
        gpu.a.fill(&mut weights, 1).and(replay(&mut exec, &gpu.b))?;
        assert_eq!(
            (gpu.a.download(&weights.slice(LEN - 1..LEN))?, gpu.ctx.memory_usage()?.live),
            (vec![2], 8 * LEN)
        );
        Ok(())
    });
}

#[test]
fn every_use_of_a_sleeping_buffer_is_an_error() {
    anywhere(|gpu| {
        let mut weights = weights(gpu)?;
        let mut exec = gpu.b.capture(|| gpu.bump(&gpu.b, &weights.slice(..1), 1))?.instantiate()?;
        (0..4).try_for_each(|_| replay(&mut exec, &gpu.b))?;
        weights.sleep()?;

        let uses = [
            replay(&mut exec, &gpu.b),
            gpu.a.capture(|| gpu.a.zero(&mut weights)).map(drop),
            gpu.ctx.create_graph()?.add_fill(&[], &mut weights, 1).map(drop),
            gpu.bump(&gpu.b, &weights.slice(..1), 1),
            gpu.a.fill(&mut weights, 5),
            gpu.a.download(&weights).map(drop),
            gpu.a.upload_into(&[1], &mut weights.slice_mut(..1)),
            gpu.a.with_ptrs(&weights, drop),
            gpu.a.export(&weights).map(drop),
            gpu.a.write_value(&mut weights.slice_mut(..1), 1),
            gpu.a.wait_value(&weights.slice(..1), Until::Equal(1)),
            weights.grow_to(LEN + 1),
        ];
        uses.into_iter().for_each(|outcome| _ = fails(outcome, ErrorKind::Busy, &["asleep"]));
        Ok(())
    });
}

#[test]
fn a_graph_that_waits_on_a_sleeping_word_is_refused_and_a_pending_wait_is_seen_out() {
    anywhere(|gpu| {
        let weights = weights(gpu)?;
        let wait = || gpu.b.wait_value(&weights.slice(..1), Until::Equal(5));
        let mut exec = gpu.b.capture(wait)?.instantiate()?;
        gpu.stall(&gpu.b).and(wait()).and(weights.save_and_sleep())?;
        fails(replay(&mut exec, &gpu.b), ErrorKind::Busy, &["asleep"]);
        weights.wake()?;
        gpu.stall(&gpu.b).and(replay(&mut exec, &gpu.b)).and(weights.sleep())?;
        Ok(gpu.b.synchronize()?)
    });
}

#[test]
fn a_wake_that_finds_no_memory_loses_nothing() {
    emulated_as(Config::new().memory(10 << 20), |gpu| {
        let weights = weights(gpu)?;
        weights.save_and_sleep()?;
        let other = gpu.a.alloc::<u8>(8 << 20)?;
        fails(weights.wake(), ErrorKind::OutOfMemory, &[]);
        drop(other);
        weights.wake()?;
        assert_eq!(gpu.a.download(&weights.slice(..1))?, [5]);
        Ok(())
    });
}

#[test]
fn an_empty_buffer_sleeps_and_one_in_use_by_this_thread_does_not() {
    anywhere(|gpu| {
        let (empty, weights) = (gpu.ctx.alloc_growable::<u8>(1)?, weights(gpu)?);
        empty.save_and_sleep().and(empty.wake())?;
        fails(gpu.a.with_ptrs(&weights, |_| weights.sleep())?, ErrorKind::Busy, &["with_ptrs"]);
        let refused =
            gpu.a.capture(|| gpu.bump(&gpu.a, &weights.slice(..1), 1).and(weights.sleep()));
        fails(refused, ErrorKind::RefusedInCapture, &["sleep"]);
        assert_eq!(gpu.a.download(&weights.slice(..1))?, [5]);
        Ok(())
    });
}
