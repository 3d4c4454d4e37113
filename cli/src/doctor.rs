//! `cudrive doctor`.

use std::io::Write;

use anyhow::{Result, bail};
use cudrive::sys::{self, CUresult};
use cudrive::{Context, Device, Error, ErrorKind, LaunchConfig, nvrtc};

use crate::output::visible;

const PROBE: &str = ".version 8.0\n.target sm_50\n.address_size 64\n\
    .visible .entry probe(.param .u64 out) {\n.reg .b64 %out;\n.reg .b32 %value;\nld.param.u64 %out, [out];\n\
    mov.b32 %value, 42;\nst.u32 [%out], %value;\nret;\n}\n";

pub fn run(out: &mut impl Write) -> Result<()> {
    let works = check_gpus(out)?;
    match nvrtc::version().and_then(|version| Ok((version, nvrtc::path()?))) {
        Ok((version, path)) => writeln!(out, "NVRTC: {version}, from {path:?}")?,
        Err(error) => writeln!(out, "NVRTC, which only compiling at run time needs: {error}")?,
    }
    if !works {
        bail!("no GPU is usable");
    }
    Ok(())
}

/// Tells whether any works.
fn check_gpus(out: &mut impl Write) -> Result<bool> {
    let devices = cudrive::driver_version()
        .map(|version| (version, sys::driver().map_or("", sys::Driver::origin)));
    if let Ok((version, origin)) = &devices {
        writeln!(out, "Driver: {origin:?}, for CUDA {version}")?;
    }
    let devices = match devices.and_then(|_| Device::all()) {
        Ok(devices) if devices.is_empty() => {
            writeln!(out, "GPUs: the driver sees none\nWhat to do: {}", advice_for_no_device())?;
            return Ok(false);
        }
        Ok(devices) => devices,
        Err(error) => {
            writeln!(out, "Driver: {error}\nWhat to do: {}", advice(&error))?;
            return Ok(false);
        }
    };
    let mut any_works = false;
    for device in devices {
        write!(out, "GPU {}: {}: ", device.ordinal(), visible(&device.name()?))?;
        match run_a_kernel(device) {
            Ok(42) => {
                any_works = true;
                writeln!(out, "runs a kernel")?;
            }
            Ok(other) => writeln!(out, "a kernel wrote {other} in place of 42")?,
            Err(error) => writeln!(out, "{error}\nWhat to do: {}", advice(&error))?,
        }
    }
    Ok(any_works)
}

fn run_a_kernel(device: Device) -> cudrive::Result<u32> {
    let stream = Context::new(device.ordinal())?.create_stream()?;
    let (probe, mut word) =
        (stream.context().load_library(PROBE)?.kernel("probe")?, stream.zeros::<u32>(1)?);
    // SAFETY: it writes one word.
    unsafe { stream.launch(&probe, LaunchConfig::new(1, 1), (&mut word,))? };
    Ok(stream.download(&word)?[0])
}

fn advice_for_no_device() -> String {
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(value) => format!("CUDA_VISIBLE_DEVICES is {value:?}, which may hide them: unset it."),
        None => "see whether `nvidia-smi` lists one. A container needs `--gpus all`.".to_owned(),
    }
}

fn advice(error: &Error) -> String {
    let is_named = std::env::var_os(sys::DRIVER_VARIABLE).is_some_and(|name| !name.is_empty());
    let advice = match (error.kind(), error.code().map(CUresult)) {
        (ErrorKind::NoDriver, _) if is_named => {
            return format!("correct or unset {}.", sys::DRIVER_VARIABLE);
        }
        (ErrorKind::NoDriver, _) => {
            "install NVIDIA's driver; the toolkit is not needed. Under WSL install it in Windows, and give a \
             container `--gpus all`. With no GPU, the crate cudrive-emulator runs programs on the CPU."
        }
        (ErrorKind::DriverTooOld, _) => "install driver 525 or later.",
        (ErrorKind::OutOfMemory, _) => "end some of the programs that `nvidia-smi` lists.",
        (
            _,
            Some(
                CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
                | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE,
            ),
        ) => {
            "the library and the kernel module are of different drivers: restart after an update, or take \
             the compatibility package off the library path."
        }
        (_, Some(CUresult::CUDA_ERROR_SYSTEM_NOT_READY)) => "start NVIDIA's fabric manager.",
        (_, Some(CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE)) => {
            "the GPU is in exclusive mode, and another program has it."
        }
        _ => "see whether `nvidia-smi` works, and whether you may open /dev/nvidia*.",
    };
    advice.to_owned()
}
