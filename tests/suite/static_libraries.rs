//! Linking static libraries, whole and damaged.

use crate::images::CUBIN;
use crate::joined_fatbins::fatbin_of_ptx;
use crate::support::*;

const CALLER: &[u8] = include_bytes!("../../kernels/caller.ptx");
const CALLEE: &str = include_str!("../../kernels/callee.ptx");

/// An x86-64 ELF object whose only contents are `fatbins`.
pub fn elf_object(fatbins: &[u8]) -> Vec<u8> {
    let (names, len) = (b"\0__nv_relfatbin\0", fatbins.len() as u64);
    let header: [u64; 8] = [
        0x0001_0102_464c_457f,
        0,
        1 << 32 | 62 << 16 | 1,
        0,
        0,
        80 + len,
        64 << 32,
        0x1_0003_0040_0000,
    ];
    let sections: [[u64; 8]; 3] =
        [[0; 8], [3 << 32, 0, 0, 64, 16, 0, 1, 0], [1 << 32 | 1, 2, 0, 80, len, 0, 8, 0]];
    [bytemuck::bytes_of(&header), names, fatbins, bytemuck::bytes_of(&sections)].concat()
}

/// The same for Windows.
pub fn coff_object(fatbins: &[u8]) -> Vec<u8> {
    let len = fatbins.len() as u32;
    let header: [u32; 5] = [1 << 16 | 0x8664, 0, 60 + len, 0, 0];
    let section: [u32; 10] = [u32::from_le_bytes(*b"/4\0\0"), 0, 0, 0, len, 60, 0, 0, 0, 0];
    let strings = b"\x13\0\0\0__nv_relfatbin\0";
    [bytemuck::bytes_of(&header), bytemuck::bytes_of(&section), fatbins, strings].concat()
}

fn member(name: &str, body: &[u8]) -> Vec<u8> {
    let header = format!("{name:<16}{:<12}{:<6}{:<6}{:<8}{:<10}`\n", 0, 0, 0, 644, body.len());
    [header.as_bytes(), body, &b"\n"[..body.len() % 2]].concat()
}

/// As GNU `ar` writes it, with a symbol table and a table of long names.
pub fn archive_of(object: &[u8]) -> Vec<u8> {
    let names = member("//", b"an_object_with_a_long_name.o/\n");
    let offset = (8 + 60 + 10 + names.len() as u32).to_be_bytes();
    let symbols = member("/", &[&1u32.to_be_bytes()[..], &offset, b"f\0"].concat());
    [&b"!<arch>\n"[..], &symbols, &names, &member("/0", object)].concat()
}

#[track_caller]
fn is_refused(gpu: &Gpu, archive: &[u8], words: &str) {
    let linked = gpu.ctx.link_library([CALLER, archive]);
    assert_eq!(fails(linked, ErrorKind::InvalidImage, &["input 1", words]).code(), None);
}

#[test]
fn a_static_library_cut_at_any_depth_never_reaches_the_driver() {
    emulated(|gpu| {
        let fatbin = fatbin_of_ptx(CALLEE);
        for object in [elf_object(&fatbin), coff_object(&fatbin), fatbin.clone(), CUBIN.to_vec()] {
            let archive = archive_of(&object);
            fails(gpu.ctx.link_library([&archive]), ErrorKind::Unsupported, &["links only PTX"]);
            for len in (9..200).chain((200..archive.len()).step_by(61)) {
                is_refused(gpu, &archive[..len], "cut short");
            }
            for len in (4..object.len()).step_by(61) {
                is_refused(gpu, &archive_of(&object[..len]), "cut short");
            }
        }
        for wrap in [elf_object, coff_object] {
            let second_is_cut = [&fatbin[..], &[0; 8], &fatbin[..96]].concat();
            is_refused(gpu, &archive_of(&wrap(&fatbin[..96])), "fatbin is cut short");
            is_refused(gpu, &archive_of(&wrap(&second_is_cut)), "joined fatbin 1");
            let without_options = [&fatbin[..36], &[0; 4], &fatbin[40..]].concat();
            is_refused(gpu, &archive_of(&wrap(&without_options)), "no record of its options");
        }
        Ok(())
    });
}

#[test]
fn the_tables_of_a_static_library_must_point_into_it() {
    anywhere(|gpu| {
        let archive = archive_of(&elf_object(&fatbin_of_ptx(CALLEE)));
        let object = archive.windows(3).position(|name| name == b"/0 ").unwrap();
        for (at, bytes, words) in [
            (8 + 48, &b"-1"[..], "no member starts at offset 8"),
            (68, b"\x7f", "the symbol table needs"),
            (72, b"\x7f", "names a member at offset"),
            (77, b"g", "more symbols than names"),
            (object, b"/99", "table of long names"),
            (object, b"#1/99999", "a member's name"),
        ] {
            let mut damaged = archive.clone();
            damaged[at..at + bytes.len()].copy_from_slice(bytes);
            is_refused(gpu, &damaged, words);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs the real linker, and nvcc on PATH"]
fn nvccs_static_libraries_link_and_no_part_of_one_crashes() {
    on_gpu(|gpu| {
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join("callee.cu"), include_str!("../../kernels/callee.cu"))?;
        let mut nvcc = std::process::Command::new("nvcc");
        nvcc.args(["-lib", "-rdc=true", "-arch=native", "callee.cu", "-o", "callee.a"]);
        assert!(nvcc.current_dir(&dir).status()?.success());
        let archive = std::fs::read(dir.path().join("callee.a"))?;

        let library = gpu.ctx.link_library([CALLER, &archive])?;
        let mut out = gpu.a.zeros::<f32>(1)?;
        gpu.a.fill(&mut library.global("offset")?, 20u32)?;
        // SAFETY: it writes one float.
        unsafe { gpu.a.launch(&library.kernel("call_triple")?, threads(1), (2f32, &mut out))? };
        assert_eq!(gpu.a.download(&out)?, [26.0]);
        // The last byte may be padding.
        for len in 9..archive.len() - 1 {
            fails(gpu.ctx.link_library([&archive[..len]]), ErrorKind::InvalidImage, &["cut short"]);
        }
        Ok(())
    });
}
