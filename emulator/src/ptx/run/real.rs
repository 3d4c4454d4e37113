//! Finite numbers with enough precision to be rounded correctly to any float type, in any mode.

use crate::ptx::isa::{Class, Mod, Mods, Type};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub fn of(mods: Mods) -> Self {
        match mods.first_of(&[Mod::Rz, Mod::Rm, Mod::Rp]) {
            Some(Mod::Rz) => Self::TowardZero,
            Some(Mod::Rm) => Self::Down,
            Some(_) => Self::Up,
            None => Self::Nearest,
        }
    }
}

/// Where the fields of a float type lie.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub fraction_bits: u32,
    pub sign: u64,
    pub infinity: u64,
    /// Of the least normal number.
    pub least_exponent: i32,
}

impl Format {
    pub fn of(ty: Type) -> Self {
        let (bits, fraction_bits, least_exponent) = match (ty.class, ty.bits) {
            (Class::BrainFloat, _) => (16, 7, -126),
            (_, 16) => (16, 10, -14),
            (_, 32) => (32, 23, -126),
            _ => (64, 52, -1022),
        };
        let sign = 1 << (bits - 1);
        Self { fraction_bits, sign, infinity: sign - (1 << fraction_bits), least_exponent }
    }

    pub fn is_subnormal(self, bits: u64) -> bool {
        (1..1 << self.fraction_bits).contains(&(bits & (self.sign - 1)))
    }
}

/// `significand * 2^exponent`. An inexact result has its lowest bit set, far below the bits that
/// any float keeps, so that it never looks like a tie or like a float.
#[derive(Clone, Copy)]
pub(super) struct Real {
    negative: bool,
    significand: u128,
    exponent: i32,
}

impl Real {
    /// `value` must be finite.
    pub fn new(value: f64) -> Self {
        let (field, fraction) = (value.to_bits() >> 52 & 0x7ff, value.to_bits() & ((1 << 52) - 1));
        Self {
            negative: value.is_sign_negative(),
            significand: (u64::from(field != 0) << 52 | fraction).into(),
            exponent: field.max(1) as i32 - 1075,
        }
    }

    pub fn integer(value: i128) -> Self {
        Self { negative: value < 0, significand: value.unsigned_abs(), exponent: 0 }
    }

    /// The same number with its highest bit at 125, which leaves room for a sum.
    fn normalized(self) -> Self {
        let shift = self.significand.leading_zeros() - 2;
        let exponent = self.exponent - shift as i32;
        Self { significand: self.significand << shift, exponent, ..self }
    }

    pub fn product(a: f64, b: f64) -> Self {
        let (a, b) = (Self::new(a), Self::new(b));
        Self {
            negative: a.negative != b.negative,
            significand: a.significand * b.significand,
            exponent: a.exponent + b.exponent,
        }
    }

    /// `b` must not be zero.
    pub fn quotient(a: f64, b: f64) -> Self {
        let (a, b) = (Self::new(a).normalized(), Self::new(b));
        let is_inexact = !a.significand.is_multiple_of(b.significand);
        Self {
            negative: a.negative != b.negative,
            significand: (a.significand / b.significand) | u128::from(is_inexact),
            exponent: a.exponent - b.exponent,
        }
    }

    /// `value` must be positive.
    pub fn square_root(value: f64) -> Self {
        let Self { significand, exponent, .. } = Self::new(value).normalized();
        let square = significand << (exponent & 1);
        let root = square.isqrt();
        let significand = root | u128::from(root * root != square);
        Self { negative: false, significand, exponent: exponent >> 1 }
    }

    /// Both terms must be exact. The rounding decides only the sign of a zero.
    pub fn plus(self, term: f64, rounding: Rounding) -> Self {
        let (a, b) = (self.normalized(), Self::new(term).normalized());
        let size = |real: Self| (real.significand != 0, real.exponent, real.significand);
        let (large, small) = if size(a) >= size(b) { (a, b) } else { (b, a) };
        let shift = large.exponent.abs_diff(small.exponent).min(127);
        let is_inexact = small.significand.trailing_zeros() < shift;
        let aligned = small.significand >> shift | u128::from(is_inexact);
        if large.negative == small.negative {
            return Self { significand: large.significand + aligned, ..large };
        }
        let significand = large.significand - aligned;
        let negative = if significand == 0 { rounding == Rounding::Down } else { large.negative };
        Self { negative, significand, ..large }
    }

    /// The bits of the float that this number rounds to.
    pub fn round(self, format: Format, rounding: Rounding) -> u64 {
        let sign = if self.negative { format.sign } else { 0 };
        let Some(highest_bit) = self.significand.checked_ilog2() else { return sign };
        let exponent = (self.exponent + highest_bit as i32).max(format.least_exponent);
        let kept = self.in_units_of(exponent - format.fraction_bits as i32, rounding);
        // The leading bit of `kept`, and any carry out of it, add to the exponent's field.
        let bits = (((exponent - format.least_exponent) as u128) << format.fraction_bits) + kept;
        let can_overflow = rounding == Rounding::Nearest || self.rounds_outward(rounding);
        sign | bits.min((format.infinity - u64::from(!can_overflow)).into()) as u64
    }

    /// Whether the number would round to less than the least normal float, if exponents had no limit.
    pub fn is_tiny(self, format: Format, rounding: Rounding) -> bool {
        let unit = format.least_exponent - 1 - format.fraction_bits as i32;
        self.significand.checked_ilog2().is_some_and(|highest_bit| {
            self.exponent + (highest_bit as i32) < format.least_exponent
                && self.in_units_of(unit, rounding) < 2 << format.fraction_bits
        })
    }

    fn rounds_outward(self, rounding: Rounding) -> bool {
        rounding == if self.negative { Rounding::Down } else { Rounding::Up }
    }

    /// The magnitude, rounded to a whole number of times `2^exponent`.
    fn in_units_of(self, exponent: i32, rounding: Rounding) -> u128 {
        if exponent <= self.exponent {
            return self.significand << (self.exponent - exponent);
        }
        let shift = exponent.abs_diff(self.exponent).min(128);
        let kept = self.significand.unbounded_shr(shift);
        let (dropped, tie) = (self.significand - kept.unbounded_shl(shift), 1 << (shift - 1));
        let goes_up = match rounding {
            Rounding::Nearest => dropped > tie || dropped == tie && kept & 1 == 1,
            _ => dropped != 0 && self.rounds_outward(rounding),
        };
        kept + u128::from(goes_up)
    }
}
