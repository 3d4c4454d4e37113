//! A kernel's parameters.

use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use super::writes::Code;

/// One parameter of a kernel. Two are equal if they have the same layout and kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    offset: usize,
    size: usize,
    kind: ParamKind,
    is_offset_exact: bool,
    /// The offset is a compiler's or the driver's for some GPU, and no guess.
    is_offset_real: bool,
    is_written: Uncompared,
}

/// Programs compare the parameters of different kernels, to see whether the same arguments fit.
#[derive(Clone, Copy, Debug, Eq)]
struct Uncompared(Option<bool>);

/// As much of a parameter's type as PTX tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParamKind {
    /// A `float` or a `double`.
    Float,
    /// An integer, signed or not, or a pointer.
    Integer,
    /// A struct, or anything in a cubin.
    Unknown,
}

impl Param {
    pub(crate) fn new(offset: usize, size: usize, kind: ParamKind, is_offset_exact: bool) -> Self {
        Self {
            offset,
            size,
            kind,
            is_offset_exact,
            is_offset_real: is_offset_exact,
            is_written: Uncompared(None),
        }
    }

    /// Returns the parameter's offset in the kernel's parameter block, in bytes.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Returns whether [`offset`](Self::offset) holds on every GPU that the code is for. PTX alone can't
    /// settle the offset of a parameter that is aligned beyond 16 bytes, nor of those after one.
    pub fn is_offset_exact(&self) -> bool {
        self.is_offset_exact
    }

    /// Returns the parameter's size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns whether the parameter is a float or an integer, if that is known.
    #[inline]
    pub fn kind(&self) -> ParamKind {
        self.kind
    }

    /// Returns whether the kernel writes to the memory that the parameter points to, or `None` if that is unknown.
    ///
    /// The answer comes from following the parameter through the kernel's PTX and the functions that the kernel
    /// calls. `Some(false)` is certain. `Some(true)` means that the address of a store or an atomic derives from
    /// the parameter, although that instruction might never run. For a struct, the answer covers all of its
    /// pointers. The [manual](crate::manual::kernels#what-a-kernel-writes) lists what makes the answer unknown.
    ///
    /// ```
    /// let image = cudrive::ImageInfo::parse_file("kernels/vector.ptx")?;
    /// // saxpy(float a, const float *x, float *y, unsigned n)
    /// let saxpy = &image.kernels()?[0];
    /// let written: Vec<_> = saxpy.params().unwrap().iter().map(|param| param.is_written()).collect();
    /// assert_eq!(written, [false, false, true, false].map(Some));
    /// # Ok::<(), cudrive::Error>(())
    /// ```
    #[inline]
    pub fn is_written(&self) -> Option<bool> {
        self.is_written.0
    }

    pub(super) fn with_written(self, is_written: Option<bool>) -> Self {
        Self { is_written: Uncompared(is_written), ..self }
    }

    /// Takes in the same parameter as another target has it.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.is_offset_exact &= other.is_offset_exact && self.offset == other.offset;
        if other.is_offset_real && !self.is_offset_real {
            (self.offset, self.is_offset_real) = (other.offset, true);
        }
        self.learn_kind(other);
    }

    fn learn_kind(&mut self, other: &Self) {
        if self.kind == ParamKind::Unknown {
            self.kind = other.kind;
        }
    }
}

impl PartialEq for Uncompared {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Uncompared {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// A kernel's parameters, with the code from which to find out on request which are written.
#[derive(Clone, Debug)]
pub(crate) struct ParamList {
    /// With nothing known of writes.
    pub layout: Vec<Param>,
    pub code: Code,
    traced: OnceLock<Vec<Param>>,
}

impl ParamList {
    /// Creates a list whose kernel has unknown code.
    pub fn new(layout: Vec<Param>) -> Self {
        Self { layout, code: Code::unknown(), traced: OnceLock::new() }
    }

    /// Creates a list from the driver's `layout`, with what the image has `declared` if the two agree.
    pub fn confirmed(layout: Vec<Param>, declared: Option<&Self>) -> Self {
        let mut list = Self::new(layout);
        if let Some(declared) = declared.filter(|declared| declared.sizes().eq(list.sizes())) {
            list.layout
                .iter_mut()
                .zip(&declared.layout)
                .for_each(|(own, typed)| own.learn_kind(typed));
            list.code = declared.code.clone();
        }
        list
    }

    /// Returns the parameters with [`Param::is_written`]. The first call reads the kernel's PTX.
    #[inline]
    pub fn traced(&self) -> &[Param] {
        self.traced.get_or_init(|| self.code.trace(&self.layout))
    }

    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.layout.iter().map(Param::size)
    }

    /// Takes in the same kernel's list for another target, which has the same sizes.
    pub(super) fn merge(&mut self, other: &Self) {
        self.layout.iter_mut().zip(&other.layout).for_each(|(own, other)| own.merge(other));
        self.change_code().merge(&other.code);
    }

    pub(super) fn change_code(&mut self) -> &mut Code {
        self.traced.take();
        &mut self.code
    }
}

impl PartialEq for ParamList {
    fn eq(&self, other: &Self) -> bool {
        self.layout == other.layout
    }
}

impl Eq for ParamList {}
