use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use super::app;
use crate::support::{Cluster, Echo, Node, Unreachable, bounce, eventually, loopback, port, run, soon, speak};

#[tokio::test]
async fn a_client_that_half_closes_gets_its_reply_from_this_node_and_through_a_gateway() {
    let (cluster, echo) = (Cluster::start("", &["--no-ingress"]).await, Echo::start("127.0.0.1:0", "hello ").await);
    let (at, text) = (loopback(), "0123456789abcdef".repeat(1 << 20));
    for node in ["n1", "n2"] {
        let manifest =
            app("db", "tcp", &[&echo.address], &format!("node = '{node}'")) + &port(&format!("{at}:5432"), "db");
        cluster.nodes[0].apply(&manifest).await;
        assert_eq!(speak((&*at, 5432), "x").await.unwrap(), "hello x");
        assert!(speak((&*at, 5432), &text).await.unwrap()[6..] == text);
    }
    cluster.nodes[0].metric_becomes("zarpa_streams_total", 4).await;
    cluster.nodes[1].metric_becomes("zarpa_stream_received_bytes_total", 1 + (16 << 20)).await;
    // Only a splice needs a pipe of a node's own.
    let open = fs::read_dir(format!("/proc/{}/fd", cluster.nodes[0].pid())).unwrap();
    let pipes = open
        .filter_map(|it| fs::read_link(it.ok()?.path()).ok())
        .filter(|it| it.to_string_lossy().starts_with("pipe:"));
    assert!(pipes.count() > 2);
}

#[tokio::test]
async fn ports_open_and_close_live_and_connections_outlast_them() {
    let (at, one, two) = (loopback(), Echo::start("127.0.0.1:0", "one").await, Echo::start("127.0.0.1:0", "two").await);
    let apps = app("one", "tcp", &[&one.address], "") + &app("two", "tcp", &[&two.address], "");
    let mut node = Node::serving(&(apps.clone() + &port(&format!("{at}:7000-7010"), "one"))).await;
    let mut open = TcpStream::connect((&*at, 7000)).await.unwrap();
    bounce(&mut open, "a", "onea").await;
    assert_eq!([speak((&*at, 7010), "").await, speak((&*at, 7011), "").await], [Some("one".into()), None]);

    node.apply(&(apps.clone() + &port(&format!("{at}:7010-7011"), "two"))).await;
    assert!(TcpStream::connect((&*at, 7000)).await.is_err());
    assert_eq!([speak((&*at, 7010), "").await.unwrap(), speak((&*at, 7011), "").await.unwrap()], ["two"; 2]);
    bounce(&mut open, "b", "b").await;
    let listed = node.zctl("ports --json").await.json();
    assert_eq!(
        [&listed[0]["listen"], &listed[0]["protocol"], &listed[0]["app"]],
        [&format!("{at}:7010-7011"), "tcp", "two"]
    );

    node.kill();
    node.launch().await;
    assert_eq!(speak((&*at, 7011), "").await.unwrap(), "two");
    let revision = node.try_apply(&apps, "--json").await.json()["revision"].clone();
    assert_eq!(speak((&*at, 7011), "").await, None);
    node.zctl(&format!("revert {revision}")).await.succeeded();
    assert_eq!(speak((&*at, 7011), "").await.unwrap(), "two");
}

#[tokio::test]
async fn a_range_can_lead_to_the_same_ports_of_its_app() {
    let (at, far) = (loopback(), loopback());
    let echoes =
        [Echo::start(&format!("{far}:7000"), "first").await, Echo::start(&format!("{far}:7001"), "second").await];
    let _node = Node::serving(
        &(app("game", "tcp", &[&echoes[0].address], "")
            + &port(&format!("{at}:7000-7002"), "game")
            + "keep_port = true"),
    )
    .await;
    for (number, wanted) in [(7000, Some("first")), (7002, None), (7001, Some("second"))] {
        assert_eq!(speak((&*at, number), "").await.as_deref(), wanted);
    }
}

#[tokio::test]
async fn a_port_that_is_taken_is_reported_and_opens_once_it_is_free() {
    let (at, echo, node) = (loopback(), Echo::start("127.0.0.1:0", "ours").await, Node::start("").await);
    let squatter = Echo::start(&format!("{at}:7000"), "theirs").await;
    let ran = node.try_apply(&(app("db", "tcp", &[&echo.address], "") + &port(&format!("{at}:7000"), "db")), "").await;
    assert!(ran.code == Some(3) && ran.stderr.contains("already in use"), "{ran:?}");
    drop(squatter);
    eventually(async || speak((&*at, 7000), "").await, |said| said.as_deref() == Some("ours")).await;
}

#[tokio::test]
async fn connections_are_balanced_over_the_upstreams_that_pass_their_checks() {
    let (at, dead) = (loopback(), Unreachable::refusing());
    let (one, two) = (Echo::start("127.0.0.1:0", "one").await, Echo::start("127.0.0.1:0", "two").await);
    let manifest = |keys| {
        app("db", "tcp", &[&one.address, &dead.address, &two.address], keys) + &port(&format!("{at}:5432"), "db")
    };
    let node = Node::start("").await;
    let answers = async || {
        let mut seen = BTreeSet::new();
        for _ in 0..60 {
            seen.insert(speak((&*at, 5432), "").await.unwrap());
        }
        Vec::from_iter(seen)
    };
    for (keys, wanted) in [("", 2), ("health.interval = '50ms'", 2), ("hash = 'address'", 1)] {
        node.apply(&manifest(keys)).await;
        assert_eq!(answers().await.len(), wanted, "{keys}");
    }
    node.apply(&manifest("health.interval = '50ms'")).await;
    node.metric_becomes("zarpa_upstream_healthy", 2).await;
    drop(two);
    node.metric_becomes("zarpa_upstream_healthy", 1).await;
    assert_eq!(answers().await, ["one"]);
}

