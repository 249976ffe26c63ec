//! One request in is exactly one request out: the edge and its origin never disagree on where a request ends.
//!
//! The origin is strict, and names each request in its response. Those must be requests that the input holds, in order,
//! and the edge must have answered any between them itself.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::LazyLock;

use httparse::Status;
use zarpa_edge::Settings;

use crate::edge::{Running, exchange, patiently};

const LAST: &[u8] = b"GET /last HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
const SEEN: &str = "\r\nx-seen: ";

/// Why bytes do not begin with a whole request.
#[derive(Debug, PartialEq)]
enum Fault {
    Partial,
    /// RFC 9112 forbids passing it on.
    Ambiguous,
    /// It lets a recipient refuse it or mend it.
    Unusual,
}

fn line<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], Fault> {
    let (line, after) = rest.split_at(memchr::memchr(b'\n', rest).ok_or(Fault::Partial)? + 1);
    *rest = after;
    line.strip_suffix(b"\r\n").ok_or(Fault::Unusual)
}

fn number(digits: &[u8], radix: u32) -> Option<usize> {
    usize::from_str_radix(str::from_utf8(digits).ok().filter(|it| !it.starts_with('+'))?, radix).ok()
}

fn chunks(rest: &mut &[u8]) -> Result<Vec<u8>, Fault> {
    let mut body = Vec::new();
    loop {
        let digits = line(rest)?.split(|byte| *byte == b';').next().unwrap_or_default();
        match number(digits.trim_ascii_end(), 16).ok_or(Fault::Ambiguous)? {
            0 => break,
            size => body.extend(rest.split_off(..size).ok_or(Fault::Partial)?),
        }
        if !line(rest)?.is_empty() {
            return Err(Fault::Ambiguous);
        }
    }
    while !line(rest)?.is_empty() {}
    Ok(body)
}

/// Takes one from the start of `rest`, and names it by its method and its body.
fn request(rest: &mut &[u8]) -> Result<String, Fault> {
    // A target is passed on byte for byte, and httparse takes only UTF-8.
    let mut text = rest.to_vec();
    let first_line = text.iter_mut().skip_while(|byte| byte.is_ascii_whitespace()).take_while(|byte| **byte != b'\n');
    first_line.skip_while(|byte| **byte != b' ').filter(|byte| !byte.is_ascii()).for_each(|byte| *byte = b'_');
    let mut room = [httparse::EMPTY_HEADER; 300];
    let mut head = httparse::Request::new(&mut room);
    let Status::Complete(length) = head.parse(&text).map_err(|_| Fault::Unusual)? else { return Err(Fault::Partial) };
    *rest = &rest[length..];
    let [lengths, codings] = ["content-length", "transfer-encoding"].map(|name| {
        let fields = head.headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
        fields.flat_map(|it| it.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii).collect::<Vec<_>>()
    });
    let body = match (&lengths[..], &codings[..]) {
        ([], []) => Vec::new(),
        ([], [only]) if only.eq_ignore_ascii_case(b"chunked") && head.version == Some(1) => chunks(rest)?,
        ([], [.., last]) if last.is_empty() || last.eq_ignore_ascii_case(b"chunked") => return Err(Fault::Unusual),
        ([only], []) => rest.split_off(..number(only, 10).ok_or(Fault::Ambiguous)?).ok_or(Fault::Partial)?.to_vec(),
        ([first, ..], []) if lengths.iter().all(|it| number(it, 10) == number(first, 10)) => {
            return Err(Fault::Unusual);
        }
        _ => return Err(Fault::Ambiguous),
    };
    Ok(format!("{} {} {:x}", head.method.unwrap_or_default(), body.len(), crc32fast::hash(&body)))
}

fn origin(mut stream: TcpStream) {
    let (mut received, mut piece) = (Vec::new(), [0; 8192]);
    while let Ok(length @ 1..) = stream.read(&mut piece) {
        received.extend(&piece[..length]);
        let mut rest = &received[..];
        match request(&mut rest) {
            Err(Fault::Partial) => continue,
            Ok(name) if rest.is_empty() => {
                drop(stream.write_all(format!("HTTP/1.1 204 Seen{SEEN}{name}\r\n\r\n").as_bytes()));
            }
            other => panic!("the origin has got {other:?}: {}", received.escape_ascii()),
        }
        received.clear();
    }
}

/// The names of the requests that have reached the origin, and the number of all other responses.
fn send(edge: &Running, input: &[u8]) -> (Vec<String>, usize) {
    let answer = String::from_utf8_lossy(&exchange(edge.http, input)).into_owned();
    let seen: Vec<_> = answer.split(SEEN).skip(1).filter_map(|it| Some(it.split_once('\r')?.0.to_owned())).collect();
    let others = answer.matches("HTTP/1.").count().saturating_sub(seen.len());
    (seen, others)
}

pub(crate) fn one_in_one_out(input: &[u8]) {
    static EDGE: LazyLock<Running> = LazyLock::new(|| {
        let edge = Running::start(Settings::default(), origin);
        let two = [b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx", LAST].concat();
        assert_eq!(patiently(|| Some(send(&edge, &two)).filter(|it| it.0.len() == 2)).1, 0);
        edge
    });
    let input = [input, LAST].concat();
    let (mut rest, (all_seen, mut others)) = (&input[..], send(&EDGE, &input));
    for seen in all_seen {
        loop {
            match request(&mut rest) {
                Ok(sent) if sent == seen => break,
                Ok(sent) => others = others.checked_sub(1).unwrap_or_else(|| panic!("{sent} has had no answer")),
                Err(Fault::Unusual) => return,
                Err(fault) => panic!("the origin has got {seen}, where the input is {fault:?}"),
            }
        }
    }
}
