//! What an image holds.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use super::symbols::Symbols;
use super::unpack::Budget;
use super::{GlobalInfo, KernelInfo, LaunchBounds, archive, cubin, elf, fatbin, ptx, text};
use crate::error::error;
use crate::{Error, ErrorKind, Param, Result, Version};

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
    format: ImageFormat,
    variants: Vec<ImageVariant>,
    /// Of a library's image: how many fatbins were joined to the one that was loaded.
    pub(super) fatbins_left_out: usize,
}

/// The form of an image, or of a variant in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ImageFormat {
    /// Text that the driver compiles for the target or any later GPU.
    Ptx,
    /// Machine code for one family of GPUs.
    Cubin,
    /// A bundle of variants.
    Fatbin,
    /// A variant that is neither PTX nor a cubin, such as input for link-time optimisation. A later
    /// release may name such a format, so match it with `_`.
    Other,
}

/// The code for one target. Only a fatbin has more than one.
#[derive(Clone, Debug)]
pub struct ImageVariant {
    pub(super) format: ImageFormat,
    pub(super) target: String,
    pub(super) ptx_version: Option<Version>,
    pub(super) is_compressed: bool,
    pub(super) symbols: Result<Symbols>,
}

impl ImageInfo {
    /// The size of the largest image that cudrive reads or loads: 1 GiB.
    pub const MAX_BYTES: usize = 1 << 30;
    /// The most that a fatbin's variants may decompress to in all: 1 GiB.
    pub const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;
    /// The deepest nesting of braces in PTX. A fatbin never holds another.
    pub const MAX_NESTING: usize = 256;

    /// Reads an image. One that is damaged or beyond the limits is an error that says why.
    ///
    /// PTX may be UTF-8 or UTF-16, with any line ends. Its instructions are not checked. Fatbins that are
    /// joined end to end, as in a program's `.nv_fatbin` section, are read as one.
    pub fn parse(image: impl AsRef<[u8]>) -> Result<Self> {
        let (info, _) = Self::read(image.as_ref(), Budget::Refusing(Self::MAX_DECOMPRESSED_BYTES))?;
        let mut errors = info.variants.iter().filter_map(|variant| variant.symbols.as_ref().err());
        let damage = errors.find(|error| error.kind() == ErrorKind::InvalidImage).cloned();
        damage.map_or(Ok(info), Err)
    }