#[tokio::test]
async fn a_reset_is_passed_on_and_a_silent_connection_ends() {
    let (at, upstream) = (loopback(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let manifest =
        |keys| app("db", "tcp", &[&upstream.local_addr().unwrap()], keys) + &port(&format!("{at}:5432"), "db");
    let node = Node::start("--access-log access.log").await;
    for keys in ["", "timeouts.stream = '3s'"] {
        node.apply(&manifest(keys)).await;
        let mut client = TcpStream::connect((&*at, 5432)).await.unwrap();
        let mut server = Some(upstream.accept().await.unwrap().0);
        server.as_mut().unwrap().write_all(b"half").await.unwrap();
        bounce(&mut client, "", "half").await;
        server.take_if(|_| keys.is_empty()).into_iter().for_each(|it| it.set_zero_linger().unwrap());
        assert_eq!(soon("the end", client.read_u8()).await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    }
    let log =
        eventually(async || fs::read_to_string(node.path("access.log")).unwrap(), |log| log.lines().count() == 2).await;
    let line: serde_json::Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert!(
        line["scheme"] == "tcp" && line["bytes_out"] == 4 && line["aborted"] == true && line["status"].is_null(),
        "{line}"
    );
}

#[tokio::test]
async fn an_apps_policies_on_addresses_and_counts_hold_for_its_port() {
    let (at, echo, node) = (loopback(), Echo::start("127.0.0.1:0", "in").await, Node::start("").await);
    let set =
        async |keys| node.apply(&(app("db", "tcp", &[&echo.address], keys) + &port(&format!("{at}:5432"), "db"))).await;
    let passes = async || speak((&*at, 5432), "").await.is_some();
    for (keys, wanted) in [
        ("allow = '127.0.0.0/8'", [true; 2]),
        ("allow = '10.0.0.0/8'", [false; 2]),
        ("rate_limit = '1/h'", [true, false]),
    ] {
        set(keys).await;
        assert_eq!([passes().await, passes().await], wanted, "{keys}");
    }
    set("max_requests = 1").await;
    let mut first = TcpStream::connect((&*at, 5432)).await.unwrap();
    bounce(&mut first, "", "in").await;
    assert!(!passes().await);
    drop(first);
    eventually(passes, |passes| *passes).await;
}

#[tokio::test]
async fn postgresql_works_through_a_port() {
    let programs = fs::read_dir("/usr/lib/postgresql")
        .expect("`make test` installs it")
        .next()
        .unwrap()
        .unwrap()
        .path()
        .join("bin");
    let (directory, at, far) = (tempfile::tempdir().unwrap(), loopback(), loopback());
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let command = |program: &str, arguments: &str| {
        let mut command = Command::new(programs.join(program));
        // It refuses to run as root.
        if rustix::process::geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        command.args(arguments.split(' ')).current_dir(directory.path()).kill_on_drop(true);
        command
    };
    run(&mut command("initdb", "--no-sync --auth trust -U shop -D data")).await.succeeded();
    let _server = command("postgres", &format!("-D data -h {far} -p 5433 -c unix_socket_directories= -F"))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let _node =
        Node::serving(&(app("db", "tcp", &[&format!("{far}:5433")], "") + &port(&format!("{at}:5432"), "db"))).await;
    let query = async |text: &str| run(command("psql", &format!("-XAt -h {at} -U shop postgres -c")).arg(text)).await;
    eventually(
        async || query("create table t as select generate_series(1, 200000) n").await,
        |ran| ran.code == Some(0),
    )
    .await;
    assert_eq!(query("select n from t").await.succeeded().lines().count(), 200_000);
    run(&mut command("pg_ctl", "stop -D data -m immediate")).await.succeeded();
}

#[tokio::test]
async fn ports_that_lead_to_each_other_pass_nothing_round() {
    let at = loopback();
    let half =
        |name, own, other| app(name, "tcp", &[&format!("{at}:{other}")], "") + &port(&format!("{at}:{own}"), name);
    let node = Node::serving(&(half("one", 7000, 7001) + &half("two", 7001, 7000))).await;
    assert_eq!(speak((&*at, 7000), "").await, None);
    assert_eq!(node.metric("zarpa_connections_total").await, 1.0);
}

#[tokio::test]
async fn what_a_server_says_before_it_closes_reaches_a_client_that_is_still_sending() {
    let (at, upstream) = (loopback(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let _node =
        Node::serving(&(app("db", "tcp", &[&upstream.local_addr().unwrap()], "") + &port(&format!("{at}:5432"), "db")))
            .await;
    let (mut from, mut to) = TcpStream::connect((&*at, 5432)).await.unwrap().into_split();
    tokio::spawn(async move { while to.write_all(&[0; 1 << 16]).await.is_ok() {} });
    let (mut server, mut said) = (upstream.accept().await.unwrap().0, [0; 8]);
    server.read_u8().await.and(server.write_all(b"too much").await).unwrap();
    drop(server);
    soon("its words", from.read_exact(&mut said)).await.unwrap();
    assert_eq!(&said, b"too much");
}
