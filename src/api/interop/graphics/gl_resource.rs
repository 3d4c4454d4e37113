//! What OpenGL's buffers and textures have in common: registering, mapping and unmapping.

use std::ffi::c_uint;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Arc;

use super::handle::as_invalid_input;
use crate::alloc::{Buffer, Region};
use crate::base::{AccessKind, bail};
use crate::driver::{
    Current, Holds, Owned, PendingWork, Raw, call, out, process, report, run_or_defer,
};
use crate::op::SetMapped;
use crate::sync::Barred;
use crate::sys::{CUGLDeviceList, CUgraphicsResource, CUgraphicsResource_st, CUresult};
use crate::{Context, Error, ErrorKind, Result, Stream};

static UNMAPPED: Barred = Barred {
    reason: "this OpenGL object has been unmapped: use what a call to map gives only within that call",
    is_unmapped: true,
};

/// An OpenGL context spans several GPUs only with SLI.
const MOST_DEVICES: usize = 8;

pub(super) struct Resource {
    raw: Arc<Owned<Raw<CUgraphicsResource_st>>>,
    /// Mapping and unmapping write it.
    token: Buffer,
    /// The memory, while the driver has the object mapped. It outlasts its scope only if unmapping fails.
    mapping: Option<Buffer>,
    pub context: Context,
    /// The driver needs the OpenGL context to be current.
    not_send: PhantomData<*const ()>,
}

/// Unmaps the object when dropped.
pub(super) struct Scope<'a> {
    resource: &'a mut Resource,
    /// None once the scope has tried to unmap.
    stream: Option<&'a Stream>,
}

impl Resource {
    /// # Safety
    /// If `register` succeeds, it has stored a new resource, whose object outlives the result.
    pub unsafe fn register(
        context: &Context,
        what: impl Display,
        register: impl FnOnce(&Current, &mut CUgraphicsResource) -> Result<()>,
    ) -> Result<Self> {
        let cu = context.raw_context().enter()?;
        check_opengl_context(&cu, context)?;
        let raw = out(|raw| register(&cu, raw)).map_err(|error| {
            as_invalid_input(error).prefix(format_args!("cannot register OpenGL's {what}"))
        })?;
        // SAFETY: as the caller promises.
        Ok(unsafe { Self::new(context, raw) })
    }

    /// # Safety
    /// `raw` is a resource of `context` that is not mapped, and that nothing else unregisters.
    pub unsafe fn new(context: &Context, raw: CUgraphicsResource) -> Self {
        // SAFETY: as the caller promises.
        let raw = Arc::new(unsafe { Owned::new(context.raw_context(), Raw(raw)) });
        let (token, context) = (Region::token().into(), context.clone());
        Self { raw, token, mapping: None, context, not_send: PhantomData }
    }

    pub fn raw(&self) -> CUgraphicsResource {
        self.raw.raw()
    }

    pub fn map<'a>(&'a mut self, stream: &'a Stream) -> Result<Scope<'a>> {
        self.context.raw_context().check_same(stream.raw_context(), "the OpenGL object")?;
        process::check_usable()?;
        // Each scope may leave a texture or a surface behind.
        self.context.raw_context().collect_deferred();
        self.unmap(stream)?;
        self.set_mapped(stream, true)?;
        self.mapping = Some(Region::empty().into());
        Ok(Scope { resource: self, stream: Some(stream) })
    }

    fn unmap(&mut self, stream: &Stream) -> Result<()> {
        let Some(mapping) = &self.mapping else { return Ok(()) };
        let hazards = &mapping.region().hazards;
        hazards.bar_for_good(&UNMAPPED, &|uses| stream.0.follow(SetMapped::INFO, uses))?;
        self.set_mapped(stream, false).map(|()| self.mapping = None)
    }

    fn set_mapped(&self, stream: &Stream, is_mapped: bool) -> Result<()> {
        // SAFETY: the drop waits for the token's uses, and `unmap` has ordered the stream.
        let op = unsafe { SetMapped::new(self.raw(), &self.token, is_mapped) };
        stream.0.submit(op).map_err(explain)
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        let (raw, token, mapping) = (self.raw.clone(), self.token.clone(), self.mapping.take());
        // A deferred drop could run on a thread that lacks the OpenGL context, so this one waits.
        run_or_defer(move || {
            let all = mapping.iter().chain([&token]);
            let mut uses = Vec::from_iter(all.flat_map(|one| one.region().hazards.pending()));
            uses.retain(|point| !point.wait_in_drop());
            raw.context().clone().drop_after(uses, raw, Holds::NoMemory);
            Ok(())
        });
    }
}

impl Scope<'_> {
    /// Makes uses of `memory` follow the mapping, and the unmapping follow them.
    pub fn cover(&mut self, memory: &Buffer) {
        self.stream.inspect(|stream| stream.0.note_foreign_work(memory.access(AccessKind::Write)));
        self.resource.mapping = Some(memory.clone());
    }

    /// Unmaps the object. The error of `outcome` comes first.
    pub fn end_after<R, E: From<Error>>(mut self, outcome: Result<R, E>) -> Result<R, E> {
        let output = outcome?;
        self.end()?;
        Ok(output)
    }

    fn end(&mut self) -> Result<()> {
        self.stream.take().map_or(Ok(()), |stream| self.resource.unmap(stream))
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if !process::is_forked() {
            report(self.end());
        }
    }
}

fn check_opengl_context(cu: &Current, context: &Context) -> Result<()> {
    let (mut count, mut devices, room) = (0, [0; MOST_DEVICES], MOST_DEVICES as c_uint);
    let all = CUGLDeviceList::CU_GL_DEVICE_LIST_ALL;
    // SAFETY: the array has as much room as stated.
    match unsafe { call!(cu, cuGLGetDevices_v2(&mut count, devices.as_mut_ptr(), room, all)) } {
        Err(error) if error.kind() == ErrorKind::NoDevice => count = 0,
        outcome => outcome.map_err(explain)?,
    }
    if !devices.iter().take(count as usize).any(|&raw| raw == context.device().as_raw()) {
        let ordinal = context.device().ordinal();
        bail!(WrongContext, "the current OpenGL context belongs to another GPU than GPU {ordinal}");
    }
    Ok(())
}

fn explain(error: Error) -> Error {
    match error.has_code(CUresult::CUDA_ERROR_INVALID_GRAPHICS_CONTEXT) {
        true => as_invalid_input(error)
            .prefix("no OpenGL context of NVIDIA's driver is current on this thread"),
        false => error,
    }
}