    /// As [`parse`](Self::parse), from a file.
    pub fn parse_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_file(path)
            .and_then(Self::parse)
            .map_err(|e| e.prefix(format_args!("cannot read {path:?}")))
    }

    /// Also gives the image as the driver wants it. Damage that the driver is sure to survive is left
    /// in the variants, since its compiler says more.
    pub(super) fn read(image: &[u8], mut budget: Budget) -> Result<(Self, Cow<'_, [u8]>)> {
        check_size(image.len() as u64)?;
        let (format, variants, checked) = if image.starts_with(elf::MAGIC) {
            (ImageFormat::Cubin, vec![cubin::read(image)?], image.into())
        } else if image.starts_with(fatbin::MAGIC) {
            let variants = fatbin::read_joined(image, &mut budget)?;
            if variants.is_empty() {
                return Err(error!(InvalidImage, "the fatbin is damaged or holds no code"));
            }
            (ImageFormat::Fatbin, variants, image.into())
        } else if image.starts_with(archive::MAGIC) {
            return Err(error!(
                InvalidImage,
                "this is a static library, not PTX, a cubin or a fatbin: pass it to link_library, \
                 or extract its kernels with cuobjdump"
            ));
        } else if image.starts_with(fatbin::WRAPPER_MAGIC) {
            return Err(error!(
                InvalidImage,
                "this is a fatbin wrapper, which holds only pointers: pass the fatbin that it points to"
            ));
        } else {
            let mut text = text::normalize(image)?;
            let variant = ptx::read(&text)?;
            text.truncate(text.find('\0').unwrap_or(text.len()));
            (ImageFormat::Ptx, vec![variant], text.into_bytes().into())
        };
        Ok((Self { format, variants, fatbins_left_out: 0 }, checked))
    }

    /// What linking `inputs` gives, as far as they tell.
    pub(crate) fn linked(inputs: Vec<Self>, mut output: Self) -> Self {
        for input in inputs {
            output.variants.extend(input.variants);
            output.fatbins_left_out += input.fatbins_left_out;
        }
        output
    }

    /// Adds to an error about missing code that the code may be in a fatbin that was not loaded.
    pub(crate) fn explain_left_out(&self, error: Error) -> Error {
        match self.fatbins_left_out {
            0 => error,
            count => error.prefix(format_args!(
                "the image has fatbins joined end to end, and the driver takes only the first and \
                 leaves out {count} more, so pass each fatbin by itself"
            )),
        }
    }

    /// What the kernel declares in the variant that is nearest to a GPU of this architecture, such as 90.
    pub(crate) fn launch_bounds(&self, kernel: &str, architecture: u32) -> Option<LaunchBounds> {
        let candidates = self.variants.iter().filter_map(|variant| {
            let found = variant.kernels().ok()?.iter().find(|other| other.name() == kernel)?;
            let target: u32 =
                variant.target.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok()?;
            // The driver prefers a cubin, and a cubin runs only within its major version.
            let is_cubin = variant.format == ImageFormat::Cubin;
            let can_run = target <= architecture && (!is_cubin || target / 10 == architecture / 10);
            can_run.then_some(((is_cubin, target), found.bounds))
        });
        candidates.max_by_key(|&(rank, _)| rank).map(|(_, bounds)| bounds)
    }

    /// The variants whose symbols make up the image's. Code of another format counts only if there is
    /// nothing else.
    fn listed_variants(&self) -> impl Iterator<Item = &ImageVariant> {
        let is_other = |variant: &ImageVariant| variant.format == ImageFormat::Other;
        let has_nothing_else = self.variants.iter().all(is_other);
        self.variants.iter().filter(move |variant| has_nothing_else || !is_other(variant))
    }

    /// Whether it is PTX, a cubin or a fatbin.
    pub fn format(&self) -> ImageFormat {
        self.format
    }

    /// Its code for each target.
    pub fn variants(&self) -> &[ImageVariant] {
        &self.variants
    }

    /// The kernels of all variants, in order. One that several variants have is listed once, unless
    /// its parameters differ in size. An offset that they do not agree on is not exact.
    ///
    /// A compressed variant needs the feature `decompress`. An image with nothing but LTO IR is an error,
    /// since its kernels are not known until it is linked.
    pub fn kernels(&self) -> Result<Vec<KernelInfo>> {
        self.listed_variants().try_for_each(|variant| variant.kernels().map(drop))?;
        Ok(self.readable_kernels())
    }

    pub(crate) fn readable_kernels(&self) -> Vec<KernelInfo> {
        let (mut kernels, mut positions) = (Vec::<KernelInfo>::new(), HashMap::new());
        for kernel in self.variants.iter().flat_map(|variant| variant.kernels().unwrap_or_default())
        {
            let sizes: Option<Vec<usize>> =
                kernel.params().map(|all| all.iter().map(Param::size).collect());
            let position = *positions.entry((kernel.name(), sizes)).or_insert(kernels.len());
            match kernels.get_mut(position) {
                Some(known) => known.merge(kernel),
                None => kernels.push(kernel.clone()),
            }
        }
        kernels
    }

    /// The variables of all variants, in order and each once. It fails as [`kernels`](Self::kernels) does.
    pub fn globals(&self) -> Result<Vec<GlobalInfo>> {
        let all = self.listed_variants().map(ImageVariant::globals).collect::<Result<Vec<_>>>()?;
        let mut seen = std::collections::HashSet::new();
        Ok(all.into_iter().flatten().filter(|&global| seen.insert(global)).cloned().collect())
    }
}

impl ImageVariant {
    /// Whether it is PTX or a cubin.
    pub fn format(&self) -> ImageFormat {
        self.format
    }

    /// The architecture that it was compiled for, such as `sm_90`.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The version of the language, if it is PTX that could be read.
    pub fn ptx_version(&self) -> Option<Version> {
        self.ptx_version
    }

    /// Whether the fatbin holds it compressed.
    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// Its kernels, in order. If it is compressed, this needs the feature `decompress`. For a variant of
    /// [another format](ImageFormat::Other), the list is empty, or an error if its fatbin has no PTX or cubin.
    pub fn kernels(&self) -> Result<&[KernelInfo]> {
        self.symbols.as_ref().map(|symbols| &symbols.kernels[..]).map_err(Clone::clone)
    }

    /// Its variables, in order. It fails as [`kernels`](Self::kernels) does.
    pub fn globals(&self) -> Result<&[GlobalInfo]> {
        self.symbols.as_ref().map(|symbols| &symbols.globals[..]).map_err(Clone::clone)
    }
}

/// Such as `PTX 8.0 for sm_75`.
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

fn check_size(bytes: u64) -> Result<()> {
    let limit = ImageInfo::MAX_BYTES;
    (bytes <= limit as u64)
        .then_some(())
        .ok_or_else(|| error!(InvalidImage, "the image is larger than the limit of {limit} bytes"))
}

/// Reads no more than an image may have, even from a pipe or a device.
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    let failed = |reason: std::io::Error| error!(Io, "{reason}").with_source(reason);
    let (file, mut bytes) = (std::fs::File::open(path).map_err(failed)?, Vec::new());
    check_size(file.metadata().map_err(failed)?.len())?;
    file.take(ImageInfo::MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(failed)?;
    Ok(bytes)
}
