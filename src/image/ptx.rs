//! The kernel signatures and variables in PTX. Instructions are left for the compiler to judge.

use super::symbols::Symbols;
use super::tokens::Tokens;
use super::{GlobalInfo, GlobalKind, ImageFormat, ImageInfo, ImageVariant, KernelInfo};
use crate::error::error;
use crate::{Error, Param, ParamKind, Result, Version};

/// A parameter's alignment applies to its address, which is a multiple of this at offset zero on every GPU.
const SURE_ALIGNMENT: usize = 16;

struct Reader<'a> {
    text: &'a str,
    tokens: Tokens<'a>,
    version: Option<Version>,
    target: Option<&'a str>,
}

pub(super) fn read(text: &str) -> ImageVariant {
    let text = text.split('\0').next().unwrap_or_default();
    let mut reader = Reader { text, tokens: Tokens::new(text), version: None, target: None };
    let symbols = reader.header().and_then(|()| reader.items());
    let target = reader.target.unwrap_or("an unknown target").to_owned();
    ImageVariant {
        format: ImageFormat::Ptx,
        target,
        ptx_version: reader.version,
        is_compressed: false,
        symbols,
    }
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

    fn items(&mut self) -> Result<Symbols> {
        let (mut symbols, mut is_extern) = (Symbols::default(), false);
        while let Some(token) = self.tokens.next() {
            match token {
                ".entry" => symbols.kernels.extend(self.kernel()?),
                ".func" => _ = self.skip_function()?,
                ".global" | ".const" => {
                    symbols.globals.extend(self.global(token)?.filter(|_| !is_extern))
                }
                "{" => self.skip_block()?,
                "}" | ".param" | ".reg" => {
                    return Err(self.damaged(format_args!("{token} stands outside any function")));
                }
                ".version" => return Err(self.damaged("a second file follows the first")),
                ".visible" | ".weak" | ".extern" if self.tokens.clone().next().is_none() => {
                    return Err(self.cut_short());
                }
                _ => {}
            }
            is_extern = token == ".extern";
        }
        if self.tokens.ran_out_in_comment() { Err(self.cut_short()) } else { Ok(symbols) }
    }

    /// None if it is only declared.
    fn kernel(&mut self) -> Result<Option<KernelInfo>> {
        let name = self.take()?;
        if !is_name(name) {
            return Err(self.damaged("a kernel has no name"));
        }
        let params =
            if self.tokens.clone().next() == Some("(") { self.params()? } else { Some(Vec::new()) };
        Ok(self.skip_function()?.then(|| KernelInfo { name: name.to_owned(), params }))
    }

    fn params(&mut self) -> Result<Option<Vec<Param>>> {
        let (mut params, mut is_opaque, mut is_exact) = (Vec::<Param>::new(), false, true);
        let mut closer = self.take()?;
        while closer != ")" {
            let declaration;
            (declaration, closer) = self.take_until(&[",", ")", "{", "}", ";"])?;
            if declaration
                .iter()
                .any(|token| [".texref", ".samplerref", ".surfref"].contains(token))
            {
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

    /// None if it is not plain data, as a texture reference is not.
    fn global(&mut self, space: &str) -> Result<Option<GlobalInfo>> {
        let (declaration, mut closer) = self.take_until(&["=", ";"])?;
        let mut values = 1usize;
        while closer != ";" {
            closer = self.take()?;
            values += usize::from(closer == ",");
        }
        let kind = match space {
            ".const" => GlobalKind::Constant,
            _ if declaration.contains(&".managed") => GlobalKind::Managed,
            _ => GlobalKind::Device,
        };
        // `name[] = {...}` takes its length from the values.
        let (sized, count) = declaration
            .strip_suffix(&["[", "]"])
            .map_or((&declaration[..], 1), |rest| (rest, values));
        let name = sized.split(|&token| token == "[").next().and_then(<[_]>::last);
        let size = layout(sized).and_then(|(size, ..)| size.checked_mul(count));
        Ok(name.zip(size).map(|(name, size)| GlobalInfo { name: (*name).to_owned(), size, kind }))
    }

    /// Skips the rest of a function, and tells whether it had a body.
    fn skip_function(&mut self) -> Result<bool> {
        let mut is_pragma = false;
        loop {
            match self.take()? {
                "{" => return self.skip_block().map(|()| true),
                ";" if !std::mem::take(&mut is_pragma) => return Ok(false),
                token => is_pragma |= token == ".pragma",
            }
        }
    }

    fn skip_block(&mut self) -> Result<()> {
        let mut depth = 1;
        while depth > 0 {
            match self.take()? {
                "{" if depth == ImageInfo::MAX_NESTING => {
                    return Err(
                        self.damaged(format_args!("braces nest deeper than the limit of {depth}"))
                    );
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

    /// The tokens of one declaration, and the one of `closers` that ends it.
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

    fn cut_short(&self) -> Error {
        error!(InvalidImage, "the PTX is cut short at line {}", self.line())
    }
}

fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c))
}

/// The size, alignment and kind of `[.align N] [.vN] .type [.ptr ...] name [count]...`.
fn layout(declaration: &[&str]) -> Option<(usize, usize, ParamKind)> {
    // An alignment after `.ptr` is the pointee's.
    let own = declaration.split(|&token| token == ".ptr").next()?;
    let (width, kind) = own.iter().find_map(|token| scalar(token))?;
    let lanes = own.iter().find_map(|token| token.strip_prefix(".v").and_then(number)).unwrap_or(1);
    let element = width.checked_mul(lanes)?;
    let align = own
        .windows(2)
        .find(|pair| pair[0] == ".align")
        .map_or(Some(element), |pair| number(pair[1]))?;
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

fn scalar(token: &str) -> Option<(usize, ParamKind)> {
    let (letter, bits) = token.strip_prefix('.')?.split_at_checked(1)?;
    let bits: usize = bits.parse().ok().filter(|bits| [8, 16, 32, 64, 128].contains(bits))?;
    let kind = match letter {
        // Rust has no 16-bit float yet, so its bits may well come as an integer.
        "f" if bits > 16 => ParamKind::Float,
        "u" | "s" => ParamKind::Integer,
        "b" | "f" => ParamKind::Unknown,
        _ => return None,
    };
    Some((bits / 8, kind))
}

fn number(token: &str) -> Option<usize> {
    let digits = token.strip_suffix('U').unwrap_or(token).to_ascii_lowercase();
    let based = [("0x", 16), ("0b", 2), ("0", 8)].into_iter().find_map(|(prefix, radix)| {
        Some((digits.strip_prefix(prefix).filter(|rest| !rest.is_empty())?, radix))
    });
    let (digits, radix) = based.unwrap_or((&digits, 10));
    usize::from_str_radix(digits, radix).ok()
}
