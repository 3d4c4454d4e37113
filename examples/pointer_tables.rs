//! Pointers inside a struct and a table on the device, over one slab that is cut into typed views.

use std::error::Error;

use bytemuck::{Pod, Zeroable};
use cudrive::{Context, DevicePtr, DeviceSpan, LaunchConfig};

/// As in `tables.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    values: DeviceSpan<u16>,
    /// It may be null.
    bias: DevicePtr<u32>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    rows: DeviceSpan<Row>,
    sums: DevicePtr<u32>,
}

const LENGTHS: [usize; 4] = [3, 0, 5, 2];

fn main() -> Result<(), Box<dyn Error>> {
    println!("Running on {}", cudrive_emulator::install_if_no_gpu()?);
    let ctx = Context::new(0)?;
    let (loader, worker) = (ctx.create_stream()?, ctx.create_stream()?);
    let sum_rows = ctx.load_library(include_str!("../kernels/tables.ptx"))?.kernel("sum_rows")?;

    // The slab comes from the pool without blocking, and the bias is a plain allocation.
    let values: Vec<u16> = (1..=10).collect();
    let (table_bytes, sums_bytes) =
        (size_of::<[Row; LENGTHS.len()]>(), size_of::<[u32; LENGTHS.len()]>());
    let mut slab = loader.alloc::<u8>(table_bytes + sums_bytes + size_of_val(&values[..]))?;
    let mut bias = loader.alloc_plain::<u32>(1)?;
    let (table, rest) = slab.split_at_mut(table_bytes);
    let (sums, data) = rest.into_split_at(sums_bytes);
    let (mut table, mut sums, mut data) =
        (table.into_cast::<Row>()?, sums.into_cast::<u32>()?, data.into_cast::<u16>()?);

    let (mut rest, mut rows) = (data.slice(..), Vec::new());
    for (index, len) in LENGTHS.into_iter().enumerate() {
        let row;
        (row, rest) = rest.split_at(len);
        rows.push(Row {
            values: row.as_span(),
            bias: if index % 2 == 1 { bias.as_ptr() } else { DevicePtr::null() },
        });
    }
    loader.upload_into(&rows, &mut table)?;
    loader.upload_into(&values, &mut data)?;
    loader.fill(&mut bias, 100)?;

    // No argument names a buffer, so they are declared. That makes the worker wait for the loader.
    let job = Job { rows: table.as_span(), sums: sums.as_ptr() };
    worker.with_ptrs((&table, &data, &bias, &mut sums), |_| {
        // SAFETY: the job and its rows point only into the declared buffers, and it writes a sum for each row.
        unsafe { worker.launch(&sum_rows, LaunchConfig::for_elements(rows.len()), (job,)) }
    })??;

    // This waits for the kernel, which reads it.
    bias.free_sync()?;
    let found = loader.download(&sums)?;
    println!("Rows of {LENGTHS:?} values, every other with a bias, sum to {found:?}");
    assert_eq!(found, [6, 100, 30, 119]);

    slab.free_async()?;
    loader.synchronize()?;
    assert_eq!(ctx.pool_stats()?.used, 0);
    println!("Everything is freed");
    Ok(())
}
