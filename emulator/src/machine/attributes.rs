//! The attributes of a launch, a kernel node or a stream.

use cudrive_sys::{CUlaunchAttributeID as Name, *};

use super::{Failure, Share, Status, fail};

pub(crate) const MOST_URGENT_PRIORITY: i32 = -5;
pub(crate) const MOST_WINDOW_BYTES: usize = 128 << 20;

/// Only the cluster and the cooperative flag change how a kernel runs. The rest are hints, which are kept
/// to be read back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    pub cluster: Option<[u32; 3]>,
    pub is_cooperative: bool,
    pub priority: i32,
    /// The multiprocessors of the stream's green context.
    pub share: Option<Share>,
    pub scheduling_policy: u32,
    sync_domain: u32,
    sync_domain_map: Option<CUlaunchMemSyncDomainMap>,
    window: Window,
}

/// An access-policy window, without the pointer that would keep it on one thread.
#[derive(Clone, Copy, Default)]
struct Window {
    address: usize,
    bytes: usize,
    hit_ratio: f32,
    hit: u32,
    miss: u32,
}

impl Attributes {
    /// # Safety
    /// The member of `value` that goes with `name` is initialised.
    pub unsafe fn set(&mut self, name: Name, value: &CUlaunchAttributeValue) -> Status {
        let invalid = || fail!(CUDA_ERROR_INVALID_VALUE, "the value of {name:?} is not valid");
        let at_most = |most, number| (number <= most).then_some(number).ok_or_else(invalid);
        // SAFETY: as the caller promises.
        unsafe {
            match name {
                Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                    let size = [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z];
                    self.cluster = Some(size).filter(|&size| size != [0; 3]);
                }
                Name::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
                    self.is_cooperative = value.cooperative != 0
                }
                Name::CU_LAUNCH_ATTRIBUTE_PRIORITY => {
                    self.priority = value.priority.clamp(MOST_URGENT_PRIORITY, 0);
                }
                Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => {
                    self.scheduling_policy = at_most(2, value.clusterSchedulingPolicyPreference.0)?;
                }
                Name::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN => {
                    self.sync_domain = at_most(1, value.memSyncDomain.0)?;
                }
                Name::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP => {
                    self.sync_domain_map = Some(value.memSyncDomainMap);
                }
                Name::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW => {
                    let window = value.accessPolicyWindow;
                    if window.num_bytes > MOST_WINDOW_BYTES
                        || !(0.0..=1.0).contains(&window.hitRatio)
                    {
                        return Err(invalid());
                    }
                    self.window = Window {
                        address: window.base_ptr.addr(),
                        bytes: window.num_bytes,
                        hit_ratio: window.hitRatio,
                        hit: at_most(2, window.hitProp.0)?,
                        miss: at_most(1, window.missProp.0)?,
                    };
                }
                _ => return Err(lacking(name)),
            }
        }
        Ok(())
    }

    pub fn get(&self, name: Name) -> Status<CUlaunchAttributeValue> {
        let mut value = CUlaunchAttributeValue::default();
        match name {
            Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                let [x, y, z] = self.cluster.unwrap_or_default();
                value.clusterDim = CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
            }
            Name::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => value.cooperative = self.is_cooperative.into(),
            Name::CU_LAUNCH_ATTRIBUTE_PRIORITY => value.priority = self.priority,
            Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => {
                value.clusterSchedulingPolicyPreference =
                    CUclusterSchedulingPolicy(self.scheduling_policy);
            }
            Name::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN => {
                value.memSyncDomain = CUlaunchMemSyncDomain(self.sync_domain);
            }
            Name::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP => {
                let usual = CUlaunchMemSyncDomainMap { default_: 0, remote: 1 };
                value.memSyncDomainMap = self.sync_domain_map.unwrap_or(usual);
            }
            Name::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW => {
                value.accessPolicyWindow = CUaccessPolicyWindow {
                    base_ptr: std::ptr::without_provenance_mut(self.window.address),
                    num_bytes: self.window.bytes,
                    hitRatio: self.window.hit_ratio,
                    hitProp: CUaccessProperty(self.window.hit),
                    missProp: CUaccessProperty(self.window.miss),
                };
            }
            _ => return Err(lacking(name)),
        }
        Ok(value)
    }
}

fn lacking(name: Name) -> Failure {
    match name {
        // No node or stream has these.
        Name::CU_LAUNCH_ATTRIBUTE_IGNORE
        | Name::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION => {
            fail!(CUDA_ERROR_INVALID_VALUE, "{name:?} is for launches only")
        }
        _ => fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator does not implement {name:?}"),
    }
}
