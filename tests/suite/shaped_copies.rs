//! Pitched and batched copies.

use crate::support::*;

#[test]
fn random_boxes_match_a_plain_loop_between_all_kinds_of_memory() {
    anywhere(|gpu| {
        let (mut dice, values) = (fastrand::Rng::with_seed(9), Vec::from_iter(1..=1000u16));
        let (device, pinned) = (gpu.a.upload(&values)?, gpu.ctx.alloc_pinned_from(&values)?);
        let targets = (gpu.a.alloc::<u16>(1000)?, gpu.ctx.alloc_pinned::<u16>(1000)?);
        for round in 0..40 {
            let size = [(); 3].map(|()| dice.usize(1..6));
            let [from, to] =
                [(); 2].map(|()| [size[0] + dice.usize(..4), size[1] + dice.usize(..4)]);
            let (skip, mut expected) = (dice.usize(..9), vec![0; 1000]);
            for index in 0..size.iter().product() {
                let (x, y, z) =
                    (index % size[0], index / size[0] % size[1], index / size[0] / size[1]);
                expected[1 + x + to[0] * (y + to[1] * z)] =
                    values[skip + x + from[0] * (y + from[1] * z)];
            }
            let source = [device.slice(skip..), pinned.slice(skip..)][round % 2];
            let mut target = [targets.0.as_view(), targets.1.as_view()][round / 2 % 2].shared_mut();
            gpu.a.zero(&mut target)?;
            gpu.b.copy_3d(&source, from, &mut target.slice_mut(1..), to, size)?;
            assert_eq!(gpu.a.download(&target)?, expected, "{size:?} from {from:?} to {to:?}");
        }
        Ok(())
    });
}

#[test]
fn a_rectangle_may_end_with_its_buffer_and_no_later() {
    anywhere(|gpu| {
        let (source, mut target) = (gpu.a.upload(&[1u32, 2, 3, 4, 5])?, gpu.a.zeros::<u32>(4)?);
        let mut refused = |from, to, size, words: &[&str]| {
            fails(
                gpu.a.copy_2d(&source, from, &mut target, to, size),
                ErrorKind::InvalidInput,
                words,
            );
        };
        refused(4, 2, [2, 2], &["6 elements of the source", "has 5"]);
        refused(3, 3, [2, 2], &["5 elements of the destination"]);
        refused(1, 2, [2, 2], &["do not fit the source"]);
        refused(usize::MAX, 2, [2, 2], &["source"]);
        refused(2, 2, [2, usize::MAX], &["source"]);
        fails(
            gpu.a.copy_2d(&source, 2, &mut source.slice(1..).shared_mut(), 2, [1, 2]),
            ErrorKind::InvalidInput,
            &["overlap"],
        );
        gpu.a.copy_2d(&source, 0, &mut target, 0, [0, 9])?;
        assert_eq!(gpu.a.download(&target)?, [0; 4]);
        gpu.a.copy_2d(&source, 3, &mut target, 2, [2, 2])?;
        assert_eq!(gpu.a.download(&target)?, [1, 2, 4, 5]);
        Ok(())
    });
}

#[test]
fn a_graph_owns_both_sides_of_each() {
    anywhere(|gpu| {
        let (mut column, mut gathered) = (gpu.a.zeros::<u32>(2)?, gpu.a.zeros::<u32>(2)?);
        let (matrix, pages) = (gpu.a.upload(&[1u32, 2, 3, 4])?, gpu.a.upload(&[5u32, 6])?);
        let graph = gpu.a.capture(|| {
            gpu.a.copy_2d(&matrix, 2, &mut column, 1, [1, 2])?;
            gpu.a.copy_batch(
                [pages.slice(1..), pages.slice(..1)].into_iter().zip(gathered.chunks_mut(1)),
            )
        })?;
        drop((matrix, pages));
        let _in_their_place = (gpu.a.zeros::<u32>(4)?, gpu.a.zeros::<u32>(2)?);
        run_once(&graph, &gpu.b)?;
        assert_eq!([gpu.a.download(&column)?, gpu.a.download(&gathered)?], [[1, 3], [6, 5]]);
        Ok(())
    });
}

#[test]
fn a_batch_follows_earlier_work_on_any_kind_of_stream() {
    anywhere(|gpu| {
        for stream in [gpu.b.clone(), gpu.ctx.legacy_stream()?] {
            let (pages, mut pinned) =
                (gpu.a.upload(&Vec::from_iter(0..300u32))?, gpu.ctx.alloc_pinned::<u32>(300)?);
            gpu.stall(&gpu.a)?;
            gpu.bump(&gpu.a, &pages, 1)?;
            let sources: Vec<_> = pages.chunks(3).collect();
            stream.copy_batch(sources.into_iter().rev().zip(pinned.chunks_mut(3)))?;
            drop(pages);
            let expected = (0..100).rev().flat_map(|page| [1, 2, 3].map(|word| 3 * page + word));
            assert_eq!(pinned.read()?[..], Vec::from_iter(expected));
        }
        Ok(())
    });
}

#[test]
fn one_wrong_pair_stops_the_whole_batch() {
    anywhere(|gpu| {
        let slab = gpu.a.upload(&Vec::from_iter(0..8u32))?;
        let copy = |pairs: &[[std::ops::Range<usize>; 2]]| {
            gpu.a.copy_batch(
                pairs
                    .iter()
                    .cloned()
                    .map(|[from, to]| (slab.slice(from), slab.slice(to).shared_mut())),
            )
        };
        fails(
            copy(&[[0..1, 4..5], [0..2, 5..6]]),
            ErrorKind::InvalidInput,
            &["pair 1", "2 elements into 1"],
        );
        for second in [[0..2, 5..7], [5..6, 7..8], [3..4, 1..2]] {
            fails(copy(&[[0..2, 4..6], second]), ErrorKind::InvalidInput, &["overlaps"]);
        }
        copy(&[])?;
        assert_eq!(gpu.a.download(&slab)?, Vec::from_iter(0..8));
        copy(&[[0..2, 4..6], [1..3, 6..8], [5..5, 5..5]])?;
        assert_eq!(gpu.a.download(&slab)?, [0, 1, 2, 3, 0, 1, 1, 2]);
        Ok(())
    });
}
