//! Pingora's HTTP/1 sessions as parsers: of heads, of their framing, and of chunked bodies.
//!
//! A session reads from a [`Feed`] that we fill from the wire, and never touches the socket. That
//! keeps reading and writing independent, which a session's own API does not allow, and lets a
//! body of known length pass without being copied.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use http::{HeaderValue, Method, StatusCode, Version};
use parking_lot::Mutex;
use pingora_core::protocols::http::v1::{client, server};
use pingora_core::protocols::raw_connect::ProxyDigest;
use pingora_core::protocols::{self as pingora, SocketDigest, Stream, TimingDigest};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::message::{Fault, Fields, Framing, Kind, RequestHead, ResponseHead};

/// A head with its fields as they came, and the decoder of its body if that is chunked.
pub(super) struct Parsed<Head> {
    pub(super) head: Head,
    pub(super) version: Version,
    pub(super) chunks: Option<Chunks>,
}

pub(super) enum Chunks {
    Request(Box<server::HttpSession>),
    Response(Box<client::HttpSession>),
}

pub(super) enum Chunk {
    Data(Bytes),
    /// Everything that was fed has been used.
    Hungry,
    End,
}

impl Parsed<RequestHead> {
    pub(super) fn request(
        method: Method,
        target: Bytes,
        version: Version,
        fields: Fields,
        chunks: Option<Chunks>,
    ) -> Self {
        let length = fields.content_length();
        let framing = Framing { length, has_body: length.map_or(chunks.is_some(), |length| length > 0) };
        let head = RequestHead { method, target, version, fields, framing, upgrade: false, accepts_trailers: false };
        Self { head, version, chunks }
    }
}

impl Parsed<ResponseHead> {
    pub(super) fn response(status: StatusCode, reason: Option<&str>, version: Version, fields: Fields) -> Self {
        let length = fields.content_length();
        let reason = reason.filter(|&reason| Some(reason) != status.canonical_reason()).map(Box::from);
        let head = ResponseHead { status, reason, fields, framing: Framing { length, has_body: length != Some(0) } };
        Self { head, version, chunks: None }
    }
}

/// `raw` is one whole head. The error says why it is refused.
pub(super) fn parse_request(raw: &[u8]) -> Result<Parsed<RequestHead>, &'static str> {
    let (without_target, target) = take_target(raw).ok_or("malformed request line")?;
    let mut session = Box::new(server::HttpSession::new(Box::new(Feed::default())));
    session.set_read_timeout(None);
    session.set_pipelining_enabled(true);
    session.set_pipelined_prefix(without_target);
    if !matches!(at_once(session.read_request()), Some(Ok(Some(_)))) {
        return Err("malformed head, repeated Host, or ambiguous framing");
    }
    let parsed = session.req_header();
    let fields = in_order(parsed.case_header_iter().map(|(name, value)| (name.as_slice(), value)), raw.len());
    let (method, version) = (parsed.method.clone(), parsed.version);
    let chunks = is_chunked(&fields, raw)?.then_some(Chunks::Request(session));
    Ok(Parsed::request(method, target, version, fields, chunks))
}

/// Takes the target out of the request line, and leaves `/` in its place. Pingora refuses some
/// targets that apps accept (`?q="x"`), and an absolute one whose `Host` differs.
fn take_target(raw: &[u8]) -> Option<(BytesMut, Bytes)> {
    let line = &raw[..memchr::memchr(b'\n', raw)?];
    let start = memchr::memchr(b' ', line)? + 1;
    let end = memchr::memrchr(b' ', line).filter(|&end| end > start)?;
    let target = Some(&line[start..end]).filter(|target| target.iter().all(|&b| b > b' ' && b != 0x7f))?;
    let rest = Bytes::from([&raw[..start], b"/", &raw[end..]].concat());
    Some((rest.into(), Bytes::copy_from_slice(target)))
}

pub(super) fn parse_response(raw: &[u8]) -> Result<Parsed<ResponseHead>, &'static str> {
    const MALFORMED: &str = "malformed response head";
    let mut session = Box::new(client::HttpSession::new(Box::new(Feed(Mutex::new(Bytes::copy_from_slice(raw))))));
    at_once(session.read_response()).and_then(Result::ok).ok_or(MALFORMED)?;
    let parsed = session.resp_header().ok_or(MALFORMED)?;
    let fields = in_order(parsed.case_header_iter().map(|(name, value)| (name.as_slice(), value)), raw.len());
    let chunked = is_chunked(&fields, raw)?;
    let response = Parsed::response(parsed.status, parsed.get_reason_phrase(), parsed.version, fields);
    Ok(Parsed { chunks: chunked.then_some(Chunks::Response(session)), ..response })
}

