//! Compiled code on disk.
//!
//! An entry is named by the SHA-256 of its inputs. It holds a SHA-256 of that key and the rest, then
//! the image, the log and each lowered name, each after its length as a little-endian `u64`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::program::Job;
use super::{Compiled, includes};

/// Part of the key, so that different formats never share an entry.
const FORMAT: &[u8] = b"cudrive nvrtc cache 1";
/// The cache never touches a file without this suffix.
const SUFFIX: &str = ".cudrive-nvrtc";

type Key = [u8; 32];

/// A folder of compiled code, which any number of processes can share.
///
/// An entry is reused only for the same NVRTC, source, options, headers and contents of included
/// files. A damaged entry counts as a miss. If the folder is not writable, compiling still works
/// but the result is not stored.
///
/// Source is not cached if it names an included file through a macro, or uses `__DATE__` or
/// `__TIME__`. On Windows, nothing is cached if NVRTC is found only through `PATH`.
///
/// Whoever can write to the folder can choose the code that runs, so keep it private.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cache {
    dir: PathBuf,
    max_bytes: u64,
}

impl Cache {
    /// Creates a cache of up to 256 MiB in `dir`. The folder is created when needed.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), max_bytes: 256 << 20 }
    }

    /// Sets the size limit. Beyond the limit, the least recently used entries are removed.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = bytes;
        self
    }

    pub(super) fn get_or_compile(&self, job: &Job<'_>) -> crate::Result<Compiled> {
        let Some(key) = key_of(job) else { return job.run() };
        let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.dir.join(name + SUFFIX);
        if let Some(found) = self.read(&path, &key, &job.options.name_expressions) {
            let file = File::options().append(true).open(&path);
            _ = file.and_then(|file| file.set_modified(SystemTime::now()));
            return Ok(found);
        }
        let compiled = job.run()?;
        // A file may have changed while the compiler read it.
        if key_of(job) == Some(key) {
            _ = self.write(&path, &key, &compiled, job);
            _ = self.evict();
        }
        Ok(compiled)
    }

    fn read(&self, path: &Path, key: &Key, expressions: &[String]) -> Option<Compiled> {
        fs::metadata(path).ok().filter(|entry| entry.is_file() && entry.len() <= self.max_bytes)?;
        let entry = fs::read(path).ok()?;
        let (_, mut rest) =
            entry.split_first_chunk().filter(|(sum, body)| **sum == checksum(key, body))?;
        let mut field = || {
            let (len, after) = rest.split_first_chunk()?;
            let field;
            (field, rest) = after.split_at_checked(u64::from_le_bytes(*len) as usize)?;
            Some(field.to_vec())
        };
        let (image, log) = (field()?, String::from_utf8(field()?).ok()?);
        let lower =
            |expression: &String| Some((expression.clone(), String::from_utf8(field()?).ok()?));
        let lowered_names = expressions.iter().map(lower).collect::<Option<_>>()?;
        Some(Compiled { image, log, lowered_names, is_from_cache: true })
    }

    /// Writes an entry. Readers see the whole entry or none, because the file is renamed into place
    /// last.
    fn write(&self, path: &Path, key: &Key, compiled: &Compiled, job: &Job<'_>) -> io::Result<()> {
        let expressions = job.options.name_expressions.iter();
        let names = expressions.map(|expression| compiled.lowered_names[expression].as_bytes());
        let fields = [&compiled.image, compiled.log.as_bytes()].into_iter().chain(names);
        let framed = fields.flat_map(|field| [&(field.len() as u64).to_le_bytes(), field].concat());
        let body = Vec::from_iter(framed);
        if (size_of::<Key>() + body.len()) as u64 > self.max_bytes {
            return Ok(());
        }
        fs::create_dir_all(&self.dir)?;
        // With the suffix, a temporary file that a crash leaves behind is eventually evicted.
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.dir)?;
        file.write_all(&[&checksum(key, &body), &body[..]].concat())?;
        Ok(file.persist(path).map(drop)?)
    }

    fn evict(&self) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let is_ours = entry.file_name().to_string_lossy().ends_with(SUFFIX);
            let details = entry.metadata().ok().filter(|_| is_ours)?;
            Some((details.modified().ok()?, details.len(), entry.path()))
        };
        let mut entries: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(describe).collect();
        entries.sort_unstable();
        let mut total = 0u64;
        for (_, bytes, path) in entries.into_iter().rev() {
            total = total.saturating_add(bytes);
            if total > self.max_bytes {
                // Another process may have removed it first.
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn checksum(key: &Key, body: &[u8]) -> Key {
    Sha256::new().chain_update(key).chain_update(body).finalize().into()
}

fn key_of(job: &Job<'_>) -> Option<Key> {
    let (options, files, mut hasher) = (job.options, includes::reachable(job)?, Sha256::new());
    // The version has no patch level, so the file's size and time identify the exact build.
    let file = fs::metadata(&job.nvrtc.path).ok()?;
    let compiler = (job.nvrtc.version, &job.nvrtc.path, file.len(), file.modified().ok());
    let settings = (options.name(), &job.flags, &options.headers, &options.name_expressions);
    let current_dir = std::env::current_dir().ok().filter(|_| !files.is_empty());
    let described = format!("{compiler:?} {settings:?} {current_dir:?}");
    let files =
        files.iter().flat_map(|(path, contents)| [path.as_os_str().as_encoded_bytes(), contents]);
    for field in [FORMAT, described.as_bytes(), job.source.as_bytes()].into_iter().chain(files) {
        hasher.update((field.len() as u64).to_le_bytes());
        hasher.update(field);
    }
    Some(hasher.finalize().into())
}
