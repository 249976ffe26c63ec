//! SIGUSR2. Apps and the mesh are handed over among their own tests.

mod load;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;
use tokio::net::{TcpStream, UnixDatagram};

use self::load::Load;
use crate::support::Protocol::{H1, H2, H3};
use crate::support::{
    Cluster, Echo, Head, Node, Origin, Pair, Rig, assert_contains, bounce, datagram_echo, eventually, get, is_alive,
    loopback, port, route, soon,
};

const PAIR: Pair = Pair { client: H1, origin: H1, tls: false };

async fn ends(pid: u32) {
    eventually(async || is_alive(pid), |is_alive| !is_alive).await;
}

#[tokio::test]
async fn ten_handovers_under_load_refuse_no_connection_and_fail_no_request() {
    let (at, origin) = (loopback(), Origin::start(H1).await.saying("served"));
    let (tcp, udp) = (Echo::start("127.0.0.1:0", "").await, datagram_echo("127.0.0.1:0", "udp").await);
    let manifest = [
        origin.app("web"),
        format!("[apps.tcp]\nupstreams = 'tcp://{}'\n[apps.udp]\nupstreams = 'udp://{}'\n", tcp.address, udp.address),
        route("plain.test", "app = 'web'"),
        route("secure.test", "app = 'web'\ntls = 'internal'"),
        ["tcp", "udp"].map(|app| port(&format!("{at}:7000"), app)).concat(),
    ];
    let mut node = Node::serving(&manifest.concat()).await;
    let (load, mut old) = (Load::start(&node, format!("{at}:7000").parse().unwrap()).await, Vec::new());
    for round in 0..10 {
        load.makes_progress().await;
        old.push(node.hand_over().await);
        node.zctl(&format!("routes add r{round}.test --to {} --tls off", origin.address)).await.succeeded();
        assert_eq!(node.get(&format!("r{round}.test")).await.body, "served");
    }
    load.makes_progress().await;
    load.end().await;
    for pid in old {
        ends(pid).await;
    }
    assert_eq!(node.zctl("routes --json").await.json().as_array().unwrap().len(), 12);
    assert!(!node.log().contains("ERROR"), "{}", node.log());
}

#[tokio::test]
async fn the_old_process_finishes_what_is_open_and_sends_goaway() {
    for client in [H1, H2, H3] {
        let mut rig = Rig::new(Pair { client, origin: H1, tls: true }).await;
        let (mut request, origin) = rig.begin(get(Rig::HOST, "/")).await;
        let old = rig.node.hand_over().await;
        rig.node.logs("this one is draining").await;
        if client != H1 {
            // A probe that is ahead of the GOAWAY must not reach the origin, which would take it for the last request.
            let is_refused = async || rig.client.try_send(get("no-route.test", "/")).await.is_none();
            eventually(is_refused, |is_refused| *is_refused).await;
        }
        origin.reply(200, "late").await;
        assert_eq!(request.whole_reply().await.body, "late");
        drop(request);
        // Sooner than any idle timeout.
        ends(old).await;
        assert!(rig.node.exited().await.success());
        rig.reconnect().await;
        rig.forwarded(get(Rig::HOST, "/")).await;
    }
}

#[tokio::test]
async fn a_websocket_and_a_tcp_connection_go_on_until_the_deadline() {
    let (at, echo) = (loopback(), Echo::start("127.0.0.1:0", "").await);
    let mut rig = Rig::with(PAIR, "--handover-timeout 4s", &[(Rig::HOST, "app = 'web'")]).await;
    rig.node
        .apply(&format!(
            "name = 'db'\n[apps.db]\nupstreams = 'tcp://{}'\n{}",
            echo.address,
            port(&format!("{at}:7000"), "db")
        ))
        .await;
    let upgrade = |head: Head| head.with("connection", "upgrade").with("upgrade", "websocket");
    let (mut client, mut origin) = rig.begin(upgrade(get(Rig::HOST, "/"))).await;
    origin.respond(upgrade(Head::status(101))).await;
    assert_eq!(client.response().await.status, 101);
    let mut stream = TcpStream::connect((&*at, 7000)).await.unwrap();
    bounce(&mut stream, "before", "before").await;

    let old = rig.node.hand_over().await;
    rig.node.logs("this one is draining").await;
    origin.writer.write("after").await.unwrap();
    client.reader.expect("after").await;
    bounce(&mut stream, "after", "after").await;
    ends(old).await;
    assert_contains(&rig.node.log(), "outlasted the drain");
}

