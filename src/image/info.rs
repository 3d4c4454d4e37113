//! What an image holds.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::Read;
use std::path::Path;

use super::symbols::Symbols;
use super::unpack::Budget;
use super::writes::Code;
use super::{GlobalInfo, KernelInfo, LaunchBounds, archive, cubin, elf, fatbin, ptx, text};
use crate::base::{Error, ErrorKind, Result, Version, bail, error};

/// The kernels and variables in PTX, a cubin or a fatbin, read with no driver and no GPU.
///
/// ```
/// let image = cudrive::ImageInfo::parse_file("kernels/vector.ptx")?;
/// let saxpy = &image.kernels()?[0];
/// let sizes: Vec<usize> = saxpy.params().unwrap().iter().map(|param| param.size()).collect();
/// assert_eq!((saxpy.name(), &sizes[..]), ("saxpy", &[4, 8, 8, 4][..]));
/// # Ok::<(), cudrive::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ImageInfo {
    pub(super) format: ImageFormat,
    pub(super) variants: Vec<ImageVariant>,
    /// For a library's image, the number of joined fatbins that the driver did not load.
    pub(super) fatbins_left_out: usize,
}

/// The format of an image or of a variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ImageFormat {
    /// Text that the driver compiles for the target or any later GPU.
    Ptx,
    /// Machine code for one family of GPUs.
    Cubin,
    /// A bundle of variants.
    Fatbin,
    /// A variant that is neither PTX nor a cubin, such as LTO IR. A later release may give such a
    /// format its own name, so match this case with `_`.
    Other,
    /// The host's object file, shared library or executable, from [`ImageInfo::scan`].
    HostCode,
    /// An archive of object files, from [`ImageInfo::scan`].
    StaticLibrary,
}

/// An image's code for one target. PTX and a cubin have one variant each.
#[derive(Clone, Debug)]
pub struct ImageVariant {
    pub(super) format: ImageFormat,
    pub(super) target: String,
    pub(super) ptx_version: Option<Version>,
    pub(super) is_compressed: bool,
    /// For a cubin, the target of the PTX that it was compiled from, such as 75.
    pub(super) source_architecture: Option<u64>,
    pub(super) symbols: Result<Symbols>,
}

impl ImageInfo {
    /// The size of the largest image that cudrive reads or loads: 1 GiB.
    pub const MAX_BYTES: usize = 1 << 30;
    /// The limit on the total decompressed size of a fatbin's variants: 1 GiB.
    pub const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;
    /// The limit on how deeply braces may nest in PTX. Fatbins do not nest.
    pub const MAX_NESTING: usize = 256;

    /// Reads an image from memory.
    ///
    /// PTX may be UTF-8 or UTF-16, with any line endings. PTX instructions are not checked. Fatbins
    /// that are joined end to end, as in a program's `.nv_fatbin` section, are read as one image.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidImage`] if the image is damaged, exceeds a limit, or is not PTX, a cubin
    /// or a fatbin.
    pub fn parse(image: impl AsRef<[u8]>) -> Result<Self> {
        let (info, _) = Self::read(image.as_ref(), Budget::Refusing(Self::MAX_DECOMPRESSED_BYTES))?;
        info.variants.iter().try_for_each(ImageVariant::check).map(|()| info)
    }

