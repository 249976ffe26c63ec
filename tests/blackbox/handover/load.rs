//! Clients of every kind that never pause. Each tries again only what its protocol says was never begun.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;

use crate::support::Protocol::{H1, H3};
use crate::support::{Client, Node, ask, bounce, eventually, get, post, speak};

#[derive(Clone, Copy, Debug)]
enum Kind {
    KeptAlive,
    NewConnections,
    Http2,
    Http3,
    ShortTcp,
    LongTcp,
    Udp,
}

const KINDS: [Kind; 7] =
    [Kind::KeptAlive, Kind::NewConnections, Kind::Http2, Kind::Http3, Kind::ShortTcp, Kind::LongTcp, Kind::Udp];
const EACH: usize = 2;

pub(super) struct Load {
    clients: JoinSet<()>,
    shared: Arc<Shared>,
}

struct Shared {
    http: SocketAddr,
    https: SocketAddr,
    port: SocketAddr,
    ca: String,
    answers: [AtomicUsize; KINDS.len()],
    is_over: AtomicBool,
}

impl Load {
    pub(super) async fn start(node: &Node, port: SocketAddr) -> Self {
        let (http, https, ca) = (node.address("http"), node.address("https"), node.ca().await);
        let shared = Arc::new(Shared { http, https, port, ca, answers: Default::default(), is_over: false.into() });
        let client = |kind| {
            let shared = shared.clone();
            async move {
                while !shared.is_over.load(Relaxed) {
                    shared.use_one_connection(kind).await;
                }
            }
        };
        Self { clients: KINDS.repeat(EACH).into_iter().map(client).collect(), shared }
    }

    /// Waits until every kind has had more answers.
    pub(super) async fn makes_progress(&self) {
        let counts = || self.shared.answers.each_ref().map(|count| count.load(Relaxed));
        let before = counts();
        eventually(
            async || (KINDS, counts()),
            |(_, now)| now.iter().zip(before).all(|(now, before)| *now > before + 20),
        )
        .await;
    }

    pub(super) async fn end(self) {
        self.shared.is_over.store(true, Relaxed);
        self.clients.join_all().await;
    }
}

impl Shared {
    /// Returns whether to go on.
    fn count(&self, kind: Kind) -> bool {
        self.answers[kind as usize].fetch_add(1, Relaxed);
        !self.is_over.load(Relaxed)
    }

    async fn use_one_connection(&self, kind: Kind) -> Option<()> {
        match kind {
            Kind::KeptAlive | Kind::NewConnections => {
                let client = Client::plain(self.http, H1).await;
                loop {
                    let reply = client.fetch(post("plain.test", "/")).await;
                    assert_eq!(reply.body, "served");
                    (self.count(kind) && matches!(kind, Kind::KeptAlive) && reply.head.field("connection").is_none())
                        .then_some(())?;
                }
            }
            Kind::Http2 => {
                let (sender, connection) =
                    h2::client::handshake(TcpStream::connect(self.http).await.unwrap()).await.unwrap();
                tokio::spawn(connection);
                let is_unbegun = |error: &h2::Error| {
                    assert!(error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR), "{error}");
                };
                loop {
                    let request = http::Request::post("http://plain.test/").body(()).unwrap();
                    let (response, _) = sender.clone().ready().await.ok()?.send_request(request, true).ok()?;
                    let body = response.await.inspect_err(is_unbegun).ok()?.into_body().data().await;
                    assert_eq!(body.unwrap().unwrap(), Bytes::from("served"));
                    self.count(kind).then_some(())?;
                }
            }
            // It may lose a request to the short deadline, and must then be able to go on.
            Kind::Http3 => {
                let client = Client::secure(self.https, H3, "secure.test", &self.ca).await.ok()?;
                loop {
                    assert_eq!(client.try_send(get("secure.test", "/")).await?.reader.any_reply().await?, 200);
                    self.count(kind).then_some(())?;
                }
            }
            Kind::ShortTcp => {
                assert_eq!(speak(self.port, "x").await.as_deref(), Some("x"));
                self.count(kind).then_some(())
            }
            Kind::LongTcp => {
                let mut stream = TcpStream::connect(self.port).await.unwrap();
                loop {
                    bounce(&mut stream, "x", "x").await;
                    self.count(kind).then_some(())?;
                }
            }
            Kind::Udp => {
                let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
                socket.connect(self.port).await.unwrap();
                loop {
                    ask(&socket, "x", Duration::from_secs(1)).await.first()?;
                    self.count(kind).then_some(())?;
                }
            }
        }
    }
}
