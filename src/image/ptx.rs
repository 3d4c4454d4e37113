//! The kernel signatures and variables in PTX. Instructions are left for the compiler to judge.

use std::collections::HashMap;
use std::sync::Arc;

use super::ptx_variables::{Variables, scalar, vector_lanes};
use super::symbols::{LaunchBounds, Symbols};
use super::tokens::{Tokens, is_name, number};
use super::writes::{Code, Module};
use super::{
    GlobalKind, ImageFormat, ImageInfo, ImageVariant, KernelInfo, Param, ParamKind, ParamList,
};
use crate::base::{Error, Result, Version, bail, error};

/// The first parameter's address is a multiple of this on every GPU. With a larger alignment, a
/// parameter's offset depends on the GPU.
const SURE_ALIGNMENT: usize = 16;

/// The module-scope directives that start a statement, which must end in a `;` or a body.
const STATEMENT_STARTS: [&str; 7] =
    [".visible", ".weak", ".extern", ".common", ".shared", ".alias", ".pragma"];

const OPAQUE_TYPES: [&str; 3] = [".texref", ".samplerref", ".surfref"];

struct Reader<'a> {
    text: &'a str,
    tokens: Tokens<'a>,
    version: Option<Version>,
    target: Option<&'a str>,
    is_cut_short: bool,
}

/// Reads PTX up to the first NUL, as the driver does. Fails if the NUL would hide code. Other
/// damage is recorded in the variant.
///
/// The kernels keep a copy of the text, or else its `packed` form.
pub(super) fn read(text: &str, packed: Option<Module>) -> Result<ImageVariant> {
    let (text, after_nul) = text.split_once('\0').unwrap_or((text, ""));
    let tokens = Tokens::new(text);
    let mut reader = Reader { text, tokens, version: None, target: None, is_cut_short: false };
    let symbols = reader.header().and_then(|()| reader.items(packed));

    let is_the_end = after_nul.trim_matches(|c: char| c == '\0' || c.is_whitespace()).is_empty();
    if !is_the_end && (reader.is_cut_short || has_definitions(after_nul)) {
        bail!(
            InvalidImage,
            "the PTX has a NUL byte at line {}, and the driver would ignore the code after it: \
             remove the NUL, or load each module by itself",
            text.matches('\n').count() + 1
        );
    }
    Ok(ImageVariant {
        format: ImageFormat::Ptx,
        target: reader.target.unwrap_or("an unknown target").to_owned(),
        ptx_version: reader.version,
        is_compressed: false,
        source_architecture: None,
        symbols,
    })
}

impl<'a> Reader<'a> {
    fn header(&mut self) -> Result<()> {
        let mut value_of = |directive| {
            self.tokens.next().filter(|&token| token == directive).and_then(|_| self.tokens.next())
        };
        let version = value_of(".version").and_then(|text| text.split_once('.'));
        self.version = version.and_then(|(major, minor)| {
            Some(Version::new(major.parse().ok()?, minor.parse().ok()?))
        });
        self.target =
            self.version.and_then(|_| value_of(".target")).filter(|target| is_name(target));
        self.target.map(drop).ok_or_else(|| self.damaged("it must start with .version and .target"))
    }

