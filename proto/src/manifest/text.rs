//! From the bytes of a file to a TOML document, however an editor saved it, within limits.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Finding, ManifestError};
use crate::units::format_size;

/// The most that `Limits::depth` can be: the TOML parser stops at 80 by itself.
pub const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub size: usize,
    pub depth: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { size: 64 << 20, depth: 32 }
    }
}

pub(super) fn read(file: &Path, limits: Limits) -> Result<String, ManifestError> {
    let refuse = |line, message| ManifestError::whole(file, line, message);
    let bytes = read_within(file, limits.size as u64)
        .map_err(|error| refuse(None, format!("can't read the manifest: {error}")))?
        .ok_or_else(|| {
            let limit = format_size(limits.size);
            refuse(
                None,
                format!("the manifest is over the size limit of {limit}: split it, or raise --max-manifest-size"),
            )
        })?;
    decode(bytes).map_err(|line| refuse(Some(line), "this is not UTF-8 text: save the file as UTF-8".to_owned()))
}

fn read_within(file: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let input: Box<dyn Read> = if file == Path::new("-") {
        Box::new(io::stdin())
    } else {
        let file = File::open(file)?;
        if file.metadata()?.len() > limit {
            return Ok(None);
        }
        Box::new(file)
    };
    let mut bytes = Vec::new();
    let length = input.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    Ok((length as u64 <= limit).then_some(bytes))
}

/// UTF-8 or marked UTF-16 with any line ends, as text with `\n`. The error is a line number.
pub(crate) fn decode(bytes: Vec<u8>) -> Result<String, usize> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok().filter(|_| odd.is_empty()).ok_or(1_usize)
    };
    let mut text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            1 + good.iter().filter(|&&b| b == b'\n').count()
        })?,
    };
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    Ok(text)
}

pub(super) fn parse(text: &str, limits: Limits) -> Result<Spanned<DeValue<'_>>, Finding> {
    let too_deep = |offset| Finding {
        offset,
        message: format!("the manifest is nested past the limit of {} levels", limits.depth),
    };
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map(|span| span.start);
        if error.message().contains("recurs") {
            return too_deep(offset);
        }
        Finding { offset, message: format!("{}{}", error.message(), hint(text, offset)) }
    })?;
    let document = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
    match past_depth(&document, limits.depth + 1) {
        Some(offset) => Err(too_deep(Some(offset))),
        None => Ok(document),
    }
}

/// Word processors and web pages put in characters that look right and aren't.
fn hint(text: &str, offset: Option<usize>) -> &'static str {
    let Some((before, after)) = offset.and_then(|offset| text.split_at_checked(offset)) else { return "" };
    let start = before.rfind('\n').map_or(0, |newline| newline + 1);
    let line = &text[start..before.len() + after.find('\n').unwrap_or(after.len())];
    if line.contains(['“', '”', '‘', '’']) {
        " (the line has curly quotes: use straight ones)"
    } else if line.contains(|c: char| !c.is_ascii() && (c.is_whitespace() || c == '\u{200b}' || c == '\u{feff}')) {
        " (the line has a no-break or invisible space: retype it)"
    } else {
        ""
    }
}

/// The offset of a table or array that lies more than `room` levels down.
fn past_depth(value: &Spanned<DeValue<'_>>, room: usize) -> Option<usize> {
    match value.get_ref() {
        DeValue::Table(_) | DeValue::Array(_) if room == 0 => Some(value.span().start),
        DeValue::Table(table) => table.values().find_map(|value| past_depth(value, room - 1)),
        DeValue::Array(array) => array.iter().find_map(|value| past_depth(value, room - 1)),
        _ => None,
    }
}
