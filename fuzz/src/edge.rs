//! A real edge in this process, and what comes before HTTP on its connections.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use zarpa_edge::{Edge, Listeners, Settings, bind_shared};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{App, Delta, Manifest, Route, TlsMode};

/// Silence for this long is taken to mean that the edge waits for more.
const LULL: Duration = Duration::from_millis(3);
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Running {
    _edge: Edge,
    pub(crate) http: SocketAddr,
    https: SocketAddr,
}

impl Running {
    /// All goes to an origin that has a thread with `serve` for each connection. `*.pass.test` is passed through.
    pub(crate) fn start(settings: Settings, serve: fn(TcpStream)) -> Self {
        let origin = TcpListener::bind("127.0.0.1:0").unwrap();
        let app =
            App { name: "web".into(), upstreams: vec![origin.local_addr().unwrap().to_string()], ..App::default() };
        std::thread::spawn(move || {
            origin.incoming().flatten().for_each(|it| drop(std::thread::spawn(move || serve(it))));
        });
        let routes = [("*", TlsMode::Off), ("*.pass.test", TlsMode::Passthrough)].map(|(host, tls)| Route {
            host: host.into(),
            tls: tls.into(),
            action: Some(Action::App("web".into())),
            ..Route::default()
        });
        let mut manifest =
            Manifest { name: "fuzz".into(), apps: vec![app], routes: routes.into(), ..Manifest::default() };
        assert_eq!(zarpa_proto::check::manifest(&mut manifest), []);
        let objects = manifest.apps.into_iter().map(Kind::App).chain(manifest.routes.into_iter().map(Kind::Route));

        let edge = Edge::new(settings, None).unwrap();
        assert!(
            edge.apply(&Delta { revision: 1, put: objects.map(Into::into).collect(), removed: Vec::new() }).is_empty()
        );
        let [http, https] = [(); 2].map(|()| bind_shared(([127, 0, 0, 1], 0).into(), 1).unwrap());
        let addresses = [&http, &https].map(|it| it[0].local_addr().unwrap());
        edge.serve(Listeners { http, https, http3: Vec::new() }).unwrap();
        Self { _edge: edge, http: addresses[0], https: addresses[1] }
    }
}

/// Sends `input` in two pieces, and returns all that comes back. The edge must close once its client has.
pub(crate) fn exchange(address: SocketAddr, input: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    let (first, second) = input.split_at(crc32fast::hash(input) as usize % (input.len() + 1));
    stream.set_nodelay(true).unwrap();
    let _ = stream.write_all(first).map(|()| std::thread::yield_now()).and_then(|()| stream.write_all(second));
    for patience in [LULL, PATIENCE] {
        stream.set_read_timeout(Some(patience)).unwrap();
        if !stream.read_to_end(&mut answer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return answer;
        }
        let _ = stream.shutdown(Shutdown::Write);
    }
    panic!("the edge keeps a connection that its client has closed");
}

/// For a target to show that valid input gets through. A slow machine may take a lull for the end.
pub(crate) fn patiently<T>(attempt: impl Fn() -> Option<T>) -> T {
    let started = Instant::now();
    std::iter::repeat_with(attempt)
        .take_while(|_| started.elapsed() < PATIENCE)
        .flatten()
        .next()
        .expect("valid input is served")
}

/// It says who the edge takes the client for.
fn tell_client(mut stream: TcpStream) {
    let mut head = [0; 4096];
    let length = stream.read(&mut head).unwrap_or(0);
    let head = String::from_utf8_lossy(&head[..length]).to_ascii_lowercase();
    let client = head.lines().find_map(|line| line.strip_prefix("x-forwarded-for: ")).unwrap_or_default();
    let _ = write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nclient {client}");
}

/// Nothing is served on a connection that does not begin with a header.
pub(crate) fn proxy_protocol(input: &[u8]) {
    const REQUEST: &[u8] = b"GET / HTTP/1.0\r\nHost: a\r\n\r\n";
    static EDGE: LazyLock<Running> = LazyLock::new(|| {
        let settings = Settings { proxy_protocol: vec!["127.0.0.0/8".parse().unwrap()], ..Settings::default() };
        let edge = Running::start(settings, tell_client);
        let valid = [b"PROXY TCP4 192.0.2.7 192.0.2.8 1 2\r\n", REQUEST].concat();
        patiently(|| exchange(edge.http, &valid).ends_with(b"client 192.0.2.7").then_some(()));
        edge
    });
    let input = [input, REQUEST].concat();
    let has_header = input.starts_with(b"PROXY ") || input.starts_with(b"\r\n\r\n\0\r\nQUIT\n");
    assert!(exchange(EDGE.http, &input).is_empty() || has_header);
}

/// What is passed through arrives as it was sent.
pub(crate) fn client_hello(input: &[u8]) {
    const MARK: &[u8] = b"passed ";
    fn echo(mut stream: TcpStream) {
        let _ = stream.write_all(MARK).and_then(|()| std::io::copy(&mut &stream, &mut &stream));
    }
    static EDGE: LazyLock<Running> = LazyLock::new(|| {
        let edge = Running::start(Settings::default(), echo);
        patiently(|| {
            exchange(edge.https, include_bytes!("../seeds/client-hello/passed")).starts_with(MARK).then_some(())
        });
        edge
    });
    assert!(exchange(EDGE.https, input).strip_prefix(MARK).is_none_or(|echoed| input.starts_with(echoed)));
}
