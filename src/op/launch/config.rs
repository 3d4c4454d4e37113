//! The shape of a launch.

use std::fmt;

use super::Attributes;

/// A size in up to three dimensions, made from a `u32` or a tuple of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "dim3")]
pub struct Dim3([u32; 3]);

impl Dim3 {
    /// Creates the size `x` by `y` by `z`.
    pub const fn new(x: u32, y: u32, z: u32) -> Self {
        Self([x, y, z])
    }

    /// Returns the sizes in x, y and z.
    pub const fn to_array(self) -> [u32; 3] {
        self.0
    }

    pub(crate) fn volume(self) -> u128 {
        self.0.into_iter().map(u128::from).product()
    }
}

impl From<u32> for Dim3 {
    #[inline]
    fn from(x: u32) -> Self {
        Self::new(x, 1, 1)
    }
}

impl From<(u32,)> for Dim3 {
    #[inline]
    fn from((x,): (u32,)) -> Self {
        Self::new(x, 1, 1)
    }
}

impl From<(u32, u32)> for Dim3 {
    #[inline]
    fn from((x, y): (u32, u32)) -> Self {
        Self::new(x, y, 1)
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    #[inline]
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self::new(x, y, z)
    }
}

impl From<[u32; 3]> for Dim3 {
    #[inline]
    fn from(sizes: [u32; 3]) -> Self {
        Self(sizes)
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.0;
        write!(f, "({x}, {y}, {z})")
    }
}

/// The grid, block, dynamic shared memory and other attributes of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct LaunchConfig {
    grid: Dim3,
    block: Dim3,
    pub(crate) shared_bytes: usize,
    pub(crate) attributes: Attributes,
}

impl LaunchConfig {
    /// Creates a configuration with `grid` blocks of `block` threads each. If any dimension of the
    /// grid is zero, nothing is launched.
    #[inline]
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        let (grid, block) = (grid.into(), block.into());
        Self { grid, block, shared_bytes: 0, attributes: Attributes::default() }
    }

    /// Creates a configuration with at least one thread for each of `len` elements, in blocks of
    /// 256. The kernel must ignore threads beyond `len`.
    #[inline]
    #[doc(alias = "for_num_elems")]
    pub fn for_elements(len: usize) -> Self {
        const BLOCK: u32 = 256;
        // No device has that many blocks, so a launch that saturates is refused.
        Self::new(u32::try_from(len.div_ceil(BLOCK as usize)).unwrap_or(u32::MAX), BLOCK)
    }

    /// Gives each block `bytes` of dynamic shared memory. Beyond 48 KiB the kernel must
    /// [opt in](crate::Kernel::set_max_dynamic_shared_memory).
    #[inline]
    #[doc(alias = "shared_mem_bytes")]
    pub fn shared_memory(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Groups the blocks into clusters of this size, which must divide the grid. Needs compute
    /// capability 9.0.
    #[doc(alias = "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION")]
    pub fn cluster(mut self, blocks: impl Into<Dim3>) -> Self {
        self.attributes.cluster = Some(blocks.into());
        self
    }

    /// Makes all blocks resident at once, so that they can wait for one another. The grid may have
    /// at most [`max_active_blocks`](crate::Kernel::max_active_blocks) blocks for each
    /// multiprocessor.
    #[doc(alias = "cuLaunchCooperativeKernel", alias = "launch_cooperative")]
    pub fn cooperative(mut self, on: bool) -> Self {
        self.attributes.is_cooperative = on;
        self
    }

    /// Lets the kernel start before the previous kernel on the stream has finished. Needs compute
    /// capability 9.0. A graph can get this attribute only through capture.
    ///
    /// The kernel must call `cudaGridDependencySynchronize`. Until that call, the kernel must not:
    /// - read what earlier work writes;
    /// - write any buffer that was allocated after the earlier work was enqueued, because a new
    ///   buffer can reuse the memory of a dropped buffer that the earlier kernel is still using;
    /// - write an older buffer that earlier work uses.
    #[doc(alias = "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", alias = "PDL")]
    pub fn programmatic_dependency(mut self, on: bool) -> Self {
        self.attributes.overlaps_previous = on;
        self
    }

    /// Overrides the stream's [priority](crate::StreamOptions::priority) for this launch, also in a
    /// graph.
    #[doc(alias = "CU_LAUNCH_ATTRIBUTE_PRIORITY")]
    pub fn priority(mut self, priority: i32) -> Self {
        self.attributes.priority = Some(priority);
        self
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        let [x, y, z] = self.grid.0;
        x == 0 || y == 0 || z == 0
    }

    /// Returns the dynamic shared memory, saturated at `i32::MAX`. No device has that much, so the
    /// driver refuses a launch that saturates.
    #[inline]
    pub(crate) fn raw_shared_bytes(&self) -> u32 {
        i32::try_from(self.shared_bytes).unwrap_or(i32::MAX).unsigned_abs()
    }

    /// Returns the bytes of [dynamic shared memory](Self::shared_memory) for each block.
    pub fn get_shared_memory(&self) -> usize {
        self.shared_bytes
    }

    /// Returns the [cluster size](Self::cluster), if one was set.
    pub fn get_cluster(&self) -> Option<Dim3> {
        self.attributes.cluster
    }

    /// Returns whether the launch is [cooperative](Self::cooperative).
    pub fn get_cooperative(&self) -> bool {
        self.attributes.is_cooperative
    }

    /// Returns whether the launch has a [programmatic dependency](Self::programmatic_dependency).
    pub fn get_programmatic_dependency(&self) -> bool {
        self.attributes.overlaps_previous
    }

    /// Returns the [priority](Self::priority), if one was set.
    pub fn get_priority(&self) -> Option<i32> {
        self.attributes.priority
    }

    /// Returns the size of the grid, in blocks.
    #[inline]
    pub fn grid(&self) -> Dim3 {
        self.grid
    }

    /// Returns the size of each block, in threads.
    #[inline]
    pub fn block(&self) -> Dim3 {
        self.block
    }
}
