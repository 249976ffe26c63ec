//! A shorter way to read the heads that nearly all messages have, without building header maps.
//!
//! It only ever accepts. Whatever is unusual, and so everything that is refused, is left to
//! `engine`, and a test holds the two to the same result.

use std::mem::MaybeUninit;

use bytes::Bytes;
use http::{Method, StatusCode, Version};
use httparse::{Header, ParserConfig, Status};

use super::engine::Parsed;
use crate::message::{Fields, Kind, RequestHead, ResponseHead};

const MAX_FIELDS: usize = 64;
/// Any number of this many digits fits a length.
const MAX_LENGTH_DIGITS: usize = 18;

/// `raw` is one whole head.
pub(super) fn parse_request(raw: &[u8]) -> Option<Parsed<RequestHead>> {
    let mut room = [const { MaybeUninit::uninit() }; MAX_FIELDS];
    let mut request = httparse::Request::new(&mut []);
    request.parse_with_uninit_headers(raw, &mut room).ok().filter(Status::is_complete)?;
    let fields = plain_fields(request.headers, raw.len())?;
    let mut hosts = fields.all(Kind::Host);
    if hosts.next()?.contains(&b'@') || hosts.next().is_some() {
        return None;
    }
    drop(hosts);
    let method = Method::from_bytes(request.method?.as_bytes()).ok().filter(|method| method != Method::CONNECT)?;
    let target = Bytes::copy_from_slice(request.path?.as_bytes());
    Some(Parsed::request(method, target, version(request.version?), fields, None))
}

pub(super) fn parse_response(raw: &[u8]) -> Option<Parsed<ResponseHead>> {
    let mut room = [const { MaybeUninit::uninit() }; MAX_FIELDS];
    let mut response = httparse::Response::new(&mut []);
    let parsed = ParserConfig::default().parse_response_with_uninit_headers(&mut response, raw, &mut room);
    parsed.ok().filter(Status::is_complete)?;
    let status = StatusCode::from_u16(response.code?).ok()?;
    let fields = plain_fields(response.headers, raw.len())?;
    Some(Parsed::response(status, response.reason, version(response.version?), fields))
}

/// `None` unless the body is framed by at most one plain number.
fn plain_fields(headers: &[Header<'_>], size: usize) -> Option<Fields> {
    let mut fields = Fields::with_capacity(headers.len(), size);
    headers.iter().for_each(|header| fields.push(header.name, header.value));
    let is_number = |text: &[u8]| (1..=MAX_LENGTH_DIGITS).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    let has_plain_length = {
        let mut lengths = fields.all(Kind::ContentLength);
        lengths.next().is_none_or(is_number) && lengths.next().is_none()
    };
    (has_plain_length && !fields.has(Kind::TransferEncoding)).then_some(fields)
}

fn version(minor: u8) -> Version {
    if minor == 0 { Version::HTTP_10 } else { Version::HTTP_11 }
}

#[cfg(test)]
mod tests {
    use super::super::engine;
    use super::super::scan::Scan;
    use super::*;

    const LINES: [&str; 12] = [
        "Host: shop.example.com",
        "host:a",
        "Content-Length: 12",
        "content-length:0 ",
        "Transfer-Encoding: chunked",
        "Connection: keep-alive, x-one",
        "X-One: 1",
        "x-two:",
        "X-ONE: \tagain, é",
        " folded",
        "Cookie: a=1; b=2",
        "Upgrade: websocket",
    ];

    /// Heads as they come from the scan: some clean, and most with a few bytes changed.
    fn heads(starts: &'static [&'static str]) -> impl Iterator<Item = Vec<u8>> {
        let mut rng = fastrand::Rng::with_seed(7);
        (0..50_000).filter_map(move |_| {
            let mut lines = vec![rng.choice(starts).copied()?];
            lines.extend((0..rng.usize(..6)).map(|_| LINES[rng.usize(..LINES.len())]));
            let mut head = lines.join(if rng.u8(..8) == 0 { "\n" } else { "\r\n" }).into_bytes();
            for _ in 0..rng.usize(..3) {
                let (at, byte) = (rng.usize(..head.len()), rng.choice(*b"\r\n \t:@,+-#/09a\0\x01\x7f\x80\xff")?);
                if rng.bool() { head[at] = byte } else { head.insert(at, byte) }
            }
            head.extend(b"\r\n\r\n");
            head.truncate(Scan::default().advance(&head, usize::MAX, 1000).ok()??);
            Some(head)
        })
    }

    /// Holds whatever `short` accepts to what `long` makes of it.
    fn compare<Head: std::fmt::Debug>(
        starts: &'static [&'static str],
        short: fn(&[u8]) -> Option<Parsed<Head>>,
        long: fn(&[u8]) -> Result<Parsed<Head>, &'static str>,
    ) {
        let shown =
            |parsed: Parsed<Head>| format!("{:?} {:?} {}", parsed.head, parsed.version, parsed.chunks.is_some());
        let mut accepted = 0;
        for head in heads(starts) {
            if let Some(parsed) = short(&head) {
                assert_eq!(Ok(shown(parsed)), long(&head).map(shown), "{}", head.escape_ascii());
                accepted += 1;
            }
        }
        assert!(accepted > 2000, "only {accepted} heads took the short way");
    }

    #[test]
    fn a_request_read_the_short_way_is_what_pingora_reads() {
        let starts =
            &["GET /a/b?c=d HTTP/1.1", "POST http://a/x HTTP/1.0", "OPTIONS * HTTP/1.1", "CONNECT a:1 HTTP/1.1"];
        compare(starts, parse_request, engine::parse_request);
    }

    #[test]
    fn a_response_read_the_short_way_is_what_pingora_reads() {
        let starts = &["HTTP/1.1 200 OK", "HTTP/1.0 404 Gone Fishing", "HTTP/1.1 103", "HTTP/1.1 304 "];
        compare(starts, parse_response, engine::parse_response);
    }
}
