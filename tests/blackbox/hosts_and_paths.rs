//! Spellings of hosts and paths that have broken other proxies.

use crate::support::Protocol::{H1, H2};
use crate::support::{Authority, Node, Pair, Rig, get, route};

const HOST: &str = Rig::HOST;
const TO_WEB: &str = "app = 'web'";

#[tokio::test]
async fn every_spelling_of_a_host_matches_and_is_forwarded_as_sent() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::with(pair, "", &[(HOST, TO_WEB), ("::1", TO_WEB)]).await;
        for host in ["SHOP.Example.COM", "shop.example.com.", "shop.example.com:443", "[::1]:8080", "[0::0001]"] {
            let head = rig.forwarded(get(host, "/")).await;
            assert_eq!((head.field("host"), head.field("x-forwarded-host")), (Some(host), Some(host)));
        }
    }
}

#[tokio::test]
async fn every_spelling_of_a_server_name_gets_the_same_certificate() {
    let node = Node::serving(&route(HOST, "respond = 'hi'\ntls = 'internal'")).await;
    let plain = node.secure_client(H1, HOST).await.certificate;
    for (protocol, name) in [(H1, "SHOP.Example.COM"), (H2, "SHOP.Example.COM"), (H2, "shop.example.com.")] {
        // rustls would put the dot in the name that it verifies, so that one is only compared.
        match name.strip_suffix('.') {
            None => assert_eq!(node.secure_client(protocol, name).await.certificate, plain),
            Some(_) => {
                let shown = crate::tls::s_client(&node, &["-servername", name]).await;
                assert_eq!(zarpa_proto::certificate::chain(&shown).unwrap().first(), plain.as_ref());
            }
        }
    }
}

#[tokio::test]
async fn an_international_name_matches_its_punycode_in_routes_and_in_tls() {
    const PUNYCODE: &str = "xn--mnchen-3ya.example";
    for pair in Pair::with_http3() {
        let mut rig = Rig::with(pair, "", &[(HOST, "respond = 'other'"), ("München.example", TO_WEB)]).await;
        if pair.tls {
            rig.client = rig.node.secure_client(pair.client, PUNYCODE).await;
        }
        assert_eq!(rig.forwarded(get(PUNYCODE, "/")).await.field("host"), Some(PUNYCODE));
    }
}

#[tokio::test]
async fn a_prefix_matches_whole_segments() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::with(pair, "", &[("shop.example.com/products", TO_WEB)]).await;
        for target in ["/products", "/products/", "/products/1", "/products?x"] {
            assert_eq!(rig.forwarded(get(HOST, target)).await.target, target);
        }
        for target in ["/productsforsale", "/products%2F1", "/product", "/Products", "/"] {
            assert_eq!(rig.client.fetch(get(HOST, target)).await.refusal(), (404, "destination_not_found"), "{target}");
        }
    }
}

#[tokio::test]
async fn targets_are_forwarded_byte_for_byte() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        for target in
            ["/projects/a%2Fb", "/?a=1;b=2", "/proxy/http://x", "//a//%7e%7E%zz%", "/a?", "/a?b=/../c", "/{a}|b"]
        {
            assert_eq!(rig.forwarded(get(HOST, target)).await.target, target);
        }
        if pair.client == H1 {
            let escaped = pair.origin == H2;
            let seen = rig.forwarded(get(HOST, "/<a>?q=\"x\"")).await.target;
            assert_eq!(seen, if escaped { "/%3Ca%3E?q=%22x%22" } else { "/<a>?q=\"x\"" });
        }
    }
}

#[tokio::test]
async fn a_stripped_prefix_leaves_one_slash() {
    for pair in Pair::with_http3() {
        let mut rig =
            Rig::with(pair, "", &[("shop.example.com/weather/v1/", "app = 'web'\nstrip_prefix = true")]).await;
        for (sent, seen) in [
            ("/weather/v1/x", "/x"),
            ("/weather/v1", "/"),
            ("/weather/v1/", "/"),
            ("/weather/v1?q=1", "/?q=1"),
            ("/weather/%761/a%2Fb", "/a%2Fb"),
        ] {
            let head = rig.forwarded(get(HOST, sent)).await;
            assert_eq!((head.target.as_str(), head.field("x-forwarded-prefix")), (seen, Some("/weather/v1")));
        }
    }
}

#[tokio::test]
async fn no_spelling_of_a_path_gets_round_its_route() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::with(pair, "", &[(HOST, TO_WEB), ("shop.example.com/admin", "respond = 403")]).await;
        for target in ["/public/../admin", "/public/%2e%2E/admin/x", "/./admin", "//admin", "/%61dmin", "/../admin"] {
            assert_eq!(rig.client.fetch(get(HOST, target)).await.head.status, 403, "{target}");
        }
        assert_eq!(rig.forwarded(get(HOST, "/admin/../public/./a%2Fb?c")).await.target, "/public/a%2Fb?c");
        for target in ["/public/..%2Fadmin", "/public/..;/admin", "/public/..\\admin", "/admin;x", "/admin%2Fusers"] {
            assert_eq!(rig.client.fetch(get(HOST, target)).await.head.status, 400, "{target}");
            rig.reconnect().await;
        }
        assert!(rig.origin.is_untouched());
    }
}

#[tokio::test]
async fn an_absolute_target_is_routed_by_its_own_host() {
    for pair in Pair::all().filter(|pair| pair.client == H1) {
        let mut rig = Rig::with(pair, "", &[(HOST, TO_WEB), ("other.test", "respond = 403")]).await;
        for (host, sent, seen) in
            [(HOST, "http://shop.example.com/x", "/x"), ("other.test", "HTTP://shop.example.com?y", "/?y")]
        {
            let head = rig.forwarded(get(host, sent)).await;
            assert_eq!((head.target.as_str(), head.field("host")), (seen, Some(HOST)));
        }
    }
}

#[tokio::test]
async fn a_shared_http2_connection_is_routed_by_authority() {
    for pair in Pair::with_http3().filter(|pair| pair.client != H1) {
        let mut rig = Rig::with(pair, "", &[(HOST, "respond = 'first'"), ("b.example.com", TO_WEB)]).await;
        assert_eq!(rig.client.fetch(get(HOST, "/")).await.body, "first");
        assert_eq!(rig.forwarded(get("b.example.com", "/")).await.field("host"), Some("b.example.com"));
    }
}

#[tokio::test]
async fn a_shared_connection_gets_421_only_where_tls_settings_differ() {
    let node = Node::start("").await;
    node.write("own.pem", Authority::new().issue("own.test").concat());
    let hosts =
        [("a.test", "'auto'"), ("b.test", "'internal'"), ("own.test", "{ cert = 'own.pem' }"), ("plain.test", "'off'")];
    node.apply(&hosts.map(|(host, tls)| route(host, &format!("respond = 'hi'\ntls = {tls}"))).concat()).await;
    for protocol in [H2, crate::support::Protocol::H3] {
        let client = node.secure_client(protocol, "a.test").await;
        for (host, status) in
            [("b.test", 200), ("own.test", 421), ("plain.test", 421), ("none.test", 404), ("a.test", 200)]
        {
            assert_eq!(client.fetch(get(host, "/")).await.head.status, status, "{host}");
        }
    }
}
