//! Reading and setting the attributes of launches, kernel nodes and streams.

use std::ffi::c_int;

use cudrive_sys::{CUlaunchAttributeID as Name, *};

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{
    Action, Attributes, Id, LoadedFunction, Node, Share, Status, Stream, Work, fail,
};

const PORTABLE_CLUSTER_BLOCKS: u64 = 8;
const MOST_CLUSTER_BLOCKS: u64 = 16;

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

/// Lays the attributes of `config` over `attributes`. Tells whether they allow a programmatic dependency.
///
/// # Safety
/// `config` has as many attributes as it says.
pub(super) unsafe fn read_config(
    config: &CUlaunchConfig,
    attributes: &mut Attributes,
) -> Status<bool> {
    let mut is_programmatic = false;
    for index in 0..config.numAttrs as usize {
        // SAFETY: as the caller promises, and each attribute's name tells which member is in use.
        unsafe {
            let CUlaunchAttribute { id, value, .. } =
                required(config.attrs.as_ref()).map(|_| &*config.attrs.add(index))?;
            match *id {
                Name::CU_LAUNCH_ATTRIBUTE_IGNORE => {}
                Name::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION => {
                    is_programmatic = value.programmaticStreamSerializationAllowed != 0;
                }
                name => attributes.set(name, value)?,
            }
        }
    }
    Ok(is_programmatic)
}

fn check_is_for_streams(name: Name) -> Status {
    match name {
        Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        | Name::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        | Name::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
            Err(fail!(CUDA_ERROR_INVALID_VALUE, "a stream has no {name:?}"))
        }
        _ => Ok(()),
    }
}

impl Call {
    /// Checks that the device can run the kernel of `action` with its cluster, and cooperatively if asked.
    pub(super) fn check_attributes(&mut self, action: &Action) -> Status {
        let Action::Kernel { launch, function, attributes, .. } = action else { return Ok(()) };
        match self.checked_cluster(*function, attributes.cluster)? {
            Some(cluster)
                if (0..3).any(|axis| !launch.grid[axis].is_multiple_of(cluster[axis])) =>
            {
                return Err(fail!(
                    CUDA_ERROR_INVALID_CLUSTER_SIZE,
                    "the cluster {cluster:?} does not divide the grid {:?}",
                    launch.grid
                ));
            }
            _ => {}
        }
        if attributes.is_cooperative {
            let most = self.blocks_at_once(
                *function,
                launch.block,
                launch.dynamic_shared_bytes,
                attributes.share,
            )?;
            if volume(launch.grid) > most {
                return Err(fail!(
                    CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
                    "only {most} blocks can be resident at once"
                ));
            }
        }
        Ok(())
    }

    /// The cluster that `function` runs with when a launch asks for `wanted`.
    fn checked_cluster(
        &mut self,
        function: Id,
        wanted: Option<[u32; 3]>,
    ) -> Status<Option<[u32; 3]>> {
        let most = self.most_cluster_blocks(function)?;
        let code = self.code_of(function)?;
        let obstacle = match (wanted.or(code.required_cluster), code.required_cluster) {
            (None, _) if code.needs_cluster => "the kernel needs a cluster".to_owned(),
            (None, _) => return Ok(None),
            (Some(size), Some(required)) if size != required => {
                format!("the kernel requires the cluster {required:?}")
            }
            (Some(size), _) if (1..=most).contains(&volume(size)) => return Ok(Some(size)),
            (Some(size), _) => format!("the cluster {size:?} is empty or exceeds {most} blocks"),
        };
        Err(fail!(CUDA_ERROR_INVALID_CLUSTER_SIZE, "{obstacle}"))
    }

    fn most_cluster_blocks(&mut self, function: Id) -> Status<u64> {
        let allows_large = self.get::<LoadedFunction>(function)?.allows_large_clusters;
        Ok(match allows_large {
            _ if !self.config.has_clusters() => 0,
            true => MOST_CLUSTER_BLOCKS,
            false => PORTABLE_CLUSTER_BLOCKS,
        })
    }

