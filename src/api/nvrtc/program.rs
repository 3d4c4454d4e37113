//! NVRTC's C interface, and one compilation through it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::{CompileOptions, Compiled, NVRTC_VARIABLE, find};
use crate::base::{bail, error};
use crate::driver::text_of;
use crate::{Result, Version};

type Handle = *mut c_void;
type Text = *const c_char;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> c_int;

macro_rules! functions {
    ($($name:ident: $ty:ty,)*) => {
        #[allow(non_snake_case, reason = "the C names")]
        struct Functions { $($name: $ty,)* }

        impl Functions {
            /// # Safety
            /// `library` is NVRTC, and is never unloaded.
            unsafe fn of(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the signatures in `nvrtc.h`.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }?,)* })
            }
        }
    };
}

functions! {
    nvrtcVersion: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    nvrtcGetNumSupportedArchs: unsafe extern "C" fn(*mut c_int) -> c_int,
    nvrtcGetSupportedArchs: unsafe extern "C" fn(*mut c_int) -> c_int,
    nvrtcGetErrorString: unsafe extern "C" fn(c_int) -> Text,
    nvrtcCreateProgram: unsafe extern "C" fn(*mut Handle, Text, Text, c_int, *const Text, *const Text) -> c_int,
    nvrtcDestroyProgram: unsafe extern "C" fn(*mut Handle) -> c_int,
    nvrtcAddNameExpression: unsafe extern "C" fn(Handle, Text) -> c_int,
    nvrtcCompileProgram: unsafe extern "C" fn(Handle, c_int, *const Text) -> c_int,
    nvrtcGetLoweredName: unsafe extern "C" fn(Handle, Text, *mut Text) -> c_int,
    nvrtcGetProgramLogSize: Getter<usize>,
    nvrtcGetProgramLog: Getter<u8>,
    nvrtcGetPTXSize: Getter<usize>,
    nvrtcGetPTX: Getter<u8>,
    nvrtcGetCUBINSize: Getter<usize>,
    nvrtcGetCUBIN: Getter<u8>,
}

pub(super) struct Nvrtc {
    pub path: PathBuf,
    pub version: Version,
    pub architectures: Vec<u32>,
    include_dirs: Vec<PathBuf>,
    functions: Functions,
}

impl Nvrtc {
    /// Returns NVRTC, and loads it on first use. After a failure, the next call tries again.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = LOADED.get() {
            return Ok(nvrtc);
        }
        let mut attempts = String::new();
        for path in find::candidates() {
            match Self::open(&path) {
                Ok(nvrtc) => return Ok(LOADED.get_or_init(|| nvrtc)),
                Err(error) => {
                    let reason = std::error::Error::source(&error)
                        .map_or_else(|| error.to_string(), ToString::to_string);
                    attempts += &format!("\n  {path:?}: {reason}");
                }
            }
        }
        Err(error!(
            NoCompiler,
            "NVRTC could not be loaded; install it with `pip install nvidia-cuda-nvrtc`, conda or the toolkit, \
             and set CUDA_HOME, or name its library in {NVRTC_VARIABLE}. Tried:{attempts}"
        ))
    }

    fn open(path: &Path) -> Result<Self, libloading::Error> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the files are NVRTC's, or the user's choice, and are trusted as such. They are leaked,
        // so the functions stay. The pointers are to live integers, and the list has room for `count`.
        unsafe {
            let library = libloading::Library::new(path)?;
            let functions = Functions::of(&library)?;
            let path = &find::file_of(functions.nvrtcVersion as _).unwrap_or(path.to_owned());
            let builtins =
                find::builtins_beside(path).into_iter().map(|path| libloading::Library::new(path));
            std::mem::forget((library, builtins.collect::<Vec<_>>()));
            (functions.nvrtcVersion)(&mut major, &mut minor);
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut architectures = vec![0u32; count.unsigned_abs() as usize];
            (functions.nvrtcGetSupportedArchs)(architectures.as_mut_ptr().cast());
            let version = Version::new(major.unsigned_abs(), minor.unsigned_abs());
            let include_dirs = find::include_dirs_beside(path);
            Ok(Self { path: path.to_owned(), version, architectures, include_dirs, functions })
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let name = unsafe { CStr::from_ptr((self.functions.nvrtcGetErrorString)(status)) };
        Err(error!(CompileFailed, "NVRTC {} gave {}", self.version, name.to_string_lossy()))
    }
}

