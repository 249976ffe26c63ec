//! The choice among upstreams, and what happens when one fails.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde_json::Value;

use crate::support::Protocol::{H1, H2};
use crate::support::{
    Head, Node, Origin, Pair, Protocol, Rig, Unreachable, assert_contains, eventually, get, name_server, post, route,
};

/// The app `web` on `a.test`, with `keys` beside its upstreams.
fn manifest(upstreams: &[&dyn ToString], protocol: Protocol, keys: &str) -> String {
    let upstreams: Vec<_> = upstreams.iter().map(|upstream| upstream.to_string()).collect();
    let protocol = if protocol == H2 { "h2c" } else { "http" };
    format!(
        "[apps.web]\nupstreams = {upstreams:?}\nprotocol = '{protocol}'\n{keys}\n{}",
        route("a.test", "app = 'web'")
    )
}

async fn upstreams(node: &Node) -> Value {
    node.zctl("routes --json").await.json()[0]["upstreams"].take()
}

#[tokio::test]
async fn killing_one_of_two_upstreams_under_load_fails_no_get() {
    for pair in Pair::plain() {
        // The upstreams are processes too, so that one can really be killed.
        let mut doomed = Node::serving(&route("*", "respond = 'doomed'")).await;
        let spared = Node::serving(&route("*", "respond = 'spared'")).await;
        let node = Node::serving(&manifest(&[&doomed.address("http"), &spared.address("http")], pair.origin, "")).await;

        let (from_doomed, from_spared, stop) = (Cell::new(0), Cell::new(0), Cell::new(false));
        let load = (0..32).map(async |_| {
            let client = node.client(pair.client).await;
            while !stop.get() {
                match client.fetch(get("a.test", "/")).await {
                    reply if reply.body == "doomed" => from_doomed.update(|count| count + 1),
                    reply if reply.body == "spared" => from_spared.update(|count| count + 1),
                    reply => panic!("{pair:?}: {reply:?}"),
                }
            }
        });
        let kill = async {
            eventually(async || from_doomed.get(), |&count| count > 300).await;
            // Frozen first, so that it dies with requests in flight.
            doomed.signal(rustix::process::Signal::STOP);
            let at_kill = from_spared.get();
            eventually(async || from_spared.get(), |&count| count > at_kill + 50).await;
            doomed.kill();
            eventually(async || from_spared.get(), |&count| count > at_kill + 1000).await;
            stop.set(true);
        };
        tokio::join!(join_all(load), kill);
        assert!(node.metric("zarpa_retries_total").await > 0.0);
    }
}

#[tokio::test]
async fn a_request_goes_to_the_upstream_with_fewer_in_flight() {
    let (mut slow, fast) = (Origin::start(H1).await, Origin::start(H1).await.saying("fast"));
    let node = Node::serving(&manifest(&[&slow.address, &fast.address], H1, "")).await;
    let client = node.client(H2).await;
    let _held = loop {
        let mut side = client.send(get("a.test", "/")).await;
        tokio::select! {
            held = slow.accept() => break (side, held),
            _ = side.whole_reply() => {}
        }
    };
    for _ in 0..100 {
        assert_eq!(client.fetch(get("a.test", "/")).await.body, "fast");
    }
}

#[tokio::test]
async fn any_request_is_retried_if_it_was_never_sent_and_the_upstream_is_ejected() {
    for pair in Pair::plain() {
        let (dead, alive) = (Unreachable::refusing(), Origin::start(pair.origin).await.saying("alive"));
        let node = Node::serving(&manifest(&[&dead.address, &alive.address], pair.origin, "")).await;
        let client = node.client(pair.client).await;
        for _ in 0..100 {
            let mut side = client.send(post("a.test", "/")).await;
            side.writer.finish("body").await;
            assert_eq!(side.whole_reply().await.body, "alive");
        }
        // Without ejection, half of them would have tried the dead one first.
        let retries = node.metric("zarpa_retries_total").await;
        assert!((1.0..10.0).contains(&retries), "{retries} retries");
        node.logs(&format!("upstream {} is failing: Connection refused", dead.address)).await;
    }
}

#[tokio::test]
async fn a_request_that_may_have_run_is_not_sent_again() {
    for pair in Pair::plain() {
        let (mut first, mut second) = (Origin::start(pair.origin).await, Origin::start(pair.origin).await);
        let node = Node::serving(&manifest(&[&first.address, &second.address], pair.origin, "")).await;
        for method in ["POST", "PUT", "DELETE", "PATCH"] {
            let connection = node.client(pair.client).await;
            let mut client = connection.send(Head { method: method.into(), ..get("a.test", "/") }).await;
            let mut request = tokio::select! { side = first.accept() => side, side = second.accept() => side };
            if pair.origin == H1 {
                request.become_tunnel();
            }
            drop(request);
            assert_eq!(client.whole_reply().await.refusal(), (502, "connection_terminated"));
        }
        assert!(first.is_untouched() && second.is_untouched());
    }
}

#[tokio::test]
async fn what_a_client_does_wrong_ejects_no_upstream() {
    let origin = Origin::start(H2).await.saying("hi");
    let node = Node::serving(&manifest(&[&origin.address], H2, "")).await;
    for _ in 0..4 {
        let upgrade = get("a.test", "/").with("connection", "upgrade").with("upgrade", "websocket");
        assert_eq!(node.client(H1).await.fetch(upgrade).await.head.status, 502);
        assert_eq!(node.get(&format!("a.test/{}", "<".repeat(30_000))).await.head.status, 400);
    }
    assert!(!node.log().contains("is failing"), "{}", node.log());
}

