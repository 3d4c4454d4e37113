//! Sharing with a second process.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::process::Command;

use bytemuck::Pod;
use cudrive::ipc::{BufferHandle, EventHandle};

use crate::support::*;

const MESSAGE_VARIABLE: &str = "CUDRIVE_TEST_MESSAGE";

/// Runs `owner` in one process, and `guest` in another when `owner` calls on it.
fn two_processes(owner: impl FnOnce(&Gpu) -> Outcome, guest: impl FnOnce(&Gpu, &[u8]) -> Outcome) {
    on_gpu(|gpu| match std::env::var(MESSAGE_VARIABLE) {
        Ok(text) => guest(gpu, &text.split(' ').map(str::parse).collect::<Result<Vec<u8>, _>>()?),
        Err(_) => owner(gpu),
    });
}

fn run_guest(parts: &[&[u8]]) -> Outcome {
    let text = parts.concat().iter().map(u8::to_string).collect::<Vec<_>>().join(" ");
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.args(std::env::args_os().skip(1)).env(MESSAGE_VARIABLE, text).output()?;
    assert!(
        output.status.success(),
        "the guest failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

fn take<T: Pod>(message: &mut &[u8]) -> T {
    bytemuck::pod_read_unaligned(message.split_off(..size_of::<T>()).unwrap())
}

fn bequeath(descriptor: &OwnedFd) -> [u8; 4] {
    // SAFETY: the descriptor is open.
    assert_eq!(unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_SETFD, 0) }, 0);
    descriptor.as_raw_fd().to_ne_bytes()
}

fn inherit(message: &mut &[u8]) -> BorrowedFd<'static> {
    // SAFETY: it was inherited, and nothing closes it.
    unsafe { BorrowedFd::borrow_raw(take(message)) }
}

#[test]
#[ignore = "needs a GPU"]
fn plain_memory_and_an_event_are_shared() {
    two_processes(
        |gpu| {
            let (mut buffer, event) = (
                gpu.a.alloc_plain::<u32>(64)?,
                gpu.ctx.create_event_with(EventFlags::INTERPROCESS)?,
            );
            fails(gpu.a.alloc::<u32>(1)?.ipc_handle(), ErrorKind::InvalidInput, &["alloc_plain"]);
            assert!(
                gpu.ctx
                    .create_event()?
                    .ipc_handle()
                    .is_err_and(|e| e.to_string().contains("INTERPROCESS"))
            );
            gpu.stall(&gpu.a)?;
            gpu.a.fill(&mut buffer, 40)?;
            gpu.a.record(&event)?;
            run_guest(&[
                bytemuck::bytes_of(&buffer.ipc_handle()?),
                bytemuck::bytes_of(&event.ipc_handle()?),
            ])?;
            gpu.b.wait(&event)?;
            assert_eq!(gpu.b.download(&buffer)?, [42; 64]);
            Ok(())
        },
        |gpu, mut message| {
            let (memory, event): (BufferHandle, EventHandle) =
                (take(&mut message), take(&mut message));
            // SAFETY: the owner keeps both until this process has exited, and the event orders the uses.
            let (open, event) = unsafe {
                (|| gpu.a.open_ipc_buffer::<u32>(&memory), gpu.ctx.open_ipc_event(&event)?)
            };
            gpu.a.wait(&event)?;
            gpu.stall(&gpu.a)?;
            gpu.bump(&gpu.a, &open()?, 1)?;
            let graph = {
                let shared = open()?;
                gpu.a.capture(|| gpu.bump(&gpu.a, &shared, 1))?
            };
            run_once(&graph, &gpu.a)?;
            gpu.a.record(&event)?;
            drop(graph);
            event.synchronize()?;
            gpu.ctx.synchronize()?;
            check_drops_in_capture(gpu, open)
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_and_its_buffers_are_shared() {
    two_processes(
        |gpu| {
            let private = gpu.ctx.create_pool(&PoolOptions::new())?.ipc_descriptor();
            assert!(private.is_err_and(|error| error.to_string().contains("shareable")));
            let pool = gpu.ctx.create_pool(&PoolOptions::new().shareable(true))?;
            let buffers =
                (0..3).map(|_| gpu.a.alloc_in::<u32>(&pool, 64)).collect::<Result<Vec<_>>>()?;
            gpu.a.fill(&mut buffers[0].shared_mut(), 40)?;
            gpu.a.synchronize()?;
            let descriptor = pool.ipc_descriptor()?;
            let handles =
                buffers.iter().map(DeviceSlice::ipc_pool_handle).collect::<Result<Vec<_>>>()?;
            run_guest(&[&bequeath(&descriptor), bytemuck::cast_slice(&handles)])?;
            assert_eq!(gpu.a.download(&buffers[0])?, [42; 64]);
            Ok(())
        },
        |gpu, mut message| {
            // SAFETY: the owner exported it, and waits until this process has exited.
            let pool = unsafe { gpu.ctx.open_ipc_pool(inherit(&mut message)) }?;
            let message = std::cell::RefCell::new(message);
            // SAFETY: as above.
            let open_next = || unsafe {
                gpu.a.open_ipc_pool_buffer::<u32>(&pool, &take(&mut message.borrow_mut()))
            };
            let shared = open_next()?;
            check_drops_in_capture(gpu, open_next)?;
            drop(pool);
            gpu.stall(&gpu.b)?;
            gpu.bump(&gpu.b, &shared, 2)?;
            drop(shared);
            Ok(gpu.b.synchronize()?)
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn physical_memory_is_shared() {
    let mapped = |gpu: &Gpu, memory: PhysicalMemory| -> Result<AddressRange> {
        let mut range = gpu.ctx.reserve_addresses(memory.byte_len())?;
        range.map(0, memory).map(|()| range).map_err(Refused::into_error)
    };
    two_processes(
        |gpu| {
            assert!(
                gpu.ctx
                    .alloc_physical(1)?
                    .ipc_descriptor()
                    .is_err_and(|error| error.to_string().contains("shareable"))
            );
            let memory = gpu.ctx.alloc_physical_shareable(1)?;
            let (descriptor, mut range) = (memory.ipc_descriptor()?, mapped(gpu, memory)?);
            gpu.a.fill(&mut range.view_mut::<u32>(0..256)?, 40)?;
            gpu.a.synchronize()?;
            run_guest(&[&bequeath(&descriptor), &range.byte_len().to_ne_bytes()])?;
            assert_eq!(gpu.a.download(&range.view::<u32>(0..256)?)?, [42; 64]);
            Ok(())
        },
        |gpu, mut message| {
            // SAFETY: the owner exported memory of this size, and waits until this process has exited.
            let range = mapped(gpu, unsafe {
                gpu.ctx.open_ipc_physical(inherit(&mut message), take(&mut message))
            }?)?;
            gpu.bump(&gpu.a, &range.view(0..256)?, 2)?;
            Ok(gpu.a.synchronize()?)
        },
    );
}
