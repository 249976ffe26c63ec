//! Follows the frames of a stream before the `h3` crate gets them.
//!
//! That would buffer a frame of any declared length, take an empty DATA frame for the end of a body, and panic on a
//! stream that ends inside one.

use bytes::{Buf, Bytes};

const DATA: u64 = 0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Breach {
    #[error("a frame is too large")]
    TooLarge,
    #[error("the stream ends inside a frame")]
    Cut,
}

pub(super) struct Frames {
    pub(super) input: Bytes,
    /// For any frame but DATA.
    most: u64,
    /// A stream of one direction begins with its type.
    has_type: bool,
    header: Vec<u8>,
    /// Of the current frame's payload.
    left: u64,
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = 1 << (bytes.first()? >> 6);
    Some(bytes.try_get_uint(length).ok()? & u64::MAX >> (66 - 8 * length))
}

impl Frames {
    pub(super) fn new(most: u64, has_type: bool) -> Self {
        Self { input: Bytes::new(), most, has_type, header: Vec::new(), left: 0 }
    }

    /// The next bytes to pass on; `None` once all of the input is used.
    pub(super) fn next(&mut self) -> Result<Option<Bytes>, Breach> {
        while !self.input.is_empty() {
            if self.left > 0 {
                let piece = self.input.split_to(self.left.min(self.input.len() as u64) as usize);
                self.left -= piece.len() as u64;
                return Ok(Some(piece));
            }
            self.header.push(self.input.get_u8());
            let mut header = &self.header[..];
            let Some(kind) = varint(&mut header) else { continue };
            if !std::mem::take(&mut self.has_type) {
                self.left = match varint(&mut header) {
                    None => continue,
                    Some(0) if kind == DATA => {
                        self.header.clear();
                        continue;
                    }
                    Some(length) if kind != DATA && length > self.most => return Err(Breach::TooLarge),
                    Some(length) => length,
                };
            }
            return Ok(Some(std::mem::take(&mut self.header).into()));
        }
        Ok(None)
    }

    pub(super) fn end(&self) -> Result<(), Breach> {
        if self.left == 0 && self.header.is_empty() { Ok(()) } else { Err(Breach::Cut) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed(bytes: &[u8], step: usize) -> Result<Vec<u8>, Breach> {
        let (mut frames, mut out) = (Frames::new(3, false), Vec::new());
        for piece in bytes.chunks(step) {
            frames.input = Bytes::copy_from_slice(piece);
            while let Some(bytes) = frames.next()? {
                out.extend(bytes);
            }
        }
        frames.end().map(|()| out)
    }

    #[test]
    fn however_a_stream_is_cut_only_whole_and_bounded_frames_pass() {
        for step in 1..12 {
            assert_eq!(passed(b"\x01\x02hh\0\0\x40\0\x40\0\0\x40\x04data", step).unwrap(), b"\x01\x02hh\0\x40\x04data");
            assert_eq!(passed(b"\x21\xc0\0\x01\0\0\0\0\0", step), Err(Breach::TooLarge));
            assert_eq!([passed(b"\0\x0a", step), passed(b"\0\x40", step)], [Err(Breach::Cut), Err(Breach::Cut)]);
        }
    }
}
