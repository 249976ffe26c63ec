//! How much is let in, and when.

use futures_util::future::join_all;

use super::{Site, example};
use crate::support::Protocol::H1;
use crate::support::{Cluster, Origin, Pair, Rig, eventually, get, post, route};

#[tokio::test]
async fn rates_are_limited_by_address_and_by_header_through_changes_and_across_threads() {
    let site = Site::with(example("rate_limit")).await;
    let ask = async |address: &str, key: &str| {
        site.fetch(get("a.test", "/").with("x-forwarded-for", address).with("x-api-key", key)).await.head
    };
    for (address, key, status) in
        [("10.0.0.1", "a", 200), ("10.0.0.2", "a", 200), ("10.0.0.3", "a", 429), ("10.0.0.3", "b", 200)]
    {
        assert_eq!(ask(address, key).await.status, status, "{address} {key}");
    }
    for host in 1..=3 {
        assert_eq!(ask(&format!("2001:db8::{host}"), &host.to_string()).await.status, 200);
    }
    site.set(&format!("{}hsts = true", example("rate_limit"))).await;
    let refused = ask("2001:db8::4", "c").await;
    assert!(refused.status == 429 && (1..=20).contains(&refused.field("retry-after").unwrap().parse::<u32>().unwrap()));

    site.set("rate_limit = { rate = '50/d', by = 'route' }").await;
    let statuses = join_all((0..120).map(|_| site.status_from("10.0.0.1"))).await;
    assert_eq!(statuses.iter().filter(|status| **status == 200).count(), 50);
}

#[tokio::test]
async fn a_shared_limit_counts_what_other_nodes_have_let_through() {
    let (cluster, origin) = (Cluster::start("", &["--role worker"]).await, Origin::start(H1).await.saying("web"));
    let limited = |host, shared| {
        route(host, &format!("app = 'web'\nrate_limit = {{ rate = '1000/3650d', burst = 400, shared = {shared} }}"))
    };
    cluster.nodes[0].apply(&(origin.app("web") + &limited("a.test", true) + &limited("b.test", false))).await;
    let (here, there) = (cluster.nodes[1].client(H1).await, cluster.nodes[0].client(H1).await);
    for host in ["b.test", "a.test"].repeat(400) {
        assert_eq!(here.fetch(get(host, "/")).await.head.status, 200);
    }
    let mut passed = 0;
    let ask = async || {
        passed += 1;
        (passed, there.fetch(get("a.test", "/")).await.head.status)
    };
    assert!(eventually(ask, |(_, status)| *status == 429).await.0 < 400);
    assert_eq!(there.fetch(get("b.test", "/")).await.head.status, 200);
}

#[tokio::test]
async fn bodies_requests_and_waits_are_limited() {
    let limit = async |pair| {
        let mut rig = Rig::with(pair, "", &[(Rig::HOST, &format!("app = 'web'\n{}", example("max_requests")))]).await;
        let other = if pair.tls { rig.node.secure_client(H1, Rig::HOST).await } else { rig.node.client(H1).await };
        let (mut client, mut origin) = rig.begin(post(Rig::HOST, "/")).await;
        assert_eq!(other.fetch(get(Rig::HOST, "/")).await.refusal(), (503, "connection_limit_reached"));
        client.writer.finish("x".repeat(1024)).await;
        assert_eq!(origin.reader.rest().await.unwrap().len(), 1024);
        assert_eq!(client.whole_reply().await.refusal(), (504, "http_response_timeout"));

        rig.reconnect().await;
        let (mut client, mut origin) = rig.begin(post(Rig::HOST, "/")).await;
        client.writer.finish("x".repeat(1025)).await;
        assert_eq!(client.whole_reply().await.head.status, 413);
        assert!(origin.reader.rest().await.is_err());

        rig.reconnect().await;
        let mut client = rig.client.send(post(Rig::HOST, "/").with("content-length", "1025")).await;
        assert_eq!(client.whole_reply().await.head.status, 413);
        assert!(rig.origin.is_untouched());
    };
    join_all(Pair::brief().map(limit)).await;
}

#[tokio::test]
async fn a_longer_timeout_holds_at_the_gateway_too() {
    let (cluster, mut origin) =
        (Cluster::start("--upstream-timeout 300ms", &["--role worker"]).await, Origin::start(H1).await);
    let routes = route("a.test", "app = 'web'\ntimeouts.upstream = '1m'") + &route("b.test", "app = 'web'");
    cluster.nodes[0].apply(&(origin.app("web") + &routes)).await;
    let mut patient = cluster.nodes[1].client(H1).await.send(get("a.test", "/")).await;
    let slow = origin.accept().await;
    for _ in 0..2 {
        assert_eq!(cluster.nodes[1].get("b.test").await.head.status, 504);
    }
    slow.reply(200, "late").await;
    assert_eq!(patient.whole_reply().await.body, "late");
}

#[tokio::test]
async fn maintenance_holds_requests_until_it_ends_or_answers_503() {
    let site = Site::with(example("maintenance")).await;
    let client = site.node.client(H1).await;
    let mut held = client.send(post("a.test", "/order")).await;
    held.writer.finish("one lamp").await;
    assert_eq!(site.status_from("10.9.1.1").await, 200);
    site.set(&format!("{}hsts = true", example("maintenance"))).await;
    assert_eq!(site.node.metric("zarpa_requests_total").await, 1.0);
    site.set("maintenance = false").await;
    assert!(held.whole_reply().await.body.ends_with("one lamp"));

    for (keys, wait) in [("true", "60"), ("{ hold = '50ms', retry_after = '2m' }", "120")] {
        site.set(&format!("maintenance = {keys}")).await;
        let reply = site.fetch(get("a.test", "/")).await;
        assert_eq!((reply.refusal(), reply.head.field("retry-after")), ((503, "destination_unavailable"), Some(wait)));
    }
}
