//! `printf` and `assert` in kernels.

use std::ffi::{CString, c_char, c_int};
use std::io::Write;

use super::access::window;
use super::private::Stacks;
use super::program::Builtin;
use crate::error::{Result, error, fail};
use crate::memory;
use crate::ptx::Space;

unsafe extern "C" {
    fn snprintf(buffer: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
}

/// One thread that calls a built-in function.
pub struct Caller<'a> {
    pub stacks: &'a Stacks,
    pub lane: usize,
}

impl Caller<'_> {
    /// `arguments` are the local addresses of the arguments.
    pub fn call(&self, builtin: Builtin, arguments: &[usize]) -> Result {
        let argument = |index: usize, bytes| {
            let address =
                arguments.get(index).ok_or_else(|| error!(LaunchFailed, "too few arguments"))?;
            self.number(window(Space::Local) + *address as u64, bytes)
        };
        let text = self.string(argument(0, 8)?)?;
        match builtin {
            Builtin::Print => {
                let output = self.format(text.as_bytes(), argument(1, 8)?)?;
                let mut stdout = std::io::stdout();
                // As on a device, output that cannot be written is lost without an error.
                let _ = stdout.write_all(&output).and_then(|()| stdout.flush());
                Ok(())
            }
            Builtin::AssertionFailed => {
                let (file, line) = (self.string(argument(1, 8)?)?, argument(2, 4)?);
                let (text, file) = (text.to_string_lossy(), file.to_string_lossy());
                fail!(Assert, "assertion `{text}` failed at {file}:{line}")
            }
        }
    }

    /// Expands a format whose arguments are packed, each at its own alignment, at `next`.
    fn format(&self, mut format: &[u8], mut next: u64) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        while let Some(start) = format.iter().position(|&byte| byte == b'%') {
            output.extend(&format[..start]);
            format = &format[start..];
            let is_conversion = |byte: &u8| !b"0123456789.+-# hlz".contains(byte);
            let Some(end) = format[1..].iter().position(is_conversion) else { break };
            let (directive, rest) = format.split_at(end + 2);
            format = rest;
            let conversion = directive[end + 1];
            let is_long = directive.iter().any(|byte| b"lz".contains(byte));
            let bytes = match conversion {
                b'%' => {
                    output.push(b'%');
                    continue;
                }
                b'c' | b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => {
                    if is_long {
                        8
                    } else {
                        4
                    }
                }
                b's' if !is_long => 8,
                b'p' | b'a' | b'A' | b'e' | b'E' | b'f' | b'F' | b'g' | b'G' => 8,
                _ => {
                    fail!(LaunchFailed, "unsupported printf format `{}`", directive.escape_ascii())
                }
            };
            next = next.next_multiple_of(bytes) + bytes;
            let value = self.number(next - bytes, bytes)?;
            let string = if conversion == b's' { self.string(value)? } else { CString::default() };
            let directive = CString::new(directive).unwrap_or_default();
            let mut buffer = [0u8; 1024];
            let (pointer, size) = (buffer.as_mut_ptr().cast(), buffer.len());
            // SAFETY: the directive takes exactly one argument, of the type that is passed.
            let length = unsafe {
                match conversion.to_ascii_lowercase() {
                    b's' => snprintf(pointer, size, directive.as_ptr(), string.as_ptr()),
                    b'a' | b'e' | b'f' | b'g' => {
                        snprintf(pointer, size, directive.as_ptr(), f64::from_bits(value))
                    }
                    _ if bytes == 4 => snprintf(pointer, size, directive.as_ptr(), value as c_int),
                    _ => snprintf(pointer, size, directive.as_ptr(), value),
                }
            };
            output.extend(&buffer[..(length.max(0) as usize).min(size - 1)]);
        }
        output.extend(format);
        Ok(output)
    }

    fn string(&self, address: u64) -> Result<CString> {
        let bytes = (address..).map(|address| self.byte(address));
        let bytes: Result<Vec<u8>> = bytes.take_while(|byte| !matches!(byte, Ok(0))).collect();
        Ok(CString::new(bytes?).unwrap_or_default())
    }

    fn number(&self, address: u64, bytes: u64) -> Result<u64> {
        (0..bytes).try_fold(0, |value, index| {
            Ok(value | u64::from(self.byte(address + index)?) << (8 * index))
        })
    }

    fn byte(&self, address: u64) -> Result<u8> {
        let local = address.wrapping_sub(window(Space::Local)) as usize;
        if let Some(byte) = self.stacks.byte(self.lane, local) {
            return Ok(byte);
        }
        let allocation = memory::find(address, 1)?;
        // SAFETY: the allocation holds this byte.
        Ok(unsafe { allocation.pointer(address).read() })
    }
}
