//! What the emulator poses as.

use crate::machine;

/// The driver and the devices to pose as.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) version: u32,
    pub(crate) devices: usize,
    pub(crate) pools: bool,
    pub(crate) peers: bool,
    pub(crate) managed_memory: bool,
    pub(crate) virtual_memory: bool,
    pub(crate) memory: usize,
    /// The compute capability, as in `sm_90`.
    pub(crate) architecture: u32,
    pub(crate) multiprocessors: u32,
    /// None until it is set, or read from the environment.
    pub(crate) checks: Option<bool>,
}

impl Config {
    /// The defaults: a CUDA 13.5 driver, and two devices that can be peers, with pools and 4 GiB each.
    pub const fn new() -> Self {
        Self {
            version: cudrive_sys::CUDA_VERSION,
            devices: 2,
            pools: true,
            peers: true,
            managed_memory: true,
            virtual_memory: true,
            memory: 4 << 30,
            architecture: 90,
            multiprocessors: 1,
            checks: None,
        }
    }

    /// Poses as this driver, which lacks the later functions and PTX versions.
    pub fn driver_version(mut self, major: u32, minor: u32) -> Self {
        self.version = major.saturating_mul(1000).saturating_add(minor.saturating_mul(10));
        self
    }

    /// The number of devices. With none, `cuInit` fails as the driver's does.
    pub fn devices(mut self, count: usize) -> Self {
        self.devices = count;
        self
    }

    /// Whether the devices have memory pools.
    pub fn pools(mut self, present: bool) -> Self {
        self.pools = present;
        self
    }

    /// Whether the devices have managed memory.
    pub fn managed_memory(mut self, present: bool) -> Self {
        self.managed_memory = present;
        self
    }

    /// Whether the devices have virtual memory management.
    pub fn virtual_memory(mut self, present: bool) -> Self {
        self.virtual_memory = present;
        self
    }

    /// Whether a device can be given access to another's memory.
    pub fn peers(mut self, possible: bool) -> Self {
        self.peers = possible;
        self
    }

    /// Each device's memory in bytes, which is also the most that can be pinned or managed.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// The devices' compute capability, which is 9.0 by default.
    ///
    /// It limits the PTX targets that load. Clusters need 9.0, and the L2 cache policy needs 8.0. The devices'
    /// other limits stay those of an H100.
    pub fn compute_capability(mut self, major: u32, minor: u32) -> Self {
        self.architecture = major.saturating_mul(10).saturating_add(minor.min(9));
        self
    }

    /// Each device's number of multiprocessors, from 1 to 1024. Cooperative launches and green contexts
    /// depend on it.
    ///
    /// The default is 1, which keeps the grids small that programs size by this number.
    pub fn multiprocessors(mut self, count: u32) -> Self {
        self.multiprocessors = count.clamp(1, 1024);
        self
    }

    /// Whether to look for mistakes inside kernels: races between threads, uses of uninitialised
    /// memory, accesses outside a view or a shared array, and lanes that are absent from a shuffle or
    /// a vote. By default that is done if `CUDRIVE_CHECK` is `all`.
    pub fn check_kernels(mut self, on: bool) -> Self {
        self.checks = Some(on);
        self
    }

    pub(crate) fn checks_kernels(&self) -> bool {
        self.checks == Some(true)
    }

    pub(crate) fn has_cache_policy(&self) -> bool {
        self.architecture >= 80
    }

    pub(crate) fn has_clusters(&self) -> bool {
        self.architecture >= 90
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Sets what the emulator poses as.
///
/// # Panics
/// If it has been installed already, since its symbols and devices are settled then.
pub fn configure(config: Config) {
    let mut state = machine::lock();
    let is_settled = state.is_settled;
    if !is_settled {
        state.config = config;
    }
    drop(state);
    assert!(!is_settled, "configure the emulator before installing it");
}
