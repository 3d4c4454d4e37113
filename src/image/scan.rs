//! Finding the device code in any file that holds some.

use std::num::NonZero;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::info::read_up_to;
use super::unpack::Budget;
use super::writes::Code;
use super::{ImageFormat, ImageInfo, ImageVariant, archive, cubin, elf, fatbin, host, text};
use crate::base::{Error, Result, bail, error};

const MOST_HOST_BYTES: usize = 8 << 30;
/// All of a file's code may decompress to this multiple of the file's size. NVIDIA's libraries stay below 10.
const MOST_GROWTH: usize = 64;
/// Each thread holds one decompressed entry.
const MOST_THREADS: usize = 8;
const THIN_ARCHIVE: &[u8] = b"!<thin>\n";

/// What [`ImageInfo::scan`] reads. By default it reads everything.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ScanOptions {
    architectures: Vec<u32>,
    skips_writes: bool,
}

impl ScanOptions {
    /// Creates the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads only the variants for this architecture, such as 90 for `sm_90` and `sm_90a`. Call the method again to
    /// add another architecture. The other variants of a fatbin are not decompressed.
    pub fn architecture(mut self, architecture: u32) -> Self {
        self.architectures.push(architecture);
        self
    }

    /// Keeps no PTX, which leaves [`Param::is_written`](crate::Param::is_written) unknown for every pointer.
    /// Listing the parameters of thousands of kernels is then several times faster.
    pub fn skip_writes(mut self, skip: bool) -> Self {
        self.skips_writes = skip;
        self
    }

    fn wants(&self, architecture: u64) -> bool {
        let mut wanted = self.architectures.iter();
        wanted.len() == 0 || wanted.any(|&wanted| u64::from(wanted) == architecture)
    }

    fn apply(&self, mut variants: Vec<ImageVariant>) -> Vec<ImageVariant> {
        variants.retain(|variant| self.wants(variant.architecture().unwrap_or(0).into()));
        if self.skips_writes {
            variants.iter_mut().for_each(|variant| variant.set_code(&Code::unknown()));
        }
        variants
    }
}

/// # Object files, libraries and executables
impl ImageInfo {
    /// Reads all the device code in an object file, a static or shared library, an executable, or anything that
    /// [`parse`](Self::parse) reads. Host code can be 64-bit ELF or Windows COFF.
    ///
    /// Several fatbins are read on up to 8 threads. A file with no device code gives an image with no variants.
    ///
    /// ```no_run
    /// use cudrive::{ImageInfo, ScanOptions};
    ///
    /// let image = ImageInfo::scan_file("libcublas.so", &ScanOptions::new().architecture(90))?;
    /// println!("{} kernels", image.kernels()?.len());
    /// # Ok::<(), cudrive::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidImage`](crate::ErrorKind::InvalidImage) if the file is damaged, and the message says where. Also if
    /// one fatbin decompresses to more than [`MAX_DECOMPRESSED_BYTES`](Self::MAX_DECOMPRESSED_BYTES), or all of them
    /// together to more than that and more than 64 times the file's size.
    pub fn scan(file: impl AsRef<[u8]>, options: &ScanOptions) -> Result<Self> {
        let mut scan = Scan { file: file.as_ref(), pieces: Vec::new() };
        let Scan { file, .. } = scan;
        let format = if file.starts_with(archive::MAGIC) {
            for (offset, object) in archive::objects(file)? {
                scan.add_object(object).map_err(|error| archive::in_member(error, offset))?;
            }
            ImageFormat::StaticLibrary
        } else if file.starts_with(THIN_ARCHIVE) {
            bail!(
                InvalidImage,
                "this is a thin archive, which only names its object files: read those instead"
            );
        } else if host::is_host_code(file) {
            scan.add_object(file)?;
            ImageFormat::HostCode
        } else if file.starts_with(fatbin::MAGIC) {
            scan.add_object(file)?;
            ImageFormat::Fatbin
        } else if file.starts_with(elf::MAGIC) && !cubin::is_cubin(file)? {
            bail!(
                InvalidImage,
                "this ELF file is damaged, or is not for a 64-bit little-endian machine"
            );
        } else {
            let Self { format, variants, .. } = Self::parse(file).map_err(name_host_formats)?;
            return Ok(Self { format, variants: options.apply(variants), fatbins_left_out: 0 });
        };
        scan.check_growth()?;
        let variants = scan.read_all(options)?;
        if format == ImageFormat::Fatbin && variants.is_empty() && options.architectures.is_empty()
        {
            bail!(InvalidImage, "the fatbin is damaged or holds no code");
        }
        Ok(Self { format, variants, fatbins_left_out: 0 })
    }

    /// Reads a file as [`scan`](Self::scan) does. Host code and static libraries can be up to 8 GiB.
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file cannot be read, and the errors of `scan`.
    pub fn scan_file(path: impl AsRef<Path>, options: &ScanOptions) -> Result<Self> {
        let limit =
            |start: &[u8]| match start.starts_with(archive::MAGIC) || host::is_host_code(start) {
                true => MOST_HOST_BYTES,
                false => Self::MAX_BYTES,
            };
        let path = path.as_ref();
        let info = read_up_to(path, limit).and_then(|file| Self::scan(file, options));
        info.map_err(|error| error.prefix(format_args!("cannot read {path:?}")))
    }
}

