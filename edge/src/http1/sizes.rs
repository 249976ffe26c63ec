//! Holds the size lines of a chunked body to the standard, before Pingora decodes them.
//!
//! Its decoder takes an empty line for the last chunk, and lets a bare LF stand in an extension. A
//! proxy in front may read either differently, and the two would then disagree on where the next
//! request starts.

use crate::message::Fault;

#[derive(Clone, Copy, Default)]
pub(super) enum SizeLines {
    #[default]
    LineStart,
    Digits(u64),
    Extension(u64),
    LineFeed(u64),
    /// What is left of a chunk, with its closing CRLF.
    Data(u64),
    Ended,
}

impl SizeLines {
    /// `bytes` continue what has been checked so far.
    pub(super) fn check(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while let Some(&byte) = bytes.first() {
            let digit = char::from(byte).to_digit(16).map(u64::from);
            let mut used = 1;
            *self = match (*self, byte, digit) {
                (Self::Ended, ..) => break,
                (Self::Data(left), ..) => {
                    used = left.min(bytes.len() as u64);
                    if used == left { Self::LineStart } else { Self::Data(left - used) }
                }
                (Self::LineStart, _, Some(digit)) => Self::Digits(digit),
                (Self::Digits(size), _, Some(digit)) if size < 1 << 56 => Self::Digits(size << 4 | digit),
                (Self::Digits(size) | Self::Extension(size), b'\r', _) => Self::LineFeed(size),
                (Self::Digits(size), b';' | b' ' | b'\t', _) => Self::Extension(size),
                (Self::Extension(size), ..) if byte != b'\n' => Self::Extension(size),
                (Self::LineFeed(0), b'\n', _) => Self::Ended,
                (Self::LineFeed(size), b'\n', _) => Self::Data(size + 2),
                _ => return Err(Fault::Malformed("malformed chunk size")),
            };
            bytes = &bytes[used as usize..];
        }
        Ok(())
    }
}
