//! Parts of a GPU's multiprocessors.

use std::sync::Arc;

use crate::base::{Mutex, Rank, error, not_owned};
use crate::driver::{self, Owned, Raw, call, out};
use crate::sys::{
    CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtx_st, CUgreenCtxCreate_flags,
};
use crate::{Context, Result, Stream, StreamOptions, Version};

/// Some of a GPU's multiprocessors, to which its streams' kernels keep. It is cheap to clone.
///
/// Those are ordinary streams of the context that was split, so its buffers, kernels and events work on them.
///
/// ```no_run
/// let ctx = cudrive::Context::new(0)?;
/// let (urgent, rest) = ctx.split(1, 16)?;
/// let (quick, bulk) = (urgent[0].create_stream()?, rest.expect("some are left").create_stream()?);
/// # Ok::<(), cudrive::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "CUgreenCtx")]
pub struct GreenContext {
    /// Before CUDA 13.5, the driver does not lock one itself.
    raw: Arc<Mutex<Owned<Raw<CUgreenCtx_st>>>>,
    multiprocessors: u32,
    context: Context,
}

fn multiprocessors(resource: &CUdevResource) -> u32 {
    // SAFETY: only resources of this type are made here, and any bytes are a count.
    unsafe { resource.__bindgen_anon_1.sm.smCount }
}

impl Context {
    /// Splits the GPU into `count` disjoint parts of at least `multiprocessors` each, which the driver rounds
    /// up, and the rest if there is any. It needs a primary context and a driver for CUDA 12.5.
    #[doc(alias = "cuDevSmResourceSplitByCount", alias = "cuGreenCtxCreate")]
    pub fn split(
        &self,
        count: u32,
        multiprocessors: u32,
    ) -> Result<(Vec<GreenContext>, Option<GreenContext>)> {
        driver::require(Version::new(12, 5), "a green context")?;
        if !self.is_primary() {
            return Err(error!(InvalidInput, "only a primary context can be split"));
        }
        let (cu, kind) = (self.raw_context().enter()?, CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM);
        // SAFETY: the pointer is to a live resource.
        let whole = out(|whole| unsafe {
            call!(cu, cuDeviceGetDevResource(self.device().as_raw(), whole, kind))
        })?;
        let total = self::multiprocessors(&whole);
        let too_many = || {
            error!(
                InvalidInput,
                "cannot make {count} parts of {multiprocessors} from {total} multiprocessors"
            )
        };
        if !(1..=u64::from(total)).contains(&(u64::from(count) * u64::from(multiprocessors))) {
            return Err(too_many());
        }
        let (mut parts, mut made, mut rest) =
            (vec![CUdevResource::default(); count as usize], count, CUdevResource::default());
        // SAFETY: there is room for that many parts, and the other pointers are to live values.
        unsafe {
            call!(
                cu,
                cuDevSmResourceSplitByCount(
                    parts.as_mut_ptr(),
                    &mut made,
                    &whole,
                    &mut rest,
                    0,
                    multiprocessors
                )
            )
        }?;
        if made < count {
            return Err(too_many());
        }
        let create = |part: &mut CUdevResource| {
            let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0;
            // SAFETY: there is one resource, and the second call stores a new green context.
            let raw = unsafe {
                let description =
                    out(|description| call!(cu, cuDevResourceGenerateDesc(description, part, 1)))?;
                Owned::create(self.raw_context(), |raw| {
                    call!(cu, cuGreenCtxCreate(raw, description, self.device().as_raw(), flags))
                })?
            };
            Ok(GreenContext {
                raw: Arc::new(Mutex::new(Rank::Table, raw)),
                multiprocessors: self::multiprocessors(part),
                context: self.clone(),
            })
        };
        let has_rest = rest.type_ == kind && self::multiprocessors(&rest) > 0;
        Ok((
            parts.iter_mut().map(create).collect::<Result<_>>()?,
            has_rest.then(|| create(&mut rest)).transpose()?,
        ))
    }
}

impl GreenContext {
    /// The context that was split.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The number of its multiprocessors.
    pub fn multiprocessor_count(&self) -> u32 {
        self.multiprocessors
    }

    /// A new stream, which keeps it alive. A graph that is captured on one keeps to it too.
    #[doc(alias = "cuGreenCtxStreamCreate")]
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with(&StreamOptions::new())
    }

    /// A new stream with these settings.
    pub fn create_stream_with(&self, options: &StreamOptions) -> Result<Stream> {
        // SAFETY: the green context is live and locked, and the call stores a new stream in it.
        unsafe {
            self.context.0.create_queue_by(Some(self.raw.clone()), |cu, raw, flags| {
                call!(
                    cu,
                    cuGreenCtxStreamCreate(raw, self.raw.lock().raw(), flags, options.priority)
                )
            })
        }
        .map(Stream)
    }

    /// The driver's handle, valid while this green context lives.
    pub fn as_raw(&self) -> CUgreenCtx {
        self.raw.lock().raw()
    }

    /// A handle to another library's green context, which it never destroys.
    ///
    /// # Safety
    /// `context` is the primary one of its device. `raw` stays live until this handle, its clones and streams,
    /// and their graphs and queued work are gone. No other call uses it while this handle makes a stream.
    #[doc(alias = "cuGreenCtxGetDevResource")]
    pub unsafe fn borrow_raw(context: &Context, raw: CUgreenCtx) -> Result<Self> {
        let cu = context.raw_context().enter()?;
        let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        // SAFETY: as the caller promises, and the pointer is to a live resource.
        let (part, raw) = unsafe {
            (
                out(|part| call!(cu, cuGreenCtxGetDevResource(raw, part, kind)))?,
                Owned::borrowed(context.raw_context(), Raw(raw)),
            )
        };
        Ok(Self {
            raw: Arc::new(Mutex::new(Rank::Table, raw)),
            multiprocessors: multiprocessors(&part),
            context: context.clone(),
        })
    }

    /// Takes over a green context. After an error it is still the caller's.
    ///
    /// # Safety
    /// As for [`borrow_raw`](Self::borrow_raw), and nothing else destroys it.
    pub unsafe fn from_raw(context: &Context, raw: CUgreenCtx) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe { Self::borrow_raw(context, raw).inspect(|green| green.raw.lock().own()) }
    }

    /// Hands over the duty to destroy it. Clones and streams that are left [borrow](Self::borrow_raw) it from now on.
    pub fn into_raw(self) -> Result<CUgreenCtx> {
        let was_owned = self.raw.lock().disown();
        was_owned.then(|| self.as_raw()).ok_or_else(|| not_owned("green context"))
    }
}

debug_fields!(GreenContext, |it| { multiprocessors: it.multiprocessors, context: it.context });
