//! Uploads from files, and pinning memory that something else owns.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::Arc;

use crate::support::*;
use crate::transfers::pattern;

const MIB: usize = 1 << 20;

pub fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and(file.rewind()).unwrap();
    file
}

#[test]
fn any_range_of_a_file_arrives_with_or_without_pinned_staging() {
    test_harness::isolated(|| {
        let (gpu, data) = (Gpu::open(0)?, pattern(20 * MIB + 7));
        let file = file_of(&data);
        for limit in [64 * MIB, 2 * MIB, 0] {
            gpu.ctx.set_staging_limit(limit)?;
            for (offset, bytes) in
                [(0, 0), (data.len(), 0), (3, 1), (1, 70_001), (5, 3 * MIB), (0, data.len())]
            {
                let buffer = gpu.a.upload_file::<u8>(&file, offset as u64, bytes)?;
                assert!(gpu.b.download(&buffer)? == data[offset..][..bytes], "{bytes} at {offset}");
            }
        }
        let mut words = gpu.a.zeros::<u32>(3)?;
        gpu.stall(&gpu.b).and(gpu.bump(&gpu.b, &words, 1))?;
        gpu.a.upload_file_into(&file, 1, &mut words.slice_mut(1..2))?;
        assert_eq!(gpu.b.download(&words)?, [1, bytemuck::pod_read_unaligned(&data[1..5]), 1]);
        Ok(())
    });
}

#[test]
fn many_ranges_arrive_and_progress_is_reported_on_the_callers_thread() {
    anywhere(|gpu| {
        let (data, mut dice) = (pattern(24 * MIB), fastrand::Rng::with_seed(1));
        let range = |index: usize| {
            let bytes = dice.usize(..if index.is_multiple_of(20) { 5 * MIB } else { 3000 });
            Ok((dice.usize(..=data.len() - bytes), gpu.a.alloc::<u8>(bytes)?))
        };
        let mut tensors = (0..300).map(range).collect::<Result<Vec<_>>>()?;
        let total: u64 = tensors.iter().map(|(_, tensor)| tensor.len() as u64).sum();
        let (mut reports, caller) = (Vec::new(), std::thread::current().id());
        let ranges =
            tensors.iter_mut().map(|(offset, tensor)| (*offset as u64, tensor.as_view_mut()));
        gpu.a.upload_file_ranges(&file_of(&data), ranges, |done, all| {
            assert_eq!((all, std::thread::current().id()), (total, caller));
            reports.push(done);
        })?;
        assert!(reports.is_sorted() && reports.last() == Some(&total), "{reports:?}");
        for (offset, tensor) in &tensors {
            assert!(gpu.b.download(tensor)? == data[*offset..][..tensor.len()]);
        }
        Ok(())
    });
}

#[test]
fn a_captured_upload_replays_the_bytes_that_the_file_had() {
    anywhere(|gpu| {
        let mut file = file_of(&[1, 2, 3]);
        let (graph, mut buffer) =
            gpu.a.capture_with(&CaptureOptions::new(), || gpu.a.upload_file::<u8>(&file, 1, 2))?;
        file.write_all(&[0; 3])?;
        gpu.a.zero(&mut buffer).and(run_once(&graph, &gpu.b))?;
        assert_eq!(gpu.a.download(&buffer)?, [2, 3]);
        Ok(())
    });
}

