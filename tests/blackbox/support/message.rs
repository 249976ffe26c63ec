//! One end of an exchange, in any version of HTTP, driven a step at a time.
//!
//! HTTP/1 is written by hand, so that a test says exactly what is on the wire.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use http::HeaderMap;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{quic, soon};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    H1,
    H2,
    /// Only for clients.
    H3,
}

/// A request's head or a response's. `:authority` appears as `host`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Head {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) status: u16,
    pub(crate) fields: Vec<(String, String)>,
    pub(crate) has_body: bool,
    /// Of an extended CONNECT.
    pub(crate) protocol: Option<&'static str>,
}

pub(crate) fn get(host: &str, target: &str) -> Head {
    Head { method: "GET".into(), target: target.into(), ..Head::default() }.with("host", host)
}

/// Its body is chunked, unless it is given a `content-length`.
pub(crate) fn post(host: &str, target: &str) -> Head {
    Head { method: "POST".into(), has_body: true, ..get(host, target) }
}

impl Head {
    /// A response with a body to follow.
    pub(crate) fn status(status: u16) -> Self {
        Self { status, has_body: status >= 200, ..Self::default() }
    }

    pub(crate) fn with(mut self, name: &str, value: &(impl ToString + ?Sized)) -> Self {
        self.fields.push((name.to_owned(), value.to_string()));
        self
    }

    pub(crate) fn without_body(self) -> Self {
        Self { has_body: false, ..self }
    }

    pub(crate) fn all(&self, name: &str) -> Vec<&str> {
        self.fields.iter().filter(|(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str()).collect()
    }

    /// The value of a field that stands at most once.
    #[track_caller]
    pub(crate) fn field(&self, name: &str) -> Option<&str> {
        assert!(self.all(name).len() < 2, "{name} is repeated in {self:?}");
        self.all(name).pop()
    }

    pub(super) fn from_map(map: &HeaderMap) -> Self {
        map.iter().fold(Self::default(), |head, (name, value)| {
            head.with(name.as_str(), &String::from_utf8_lossy(value.as_bytes()))
        })
    }

    pub(super) fn to_request(&self, scheme: &str) -> http::Request<()> {
        let uri = http::Uri::builder().scheme(scheme).authority(self.all("host")[0]).path_and_query(&*self.target);
        let mut request = http::Request::builder().method(&*self.method).uri(uri.build().unwrap()).body(()).unwrap();
        *request.headers_mut() = self.to_map();
        if let Some(protocol) = self.protocol {
            request.extensions_mut().insert(h2::ext::Protocol::from(protocol));
        }
        request
    }

    pub(super) fn to_map(&self) -> HeaderMap {
        let fields = self.fields.iter().filter(|(name, _)| name != "host");
        fields.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }
}

/// The body was cut off, and the reader can tell.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Aborted;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    Length(usize),
    Chunked,
    UntilClose,
}

pub(crate) struct Half<T> {
    pub(crate) io: T,
    framing: Framing,
}

type Incoming = Half<BufReader<ReadHalf<Box<dyn Io>>>>;
type Outgoing = Half<WriteHalf<Box<dyn Io>>>;

/// An HTTP/1 connection. An exchange borrows both halves until it is dropped.
pub(super) struct Http1(Arc<Mutex<Incoming>>, Arc<Mutex<Outgoing>>);

impl Http1 {
    pub(super) fn new(io: Box<dyn Io>) -> Self {
        let (read, write) = tokio::io::split(io);
        let framing = Framing::Length(0);
        Self(
            Arc::new(Mutex::new(Half { io: BufReader::with_capacity(1 << 16, read), framing })),
            Arc::new(Mutex::new(Half { io: write, framing })),
        )
    }

    /// `None` if the last exchange was dropped unfinished.
    pub(super) async fn next(&self) -> Option<Side> {
        let (read, write) = (self.0.clone().lock_owned().await, self.1.clone().lock_owned().await);
        let clean = read.framing == Framing::Length(0) && write.framing == Framing::Length(0);
        clean.then(|| Side::new(Reader::H1(read), Writer::H1(write)))
    }
}

