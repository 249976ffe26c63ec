//! From `domains add` to a certificate on every node.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use super::Site;
use crate::support::Protocol::H1;
use crate::support::{Authority, Client, Front, Origin, PebbleSettings, assert_contains, eventually, get, route, run};

const CONTROL: &str = "--role control";
const WORKER: &str = "--role worker";

#[tokio::test]
async fn a_domain_is_ordered_once_and_served_by_every_edge_with_its_keys_sealed() {
    let mut site = Site::new(&["--no-ingress", WORKER], PebbleSettings::default()).await;
    site.zctl("domains add Shop.Example münchen.example a.test --app web").await;
    assert_contains(site.domain("shop.example").await["reason"].as_str().unwrap(), "zctl acme set");
    site.node().secure_client(H1, "shop.example").await;

    site.set_acme(&site.pebble.flags()).await;
    let waited = site.node().zctl("domains add shop.example münchen.example --app web --wait").await;
    assert_contains(&waited.stderr, "shop.example: issued by Pebble");
    waited.succeeded();
    for host in ["shop.example", "xn--mnchen-3ya.example"] {
        let client = site.connect(&site.cluster.nodes[0], host).await.unwrap();
        assert_eq!(client.fetch(get(host, "/")).await.body, "web");
        assert_eq!(client.certificate.unwrap().to_vec(), site.certificate(host).await);
    }
    assert_eq!((site.pebble.orders(), site.pebble.count("There are now 2 accounts")), (2, 0));
    assert_eq!(site.domain("a.test").await["source"], "internal");
    assert_contains(&site.zctl("events").await, "certificate.issued");
    let expiry = site.node().metric("zarpa_certificate_expiry_timestamp_seconds{host=\"shop.example\"}").await;
    let listed = humantime::parse_rfc3339(site.domain("shop.example").await["not_after"].as_str().unwrap()).unwrap();
    assert_eq!(listed, std::time::UNIX_EPOCH + Duration::from_secs_f64(expiry));

    for (index, file, has_keys) in
        [(0, "control.redb", false), (1, "served.journal", false), (2, "served.journal", true)]
    {
        let bytes = std::fs::read(site.cluster.nodes[index].path("data").join(file)).unwrap();
        assert_eq!(bytes.windows(11).any(|window| window == b"PRIVATE KEY"), has_keys, "{file} of n{}", index + 1);
    }
    let before = site.certificate("shop.example").await;
    site.cluster.nodes.iter_mut().for_each(crate::support::Node::kill);
    site.cluster.nodes[2].launch().await;
    assert_eq!(site.certificate("shop.example").await, before);
}

#[tokio::test]
async fn a_domain_that_comes_before_its_dns_says_so_and_gets_its_certificate_unaided() {
    let site = Site::ready().await;
    site.pebble.point_all_at("");
    site.zctl("domains add early.example --app web").await;
    let waiting = site.says("early.example", "does not resolve").await;
    assert_eq!((&waiting["status"], site.pebble.orders()), (&json!("pending"), 0));
    eventually(async || site.zctl("domains").await, |table| table.contains("next try in")).await;
    site.node().zctl("domains check early.example").await.refused(&["could not issue"]);

    // No certificate at all, not even one that the cluster CA would vouch for.
    let refused = Client::secure(site.node().address("https"), H1, "early.example", &site.node().ca().await).await;
    assert_contains(&refused.err().unwrap().to_string(), "alert");
    assert!(site.connect(site.node(), "unrouted.example").await.is_err());

    site.pebble.point_all_at(&site.cluster.loopback(1));
    site.issued("early.example").await;
    site.certificate("early.example").await;
    assert_eq!(site.pebble.orders(), 1);
}