#[test]
fn a_bad_file_or_range_gives_the_sizes_and_changes_nothing() {
    test_harness::isolated(|| {
        let (gpu, file, folder) = (Gpu::open(0)?, file_of(&[1; 100]), tempfile::tempdir()?);
        fails(
            gpu.a.upload_file::<u32>(&file, 60, 11),
            ErrorKind::Io,
            &["44 bytes at offset 60", "only 100 bytes"],
        );
        fails(gpu.a.upload_file::<u8>(&file, 101, 0), ErrorKind::Io, &["only 100 bytes"]);
        fails(gpu.a.upload_file::<u8>(&file, 0, 1 << 50), ErrorKind::Io, &["only 100 bytes"]);
        fails(
            gpu.a.upload_file::<u8>(&file, u64::MAX, 2),
            ErrorKind::InvalidInput,
            &["2 bytes at offset 18446744073709551615"],
        );
        fails(
            gpu.a.upload_file::<u64>(&file, 0, usize::MAX),
            ErrorKind::InvalidInput,
            &["more bytes than can exist"],
        );
        let mut write_only = File::create(folder.path().join("weights"))?;
        write_only.write_all(&[1; 100])?;
        fails(
            gpu.a.upload_file::<u8>(&write_only, 0, 100),
            ErrorKind::Io,
            &["100 bytes at offset 0"],
        );
        #[cfg(unix)]
        {
            let pipe = File::from(std::os::fd::OwnedFd::from(std::io::pipe()?.0));
            fails(gpu.a.upload_file::<u8>(&pipe, 0, 8), ErrorKind::Io, &["8 bytes", "cannot seek"]);
            fails(
                gpu.a.upload_file::<u8>(&File::open(folder.path())?, 0, 8),
                ErrorKind::Io,
                &["directory"],
            );
            fails(
                gpu.a.upload_file::<u8>(&File::open("/dev/null")?, 0, 8),
                ErrorKind::Io,
                &["ends before"],
            );
        }
        let buffer = gpu.a.zeros::<u8>(4)?;
        let part = |range: std::ops::Range<usize>| buffer.slice(range).shared_mut();
        fails(
            gpu.a.upload_file_ranges(&file, [(0, part(0..2)), (99, part(2..4))], |_, _| {}),
            ErrorKind::Io,
            &["only 100"],
        );
        fails(
            gpu.a.upload_file_ranges(&file, [(0, part(0..3)), (0, part(2..4))], |_, _| {}),
            ErrorKind::InvalidInput,
            &["overlap"],
        );
        assert_eq!((gpu.a.download(&buffer)?, gpu.ctx.memory_usage()?.live), (vec![0; 4], 4));
        Ok(())
    });
}

#[test]
fn a_file_that_shrinks_or_a_panic_in_progress_leaves_staging_sound() {
    test_harness::isolated(|| {
        let (gpu, data) = (Gpu::open(0)?, pattern(16 * MIB));
        gpu.ctx.set_staging_threads(std::num::NonZeroUsize::MIN);
        let (file, buffer) = (file_of(&data), gpu.a.alloc::<u8>(data.len())?);
        let load = |progress: &dyn Fn()| {
            gpu.a.upload_file_ranges(&file, [(0, buffer.shared_mut())], |_, _| progress())
        };
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| load(&|| panic!(
                "cancelled"
            ))))
            .is_err()
        );
        assert!(gpu.b.download(&gpu.b.upload(&data)?)? == data);
        fails(load(&|| file.set_len(3 << 20).unwrap()), ErrorKind::Io, &["only 3145728 bytes"]);
        assert!(gpu.b.download(&buffer.slice(..2 * MIB))? == data[..2 * MIB]);
        Ok(())
    });
}

/// Its elements are inside it, so moving it would move them.
struct Inline([u32; 2048], #[allow(dead_code, reason = "it is only held")] Arc<()>);

impl AsMut<[u32]> for Inline {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

#[test]
fn any_owner_is_pinned_in_place_and_outlasts_the_uses() {
    anywhere(|gpu| {
        let alive = Arc::new(());
        let pinned = gpu
            .ctx
            .register_owner(Inline([4; 2048], alive.clone()))
            .map_err(Refused::into_error)?;
        gpu.bump(&gpu.a, &pinned.slice(..1), 1)?;
        assert_eq!(pinned.read()?[..2], [5, 4]);
        gpu.stall(&gpu.a)?;
        let copy = gpu.a.duplicate(&pinned)?;
        drop(pinned);
        assert_eq!(gpu.a.download(&copy.slice(..2))?, [5, 4]);
        gpu.ctx.synchronize()?;
        assert_eq!(Arc::strong_count(&alive), 1);
        Ok(())
    });
}

#[test]
fn a_file_that_is_mapped_read_only_is_pinned_and_never_written() {
    anywhere(|gpu| {
        let data = pattern(1 << 16);
        // SAFETY: nothing else has the file.
        let mapped = unsafe { memmap2::MmapOptions::new().map_copy_read_only(&file_of(&data)) }?;
        let mut pinned = gpu.ctx.register_owner_read_only(mapped).map_err(Refused::into_error)?;
        assert!(gpu.a.download(&gpu.a.duplicate(&pinned)?)? == data && *pinned.read()? == data);
        fails(gpu.a.zero(&mut pinned), ErrorKind::ReadOnly, &[]);
        fails(pinned.write(), ErrorKind::ReadOnly, &[]);
        Ok(())
    });
}