    fn blocks_at_once(
        &mut self,
        function: Id,
        block: [u32; 3],
        shared_bytes: usize,
        share: Option<Share>,
    ) -> Status<u64> {
        let threads = required(Some(volume(block) as usize).filter(|&threads| threads > 0))?;
        let each = self.resident_blocks(function, threads, shared_bytes)?;
        Ok(each as u64 * u64::from(share.unwrap_or(self.whole_device()).count))
    }

    pub(super) unsafe fn cuOccupancyMaxActiveClusters(
        &mut self,
        clusters: Out<c_int>,
        Handle(function): Handle,
        config: Option<&CUlaunchConfig>,
    ) -> Status {
        let (config, mut attributes) = (required(config)?, Attributes::default());
        // SAFETY: the caller gives that many attributes.
        unsafe { read_config(config, &mut attributes) }?;
        let function = self.loaded(function)?;
        let cluster = self.checked_cluster(function, attributes.cluster)?;
        let cluster =
            cluster.ok_or_else(|| fail!(CUDA_ERROR_INVALID_CLUSTER_SIZE, "no cluster is given"))?;
        let block = [config.blockDimX, config.blockDimY, config.blockDimZ];
        let blocks = self.blocks_at_once(function, block, config.sharedMemBytes as usize, None)?;
        // Any cluster that passes the checks runs, however few multiprocessors the device poses with.
        clusters.set((blocks / volume(cluster)).max(blocks.min(1)) as c_int)
    }

    pub(super) fn cuOccupancyMaxPotentialClusterSize(
        &mut self,
        blocks: Out<c_int>,
        Handle(function): Handle,
        config: Option<&CUlaunchConfig>,
    ) -> Status {
        required(config)?;
        let function = self.loaded(function)?;
        let most = self.most_cluster_blocks(function)?;
        blocks.set(self.code_of(function)?.required_cluster.map_or(most, volume) as c_int)
    }

    fn kernel_of_node(&mut self, node: Id) -> Status<&mut Action> {
        match &mut self.get::<Node>(node)?.work {
            Work::Plain(_, action @ Action::Kernel { .. }) => Ok(action),
            _ => Err(fail!(CUDA_ERROR_INVALID_VALUE, "it is not a kernel node")),
        }
    }

    pub(super) fn cuGraphKernelNodeGetAttribute(
        &mut self,
        Handle(node): Handle,
        name: Name,
        value: Out<CUlaunchAttributeValue>,
    ) -> Status {
        let attributes = required(self.kernel_of_node(node)?.attributes_mut())?;
        value.set(match name {
            // The emulator lacks these two, so no node has them set.
            Name::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
            | Name::CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
                CUlaunchAttributeValue::default()
            }
            _ => attributes
                .get(name)
                .map_err(|_| fail!(CUDA_ERROR_INVALID_VALUE, "a node has no {name:?}"))?,
        })
    }

    pub(super) unsafe fn cuGraphKernelNodeSetAttribute(
        &mut self,
        Handle(node): Handle,
        name: Name,
        value: Option<&CUlaunchAttributeValue>,
    ) -> Status {
        let mut changed = self.kernel_of_node(node)?.clone();
        // SAFETY: the caller gives the member that goes with the name.
        unsafe { required(changed.attributes_mut())?.set(name, required(value)?) }?;
        self.check_attributes(&changed)?;
        *self.kernel_of_node(node)? = changed;
        Ok(())
    }

    pub(super) fn cuStreamGetAttribute(
        &mut self,
        stream: CUstream,
        name: Name,
        value: Out<CUlaunchAttributeValue>,
    ) -> Status {
        check_is_for_streams(name)?;
        let id = self.stream(stream)?;
        value.set(self.streams[&id].attributes.get(name)?)
    }

    pub(super) unsafe fn cuStreamSetAttribute(
        &mut self,
        stream: CUstream,
        name: Name,
        value: Option<&CUlaunchAttributeValue>,
    ) -> Status {
        check_is_for_streams(name)?;
        let id = self.stream(stream)?;
        // SAFETY: the caller gives the member that goes with the name.
        unsafe { self.get::<Stream>(id)?.attributes.set(name, required(value)?) }
    }
}
