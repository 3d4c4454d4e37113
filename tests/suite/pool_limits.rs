//! Limits on a pool that are too large to matter.

use crate::support::*;

#[test]
fn a_limit_beyond_the_devices_memory_is_no_limit() {
    anywhere(|gpu| {
        let all = gpu.ctx.device().total_memory()?;
        for limit in [usize::MAX, usize::MAX - 1, usize::MAX - (64 << 20), 1 << 63, 1 << 48, all] {
            let pool = gpu.ctx.create_pool(&PoolOptions::new().limit(limit))?;
            let mut buffer = gpu.a.alloc_in::<u32>(&pool, 2)?;
            gpu.a.fill(&mut buffer, 7)?;
            assert_eq!(gpu.a.download(&buffer)?, [7, 7], "{limit}");
        }
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn no_limit_needs_no_newer_driver() {
    emulated_as(Config::new().driver_version(12, 0), |gpu| {
        let pool = gpu.ctx.create_pool(&PoolOptions::new().limit(usize::MAX))?;
        assert_eq!(gpu.a.alloc_in::<u8>(&pool, 5)?.len(), 5);
        Ok(gpu.ctx.synchronize()?)
    });
}
