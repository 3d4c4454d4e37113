//! Single instructions on awkward inputs, bit for bit.
//!
//! `instructions.txt` lists each instruction, its operands' registers, and a digest of its results.
//! A GPU must give the same digests as the emulator.

use crate::raw::*;

const THREADS: usize = 1024;

#[rustfmt::skip]
const INTEGERS: [u64; 16] = [
    0, 1, 2, 7, 31, 32, 33, 64, 0x80, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff, 0x1234_8765_9abc_def1,
    i64::MAX as u64, 1 << 63 | 0x4321, u64::MAX - 4,
];
#[rustfmt::skip]
const FLOATS: [f64; 16] = [
    0.0, -0.0, 1.0, -1.5, 2.5, 0.1, -1.0 / 3.0, 1e-40, 65_519.0, -3e9, 1e19, 3e38, 1.000_000_06, 7e-6,
    f64::INFINITY, f64::NAN,
];

/// One line of the list. A register is `h`, `r` or `l` for 16, 32 or 64 bits, `p` for a predicate,
/// `H`, `F` or `D` for floats of those widths, and `n` for a divisor. The first is the result's.
struct Case<'a> {
    name: &'a str,
    registers: &'a str,
    digest: &'a str,
}

fn cases() -> impl Iterator<Item = Case<'static>> {
    include_str!("instructions.txt").lines().map(|line| {
        let [name, registers, digest] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        Case { name, registers, digest }
    })
}

impl Case<'_> {
    /// The first two inputs take every pair of awkward values, and then arbitrary ones.
    fn input(&self, thread: usize, operand: usize) -> u64 {
        let noise = ((thread * 4 + operand + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let noise = (noise ^ noise >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let pick = [
            thread % 16,
            thread / 16 % 16,
            (noise >> 40) as usize % 16,
            (noise >> 50) as usize % 16,
        ][operand];
        let float = if thread < 512 {
            FLOATS[pick]
        } else {
            (noise as i64 as f64) / 2f64.powi(52 + thread as i32 % 12)
        };
        let integer = if thread < 512 { INTEGERS[pick] } else { noise ^ noise >> 32 };
        match self.registers.as_bytes().get(operand + 1) {
            Some(b'D') => float.to_bits(),
            Some(b'F') => (float as f32).to_bits().into(),
            // Dividing by zero or overflowing is unspecified.
            Some(b'n') => integer & !1 | 2,
            _ => integer,
        }
    }

    fn ptx(&self) -> String {
        let (mut body, mut operands) = (String::new(), Vec::new());
        body += ".reg .b32 %t, %u; mov.u32 %t, %ctaid.x; mov.u32 %u, %tid.x; mad.lo.u32 %t, %t, 256, %u;\n\
                 mad.wide.u32 %in, %t, 32, %in; mad.wide.u32 %out, %t, 8, %out; st.u64 [%out], 0;\n";
        let mut store = String::new();
        for (index, register) in self.registers.chars().enumerate() {
            let bits = match register {
                'h' | 'H' => 16,
                'l' | 'D' => 64,
                'n' if self.name.ends_with("64") => 64,
                _ => 32,
            };
            let (name, offset) = (format!("%v{index}"), 8 * index.saturating_sub(1));
            body += &format!(".reg .b{bits} {name}; ld.b{bits} {name}, [%in+{offset}];\n");
            if register == 'p' {
                body += &format!(
                    ".reg .pred %p{index}; and.b32 {name}, {name}, 1; setp.ne.b32 %p{index}, {name}, 0;\n"
                );
            }
            if index == 0 {
                let from_predicate = if register == 'p' { "selp.b32 %v0, 1, 0, %p0;" } else { "" };
                store = format!("{from_predicate} st.b{bits} [%out], %v0;");
            }
            operands.push(if register == 'p' { format!("%p{index}") } else { name });
        }
        let table = if self.name.starts_with("lop3") { ", 0xd2" } else { "" };
        kernel(80, &format!("{body}{} {}{table};\n{store}", self.name, operands.join(", ")))
    }

    /// Every NaN counts as the same.
    fn results(&self, gpu: &Gpu) -> Vec<u64> {
        let input: Vec<u64> =
            (0..4 * THREADS).map(|index| self.input(index / 4, index % 4)).collect();
        let library = gpu.load(self.ptx().as_bytes());
        let words =
            gpu.run(library, "k", THREADS as u32, bytemuck::cast_slice(&input), 2 * THREADS);
        ok!(gpu, cuLibraryUnload(library));
        let is_nan = |bits: u64| match self.registers.as_bytes()[0] {
            b'D' => f64::from_bits(bits).is_nan(),
            b'F' => f32::from_bits(bits as u32).is_nan(),
            b'H' => bits & 0x7fff > 0x7c00,
            _ => false,
        };
        let results = words.chunks(2).map(|pair| u64::from(pair[1]) << 32 | u64::from(pair[0]));
        results.map(|bits| if is_nan(bits) { u64::MAX } else { bits }).collect()
    }
}

#[test]
fn instructions_give_the_listed_digests() {
    anywhere(|gpu| {
        let mut differing = String::new();
        for case in cases() {
            let mix = |digest: u64, bits: u64| {
                (digest ^ bits).wrapping_mul(0x100_0000_01b3).rotate_left(23)
            };
            let digest = format!("{:016x}", case.results(gpu).into_iter().fold(1, mix));
            if digest != case.digest {
                differing += &format!("{} {} {digest}\n", case.name, case.registers);
            }
        }
        assert!(differing.is_empty(), "these lines differ:\n{differing}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_emulator_equals_the_gpu() {
    anywhere(|gpu| {
        assert_eq!(test_harness::backend(), test_harness::Backend::Gpu);
        static EMULATOR: std::sync::LazyLock<Driver> =
            std::sync::LazyLock::new(cudrive_emulator::driver);
        let (emulator, mut differing) = (Gpu::open_on(&EMULATOR, 0), String::new());
        for case in cases() {
            let both = case.results(gpu).into_iter().zip(case.results(&emulator)).enumerate();
            for (thread, (real, emulated)) in
                both.filter(|(_, (real, emulated))| real != emulated).take(3)
            {
                let inputs: Vec<_> =
                    (1..case.registers.len()).map(|index| case.input(thread, index - 1)).collect();
                differing += &format!(
                    "{} {inputs:x?}: the GPU gives {real:x}, the emulator {emulated:x}\n",
                    case.name
                );
            }
        }
        assert!(differing.is_empty(), "{differing}");
    });
}
