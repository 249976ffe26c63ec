//! Apps through a handover.

use std::collections::BTreeSet;

use tokio::net::TcpStream;

use super::{Site, said, web};
use crate::support::Protocol::H1;
use crate::support::{Client, Network, bounce, eventually, get, is_alive};

#[tokio::test]
async fn a_command_keeps_running_logging_and_sleeping_and_is_still_watched() {
    let mut site = Site::with_commands("", &[]).await;
    let manifest = web(&format!("{}sleep = true", site.command("v1")));
    let node = &mut site.nodes[0];
    node.apply(&manifest).await;
    let start = node.page("web.test").await;
    node.hand_over().await;
    assert_eq!(node.page("web.test/print?after").await, start);
    eventually(async || node.zctl("logs web").await.stdout, |log| log.contains("after 0")).await;

    node.zctl("apps sleep web").await.succeeded();
    let old = node.hand_over().await;
    eventually(async || is_alive(old), |is_alive| !is_alive).await;
    node.runs(&["n1 paused"]).await;
    assert_eq!(node.page("web.test/exit").await, start);
    eventually(async || node.get("web.test").await.body, |body| said(body) == "v1" && *body != start).await;
}

#[tokio::test]
async fn no_request_for_an_app_that_is_awake_waits_for_the_new_agent() {
    let mut site = Site::with_commands("--max-parked 1", &[]).await;
    let manifest = web(&site.command("v1"));
    let node = &mut site.nodes[0];
    node.apply(&manifest).await;
    let (address, page) = (node.address("http"), node.page("web.test").await);
    let traffic = async |_| loop {
        assert_eq!(Client::plain(address, H1).await.fetch(get("web.test", "/")).await.body, page);
    };
    let handovers = async {
        for _ in 0..3 {
            let old = node.hand_over().await;
            eventually(async || is_alive(old), |is_alive| !is_alive).await;
        }
    };
    tokio::select! {
        () = handovers => {}
        _ = futures_util::future::join_all((0..8).map(traffic)) => unreachable!(),
    }
}

#[tokio::test]
async fn what_is_draining_keeps_its_app_awake_and_can_wake_it() {
    let mut site = Site::with_commands("", &[]).await;
    let manifest = web(&format!("{}sleep.after = '100ms'", site.command("v1")));
    let node = &mut site.nodes[0];
    node.apply(&manifest).await;
    let mut socket = TcpStream::connect(node.address("http")).await.unwrap();
    let switched = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n";
    bounce(
        &mut socket,
        "GET /socket HTTP/1.1\r\nHost: web.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        switched,
    )
    .await;
    for _ in 0..2 {
        node.hand_over().await;
    }
    node.zctl("apps sleep web").await.refused(&["in use"]);
    bounce(&mut socket, "still there", "still there").await;
    drop(socket);
    node.runs(&["n1 paused"]).await;

    // This request is whole only once its process has given the app up.
    let mut late = TcpStream::connect(node.address("http")).await.unwrap();
    bounce(&mut late, "GET / HTTP/1.1\r\n", "").await;
    node.metric_becomes("zarpa_connections_open", 1).await;
    node.hand_over().await;
    node.zctl("apps sleep web --stop").await.succeeded();
    bounce(&mut late, "Host: web.test\r\n\r\n", "HTTP/1.1 200").await;
}

#[tokio::test]
async fn containers_and_internal_names_serve_without_a_break() {
    let Some(mut site) = (if Network::new().is_some() { Site::with_docker("", &[]).await } else { None }) else {
        return;
    };
    let manifest =
        format!("[apps.api]\nimage = '{}'\n{}", site.image("api"), web(&format!("image = '{}'", site.image("web"))));
    site.nodes[0].apply(&manifest).await;
    let (address, containers, mut answers) =
        (site.nodes[0].address("http"), site.containers("{{.ID}}"), BTreeSet::new());
    let traffic = async {
        loop {
            answers
                .insert(Client::plain(address, H1).await.fetch(get("web.test", "/fetch?api.internal:80")).await.body);
        }
    };
    let handovers = async {
        for _ in 0..3 {
            let old = site.nodes[0].hand_over().await;
            eventually(async || is_alive(old), |is_alive| !is_alive).await;
        }
        site.nodes[0].page("web.test/fetch?api.internal:80").await
    };
    let last = tokio::select! {
        last = handovers => last,
        () = traffic => unreachable!(),
    };
    assert_eq!((said(&last), Vec::from_iter(answers)), ("api".into(), vec![last]));
    assert_eq!(site.containers("{{.ID}}"), containers);
}