    fn items(&mut self, packed: Option<Module>) -> Result<Symbols> {
        let mut functions = HashMap::new();
        let (mut kernels, mut variables) = (Vec::new(), Variables::default());
        let (mut is_extern, mut is_managed, mut is_in_statement) = (false, false, false);
        while let Some(token) = self.tokens.next() {
            let start = self.text.len() - self.tokens.rest().len();
            match token {
                ".entry" => kernels.extend(self.kernel()?.map(|kernel| (kernel, start))),
                ".func" => functions.extend(self.device_function()?.map(|name| (name, start))),
                ".global" | ".const" => {
                    let declaration = self.tokens.clone();
                    while self.take()? != ";" {}
                    let kind = match token {
                        ".const" => GlobalKind::Constant,
                        _ if is_managed => GlobalKind::Managed,
                        _ => GlobalKind::Device,
                    };
                    if !is_extern {
                        variables.declare(declaration, kind);
                    }
                }
                "{" => self.skip_block()?,
                ";" => {}
                "}" | ".param" | ".reg" => {
                    return Err(self.damaged(format_args!("{token} stands outside any function")));
                }
                ".version" => return Err(self.damaged("a second file follows the first")),
                _ => {
                    is_extern |= token == ".extern";
                    is_managed |= token == ".managed";
                    is_in_statement |= STATEMENT_STARTS.contains(&token)
                        || (token.starts_with('.') && self.tokens.clone().next().is_none());
                    continue;
                }
            }
            (is_extern, is_managed, is_in_statement) = (false, false, false);
        }
        if is_in_statement || self.tokens.ran_out_in_comment() {
            return Err(self.cut_short());
        }
        let module = Arc::new(packed.unwrap_or_else(|| Module::new(self.text, functions)));
        let with_code = |(mut kernel, start): (KernelInfo, usize)| {
            if let Some(params) = &mut kernel.params {
                params.code = Code::in_ptx(module.clone(), start);
            }
            kernel
        };
        let kernels = kernels.into_iter().map(with_code).collect();
        Ok(Symbols { kernels, globals: variables.into_list(self.text) })
    }

    /// Skips a device function. Returns its name, unless it has no body.
    fn device_function(&mut self) -> Result<Option<String>> {
        let mut header = self.tokens.clone();
        let has_body = self.rest_of_function()?.is_some();
        let mut name = header.next().filter(|_| has_body);
        if name == Some("(") {
            name =
                header.take_while(|&token| token != "{").skip_while(|&token| token != ")").nth(1);
        }
        Ok(name.map(str::to_owned))
    }

    /// Reads a kernel. Returns `None` for a declaration with no body.
    fn kernel(&mut self) -> Result<Option<KernelInfo>> {
        let name = self.take()?;
        if !is_name(name) {
            return Err(self.damaged("a kernel has no name"));
        }
        let params =
            if self.tokens.clone().next() == Some("(") { self.params()? } else { Some(Vec::new()) };
        let (params, bounds) = (params.map(ParamList::new), self.rest_of_function()?);
        Ok(bounds.map(|bounds| KernelInfo { name: name.to_owned(), params, bounds }))
    }

    fn params(&mut self) -> Result<Option<Vec<Param>>> {
        let (mut params, mut is_opaque, mut is_exact) = (Vec::<Param>::new(), false, true);
        let mut closer = self.take()?;
        while closer != ")" {
            let declaration;
            (declaration, closer) = self.take_until(&[",", ")", "{", "}", ";"])?;
            if declaration.iter().any(|token| OPAQUE_TYPES.contains(token)) {
                is_opaque = true;
            } else if !(declaration.is_empty() && params.is_empty() && closer == ")") {
                let end = params.last().map_or(0, |last| last.offset() + last.size());
                let is_sound = [",", ")"].contains(&closer)
                    && declaration.iter().filter(|&&token| token == ".param").count() == 1;
                let (size, align, kind) = layout(&declaration)
                    .filter(|_| is_sound)
                    .ok_or_else(|| self.damaged("a parameter is malformed"))?;
                is_exact &= align <= SURE_ALIGNMENT;
                params.push(Param::new(end.next_multiple_of(align), size, kind, is_exact));
            }
        }
        Ok(Some(params).filter(|_| !is_opaque))
    }

    /// Reads the directives before a function's body, and skips the body. Returns `None` if the
    /// function has no body.
    fn rest_of_function(&mut self) -> Result<Option<LaunchBounds>> {
        let (mut bounds, mut is_pragma) = (LaunchBounds::default(), false);
        loop {
            match self.take()? {
                "{" => return self.skip_block().map(|()| Some(bounds)),
                ";" if !std::mem::take(&mut is_pragma) => return Ok(None),
                ".reqntid" => bounds.required_block = self.peek_shape(),
                ".maxntid" => bounds.max_block = self.peek_shape(),
                ".maxclusterrank" => bounds.max_cluster_blocks = self.peek_shape().map(|[x, ..]| x),
                token => is_pragma |= token == ".pragma",
            }
        }
    }

