//! The types of a tensor's elements.

use crate::Result;
use crate::base::error;

/// The type of a tensor's elements.
///
/// cudrive uses only the size of an element, and passes the three fields on unchanged. It does not
/// check that `bits` suits `code`. For example, DLPack requires 6 bits for codes 15 and 16, and 4
/// bits for code 17, so another library may refuse a tensor that states a different width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
#[doc(alias = "DLDataType")]
pub struct DataType {
    /// DLPack's number for the family: 0 signed, 1 unsigned, 2 float, 4 bfloat, 5 complex, 6 bool.
    pub code: u8,
    /// The bits in one lane.
    pub bits: u8,
    /// The number of lanes in one element: 1 for a scalar, more for a vector.
    pub lanes: u16,
}

macro_rules! scalars {
    ($($name:ident = $code:literal $bits:literal $what:literal,)*) => {$(
        #[doc = concat!("`", $what, "`.")]
        pub const $name: Self = Self { code: $code, bits: $bits, lanes: 1 };
    )*};
}

impl DataType {
    scalars! {
        I8 = 0 8 "int8", I16 = 0 16 "int16", I32 = 0 32 "int32", I64 = 0 64 "int64",
        U8 = 1 8 "uint8", U16 = 1 16 "uint16", U32 = 1 32 "uint32", U64 = 1 64 "uint64",
        F16 = 2 16 "float16", F32 = 2 32 "float32", F64 = 2 64 "float64", BF16 = 4 16 "bfloat16",
        C64 = 5 64 "complex64", C128 = 5 128 "complex128", BOOL = 6 8 "bool",
    }

    /// Returns an element's size in bytes. Fails if an unpadded element is not a whole number of
    /// bytes.
    pub(super) fn bytes(self, is_padded: bool) -> Result<usize> {
        match usize::from(self.bits) * usize::from(self.lanes) {
            bits if bits > 0 && (is_padded || bits.is_multiple_of(8)) => Ok(bits.div_ceil(8)),
            _ => Err(error!(Unsupported, "an element of {self:?} is not a whole number of bytes")),
        }
    }

    /// Returns whether the type needs DLPack 1.1, which added the floats of 8, 6 and 4 bits.
    pub(super) fn is_newer_than_1_0(self) -> bool {
        self.code > Self::BOOL.code
    }
}
