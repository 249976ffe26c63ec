//! Starting, stopping and restarting a node.

use std::cell::Cell;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::support::Protocol::{H1, H2};
use crate::support::{Client, Head, Node, Pair, Rig, assert_contains, eventually, get, route, run, soon, zctl};

const NOBODY: u32 = 65534;

#[tokio::test]
async fn what_was_applied_survives_a_restart_and_a_kill() {
    let mut node = Node::serving(&route("a.test", "respond = 'kept'\ntls = 'internal'")).await;
    let (ca, exported) = (node.ca().await, node.zctl("export").await.succeeded());
    for signal in [Signal::TERM, Signal::KILL] {
        node.signal(signal);
        assert_eq!(node.exited().await.success(), signal == Signal::TERM);
        node.zctl("status").await.refused(&["no node is running", "zctl serve"]);
        node.launch().await;
        let client = Client::secure(node.address("https"), H2, "a.test", &ca).await.unwrap();
        assert_eq!(client.fetch(get("a.test", "/")).await.body, "kept");
        assert_eq!(node.zctl("export").await.succeeded(), exported);
    }
}

#[tokio::test]
async fn a_kill_in_the_middle_of_writes_loses_none_that_was_acknowledged() {
    let mut node = Node::start("").await;
    let (next, mut acknowledged) = (Cell::new(0), Vec::new());
    for _ in 0..5 {
        let writer = async |_| {
            let mut done = Vec::new();
            loop {
                let host = format!("site-{}.test", next.replace(next.get() + 1));
                if node.zctl(&format!("routes add {host} --to :1")).await.code != Some(0) {
                    return done;
                }
                done.push(host);
            }
        };
        let kill = async {
            let enough = next.get() + 15;
            eventually(async || next.get(), |&begun| begun > enough).await;
            node.signal(Signal::KILL);
        };
        acknowledged.extend(tokio::join!(futures_util::future::join_all((0..4).map(writer)), kill).0.concat());
        node.exited().await;
        node.launch().await;
    }
    let listed = node.zctl("routes").await.succeeded();
    assert!(acknowledged.len() >= 50);
    acknowledged.iter().for_each(|host| assert_contains(&listed, host));
}

#[tokio::test]
async fn sigterm_lets_open_work_end_and_then_exits_at_once() {
    for pair in Pair::all().filter(|pair| pair.origin == H1) {
        let mut rig = Rig::with(pair, "--drain-timeout 1h", &[(Rig::HOST, "app = 'web'")]).await;
        let _idle =
            (rig.node.client(H1).await, rig.node.client(H2).await, TcpStream::connect(rig.node.address("https")).await);
        let (mut client, origin) = rig.begin(get(Rig::HOST, "/")).await;
        assert_eq!(rig.node.admin("/readyz").await.head.status, 200);

        rig.node.signal(Signal::TERM);
        eventually(async || TcpStream::connect(rig.node.address("http")).await, Result::is_err).await.unwrap_err();
        assert_eq!(
            (rig.node.admin("/readyz").await.head.status, rig.node.admin("/healthz").await.head.status),
            (503, 200)
        );
        origin.reply(200, "finished").await;
        assert_eq!(client.whole_reply().await.body, "finished");
        assert!(rig.node.exited().await.success());
        assert!(!rig.node.path("data/zctl.pid").exists());
    }
}

#[tokio::test]
async fn a_drain_has_a_deadline() {
    let mut rig =
        Rig::with(Pair { client: H1, origin: H1, tls: false }, "--drain-timeout 200ms", &[("*", "app = 'web'")]).await;
    let (mut client, mut origin) = rig.begin(get("a", "/")).await;
    origin.respond(Head::status(200)).await;
    client.response().await;
    rig.node.signal(Signal::TERM);
    assert!(rig.node.exited().await.success());
    assert!(client.reader.rest().await.is_err());
}

#[tokio::test]
async fn the_data_directory_is_private_and_has_one_node() {
    let mut node = Node::start("--http off --https off --metrics off").await;
    let mode = |name| std::fs::metadata(node.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        ["data", "data/zctl.sock", "data/control.redb", "data/identity", "data/served.base"].map(mode),
        [0o700, 0o600, 0o600, 0o600, 0o600]
    );
    node.zctl("serve").await.refused(&[&format!("in use by process {}", node.pid())]);
    assert_eq!(std::fs::read_to_string(node.path("data/zctl.pid")).unwrap().trim(), node.pid().to_string());
    node.zctl("status").await.succeeded();
    node.kill();
    node.zctl("serve --name n2").await.refused(&["belongs to node \"n1\""]);
}

