//! What is sent of a file: its validators, and the conditions and ranges of RFC 9110.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{Method, StatusCode};
use mime_guess::mime;

use super::Rest;
use super::find::Found;
use crate::answer::{Answer, Refusal};
use crate::message::{Framing, RequestHead, ResponseHead};

pub(super) fn respond(found: Found, request: &RequestHead) -> Result<(ResponseHead, Option<Rest>), Box<Answer>> {
    let Found { file, about, name, coding, has_codings } = found;
    let size = about.len();
    // Not by the time of modification, which some builds fix.
    let tag = format!("\"{:x}.{:x}-{size:x}{}\"", about.ctime(), about.ctime_nsec(), coding.map_or("", |it| it.name()));
    let modified = UNIX_EPOCH + Duration::from_secs(about.mtime().max(0).cast_unsigned());
    let date = httpdate::fmt_http_date(modified.min(SystemTime::now()));

    let text = |name| request.fields.named(name).and_then(|value| str::from_utf8(value).ok()).map(str::trim);
    let time = |name| httpdate::parse_http_date(text(name)?).ok();
    let lists_it = |name, weak_too: bool| {
        let is_it = |given: &str| given == "*" || given == tag || (weak_too && given.strip_prefix("W/") == Some(&tag));
        text(name).map(|tags| tags.split(',').map(str::trim).any(is_it))
    };
    if !lists_it("if-match", false).or(time("if-unmodified-since").map(|since| modified <= since)).unwrap_or(true) {
        return Err(Refusal::FileChanged.into());
    }
    let mut head = ResponseHead::new(StatusCode::OK);
    head.fields.push("ETag", &tag);
    head.fields.push("Last-Modified", &date);
    if has_codings {
        head.fields.push("Vary", "Accept-Encoding");
    }
    let kind = mime_guess::from_path(name).first_or_octet_stream();
    if kind == mime::TEXT_HTML {
        // Browsers would otherwise keep an old page for a while, with the names of its old scripts.
        head.fields.push("Cache-Control", "no-cache");
    }
    // Only the very date counts: a rollback brings an older file back.
    if lists_it("if-none-match", true).or(time("if-modified-since").map(|since| modified == since)) == Some(true) {
        return Ok((ResponseHead { status: StatusCode::NOT_MODIFIED, ..head }, None));
    }

    let is_same = text("if-range").is_none_or(|given| given == tag || given == date);
    let range =
        match text("range").filter(|_| is_same && request.method == Method::GET).and_then(|it| parse_range(it, size)) {
            Some(range) if range.is_empty() => {
                return Err(Answer::from(Refusal::PastTheEnd).with("Content-Range", format!("bytes */{size}")));
            }
            Some(range) => {
                head.status = StatusCode::PARTIAL_CONTENT;
                head.fields.push("Content-Range", format!("bytes {}-{}/{size}", range.start, range.end - 1));
                range
            }
            None => 0..size,
        };
    head.fields
        .push("Content-Type", format!("{kind}{}", if kind.type_() == mime::TEXT { "; charset=utf-8" } else { "" }));
    head.fields.push("Accept-Ranges", "bytes");
    coding.into_iter().for_each(|coding| head.fields.push("Content-Encoding", coding.name()));
    head.framing = Framing { length: Some(range.end - range.start), has_body: !range.is_empty() };
    Ok((head, (request.method == Method::GET).then_some(Rest { file, range })))
}

/// Empty if it can't be satisfied. `None` for what is to be ignored, which several ranges are.
fn parse_range(text: &str, size: u64) -> Option<Range<u64>> {
    let (unit, range) = text.split_once('=')?;
    let (first, last) = range.split_once('-').filter(|_| unit.trim().eq_ignore_ascii_case("bytes"))?;
    let number = |text: &str| {
        (!text.is_empty() && text.bytes().all(|b| b.is_ascii_digit())).then(|| text.parse().unwrap_or(u64::MAX))
    };
    match (first.trim(), last.trim()) {
        ("", count) => Some(size.saturating_sub(number(count)?)..size),
        (first, "") => Some(number(first)?..size),
        (first, last) => {
            let (first, last) = number(first).zip(number(last)).filter(|(first, last)| first <= last)?;
            Some(first..last.saturating_add(1).min(size))
        }
    }
}
