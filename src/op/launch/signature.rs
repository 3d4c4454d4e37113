//! A kernel's name, handles and parameters.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::{Mutex, Result};
use crate::driver::{Raw, call, failure, out};
use crate::image::{Param, ParamKind, ParamList};
use crate::sys::{CUfunc_st, CUfunction, CUkern_st, CUkernel, CUresult, Driver, Function};

/// What was looked up once about a kernel. It does not keep the library loaded.
pub(crate) struct Signature {
    pub name: String,
    /// Null for a borrowed function.
    pub raw: Raw<CUkern_st>,
    /// Launching through this, the kernel's form in its library's context, is faster.
    pub function: Raw<CUfunc_st>,
    pub params: Result<ParamList>,
    /// Its `.reqntid` in its own context. Finding that takes a search of the image, so it is kept.
    pub required_block: OnceLock<Option<[u32; 3]>>,
    /// The same in every run of the program.
    pub name_hash: u64,
    pub settings: Settings,
}

/// What has been set on a kernel. A graph that was made with other settings would not see these.
#[derive(Default)]
pub(crate) struct Settings {
    /// By attribute, and with none the cache configuration.
    values: Mutex<BTreeMap<Option<u32>, i64>>,
    hash: AtomicU64,
}

impl Settings {
    pub fn has(&self, key: Option<u32>, value: i64) -> bool {
        self.values.lock().get(&key) == Some(&value)
    }

    pub fn set(&self, key: Option<u32>, value: i64) {
        let mut values = self.values.lock();
        values.insert(key, value);
        self.hash.store(hash_of(&*values), Ordering::Relaxed);
    }

    #[inline]
    pub fn hash(&self) -> u64 {
        self.hash.load(Ordering::Relaxed)
    }
}

fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Signature {
    pub fn new(
        name: String,
        raw: CUkernel,
        function: CUfunction,
        params: Result<ParamList>,
    ) -> Self {
        let name_hash = hash_of(&name);
        let (raw, function) = (Raw(raw), Raw(function));
        let (required_block, settings) = Default::default();
        Self { name, raw, function, params, required_block, name_hash, settings }
    }

    /// The parameters, without finding out which are written.
    #[inline]
    pub fn layout(&self) -> Option<&[Param]> {
        self.params.as_ref().ok().map(|params| &params.layout[..])
    }

    /// As [`Param::is_written`]. The first call reads the kernel's PTX.
    #[inline]
    pub fn is_written(&self, index: usize) -> Option<bool> {
        self.params.as_ref().ok()?.traced().get(index)?.is_written()
    }

    /// What the driver tells of another library's function, whose name needs CUDA 12.3.
    ///
    /// # Safety
    /// `function` is live, and its context is current.
    pub unsafe fn of_function(cu: &Driver, function: CUfunction) -> Result<Self> {
        // SAFETY: as the caller promises. The pointers are to live values, and the name is terminated.
        unsafe {
            let name: *const c_char = out(|name| call!(cu, cuFuncGetName(name, function)))?;
            let params = probe_params(Function::cuFuncGetParamInfo, |index, offset, size| {
                cu.cuFuncGetParamInfo(function, index, offset, size)
            });
            let name = CStr::from_ptr(name).to_string_lossy().into_owned();
            Ok(Self::new(name, std::ptr::null_mut(), function, params.map(ParamList::new)))
        }
    }
}

/// Asks `function` for each parameter's offset and size, until the list ends.
pub(crate) fn probe_params(
    function: Function,
    ask: impl Fn(usize, &mut usize, &mut usize) -> CUresult,
) -> Result<Vec<Param>> {
    let mut params = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        match ask(params.len(), &mut offset, &mut size) {
            CUresult::CUDA_SUCCESS => {
                params.push(Param::new(offset, size, ParamKind::Unknown, true))
            }
            CUresult::CUDA_ERROR_INVALID_VALUE => return Ok(params),
            code => return Err(failure(code, function)),
        }
    }
}
