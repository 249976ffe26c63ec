//! Paths: the form that routes match, and the form that upstreams get.
//!
//! An upstream gets a path byte for byte, unless it has dot segments. Matching looks through
//! spelling: `/%61dmin` and `//admin` match the prefix `/admin`. An escaped slash is no separator.

use std::borrow::Cow;

const MAX_PREFIX: usize = 2048;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum PathError {
    #[error("path {0:?} must start with '/'")]
    Relative(String),
    #[error("path {0:?} holds '{1}', but a path is a plain prefix: \"/api\" matches /api and everything below it")]
    Pattern(String, char),
    #[error("path {0:?} has a '.' or '..' segment, which no request keeps: write the path that it leads to")]
    Dots(String),
    #[error("path {0:?} is not UTF-8 once its escapes are decoded")]
    Encoding(String),
    #[error("path {0:?} ends in a Unicode space, which would be lost when it is next read: drop it")]
    Space(String),
    #[error("the path is longer than {MAX_PREFIX} bytes")]
    TooLong,
}

/// A route's path as it is stored: in match form, with no slash at the end unless it is `/`.
pub fn parse_prefix(text: &str) -> Result<String, PathError> {
    let text = text.trim();
    if text.is_empty() {
        return Ok("/".to_owned());
    }
    if text.len() > MAX_PREFIX {
        return Err(PathError::TooLong);
    }
    if !text.starts_with('/') {
        return Err(PathError::Relative(text.to_owned()));
    }
    if let Some(special) = text.chars().find(|c| matches!(c, '*' | '?' | '#')) {
        return Err(PathError::Pattern(text.to_owned(), special));
    }
    if resolve_dots(text.as_bytes()).is_some() {
        return Err(PathError::Dots(text.to_owned()));
    }
    let mut prefix = respell(text.as_bytes());
    if prefix.len() > 1 {
        prefix.pop_if(|last| *last == b'/');
    }
    match String::from_utf8(prefix) {
        Ok(prefix) if prefix.ends_with(char::is_whitespace) => Err(PathError::Space(text.to_owned())),
        prefix => prefix.map_err(|_| PathError::Encoding(text.to_owned())),
    }
}

/// Whether `path` is already in every form, as nearly all are.
pub fn is_plain(path: &[u8]) -> bool {
    let mut previous = 0;
    for &byte in path {
        if matches!(byte, b'%' | b'\\' | b'*' | b';') || (previous == b'/' && matches!(byte, b'/' | b'.')) {
            return false;
        }
        previous = byte;
    }
    true
}

/// The form that is compared with prefixes. `path` has no dot segments.
pub fn match_form(path: &[u8]) -> Cow<'_, [u8]> {
    if is_plain(path) { path.into() } else { respell(path).into() }
}

/// Merges slashes and decodes every escape whose byte can stand for itself in a prefix.
fn respell(path: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(path.len());
    for (byte, escaped) in decode(path) {
        match byte {
            b'/' if !escaped && out.last() == Some(&b'/') => {}
            b'/' if !escaped => out.push(byte),
            b'/' | b'%' | b'?' | b'#' | b'*' | ..=b' ' | 0x7f => out.extend(escape(byte)),
            _ => out.push(byte),
        }
    }
    out
}

/// `path` without its `.` and `..` segments (RFC 3986, 5.2.4); `None` if it has none.
pub fn resolve_dots(path: &[u8]) -> Option<Vec<u8>> {
    let mut kept: Vec<&[u8]> = Vec::new();
    let (mut found, mut ends_in_dots) = (false, false);
    for segment in path.split(|&b| b == b'/').skip(1) {
        let dots = decode(segment).try_fold(0, |n, (byte, _)| (byte == b'.').then_some(n + 1));
        ends_in_dots = matches!(dots, Some(1 | 2));
        found |= ends_in_dots;
        match dots {
            Some(1) => {}
            Some(2) => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    if ends_in_dots {
        kept.push(b"");
    }
    found.then(|| [b"/", &kept.join(&b'/')[..]].concat())
}

/// Where a lenient server would take `path`: one that reads `%2F` and `\` as `/`, and drops
/// whatever follows a `;` in a segment.
pub fn lenient_form(path: &[u8]) -> Vec<u8> {
    let mut lenient = Vec::with_capacity(path.len());
    let mut in_parameter = false;
    for (byte, _) in decode(path) {
        let byte = if byte == b'\\' { b'/' } else { byte };
        in_parameter = byte == b';' || (in_parameter && byte != b'/');
        match byte {
            _ if in_parameter => {}
            b'/' if lenient.last() == Some(&b'/') => {}
            b'%' => lenient.extend(escape(byte)),
            _ => lenient.push(byte),
        }
    }
    resolve_dots(&lenient).unwrap_or(lenient)
}

/// What is left of `path` after the segments of a `prefix` that it matched; may be empty.
pub fn strip<'a>(path: &'a [u8], prefix: &str) -> &'a [u8] {
    let mut rest = path;
    for _ in prefix.split('/').filter(|segment| !segment.is_empty()) {
        let slashes = rest.iter().take_while(|&&b| b == b'/').count();
        let segment = rest[slashes..].iter().take_while(|&&b| b != b'/').count();
        rest = &rest[slashes + segment..];
    }
    rest
}

