//! The functions that the driver gives device code: `printf`, a failed `assert`, and setting a graph's condition.

use std::ffi::{CString, c_char, c_int};

use super::check::Target;
use super::memory::{Manner, Pointer, Value};
use super::thread::{Step, malformed};
use super::{Outcome, Trap};

/// Longer strings are cut off, as is what one conversion prints.
const LONGEST_TEXT: usize = 1 << 16;

#[cfg_attr(all(windows, target_env = "msvc"), link(name = "legacy_stdio_definitions"))]
unsafe extern "C" {
    fn snprintf(buffer: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
}

enum Argument {
    Int(c_int),
    Long(i64),
    Double(f64),
    Text(CString),
}

/// What C prints for one conversion, whose type is that of `argument`.
fn convert(conversion: Vec<u8>, argument: &Argument) -> Vec<u8> {
    let (format, mut text) =
        (CString::new(conversion).unwrap_or_default(), Vec::<u8>::with_capacity(LONGEST_TEXT));
    let (buffer, format) = (text.as_mut_ptr().cast(), format.as_ptr());
    // SAFETY: the format has one conversion, which takes this argument. The call fills as much as it reports and as fits.
    unsafe {
        let len = match *argument {
            Argument::Int(number) => snprintf(buffer, LONGEST_TEXT, format, number),
            Argument::Long(number) => snprintf(buffer, LONGEST_TEXT, format, number),
            Argument::Double(number) => snprintf(buffer, LONGEST_TEXT, format, number),
            Argument::Text(ref string) => snprintf(buffer, LONGEST_TEXT, format, string.as_ptr()),
        };
        text.set_len(usize::try_from(len).unwrap_or(0).min(LONGEST_TEXT - 1));
    }
    text
}

impl Step<'_, '_> {
    /// Gives the function's result.
    pub fn call_builtin(&mut self, name: &str, arguments: &[Value]) -> Outcome<u64> {
        arguments.iter().for_each(|argument| {
            self.check_defined(argument.shadow, "is an argument of the driver's function")
        });
        match (name, &Vec::from_iter(arguments.iter().map(|argument| argument.bits))[..]) {
            ("vprintf", &[0, _]) => Ok(u64::MAX),
            ("vprintf", &[format, values]) => self.printf(format, values),
            ("__assertfail", &[condition, file, line, function, _]) => {
                let mut text = |address| {
                    self.text(address).map(|text| String::from_utf8_lossy(&text).into_owned())
                };
                let (condition, file, function) = (text(condition)?, text(file)?, text(function)?);
                let ([bx, by, bz], [x, y, z]) = (self.block.index, self.thread.index);
                Err(Trap::Assertion(format!(
                    "{file}:{line}: {function}: block: [{bx},{by},{bz}], thread: [{x},{y},{z}] Assertion `{condition}` failed."
                )).into())
            }
            ("cudaGraphSetConditional", &[handle, value]) => {
                Ok(self.memory.set_condition(handle, value as u32).map(|()| 0)?)
            }
            ("vprintf" | "__assertfail" | "cudaGraphSetConditional", _) => Err(malformed()),
            _ => Err(Trap::Unsupported(format!("the external function {name}")).into()),
        }
    }

    fn printed(&mut self, address: u64, size: usize) -> Outcome<u64> {
        let value = self.load(Pointer { address, target: Target::None }, size, Manner::Plain)?;
        self.check_defined(value.shadow, "is printed");
        Ok(value.bits)
    }

    fn text(&mut self, address: u64) -> Outcome<Vec<u8>> {
        let bytes = (0..LONGEST_TEXT as u64)
            .map(|offset| self.printed(address.wrapping_add(offset), 1).map(|byte| byte as u8));
        bytes.take_while(|byte| !matches!(byte, Ok(0))).collect()
    }

    /// `values` is the address of the arguments, each aligned to its size. Gives their number.
    fn printf(&mut self, format: u64, mut values: u64) -> Outcome<u64> {
        let (format, mut output, mut count) = (self.text(format)?, Vec::new(), 0);
        let mut take = |step: &mut Self, size: u64| {
            (values, count) = (values.wrapping_add(2 * size - 1) / size * size, count + 1);
            step.printed(values.wrapping_sub(size), size as usize)
        };
        let mut rest = &format[..];
        while let Some(start) = rest.iter().position(|&byte| byte == b'%') {
            output.extend(&rest[..start]);
            let after = |from: usize, set: &[u8]| {
                from + rest[from..].iter().take_while(|byte| set.contains(byte)).count()
            };
            let flags_end = after(start + 1, b"#0- +123456789.*");
            let end = after(flags_end, b"hlzjt");
            let (mut conversion, size) = (Vec::new(), &rest[flags_end..end]);
            for &byte in &rest[start..flags_end] {
                match byte {
                    b'*' => conversion.extend((take(self, 4)? as i32).to_string().bytes()),
                    _ => conversion.push(byte),
                }
            }
            let (kind, is_long) =
                (rest.get(end).copied().unwrap_or(0), size.iter().any(|&byte| byte != b'h'));
            let (size, argument): (&[u8], _) = match kind {
                b'c' => (b"", Some(Argument::Int(take(self, 4)? as c_int))),
                b'd' | b'i' | b'o' | b'u' | b'x' | b'X' if is_long => {
                    (b"ll", Some(Argument::Long(take(self, 8)? as i64)))
                }
                b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => {
                    (size, Some(Argument::Int(take(self, 4)? as c_int)))
                }
                b'e' | b'E' | b'f' | b'F' | b'g' | b'G' | b'a' | b'A' => {
                    (b"", Some(Argument::Double(f64::from_bits(take(self, 8)?))))
                }
                b'p' => (b"", Some(Argument::Long(take(self, 8)? as i64))),
                b's' => {
                    let text = match take(self, 8)? {
                        0 => b"(null)".to_vec(),
                        address => self.text(address)?,
                    };
                    (b"", Some(Argument::Text(CString::new(text).unwrap_or_default())))
                }
                _ => (b"", None),
            };
            let whole;
            (whole, rest) = rest[start..].split_at((end + 1).min(rest.len()) - start);
            match argument {
                Some(argument) => {
                    output.extend(convert([&conversion, size, &[kind]].concat(), &argument))
                }
                None => output.extend(if whole == b"%%" { b"%" } else { whole }),
            }
        }
        self.block.printed.extend(output.iter().chain(rest));
        Ok(count)
    }
}
