//! What must hold on io_uring and on epoll alike. The other tests take whichever works here.

use std::collections::BTreeMap;

use rustix::process::{Pid, getpriority_process};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::support::Protocol::H1;
use crate::support::{
    Echo, Head, Node, Pair, Rig, WITHOUT_IO_URING, eventually, get, loopback, port, route, skip, soon,
};

const HOST: &str = Rig::HOST;
const BACK_ENDS: [&str; 2] = ["--io uring", "--io epoll"];

fn pattern(length: usize) -> String {
    (0..length).map(|index| char::from(b'a' + (index % 23) as u8)).collect()
}

/// How many of a node's descriptors lead to something whose name holds `kind`.
fn descriptors(node: &Node, kind: &str) -> usize {
    let all = std::fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().flatten();
    all.filter(|it| std::fs::read_link(it.path()).is_ok_and(|to| to.to_string_lossy().contains(kind))).count()
}

/// The names of a node's threads whose priority is above that of its first, each with the difference in nice values.
fn preferred(node: &Node) -> BTreeMap<String, i32> {
    let nice = |id: &str| getpriority_process(Some(Pid::from_raw(id.parse().ok()?)?)).ok();
    let usual = nice(&node.pid().to_string()).unwrap();
    let threads = std::fs::read_dir(format!("/proc/{}/task", node.pid())).unwrap().flatten().filter_map(|thread| {
        let name = std::fs::read_to_string(thread.path().join("comm")).ok()?;
        Some((name.trim().to_owned(), nice(thread.file_name().to_str()?)? - usual))
    });
    threads.filter(|(_, difference)| *difference < 0).collect()
}

async fn rig(pair: Pair, flags: &str) -> Rig {
    Rig::with(pair, flags, &[(HOST, "app = 'web'")]).await
}

#[tokio::test]
async fn the_edge_takes_io_uring_where_it_works_and_otherwise_says_why_not() {
    let manifest = route(HOST, "respond = 'here'");
    let mut refused = Node::new("--io auto");
    refused.launcher = WITHOUT_IO_URING.to_owned();
    refused.launch().await;
    let (polled, free) = (Node::start("--io epoll").await, Node::start("--io auto").await);
    for node in [&refused, &polled, &free] {
        node.apply(&manifest).await;
        assert_eq!(node.get(HOST).await.body, "here");
    }
    refused.logs("the edge uses epoll, as io_uring is refused").await;
    assert_eq!([&refused, &polled].map(|node| descriptors(node, "io_uring")), [0, 0]);
    if free.log().contains("io_uring is refused") {
        return skip("io_uring", free.log());
    }
    assert_eq!(descriptors(&free, "io_uring"), 4, "each thread has one, and a copy for epoll");
}

#[tokio::test]
async fn only_the_edge_threads_take_precedence_and_a_node_that_may_not_serves_all_the_same() {
    if !capabilities(None).unwrap().effective.contains(CapabilitySet::SYS_NICE) {
        return skip("root", "it takes CAP_SYS_NICE to raise a priority");
    }
    let mut plain = Node::new("");
    plain.launcher = "prlimit --nice=0 setpriv --bounding-set -sys_nice".to_owned();
    plain.launch().await;
    let mut free = Node::start("").await;
    free.hand_over().await;
    for node in [&plain, &free] {
        node.apply(&route(HOST, "respond = 'here'")).await;
        assert_eq!(node.get(HOST).await.body, "here");
    }
    let edge = BTreeMap::from(["edge-0", "edge-1"].map(|name| (name.to_owned(), -10)));
    eventually(async || preferred(&free), |threads| *threads == edge).await;
    assert_eq!(preferred(&plain), BTreeMap::new());
}