#[tokio::test]
async fn validation_is_requested_only_once_every_live_edge_has_the_answer() {
    let site = Site::new(&[WORKER], PebbleSettings::default()).await;
    let (front, leader) = (Front::start(&site.pebble).await, &site.cluster.nodes[0]);
    site.set_acme(&Front::flags(&site.pebble)).await;
    front.rules().hold = Some("/authZ/");
    let revision = leader.zctl("domains add shop.example --app web --json").await.json()["revision"].as_f64().unwrap();
    front.sees("/authZ/", 1).await;

    let frozen = Instant::now();
    site.node().signal(Signal::STOP);
    front.rules().hold = None;
    eventually(async || leader.metric("zarpa_revision").await, |now| *now > revision).await;
    leader.zctl("routes add a.test --to :1 --timeout 500ms").await;
    let thawed = Instant::now();
    site.node().signal(Signal::CONT);
    site.issued("shop.example").await;
    // A node that stays silent for long enough is no longer live, and is rightly not waited for.
    assert!(front.seen("/chalZ/")[0].1 > thawed.min(frozen + Duration::from_millis(1500)));
    assert_eq!(site.pebble.orders(), 1);
}

#[tokio::test]
async fn an_order_that_is_validated_at_a_worker_survives_the_death_of_the_leader() {
    let mut site = Site::new(&[CONTROL, CONTROL, WORKER], PebbleSettings::default()).await;
    let front = Front::start(&site.pebble).await;
    site.set_acme(&Front::flags(&site.pebble)).await;
    site.node().write("root.pem", &site.pebble.root);
    for (round, step) in ["/authZ/", "/chalZ/", "/finalize-order/", "/certZ/"].into_iter().enumerate() {
        let (host, seen) = (format!("shop-{round}.example"), front.seen(step).len());
        front.rules().hold = Some(step);
        site.zctl(&format!("domains add {host} --app web")).await;
        front.sees(step, seen + 1).await;
        let leader = site.cluster.leader(3).await;
        site.cluster.nodes[leader].kill();
        front.rules().hold = None;
        eventually(async || site.cluster.leader(3).await, |now| *now != leader).await;
        site.issued(&host).await;
        site.cluster.nodes[leader].launch().await;
        site.cluster.converges(3).await;

        for node in &site.cluster.nodes {
            let mut curl = Command::new("curl");
            curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(site.node().path("root.pem"));
            curl.args(["--connect-to", &format!("::{}", node.address("https")), &format!("https://{host}/")]);
            assert_eq!(run(&mut curl).await.succeeded(), "web");
            assert_eq!(
                site.connect(node, &host).await.unwrap().certificate.unwrap().to_vec(),
                site.certificate(&host).await
            );
        }
        assert_eq!(site.pebble.orders(), round + 1, "killed at {step}");
    }
}

async fn relay(from: String, to: SocketAddr) {
    let listener = TcpListener::bind(from).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(to).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
}

