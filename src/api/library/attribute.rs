//! A kernel's properties and settings.

use std::ffi::c_int;

use crate::driver::{call, out};
use crate::sync::Cut;
use crate::sys::{CUfunc_cache, CUfunction_attribute, Driver};
use crate::{DeviceAttribute, Kernel, Result};

open_enum! {
    /// A property that [`Kernel::attribute`] reads. Some properties can also be
    /// [set](Kernel::set_attribute).
    #[doc(alias = "CUfunction_attribute")]
    KernelAttribute(CUfunction_attribute) {
        /// The maximum number of threads in a block. The kernel's registers or launch bounds may
        /// lower this limit.
        MAX_THREADS_PER_BLOCK = CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        /// The bytes of shared memory that the kernel declares.
        STATIC_SHARED_MEMORY = CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        /// The bytes of constant memory that the kernel needs.
        CONSTANT_MEMORY = CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES,
        /// The bytes of local memory for each thread.
        LOCAL_MEMORY = CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
        /// The number of registers for each thread.
        REGISTERS = CU_FUNC_ATTRIBUTE_NUM_REGS,
        /// The target architecture of the kernel's PTX, such as 75.
        PTX_VERSION = CU_FUNC_ATTRIBUTE_PTX_VERSION,
        /// The target architecture of the kernel's machine code, such as 90.
        BINARY_VERSION = CU_FUNC_ATTRIBUTE_BINARY_VERSION,
        /// Whether the kernel was compiled to cache global loads at all levels.
        CACHE_MODE_CA = CU_FUNC_ATTRIBUTE_CACHE_MODE_CA,
        /// The maximum bytes of dynamic shared memory that a launch may request. Can be set.
        MAX_DYNAMIC_SHARED_MEMORY = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        /// The percentage of the L1 cache to use as shared memory, or -1 for no preference. Can be
        /// set.
        PREFERRED_SHARED_MEMORY_CARVEOUT = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
        /// Whether a launch must specify a cluster size.
        CLUSTER_SIZE_MUST_BE_SET = CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
        /// The required cluster size in x, or 0 for any. Can be set, unless the code fixes the
        /// size.
        REQUIRED_CLUSTER_WIDTH = CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        /// The required cluster size in y, or 0 for any. Can be set, unless the code fixes the
        /// size.
        REQUIRED_CLUSTER_HEIGHT = CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        /// The required cluster size in z, or 0 for any. Can be set, unless the code fixes the
        /// size.
        REQUIRED_CLUSTER_DEPTH = CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
        /// Whether clusters may have more than 8 blocks. Can be set.
        NON_PORTABLE_CLUSTER_SIZE_ALLOWED = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
        /// How a cluster's blocks are scheduled: 0 for the default, 1 to spread them, 2 to balance
        /// the load. Can be set.
        CLUSTER_SCHEDULING_POLICY = CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
        /// Whether device code can update the kernel's graph nodes. Needs a driver newer than CUDA
        /// 13.0.
        DEVICE_NODE_UPDATE_SUPPORTED = CU_FUNC_ATTRIBUTE_DEVICE_NODE_UPDATE_SUPPORTED,
        /// Which amounts of shared memory the kernel may use. Needs a driver newer than CUDA 13.0.
        SHARED_MEMORY_MODE = CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE,
    }
}

/// The preferred split of on-chip memory between the L1 cache and shared memory. The driver may
/// ignore the preference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUfunc_cache")]
pub enum CacheConfig {
    /// The driver chooses.
    #[default]
    NoPreference,
    /// More shared memory.
    PreferShared,
    /// More L1 cache.
    PreferL1,
    /// Equal amounts of L1 cache and shared memory.
    PreferEqual,
}