#[tokio::test]
async fn an_upstream_that_keeps_dying_in_its_body_is_ejected() {
    for protocol in [H1, H2] {
        let mut origin = Origin::start(protocol).await;
        let node = Node::serving(&manifest(&[&origin.address], protocol, "")).await;
        for _ in 0..3 {
            let mut client = node.client(H1).await.send(get("a.test", "/")).await;
            let mut request = origin.accept().await;
            request.respond(Head::status(200)).await;
            client.response().await;
            if protocol == H2 {
                request.writer.reset(h2::Reason::INTERNAL_ERROR);
            }
            drop(request);
            assert!(client.reader.rest().await.is_err());
        }
        node.logs("is failing").await;
    }
}

#[tokio::test]
async fn a_post_that_http2_turned_away_unprocessed_is_sent_again_whole() {
    let mut origin = Origin::start(H2).await;
    let node = Node::serving(&manifest(&[&origin.address], H2, "")).await;
    let connection = node.client(H1).await;
    let mut client = connection.send(post("a.test", "/")).await;
    client.writer.write("first ").await.unwrap();
    let mut refused = origin.accept().await;
    refused.reader.expect("first ").await;
    refused.writer.reset(h2::Reason::REFUSED_STREAM);

    let mut accepted = origin.accept().await;
    client.writer.finish("second").await;
    assert_eq!(accepted.reader.rest().await.unwrap(), "first second");
    accepted.reply(200, "ok").await;
    assert_eq!(client.whole_reply().await.body, "ok");
}

#[tokio::test]
async fn health_checks_take_an_upstream_out_and_bring_it_back() {
    for protocol in [H1, H2] {
        let health = [(); 2].map(|()| Arc::new(AtomicU16::new(200)));
        let origin = async |name, health: Arc<AtomicU16>| {
            Origin::start(protocol).await.serving(move |side| {
                let status = if side.head.target == "/up" { health.load(Relaxed) } else { 200 };
                side.reply(status, name)
            })
        };
        let origins = [origin("first", health[0].clone()).await, origin("second", health[1].clone()).await];
        let keys = "health = { path = '/up', interval = '20ms' }";
        let node = Node::serving(&manifest(&[&origins[0].address, &origins[1].address], protocol, keys)).await;
        let becomes = async |wanted: [bool; 2]| {
            eventually(
                async || upstreams(&node).await,
                |seen| seen[0]["healthy"] == wanted[0] && seen[1]["healthy"] == wanted[1],
            )
            .await
        };

        health[0].store(500, Relaxed);
        assert_eq!(becomes([false, true]).await[0]["reason"], "health check of /up: status 500");
        // A change to the app keeps what its checks have found.
        node.apply(&manifest(&[&origins[0].address, &origins[1].address], protocol, &format!("{keys}\nnode = 'n1'")))
            .await;
        for _ in 0..30 {
            assert_eq!(node.get("a.test").await.body, "second");
        }

        health[1].store(503, Relaxed);
        becomes([false, false]).await;
        let reply = node.get("a.test").await;
        assert_eq!((reply.refusal(), reply.head.field("retry-after")), ((503, "destination_unavailable"), Some("1")));

        health[0].store(200, Relaxed);
        becomes([true, false]).await;
        assert_eq!(node.get("a.test").await.body, "first");
    }
}

#[tokio::test]
async fn a_name_may_be_missing_then_appear_then_move() {
    let follow = async |pair: Pair| {
        let answer = Arc::new(Mutex::new(None));
        let node = Node::start(&format!("--resolver {}", name_server(answer.clone()).await)).await;
        let old = Origin::bind("127.0.0.2:0", pair.origin).await.saying("old");
        let _new = Origin::bind(&format!("127.0.0.3:{}", old.port()), pair.origin).await.saying("new");
        let client = node.serve_web(&old.app("web").replace("127.0.0.2", "web.lan"), pair).await;
        assert_eq!(client.fetch(get(Rig::HOST, "/")).await.refusal(), (502, "dns_error"));
        assert_contains(upstreams(&node).await[0]["reason"].as_str().unwrap(), "web.lan does not resolve");

        *answer.lock().unwrap() = Some(Ipv4Addr::new(127, 0, 0, 2));
        eventually(async || client.fetch(get(Rig::HOST, "/")).await.body, |body| body == "old").await;
        *answer.lock().unwrap() = Some(Ipv4Addr::new(127, 0, 0, 3));
        // The time to live is the input: the old record's second, and one more for a busy machine.
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        assert_eq!(client.fetch(get(Rig::HOST, "/")).await.body, "new");
    };
    join_all(Pair::brief().map(follow)).await;
}

#[tokio::test]
async fn a_name_serves_from_the_moment_that_it_is_applied() {
    let origin = Origin::start(H1).await.saying("hi");
    // `localhost` also means `::1`, where nothing listens.
    let node = Node::start(&format!("--resolver {}", name_server(Arc::default()).await)).await;
    node.apply(&manifest(&[&format!("http://localhost:{}", origin.port())], H1, "")).await;
    for _ in 0..20 {
        assert_eq!(node.client(H1).await.fetch(post("a.test", "/")).await.body, "hi");
    }
}

#[tokio::test]
async fn connections_to_an_upstream_outlive_changes() {
    for protocol in [H1, H2] {
        let origin = Origin::start(protocol).await.saying("hi");
        let node = Node::start("--threads 1").await;
        for keys in ["", "node = '*'", "node = 'n1'"] {
            node.apply(&manifest(&[&origin.address], protocol, keys)).await;
            assert_eq!(node.get("a.test").await.body, "hi");
        }
        assert_eq!(origin.connections(), 1);
        node.metric_becomes("zarpa_requests_total", 3).await;
    }
}
