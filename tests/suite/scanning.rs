//! Finding the device code in object files, libraries and executables.

use crate::images::{CUBIN, FATBIN};
use crate::joined_fatbins::fatbin_of_ptx;
use crate::static_libraries::{archive_of, coff_object, elf_object};
use crate::support::*;

fn scan(file: &[u8]) -> Result<ImageInfo> {
    ImageInfo::scan(file, &ScanOptions::new())
}

fn names(image: &ImageInfo) -> Vec<String> {
    image.kernels().unwrap().iter().map(|kernel| kernel.name().to_owned()).collect()
}

/// A Windows executable, whose section has junk after its exact size.
fn windows_executable(fatbins: &[u8]) -> Vec<u8> {
    let len = fatbins.len() as u32;
    let header: [u32; 7] = [64, 0x4550, 1 << 16 | 0x8664, 0, 0, 0, 0];
    let section: [u32; 8] = [len, 0, len + 4, 128, 0, 0, 0, 0];
    let start = [
        &b"MZ"[..],
        &[0; 58],
        bytemuck::bytes_of(&header),
        b".nv_fatb",
        bytemuck::bytes_of(&section),
    ];
    [&start.concat(), fatbins, b"junk"].concat()
}

fn two_fatbins() -> Vec<u8> {
    [FATBIN, &[0; 8], &fatbin_of_ptx(LIBRARY)].concat()
}

fn every_container(fatbins: &[u8]) -> [(Vec<u8>, ImageFormat); 6] {
    [
        (fatbins.to_vec(), ImageFormat::Fatbin),
        (elf_object(fatbins), ImageFormat::HostCode),
        (coff_object(fatbins), ImageFormat::HostCode),
        (windows_executable(fatbins), ImageFormat::HostCode),
        (archive_of(&elf_object(fatbins)), ImageFormat::StaticLibrary),
        (archive_of(&coff_object(fatbins)), ImageFormat::StaticLibrary),
    ]
}

#[test]
fn every_container_gives_the_kernels_of_its_fatbins() -> Outcome {
    let expected = ImageInfo::parse(two_fatbins())?;
    for (file, format) in every_container(&two_fatbins()) {
        let found = scan(&file)?;
        assert_eq!(
            (found.format(), found.kernels()?, found.globals()?),
            (format, expected.kernels()?, expected.globals()?)
        );
    }
    assert_eq!(names(&scan(&archive_of(CUBIN))?), names(&scan(CUBIN)?));
    assert_eq!(names(&scan(LIBRARY.as_bytes())?), ["weigh", "_ZN4tour7reverseIfEEvPT_"]);
    for without_code in [elf_object(&[]), archive_of(b"notes")] {
        assert!(scan(&without_code)?.variants().is_empty());
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn the_kernels_of_generated_bindings_are_found_in_a_program() -> Outcome {
    let this_program = ImageInfo::scan_file(std::env::current_exe()?, &ScanOptions::new())?;
    assert!(names(&this_program).contains(&"add_bias".to_owned()));
    Ok(())
}

#[test]
fn options_leave_out_architectures_and_writes() -> Outcome {
    let mixed = elf_object(include_bytes!("../../kernels/writes.fatbin"));
    let read = |options: ScanOptions| -> Result<_> {
        let image = ImageInfo::scan(&mixed, &options)?;
        let targets =
            Vec::from_iter(image.variants().iter().map(|variant| variant.target().to_owned()));
        let scatter = image.kernels()?.into_iter().find(|kernel| kernel.name() == "scatter");
        Ok((
            targets.join(" "),
            scatter.map(|kernel| [0, 2].map(|at| kernel.params().unwrap()[at].is_written())),
        ))
    };
    let only = |architecture| ScanOptions::new().architecture(architecture);
    assert_eq!(read(only(75))?, ("sm_75".into(), Some([Some(false), Some(true)])));
    assert_eq!(read(only(75).skip_writes(true))?, ("sm_75".into(), Some([None, None])));
    assert_eq!(read(only(90).architecture(80))?, ("sm_90".into(), Some([None, None])));
    assert_eq!(read(only(80))?, (String::new(), None));
    assert!(ImageInfo::scan(CUBIN, &only(80))?.variants().is_empty());
    Ok(())
}

#[test]
fn a_file_that_is_cut_anywhere_gives_an_error_with_an_offset() {
    for (file, _) in every_container(&fatbin_of_ptx(LIBRARY)) {
        for len in (64..300).chain((300..file.len() - 4).step_by(37)) {
            fails(scan(&file[..len]), ErrorKind::InvalidImage, &["cut short", "offset"]);
        }
    }
    fails(
        scan(&[b"\x7fELF\x01".as_slice(), &[0; 64]].concat()),
        ErrorKind::InvalidImage,
        &["64-bit"],
    );
    fails(scan(b"\x7fELX"), ErrorKind::InvalidImage, &["not PTX", "nor an object file"]);
    fails(scan(b"!<thin>\n"), ErrorKind::InvalidImage, &["thin archive"]);
}

#[test]
fn damage_to_a_later_fatbin_is_located_in_the_file() {
    let second = FATBIN.len() + 8;
    for (at, words) in [
        (second + 14, "its body needs"),
        (second + 16 + 4, "1-byte header"),
        (second + 16 + 72, ".version"),
    ] {
        let mut fatbins = two_fatbins();
        fatbins[at] = 1;
        for (file, _) in every_container(&fatbins) {
            let start = file.windows(64).position(|bytes| bytes == &FATBIN[..64]).unwrap();
            fails(
                scan(&file),
                ErrorKind::InvalidImage,
                &[&format!("offset {} of the file", start + second), words],
            );
        }
    }
    let mut three = [&two_fatbins(), FATBIN].concat();
    three[second] = 1;
    for (file, _) in every_container(&three) {
        fails(scan(&file), ErrorKind::InvalidImage, &["a fatbin should start at offset"]);
    }
}

#[test]
fn many_fatbins_that_claim_too_much_together_are_refused_unread() {
    let mut fatbin = include_bytes!("../../kernels/images.zstd.fatbin").to_vec();
    fatbin[16 + 56..][..8].copy_from_slice(&(600u64 << 20).to_le_bytes());
    fails(
        scan(&elf_object(&fatbin.repeat(2))),
        ErrorKind::InvalidImage,
        &["decompresses to", "limit"],
    );
}
