//! Registering and mapping OpenGL's objects. Each mapping has a new address, so that a stale one is noticed.

use std::ffi::c_uint;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{Action, CURRENT_OPENGL, Id, Image, Resource, Status, fail};

fn current_opengl() -> Status<(Id, usize)> {
    CURRENT_OPENGL.get().ok_or_else(|| fail!(CUDA_ERROR_INVALID_GRAPHICS_CONTEXT))
}

impl Call {
    pub(super) fn cuGLGetDevices_v2(
        &mut self,
        count: Out<c_uint>,
        devices: Out<CUdevice>,
        room: c_uint,
        _list: CUGLDeviceList,
    ) -> Status {
        let (_, device) = current_opengl()?;
        if device >= self.config.devices {
            return Err(fail!(CUDA_ERROR_NO_DEVICE));
        } else if room > 0 {
            devices.set(device as CUdevice)?;
        }
        count.set(1)
    }

    fn register(
        &mut self,
        resource: Out<CUgraphicsResource>,
        name: c_uint,
        is_image: bool,
    ) -> Status {
        let (context, (opengl, device)) = (self.current()?, current_opengl()?);
        self.check_capture_modes()?;
        let objects = self.graphics.opengl.get(&opengl).map_or(&[][..], Vec::as_slice);
        let object = objects.get((name as usize).wrapping_sub(1));
        let object =
            object.filter(|object| object.image.is_some() == is_image && device == context.device);
        let object = object.cloned().ok_or_else(|| fail!(CUDA_ERROR_INVALID_HANDLE))?;
        resource.set_handle(self.graphics.resources.add(Resource { context, object, mapped: None }))
    }

    pub(super) fn cuGraphicsGLRegisterBuffer(
        &mut self,
        resource: Out<CUgraphicsResource>,
        name: c_uint,
        _flags: c_uint,
    ) -> Status {
        self.register(resource, name, false)
    }

    pub(super) fn cuGraphicsGLRegisterImage(
        &mut self,
        resource: Out<CUgraphicsResource>,
        name: c_uint,
        _target: c_uint,
        _flags: c_uint,
    ) -> Status {
        self.register(resource, name, true)
    }

    pub(super) fn cuGraphicsUnregisterResource(&mut self, Handle(id): Handle) -> Status {
        current_opengl()?;
        self.check_capture_modes()?;
        let Some((address, image)) = self.take::<Resource>(id)?.mapped else { return Ok(()) };
        image.inspect(|image| _ = self.graphics.images.remove(image));
        self.cuMemFree_v2(address)
    }

    /// The resource and the stream of a call that maps or unmaps.
    fn only_resource(
        &mut self,
        count: c_uint,
        resource: Option<&mut CUgraphicsResource>,
        stream: CUstream,
    ) -> Status<(Id, Id)> {
        let stream = self.stream_for_work(stream)?;
        self.check_not_captured(stream)?;
        current_opengl()?;
        if count != 1 {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator takes one resource at a time"
            ));
        }
        Ok((required(resource)?.addr(), stream))
    }

    pub(super) fn cuGraphicsMapResources(
        &mut self,
        count: c_uint,
        resource: Option<&mut CUgraphicsResource>,
        stream: CUstream,
    ) -> Status {
        let (id, stream) = self.only_resource(count, resource, stream)?;
        let Resource { context, object, mapped: None } = self.get::<Resource>(id)? else {
            return Err(fail!(CUDA_ERROR_ALREADY_MAPPED));
        };
        let (context, object) = (*context, object.clone());
        let address = self.memory.borrow(&object.bytes, 0, object.bytes.len, context)?;
        let image = object
            .image
            .map(|description| self.graphics.images.add(Image { context, address, description }));
        self.get::<Resource>(id)?.mapped = Some((address, image));
        self.issue(stream, "a mapping of an OpenGL object", Action::Allocate(address))
    }

    pub(super) fn cuGraphicsUnmapResources(
        &mut self,
        count: c_uint,
        resource: Option<&mut CUgraphicsResource>,
        stream: CUstream,
    ) -> Status {
        let (id, stream) = self.only_resource(count, resource, stream)?;
        let (address, image) = self.mapping(id)?;
        self.get::<Resource>(id)?.mapped = None;
        image.inspect(|image| _ = self.graphics.images.remove(image));
        self.memory.release(address);
        self.issue(stream, "an unmapping of an OpenGL object", Action::Free(address))
    }

    fn mapping(&mut self, resource: Id) -> Status<(u64, Option<Id>)> {
        self.get::<Resource>(resource)?.mapped.ok_or_else(|| fail!(CUDA_ERROR_NOT_MAPPED))
    }

    pub(super) fn cuGraphicsResourceGetMappedPointer_v2(
        &mut self,
        start: Out<CUdeviceptr>,
        bytes: Out<usize>,
        Handle(id): Handle,
    ) -> Status {
        let (address, None) = self.mapping(id)? else {
            return Err(fail!(CUDA_ERROR_NOT_MAPPED_AS_POINTER));
        };
        start.offer(address);
        bytes.offer(self.memory.blocks[&address].size);
        Ok(())
    }

    pub(super) fn cuGraphicsSubResourceGetMappedArray(
        &mut self,
        array: Out<CUarray>,
        Handle(id): Handle,
        layer: c_uint,
        level: c_uint,
    ) -> Status {
        match self.mapping(id)?.1 {
            Some(image) if (layer, level) == (0, 0) => array.set_handle(image),
            Some(_) => Err(fail!(CUDA_ERROR_INVALID_VALUE)),
            None => Err(fail!(CUDA_ERROR_NOT_MAPPED_AS_ARRAY)),
        }
    }
}
