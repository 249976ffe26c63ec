//! A station's name server. It answers for the apps of its environment, and passes every other query on as it came.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select_ok;
use hickory_proto::op::{Message, MessageType, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Scope;

pub(super) const PORT: u16 = 53;
const TTL: u32 = 30;
/// For each network: queries that wait for another server, and open connections.
const MAX_PASSED_ON: usize = 512;
const MAX_STREAMS: usize = 64;
const MAX_DATAGRAM: usize = 4096;
/// For one server before the next is asked too, and for all. The engine gives up after 4 s.
const HEAD_START: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(3500);
const READ_AGAIN: Duration = Duration::from_secs(5);
const STREAM_LIFETIME: Duration = Duration::from_secs(30);

/// For all names that are not ours.
pub(super) struct UsualServers {
    given: Vec<SocketAddr>,
    /// With the time at which they were read.
    system: Mutex<Option<(Vec<SocketAddr>, Instant)>>,
}

impl UsualServers {
    pub(super) fn new(given: Vec<SocketAddr>) -> Self {
        Self { given, system: Mutex::default() }
    }

    pub(super) fn now(&self) -> Vec<SocketAddr> {
        if !self.given.is_empty() {
            return self.given.clone();
        }
        let mut system = self.system.lock();
        system.take_if(|(_, read)| read.elapsed() > READ_AGAIN);
        system.get_or_insert_with(|| (system_servers(), Instant::now())).0.clone()
    }
}

/// Behind the stub of systemd-resolved come the servers that it asks.
fn system_servers() -> Vec<SocketAddr> {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let text = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"].map(read).join("\n");
    let mut servers = Vec::new();
    for ip in text.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok()) {
        servers.extend(Some(SocketAddr::new(ip, PORT)).filter(|server| !servers.contains(server)));
    }
    servers
}

pub(super) async fn serve_datagrams(scope: Arc<Scope>, socket: UdpSocket) {
    let (socket, mut waiting, mut room) = (Arc::new(socket), JoinSet::new(), [0; MAX_DATAGRAM]);
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut room).await else { continue };
        while waiting.try_join_next().is_some() {}
        let Some(query) = Query::parse(&room[..length]).filter(|_| scope.holds(peer)) else { continue };
        if let Some(answer) = query.own_answer(&scope) {
            let _ = socket.send_to(&answer, peer).await;
        } else if waiting.len() < MAX_PASSED_ON {
            let (scope, socket) = (scope.clone(), socket.clone());
            waiting.spawn(async move { socket.send_to(&query.pass_on(&scope, by_datagram).await?, peer).await.ok() });
        }
    }
}

pub(super) async fn serve_streams(scope: Arc<Scope>, listener: TcpListener) {
    let mut open = JoinSet::new();
    loop {
        let stream = scope.accept(&listener).await;
        while open.try_join_next().is_some() {}
        if open.len() < MAX_STREAMS {
            open.spawn(timeout(STREAM_LIFETIME, serve_stream(scope.clone(), stream)));
        }
    }
}

async fn serve_stream(scope: Arc<Scope>, mut stream: TcpStream) -> Option<()> {
    loop {
        let query = Query::parse(&read_message(&mut stream).await.ok()?)?;
        let answer = match query.own_answer(&scope) {
            Some(answer) => answer,
            None => query.pass_on(&scope, by_stream).await?,
        };
        write_message(&mut stream, &answer).await.ok()?;
    }
}

struct Query {
    bytes: Arc<[u8]>,
    message: Message,
    /// In lower case.
    labels: Vec<String>,
}

impl Query {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let message = Message::from_vec(bytes).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
        let labels = message.queries.first()?.name().iter();
        let labels = labels.map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
        Some(Self { bytes: bytes.into(), message, labels })
    }

    fn own_answer(&self, scope: &Scope) -> Option<Vec<u8>> {
        let labels: Vec<_> = self.labels.iter().map(String::as_str).collect();
        let address = scope.names.directory.read().resolve(&scope.environment, &labels)?;
        self.answer(ResponseCode::NoError, Some(address))
    }

    /// A cloud's own names also end in `.internal`, so those are passed on too.
    async fn pass_on<F>(&self, scope: &Scope, ask: fn(SocketAddr, Arc<[u8]>) -> F) -> Option<Vec<u8>>
    where
        F: Future<Output = io::Result<Vec<u8>>>,
    {
        let servers = scope.names.usual.now();
        let asked: Vec<_> = servers
            .into_iter()
            .zip(0..)
            .map(|(server, place)| {
                let asked = ask(server, self.bytes.clone());
                Box::pin(async move {
                    if place > 0 {
                        sleep(HEAD_START * place).await;
                    }
                    asked.await
                })
            })
            .collect();
        if !asked.is_empty()
            && let Ok(Ok((answer, _))) = timeout(PATIENCE, select_ok(asked)).await
        {
            return Some(answer);
        }
        let is_internal = self.labels.last().is_some_and(|last| last == "internal");
        self.answer(if is_internal { ResponseCode::NXDomain } else { ResponseCode::ServFail }, None)
    }

    fn answer(&self, code: ResponseCode, address: Option<Ipv4Addr>) -> Option<Vec<u8>> {
        let (asked, question) = (&self.message.metadata, self.message.queries.first()?);
        let mut answer = Message::error_msg(asked.id, asked.op_code, code);
        (answer.metadata.recursion_desired, answer.metadata.recursion_available) = (asked.recursion_desired, true);
        let address = address.filter(|_| matches!(question.query_type(), RecordType::A | RecordType::ANY));
        answer.add_answers(address.map(|it| Record::from_rdata(question.name().clone(), TTL, RData::A(it.into()))));
        answer.add_query(question.clone()).to_vec().ok()
    }
}

async fn by_datagram(server: SocketAddr, query: Arc<[u8]>) -> io::Result<Vec<u8>> {
    let any = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut answer) = (UdpSocket::bind(SocketAddr::new(any, 0)).await?, Vec::with_capacity(MAX_DATAGRAM));
    socket.connect(server).await?;
    socket.send(&query).await?;
    socket.recv_buf(&mut answer).await.map(|_| answer)
}

async fn by_stream(server: SocketAddr, query: Arc<[u8]>) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, &query).await?;
    read_message(&mut stream).await
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
