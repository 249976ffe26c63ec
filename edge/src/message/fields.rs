//! The fields of a head, kept in order and in the letter case that they came in.

use std::cell::RefCell;
use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

/// The fields that the edge acts on. A name is looked at once, when it is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Host,
    ContentLength,
    TransferEncoding,
    Connection,
    Upgrade,
    Te,
    /// Any other field that is meant for the next hop alone.
    HopByHop,
    Expect,
    Cookie,
    Date,
    ContentType,
    ForwardedFor,
    ForwardedProto,
    ForwardedHost,
    RequestId,
    /// Any other claim about where a request came from.
    Provenance,
    /// Names the app in a request to another node's gateway.
    GatewayApp,
    Other,
}

#[derive(Clone, Default)]
pub(crate) struct Fields {
    /// `name: value\r\n` for each field ever added, so that HTTP/1 writes one with one copy.
    text: Vec<u8>,
    entries: Vec<Entry>,
    /// A bit for each kind that may be present.
    kinds: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    start: u32,
    colon: u32,
    end: u32,
    kind: Kind,
}

impl Kind {
    /// Everything that only a trusted proxy may say.
    pub(crate) const PROVENANCE: &[Self] =
        &[Self::ForwardedFor, Self::ForwardedProto, Self::ForwardedHost, Self::RequestId, Self::Provenance];

    fn of(name: &[u8]) -> Self {
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        match (name.len(), name.first().map(u8::to_ascii_lowercase).unwrap_or_default()) {
            (_, b'x') => Self::of_extension(name),
            (2, b't') if is("te") => Self::Te,
            (4, b'h') if is("host") => Self::Host,
            (4, b'd') if is("date") => Self::Date,
            (6, b'c') if is("cookie") => Self::Cookie,
            (6, b'e') if is("expect") => Self::Expect,
            (7, b'u') if is("upgrade") => Self::Upgrade,
            (7, b't') if is("trailer") => Self::HopByHop,
            (9, b'f') if is("forwarded") => Self::Provenance,
            (9, b'z') if is("zarpa-app") => Self::GatewayApp,
            (10, b'c') if is("connection") => Self::Connection,
            (10, b'k') if is("keep-alive") => Self::HopByHop,
            (12, b'c') if is("content-type") => Self::ContentType,
            (14, b'c') if is("content-length") => Self::ContentLength,
            (14, b'h') if is("http2-settings") => Self::HopByHop,
            (17, b't') if is("transfer-encoding") => Self::TransferEncoding,
            (_, b'p') if is("proxy-connection") || is("proxy-authorization") || is("proxy-authenticate") => {
                Self::HopByHop
            }
            _ => Self::Other,
        }
    }

    fn of_extension(name: &[u8]) -> Self {
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        // CGI and its heirs read `_` as `-`, so that spelling would forge these too.
        let starts_like = |known: &str| {
            name.len() >= known.len()
                && known.bytes().zip(name).all(|(k, &n)| k == if n == b'_' { b'-' } else { n.to_ascii_lowercase() })
        };
        match name.len() {
            12 if is("x-request-id") => Self::RequestId,
            15 if is("x-forwarded-for") => Self::ForwardedFor,
            16 if is("x-forwarded-host") => Self::ForwardedHost,
            17 if is("x-forwarded-proto") => Self::ForwardedProto,
            9 if starts_like("x-real-ip") => Self::Provenance,
            12 if starts_like("x-request-id") => Self::Provenance,
            _ if starts_like("x-forwarded-") => Self::Provenance,
            _ => Self::Other,
        }
    }

    const fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl Entry {
    fn name(&self) -> Range<usize> {
        self.start as usize..self.colon as usize
    }

    fn value(&self) -> Range<usize> {
        self.colon as usize + 2..self.end as usize - 2
    }
}

impl Fields {
    /// With room for what the edge adds, too.
    pub(crate) fn with_capacity(fields: usize, bytes: usize) -> Self {
        Self { text: Vec::with_capacity(bytes + 192), entries: Vec::with_capacity(fields + 5), kinds: 0 }
    }

    /// `name` is a token and `value` holds no line break: both have passed a parser or a check.
    pub(crate) fn push(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.push_with(Kind::of(name.as_ref()), name.as_ref(), |text| text.extend_from_slice(value.as_ref()));
    }

    /// Adds a field with the value of the first one of kind `from`.
    pub(crate) fn push_copy(&mut self, name: &str, from: Kind) {
        if let Some(value) = self.entries.iter().find(|entry| entry.kind == from).map(Entry::value) {
            self.push_with(Kind::of(name.as_bytes()), name.as_bytes(), |text| text.extend_from_within(value));
        }
    }

    fn push_with(&mut self, kind: Kind, name: &[u8], write_value: impl FnOnce(&mut Vec<u8>)) {
        let start = self.text.len() as u32;
        self.text.extend_from_slice(name);
        let colon = self.text.len() as u32;
        self.text.extend_from_slice(b": ");
        write_value(&mut self.text);
        self.text.extend_from_slice(b"\r\n");
        self.entries.push(Entry { start, colon, end: self.text.len() as u32, kind });
        self.kinds |= kind.bit();
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// What the fields took when they arrived, counted as HTTP/1 would write them.
    pub(crate) fn size(&self) -> usize {
        self.text.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Kind, &[u8], &[u8])> {
        self.entries.iter().map(|entry| (entry.kind, &self.text[entry.name()], &self.text[entry.value()]))
    }

    pub(crate) fn all(&self, kind: Kind) -> impl Iterator<Item = &[u8]> {
        let entries = if self.kinds & kind.bit() == 0 { &[] } else { &self.entries[..] };
        entries.iter().filter(move |entry| entry.kind == kind).map(|entry| &self.text[entry.value()])
    }

    pub(crate) fn get(&self, kind: Kind) -> Option<&[u8]> {
        self.all(kind).next()
    }

    pub(crate) fn has(&self, kind: Kind) -> bool {
        self.get(kind).is_some()
    }

    pub(crate) fn named(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|(_, other, _)| other.eq_ignore_ascii_case(name.as_bytes())).map(|(_, _, value)| value)
    }