/// What a client or an origin holds of one exchange. Dropping it unfinished breaks it off.
pub(crate) struct Side {
    /// The request.
    pub(crate) head: Head,
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
}

pub(crate) enum Reader {
    H1(OwnedMutexGuard<Incoming>),
    H2Awaiting(h2::client::ResponseFuture),
    H2(h2::RecvStream),
    H3(Box<quic::Incoming>),
}

pub(crate) enum Writer {
    H1(OwnedMutexGuard<Outgoing>),
    H2Awaiting(h2::server::SendResponse<Bytes>),
    H2(h2::SendStream<Bytes>),
    H3(Box<quic::Outgoing>),
}

impl Side {
    pub(super) fn new(reader: Reader, writer: Writer) -> Self {
        Self { head: Head::default(), reader, writer }
    }

    /// The next response head, interim or final.
    pub(crate) async fn response(&mut self) -> Head {
        soon("a response", self.reader.head(self.head.method == "HEAD")).await.expect("a response")
    }

    pub(crate) async fn respond(&mut self, head: Head) {
        self.writer.head(&head).await;
    }

    /// From here on an HTTP/1 connection carries plain bytes.
    pub(crate) fn become_tunnel(&mut self) {
        let (Reader::H1(read), Writer::H1(write)) = (&mut self.reader, &mut self.writer) else { panic!("not HTTP/1") };
        (read.framing, write.framing) = (Framing::UntilClose, Framing::UntilClose);
    }

    /// A whole response of known length.
    pub(crate) async fn reply(mut self, status: u16, body: &str) {
        self.respond(Head::status(status).with("content-length", &body.len())).await;
        self.writer.finish(body).await;
    }
}

impl Reader {
    pub(crate) async fn head(&mut self, after_head_request: bool) -> Option<Head> {
        match self {
            Self::H1(half) => {
                let head = read_http1_head(&mut half.io).await?;
                half.framing = match head.field("content-length") {
                    _ if head.status == 101 => Framing::UntilClose,
                    _ if after_head_request || matches!(head.status, 100..200 | 204 | 304) => Framing::Length(0),
                    Some(length) => Framing::Length(length.parse().unwrap()),
                    None if head.field("transfer-encoding").is_some() => Framing::Chunked,
                    None if head.status == 0 => Framing::Length(0),
                    None => Framing::UntilClose,
                };
                Some(Head { has_body: half.framing != Framing::Length(0), ..head })
            }
            Self::H2Awaiting(response) => {
                if let Some(interim) = poll_fn(|cx| response.poll_informational(cx)).await {
                    let interim = interim.ok()?;
                    return Some(Head { status: interim.status().as_u16(), ..Head::from_map(interim.headers()) });
                }
                let (parts, body) = response.await.ok()?.into_parts();
                let head = Head {
                    status: parts.status.as_u16(),
                    has_body: !body.is_end_stream(),
                    ..Head::from_map(&parts.headers)
                };
                *self = Self::H2(body);
                Some(head)
            }
            Self::H2(_) => panic!("the final head has been read"),
            Self::H3(stream) => {
                let response = stream.recv_response().await.ok()?;
                Some(Head { status: response.status().as_u16(), ..Head::from_map(response.headers()) })
            }
        }
    }

    /// The next piece of the body, or `None` at its clean end.
    pub(crate) async fn piece(&mut self) -> Result<Option<Bytes>, Aborted> {
        match self {
            Self::H1(half) => half.piece().await.map_err(|_| Aborted),
            Self::H2(body) => {
                let data = body.data().await.transpose().map_err(|_| Aborted)?;
                let _ = body.flow_control().release_capacity(data.as_ref().map_or(0, Bytes::len));
                Ok(data)
            }
            Self::H2Awaiting(_) => panic!("the head has not been read"),
            Self::H3(stream) => {
                Ok(stream.recv_data().await.map_err(|_| Aborted)?.map(|mut it| it.copy_to_bytes(it.remaining())))
            }
        }
    }