/// The inputs of one compilation.
pub(super) struct Job<'a> {
    pub nvrtc: &'static Nvrtc,
    pub options: &'a CompileOptions,
    pub source: &'a str,
    pub flags: Vec<String>,
}

struct Program(Handle, &'static Nvrtc);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is null, which is refused, or a live program that nothing else has.
        unsafe { (self.1.functions.nvrtcDestroyProgram)(&mut self.0) };
    }
}

impl Program {
    fn read(&self, size: Getter<usize>, contents: Getter<u8>) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is live, and the buffer has the size that it asks for.
        unsafe {
            self.1.check(size(self.0, &mut len))?;
            let mut bytes = vec![0; len];
            if len > 0 {
                self.1.check(contents(self.0, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }
}

/// Converts `text` to a C string, without an editor's byte-order mark or a C program's trailing
/// NUL.
fn c_string(text: &str) -> Result<CString> {
    CString::new(text.trim_start_matches('\u{feff}').trim_end_matches('\0')).map_err(|error| {
        error!(InvalidInput, "a source, name or option has a NUL at byte {}", error.nul_position())
    })
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<(Vec<CString>, Vec<Text>)> {
    let owned = texts.into_iter().map(|text| c_string(text)).collect::<Result<Vec<_>>>()?;
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    Ok((owned, pointers))
}

impl<'a> Job<'a> {
    pub fn new(options: &'a CompileOptions, source: &'a str) -> Result<Self> {
        let nvrtc = Nvrtc::get()?;
        let mut flags: Vec<String> =
            options.target.iter().map(|target| format!("--gpu-architecture={target}")).collect();
        flags.extend_from_slice(&options.flags);
        for dir in options.include_dirs.iter().chain(&nvrtc.include_dirs) {
            let text = dir.to_str().ok_or_else(|| {
                error!(InvalidInput, "the folder {dir:?} has a name that is not UTF-8")
            })?;
            flags.push(format!("-I{text}"));
        }
        Ok(Self { nvrtc, options, source, flags })
    }

    pub fn run(&self) -> Result<Compiled> {
        let (nvrtc, f, options) = (self.nvrtc, &self.nvrtc.functions, self.options);
        let (source, name) = (c_string(self.source)?, c_string(options.name())?);
        let headers = c_strings(options.headers.values())?;
        let header_names = c_strings(options.headers.keys())?;
        let (flags, expressions) = (c_strings(&self.flags)?, c_strings(&options.name_expressions)?);
        let mut program = Program(std::ptr::null_mut(), nvrtc);
        // SAFETY: each string is terminated, each array is as long as stated, and all outlive the program.
        let status = unsafe {
            let (source, name) = (source.as_ptr(), name.as_ptr());
            let create = f.nvrtcCreateProgram;
            let count = headers.1.len() as c_int;
            let (texts, names) = (headers.1.as_ptr(), header_names.1.as_ptr());
            nvrtc.check(create(&mut program.0, source, name, count, texts, names))?;
            for &text in &expressions.1 {
                nvrtc.check((f.nvrtcAddNameExpression)(program.0, text))?;
            }
            (f.nvrtcCompileProgram)(program.0, flags.1.len() as c_int, flags.1.as_ptr())
        };
        let log = text_of(&program.read(f.nvrtcGetProgramLogSize, f.nvrtcGetProgramLog)?);
        nvrtc.check(status).map_err(|error| error.with_jit_log(log.clone()))?;

        let mut image = program.read(f.nvrtcGetCUBINSize, f.nvrtcGetCUBIN)?;
        if image.is_empty() {
            image = program.read(f.nvrtcGetPTXSize, f.nvrtcGetPTX)?;
            image.pop();
        }
        if image.is_empty() {
            bail!(CompileFailed, "these options give neither PTX nor a cubin");
        }
        let lower = |(expression, &text): (&String, &Text)| {
            let mut name = std::ptr::null();
            // SAFETY: the program is compiled, and owns the terminated name that it gives.
            unsafe {
                nvrtc.check((f.nvrtcGetLoweredName)(program.0, text, &mut name))?;
                Ok((expression.clone(), CStr::from_ptr(name).to_string_lossy().into_owned()))
            }
        };
        let pairs = options.name_expressions.iter().zip(&expressions.1);
        let lowered_names = pairs.map(lower).collect::<Result<_>>()?;
        Ok(Compiled { image, log, lowered_names, is_from_cache: false })
    }
}