/// # Attributes
///
/// These methods apply to the kernel in its library's context. A setting affects all clones of the
/// kernel.
impl Kernel {
    /// Returns the value of an attribute.
    ///
    /// Calls [`cuFuncGetAttribute`](crate::sys::Driver::cuFuncGetAttribute).
    #[doc(alias = "cuFuncGetAttribute", alias = "cuKernelGetAttribute", alias = "get_attribute")]
    pub fn attribute(&self, attribute: KernelAttribute) -> Result<i32> {
        let cu = self.context().raw_context().enter()?;
        let (function, name) = (self.as_raw_function(), self.name());
        // SAFETY: the function is live, and the pointer is to a live integer.
        out(|value| unsafe { call!(cu, cuFuncGetAttribute(value, attribute.0, function)) })
            .map_err(|error| error.prefix(format_args!("cannot read {attribute:?} of {name:?}")))
    }

    /// Sets an attribute. Only some attributes can be set.
    ///
    /// Calls [`cuFuncSetAttribute`](crate::sys::Driver::cuFuncSetAttribute).
    #[doc(alias = "cuFuncSetAttribute", alias = "cuKernelSetAttribute")]
    pub fn set_attribute(&self, attribute: KernelAttribute, value: i32) -> Result<()> {
        let (function, name) = (self.as_raw_function(), self.name());
        // SAFETY: the function is live.
        let set =
            |cu: &Driver| unsafe { call!(cu, cuFuncSetAttribute(function, attribute.0, value)) };
        self.change(Some(attribute.as_raw()), value.into(), &set).map_err(|error| {
            error.prefix(format_args!("cannot set {attribute:?} of {name:?} to {value}"))
        })
    }

    /// A step's earlier launches get the old value, and its later ones get graphs that were made with the new one.
    fn change(
        &self,
        key: Option<u32>,
        value: i64,
        set: &dyn Fn(&Driver) -> Result<()>,
    ) -> Result<()> {
        let (cu, settings) = (self.context().raw_context().enter()?, &self.signature.settings);
        if !settings.has(key, value) {
            self.context().0.flush_steps(Cut::Other);
        }
        set(&cu).map(|()| settings.set(key, value))
    }

    /// Lets launches request up to `bytes` of dynamic shared memory. By default, a block gets at
    /// most 48 KiB of shared memory in total.
    pub fn set_max_dynamic_shared_memory(&self, bytes: usize) -> Result<()> {
        let value = c_int::try_from(bytes).unwrap_or(c_int::MAX);
        self.set_attribute(KernelAttribute::MAX_DYNAMIC_SHARED_MEMORY, value).map_err(|error| {
            let limit = DeviceAttribute::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
            let Ok(limit) = self.context().device().attribute(limit) else { return error };
            error.prefix(format_args!("a block can have {limit} bytes of shared memory"))
        })
    }

    /// Sets the preferred split between the L1 cache and shared memory.
    ///
    /// Calls [`cuFuncSetCacheConfig`](crate::sys::Driver::cuFuncSetCacheConfig).
    #[doc(alias = "cuFuncSetCacheConfig", alias = "cuKernelSetCacheConfig")]
    pub fn set_cache_config(&self, config: CacheConfig) -> Result<()> {
        let (function, config) = (self.as_raw_function(), config.as_raw());
        // SAFETY: the function is live.
        self.change(None, config.0.into(), &|cu| unsafe {
            call!(cu, cuFuncSetCacheConfig(function, config))
        })
    }
}

impl CacheConfig {
    pub(crate) fn as_raw(self) -> CUfunc_cache {
        match self {
            Self::NoPreference => CUfunc_cache::CU_FUNC_CACHE_PREFER_NONE,
            Self::PreferShared => CUfunc_cache::CU_FUNC_CACHE_PREFER_SHARED,
            Self::PreferL1 => CUfunc_cache::CU_FUNC_CACHE_PREFER_L1,
            Self::PreferEqual => CUfunc_cache::CU_FUNC_CACHE_PREFER_EQUAL,
        }
    }
}
