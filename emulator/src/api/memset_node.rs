//! Reading a memset node.

use cudrive_sys::CUDA_MEMSET_NODE_PARAMS;

use super::Call;
use super::c_values::{Handle, Out};
use crate::machine::{Action, Node, Place, Status, Work, fail};

impl Call {
    pub(super) fn cuGraphMemsetNodeGetParams(
        &mut self,
        Handle(id): Handle,
        params: Out<CUDA_MEMSET_NODE_PARAMS>,
    ) -> Status {
        let Work::Plain(
            _,
            Action::Fill {
                to: Place::Block(address, _) | Place::Mapped(address, _),
                pattern,
                bytes,
                ..
            },
        ) = &self.get::<Node>(id)?.work
        else {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "it is not a memset node"));
        };
        params.set(CUDA_MEMSET_NODE_PARAMS {
            dst: *address,
            pitch: 0,
            value: pattern.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte)),
            elementSize: pattern.len() as u32,
            width: bytes / pattern.len(),
            height: 1,
        })
    }
}