/// Extends the error for an unknown format with the formats that only a scan reads.
fn name_host_formats(error: Error) -> Error {
    match error.to_string().starts_with(text::UNKNOWN_FORMAT) {
        true => error!(InvalidImage, "{error}, nor an object file, a library or an executable"),
        false => error,
    }
}

struct Scan<'a> {
    file: &'a [u8],
    /// The fatbins and cubins that have been found in the file.
    pieces: Vec<&'a [u8]>,
}

impl<'a> Scan<'a> {
    /// Anything else, such as the metadata in a Rust library, holds no device code.
    fn add_object(&mut self, data: &'a [u8]) -> Result<()> {
        if data.starts_with(fatbin::MAGIC) {
            // As the driver does, this ignores what follows a fatbin, unless that looks like more of them.
            let rest = self.add_fatbins(data)?;
            let has_more = rest.windows(fatbin::MAGIC.len()).any(|bytes| bytes == fatbin::MAGIC);
            let is_cut_short = !rest.is_empty() && fatbin::MAGIC.starts_with(rest);
            return if has_more || is_cut_short { Err(self.no_fatbin_at(rest)) } else { Ok(()) };
        } else if host::is_host_code(data) {
            for section in host::fatbin_sections(data)? {
                match self.add_fatbins(section)? {
                    [] => {}
                    rest => return Err(self.no_fatbin_at(rest)),
                }
            }
        } else if cubin::is_cubin(data)? {
            self.pieces.push(data);
        }
        Ok(())
    }

    /// Adds the fatbins that are joined at the start of `data`. Returns what follows them and their padding.
    fn add_fatbins(&mut self, mut data: &'a [u8]) -> Result<&'a [u8]> {
        loop {
            data = &data[data.iter().take_while(|&&byte| byte == 0).count()..];
            if !data.starts_with(fatbin::MAGIC) {
                return Ok(data);
            }
            let (_, len) = fatbin::body(data).map_err(|error| self.locate(error, data))?;
            self.pieces.push(&data[..len]);
            data = &data[len..];
        }
    }

    fn check_growth(&self) -> Result<()> {
        let limit =
            ImageInfo::MAX_DECOMPRESSED_BYTES.max(self.file.len().saturating_mul(MOST_GROWTH));
        let mut total = 0usize;
        for piece in self.pieces.iter().filter(|piece| piece.starts_with(fatbin::MAGIC)) {
            let len = fatbin::unpacked_len(piece).map_err(|error| self.locate(error, piece))?;
            total = total.saturating_add(len);
        }
        if total > limit {
            bail!(
                InvalidImage,
                "the file's code decompresses to {total} bytes, and the limit is {limit}"
            );
        }
        Ok(())
    }

    fn read_all(&self, options: &ScanOptions) -> Result<Vec<ImageVariant>> {
        let next = AtomicUsize::new(0);
        let work = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let pieces = indices.map_while(|index| Some((index, *self.pieces.get(index)?)));
            Vec::from_iter(pieces.map(|(index, piece)| (index, self.read(piece, options))))
        };
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = threads.min(MOST_THREADS).min(self.pieces.len());
        let mut read = std::thread::scope(|scope| {
            // If a thread cannot be started, the others do its share.
            let start = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers = Vec::from_iter((1..threads).filter_map(start));
            let mut read = work();
            for helper in helpers {
                read.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            read
        });
        read.sort_unstable_by_key(|&(index, _)| index);
        let lists = read.into_iter().map(|(_, variants)| variants).collect::<Result<Vec<_>>>()?;
        Ok(lists.into_iter().flatten().collect())
    }

    fn read(&self, piece: &[u8], options: &ScanOptions) -> Result<Vec<ImageVariant>> {
        let budget = &mut Budget::Refusing(ImageInfo::MAX_DECOMPRESSED_BYTES);
        let variants = match piece.starts_with(fatbin::MAGIC) {
            true => fatbin::read(piece, budget, &|architecture| options.wants(architecture)),
            false => cubin::read(piece).map(|variant| vec![variant]),
        };
        variants
            .and_then(|all| {
                all.iter().try_for_each(ImageVariant::check).map(|()| options.apply(all))
            })
            .map_err(|error| self.locate(error, piece))
    }

    fn offset_of(&self, part: &[u8]) -> usize {
        part.as_ptr().addr() - self.file.as_ptr().addr()
    }

    fn locate(&self, error: Error, piece: &[u8]) -> Error {
        error
            .prefix(format_args!("the device code at offset {} of the file", self.offset_of(piece)))
    }

    fn no_fatbin_at(&self, rest: &[u8]) -> Error {
        let offset = self.offset_of(rest);
        error!(
            InvalidImage,
            "the file is cut short or damaged: a fatbin should start at offset {offset}"
        )
    }
}
