//! The inputs of every form. Each row is one thread's.
//!
//! In the first rows, `a` and `b` take every pair of edge values. Then `a` takes the values around
//! each type's limits. All other inputs are pseudorandom, and often lie near a tie in rounding.

use std::collections::HashMap;

use super::forms::Register;

/// The value of each input in each row.
pub type Columns = HashMap<Register, Vec<u64>>;

pub const ROWS: usize = 2560;
pub const EDGES: usize = 32;
const PAIR_ROWS: usize = EDGES * EDGES;

/// The field widths of a float.
#[derive(Clone, Copy)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
}

impl Format {
    /// The format of a float type, or of each half of a packed one.
    pub fn of(ty: &str) -> Option<Self> {
        let (exponent_bits, fraction_bits) = match ty.trim_end_matches("x2") {
            "f16" => (5, 10),
            "bf16" => (8, 7),
            "f32" => (8, 23),
            "f64" => (11, 52),
            _ => return None,
        };
        Some(Self { exponent_bits, fraction_bits })
    }

    fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    fn bias(self) -> i64 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    fn infinity(self) -> u64 {
        self.sign() - (1 << self.fraction_bits)
    }

    pub fn least_normal(self) -> f64 {
        self.value(1 << self.fraction_bits)
    }

    pub fn value(self, bits: u64) -> f64 {
        match self.fraction_bits {
            10 => half::f16::from_bits(bits as u16).into(),
            7 => half::bf16::from_bits(bits as u16).into(),
            23 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        }
    }

    /// About `1.fraction * 2^exponent`, where the fraction's bits start at bit 63.
    fn number(self, exponent: i64, fraction: u64) -> u64 {
        let field = (exponent + self.bias()).min(2 * self.bias());
        let fraction = fraction >> (64 - self.fraction_bits);
        match field {
            1.. => (field as u64) << self.fraction_bits | fraction,
            _ => (1 << self.fraction_bits | fraction).unbounded_shr((1 - field) as u32),
        }
    }

    #[rustfmt::skip]
    fn edges(self) -> [u64; EDGES] {
        let (minus, infinity, normal) = (self.sign(), self.infinity(), 1 << self.fraction_bits);
        let (one, quiet, bias) = (self.number(0, 0), normal / 2, self.bias());
        [
            0, minus, 1, minus | 1, normal - 1, minus | (normal - 1), normal, minus | (normal + 1), normal / 2,
            one, minus | one, one + 1, one - 1, one - 2, self.number(-1, 0), minus | self.number(0, 1 << 63),
            self.number(1, 0), self.number(1, 1 << 62), self.number(1, 1 << 63),
            minus | self.number(-2, u64::MAX / 3), self.number(-1 - i64::from(self.fraction_bits), 0),
            self.number(-bias / 2, 3 << 62), self.number(bias - 1, 1 << 63), self.number(bias, 0),
            infinity - 1, minus | (infinity - 1), infinity, minus | infinity,
            infinity | quiet, minus | infinity | quiet | 0x15, infinity | (quiet / 2) | 3, minus - 1,
        ]
    }

    /// Values at and near the powers of two where some type overflows or loses precision.
    #[rustfmt::skip]
    fn limits(self) -> Vec<u64> {
        const EXPONENTS: [i64; 31] = [
            -150, -149, -134, -133, -127, -126, -25, -24, -15, -14, -1, 0, 1, 6, 7, 8, 14, 15, 16, 22, 23,
            30, 31, 32, 51, 52, 62, 63, 64, 127, 128,
        ];
        let least = 1 - self.bias() - i64::from(self.fraction_bits);
        let exponents = EXPONENTS.into_iter().filter(|exponent| (least..=self.bias()).contains(exponent));
        let near = |exponent| {
            let ones = [1, 7, 8, 11, 15, 16, 24, 31, 63].map(|count| self.number(exponent, !(u64::MAX >> count)));
            ones.into_iter().chain([self.number(exponent, 0), self.number(exponent, 0) + 1])
        };
        exponents.flat_map(near).flat_map(|bits| [bits, bits | self.sign()]).collect()
    }

