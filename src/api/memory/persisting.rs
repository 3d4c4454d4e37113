//! Keeping a buffer in the L2 cache.

use bytemuck::Pod;

use super::AsView;
use crate::base::bail;
use crate::driver::call;
use crate::op::SetCachePolicy;
use crate::sys::{CUaccessPolicyWindow, CUaccessProperty};
use crate::{Context, DeviceAttribute, Result, Stream};

/// # Persisting data in the L2 cache
impl Stream {
    /// Makes this stream's later kernels keep a `share` of `buffer`, from 0 to 1, in the L2 cache.
    ///
    /// The setting replaces the stream's previous one, affects only speed, and does not keep the
    /// buffer alive. Calls [`cuStreamSetAttribute`](crate::sys::Driver::cuStreamSetAttribute).
    ///
    /// # Errors
    /// Fails below compute capability 8.0, if `share` is out of range, or if the buffer is larger
    /// than the device's maximum access policy window.
    ///
    /// # Examples
    /// ```no_run
    /// # let ctx = cudrive::Context::new(0)?;
    /// # let stream = ctx.create_stream()?;
    /// let table = stream.zeros::<f32>(1 << 20)?;
    /// ctx.set_limit(cudrive::Limit::PERSISTING_L2_CACHE_SIZE, table.byte_len())?;
    /// stream.set_persisting(&table, 1.0)?;
    /// # Ok::<(), cudrive::Error>(())
    /// ```
    #[doc(alias = "cuStreamSetAttribute", alias = "CUaccessPolicyWindow")]
    pub fn set_persisting<T: Pod>(&self, buffer: &impl AsView<T>, share: f32) -> Result<()> {
        let buffer = buffer.as_view();
        let bytes = buffer.byte_len();
        let most =
            self.context().device().attribute(DeviceAttribute::MAX_ACCESS_POLICY_WINDOW_SIZE)?;
        if most == 0 {
            bail!(
                Unsupported,
                "only a GPU of compute capability 8.0 or later can keep a buffer in its cache"
            );
        } else if bytes > most as usize || !(0.0..=1.0).contains(&share) {
            bail!(
                InvalidInput,
                "cannot keep {share} of {bytes} bytes: the share is from 0 to 1, of at most {most}"
            );
        }
        self.0.submit(SetCachePolicy(CUaccessPolicyWindow {
            base_ptr: buffer.as_ptr().as_raw() as _,
            num_bytes: bytes,
            hitRatio: share,
            hitProp: CUaccessProperty::CU_ACCESS_PROPERTY_PERSISTING,
            missProp: CUaccessProperty::CU_ACCESS_PROPERTY_STREAMING,
        }))
    }

    /// Undoes [`set_persisting`](Self::set_persisting) for later kernels.
    pub fn clear_persisting(&self) -> Result<()> {
        self.0.submit(SetCachePolicy(CUaccessPolicyWindow::default()))
    }
}

/// # Persisting data in the L2 cache
impl Context {
    /// Resets the persisting lines of the L2 cache, so that they can be evicted again.
    ///
    /// Calls [`cuCtxResetPersistingL2Cache`](crate::sys::Driver::cuCtxResetPersistingL2Cache).
    ///
    /// # Errors
    /// Fails while a stream is being captured.
    #[doc(alias = "cuCtxResetPersistingL2Cache")]
    pub fn reset_persisting(&self) -> Result<()> {
        // SAFETY: the context is current.
        self.0.while_none_captured(&|cu| unsafe { call!(cu, cuCtxResetPersistingL2Cache()) })
    }
}
