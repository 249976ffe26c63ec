//! Which route a request gets, and what each kind of route does.

use crate::support::Protocol::{H1, H2};
use crate::support::{Client, Head, Node, Origin, get, post, route};

#[tokio::test]
async fn the_most_specific_host_wins_and_then_the_longest_path() {
    let places = ["a.test", "a.test/x", "a.test/x/y", "only.b.test/x", "*.b.test", "*.b.test/x/y", "*", "*/x/y/z"];
    let node = Node::serving(&places.map(|place| route(place, &format!("respond = '{place}'"))).concat()).await;
    for (request, matched) in [
        ("a.test/", "a.test"),
        ("a.test/x/yz", "a.test/x"),
        ("a.test/x/y/z", "a.test/x/y"),
        ("only.b.test/x/y", "only.b.test/x"),
        ("only.b.test/other", "*.b.test"),
        ("any.b.test/x/y", "*.b.test/x/y"),
        ("b.test/", "*"),
        ("two.labels.b.test/", "*"),
        ("localhost/x/y/z", "*/x/y/z"),
    ] {
        assert_eq!(node.get(request).await.body, matched, "{request}");
    }
}

#[tokio::test]
async fn a_split_follows_its_weights() {
    let [old, new, idle] =
        [Origin::start(H1).await.saying("old"), Origin::start(H2).await.saying("new"), Origin::start(H1).await];
    let split = route("a.test", "split = { old = 90, new = 10, idle = 0 }");
    let node = Node::serving(&[old.app("old"), new.app("new"), idle.app("idle"), split].concat()).await;
    let client = node.client(H1).await;
    let mut to_new = 0;
    for _ in 0..2000 {
        to_new += usize::from(client.fetch(get("a.test", "/")).await.body == "new");
    }
    // Six standard deviations either way.
    assert!((120..280).contains(&to_new), "{to_new} of 2000");
    assert_eq!(idle.connections(), 0);
}

#[tokio::test]
async fn redirects_keep_the_path_where_that_is_meant() {
    let node = Node::serving(
        &[
            route("www.test", "redirect = 'https://MÜNCHEN.example'"),
            route("a.test/old", "redirect = { to = '/new', status = 301 }"),
            route("a.test/docs", "redirect = 'https://docs.test/v2/'\nstrip_prefix = true"),
            route("a.test/go", "redirect = '/'\nstrip_prefix = true"),
        ]
        .concat(),
    )
    .await;
    for (request, status, location) in [
        ("www.test/a%2Fb?c=d", 302, "https://xn--mnchen-3ya.example/a%2Fb?c=d"),
        ("a.test/old/x?y", 301, "/new"),
        ("a.test/docs/x?y", 302, "https://docs.test/v2/x?y"),
        ("a.test/go//evil.test", 302, "/evil.test"),
    ] {
        let reply = node.get(request).await;
        assert_eq!(
            (reply.refusal(), reply.head.field("location")),
            ((status, "proxy_internal_response"), Some(location))
        );
    }
}

#[tokio::test]
async fn a_fixed_response_has_its_status_fields_and_body() {
    let respond = "respond = { status = 418, body = '{}', headers = { Content-Type = 'application/json' } }";
    let node = Node::serving(&route("a.test", respond)).await;
    for protocol in [H1, H2] {
        let client = node.client(protocol).await;
        for (method, body) in [("HEAD", ""), ("GET", "{}")] {
            let reply = client.fetch(Head { method: method.into(), ..get("a.test", "/") }).await;
            assert_eq!((reply.head.status, &*reply.body), (418, body));
            assert_eq!(
                ["content-type", "content-length"].map(|name| reply.head.field(name)),
                [Some("application/json"), Some("2")]
            );
        }
        assert_eq!(client.fetch(post("a.test", "/")).await.head.status, 418);
    }
}

#[tokio::test]
async fn plain_http_is_sent_to_https_unless_tls_is_off() {
    let manifest = route("a.test", "respond = 'secure'\ntls = 'auto'") + &route("a.test/plain", "respond = 'plain'");
    let node = Node::serving(&manifest).await;
    let reply = node.get("A.test:80/x%2F?y").await;
    let location = format!("https://a.test:{}/x%2F?y", node.address("https").port());
    assert_eq!((reply.head.status, reply.head.field("location")), (308, Some(&*location)));
    assert_eq!(node.get("a.test/plain").await.body, "plain");

    let client = node.secure_client(H1, "a.test").await;
    assert_eq!(client.fetch(get("a.test", "/x")).await.body, "secure");
    assert_eq!(client.fetch(get("a.test", "/plain")).await.head.status, 404);

    node.apply(
        &(route("a.b.test/plain", "respond = 'plain'") + &route("*.b.test", "respond = 'secure'\ntls = 'auto'")),
    )
    .await;
    assert_eq!(node.secure_client(H2, "a.b.test").await.fetch(get("a.b.test", "/")).await.body, "secure");

    let mapped = Node::start("--public-https-port 443").await;
    mapped.apply(&manifest).await;
    assert_eq!(mapped.get("a.test/x").await.head.field("location"), Some("https://a.test/x"));
}

#[tokio::test]
async fn ipv6_and_unix_sockets_work_like_ipv4() {
    let node = Node::start("--http [::1]:0").await;
    for protocol in [H1, H2] {
        let socket = node.path(&format!("{protocol:?}.sock"));
        for mut origin in [Origin::bind("[::1]:0", protocol).await, Origin::unix(&socket, protocol)] {
            node.apply(&(origin.app("web") + &route("a.test", "app = 'web'"))).await;
            let connection = Client::plain(node.address("http"), protocol).await;
            let mut client = connection.send(get("a.test", "/")).await;
            let request = origin.accept().await;
            assert_eq!(request.head.field("x-forwarded-for"), Some("::1"));
            request.reply(200, "hi").await;
            assert_eq!(client.whole_reply().await.body, "hi");
        }
    }
}