/// Pingora groups fields by name. Each name still lies in the head's buffer, which gives the order.
fn in_order<'a>(grouped: impl Iterator<Item = (&'a [u8], &'a HeaderValue)>, size: usize) -> Fields {
    let mut lines: Vec<_> = grouped.collect();
    lines.sort_by_key(|(name, _)| name.as_ptr());
    let mut fields = Fields::with_capacity(lines.len(), size);
    lines.into_iter().for_each(|(name, value)| fields.push(name, value));
    fields
}

/// Stricter than Pingora, which drops a `Content-Length` beside `Transfer-Encoding` silently.
fn is_chunked(fields: &Fields, raw: &[u8]) -> Result<bool, &'static str> {
    let mut codings = fields.tokens(Kind::TransferEncoding);
    let Some(coding) = codings.next() else { return Ok(false) };
    if !coding.eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
        return Err("a transfer coding other than chunked");
    }
    let is_length = |line: &[u8]| {
        line.split(|&b| b == b':').next().is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"content-length"))
    };
    if raw.split(|&b| b == b'\n').any(is_length) {
        return Err("both Content-Length and Transfer-Encoding");
    }
    Ok(true)
}

impl Chunks {
    pub(super) fn feed(&mut self, bytes: Bytes) {
        let stream = match self {
            Self::Request(session) => session.stream(),
            Self::Response(session) => session.stream(),
        };
        *Feed::of(stream).0.lock() = bytes;
    }

    pub(super) fn next(&mut self) -> Result<Chunk, Fault> {
        loop {
            let read = match self {
                Self::Request(session) => at_once(session.read_body_bytes()),
                Self::Response(session) => at_once(session.read_body_bytes()),
            };
            return match read {
                Some(Ok(Some(data))) if data.is_empty() => continue,
                Some(Ok(Some(data))) => Ok(Chunk::Data(data)),
                Some(Ok(None)) => Ok(Chunk::End),
                Some(Err(_)) => Err(Fault::Malformed("malformed chunked body")),
                None => Ok(Chunk::Hungry),
            };
        }
    }

    /// What was fed beyond the body's end; `None` if the connection can't be used again.
    pub(super) fn finish(self) -> Option<BytesMut> {
        let (stream, mut rest) = match self {
            Self::Request(mut session) => {
                session.set_server_keepalive(Some(0));
                let (stream, rest) = at_once(session.reuse())?.ok()??.into_parts();
                (stream, rest.unwrap_or_default())
            }
            Self::Response(mut session) => {
                session.respect_keepalive();
                (at_once(session.reuse())??, BytesMut::new())
            }
        };
        rest.extend_from_slice(&Feed::of(&stream).0.lock());
        Some(rest)
    }
}

/// Polls a session once. `None` means that it wants more input; its reads are safe to cancel.
fn at_once<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(tokio::task::unconstrained(future)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(done) => Some(done),
        Poll::Pending => None,
    }
}

/// The bytes that a session may read next. Nothing is ever written to it.
#[derive(Debug, Default)]
struct Feed(Mutex<Bytes>);

impl Feed {
    fn of(stream: &Stream) -> &Self {
        (**stream).as_any().downcast_ref().expect("every session here is made over a Feed")
    }
}

impl AsyncRead for Feed {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let bytes = self.get_mut().0.get_mut();
        if bytes.is_empty() {
            return Poll::Pending;
        }
        buf.put_slice(&bytes.split_to(bytes.len().min(buf.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Feed {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(Err(io::ErrorKind::Unsupported.into()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[async_trait::async_trait]
impl pingora::Shutdown for Feed {
    async fn shutdown(&mut self) {}
}

impl pingora::UniqueID for Feed {
    fn id(&self) -> pingora::UniqueIDType {
        0
    }
}

impl pingora::Ssl for Feed {}

impl pingora::Peek for Feed {}

impl pingora::GetTimingDigest for Feed {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl pingora::GetProxyDigest for Feed {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl pingora::GetSocketDigest for Feed {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        None
    }
}