#[tokio::test]
async fn behind_a_cdn_that_ends_tls_it_falls_back_to_http_and_remembers_that() {
    let site = Site::ready().await;
    let (cdn, ends_tls) =
        (site.cluster.loopback(100), Origin::secure(H1, &Authority::new().issue("cdn.example").concat()).await);
    relay(format!("{cdn}:18080"), site.node().address("http")).await;
    relay(format!("{cdn}:18443"), ends_tls.address.parse().unwrap()).await;
    site.pebble.tell_dns("add-a", &json!({ "host": "shop.example.", "addresses": [cdn] }));

    let check = async |host: &str| {
        let found =
            site.node().zctl(&format!("domains check {host} --http-port 18080 --https-port 18443 --json")).await.json();
        found["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!("{} {}", it["check"], it["ok"]))
            .collect::<Vec<_>>()
            .join(", ")
    };
    assert_eq!(check("shop.example").await, r#""dns" true, "http" true, "https" false, "caa" true"#);
    assert_eq!(check("direct.example").await, r#""dns" true, "http" true, "https" true, "caa" true"#);

    site.zctl("domains add shop.example --app web --wait").await;
    assert_contains(&site.zctl("events").await, "TLS-ALPN-01 failed");
    let first = site.certificate("shop.example").await;
    site.zctl("domains retry shop.example --renew").await;
    eventually(async || site.certificate("shop.example").await != first, |is_new| *is_new).await;
    assert_eq!(site.pebble.orders(), 3);
}

#[tokio::test]
async fn an_unknown_token_goes_to_the_app_even_while_ours_is_out() {
    let site = Site::new(&[], PebbleSettings::default()).await;
    let front = Front::start(&site.pebble).await;
    site.set_acme(&Front::flags(&site.pebble)).await;
    front.rules().hold = Some("/chalZ/");
    site.zctl("domains add shop.example --app web").await;
    front.sees("/chalZ/", 1).await;
    assert_eq!(site.node().get("shop.example/.well-known/acme-challenge/The-apps_own").await.body, "web");
    for other in ["/.well-known/acme-challenge/../../admin", "/.well-known/acme-challenge/a/b", "/"] {
        assert_eq!(site.node().get(&format!("shop.example{other}")).await.head.status, 308, "{other}");
    }
}

#[tokio::test]
async fn a_name_under_a_catch_all_is_ordered_only_if_the_app_allows_it() {
    let site = Site::new(&[WORKER], PebbleSettings::default()).await;
    site.set_acme(&site.pebble.flags()).await;
    let app = Origin::start(H1).await.serving(async |side| {
        let is_refused =
            side.head.target.starts_with("/allowed?domain=") && !side.head.target.ends_with("=customer.example");
        side.reply(if is_refused { 404 } else { 200 }, "saas").await;
    });
    site.apply(&(app.app("saas") + &route("*", "app = 'saas'\ntls = 'auto'"))).await;
    assert!(site.connect(site.node(), "customer.example").await.is_err());

    site.apply(&(app.app("saas") + &route("*", "app = 'saas'\ntls = { ask = '/allowed' }"))).await;
    assert!(site.connect(site.node(), "stranger.example").await.is_err());
    assert_eq!(site.pebble.orders(), 0);
    let client = eventually(async || site.connect(site.node(), "customer.example").await.map(drop), Result::is_ok);
    client.await.unwrap();
    assert_eq!((&site.issued("customer.example").await["app"], site.pebble.orders()), (&json!("saas"), 1));
    site.node().zctl("routes add customer.example --to :1 --project other").await.refused(&["serves it on demand"]);
    assert!(site.node().metric("zarpa_certificate_expiry_timestamp_seconds{host=\"customer.example\"}").await > 0.0);
    assert_contains(&site.zctl("export").await, "tls = { ask = \"/allowed\" }");
}

#[tokio::test]
async fn the_api_serves_a_certificate_for_its_public_name_and_the_clusters_own_to_zctl() {
    let site = Site::ready().await;
    site.set_acme("--api-name api.shop.example").await;
    site.issued("api.shop.example").await;
    let client = Client::secure(site.node().address("api"), H1, "api.shop.example", &site.pebble.root).await.unwrap();
    assert_eq!(client.fetch(get("api.shop.example", "/openapi.json")).await.head.status, 200);
    let token = crate::support::token(site.node(), "me").await;
    site.zctl(&format!("--server {} --token {token} domains", site.node().address("api"))).await;
}

#[tokio::test]
async fn an_account_is_bound_to_the_key_that_the_ca_gave_out() {
    const KEY: &str = "dGhlIGtleSB0aGF0IHRoZSBDQSBnYXZlIG91dCwgMzIrIGJ5dGVz";
    let site = Site::new(&[], PebbleSettings { binding: Some(("zarpa", KEY)), ..PebbleSettings::default() }).await;
    site.set_acme(&site.pebble.flags()).await;
    site.zctl("domains add shop.example --app web").await;
    site.says("shop.example", "refuses the account").await;
    site.set_acme(&format!("--eab-id zarpa --eab-key {KEY}")).await;
    site.issued("shop.example").await;
    let stored = String::from_utf8_lossy(&std::fs::read(site.node().path("data/control.redb")).unwrap()).into_owned();
    assert!(!stored.contains(KEY) && !site.zctl("acme --json").await.contains(KEY));
}