#[tokio::test]
async fn a_deep_data_directory_still_has_a_socket() {
    let scratch = Node::new("");
    let deep = format!("--data-dir {}", "deep/".repeat(40));
    let _serving = scratch.command(&format!("serve {deep}")).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually(async || scratch.zctl(&format!("status {deep}")).await, |ran| ran.code == Some(0)).await;
}

#[tokio::test]
async fn a_port_in_use_gets_one_clear_line_even_if_another_node_has_it() {
    let first = Node::start("").await;
    for flag in ["http", "https", "metrics"] {
        let address = first.address(flag).to_string();
        Node::new("").zctl(&format!("serve --{flag} {address}")).await.refused(&[
            &address,
            "in use",
            &format!("--{flag}"),
        ]);
    }
}

/// The binary, run without privileges, and a directory that it may write to.
fn unprivileged() -> (impl Fn(&str) -> Command, tempfile::TempDir) {
    let home = tempfile::tempdir().unwrap();
    std::fs::set_permissions(home.path(), std::fs::Permissions::from_mode(0o777)).unwrap();
    // The build directory may be closed to others. Another process copies, because a file that
    // this one has open for writing could not be run.
    let (binary, path) = (home.path().join("zctl"), home.path().to_owned());
    assert!(
        std::process::Command::new("cp").arg(zctl().as_std().get_program()).arg(&binary).status().unwrap().success()
    );
    let command = move |arguments: &str| {
        let mut command = Command::new(&binary);
        command.env_clear().envs(zctl().as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(&path).env("TMPDIR", &path).args(arguments.split(' '));
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    (command, home)
}

#[tokio::test]
async fn a_missing_permission_gets_one_clear_line() {
    let (zctl, home) = unprivileged();
    let close =
        |name| std::fs::set_permissions(home.path().join(name), std::fs::Permissions::from_mode(0o000)).unwrap();
    std::fs::create_dir(home.path().join("closed")).unwrap();
    std::fs::write(home.path().join("c.pem"), "").unwrap();
    ["closed", "c.pem"].into_iter().for_each(close);
    run(&mut zctl("serve --data-dir closed/data")).await.refused(&["permission denied", "closed/data"]);
    run(&mut zctl("status --data-dir closed")).await.refused(&["permission denied", "closed"]);
    run(&mut zctl("routes add a.test --to :1 --cert c.pem")).await.refused(&["c.pem", "Permission denied"]);
    // Some containers let anyone bind any port.
    if std::fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start").unwrap().trim() == "1024" {
        run(&mut zctl("serve --data-dir data --http 127.0.0.1:80"))
            .await
            .refused(&["127.0.0.1:80", "CAP_NET_BIND_SERVICE"]);
    }
}

#[tokio::test]
async fn the_demo_runs_without_root_and_its_lines_work_as_pasted() {
    let (zctl, home) = unprivileged();
    let mut demo = zctl("demo").stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut said = String::new();
    while let Some(line) = soon("the demo", lines.next_line()).await.unwrap().filter(|line| !line.contains("Ctrl-C")) {
        if line.starts_with("  ") && !line.contains('#') {
            said += &run(Command::new("sh").args(["-c", &line]).env("no_proxy", "*")).await.succeeded();
        }
    }
    for part in [
        "Hello from the",
        "x-forwarded-proto: https",
        "data: anchors aweigh",
        "308",
        "zarpa_requests_total",
        "UPSTREAMS",
    ] {
        assert_contains(&said, part);
    }
    kill_process(Pid::from_raw(demo.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    assert!(soon("the demo to stop", demo.wait()).await.unwrap().success());
    assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 1, "only the binary is left");
}

#[tokio::test]
async fn a_new_connection_goes_to_the_lightest_thread() {
    let node = Node::start("--threads 4").await;
    let mut open = Vec::new();
    for _ in 0..16 {
        let client = node.client(H1).await;
        client.fetch(get("a", "/")).await;
        open.push(client);
    }
    for thread in 0..4 {
        assert_eq!(node.metric(&format!("zarpa_connections_open{{thread=\"{thread}\"}}")).await, 4.0);
    }
}
