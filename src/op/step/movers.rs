//! The crate's own kernels, which copy, fill and upload in a step.
//!
//! A memcpy or memset node takes the device longer than a kernel, can't always be given another length, and refers
//! to an allocation that may be gone by the next replay. An upload's bytes travel in the kernel's arguments.

use std::ffi::CString;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::null_mut;
use std::sync::Arc;

use crate::alloc::Access;
use crate::base::Result;
use crate::driver::{Destroy, Owned, PendingWork, Raw, RawContext, call, out};
use crate::image::ParamKind;
use crate::image::ParamList;
use crate::op::{Arg, Function, Launch, LaunchConfig, Signature};
use crate::sync::HazardTracker;
use crate::sys::CUlib_st;

/// The most bytes that each of the two kernels for uploads takes. All arguments together may have 4 KiB.
const CAPACITIES: [usize; 2] = [256, 4000];
/// A fill repeats this many bytes.
const PATTERN_BYTES: usize = 16;
/// Beyond this, the device takes longer than the driver's call.
const MOST_WORDS: usize = 1 << 18;
const BLOCK: u32 = 256;

pub(crate) struct Move<'a> {
    pub from: Source<'a>,
    pub to: Access<'a>,
}

pub(crate) enum Source<'a> {
    Buffer(Access<'a>),
    Host(&'a [u8]),
    Element(&'a [u8]),
}

pub(crate) struct Movers {
    library: Owned<Loaded>,
    copy: Arc<Signature>,
    writes: [Arc<Signature>; 2],
}

// A context is unwind-safe, and has these. Nothing changes them.
impl UnwindSafe for Movers {}
impl RefUnwindSafe for Movers {}

struct Loaded {
    raw: Raw<CUlib_st>,
    launches: HazardTracker,
}

impl Destroy for Loaded {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        self.launches.pending().iter().for_each(|launch| _ = launch.wait_in_drop());
        // SAFETY: the library is live, and its kernels have finished. No stream is left that could replay them.
        unsafe { call!(context.driver, cuLibraryUnload(self.raw.0)) }
    }
}

impl Move<'_> {
    /// Whether a kernel in `context` can do it, and is the quicker way.
    pub fn suits_a_kernel(&self, context: &RawContext) -> bool {
        let has_source = match self.from {
            Source::Buffer(from) => from.region().is_allocated_in(context),
            Source::Host(bytes) => bytes.len() <= CAPACITIES[1],
            Source::Element(element) => PATTERN_BYTES.is_multiple_of(element.len()),
        };
        has_source
            && self.to.region().is_allocated_in(context)
            && self.to.bytes() <= MOST_WORDS * self.width()
    }

    /// The widest word that both sides consist of.
    fn width(&self) -> usize {
        let from = if let Source::Buffer(from) = self.from { from.address() } else { 0 };
        match (from | self.to.address() | self.to.bytes() as u64).trailing_zeros() {
            4.. => 16,
            2.. => 4,
            _ => 1,
        }
    }
}

impl Movers {
    /// The driver may wait for running kernels.
    pub fn load(context: &Arc<RawContext>) -> Result<Self> {
        let (copy, write) = include_str!("movers.ptx").split_once("// Once").expect("it has both");
        let writes = CAPACITIES.map(|bytes| write.replace("CAPACITY", &bytes.to_string()));
        let text = |text| CString::new(text).expect("the text has no NUL");
        let (ptx, cu) = (text([copy, &writes[0], &writes[1]].join("// Once")), context.enter()?);
        let (code, none) = (ptx.as_ptr().cast(), null_mut());
        // SAFETY: the text is terminated, the driver copies it, and the call stores a new library.
        let library = unsafe {
            let raw = out(|raw| {
                call!(cu, cuLibraryLoadData(raw, code, null_mut(), none, 0, null_mut(), none, 0))
            })?;
            Owned::new(context, Loaded { raw: Raw(raw), launches: HazardTracker::new(1, None) })
        };
        let find = |name: String| {
            let (library, symbol) = (library.raw.0, text(name.clone()));
            // SAFETY: the library is live, the name is terminated, and the pointers are to live handles.
            let (raw, function) = unsafe {
                let raw = out(|raw| call!(cu, cuLibraryGetKernel(raw, library, symbol.as_ptr())))?;
                (raw, out(|function| call!(cu, cuKernelGetFunction(function, raw)))?)
            };
            Result::<_>::Ok(Arc::new(Signature::new(
                name,
                raw,
                function,
                Ok(ParamList::new(Vec::new())),
            )))
        };
        let [small, large] = CAPACITIES.map(|bytes| find(format!("cudrive_write_{bytes}")));
        Ok(Self { copy: find("cudrive_copy".into())?, writes: [small?, large?], library })
    }

    /// What unloading the kernels waits for.
    pub fn launches(&self) -> &HazardTracker {
        &self.library.launches
    }

    /// Gives `action` the launch that does `one`, which [suits a kernel](Move::suits_a_kernel).
    pub fn with_launch(&self, one: &Move<'_>, action: impl FnOnce(&Launch<'_>)) {
        let launch = |signature: &Arc<Signature>, source: &[Arg<'_>]| {
            let (to, bytes, width) = (one.to.address(), one.to.bytes() as u32, one.width() as u32);
            let mut args = [value(&to), value(&bytes), value(&width), Arg::null(), Arg::null()];
            let count = 3 + source.len();
            args[3..count].copy_from_slice(source);
            let pointers = args.map(|arg| arg.as_param(&0));
            let function = Function { raw: signature.function.0, signature, library: None };
            let words = bytes / width;
            let config = LaunchConfig::new(words.div_ceil(BLOCK), words.min(BLOCK));
            // SAFETY: the kernel takes these arguments, and touches only the bytes of `one`.
            action(&unsafe { Launch::new(function, config, &args[..count], &pointers[..count]) });
        };
        match one.from {
            Source::Buffer(from) => launch(&self.copy, &[value(&from.address())]),
            Source::Host(bytes) if bytes.len() <= CAPACITIES[0] => {
                let data = padded::<{ CAPACITIES[0] }>(bytes);
                launch(&self.writes[0], &[value(&u32::MAX), value(&data)]);
            }
            Source::Host(bytes) => {
                let data = padded::<{ CAPACITIES[1] }>(bytes);
                launch(&self.writes[1], &[value(&u32::MAX), value(&data)]);
            }
            Source::Element(element) => {
                let pattern: [u8; PATTERN_BYTES] =
                    std::array::from_fn(|index| element[index % element.len()]);
                let data = padded::<{ CAPACITIES[0] }>(&pattern);
                launch(&self.writes[0], &[value(&(PATTERN_BYTES as u32 - 1)), value(&data)]);
            }
        }
    }
}

/// For integers and arrays of bytes, which have no padding.
fn value<T>(value: &T) -> Arg<'_> {
    Arg::by_value(value, ParamKind::Unknown, false)
}

fn padded<const BYTES: usize>(start: &[u8]) -> [u8; BYTES] {
    let mut all = [0; BYTES];
    all[..start.len()].copy_from_slice(start);
    all
}
