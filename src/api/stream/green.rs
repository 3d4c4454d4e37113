//! Green contexts: partitions of a GPU's multiprocessors.

use std::sync::Arc;

use crate::base::{Mutex, Rank, bail, error, not_owned};
use crate::driver::{self, Owned, Raw, call, out};
use crate::sys::{self, CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtx_st};
use crate::{Context, Result, Stream, StreamOptions, Version};

/// A subset of a GPU's multiprocessors. Kernels on its streams run only on that subset.
///
/// Its streams are ordinary streams of the context that was split, so that context's buffers,
/// kernels and events work on them. A green context is cheap to clone.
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
    /// Locked here because the driver does not lock a green context before CUDA 13.5.
    raw: Arc<Mutex<Owned<Raw<CUgreenCtx_st>>>>,
    multiprocessors: u32,
    context: Context,
}

const SM_RESOURCE: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;

fn sm_count(resource: &CUdevResource) -> u32 {
    // SAFETY: this file makes only SM resources, and any bytes are a valid count.
    unsafe { resource.__bindgen_anon_1.sm.smCount }
}

/// # Green contexts
impl Context {
    /// Splits the GPU into `count` disjoint green contexts of at least `multiprocessors` each. The
    /// driver rounds that size up.
    ///
    /// Returns those green contexts, and one more for the remaining multiprocessors if there are
    /// any. Needs CUDA 12.5. Calls
    /// [`cuDevSmResourceSplitByCount`](crate::sys::Driver::cuDevSmResourceSplitByCount) and
    /// [`cuGreenCtxCreate`](crate::sys::Driver::cuGreenCtxCreate).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the context is not primary, if an
    /// argument is zero, or if the GPU has too few multiprocessors.
    #[doc(alias = "cuDevSmResourceSplitByCount", alias = "cuGreenCtxCreate")]
    pub fn split(
        &self,
        count: u32,
        multiprocessors: u32,
    ) -> Result<(Vec<GreenContext>, Option<GreenContext>)> {
        driver::require(Version::new(12, 5), "a green context")?;
        if !self.is_primary() {
            bail!(InvalidInput, "only a primary context can be split");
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

    /// Returns the context that was split.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the number of multiprocessors in the green context.
    pub fn multiprocessor_count(&self) -> u32 {
        self.multiprocessors
    }

    /// Creates a stream, which keeps the green context alive. A graph captured on the stream also
    /// runs only on these multiprocessors.
    #[doc(alias = "cuGreenCtxStreamCreate")]
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with(&StreamOptions::new())
    }

    /// Creates a stream like [`create_stream`](Self::create_stream), with these options.
    ///
    /// Calls [`cuGreenCtxStreamCreate`](crate::sys::Driver::cuGreenCtxStreamCreate).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a blocking stream, which a green context cannot have.
    pub fn create_stream_with(&self, options: &StreamOptions) -> Result<Stream> {
        if options.is_blocking {
            bail!(InvalidInput, "a green context cannot have a blocking stream");
        }
        // SAFETY: the green context is live and locked, and the call stores a new stream of it.
        unsafe {
            self.context.0.create_queue_by(Some(self.raw.clone()), false, |cu, raw, flags| {
                let green = self.raw.lock();
                call!(cu, cuGreenCtxStreamCreate(raw, green.raw(), flags, options.priority))
            })
        }
        .map(Stream)
    }

    /// Returns the driver's handle, which is valid while this green context lives.
    pub fn as_raw(&self) -> CUgreenCtx {
        self.raw.lock().raw()
    }

    /// Borrows another library's green context, which cudrive never destroys.
    ///
    /// # Safety
    /// - `context` must be the primary context of the green context's device.
    /// - `raw` must stay live until this handle, its clones and streams, and their graphs and
    ///   enqueued work are gone.
    /// - No other call may use `raw` while this handle creates a stream.
    #[doc(alias = "cuGreenCtxGetDevResource")]
    pub unsafe fn borrow_raw(context: &Context, raw: CUgreenCtx) -> Result<Self> {
        let cu = context.raw_context().enter()?;
        // SAFETY: as the caller promises, and the pointer is to a live resource.
        let part =
            out(|sms| unsafe { call!(cu, cuGreenCtxGetDevResource(raw, sms, SM_RESOURCE)) })?;
        // SAFETY: as the caller promises.
        Ok(Self::new(context, unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) }, &part))
    }

    /// Takes ownership of a green context. After an error, the caller still owns the green context.
    ///
    /// # Safety
    /// As for [`borrow_raw`](Self::borrow_raw), and nothing else may destroy the green context.
    pub unsafe fn from_raw(context: &Context, raw: CUgreenCtx) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe { Self::borrow_raw(context, raw).inspect(|green| green.raw.lock().own()) }
    }

    /// Gives up ownership of the green context, and returns its handle for the caller to destroy.
    ///
    /// Remaining clones and streams [borrow](Self::borrow_raw) the green context from now on.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the green context is borrowed or was
    /// already given away.
    pub fn into_raw(self) -> Result<CUgreenCtx> {
        let was_owned = self.raw.lock().disown();
        was_owned.then(|| self.as_raw()).ok_or_else(|| not_owned("green context"))
    }
}

debug_fields!(GreenContext, |it| { multiprocessors: it.multiprocessors, context: it.context });
