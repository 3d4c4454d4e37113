//! How pools hold memory and give it back.

use crate::raw::{CUmemPool_attribute as Attribute, *};

/// A multiple of the steps in which the driver's pools grow.
const BLOCK: usize = 32 << 20;
const OUT_OF_MEMORY: CUresult = CUresult::CUDA_ERROR_OUT_OF_MEMORY;

struct Pool<'a>(&'a Gpu, CUmemoryPool);

impl<'a> Pool<'a> {
    fn keeping(gpu: &'a Gpu, bytes: usize) -> Self {
        let pool = Self(gpu, gpu.create_pool());
        pool.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes);
        pool
    }

    fn set(&self, attribute: Attribute, mut value: usize) {
        ok!(self.0, cuMemPoolSetAttribute(self.1, attribute, (&raw mut value).cast()));
    }

    fn get(&self, attribute: Attribute) -> usize {
        let mut value = 0usize;
        ok!(self.0, cuMemPoolGetAttribute(self.1, attribute, (&raw mut value).cast()));
        value
    }

    fn reserved(&self) -> usize {
        self.get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    fn use_once(&self, bytes: usize, stream: CUstream) {
        let block = made!(self.0, cuMemAllocFromPoolAsync(bytes, self.1, stream));
        ok!(self.0, cuMemFreeAsync(block, stream));
    }
}

impl Drop for Pool<'_> {
    fn drop(&mut self) {
        status!(self.0, cuCtxSynchronize());
        status!(self.0, cuMemPoolDestroy(self.1));
    }
}

#[test]
fn the_release_threshold_acts_at_a_wait_and_high_marks_stay_until_reset() {
    anywhere(|gpu| {
        let pool = Pool::keeping(gpu, BLOCK);
        pool.use_once(3 * BLOCK, gpu.a);
        assert_eq!(
            [pool.get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT), pool.reserved()],
            [0, 3 * BLOCK]
        );
        ok!(gpu, cuStreamSynchronize(gpu.a));
        assert_eq!(pool.reserved(), BLOCK);
        let marks = [
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
            Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
        ];
        assert_eq!(marks.map(|mark| pool.get(mark)), [3 * BLOCK; 2]);
        marks.into_iter().for_each(|mark| pool.set(mark, 0));
        assert_eq!(marks.map(|mark| pool.get(mark)), [0, BLOCK]);
    });
}

#[test]
fn trimming_keeps_what_the_host_has_not_waited_for() {
    anywhere(|gpu| {
        let pool = Pool::keeping(gpu, usize::MAX);
        pool.use_once(BLOCK, gpu.a);
        ok!(gpu, cuMemPoolTrimTo(pool.1, 0));
        assert_eq!(pool.reserved(), BLOCK);
        ok!(gpu, cuStreamSynchronize(gpu.a));
        ok!(gpu, cuMemPoolTrimTo(pool.1, 0));
        assert_eq!(pool.reserved(), 0);
    });
}

#[test]
fn a_freed_block_is_reused_by_what_follows_its_free() {
    anywhere(|gpu| {
        let event = made!(gpu, cuEventCreate(0));
        let reserved = [(gpu.a, false), (gpu.b, true), (gpu.b, false)].map(|(second, waits)| {
            let pool = Pool::keeping(gpu, usize::MAX);
            let block = made!(gpu, cuMemAllocFromPoolAsync(BLOCK, pool.1, gpu.a));
            gpu.stall(gpu.a);
            ok!(gpu, cuMemFreeAsync(block, gpu.a));
            if waits {
                ok!(gpu, cuEventRecord(event, gpu.a));
                ok!(gpu, cuStreamWaitEvent(second, event, 0));
            }
            pool.use_once(BLOCK, second);
            pool.reserved()
        });
        assert_eq!(reserved, [BLOCK, BLOCK, 2 * BLOCK]);
        ok!(gpu, cuEventDestroy_v2(event));
    });
}

#[test]
fn a_limit_holds_and_makes_streams_share_a_block() {
    anywhere(|gpu| {
        let mut properties = CUmemPoolProps {
            allocType: CUmemAllocationType(1),
            maxSize: usize::MAX,
            ..Default::default()
        };
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        assert_eq!(
            status!(gpu, cuMemPoolCreate(&mut std::ptr::null_mut(), &properties)),
            OUT_OF_MEMORY
        );
        let pool = Pool(
            gpu,
            made!(gpu, cuMemPoolCreate(&CUmemPoolProps { maxSize: BLOCK, ..properties })),
        );
        assert_eq!(
            status!(gpu, cuMemAllocFromPoolAsync(&mut 0, 2 * BLOCK, pool.1, gpu.a)),
            OUT_OF_MEMORY
        );
        assert_eq!(pool.reserved(), 0);
        pool.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, usize::MAX);
        assert_eq!(
            status!(gpu, cuMemAllocFromPoolAsync(&mut 0, 2 * BLOCK, pool.1, gpu.a)),
            OUT_OF_MEMORY
        );
        assert_eq!(pool.reserved(), BLOCK);
        gpu.stall(gpu.a);
        [gpu.a, gpu.b].into_iter().for_each(|stream| pool.use_once(BLOCK, stream));
        assert_eq!(pool.reserved(), BLOCK);
    });
}

#[test]
fn a_failed_request_keeps_the_devices_memory_until_a_trim_or_another_allocation() {
    alone(|gpu| {
        let (pool, (mut free, mut total)) = (Pool::keeping(gpu, usize::MAX), (0, 0));
        ok!(gpu, cuMemGetInfo_v2(&mut free, &mut total));
        let (held, mut left) = (gpu.alloc(4 * BLOCK), 0);
        assert_eq!(
            status!(gpu, cuMemAllocFromPoolAsync(&mut 0, 8 * total, pool.1, gpu.a)),
            OUT_OF_MEMORY
        );
        assert_eq!(pool.reserved(), 0);
        for trims in [true, false] {
            assert_eq!(
                status!(gpu, cuMemAllocFromPoolAsync(&mut 0, free, pool.1, gpu.a)),
                OUT_OF_MEMORY
            );
            ok!(gpu, cuMemGetInfo_v2(&mut left, &mut total));
            assert!(
                left < 2 * BLOCK && pool.reserved() > free / 2,
                "{left} and {} of {free}",
                pool.reserved()
            );
            let before = pool.reserved();
            match trims {
                true => ok!(gpu, cuMemPoolTrimTo(pool.1, 0)),
                false => ok!(gpu, cuMemFree_v2(gpu.alloc(4 * BLOCK))),
            }
            assert!(pool.reserved() < if trims { 1 } else { before });
        }
        ok!(gpu, cuMemFree_v2(held));
    });
}
