//! Fatbins that are joined end to end, and fatbins whose kernels cannot be listed.

use crate::images::{FATBIN, runs};
use crate::support::*;

const PTX: u64 = 1;
const LTO_IR: u64 = 8;

/// A fatbin with one entry of this kind, for `sm_75`.
fn fatbin_of(kind: u64, text: &str) -> Vec<u8> {
    let mut payload = text.as_bytes().to_vec();
    payload.resize((text.len() + 1).next_multiple_of(8), 0);
    let len = payload.len() as u64;
    let header = [0x0010_0001_ba55_ed50, 72 + len];
    let entry =
        [72 << 32 | 0x0101_0000 | kind, len, 64 << 32, 75 << 32 | 8 << 16, 0, 0x11, 0, 0, 0];
    [bytemuck::cast_slice(&header), bytemuck::cast_slice(&entry), &payload[..]].concat()
}

pub fn fatbin_of_ptx(text: &str) -> Vec<u8> {
    fatbin_of(PTX, text)
}

#[test]
fn every_joined_fatbin_is_inspected() -> Outcome {
    for padding in [0, 3, 8, 4096] {
        let padding = vec![0; padding];
        let joined = [FATBIN, &padding, &fatbin_of_ptx(LIBRARY), &padding, b"junk"].concat();
        let info = ImageInfo::parse(&joined)?;
        assert_eq!(
            (info.variants().len(), info.kernels()?.len(), info.globals()?.len()),
            (3, 5, 3)
        );
        let cut = &joined[..FATBIN.len() + padding.len() + 100];
        fails(ImageInfo::parse(cut), ErrorKind::InvalidImage, &["joined fatbin 1", "cut short"]);
    }
    Ok(())
}

#[test]
fn the_first_joined_fatbin_loads_and_what_is_missing_is_explained() {
    anywhere(|gpu| {
        let second = fatbin_of_ptx(LIBRARY);
        for second in [&second[..], &second[..100]] {
            let library = gpu.ctx.load_library([FATBIN, &[0; 8], second].concat())?;
            let words = ["\"weigh\"", "joined end to end", "leaves out 1"];
            fails(library.kernel("weigh"), ErrorKind::NotFound, &words);
            assert_eq!(
                (library.kernel_count()?, library.image().unwrap().kernels()?.len()),
                (3, 3)
            );
            runs(gpu, library)?;
        }
        let padded = gpu.ctx.load_library([FATBIN, &[0; 64]].concat())?;
        let error = fails(padded.kernel("weigh"), ErrorKind::NotFound, &[]);
        assert!(!error.to_string().contains("joined"), "{error}");

        let [caller, callee] =
            [include_str!("../../kernels/caller.ptx"), include_str!("../../kernels/callee.ptx")]
                .map(fatbin_of_ptx);
        gpu.ctx.link_library([&caller, &callee])?.kernel("call_triple")?;
        let joined = gpu.ctx.link_library([[caller, callee].concat()]);
        fails(joined, ErrorKind::InvalidImage, &["joined end to end"]);
        Ok(())
    });
}

#[test]
fn the_kernels_of_lto_ir_are_unknown_rather_than_none() -> Outcome {
    let lto = fatbin_of(LTO_IR, "bitcode");
    let info = ImageInfo::parse(&lto)?;
    fails(info.kernels(), ErrorKind::Unsupported, &["LTO IR", "nvcc -dlink"]);
    fails(info.globals(), ErrorKind::Unsupported, &["LTO IR"]);

    let mixed = ImageInfo::parse([&lto, FATBIN].concat())?;
    assert_eq!(mixed.kernels()?.len(), 3);
    fails(mixed.variants()[0].kernels(), ErrorKind::Unsupported, &["LTO IR"]);
    Ok(())
}
