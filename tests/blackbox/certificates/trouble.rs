//! A CA that is down, slow or limiting, names that can't be issued, and wrong input.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::Site;
use crate::support::{Front, Pebble, PebbleSettings, assert_contains, eventually, route};

#[tokio::test]
async fn a_ca_that_is_down_delays_and_one_that_has_forgotten_the_account_is_joined_again() {
    let mut site = Site::ready().await;
    site.zctl("domains add first.example --app web --wait").await;
    site.pebble.stop_ca();
    site.zctl("domains add second.example --app web").await;
    assert_eq!(site.says("second.example", "is not available").await["status"], "pending");
    eventually(async || site.zctl("status").await, |status| status.contains("certificates retrying")).await;
    site.certificate("first.example").await;
    site.pebble.start_ca();
    site.issued("second.example").await;
    site.certificate("second.example").await;
}

#[tokio::test]
async fn the_second_ca_stands_in_when_the_first_keeps_failing() {
    let site = Site::new(&[], PebbleSettings::default()).await;
    let mut first = Pebble::start(&site.cluster.loopback(201), PebbleSettings::default());
    first.stop_ca();
    site.set_acme(&first.flags()).await;
    site.set_acme(&format!("--fallback {}", site.pebble.flags())).await;
    site.zctl("domains add shop.example --app web --wait").await;
    site.certificate("shop.example").await;
}

#[tokio::test]
async fn a_ca_that_takes_a_minute_to_finalise_has_the_same_order_polled() {
    let site = Site::new(&[], PebbleSettings::default()).await;
    let (front, until) = (Front::start(&site.pebble).await, Instant::now() + Duration::from_secs(61));
    front.rules().slow_until = Some(until);
    site.set_acme(&Front::flags(&site.pebble)).await;
    site.zctl("domains add shop.example --app web --wait").await;
    let polls = front.seen("/my-order/");
    assert!(polls.last().unwrap().1 > until && polls.iter().all(|(path, _)| *path == polls[0].0));
    assert!(polls.len() < 60, "{} polls", polls.len());
    assert_eq!(site.pebble.orders(), 1);
}

#[tokio::test]
async fn a_rate_limit_is_waited_out_for_as_long_as_the_ca_says() {
    let site = Site::new(&[], PebbleSettings::default()).await;
    let front = Front::start(&site.pebble).await;
    site.set_acme(&Front::flags(&site.pebble)).await;
    for (host, what) in
        [("account.example", "new orders from this account"), ("name.example", "certificates for this domain")]
    {
        let (until, seen) = (Instant::now() + Duration::from_secs(17), front.seen("/order-plz").len());
        let time = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(18));
        front.rules().limit = Some(format!("too many {what}, retry after {time}"));
        site.zctl(&format!("domains add {host} --app web")).await;
        site.says(host, "is limiting the rate").await;
        front.rules().limit = None;
        site.zctl(&format!("domains retry {host}")).await;
        site.issued(host).await;
        assert!(front.seen("/order-plz")[seen + 1].1 > until, "{host}");
    }
}

#[tokio::test]
async fn orders_keep_within_the_bucket_across_a_restart_and_projects_take_turns() {
    let mut site = Site::ready().await;
    site.set_acme("--orders 2/2h").await;
    site.zctl("domains add a1.example a2.example --app web --wait").await;
    site.cluster.nodes[0].kill();
    site.cluster.nodes[0].launch().await;
    for host in ["a3.example", "a4.example", "a5.example"] {
        site.zctl(&format!("domains add {host} --app web")).await;
        site.says(host, "waiting for its turn").await;
    }
    site.zctl("routes add b.example --to :1 --project other").await;
    site.says("b.example", "waiting for its turn").await;
    site.zctl("domains retry a1.example --renew").await;

    let line = async || {
        let mut line: Vec<Value> = serde_json::from_str(&site.zctl("domains --json").await).unwrap();
        line.retain(|it| it["queue_position"].is_number());
        line.sort_by_key(|it| it["queue_position"].as_u64());
        line
    };
    let line = eventually(line, |line| line[0]["host"] == "a1.example").await;
    let hosts: Vec<_> = line.iter().map(|it| it["host"].as_str().unwrap()).collect();
    assert_eq!(hosts, ["a1.example", "a3.example", "b.example", "a4.example", "a5.example"]);
    let expected = humantime::parse_rfc3339(line[4]["expected"].as_str().unwrap()).unwrap();
    assert_eq!((expected.duration_since(SystemTime::now()).unwrap().as_secs() + 1800) / 3600, 5);
    assert_eq!(site.pebble.orders(), 2);
}

