//! What a launch can have beyond its shape, in the form that the driver takes.

use super::{Dim3, LaunchConfig};
use crate::sys::{
    CUlaunchAttribute, CUlaunchAttributeID as Id, CUlaunchAttributeValue, CUlaunchConfig, CUstream,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Attributes {
    pub cluster: Option<Dim3>,
    pub priority: Option<i32>,
    pub is_cooperative: bool,
    pub overlaps_previous: bool,
}

impl Attributes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Those that are set.
    pub fn to_raw(self) -> impl Iterator<Item = CUlaunchAttribute> {
        let entry = |id, set: &dyn Fn(&mut CUlaunchAttributeValue)| {
            let mut attribute = CUlaunchAttribute { id, ..Default::default() };
            set(&mut attribute.value);
            attribute
        };
        let cluster = |size: Dim3| {
            let [x, y, z] = size.to_array();
            let size = crate::sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
            entry(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &|value| value.clusterDim = size)
        };
        let overlap = || {
            entry(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &|value| {
                value.programmaticStreamSerializationAllowed = 1
            })
        };
        let priority = |level| entry(Id::CU_LAUNCH_ATTRIBUTE_PRIORITY, &|to| to.priority = level);
        let together = || entry(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|to| to.cooperative = 1);
        let flags = [self.is_cooperative.then(together), self.overlaps_previous.then(overlap)];
        [self.cluster.map(cluster), self.priority.map(priority)].into_iter().chain(flags).flatten()
    }
}

impl LaunchConfig {
    /// Gives `action` the driver's form of it, which points to the stack.
    #[inline(never)]
    pub(crate) fn with_raw<R>(
        self,
        stream: CUstream,
        action: impl FnOnce(&CUlaunchConfig) -> R,
    ) -> R {
        let mut attributes = [CUlaunchAttribute::default(); 4];
        let slots = attributes.iter_mut().zip(self.attributes.to_raw());
        let count = slots.map(|(slot, one)| *slot = one).count();
        let ([gx, gy, gz], [bx, by, bz]) = (self.grid().to_array(), self.block().to_array());
        action(&CUlaunchConfig {
            gridDimX: gx,
            gridDimY: gy,
            gridDimZ: gz,
            blockDimX: bx,
            blockDimY: by,
            blockDimZ: bz,
            sharedMemBytes: self.raw_shared_bytes(),
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        })
    }
}
