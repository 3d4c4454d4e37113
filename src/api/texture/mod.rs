//! Arrays, and the textures and surfaces through which kernels reach them.

mod array;
mod limits;
mod object;
mod sampling;
mod texel;

pub use self::array::Array;
pub use self::object::{Surface, Texture};
pub use self::sampling::{AddressMode, TextureOptions};
pub use self::texel::Texel;
