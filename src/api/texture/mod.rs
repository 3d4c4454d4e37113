//! CUDA arrays, and the textures and surfaces through which kernels access them.
//!
//! | Type | Purpose |
//! |---|---|
//! | [`Array`] | Device memory in one to three dimensions, in the GPU's own layout |
//! | [`Texel`] | The element types that an array or a texture can hold |
//! | [`Texture`] | A kernel argument that reads an array or a buffer |
//! | [`TextureOptions`], [`AddressMode`] | How a texture samples its array |
//! | [`Surface`] | A kernel argument that reads and writes an array |
//!
//! Start with [`Context::alloc_array`](crate::Context::alloc_array), and fill the array with
//! [`Stream::copy_to_array`](crate::Stream::copy_to_array). Then call [`Array::create_texture`] or
//! [`Array::create_surface`], and pass a reference to the result to a kernel. To read an ordinary
//! buffer through a texture, use [`Context::create_texture`](crate::Context::create_texture).
//!
//! Textures and surfaces keep their memory alive, and cudrive orders their accesses across streams
//! as it does for buffers. See also the manual's [memory page](crate::manual::memory).

mod array;
mod limits;
mod object;
mod sampling;
mod texel;

pub use self::array::Array;
pub use self::object::{Surface, Texture};
pub use self::sampling::{AddressMode, TextureOptions};
pub use self::texel::Texel;
