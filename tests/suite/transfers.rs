//! Plain slices, and the staging that they pass through.

use std::num::NonZeroUsize;

use crate::support::*;

const MIB: usize = 1 << 20;

pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn round_trip(gpu: &Gpu, len: usize) -> Outcome {
    let (data, mut buffer) = (pattern(len), gpu.a.zeros::<u8>(len + 2)?);
    gpu.b.upload_into(&data, &mut buffer.slice_mut(1..=len))?;
    let back = gpu.a.download(&buffer)?;
    assert!(back[1..=len] == data && [back[0], back[len + 1]] == [0, 0], "{len} bytes");
    Ok(())
}

#[test]
fn every_size_survives_with_any_staging() {
    anywhere(|gpu| {
        for (limit, threads) in [(64 * MIB, 8), (6 * MIB, 2), (8 * MIB, 1), (2 * MIB, 4), (0, 2)] {
            gpu.ctx.set_staging_limit(limit)?;
            gpu.ctx.set_staging_threads(NonZeroUsize::new(threads).unwrap());
            [
                1,
                129,
                MIB / 2 - 2,
                MIB / 2 - 1,
                MIB + 3,
                2 * MIB - 2,
                2 * MIB,
                2 * MIB + 1,
                13 * MIB + 5,
            ]
            .into_iter()
            .try_for_each(|len| round_trip(gpu, len))?;
        }
        Ok(())
    });
}

#[test]
fn staging_is_made_when_needed_bounded_and_reused() {
    emulated(|gpu| {
        let chunks = || {
            cudrive_emulator::live_objects()
                .iter()
                .filter(|object| object.contains("pinned"))
                .count()
        };
        assert_eq!(chunks(), 0);
        gpu.ctx.set_staging_limit(5 * MIB)?;
        (0..3).try_for_each(|_| round_trip(gpu, 9 * MIB))?;
        assert_eq!((chunks(), cudrive_emulator::call_counts()["cuMemHostAlloc"]), (2, 2));
        gpu.ctx.set_staging_limit(0)?;
        gpu.ctx.synchronize()?;
        assert_eq!(chunks(), 0);
        Ok(())
    });
}

#[test]
fn small_uploads_behind_a_blocked_stream_return_at_once_and_keep_their_bytes() {
    anywhere(|gpu| {
        let (mut buffer, gate) = (gpu.a.zeros::<u32>(200)?, gpu.gate(&gpu.a)?);
        buffer
            .chunks_mut(1)
            .zip(0..)
            .try_for_each(|(mut word, value)| gpu.a.upload_into(&[value], &mut word))?;
        drop(gate);
        assert!(gpu.a.download(&buffer)?.into_iter().eq(0..200));
        Ok(())
    });
}

#[test]
fn a_stream_that_has_used_up_the_staging_waits_for_itself() {
    anywhere(|gpu| {
        gpu.ctx.set_staging_limit(2 * MIB)?;
        gpu.stall(&gpu.a)?;
        let data = [pattern(MIB + 1), pattern(MIB + 2), pattern(MIB + 3)];
        let buffers = data.iter().map(|bytes| gpu.a.upload(bytes)).collect::<Result<Vec<_>>>()?;
        let nested = gpu.a.with_ptrs((), |()| {
            data.iter().map(|bytes| gpu.a.upload(bytes)).collect::<Result<Vec<_>>>()
        })??;
        for (buffer, bytes) in buffers.iter().chain(&nested).zip(data.iter().cycle()) {
            assert!(gpu.b.download(buffer)? == *bytes);
        }
        Ok(())
    });
}

#[test]
fn copies_finish_while_a_blocked_stream_holds_all_the_staging() {
    anywhere(|gpu| {
        gpu.ctx.set_staging_limit(4 * MIB)?;
        let (small, large) = (pattern(2 * MIB), pattern(12 * MIB));
        let mut buffers =
            [gpu.a.alloc(small.len())?, gpu.a.alloc(small.len())?, gpu.a.alloc(large.len())?];
        let [first, second, third] = &mut buffers;
        let gate = gpu.gate(&gpu.a)?;
        gpu.a.upload_into(&small, first)?;
        gpu.a.upload_into(&small, second)?;
        std::thread::scope(|scope| -> Outcome {
            let blocked = scope.spawn(|| gpu.a.upload_into(&large, third));
            for data in [&small, &large] {
                assert!(gpu.b.download(&gpu.b.upload(data)?)? == *data);
            }
            assert!(!blocked.is_finished());
            drop(gate);
            Ok(blocked.join().unwrap()?)
        })?;
        assert!(gpu.b.download(first)? == small && gpu.b.download(third)? == large);
        Ok(())
    });
}

#[test]
fn a_large_download_is_one_snapshot_while_another_thread_writes() {
    anywhere(|gpu| {
        let buffer = gpu.a.zeros::<u8>(9 * MIB)?;
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                (1..40).try_for_each(|value| {
                    gpu.b.fill(&mut buffer.shared_mut(), value).and_then(|()| gpu.b.synchronize())
                })
            });
            for _ in 0..6 {
                let bytes = gpu.a.download(&buffer)?;
                assert!(bytes.iter().step_by(4096).all(|&byte| byte == bytes[0]));
            }
            Ok(writer.join().unwrap()?)
        })
    });
}