#[tokio::test]
async fn bodies_of_every_size_follow_each_other_on_one_connection() {
    let sizes = [1, 4095, 4096, 4097, 16_384, 32_768, 3, 33_000, 3_000_000, 2, 1, 1, 1, 1, 600_000, 1];
    for (flags, pair) in BACK_ENDS.into_iter().flat_map(|flags| Pair::all().map(move |pair| (flags, pair))) {
        let mut rig = rig(pair, flags).await;
        for body in sizes.map(pattern) {
            let sized = |head: Head| head.with("content-length", &body.len());
            let (mut client, mut origin) = rig.begin(sized(crate::support::post(HOST, "/"))).await;
            assert!(tokio::join!(client.writer.finish(&body), origin.reader.rest()).1.unwrap() == body);
            origin.respond(sized(Head::status(200))).await;
            assert!(tokio::join!(origin.writer.finish(&body), client.whole_reply()).1.body == body);
        }
    }
}

#[tokio::test]
async fn a_spliced_body_ends_at_its_length_and_a_cut_one_is_never_whole() {
    let body = pattern(2 << 20);
    for flags in BACK_ENDS {
        let mut rig = rig(Pair { client: H1, origin: H1, tls: false }, flags).await;
        let (pipes, head) = (descriptors(&rig.node, "pipe"), Head::status(200).with("content-length", &body.len()));
        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        origin.respond(head.clone()).await;
        let smuggled = format!("{body}HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nevil");
        assert!(tokio::join!(origin.writer.raw(&smuggled), client.whole_reply()).1.body == body);
        assert!(descriptors(&rig.node, "pipe") > pipes, "the body was copied");
        drop((client, origin));

        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        origin.respond(head).await;
        client.response().await;
        let cut = async {
            origin.writer.write(&body[1 << 10..]).await.unwrap();
            drop(origin);
        };
        assert!(tokio::join!(cut, client.reader.rest()).1.is_err());
    }
}

#[tokio::test]
async fn a_slow_reader_gets_all_of_its_answers_before_the_close() {
    const REQUESTS: usize = 1500;
    let body = pattern(5000);
    for flags in BACK_ENDS {
        let (node, socket) = (Node::start(flags).await, TcpSocket::new_v4().unwrap());
        node.apply(&route(HOST, &format!("respond = '{body}'"))).await;
        socket.set_recv_buffer_size(32 << 10).unwrap();
        let mut stream = socket.connect(node.address("http")).await.unwrap();
        let request = |last| format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n{last}\r\n");
        let requests = request("").repeat(REQUESTS - 1) + &request("Connection: close\r\n");
        let (mut from, mut to) = stream.split();
        let read = async {
            node.comes_to_rest().await;
            let mut answers = String::new();
            from.read_to_string(&mut answers).await.map(|_| answers)
        };
        let (sent, answers) =
            soon("the answers", async { tokio::join!(to.write_all(requests.as_bytes()), read) }).await;
        assert_eq!(sent.and(answers).unwrap().matches(&body).count(), REQUESTS);
    }
}

#[tokio::test]
async fn an_urgent_byte_does_not_stop_a_spliced_stream() {
    let piece = pattern(1 << 20);
    for flags in BACK_ENDS {
        let (node, echo, at) = (Node::start(flags).await, Echo::start("127.0.0.1:0", "").await, loopback());
        let app = format!("[apps.db]\nupstreams = ['tcp://{}']\n", echo.address);
        node.apply(&(app + &port(&format!("{at}:7000"), "db"))).await;
        let (mut from, mut to) = TcpStream::connect((&*at, 7000)).await.unwrap().into_split();
        let send = async {
            to.write_all(piece.as_bytes()).await?;
            let urgent = || Ok(rustix::net::send(to.as_ref(), b"!", rustix::net::SendFlags::OOB)?);
            to.as_ref().async_io(tokio::io::Interest::WRITABLE, urgent).await?;
            to.write_all(piece.as_bytes()).await?;
            to.shutdown().await
        };
        let mut echoed = String::new();
        let (sent, read) = soon("the echo", async { tokio::join!(send, from.read_to_string(&mut echoed)) }).await;
        assert_eq!(sent.and(read).unwrap(), 2 * piece.len(), "{flags}");
    }
}
