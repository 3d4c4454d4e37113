//! Words that streams write and wait on, and the cache policy.

use std::time::Duration;

use crate::context_settings::isolated;
use crate::support::*;

fn plain_zeros<T: Word>(gpu: &Gpu, len: usize) -> Result<DeviceSlice<T>> {
    let mut words = gpu.a.alloc_plain(len)?;
    gpu.a.zero(&mut words).map(|()| words)
}

#[test]
fn a_written_value_is_a_write_like_any_other() {
    isolated(|gpu| {
        let (mut narrow, mut wide) = (plain_zeros::<u32>(gpu, 2)?, plain_zeros::<u64>(gpu, 1)?);
        gpu.stall(&gpu.a)?;
        gpu.a.write_value(&mut narrow.slice_mut(1..), 7)?;
        gpu.bump(&gpu.b, &narrow, 1)?;
        let graph = gpu.a.capture(|| gpu.a.write_value(&mut wide, 1 << 40))?;
        assert_eq!((gpu.a.download(&narrow)?, gpu.a.download(&wide)?), (vec![1, 8], vec![0]));
        run_once(&graph, &gpu.b)?;
        assert_eq!(gpu.a.download(&wide)?, [1 << 40]);
        Ok(())
    });
}

/// `wait` holds stream `a` back at `early`, and lets it go on at `late`.
fn check_holds_back<T: Word>(
    gpu: &Gpu,
    early: T,
    late: T,
    wait: impl FnOnce(&PinnedSlice<T>) -> Result<()>,
) -> Outcome {
    let (mut word, count) = (gpu.ctx.alloc_pinned_from(&[early])?, gpu.a.zeros::<u32>(1)?);
    wait(&word)?;
    let queued = gpu.bump(&gpu.a, &count, 1);
    std::thread::sleep(Duration::from_millis(30));
    let was_done = gpu.a.is_done();
    word.write()?[0] = late;
    assert!(queued.and(was_done).is_ok_and(|was_done| !was_done));
    assert_eq!(gpu.a.download(&count)?, [1]);
    Ok(())
}

#[test]
fn a_stream_waits_until_the_host_writes_the_value() {
    isolated(|gpu| {
        check_holds_back(gpu, 6u32, 5, |word| gpu.a.wait_value(word, Until::Equal(5)))?;
        check_holds_back(gpu, u32::MAX, 3, |word| gpu.a.wait_value(word, Until::Reached(2)))?;
        check_holds_back(gpu, 1u64, 1 << 40, |word| gpu.a.wait_value(word, Until::AnyBit(3 << 40)))
    });
}

#[test]
fn the_host_ends_several_waits_on_a_word_that_their_stream_wrote() {
    isolated(|gpu| {
        let count = gpu.a.zeros::<u32>(1)?;
        for _ in 0..3 {
            let (mut word, stream) =
                (gpu.ctx.alloc_pinned_from(&[9u32])?, gpu.ctx.create_stream()?);
            stream.zero(&mut word)?;
            stream.wait_value(&word, Until::Reached(1))?;
            stream.wait_value(&word, Until::Reached(2))?;
            gpu.bump(&stream, &count, 1)?;
            word.write()?[0] = 2;
        }
        assert_eq!(gpu.a.download(&count)?, [3]);
        Ok(())
    });
}

#[test]
fn a_replay_waits_for_the_value_too() {
    isolated(|gpu| {
        let mut exec = None;
        check_holds_back(gpu, 0u32, 1, |word| {
            let graph = gpu.a.capture(|| gpu.a.wait_value(word, Until::Equal(1)))?;
            replay(exec.insert(graph.instantiate()?), &gpu.a)
        })
    });
}

#[test]
fn another_stream_ends_a_wait_on_a_word_that_is_dropped_meanwhile() {
    isolated(|gpu| {
        let (mut word, count) = (plain_zeros::<u32>(gpu, 1)?, gpu.a.zeros::<u32>(1)?);
        gpu.a.wait_value(&word, Until::Equal(1))?;
        gpu.bump(&gpu.a, &count, 1)?;
        gpu.stall(&gpu.b)?;
        gpu.b.write_value(&mut word, 1)?;
        drop(word);
        assert_eq!(gpu.a.download(&count)?, [1]);
        Ok(())
    });
}

#[test]
fn a_cache_policy_reaches_the_stream_and_changes_no_value() {
    isolated(|gpu| {
        let window_bytes = || {
            let (_current, mut value) =
                (gpu.ctx.enter().unwrap(), sys::CUstreamAttrValue::default());
            raw!(cuStreamGetAttribute(
                gpu.a.as_raw(),
                sys::CU_STREAM_ATTRIBUTE_ACCESS_POLICY_WINDOW,
                &mut value
            ));
            // SAFETY: this is the member that was asked for.
            unsafe { value.accessPolicyWindow.num_bytes }
        };
        let table = gpu.a.zeros::<u32>(1 << 18)?;
        gpu.ctx.set_limit(Limit::PERSISTING_L2_CACHE_SIZE, table.byte_len())?;
        fails(gpu.a.set_persisting(&table, f32::NAN), ErrorKind::InvalidInput, &["from 0 to 1"]);
        gpu.a.set_persisting(&table, 0.5)?;
        assert_eq!(window_bytes(), 1 << 20);
        gpu.bump(&gpu.a, &table, 1)?;
        let graph = gpu
            .a
            .capture(|| gpu.a.clear_persisting().and_then(|()| gpu.bump(&gpu.a, &table, 1)))?;
        run_once(&graph, &gpu.a)?;
        gpu.a.clear_persisting()?;
        gpu.ctx.reset_persisting()?;
        assert_eq!((window_bytes(), gpu.a.download(&table)?), (0, vec![2; 1 << 18]));
        Ok(())
    });
}

#[test]
fn a_value_needs_one_word_and_a_policy_needs_a_cache() {
    emulated_as(Config::new().compute_capability(7, 5), |gpu| {
        let mut words = gpu.a.zeros::<u32>(2)?;
        fails(gpu.a.write_value(&mut words, 1), ErrorKind::InvalidInput, &["one element", "has 2"]);
        fails(
            gpu.a.wait_value(&words.slice(..0), Until::Equal(1)),
            ErrorKind::InvalidInput,
            &["has 0"],
        );
        fails(gpu.a.set_persisting(&words, 1.0), ErrorKind::Unsupported, &["8.0"]);
        Ok(())
    });
}