    pub(crate) fn all_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        self.iter().filter(|(_, other, _)| other.eq_ignore_ascii_case(name.as_bytes())).map(|(_, _, value)| value)
    }

    /// Also those that spell it with `_` for `-`, which CGI and its heirs would take for it.
    pub(crate) fn remove_alike(&mut self, name: &str) {
        let fold = |byte: &u8| if *byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
        self.entries.retain(|entry| !self.text[entry.name()].iter().map(fold).eq(name.as_bytes().iter().map(fold)));
    }

    pub(crate) fn set(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.remove_alike(name);
        self.push(name, value);
    }

    /// The items of the comma-separated lists in all fields of a kind.
    pub(crate) fn tokens(&self, kind: Kind) -> impl Iterator<Item = &[u8]> {
        self.all(kind).flat_map(|value| value.split(|&b| b == b',')).map(<[u8]>::trim_ascii)
    }

    pub(crate) fn has_token(&self, kind: Kind, token: &str) -> bool {
        self.tokens(kind).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
    }

    /// The declared length. A parser has already refused lengths that disagree.
    pub(crate) fn content_length(&self) -> Option<u64> {
        str::from_utf8(self.tokens(Kind::ContentLength).next()?).ok()?.parse().ok()
    }

    pub(crate) fn remove(&mut self, kinds: &[Kind]) {
        let bits = kinds.iter().fold(0, |bits, kind| bits | kind.bit());
        if self.kinds & bits != 0 {
            self.entries.retain(|entry| entry.kind.bit() & bits == 0);
            self.kinds &= !bits;
        }
    }

    /// Removes framing fields, fields for one hop, and those that `Connection` says are.
    pub(crate) fn remove_hop_by_hop(&mut self, keep_upgrade: bool) {
        let is_option =
            |token: &[u8]| token.eq_ignore_ascii_case(b"keep-alive") || token.eq_ignore_ascii_case(b"close");
        if !self.tokens(Kind::Connection).all(is_option) {
            let mut named: Vec<_> = self.tokens(Kind::Connection).map(<[u8]>::to_ascii_lowercase).collect();
            named.sort_unstable();
            self.entries.retain(|entry| {
                matches!(entry.kind, Kind::Host | Kind::Upgrade)
                    || named.binary_search(&self.text[entry.name()].to_ascii_lowercase()).is_err()
            });
        }
        self.remove(&[Kind::Connection, Kind::HopByHop, Kind::Te, Kind::TransferEncoding, Kind::ContentLength]);
        if !keep_upgrade {
            self.remove(&[Kind::Upgrade]);
        }
    }

    /// Replaces the fields of a kind with one named `name`, holding all their values and `last`.
    pub(crate) fn join(&mut self, kind: Kind, name: &str, separator: &str, last: Option<&[u8]>) {
        let joined = self.all(kind).chain(last).collect::<Vec<_>>().join(separator.as_bytes());
        self.remove(&[kind]);
        self.push(name, joined);
    }

    /// Adds `Date` unless there is one, as a proxy must (RFC 9110, 6.6.1).
    pub(crate) fn ensure_date(&mut self) {
        thread_local! {
            static DATE: RefCell<(u64, String)> = const { RefCell::new((0, String::new())) };
        }
        if self.has(Kind::Date) {
            return;
        }
        let now = SystemTime::now().max(UNIX_EPOCH);
        let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        DATE.with_borrow_mut(|date| {
            if date.0 != second {
                *date = (second, httpdate::fmt_http_date(now));
            }
            self.push("Date", &date.1);
        });
    }

    /// Appends the fields as HTTP/1 lines.
    pub(crate) fn write_lines(&self, out: &mut Vec<u8>) {
        // Fields that are still neighbours in `text` are copied together.
        for run in self.entries.chunk_by(|a, b| a.end == b.start) {
            out.extend_from_slice(&self.text[run[0].start as usize..run[run.len() - 1].end as usize]);
        }
    }
}

impl std::fmt::Debug for Fields {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.iter().try_for_each(|(_, name, value)| write!(f, "[{}: {}]", name.escape_ascii(), value.escape_ascii()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(lines: &[(&str, &str)], change: impl FnOnce(&mut Fields)) -> String {
        let mut fields = Fields::default();
        lines.iter().for_each(|(name, value)| fields.push(name, value));
        change(&mut fields);
        let mut out = Vec::new();
        fields.write_lines(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn connection_can_name_any_field_but_the_host() {
        let lines = [("Host", "a"), ("X-One", "1"), ("Connection", "x-one , HOST"), ("x-TWO", "2"), ("Upgrade", "u")];
        assert_eq!(after(&lines, |fields| fields.remove_hop_by_hop(false)), "Host: a\r\nx-TWO: 2\r\n");
    }

    #[test]
    fn underscores_do_not_hide_a_claim_of_provenance() {
        for name in ["X_Forwarded_For", "x-forwarded_proto", "X_Real_IP", "X-Forwarded-Port", "X_Request_Id"] {
            assert_eq!(Kind::of(name.as_bytes()), Kind::Provenance, "{name}");
        }
        assert_eq!(Kind::of(b"X-Requested-With"), Kind::Other);
    }
}
