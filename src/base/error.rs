//! The error type and its kinds.

use std::fmt::{self, Write};
use std::sync::Arc;

use crate::base::Node;
use crate::sys::{CUresult, Function};

/// A `Result` whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`], for code that handles errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No driver could be loaded.
    NoDriver,
    /// There is no GPU, or none with that ordinal, UUID or address.
    NoDevice,
    /// The call needs a newer driver.
    DriverTooOld,
    /// The device or the driver lacks a feature.
    Unsupported,
    /// Device or pinned memory is exhausted.
    OutOfMemory,
    /// A length, range, size or other value is wrong.
    InvalidInput,
    /// The arguments of a launch do not match the kernel's parameters.
    ArgumentMismatch,
    /// The grid, block or shared memory of a launch exceeds a limit.
    InvalidLaunch,
    /// PTX, a cubin or a fatbin is malformed, or is incompatible with this GPU or driver.
    InvalidImage,
    /// NVRTC could not be found or loaded.
    NoCompiler,
    /// The compiler rejected CUDA C++ source or an option: see [`Error::jit_log`].
    CompileFailed,
    /// A library has no symbol with that name.
    NotFound,
    /// An object belongs to another context.
    WrongContext,
    /// The call is not allowed because of a graph capture. The capture is still valid.
    RefusedInCapture,
    /// The driver invalidated a graph capture.
    CaptureFailed,
    /// The driver cannot update an executable graph from the given graph.
    UpdateRefused,
    /// The operation would write to read-only memory.
    ReadOnly,
    /// The memory, event or graph is in use by the host.
    Busy,
    /// Device code faulted, and the context is unusable: see [`Error::is_fatal`].
    Fault,
    /// The call was made inside a callback, where the driver may not be used.
    InCallback,
    /// The process is a forked child, where the driver may not be used.
    Forked,
    /// A callback, or the destructor of a value that was kept alive, panicked.
    Panicked,
    /// A file could not be read.
    Io,
    /// Any other failure of the driver: see [`Error::code`].
    Driver,
}

/// An error, with a description of the operation that failed. An `Error` is one pointer wide.
///
/// Match on [`kind`](Self::kind) to handle an error. The [guide](crate::manual::guide) has more on
/// errors.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Clone, thiserror::Error)]
struct Details {
    kind: ErrorKind,
    message: String,
    call: Option<(Option<Function>, CUresult)>,
    node: Option<Node>,
    jit_log: Option<String>,
    driver_log: Option<String>,
    source: Option<Source>,
}

/// Unlike a bare `Arc`, this does not implement `Error`. So `source` returns the inner error, which
/// callers can downcast.
#[derive(Clone)]
struct Source(Arc<dyn std::error::Error + Send + Sync>);

impl std::ops::Deref for Source {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Error {
    /// Converts the status of a raw driver call into a `Result`.
    pub fn check(status: CUresult) -> Result<()> {
        if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(Self::from_code(status, None)) }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the driver's status code, if the driver reported the error.
    #[doc(alias = "CUresult")]
    pub fn code(&self) -> Option<u32> {
        self.0.call.map(|(_, code)| code.0)
    }

    /// Returns the name of the driver function that failed. A kernel's fault is reported by
    /// whichever call comes after the fault.
    pub fn function(&self) -> Option<&'static str> {
        self.0.call?.0.map(Function::name)
    }

    /// Returns whether the context is unusable, so that only a new process can use the device
    /// again.
    pub fn is_fatal(&self) -> bool {
        self.kind() == ErrorKind::Fault
    }

    /// Returns the node of the new graph that made an update fail, if the driver names one.
    pub fn node(&self) -> Option<Node> {
        self.0.node
    }

    /// Returns the compiler's log, if source failed to compile or an image failed to link or load.
    pub fn jit_log(&self) -> Option<&str> {
        self.0.jit_log.as_deref()
    }

    /// Returns the driver's own explanation. From CUDA 12.9, the driver gives one for many errors.
    pub fn driver_log(&self) -> Option<&str> {
        self.0.driver_log.as_deref()
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        let (call, jit_log, driver_log, source) = (None, None, None, None);
        Self(Arc::new(Details { kind, message, call, node: None, jit_log, driver_log, source }))
    }