#[tokio::test]
async fn the_old_process_carries_on_if_the_new_one_fails_to_start() {
    let mut node = Node::new("");
    let (real, link) = (node.binary.clone(), node.path("zctl"));
    symlink(&real, &link).unwrap();
    node.binary = link.clone();
    node.launch().await;
    node.apply(&route("a.test", "respond = 'hi'")).await;
    let install = |script: &str, mode| {
        fs::remove_file(&link).and_then(|()| fs::write(&link, format!("#!/bin/sh\n{script}\n"))).unwrap();
        fs::set_permissions(&link, fs::Permissions::from_mode(mode)).unwrap();
    };
    let (pid, wrong_flag) = (node.pid(), format!("exec {} \"$@\" --no-such-flag", real.display()));
    let failures = [
        ("exit 7", 0o755, "exit status: 7"),
        ("", 0o644, "can't be run"),
        (&*wrong_flag, 0o755, "exit status: 2"),
        ("exec /bin/sleep 99", 0o755, "said nothing"),
    ];
    for (round, (script, mode, why)) in failures.into_iter().enumerate() {
        install(script, mode);
        node.signal(Signal::USR2);
        node.logs(why).await;
        node.zctl(&format!("routes add r{round}.test --to 127.0.0.1:1")).await.succeeded();
        assert_eq!(
            (node.get("a.test").await.body, fs::read_to_string(node.path("data/zctl.pid")).unwrap()),
            ("hi".into(), format!("{pid}\n"))
        );
    }
    install(&format!("exec {} \"$@\" --max-streams 7", real.display()), 0o755);
    node.write("data/format", "99");
    node.signal(Signal::USR2);
    node.logs("exit status: 1").await;
    assert_contains(&node.log(), "newer format");
    node.write("data/format", "1");
    node.hand_over().await;
    assert_contains(&fs::read_to_string(format!("/proc/{}/cmdline", node.pid())).unwrap(), "--max-streams");
}

#[tokio::test]
async fn the_old_binary_takes_the_node_back_if_the_new_one_dies_with_the_store_closed() {
    let mut node = Node::new("");
    symlink(&node.binary, node.path("zctl")).unwrap();
    node.binary = node.path("zctl");
    node.launch().await;
    node.apply(&route("a.test", "respond = 'hi'")).await;
    let root = env!("CARGO_MANIFEST_DIR");
    fs::remove_file(&node.binary).unwrap();
    node.write(
        "zctl",
        format!("#!/bin/sh\nexec {root}/target/venv/bin/python {root}/tests/clients/false_successor.py\n"),
    );
    fs::set_permissions(&node.binary, fs::Permissions::from_mode(0o755)).unwrap();

    ends(node.hand_over().await).await;
    assert_contains(&node.log(), "takes the node back: the new process has ended, with exit status: 9");
    node.apply(&route("a.test", "respond = 'again'")).await;
    assert_eq!(node.get("a.test").await.body, "again");
}

#[tokio::test]
async fn a_node_that_is_stopped_in_a_handover_or_after_it_finishes_what_is_open() {
    for is_over in [false, true] {
        let mut rig = Rig::new(PAIR).await;
        let (mut request, origin) = rig.begin(get(Rig::HOST, "/")).await;
        let old = rig.node.pid();
        if is_over {
            rig.node.hand_over().await;
        } else {
            rig.node.signal(Signal::USR2);
            rig.node.logs("the new process takes traffic").await;
        }
        rig.node.signal(Signal::TERM);
        rig.node.logs("INFO draining").await;
        let new = fs::read_to_string(rig.node.path("data/zctl.pid")).unwrap().trim().parse().unwrap();
        origin.reply(200, "late").await;
        assert_eq!(request.whole_reply().await.body, "late");
        tokio::join!(ends(old), ends(new));
    }
}

#[tokio::test]
async fn a_successor_that_cannot_open_the_store_does_not_become_the_node() {
    let mut node = Node::serving(&route("a.test", "respond = 'hi'")).await;
    let (store, aside) = (node.path("data/control.redb"), node.path("aside"));
    fs::rename(&store, &aside).and_then(|()| fs::write(&store, "no store")).unwrap();
    node.hand_over().await;
    node.logs("can't open the raft store").await;
    assert_contains(&node.log(), "takes the node back");
    assert_eq!(node.get("a.test").await.body, "hi");
}

#[tokio::test]
async fn each_node_of_a_cluster_hands_over_and_keeps_its_vote() {
    let mut cluster = Cluster::start("", &["--role control", "--role control"]).await;
    let origin = Origin::start(H1).await.saying("served");
    cluster.nodes[0].apply(&(origin.app("web") + &route("a.test", "app = 'web'"))).await;
    for index in 0..3 {
        let old = cluster.nodes[index].hand_over().await;
        cluster.nodes[index].zctl(&format!("routes add r{index}.test --app web --tls off")).await.succeeded();
        cluster.converges(index).await;
        for node in &cluster.nodes {
            assert_eq!(node.get(&format!("r{index}.test")).await.body, "served");
        }
        ends(old).await;
    }
    cluster.nodes[0].kill();
    cluster.nodes[1].zctl("routes rm r0.test").await.succeeded();
}

/// The test stands in for systemd at its socket.
#[tokio::test]
async fn systemd_is_told_when_the_node_is_ready_and_which_process_it_is() {
    let mut node = Node::new("");
    let systemd = UnixDatagram::bind(node.path("notify")).unwrap();
    let hear = async || {
        let mut room = [0; 64];
        let length = soon("a notification", systemd.recv(&mut room)).await.unwrap();
        String::from_utf8_lossy(&room[..length]).trim().to_owned()
    };
    node.environment.push(("NOTIFY_SOCKET", node.path("notify")));
    node.launch().await;
    assert_eq!(hear().await, "READY=1");
    node.hand_over().await;
    assert_eq!(hear().await, format!("MAINPID={}", node.pid()));
    node.signal(Signal::TERM);
    assert_eq!(hear().await, "STOPPING=1");
    ends(node.pid()).await;
    assert!(!node.path("data/zctl.pid").exists());
    node.kill();
    node.launch().await;
}
