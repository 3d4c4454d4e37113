//! The lock-free caches of `src/sync/caches.rs`, under every interleaving of two threads.
#![cfg(unix)]

#[path = "../src/sync/caches.rs"]
mod caches;

use std::sync::Arc;

use caches::{LastUseCache, Now, RecentUses, RegionLock, SharedUseCache};
use loom::sync::{Mutex, atomic};
use loom::thread;

const A: usize = 100;
const B: usize = 200;
const BYTES: (usize, usize) = (8, 16);

#[derive(Default)]
struct Region {
    lock: Mutex<RegionLock>,
    last_use: LastUseCache,
    shared_uses: SharedUseCache,
}

/// Stream A's current epoch and its reads, under its lock.
type Stream = Mutex<(u64, RecentUses)>;

fn on_a(epoch: u64) -> Now {
    Now { stream: A, epoch }
}

/// A region that stream A used in epoch 1.
fn used_by_a(writes: bool) -> Arc<Region> {
    let region = Arc::<Region>::default();
    region.last_use.set(&mut region.lock.lock().unwrap(), on_a(1), writes);
    region
}

#[test]
fn a_renewal_is_seen_by_the_flush_or_fails_and_never_takes_another_streams_entry() {
    for writes in [false, true] {
        loom::model(move || {
            let region = used_by_a(writes);
            let shared = region.clone();
            let renewal = thread::spawn(move || shared.last_use.renew(on_a(2), writes));

            let mut lock = region.lock.lock().unwrap();
            let flushed = region.last_use.flush(&mut lock);
            region.last_use.set(&mut lock, Now { stream: B, epoch: 3 }, writes);

            let true_epoch = if renewal.join().unwrap() { 2 } else { 1 };
            assert_eq!(flushed, Some((true_epoch, writes)));
            assert_eq!(region.last_use.flush(&mut lock), Some((3, writes)));
        });
    }
}

#[test]
fn a_cached_read_never_covers_a_write() {
    loom::model(|| {
        let region = used_by_a(false);
        assert!(region.last_use.covers(on_a(1), false));
        assert!(!region.last_use.covers(on_a(1), true) && !region.last_use.renew(on_a(2), true));
    });
}

#[test]
fn a_use_that_skips_the_lock_is_in_an_epoch_that_the_next_writer_waits_for() {
    loom::model(|| {
        let (region, stream) = (used_by_a(true), Arc::new(Stream::new((1, RecentUses::default()))));
        let (shared, own) = (region.clone(), stream.clone());
        let user = thread::spawn(move || {
            let use_once = |_| {
                let mut stream = own.lock().unwrap();
                let (cache, now) = (&shared.last_use, on_a(stream.0));
                stream.0 += 1;
                (cache.covers(now, true) || cache.renew(now, true)).then_some(now.epoch)
            };
            (0..2).filter_map(use_once).max()
        });

        let (noted, _) = region.last_use.flush(&mut region.lock.lock().unwrap()).unwrap();
        // Waiting for an epoch ends it.
        let mut locked = stream.lock().unwrap();
        locked.0 = locked.0.max(noted + 1);
        drop(locked);
        assert!(user.join().unwrap() <= Some(noted));
    });
}

#[test]
fn a_shared_use_is_not_cached_once_its_epoch_has_ended_or_a_guard_has_come() {
    for (is_guard, writes) in [(false, false), (false, true), (true, false), (true, true)] {
        loom::model(move || {
            let (region, mut reads) = (Arc::<Region>::default(), RecentUses::default());
            region.shared_uses.add(
                &mut region.lock.lock().unwrap(),
                &mut reads,
                on_a(1),
                BYTES,
                writes,
            );
            assert!(region.shared_uses.covers(&reads, on_a(1), BYTES, writes));
            let stream = Arc::new(Mutex::new((1, reads, false)));
            let (shared, own) = (region.clone(), stream.clone());
            let reader = thread::spawn(move || {
                let (epoch, reads, has_been_awaited) = &*own.lock().unwrap();
                assert!(
                    !(*has_been_awaited
                        && shared.shared_uses.covers(reads, on_a(*epoch), BYTES, writes))
                );
            });

            if is_guard {
                let mut lock = region.lock.lock().unwrap();
                region.shared_uses.invalidate(&mut lock);
                // Another stream's read gets a new key, which must not revive the old one.
                let now = Now { stream: B, epoch: 3 };
                region.shared_uses.add(&mut lock, &mut RecentUses::default(), now, BYTES, writes);
            }
            let mut locked = stream.lock().unwrap();
            (locked.0, locked.2) = (if is_guard { 1 } else { 2 }, true);
            drop(locked);
            reader.join().unwrap();
        });
    }
}