/// `text` with every byte escaped that a URI can't hold.
pub fn escape_illegal(text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    for &byte in text {
        match byte {
            ..=b' ' | b'"' | b'<' | b'>' | b'`' | 0x7f.. => out.extend(escape(byte)),
            _ => out.push(byte),
        }
    }
    out
}

fn escape(byte: u8) -> [u8; 3] {
    const HEX: &[u8; 16] = b"0123456789ABCDEF";
    [b'%', HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]
}

/// Each byte that `text` stands for, and whether it was escaped.
fn decode(mut text: &[u8]) -> impl Iterator<Item = (u8, bool)> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    std::iter::from_fn(move || {
        if let [b'%', high, low, rest @ ..] = text
            && let (Some(high), Some(low)) = (hex(high), hex(low))
        {
            text = rest;
            return Some((high << 4 | low, true));
        }
        text.split_off_first().map(|&byte| (byte, false))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(bytes: Option<Vec<u8>>) -> Option<String> {
        bytes.map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn dot_segments_resolve_as_the_standard_says() {
        for (path, resolved) in [
            ("/public/../admin", Some("/admin")),
            ("/public/%2e%2E/admin", Some("/admin")),
            ("/a/./b/.", Some("/a/b/")),
            ("/../../a", Some("/a")),
            ("/a/..", Some("/")),
            ("/a//../b%2Fc", Some("/a/b%2Fc")),
            ("/a/.../.b/c.", None),
            ("/a/..%2Fb", None),
        ] {
            assert_eq!(text(resolve_dots(path.as_bytes())).as_deref(), resolved, "{path}");
        }
    }

    #[test]
    fn a_lenient_server_sees_separators_that_the_standard_does_not() {
        for path in ["/p/..%2fadmin", "/p%2F..%2Fadmin", "/p/..\\admin", "/p/..;x=1/admin", "/admin;x", "/;/admin"] {
            assert_eq!(lenient_form(path.as_bytes()), b"/admin", "{path}");
        }
    }

    #[test]
    fn a_prefix_is_the_match_form_of_its_requests() {
        for (prefix, request) in [
            ("/admin/", "//%61dmin"),
            ("/café", "/caf%c3%a9"),
            ("/a b", "/a%20b"),
            ("/a%2fb", "/a%2Fb"),
            ("/100%", "/100%25"),
            ("/%2a", "/*"),
        ] {
            let stored = parse_prefix(prefix).unwrap();
            assert_eq!(stored.as_bytes(), &*match_form(request.as_bytes()));
            assert_eq!(parse_prefix(&stored).unwrap(), stored);
        }
    }

    #[test]
    fn a_prefix_that_trimming_would_change_is_refused() {
        for prefix in ["/a\u{a0}/", "/a%C2%A0", "/%e3%80%80/"] {
            assert_eq!(parse_prefix(prefix), Err(PathError::Space(prefix.to_owned())));
        }
        assert_eq!(parse_prefix("/a%C2%A0b%20\u{a0}").unwrap(), "/a\u{a0}b%20");
    }

    #[test]
    fn stripping_counts_segments_and_keeps_the_rest_as_sent() {
        assert_eq!(strip(b"/weather/v1/x", "/weather/v1"), b"/x");
        assert_eq!(strip(b"//%77eather/v1//a%2Fb", "/weather/v1"), b"//a%2Fb");
        assert_eq!(strip(b"/weather/v1", "/weather/v1"), b"");
        assert_eq!(strip(b"/x", "/"), b"/x");
    }
}