    #[cold]
    pub(crate) fn from_code(code: CUresult, function: Option<Function>) -> Self {
        let kind = kind_of(code);
        let message = match kind {
            ErrorKind::Fault => {
                "device code faulted, and the context is dead until the process ends; \
                 compute-sanitizer can find the kernel"
            }
            _ => "",
        };
        Self::new(kind, message).edit(|details| details.call = Some((function, code)))
    }

    /// Prefixes the message with the operation that failed.
    #[cold]
    pub(crate) fn prefix(self, what: impl fmt::Display) -> Self {
        self.edit(|details| {
            let separator = if details.message.is_empty() { "" } else { ": " };
            details.message = format!("{what}{separator}{}", details.message);
        })
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    pub(crate) fn with_node(self, node: Option<Node>) -> Self {
        self.edit(|details| details.node = node)
    }

    pub(crate) fn with_jit_log(self, log: String) -> Self {
        self.edit(|details| details.jit_log = Some(log).filter(|log| !log.is_empty()))
    }

    pub(crate) fn with_driver_log(self, log: Option<String>) -> Self {
        self.edit(|details| details.driver_log = log)
    }

    pub(crate) fn with_source(self, source: std::io::Error) -> Self {
        self.edit(|details| details.source = Some(Source(Arc::new(source))))
    }

    pub(crate) fn has_code(&self, code: CUresult) -> bool {
        self.code() == Some(code.0)
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

fn kind_of(code: CUresult) -> ErrorKind {
    match code {
        CUresult::CUDA_ERROR_STUB_LIBRARY => ErrorKind::NoDriver,
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE => ErrorKind::NoDevice,
        CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER => ErrorKind::DriverTooOld,
        CUresult::CUDA_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        CUresult::CUDA_ERROR_INVALID_VALUE => ErrorKind::InvalidInput,
        CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
        | CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
        | CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE => ErrorKind::InvalidLaunch,
        CUresult::CUDA_ERROR_NOT_FOUND => ErrorKind::NotFound,
        CUresult::CUDA_ERROR_INVALID_IMAGE
        | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
        | CUresult::CUDA_ERROR_INVALID_PTX
        | CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        | CUresult::CUDA_ERROR_INVALID_SOURCE => ErrorKind::InvalidImage,
        CUresult(900..=908) => ErrorKind::CaptureFailed,
        // The codes that the header says leave the process unable to use CUDA.
        CUresult(226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911) => ErrorKind::Fault,
        _ => ErrorKind::Driver,
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.message.clone();
        if let Some((function, code)) = self.call {
            let (open, close) = if text.is_empty() { ("", "") } else { (" (", ")") };
            let function = function.map_or("the driver", Function::name);
            let name = code.name().unwrap_or("an unknown status");
            write!(text, "{open}{function} gave {name}, code {}{close}", code.0)?;
        }
        if let Some(log) = &self.driver_log {
            write!(text, "\nthe driver says: {log}")?;
        }
        if let Some(log) = &self.jit_log {
            write!(text, "\nthe compiler says:\n{log}")?;
        }
        // Names and logs come from users' files, and must not send control codes to a terminal.
        text.chars().try_for_each(|c| match c {
            c if c.is_control() && c != '\n' && c != '\t' => write!(f, "{}", c.escape_default()),
            c => f.write_char(c),
        })
    }
}

/// Readable, because `main` and `unwrap` print errors this way.
impl fmt::Debug for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::Error::new($crate::base::ErrorKind::$kind, format_args!($($message)+))
    };
}
pub(crate) use error;

/// Returns an [`error!`] from the enclosing function.
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::base::error!($($error)+)) };
}
pub(crate) use bail;

/// The error of an `into_raw` on a handle that cudrive does not own.
pub(crate) fn not_owned(what: &str) -> Error {
    error!(
        InvalidInput,
        "the {what} is borrowed or was given away already, so cudrive cannot give it away"
    )
}
