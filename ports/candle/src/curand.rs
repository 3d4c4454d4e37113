//! Random numbers by cuRAND.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudrive::Stream;
use cudrive::sys::CUstream;

use self::result::CurandError;
use crate::driver::{CudaStream, DevicePtrMut};

/// The error type.
pub mod result {
    library_error!(CurandError, "cuRAND");
}

type RawGenerator = *mut c_void;
const CURAND_RNG_PSEUDO_DEFAULT: u32 = 100;

functions! {
    curand from [if cfg!(windows) { "curand64_10.dll" } else { "libcurand.so.10" }];
    fn curandCreateGenerator(*mut RawGenerator, u32);
    fn curandDestroyGenerator(RawGenerator);
    fn curandSetStream(RawGenerator, CUstream);
    fn curandSetPseudoRandomGeneratorSeed(RawGenerator, u64);
    fn curandGenerateUniform(RawGenerator, u64, usize);
    fn curandGenerateUniformDouble(RawGenerator, u64, usize);
    fn curandGenerateNormal(RawGenerator, u64, usize, f32, f32);
    fn curandGenerateNormalDouble(RawGenerator, u64, usize, f64, f64);
}

/// A generator on one stream.
pub struct CudaRng {
    raw: RawGenerator,
    functions: &'static Functions,
    stream: Stream,
}

impl CudaRng {
    /// Creates a generator whose work goes to `stream`.
    pub fn new(seed: u64, stream: Arc<CudaStream>) -> Result<Self, CurandError> {
        let (functions, stream) = (curand().map_err(CurandError::Unusable)?, stream.as_cudrive()?);
        let (_current, mut raw) = (stream.context().enter()?, std::ptr::null_mut());
        // SAFETY: the context is current, and the result keeps the stream.
        unsafe {
            CurandError::check((functions.curandCreateGenerator)(
                &mut raw,
                CURAND_RNG_PSEUDO_DEFAULT,
            ))?;
            let rng = Self { raw, functions, stream: stream.clone() };
            CurandError::check((functions.curandSetPseudoRandomGeneratorSeed)(raw, seed))?;
            CurandError::check((functions.curandSetStream)(raw, stream.as_raw())).map(|()| rng)
        }
    }

    /// Fills `destination` with numbers in (0, 1].
    pub fn fill_with_uniform<T: Real, Dst: DevicePtrMut<T>>(
        &self,
        destination: &mut Dst,
    ) -> Result<(), CurandError> {
        // SAFETY: the generator is live, and the buffer has that many elements of this type.
        self.fill(destination, |start, len| unsafe { T::uniform(self)(self.raw, start, len) })
    }

    /// Fills `destination`, whose length is even, with normally distributed numbers.
    pub fn fill_with_normal<T: Real, Dst: DevicePtrMut<T>>(
        &self,
        destination: &mut Dst,
        mean: T,
        deviation: T,
    ) -> Result<(), CurandError> {
        // SAFETY: the generator is live, and the buffer has that many elements of this type.
        self.fill(destination, |start, len| unsafe {
            T::normal(self)(self.raw, start, len, mean, deviation)
        })
    }

    fn fill<T>(
        &self,
        destination: &impl DevicePtrMut<T>,
        generate: impl FnOnce(u64, usize) -> u32,
    ) -> Result<(), CurandError> {
        // cuRAND allocates on first use, so a step must not capture it as it would a `with_ptrs`.
        let guard = self.stream.declare(destination.as_view().as_bytes().shared_mut())?;
        let _current = self.stream.context().enter()?;
        CurandError::check(generate(guard.ptrs().as_raw(), destination.len()))
    }
}

impl Drop for CudaRng {
    fn drop(&mut self) {
        if let Ok(_current) = self.stream.context().enter() {
            // SAFETY: the generator is live.
            unsafe { (self.functions.curandDestroyGenerator)(self.raw) };
        }
    }
}

impl fmt::Debug for CudaRng {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaRng").field("stream", &self.stream).finish_non_exhaustive()
    }
}

use self::sealed::Real;

mod sealed {
    use super::{CudaRng, RawGenerator};

    /// `f32` or `f64`, with cuRAND's functions for it.
    pub trait Real: Sized {
        fn uniform(rng: &CudaRng) -> unsafe extern "system" fn(RawGenerator, u64, usize) -> u32;
        fn normal(
            rng: &CudaRng,
        ) -> unsafe extern "system" fn(RawGenerator, u64, usize, Self, Self) -> u32;
    }

    macro_rules! real {
        ($ty:ty, $uniform:ident, $normal:ident) => {
            impl Real for $ty {
                fn uniform(
                    rng: &CudaRng,
                ) -> unsafe extern "system" fn(RawGenerator, u64, usize) -> u32 {
                    rng.functions.$uniform
                }

                fn normal(
                    rng: &CudaRng,
                ) -> unsafe extern "system" fn(RawGenerator, u64, usize, Self, Self) -> u32 {
                    rng.functions.$normal
                }
            }
        };
    }

    real!(f32, curandGenerateUniform, curandGenerateNormal);
    real!(f64, curandGenerateUniformDouble, curandGenerateNormalDouble);
}