    /// Reads exactly `wanted`, without waiting for more.
    pub(crate) async fn expect(&mut self, wanted: &str) {
        let mut got = Vec::new();
        while got.len() < wanted.len() {
            got.extend(soon(wanted, self.piece()).await.unwrap().expect("more of the body"));
        }
        assert_eq!(String::from_utf8_lossy(&got), wanted);
    }

    pub(crate) async fn rest(&mut self) -> Result<String, Aborted> {
        let mut body = Vec::new();
        while let Some(piece) = soon("the body", self.piece()).await? {
            body.extend(piece);
        }
        Ok(String::from_utf8_lossy(&body).into_owned())
    }

    /// Reads a response to its end, or to where it breaks.
    pub(crate) async fn any_reply(&mut self) -> Option<u16> {
        let mut status = 0;
        while status < 200 {
            status = soon("a response", self.head(false)).await?.status;
        }
        while soon("the body", self.piece()).await.ok()?.is_some() {}
        Some(status)
    }

    pub(crate) async fn trailers(&mut self) -> Option<Head> {
        let trailers = match self {
            Self::H2(body) => body.trailers().await.unwrap(),
            Self::H3(stream) => stream.recv_trailers().await.unwrap(),
            _ => panic!("HTTP/1 trailers are not read"),
        };
        trailers.as_ref().map(Head::from_map)
    }
}

async fn read_http1_head(io: &mut (impl AsyncBufReadExt + Unpin)) -> Option<Head> {
    let mut text = Vec::new();
    while !text.ends_with(b"\r\n\r\n") {
        io.read_until(b'\n', &mut text).await.ok().filter(|&read| read > 0)?;
    }
    let mut fields = [httparse::EMPTY_HEADER; 300];
    let mut head = Head::default();
    let fields = if text.starts_with(b"HTTP/") {
        let mut response = httparse::Response::new(&mut fields);
        response.parse(&text).unwrap();
        head.status = response.code.unwrap();
        response.headers
    } else {
        let mut request = httparse::Request::new(&mut fields);
        request.parse(&text).ok()?;
        (head.method, head.target) = (request.method.unwrap().into(), request.path.unwrap().into());
        request.headers
    };
    Some(fields.iter().fold(head, |head, field| head.with(field.name, &String::from_utf8_lossy(field.value))))
}

impl Incoming {
    async fn piece(&mut self) -> std::io::Result<Option<Bytes>> {
        let cut = || std::io::Error::from(std::io::ErrorKind::UnexpectedEof);
        let most = match self.framing {
            Framing::Length(0) => return Ok(None),
            Framing::Length(left) => left,
            Framing::UntilClose => usize::MAX,
            Framing::Chunked => {
                let mut line = String::new();
                self.io.read_line(&mut line).await?;
                let size = usize::from_str_radix(line.strip_suffix("\r\n").ok_or_else(cut)?, 16).unwrap();
                let mut chunk = vec![0; size + 2];
                self.io.read_exact(&mut chunk).await?;
                assert_eq!(chunk.split_off(size), b"\r\n");
                if size == 0 {
                    self.framing = Framing::Length(0);
                }
                return Ok((size > 0).then(|| chunk.into()));
            }
        };
        let buffered = self.io.fill_buf().await?;
        let piece = Bytes::copy_from_slice(&buffered[..buffered.len().min(most)]);
        self.io.consume(piece.len());
        match &mut self.framing {
            Framing::Length(_) if piece.is_empty() => return Err(cut()),
            Framing::Length(left) => *left -= piece.len(),
            _ => {}
        }
        Ok((!piece.is_empty()).then_some(piece))
    }
}

