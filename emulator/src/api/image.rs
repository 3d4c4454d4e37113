//! Finding the PTX in an image.

use std::ffi::CStr;
use std::io::Read;

use crate::Config;
use crate::machine::{Status, fail};
use crate::ptx::{self, Module};

const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
const MOST_PTX_BYTES: usize = 1 << 30;

/// # Safety
/// `start` points to a whole cubin or fatbin, or to text that ends with a NUL.
pub(super) unsafe fn ptx_of(start: *const u8, architecture: u32) -> Status<String> {
    // SAFETY: no magic number has a NUL, and each format's header gives its length.
    let text = unsafe {
        let text = CStr::from_ptr(start.cast()).to_bytes();
        let first = |len: usize| std::slice::from_raw_parts(start, len);
        if text.starts_with(b"\x7fELF") {
            let header = first(64);
            return Err(no_ptx(
                &[header[if header[8] < 8 { 48 } else { 49 }].into()],
                architecture,
            ));
        } else if text.starts_with(FATBIN_MAGIC) {
            let (header, body) = (number(first(16), 6, 2), number(first(16), 8, 8));
            best_ptx(&first(header + body)[header..], architecture)?
        } else {
            text.to_vec()
        }
    };
    Ok(String::from_utf8_lossy(text.split(|&byte| byte == 0).next().unwrap_or_default())
        .into_owned())
}

/// Makes a file's bytes fit for [`ptx_of`], unless the file is cut short.
pub(super) fn make_whole(image: &mut Vec<u8>) -> Status {
    if image.starts_with(FATBIN_MAGIC)
        && image.len() < number(image, 6, 2).saturating_add(number(image, 8, 8))
    {
        return Err(fail!(CUDA_ERROR_INVALID_IMAGE, "the fatbin is cut short"));
    }
    image.extend([0; 64]);
    Ok(())
}

/// A failure's reason is the compiler's log.
pub(super) fn compile(text: &str, config: &Config) -> Status<Module> {
    let driver_version = config.version;
    if !text.contains(".version") {
        return Err(fail!(CUDA_ERROR_INVALID_IMAGE, "error   : Binary format is not recognized"));
    }
    let module = ptx::parse(text).map_err(|log| fail!(CUDA_ERROR_INVALID_PTX, "{log}"))?;
    let (newest, (major, minor)) =
        (((driver_version / 1000).saturating_sub(4), driver_version % 1000 / 10), module.version);
    if module.version > newest {
        let log = format!(
            "Unsupported .version {major}.{minor}; current version is '{}.{}'",
            newest.0, newest.1
        );
        return Err(fail!(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "fatal   : {log}"));
    }
    if module.target > config.architecture {
        return Err(fail!(
            CUDA_ERROR_INVALID_PTX,
            "fatal   : SM version specified by .target is higher than the device's"
        ));
    }
    Ok(module)
}

fn number(bytes: &[u8], at: usize, width: usize) -> usize {
    bytes.iter().skip(at).take(width).rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
}

fn no_ptx(cubins: &[u32], architecture: u32) -> crate::machine::Failure {
    match cubins.contains(&architecture) {
        true => fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator runs PTX, not cubins"),
        false => fail!(CUDA_ERROR_NO_BINARY_FOR_GPU),
    }
}

/// The PTX for the newest target that the device can run, from a fatbin's entries.
fn best_ptx(mut entries: &[u8], architecture: u32) -> Status<Vec<u8>> {
    let damaged = || fail!(CUDA_ERROR_INVALID_IMAGE, "the fatbin is damaged");
    let (mut ptx, mut cubins) = (Vec::new(), Vec::new());
    while !entries.is_empty() {
        let (header, rest) =
            entries.split_at_checked(number(entries, 4, 4).max(64)).ok_or_else(damaged)?;
        let payload;
        (payload, entries) = rest.split_at_checked(number(header, 8, 8)).ok_or_else(damaged)?;
        match (number(header, 0, 2), number(header, 28, 4) as u32) {
            (1, target) if target <= architecture => ptx.push((target, header, payload)),
            (2, target) => cubins.push(target),
            _ => {}
        }
    }
    let (_, header, payload) = ptx
        .into_iter()
        .max_by_key(|&(target, ..)| target)
        .ok_or_else(|| no_ptx(&cubins, architecture))?;
    let packed = payload.get(..number(header, 16, 4)).ok_or_else(damaged)?;
    let mut text = vec![0; number(header, 56, 8).min(MOST_PTX_BYTES)];
    match number(header, 40, 8) {
        flags if flags & 0x2000 != 0 => {
            _ = lz4_flex::block::decompress_into(packed, &mut text).map_err(|_| damaged())?
        }
        flags if flags & 0x8000 != 0 => {
            let decoder = ruzstd::decoding::StreamingDecoder::new(packed);
            decoder
                .ok()
                .and_then(|mut decoder| decoder.read_exact(&mut text).ok())
                .ok_or_else(damaged)?;
        }
        _ => text = payload.to_vec(),
    }
    Ok(text)
}