    /// Reads an image from a file.
    ///
    /// # Errors
    /// [`ErrorKind::Io`] if the file cannot be read, and the errors of [`parse`](Self::parse).
    pub fn parse_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let info = read_file(path).and_then(Self::parse);
        info.map_err(|error| error.prefix(format_args!("cannot read {path:?}")))
    }

    /// Reads an image, and also returns the bytes to pass to the driver. Damage that cannot crash
    /// the driver is recorded in the variants, because the driver's compiler describes such damage
    /// better.
    pub(super) fn read(image: &[u8], mut budget: Budget) -> Result<(Self, Cow<'_, [u8]>)> {
        check_size(image.len() as u64, Self::MAX_BYTES)?;
        let (format, variants, checked) = if image.starts_with(elf::MAGIC) {
            (ImageFormat::Cubin, vec![cubin::read(image)?], image.into())
        } else if image.starts_with(fatbin::MAGIC) {
            let variants = fatbin::read_joined(image, &mut budget)?;
            if variants.is_empty() {
                bail!(InvalidImage, "the fatbin is damaged or holds no code");
            }
            (ImageFormat::Fatbin, variants, image.into())
        } else if image.starts_with(archive::MAGIC) {
            bail!(
                InvalidImage,
                "this is a static library, not PTX, a cubin or a fatbin: pass it to link_library, \
                 list its kernels with ImageInfo::scan, or extract them with cuobjdump"
            );
        } else if image.starts_with(fatbin::WRAPPER_MAGIC) {
            bail!(
                InvalidImage,
                "this is a fatbin wrapper, which holds only pointers: pass the fatbin that it points to"
            );
        } else {
            let mut text = text::normalize(image)?;
            let variant = ptx::read(&text, None)?;
            text.truncate(text.find('\0').unwrap_or(text.len()));
            (ImageFormat::Ptx, vec![variant], text.into_bytes().into())
        };
        Ok((Self { format, variants, fatbins_left_out: 0 }, checked))
    }

    /// Describes the result of a link by adding the variants of `inputs` to `output`.
    pub(crate) fn linked(inputs: Vec<Self>, mut output: Self) -> Self {
        for input in inputs {
            output.variants.extend(input.variants);
            output.fatbins_left_out += input.fatbins_left_out;
        }
        output
    }

    /// Adds a hint to an error about missing code: the code may be in a fatbin that was not loaded.
    pub(crate) fn explain_left_out(&self, error: Error) -> Error {
        match self.fatbins_left_out {
            0 => error,
            count => error.prefix(format_args!(
                "the image has fatbins joined end to end, and the driver takes only the first and \
                 leaves out {count} more, so pass each fatbin by itself"
            )),
        }
    }

    /// Returns the kernel's launch bounds from the variant that best matches `architecture`, such
    /// as 90.
    pub(crate) fn launch_bounds(&self, kernel: &str, architecture: u32) -> Option<LaunchBounds> {
        let candidates = self.variants.iter().filter_map(|variant| {
            let found = variant.kernels().ok()?.iter().find(|other| other.name() == kernel)?;
            let target = variant.architecture()?;
            // The driver prefers a cubin, and a cubin runs only within its major version.
            let is_cubin = variant.format == ImageFormat::Cubin;
            let can_run = target <= architecture && (!is_cubin || target / 10 == architecture / 10);
            can_run.then_some(((is_cubin, target), found.bounds))
        });
        candidates.max_by_key(|&(rank, _)| rank).map(|(_, bounds)| bounds)
    }

    /// Returns the variants whose symbols are listed. Variants that are neither PTX nor a cubin
    /// count only if the image has nothing else.
    fn listed_variants(&self) -> impl Iterator<Item = &ImageVariant> {
        let is_other = |variant: &ImageVariant| variant.format == ImageFormat::Other;
        let has_nothing_else = self.variants.iter().all(is_other);
        self.variants.iter().filter(move |variant| has_nothing_else || !is_other(variant))
    }

    /// Returns the image's format.
    pub fn format(&self) -> ImageFormat {
        self.format
    }

    /// Returns the image's code for each target.
    pub fn variants(&self) -> &[ImageVariant] {
        &self.variants
    }

    /// Returns the kernels of all variants, in order.
    ///
    /// A kernel that is in several variants is listed once, unless its parameter sizes differ. If
    /// the variants disagree on a parameter's offset, that offset is marked as not exact.
    ///
    /// LTO IR is left out, because its kernels are unknown until it is linked. So the list may be
    /// partial if a fatbin with only LTO IR is joined to other fatbins. [`ImageVariant::kernels`]
    /// fails for the variants of that fatbin.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] if the image holds only LTO IR, or if a compressed variant cannot
    /// be read. Reading a compressed variant needs the feature `decompress`.
    pub fn kernels(&self) -> Result<Vec<KernelInfo>> {
        self.listed_variants().try_for_each(|variant| variant.kernels().map(drop))?;
        Ok(self.readable_kernels())
    }

    pub(crate) fn readable_kernels(&self) -> Vec<KernelInfo> {
        let (mut kernels, mut positions) = (Vec::<KernelInfo>::new(), HashMap::new());
        for kernel in self.variants.iter().flat_map(ImageVariant::kernels).flatten() {
            let sizes = kernel.params.as_ref().map(|params| Vec::from_iter(params.sizes()));
            let position = *positions.entry((kernel.name(), sizes)).or_insert(kernels.len());
            match kernels.get_mut(position) {
                Some(known) => known.merge(kernel),
                None => kernels.push(kernel.clone()),
            }
        }
        let is_unread = |variant: &ImageVariant| {
            variant.symbols.is_err() && variant.format != ImageFormat::Other
        };
        if self.variants.iter().any(is_unread) {
            let lists = kernels.iter_mut().flat_map(|kernel| &mut kernel.params);
            lists.for_each(|list| list.change_code().has_other = true);
        }
        kernels
    }

    /// Returns the variables of all variants, in order and without duplicates.
    ///
    /// For PTX, the list has the variables defined at module scope. It leaves out `.extern`
    /// declarations and variables inside functions.
    ///
    /// # Errors
    /// The same as for [`kernels`](Self::kernels).
    pub fn globals(&self) -> Result<Vec<GlobalInfo>> {
        let all = self.listed_variants().map(ImageVariant::globals).collect::<Result<Vec<_>>>()?;
        let mut seen = HashSet::new();
        Ok(all.into_iter().flatten().filter(|&global| seen.insert(global)).cloned().collect())
    }
}

