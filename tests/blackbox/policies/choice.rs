//! Which route, which path and which upstream a request gets.

use std::collections::BTreeSet;

use super::{Site, example};
use crate::support::Protocol::H1;
use crate::support::{Cluster, Head, Node, Origin, get, post, route};

#[tokio::test]
async fn the_longest_path_wins_and_then_the_most_conditions() {
    let says =
        |place, name: &str, conditions: &str| route(place, &format!("respond = '{name}'\nmatch = {{ {conditions} }}"));
    let routes = [
        says("a.test", "plain", ""),
        says("a.test", "write", "method = ['post', 'PUT']"),
        says("a.test", "beta", "header.X-Beta = 'yes'"),
        says("a.test", "both", "header.X-Beta = 'yes', query.v = 'a b'"),
        says("a.test/deep", "seen", "cookie.seen = '*'"),
    ];
    let site = Site::start("").await;
    site.node.apply(&routes.concat()).await;
    let beta = |target| get("a.test", target).with("x-beta", "yes");
    for (head, wanted) in [
        (get("a.test", "/deep?v=a+b").with("x-beta", "YES").with("cookie", "unseen=1"), "plain"),
        (post("a.test", "/"), "write"),
        (beta("/deep?v=a"), "beta"),
        (beta("/?x=1&v=a%20b"), "both"),
        (beta("/deep/x?v=a+b").with("cookie", "a=1; seen="), "seen"),
    ] {
        assert_eq!(site.fetch(head).await.body, wanted);
    }
    let explained = site.node.zctl("routes explain a.test -X put --json").await.json();
    assert_eq!(explained["route"]["match"]["method"], serde_json::json!(["POST", "PUT"]));
    site.node.apply(&[&routes[..2], &routes[3..]].concat().concat()).await;
    assert_eq!([site.fetch(beta("/")).await.body, site.fetch(beta("/?v=a+b")).await.body], ["plain", "both"]);
}

#[tokio::test]
async fn a_path_is_rewritten_by_prefix_or_by_pattern_and_never_out_of_its_target() {
    let site = Site::start("").await;
    let rewrites = [
        ("/old", "'/new/'"),
        ("/u", "{ from = '^/u/([0-9]+)$', to = '/user?id=$1' }"),
        ("/q", "{ from = '^/q/(.*)', to = '/user?id=$1&v=2' }"),
        ("/f", "{ from = '^/f/x(.*)', to = '/files/$1' }"),
    ];
    let routes =
        rewrites.map(|(path, rewrite)| route(&format!("a.test{path}"), &format!("app = 'web'\nrewrite = {rewrite}")));
    site.node.apply(&(site.origin.app("web") + &routes.concat())).await;
    for (target, wanted) in [
        ("/old", "/new/"),
        ("/old/a%2Fb?q", "/new/a%2Fb?q"),
        ("/u/7?tab=a", "/user?id=7&tab=a"),
        ("/u/x", "/u/x"),
        ("/f/xy", "/files/y"),
        ("/q/7&admin=1", "/user?id=7%26admin%3D1&v=2"),
    ] {
        assert_eq!(site.fetch(get("a.test", target)).await.body.lines().next().unwrap(), format!("GET {wanted}"));
    }
    for target in ["/f/x../secret", "/f/x..%2Fsecret", "/f/x..;/secret"] {
        assert_eq!(site.fetch(get("a.test", target)).await.head.status, 400);
    }
}

#[tokio::test]
async fn a_mirror_gets_a_copy_and_its_silence_costs_the_client_nothing() {
    let (site, mut next) = (Site::start("").await, Origin::start(H1).await);
    site.node.apply(&(next.app("next") + &site.manifest(example("mirror")))).await;
    let client = site.node.client(H1).await;
    for body in ["x".repeat((1 << 20) + 1), "one lamp".to_owned()] {
        let mut request = client.send(post("a.test", "/order")).await;
        request.writer.finish(&body).await;
        assert!(request.whole_reply().await.body.ends_with(&body));
    }
    let mut copy = next.accept().await;
    assert_eq!((copy.reader.rest().await.unwrap(), &*copy.head.target), ("one lamp".to_owned(), "/order"));
    assert_eq!(client.fetch(get("a.test", "/")).await.head.status, 200);
}

#[tokio::test]
async fn a_cookie_or_a_key_keeps_its_upstream_through_any_node_and_through_changes() {
    let (cluster, mut origins) = (Cluster::start("", &["--role worker"]).await, Vec::new());
    for name in ["a", "b", "c", "d"] {
        origins.push(Origin::start(H1).await.saying(name));
    }
    let serve = async |origins: &[Origin]| {
        let upstreams: Vec<_> = origins.iter().map(|origin| &origin.address).collect();
        let routes =
            ["sticky", "hash"].map(|key| route(&format!("{key}.test"), &format!("app = 'web'\n{}", example(key))));
        cluster.nodes[0].apply(&format!("[apps.web]\nupstreams = {upstreams:?}\n{}", routes.concat())).await;
    };
    let ask = async |node: &Node, head: Head| node.client(H1).await.fetch(head).await;
    let spread = async |node: &Node| {
        let mut bodies = Vec::new();
        for cart in 0..60 {
            bodies.push(node.get(&format!("hash.test/?cart={cart}")).await.body);
        }
        bodies
    };
    serve(&origins[..3]).await;
    let (first, before) = (cluster.nodes[1].get("sticky.test").await, spread(&cluster.nodes[0]).await);
    assert_eq!(before.iter().collect::<BTreeSet<_>>().len(), 3);
    assert_eq!(spread(&cluster.nodes[1]).await, before);

    serve(&origins).await;
    let after = spread(&cluster.nodes[1]).await;
    assert!(after != before && after.iter().zip(&before).all(|(now, then)| now == then || now == "d"));
    let cookie = first.head.field("set-cookie").unwrap().split(';').next().unwrap();
    for node in [&cluster.nodes[0], &cluster.nodes[1]].repeat(10) {
        let reply = ask(node, get("sticky.test", "/").with("cookie", cookie)).await;
        assert_eq!((&reply.body, reply.head.field("set-cookie")), (&first.body, None));
    }
    origins.remove(usize::from(first.body.as_bytes()[0] - b'a'));
    serve(&origins).await;
    let moved = ask(&cluster.nodes[1], get("sticky.test", "/").with("cookie", cookie)).await;
    assert!(moved.body != first.body && moved.head.field("set-cookie").is_some(), "{moved:?}");
}