    fn arbitrary(self, noise: &mut Noise) -> u64 {
        let bias = self.bias();
        let exponent = match noise.below(10) {
            0..4 => noise.below(9) as i64 - 4,
            4..6 => noise.below(96) as i64 - 30,
            6 => 3 - bias - noise.below(u64::from(self.fraction_bits) + 3) as i64,
            7 => bias - noise.below(3) as i64,
            8 => (noise.below(7) as i64 - 3) + [bias / 2, -bias / 2][noise.below(2) as usize],
            _ => noise.below(2 * bias as u64) as i64 - bias,
        };
        self.number(exponent, noise.near_tie()) | (noise.below(2) * self.sign())
    }
}

/// SplitMix64, spelled out because the recorded answers depend on its sequence.
pub struct Noise(pub u64);

impl Noise {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.next() % limit
    }

    /// A fraction that often lies on or beside a tie in one of the float formats.
    fn near_tie(&mut self) -> u64 {
        let dropped = u64::MAX >> [2, 7, 10, 23, 52][self.below(5) as usize];
        let (bits, tie) = (self.next(), dropped / 2 + 1);
        let nudge = 1 << [0, 12, 41][self.below(3) as usize];
        match self.below(8) {
            0 => bits & !dropped,
            1 | 2 => bits & !dropped | tie,
            3 => (bits & !dropped | tie).wrapping_add(nudge),
            4 => (bits & !dropped | tie).wrapping_sub(nudge),
            _ => bits,
        }
    }
}

#[rustfmt::skip]
fn integer_edges(bits: u32) -> [u64; EDGES] {
    let top = 1u64 << (bits - 1);
    [
        0, 1, 2, 3, 7, 15, 16, 31, 32, 33, 63, 64, 0x7f, 0x80, 0xff, 0x100, 0x7fff, 0x8000, 0xffff,
        0x7f_ffff, 0x80_0000, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff, 1 << 32, 0x1234_8765_9abc_def1,
        top - 1, top, top + 1, !6, !1, !0,
    ]
}

fn integer_limits(bits: u32) -> Vec<u64> {
    let near_powers = (0..bits).flat_map(|bit| [(1u64 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    // The last two straddle the largest number that rounds to a finite `f16`.
    near_powers.chain([65_519, 65_520]).flat_map(|value| [value, value.wrapping_neg()]).collect()
}

fn arbitrary_integer(bits: u32, noise: &mut Noise) -> u64 {
    let magnitude = (1 << 63 | noise.near_tie() >> 1) >> (63 - noise.below(bits.into()));
    [magnitude, magnitude.wrapping_neg(), noise.next()][noise.below(3) as usize]
}

/// The value of `register` in each row.
pub fn column(register: &Register) -> Vec<u64> {
    // The bits that keep a float's exponent near zero, so that the terms of a sum overlap.
    let modest = match register.ty.as_str() {
        "modest" => Some((0x83ff_ffff, 0x3c00_0000)),
        "modest16x2" => Some((0x9fff_9fff, 0x2000_2000)),
        "modestb16x2" => Some((0x83ff_83ff, 0x3c00_3c00)),
        "modest64" => Some((0x807f_ffff_ffff_ffff, 0x3f80 << 48)),
        "modest8x4" => Some((0xbfbf_bfbf, 0)),
        _ => None,
    };
    if let Some((kept, set)) = modest {
        let mut noise = Noise(register.letter.into());
        return (0..ROWS).map(|_| noise.next() & kept | set).collect();
    }
    if let Some(ty) = register.ty.strip_suffix("x2") {
        let halves = column(&Register { ty: ty.to_owned(), ..*register });
        return (0..ROWS).map(|row| halves[(row + 777) % ROWS] << 16 | halves[row]).collect();
    }
    let (format, bits) = (Format::of(&register.ty), register.bits());
    let edges = format.map_or_else(|| integer_edges(bits), Format::edges);
    let limits = format.map_or_else(|| integer_limits(bits), Format::limits);
    let mut noise = Noise(u64::from(register.letter) << 32);
    let value = |row: usize| match (register.letter, row) {
        _ if register.ty == "count" => noise.below(72),
        ('a', ..PAIR_ROWS) => edges[row % EDGES],
        ('b', ..PAIR_ROWS) => edges[row / EDGES],
        (_, ..PAIR_ROWS) => edges[noise.below(EDGES as u64) as usize],
        ('a', _) if row - PAIR_ROWS < limits.len() => limits[row - PAIR_ROWS],
        _ => match format {
            Some(format) => format.arbitrary(&mut noise),
            None => arbitrary_integer(bits, &mut noise),
        },
    };
    (0..ROWS).map(value).map(|value| value & u64::MAX >> (64 - bits)).collect()
}