    /// Peeks at one to three comma-separated numbers. A missing number defaults to 1.
    fn peek_shape(&self) -> Option<[u32; 3]> {
        let (mut tokens, mut shape) = (self.tokens.clone(), [1; 3]);
        for size in &mut shape {
            *size = number(tokens.next()?)?.try_into().ok()?;
            if tokens.next() != Some(",") {
                break;
            }
        }
        Some(shape)
    }

    fn skip_block(&mut self) -> Result<()> {
        let mut depth = 1;
        while depth > 0 {
            self.tokens.skip_instructions();
            match self.take()? {
                "{" if depth == ImageInfo::MAX_NESTING => {
                    let why = format!("braces nest deeper than the limit of {depth}");
                    return Err(self.damaged(why));
                }
                "{" => depth += 1,
                "}" => depth -= 1,
                ".entry" => {
                    return Err(self.damaged("a kernel starts inside another, so a } is missing"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn take(&mut self) -> Result<&'a str> {
        self.tokens.next().ok_or_else(|| self.cut_short())
    }

    /// Returns the tokens of one declaration, and the closer that ends the declaration.
    fn take_until(&mut self, closers: &[&str]) -> Result<(Vec<&'a str>, &'a str)> {
        const LONGEST: usize = 64;
        let mut tokens = Vec::new();
        while tokens.len() < LONGEST {
            match self.take()? {
                closer if closers.contains(&closer) => return Ok((tokens, closer)),
                token => tokens.push(token),
            }
        }
        Err(self.damaged("a declaration does not end"))
    }

    fn line(&self) -> usize {
        self.text[..self.text.len() - self.tokens.rest().len()].lines().count().max(1)
    }

    fn damaged(&self, what: impl std::fmt::Display) -> Error {
        error!(InvalidImage, "the PTX is damaged at line {}: {what}", self.line())
    }

    fn cut_short(&mut self) -> Error {
        self.is_cut_short = true;
        error!(InvalidImage, "the PTX is cut short at line {}", self.line())
    }
}

/// Returns whether `text` has the start of a module, a function or a variable, rather than junk.
pub(super) fn has_definitions(text: &str) -> bool {
    let scan = |text| {
        let tokens = Tokens::new(text);
        tokens.clone().zip(tokens.skip(1)).any(|pair| match pair {
            (".version", next) => next.starts_with(|c: char| c.is_ascii_digit()),
            (".entry" | ".func", next) => is_name(next) || next == "(",
            (".global" | ".const", next) => next.starts_with('.'),
            _ => false,
        })
    };
    // The first line may be the rest of a comment or a string.
    scan(text) || text.split_once('\n').is_some_and(|(_, later_lines)| scan(later_lines))
}

/// Returns the size, alignment and kind of `[.align N] [.vN] .type [.ptr ...] name [count]...`.
fn layout(declaration: &[&str]) -> Option<(usize, usize, ParamKind)> {
    // An alignment after `.ptr` is the pointee's.
    let own = declaration.split(|&token| token == ".ptr").next()?;
    let (width, kind) = own.iter().find_map(|token| scalar(token))?;
    let lanes = own.iter().find_map(|token| vector_lanes(token)).unwrap_or(1);
    let element = width.checked_mul(lanes)?;
    // `ptxas` takes the largest alignment, counting the type's own, and ignores any after the type.
    let before_type = own.split(|token| scalar(token).is_some()).next()?;
    let mut align = element;
    for pair in before_type.windows(2).filter(|pair| pair[0] == ".align") {
        align = align.max(number(pair[1]).filter(|stated| stated.is_power_of_two())?);
    }
    let (mut rest, mut size) = (declaration, element);
    while let [start @ .., "[", count, "]"] = rest {
        (rest, size) = (start, size.checked_mul(number(count)?)?);
    }
    let kind =
        if rest.len() == declaration.len() && lanes == 1 { kind } else { ParamKind::Unknown };
    let is_sound =
        is_name(rest.last()?) && align.is_power_of_two() && size.max(align) <= u32::MAX as usize;
    is_sound.then_some((size, align, kind))
}
