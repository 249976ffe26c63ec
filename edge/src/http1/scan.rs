//! Finds the end of a head as its bytes arrive, and holds it to its limits meanwhile.

/// Looks at each byte once, however slowly a head comes.
#[derive(Default)]
pub(super) struct Scan {
    seen: usize,
    line_start: usize,
    lines: usize,
}

pub(super) struct TooLarge;

impl Scan {
    /// The length of the head at the start of `input`, once all of it is there.
    pub(super) fn advance(&mut self, input: &[u8], size: usize, fields: usize) -> Result<Option<usize>, TooLarge> {
        let within = &input[..input.len().min(size)];
        for end in memchr::memchr_iter(b'\n', &within[self.seen..]).map(|newline| self.seen + newline + 1) {
            if matches!(&within[self.line_start..end], b"\r\n" | b"\n") {
                *self = Self::default();
                return Ok(Some(end));
            }
            self.line_start = end;
            self.lines += 1;
            if self.lines > fields + 1 {
                return Err(TooLarge);
            }
        }
        self.seen = within.len();
        if input.len() >= size { Err(TooLarge) } else { Ok(None) }
    }

    pub(super) fn lines(&self) -> usize {
        self.lines
    }
}