#[tokio::test]
async fn a_name_that_fails_says_why_and_no_retry_gets_past_the_limit_on_failures() {
    let site = Site::ready().await;
    site.set_acme("--failures 3/3h").await;
    site.pebble.point_all_at(&site.cluster.loopback(99));
    let waited = site.node().zctl("domains add lost.example --app web --wait").await;
    assert_eq!(waited.code, Some(1));
    ["has no certificate yet", "TLS-ALPN-01 failed", "HTTP-01 failed", "next try in"]
        .iter()
        .for_each(|part| assert_contains(&waited.stderr, part));
    assert_eq!(site.node().zctl("domains --status failed --json").await.json()[0]["host"], "lost.example");

    site.zctl("domains retry lost.example").await;
    let warned = async || site.node().zctl("domains retry lost.example").await.stderr;
    eventually(warned, |warning| warning.contains("has to wait for the CA's limits")).await;
    assert_eq!(site.pebble.orders(), 3);

    let firing = async || site.zctl("alerts").await;
    eventually(firing, |listed| listed.contains("certificate-failing  lost.example")).await;
    site.zctl("domains rm lost.example").await;
    eventually(firing, |listed| !listed.contains("lost.example")).await;
}

#[tokio::test]
async fn caa_that_names_another_ca_stops_the_order() {
    let site = Site::ready().await;
    site.pebble.tell_dns(
        "add-caa",
        &json!({ "host": "shop.example.", "policies": [{ "tag": "issue", "value": "ca.example" }] }),
    );
    site.zctl("domains add www.shop.example --app web").await;
    assert_eq!(
        site.says("www.shop.example", "CAA records of shop.example allow only ca.example").await["status"],
        "failed"
    );
    assert_eq!(site.pebble.orders(), 0);
    site.set_acme("--caa-name ca.example").await;
    site.issued("www.shop.example").await;
}

#[tokio::test]
async fn wrong_input_is_refused_with_its_cause_and_changes_nothing() {
    let site = Site::ready().await;
    site.zctl("routes add theirs.example --to :1 --project other --tls internal").await;
    let before = [site.zctl("domains --json").await, site.zctl("acme --json").await];
    for (command, cause) in [
        ("domains add good.example bad..example --app web", "not a valid host name"),
        ("domains add https://a.example --app web", "has a scheme"),
        ("domains add under_score.example --app web", "not a name that a CA certifies"),
        ("domains add theirs.example --app web", "in other/production"),
        ("domains add *.shop.example --app web", "needs DNS-01"),
        ("routes add *.shop.example --app web", "needs DNS-01"),
        ("routes add a.example --app web --ask /allowed", "is for a wildcard"),
        ("domains add a.example --app absent", "no app \"absent\""),
        ("domains add a.example b.example --like theirs.example", "no routes for theirs.example"),
        ("domains rm absent.example", "no domain absent.example"),
        ("domains retry theirs.example", "does not get its certificate from ACME"),
        ("acme set --email nobody", "not an e-mail address"),
        ("acme set --directory http://127.0.0.1/dir", "not an https URL"),
        ("acme set --root zarpa.toml", "holds no certificate"),
        ("acme set --eab-id alone", "takes both"),
        ("acme set --resolver dns.example", "not IP or IP:PORT"),
        ("acme set --dns-server 127.0.0.1", "take all of"),
        ("acme set --dns-server 127.0.0.1 --dns-zone a.example --tsig hmac-md5:k:YQ==", "algorithm"),
        ("acme set --orders 0/1h", "above zero"),
    ] {
        site.node().zctl(command).await.refused(&[cause]);
    }
    site.node()
        .try_apply(&route("*.shop.example", "respond = 200\ntls = 'auto'"), "--prune")
        .await
        .refused(&["zarpa.toml:2:", "needs DNS-01"]);
    assert_eq!([site.zctl("domains --json").await, site.zctl("acme --json").await], before);
}
