//! Parts of a GPU's multiprocessors.

use std::sync::Arc;

use crate::base::{Mutex, Rank, error, not_owned};
use crate::driver::{self, Owned, Raw, call, out};
use crate::sys::{self, CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtx_st};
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

const SM_RESOURCE: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;

fn sm_count(resource: &CUdevResource) -> u32 {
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
        let cu = self.raw_context().enter()?;
        let device = self.device().as_raw();
        // SAFETY: the pointer is to a live resource.
        let whole =
            out(|sms| unsafe { call!(cu, cuDeviceGetDevResource(device, sms, SM_RESOURCE)) })?;
        let (total, size) = (sm_count(&whole), multiprocessors);
        let too_many = || {
            error!(InvalidInput, "cannot make {count} parts of {size} from {total} multiprocessors")
        };
        if !(1..=u64::from(total)).contains(&(u64::from(count) * u64::from(size))) {
            return Err(too_many());
        }
        let mut parts = vec![CUdevResource::default(); count as usize];
        let first = parts.as_mut_ptr();
        let mut made = count;
        // SAFETY: there is room for `count` parts, and the other pointers are to live values.
        let mut rest = out(|rest| unsafe {
            call!(cu, cuDevSmResourceSplitByCount(first, &mut made, &whole, rest, 0, size))
        })?;
        if made < count {
            return Err(too_many());
        }
        let create = |part: &mut CUdevResource| {
            let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0;
            // SAFETY: `part` is one live resource.
            let desc = out(|desc| unsafe { call!(cu, cuDevResourceGenerateDesc(desc, part, 1)) })?;
            // SAFETY: the call stores a new green context, which nothing else destroys.
            let owned = unsafe {
                let raw = out(|raw| call!(cu, cuGreenCtxCreate(raw, desc, device, flags)))?;
                Owned::new(self.raw_context(), Raw(raw))
            };
            Ok(GreenContext::new(self, owned, part))
        };
        let has_rest = rest.type_ == SM_RESOURCE && sm_count(&rest) > 0;
        let parts = parts.iter_mut().map(create).collect::<Result<_>>()?;
        Ok((parts, has_rest.then(|| create(&mut rest)).transpose()?))
    }
}

impl GreenContext {
    fn new(context: &Context, owned: Owned<Raw<CUgreenCtx_st>>, part: &CUdevResource) -> Self {
        let raw = Arc::new(Mutex::new(Rank::Table, owned));
        Self { raw, multiprocessors: sm_count(part), context: context.clone() }
    }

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
                let green = self.raw.lock();
                call!(cu, cuGreenCtxStreamCreate(raw, green.raw(), flags, options.priority))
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
        // SAFETY: as the caller promises, and the pointer is to a live resource.
        let part =
            out(|sms| unsafe { call!(cu, cuGreenCtxGetDevResource(raw, sms, SM_RESOURCE)) })?;
        // SAFETY: as the caller promises.
        Ok(Self::new(context, unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) }, &part))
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
