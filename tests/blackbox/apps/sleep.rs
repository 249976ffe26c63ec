//! Idle apps sleep, and requests wake them.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Site, said, web};
use crate::support::{Client, Node, Protocol, Side, assert_contains, eventually, get, post, route};

const WAKES: &str = "zarpa_wake_duration_seconds_count";

pub(super) async fn open_socket(node: &Node) -> Side {
    let upgrade = get("web.test", "/socket").with("connection", "upgrade").with("upgrade", "websocket");
    let mut socket = node.client(Protocol::H1).await.send(upgrade).await;
    assert_eq!(socket.response().await.status, 101);
    socket.become_tunnel();
    socket
}

/// An app that is stopped, and whose next start waits for the test.
async fn held_asleep(flags: &str, sleep: &str) -> Site {
    let site = Site::with_commands(flags, &["--role worker"]).await;
    site.nodes[0].apply(&web(&format!("{}placement.node = 'n1'\nsleep = {sleep}", site.command("web")))).await;
    site.nodes[0].zctl("apps sleep web --stop").await.succeeded();
    site.set("wait", true);
    site
}

#[tokio::test]
async fn an_idle_container_is_paused_then_stopped_and_wakes_with_the_control_plane_down() {
    let Some(mut site) = Site::with_docker("", &["--role worker", "--role worker"]).await else { return };
    let keys = "placement.node = 'n2'\nsleep = { after = '300ms', reclaim_after = '100ms', stop_after = '10s' }";
    site.nodes[0].apply(&web(&format!("image = '{}'\n{keys}", site.image("web")))).await;
    let first = site.nodes[0].page("web.test").await;
    site.nodes[0].runs(&["n2 paused"]).await;
    site.nodes[0].kill();

    eventually(async || site.containers("{{.State}}"), |states| states == &["paused"]).await;
    assert_eq!(site.nodes[2].page("web.test").await, first);
    eventually(async || site.containers("{{.State}}"), |states| states == &["exited"]).await;
    site.nodes[1].kill();
    site.nodes[1].launch().await;
    assert_eq!(site.containers("{{.State}}"), ["exited"]);
    let second = site.nodes[2].page("web.test").await;
    assert!(said(&second) == "web" && second != first, "{second}");
    site.nodes[1].metric_becomes(&format!("{WAKES}{{from=\"stopped\"}}"), 1).await;
}

#[tokio::test]
async fn a_thousand_requests_around_the_moment_of_sleep_all_succeed() {
    const APPS: usize = 4;
    let Some(site) = Site::with_docker("", &["--role worker"]).await else { return };
    let image = site.image("web");
    let app = |it| {
        format!(
            "[apps.a{it}]\nimage = '{image}'\nsleep = '30ms'\n{}",
            route(&format!("a{it}.test"), &format!("app = 'a{it}'"))
        )
    };
    site.nodes[0].apply(&(0..APPS).map(app).collect::<String>()).await;
    let visit = async |app| {
        let clients = [site.nodes[0].client(Protocol::H1).await, site.nodes[1].client(Protocol::H2).await];
        let mut bodies = BTreeSet::new();
        for _ in 0..1000 / APPS {
            sleep(Duration::from_micros(fastrand::u64(20_000..50_000))).await;
            let reply = clients[fastrand::usize(..2)]
                .fetch(post(&format!("a{app}.test"), "/").with("content-length", "0"))
                .await;
            assert_eq!(reply.head.status, 200, "{reply:?}");
            bodies.insert(reply.body);
        }
        assert_eq!(bodies.len(), 1);
    };
    futures_util::future::join_all((0..APPS).map(visit)).await;
    let wakes = site.nodes[0].metric(WAKES).await + site.nodes[1].metric(WAKES).await;
    assert!(wakes >= 100.0, "only {wakes} met a sleeping app");
}

#[tokio::test]
async fn a_burst_starts_the_app_once_waits_in_a_bounded_line_and_is_let_in_at_a_pace() {
    let site = held_asleep("--max-parked 600", "true").await;
    let (node, mut requests) = (&site.nodes[0], JoinSet::new());
    for node in site.nodes.iter().cycle().take(14) {
        let client = std::sync::Arc::new(Client::plain(node.address("http"), Protocol::H2).await);
        for client in std::iter::repeat_n(client, 50) {
            requests.spawn(async move { client.fetch(get("web.test", "/work?20")).await });
        }
    }
    for _ in 0..100 {
        let refused = requests.join_next().await.unwrap().unwrap();
        assert!(refused.head.status == 503 && refused.head.field("retry-after").is_some(), "{refused:?}");
    }
    site.set("wait", false);
    let answers: BTreeSet<_> = requests.join_all().await.into_iter().map(|it| (it.head.status, it.body)).collect();
    assert_eq!(answers, [(200, node.page("web.test").await)].into());
    let most: u32 = node.page("web.test/most").await.parse().unwrap();
    assert!(most < 300, "{most} at once");
    assert_eq!(node.metric(WAKES).await, 1.0);
}

