//! An extension for PyTorch, in the form that Python's `ctypes` loads: see `tests/torch_plugin.py`.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};

use cudrive::dlpack::abi::DLManagedTensorVersioned;
use cudrive::dlpack::{DataType, Tensor};
use cudrive::sys::CUstream;
use cudrive::{Context, Kernel, LaunchConfig, Stream};

type Managed = NonNull<DLManagedTensorVersioned>;
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Plugin {
    ctx: Context,
    own_stream: Stream,
    saxpy: Kernel,
    /// A handle must outlast a capture of its stream, and PyTorch's streams last for ever.
    streams: Mutex<HashMap<usize, Stream>>,
}

static PLUGIN: LazyLock<Plugin> = LazyLock::new(|| {
    let open = || -> Result<Plugin> {
        // SAFETY: PyTorch uses the primary context.
        let ctx = unsafe { Context::borrow_current()? }.ok_or("PyTorch has no context yet")?;
        let saxpy =
            ctx.load_library(include_str!("../../../kernels/vector.ptx"))?.kernel("saxpy")?;
        Ok(Plugin { own_stream: ctx.create_stream()?, ctx, saxpy, streams: Mutex::default() })
    };
    open().expect("the plugin starts")
});

/// # Safety
/// `raw` is one of PyTorch's streams.
unsafe fn stream(raw: CUstream) -> Result<Stream> {
    let mut streams = PLUGIN.streams.lock().expect("nothing panics under the lock");
    // SAFETY: as the caller promises.
    let stream = streams
        .get(&raw.addr())
        .cloned()
        .map_or_else(|| unsafe { Stream::borrow_raw(&PLUGIN.ctx, raw) }, Ok)?;
    Ok(streams.entry(raw.addr()).or_insert(stream).clone())
}

fn or_null(work: impl FnOnce() -> Result<Managed>) -> Option<Managed> {
    work().inspect_err(|error| eprintln!("{error}")).ok()
}

/// Does `y += a * x` in place on PyTorch's stream, and gives `y` back.
///
/// # Safety
/// The caller gives up both tensors, which are ready on that stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn saxpy(
    a: f32,
    x: Managed,
    y: Managed,
    raw_stream: CUstream,
) -> Option<Managed> {
    or_null(|| {
        // SAFETY: as the caller promises.
        let (stream, x, mut y) = unsafe {
            let stream = stream(raw_stream)?;
            let (x, y) = (Tensor::from_versioned(&stream, x), Tensor::from_versioned(&stream, y));
            (stream, x?, y?)
        };
        if [&x, &y]
            .iter()
            .any(|t| t.dtype() != DataType::F32 || !t.is_contiguous() || t.shape() != y.shape())
        {
            return Err("the tensors must be contiguous floats of one shape".into());
        }
        let len = x.view::<f32>()?.len();
        let args = (a, x.view::<f32>()?, y.view_mut::<f32>()?, u32::try_from(len)?);
        // SAFETY: both have `len` floats.
        unsafe { stream.launch(&PLUGIN.saxpy, LaunchConfig::for_elements(len), args)? };
        Ok(y.to_versioned(&stream)?)
    })
}

/// A matrix that is filled on the plugin's own stream, and handed over on PyTorch's.
///
/// # Safety
/// `raw_stream` is one of PyTorch's streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn full(side: u16, value: f32, raw_stream: CUstream) -> Option<Managed> {
    or_null(|| {
        let mut buffer = PLUGIN.own_stream.alloc(usize::from(side).pow(2))?;
        PLUGIN.own_stream.fill(&mut buffer, value)?;
        // SAFETY: as the caller promises.
        Ok(Tensor::new(buffer, DataType::F32, &[side.into(); 2])?
            .to_versioned(&unsafe { stream(raw_stream) }?)?)
    })
}

/// Waits for the device, which releases what was dropped, and gives the bytes that the plugin still has.
#[unsafe(no_mangle)]
pub extern "C" fn bytes_in_use() -> usize {
    let settled = (0..2).try_for_each(|_| PLUGIN.ctx.synchronize());
    settled.and_then(|()| PLUGIN.ctx.pool_stats()).map_or(usize::MAX, |stats| stats.used)
}
