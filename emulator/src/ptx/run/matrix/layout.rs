//! Which lane and register has each element of a matrix.
//!
//! For `mma` that is as the PTX manual says. The fragments of `wmma` are private, and are tiles of the same layout here.

use crate::ptx::isa::Type;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The left factor, the right one, and the addend or the result.
    A,
    B,
    C,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Shape {
    /// Reads a word such as `m16n8k16`.
    pub fn parse(word: &str) -> Option<Self> {
        let (m, rest) = word.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k')?;
        Some(Self { m: m.parse().ok()?, n: n.parse().ok()?, k: k.parse().ok()? })
    }
}

/// One matrix in the registers of a warp.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    pub role: Role,
    pub shape: Shape,
    pub ty: Type,
}

impl Fragment {
    /// Its rows and columns.
    pub fn size(self) -> [usize; 2] {
        let Shape { m, n, k } = self.shape;
        match self.role {
            Role::A => [m, k],
            Role::B => [k, n],
            Role::C => [m, n],
        }
    }

    pub fn per_register(self) -> usize {
        (32 / self.ty.bits as usize).max(1)
    }

    /// The registers of a lane that hold it. Any more repeat these.
    pub fn registers(self) -> usize {
        self.size().iter().product::<usize>() / 32 / self.per_register()
    }

    /// The row and column of each element in one register of a lane, with the element's place there in bits.
    pub fn elements(self, lane: usize, register: usize) -> impl Iterator<Item = ([usize; 2], u32)> {
        let (Shape { m, k, .. }, each) = (self.shape, self.per_register());
        let (group, member, register) = (lane / 4, lane % 4, register % self.registers());
        (0..each).map(move |index| {
            let along_k = |tile: usize| (4 * tile + member) * each + index;
            let place = match self.role {
                Role::A => [group + 8 * (register % (m / 8)), along_k(register / (m / 8))],
                Role::B => {
                    [along_k(register % (k / each / 4)), group + 8 * (register / (k / each / 4))]
                }
                Role::C => {
                    let number = register * each + index;
                    [
                        group + 8 * (number / 2 % (m / 8)),
                        8 * (number / 2 / (m / 8)) + 2 * member + number % 2,
                    ]
                }
            };
            (place, index as u32 * self.ty.bits)
        })
    }
}