#[tokio::test]
async fn a_websocket_or_a_download_through_another_node_keeps_the_app_awake() {
    let site = Site::with_commands("", &["--role worker"]).await;
    let [home, other] = &site.nodes[..] else { unreachable!() };
    let app = |name| format!("[apps.{name}]\n{}placement.node = 'n1'\nsleep = '200ms'\n", site.command(name));
    home.apply(&[app("web"), app("clock"), route("web.test", "app = 'web'")].concat()).await;
    for is_socket in [true, false] {
        let mut stream = if is_socket {
            open_socket(other).await
        } else {
            other.client(Protocol::H2).await.send(get("web.test", "/download")).await
        };
        if !is_socket {
            stream.response().await;
            stream.reader.expect("first").await;
        }
        // Another app, woken later, shows that the idle time has passed.
        home.zctl("apps wake clock").await.succeeded();
        eventually(async || home.listed("ps clock").await, |it| it[0]["state"] == "paused").await;
        assert_eq!(home.listed("ps web").await[0]["state"], "running");
        drop(stream);
        home.runs(&["n1 paused"]).await;
    }
}

#[tokio::test]
async fn an_upload_that_wakes_the_app_waits_unread_and_arrives_whole() {
    const SIZE: usize = 50_000_000;
    let site = held_asleep("", "true").await;
    for node in &site.nodes {
        let before = site.nodes.iter().map(Node::peak_memory).collect::<Vec<_>>();
        let mut upload =
            node.client(Protocol::H1).await.send(post("web.test", "/upload").with("content-length", &SIZE)).await;
        {
            let mut sending = std::pin::pin!(upload.writer.finish(vec![7; SIZE]));
            assert!(
                timeout(Duration::from_secs(1), &mut sending).await.is_err(),
                "the body was taken before the app was up"
            );
            site.nodes[0].runs(&["n1 starting"]).await;
            site.set("wait", false);
            sending.await;
        }
        assert_eq!(upload.whole_reply().await.body, SIZE.to_string());
        assert!(site.nodes.iter().zip(before).all(|(node, before)| node.peak_memory() < before + 20));
        node.zctl("apps sleep web --stop").await.succeeded();
        site.set("wait", true);
    }
}

#[tokio::test]
async fn monitors_are_answered_without_a_wake_and_browsers_get_a_waiting_page() {
    let site = held_asleep(
        "",
        "{ waiting_page = true, monitors = ['/ping', { user_agent = 'uptimebot', body = 'resting' }] }",
    )
    .await;
    for node in &site.nodes {
        let client = node.client(Protocol::H1).await;
        assert_eq!(client.fetch(get("web.test", "/ping?from=paris")).await.head.status, 200);
        assert_eq!(client.fetch(get("web.test", "/").with("user-agent", "Mozilla UptimeBot/2")).await.body, "resting");
    }
    assert_eq!(site.nodes[0].listed("ps").await[0]["state"], "stopped");

    let page =
        site.nodes[1].client(Protocol::H1).await.fetch(get("web.test", "/").with("accept", "text/html,*/*")).await;
    assert_eq!((page.head.status, page.head.field("refresh")), (503, Some("1")));
    assert_contains(&page.body, "This site is starting");
    site.set("wait", false);
    site.nodes[0].runs(&["n1 running"]).await;
    assert_eq!(said(&site.nodes[1].page("web.test/ping").await), "web");
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_place() {
    let site = held_asleep("--max-parked 1", "true").await;
    let client = site.nodes[0].client(Protocol::H2).await;
    let parked = site.nodes[1].client(Protocol::H2).await.send(get("web.test", "/")).await;
    site.nodes[0].runs(&["n1 starting"]).await;
    assert_eq!(client.fetch(get("web.test", "/")).await.refusal(), (503, "connection_limit_reached"));
    drop(parked);
    let is_parked = async || timeout(Duration::from_millis(500), client.fetch(get("web.test", "/"))).await.is_err();
    eventually(is_parked, |it| *it).await;
}

#[tokio::test]
async fn a_failed_wake_says_why_and_the_next_request_tries_again() {
    let site = held_asleep("--wake-timeout 4s", "true").await;
    for node in &site.nodes {
        let late = node.get("web.test").await;
        assert_eq!(late.head.status, 504);
        assert_contains(late.head.field("proxy-status").unwrap(), "did not wake in time");
    }
    site.set("wait", false);
    for node in &site.nodes {
        eventually(async || node.get("web.test").await.head.status, |status| *status == 200).await;
        node.zctl("apps sleep web --stop").await.succeeded();
        site.set("crash", true);
        let failed = node.get("web.test").await;
        assert_eq!(failed.head.status, 503);
        assert_contains(failed.head.field("proxy-status").unwrap(), "the app has exited");
        site.set("crash", false);
        assert_eq!(node.says().await, "web");
    }
}

#[tokio::test]
async fn a_request_that_waits_at_an_instance_is_served_though_that_is_retired() {
    let site = held_asleep("", "true").await;
    let node = &site.nodes[0];
    let mut parked = site.nodes[1].client(Protocol::H1).await.send(get("web.test", "/")).await;
    node.runs(&["n1 starting"]).await;
    node.zctl("apps scale web 0 --detach").await.succeeded();
    eventually(async || node.listed("ps --all").await, |all| all[0]["duty"] == "leaving").await;
    // It can't end while the request waits, and a command does not wait for it for ever.
    assert_eq!(node.zctl("apps scale web 0 --timeout 1s").await.code, Some(3));
    site.set("wait", false);
    assert_eq!(said(&parked.whole_reply().await.body), "web");
}

#[tokio::test]
async fn an_app_that_turns_unhealthy_does_not_sleep_that_off() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    node.apply(&web(&(site.command("web") + "sleep = '5s'\nhealth = { path = '/up', interval = '2s', fails = 1 }")))
        .await;
    let sick = node.page("web.test/sicken").await;
    node.runs(&["n1 stopped"]).await;
    assert_ne!(node.page("web.test").await, sick);
}
