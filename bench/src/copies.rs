//! Rows for copies from and to ordinary memory. Each is timed until the data has arrived.

use anyhow::{Result, ensure};

use crate::api::Api;
use crate::measure::{Round, time, time_each};

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Upload,
    /// Into a slice that has been written before.
    Download,
}

/// Small copies are timed in batches of about a megabyte.
fn batch(data: &[f32]) -> usize {
    ((1 << 20) / size_of_val(data)).clamp(1, 20)
}

/// Values that differ from piece to piece, so that a misplaced piece shows.
pub fn pattern(bytes: usize) -> Vec<f32> {
    let period = Vec::from_iter((0..1_000_003).map(|index| index as f32));
    let mut values = period.repeat((bytes / 4).div_ceil(period.len()));
    values.truncate(bytes / 4);
    values
}

/// A buffer, and then its stream, which is the order in which they must be dropped.
fn buffer<A: Api>(api: &A, data: &[f32], is_filled: bool) -> Result<(A::Buffer, A::Stream)> {
    let stream = api.stream()?;
    let mut buffer = api.alloc(&stream, data.len())?;
    if is_filled {
        api.upload(&stream, data, &mut buffer)?;
    }
    api.synchronize(&stream).map(|()| (buffer, stream))
}

pub fn plain<'a, A: Api>(
    api: &'a A,
    direction: Direction,
    data: &'a [f32],
) -> Result<Option<Round<'a>>> {
    let (mut device, mut host) =
        (buffer(api, data, direction == Direction::Download)?, vec![0.0; data.len()]);
    Ok(Some(Box::new(move |check| {
        let (buffer, stream) = &mut device;
        let time = time_each(batch(data), || match direction {
            Direction::Upload => {
                api.upload(stream, data, buffer).and_then(|()| api.synchronize(stream))
            }
            Direction::Download => api.download_into(stream, buffer, &mut host),
        })?;
        if check && direction == Direction::Upload {
            api.download_into(stream, buffer, &mut host)?;
        }
        ensure!(!check || host == data, "the copy is wrong");
        Ok(time)
    })))
}

/// The same copy with pinned memory, which is the link's limit.
pub fn pinned<'a, A: Api>(api: &'a A, direction: Direction, data: &'a [f32]) -> Result<Round<'a>> {
    let (mut device, mut host) = (buffer(api, data, true)?, api.pinned(data)?);
    Ok(Box::new(move |_| {
        let (buffer, stream) = &mut device;
        time_each(batch(data), || {
            match direction {
                Direction::Upload => api.copy_in(stream, &host, buffer)?,
                Direction::Download => api.copy_out(stream, buffer, &mut host)?,
            }
            api.synchronize(stream)
        })
    }))
}

pub fn download_into_new_vec<'a, A: Api>(api: &'a A, data: &'a [f32]) -> Result<Option<Round<'a>>> {
    let device = buffer(api, data, true)?;
    Ok(Some(Box::new(move |check| {
        let ((buffer, stream), mut host) = (&device, Vec::new());
        let time = time(|| api.download(stream, buffer).map(|values| host = values))?;
        ensure!(!check || host == data, "the copy is wrong");
        Ok(time)
    })))
}

/// Keeps this thread, and those that it starts, on two cores while it does `work`.
#[cfg(target_os = "linux")]
pub fn on_two_cores(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let confine = |cores: &libc::cpu_set_t| {
        // SAFETY: the call is told the set's size.
        let status = unsafe { libc::sched_setaffinity(0, size_of_val(cores), cores) };
        ensure!(status == 0, "cannot choose cores: {}", std::io::Error::last_os_error());
        Ok(())
    };
    // SAFETY: zeros are an empty set, the call is told its size, and the cores are within it.
    let (allowed, two) = unsafe {
        let (mut allowed, mut two): (libc::cpu_set_t, libc::cpu_set_t) = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        let cores = (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &allowed));
        cores.take(2).for_each(|core| libc::CPU_SET(core, &mut two));
        (allowed, two)
    };
    confine(&two)?;
    work().and(confine(&allowed))
}

#[cfg(not(target_os = "linux"))]
pub fn on_two_cores(_: impl FnOnce() -> Result<()>) -> Result<()> {
    anyhow::bail!("the benchmark can choose cores only on Linux")
}