impl Writer {
    pub(super) async fn head(&mut self, head: &Head) {
        match self {
            Self::H1(half) => {
                let mut text = match head.status {
                    0 => format!("{} {} HTTP/1.1\r\n", head.method, head.target),
                    status => format!("HTTP/1.1 {status} Scripted\r\n"),
                };
                text.extend(head.fields.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
                half.framing = match head.all("content-length").first() {
                    _ if head.status == 101 => Framing::UntilClose,
                    _ if !head.has_body => Framing::Length(0),
                    Some(length) => Framing::Length(length.parse().unwrap()),
                    None => {
                        text.push_str("transfer-encoding: chunked\r\n");
                        Framing::Chunked
                    }
                };
                let _ = self.raw(text + "\r\n").await;
            }
            Self::H2Awaiting(respond) => {
                let mut response = http::Response::new(());
                (*response.status_mut(), *response.headers_mut()) = (head.status.try_into().unwrap(), head.to_map());
                if head.status < 200 {
                    respond.send_informational(response).unwrap();
                } else if let Ok(body) = respond.send_response(response, !head.has_body) {
                    *self = Self::H2(body);
                }
            }
            Self::H2(_) | Self::H3(_) => panic!("the final head has been sent"),
        }
    }

    /// Bytes on an HTTP/1 connection, unframed.
    pub(crate) async fn raw(&mut self, bytes: impl AsRef<[u8]>) -> Result<(), Aborted> {
        let Self::H1(half) = self else { panic!("only HTTP/1 has raw bytes") };
        half.io.write_all(bytes.as_ref()).await.and(half.io.flush().await).map_err(|_| Aborted)
    }

    /// Waits while the other end takes no more.
    pub(crate) async fn write(&mut self, data: impl AsRef<[u8]>) -> Result<(), Aborted> {
        let mut data = data.as_ref();
        match self {
            _ if data.is_empty() => Ok(()),
            Self::H1(half) if half.framing == Framing::Chunked => {
                self.raw([format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()).await
            }
            Self::H1(half) => {
                if let Framing::Length(left) = &mut half.framing {
                    *left -= data.len();
                }
                self.raw(data).await
            }
            Self::H2(body) => {
                while !data.is_empty() {
                    body.reserve_capacity(data.len());
                    let room = poll_fn(|cx| body.poll_capacity(cx)).await.ok_or(Aborted)?.map_err(|_| Aborted)?;
                    let piece = data.split_off(..room.min(data.len())).unwrap();
                    body.send_data(Bytes::copy_from_slice(piece), false).map_err(|_| Aborted)?;
                }
                Ok(())
            }
            Self::H2Awaiting(_) => Err(Aborted),
            Self::H3(stream) => stream.send_data(Bytes::copy_from_slice(data)).await.map_err(|_| Aborted),
        }
    }

    /// Writes the last of the body, and ends it.
    pub(crate) async fn finish(&mut self, data: impl AsRef<[u8]>) {
        let _ = self.write(data).await;
        match self {
            Self::H1(half) if half.framing == Framing::Chunked => {
                half.framing = Framing::Length(0);
                let _ = self.raw("0\r\n\r\n").await;
            }
            Self::H1(half) if half.framing == Framing::UntilClose => drop(half.io.shutdown().await),
            Self::H2(body) => drop(body.send_data(Bytes::new(), true)),
            Self::H3(stream) => drop(stream.finish().await),
            Self::H1(_) | Self::H2Awaiting(_) => {}
        }
    }

    pub(crate) fn reset(&mut self, reason: h2::Reason) {
        match self {
            Self::H2Awaiting(respond) => respond.send_reset(reason),
            Self::H2(body) => body.send_reset(reason),
            Self::H3(stream) => stream.stop_stream(h3::error::Code::H3_REQUEST_CANCELLED),
            Self::H1(_) => panic!("HTTP/1 has no resets"),
        }
    }

    pub(crate) async fn trailers(&mut self, trailers: &Head) {
        match self {
            Self::H2(body) => body.send_trailers(trailers.to_map()).unwrap(),
            Self::H3(stream) => stream.send_trailers(trailers.to_map()).await.and(stream.finish().await).unwrap(),
            _ => panic!("HTTP/1 trailers are not written"),
        }
    }
}