impl ImageVariant {
    /// Returns the variant's format.
    pub fn format(&self) -> ImageFormat {
        self.format
    }

    /// Returns the architecture that the variant was compiled for, such as `sm_90`.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// Returns the number in the target, such as 90.
    pub(super) fn architecture(&self) -> Option<u32> {
        self.target.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok()
    }

    /// Fails if the variant has recorded damage.
    pub(super) fn check(&self) -> Result<()> {
        let damage =
            self.symbols.as_ref().err().filter(|error| error.kind() == ErrorKind::InvalidImage);
        damage.cloned().map_or(Ok(()), Err)
    }

    /// Replaces what is known of the kernels' code.
    pub(super) fn set_code(&mut self, code: &Code) {
        let kernels = self.symbols.iter_mut().flat_map(|symbols| &mut symbols.kernels);
        kernels
            .flat_map(|kernel| &mut kernel.params)
            .for_each(|list| list.change_code().clone_from(code));
    }

    /// Returns the PTX ISA version, or `None` if the variant is not readable PTX.
    pub fn ptx_version(&self) -> Option<Version> {
        self.ptx_version
    }

    /// Returns whether the variant is compressed in its fatbin.
    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// Returns the variant's kernels, in order. The list is empty for a variant of [another
    /// format](ImageFormat::Other).
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] if the variant's fatbin has no PTX or cubin, or if the variant is
    /// compressed and cannot be read. Reading a compressed variant needs the feature `decompress`.
    pub fn kernels(&self) -> Result<&[KernelInfo]> {
        self.symbols.as_ref().map(|symbols| &symbols.kernels[..]).map_err(Clone::clone)
    }

    /// Returns the variant's variables, in order.
    ///
    /// # Errors
    /// The same as for [`kernels`](Self::kernels).
    pub fn globals(&self) -> Result<&[GlobalInfo]> {
        self.symbols.as_ref().map(|symbols| &symbols.globals[..]).map_err(Clone::clone)
    }
}

/// Writes the format and the target, such as `PTX 8.0 for sm_75`.
impl fmt::Display for ImageVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.format, self.ptx_version) {
            (ImageFormat::Ptx, Some(version)) => write!(f, "PTX {version}"),
            (ImageFormat::Ptx, None) => write!(f, "PTX"),
            (ImageFormat::Cubin, _) => write!(f, "a cubin"),
            _ => write!(f, "other code"),
        }?;
        write!(f, " for {}", self.target)
    }
}

fn check_size(bytes: u64, limit: usize) -> Result<()> {
    (bytes <= limit as u64)
        .then_some(())
        .ok_or_else(|| error!(InvalidImage, "the image is larger than the limit of {limit} bytes"))
}

/// Reads a file of up to the size of an image.
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    read_up_to(path, |_| ImageInfo::MAX_BYTES)
}

/// Reads a file whose first bytes decide its size limit. A pipe or a device may never end.
pub(super) fn read_up_to(path: &Path, limit_for: impl Fn(&[u8]) -> usize) -> Result<Vec<u8>> {
    let failed = |reason: std::io::Error| error!(Io, "{reason}").with_source(reason);
    let (file, mut bytes) = (std::fs::File::open(path).map_err(failed)?, Vec::new());
    (&file).take(64).read_to_end(&mut bytes).map_err(failed)?;
    let (len, limit) = (file.metadata().map_err(failed)?.len(), limit_for(&bytes));
    check_size(len, limit)?;
    bytes.reserve_exact(len as usize);
    file.take((limit + 1 - bytes.len()) as u64).read_to_end(&mut bytes).map_err(failed)?;
    check_size(bytes.len() as u64, limit).map(|()| bytes)
}
