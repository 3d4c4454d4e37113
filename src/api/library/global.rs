//! A library's variables.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Library, names};
use crate::alloc::{Buffer, Region};
use crate::driver::{call, process};
use crate::{DeviceView, Error, ErrorKind, Result};

/// A `__device__`, `__constant__` or `__managed__` variable, as elements of `T`. A variable works
/// like any other buffer, and keeps its library loaded.
///
/// cudrive does not see the access when a kernel refers to the variable by name. Keep such launches
/// and the variable's other uses on one stream, or launch inside
/// [`with_ptrs`](crate::Stream::with_ptrs).
#[doc(alias = "get_global")]
pub struct Global<T> {
    buffer: Buffer,
    library: Library,
    len: usize,
    element: PhantomData<T>,
}

impl Library {
    /// Returns the variable called `name`, in the library's context.
    ///
    /// The variable's size must be a multiple of the size of `T`: ask for `[f32; 4]` to be sure of
    /// four floats. [`image`](Self::image) lists the variables.
    ///
    /// Calls [`cuLibraryGetManaged`](crate::sys::Driver::cuLibraryGetManaged), and then
    /// [`cuLibraryGetGlobal`](crate::sys::Driver::cuLibraryGetGlobal) if the variable is not
    /// managed.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the library has no such variable. Also fails if
    /// the variable cannot be viewed as elements of `T`.
    #[doc(alias = "cuLibraryGetGlobal", alias = "cuLibraryGetManaged")]
    pub fn global<T: Pod>(&self, name: &str) -> Result<Global<T>> {
        process::check_usable()?;
        let key = self.resolve(name);
        let cached = self.shared.globals.lock().get(key).cloned();
        let buffer = match cached {
            Some(buffer) => buffer,
            None => {
                let found = Buffer::from(self.find_global(name)?);
                let mut globals = self.shared.globals.lock();
                globals.entry(key.to_owned()).or_insert_with(|| found.clone()).clone()
            }
        };
        let elements =
            DeviceView::<u8>::whole(&buffer, &self.context, buffer.range().len()).cast::<T>();
        let explain = |error: Error| error.prefix(format_args!("cannot use the variable {name:?}"));
        let len = elements.map_err(explain)?.len();
        Ok(Global { buffer, library: self.clone(), len, element: PhantomData })
    }

    fn find_global(&self, name: &str) -> Result<Region> {
        let cu = self.context.raw_context().enter()?;
        let (mut address, mut bytes) = (0, 0);
        let is_missing = |kind| {
            matches!(kind, ErrorKind::NotFound | ErrorKind::InvalidInput | ErrorKind::Unsupported)
        };
        // SAFETY: the library is live, the name is terminated, and both pointers are to live integers.
        let found = self.symbol(name).and_then(|symbol| unsafe {
            let (library, symbol) = (self.as_raw(), symbol.as_ptr());
            match call!(cu, cuLibraryGetManaged(&mut address, &mut bytes, library, symbol)) {
                Err(error) if is_missing(error.kind()) => {
                    call!(cu, cuLibraryGetGlobal(&mut address, &mut bytes, library, symbol))
                }
                result => result,
            }
        });
        found.map_err(|error| {
            if !is_missing(error.kind()) {
                return error;
            }
            let globals = self.image().and_then(|image| image.globals().ok()).unwrap_or_default();
            let names: Vec<_> = globals.iter().map(|global| global.name().to_owned()).collect();
            let advice = names::advice(name, &names);
            self.explain_missing(error.with_kind(ErrorKind::NotFound))
                .prefix(format_args!("the library has no variable {name:?}: {advice}"))
        })?;
        let owner = self.shared.loaded.clone();
        // SAFETY: the variable is this context's memory for as long as the library is loaded.
        Ok(unsafe {
            Region::foreign(self.context.raw_context(), address, bytes, None, Some(owner))
        })
    }
}

impl<T> Global<T> {
    /// Returns the context that the variable is in.
    pub fn context(&self) -> &crate::Context {
        self.library.context()
    }

    /// Returns the library that defines the variable.
    pub fn library(&self) -> &Library {
        &self.library
    }
}

buffer_type!(Global);
