//! Renewal, and what becomes of certificates that are imported or no longer needed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use zarpa_proto::leaf::Leaf;

use super::Site;
use crate::support::Protocol::H1;
use crate::support::{Authority, Client, Front, PebbleSettings, assert_contains, eventually, get};

#[tokio::test]
async fn renewals_happen_under_traffic_with_no_failed_handshake() {
    let site = Site::new(&["--role worker"], PebbleSettings { lifetime: Some(24), ..PebbleSettings::default() }).await;
    site.set_acme(&site.pebble.flags()).await;
    site.zctl("domains add shop.example --app web --wait").await;
    let revision = site.node().zctl("status --json").await.json()["revision"].clone();
    // Each handshake also verifies the dates, so a renewal that came late would fail one.
    let traffic = site.cluster.nodes.iter().map(async |node| {
        let mut seen = HashSet::new();
        while seen.len() < 3 {
            let client = site.connect(node, "shop.example").await.unwrap();
            assert_eq!(client.fetch(get("shop.example", "/")).await.body, "web");
            seen.insert(client.certificate.unwrap());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
    join_all(traffic).await;
    assert_eq!((site.pebble.orders(), site.node().metric("zarpa_tls_handshake_failures_total").await), (3, 0.0));
    assert_contains(&site.zctl("events").await, "certificate.renewed");
    // Renewals are revisions, but nobody's changes.
    site.zctl(&format!("routes add a.test --to :1 --if-revision {revision}")).await;
}

#[tokio::test]
async fn the_cas_window_brings_a_renewal_forward_but_not_again_and_again() {
    let site = Site::new(&[], PebbleSettings::default()).await;
    let front = Front::start(&site.pebble).await;
    front.rules().window = Some((3, 5));
    site.set_acme(&Front::flags(&site.pebble)).await;
    site.zctl("domains add shop.example --app web").await;
    front.sees("/ari/", 1).await;
    let (asked, first) = (front.seen("/ari/").remove(0), site.certificate("shop.example").await);
    assert_eq!(asked.0, format!("/ari/{}", Leaf::parse(&first).unwrap().renewal_id.unwrap()));

    eventually(async || site.certificate("shop.example").await != first, |is_new| *is_new).await;
    assert!(front.seen("/order-plz").last().unwrap().1 > asked.1 + Duration::from_millis(2900));
    eventually(
        async || site.zctl("domains").await,
        |table| table.contains("renewed in 5") || table.contains("renewed in 60d"),
    )
    .await;
    assert_eq!((site.pebble.orders(), front.seen("/ari/").len()), (2, 1));
}

#[tokio::test]
async fn a_failing_renewal_says_so_and_the_held_certificate_is_served() {
    let site = Site::ready().await;
    site.zctl("domains add shop.example --app web --wait").await;
    let held = site.certificate("shop.example").await;
    site.pebble.point_all_at(&site.cluster.loopback(99));
    site.zctl("domains retry shop.example --renew").await;
    assert_eq!(site.says("shop.example", "HTTP-01 failed").await["status"], "issued");
    assert_eq!(site.certificate("shop.example").await, held);
}

#[tokio::test]
async fn a_removed_hosts_certificate_is_kept_for_a_while() {
    let site = Site::ready().await;
    site.zctl("domains add shop.example --app web --wait").await;
    let held = site.certificate("shop.example").await;
    site.zctl("domains rm shop.example").await;
    assert!(site.connect(site.node(), "shop.example").await.is_err());
    site.zctl("domains add shop.example --app web").await;
    assert_eq!((site.certificate("shop.example").await, site.pebble.orders()), (held, 1));

    site.set_acme("--keep-removed 1s").await;
    let removed = Instant::now();
    site.zctl("domains rm shop.example").await;
    site.node().metric_becomes("zarpa_certificates ", 0).await;
    assert!(removed.elapsed() > Duration::from_secs(1));
}

#[tokio::test]
async fn imported_certificates_are_served_at_once_and_until_acme_replaces_them() {
    const DAY: i64 = 86_400;
    let (site, old) = (Site::ready().await, Authority::new());
    site.pebble.point_all_at("");
    let write = |files: [&str; 2], pair: [String; 2]| {
        for (file, pem) in files.into_iter().zip(pair) {
            std::fs::create_dir_all(site.node().path(file).parent().unwrap()).unwrap();
            site.node().write(file, pem);
        }
    };
    write(["old/archive/a/fullchain1.pem", "old/archive/a/privkey1.pem"], old.issue("fresh.example"));
    std::fs::create_dir_all(site.node().path("old/live/a")).unwrap();
    for file in ["fullchain", "privkey"] {
        std::os::unix::fs::symlink(
            format!("../../archive/a/{file}1.pem"),
            site.node().path(&format!("old/live/a/{file}.pem")),
        )
        .unwrap();
    }
    write(
        ["old/certificates/ca/due/due.crt", "old/certificates/ca/due/due.key"],
        old.issue_for("due.example", -80 * DAY..10 * DAY),
    );
    write(["old/certificates/ca/w/w.crt", "old/certificates/ca/w/w.key"], old.issue("*.shop.example"));
    write(["old/live/gone/fullchain.pem", "old/live/gone/privkey.pem"], old.issue_for("gone.example", -9 * DAY..-DAY));
    write(
        ["old/live/odd/fullchain.pem", "old/live/odd/privkey.pem"],
        [old.issue("odd.example")[0].clone(), old.issue("b")[1].clone()],
    );

    let imported = site.node().zctl("domains import old --json").await;
    ["gone/fullchain.pem: the certificate expired", "does not match"]
        .iter()
        .for_each(|part| assert_contains(&imported.stderr, part));
    assert_eq!(imported.json()["changes"].as_array().unwrap().len(), 3);
    assert_eq!(site.node().zctl("domains import old --json").await.json()["changes"], json!([]));
    site.zctl("domains add fresh.example due.example www.shop.example --app web --wait").await;
    site.zctl("routes add theirs.shop.example --to :1 --project other").await;
    let (address, root) = (site.node().address("https"), old.pem());
    for (host, is_served) in
        [("fresh.example", true), ("due.example", true), ("www.shop.example", true), ("theirs.shop.example", false)]
    {
        assert_eq!(Client::secure(address, H1, host, &root).await.is_ok(), is_served, "{host}");
    }

    site.pebble.point_all_at(&site.cluster.loopback(1));
    eventually(async || site.domain("due.example").await, |it| it["source"] == "acme").await;
    site.issued("theirs.shop.example").await;
    site.certificate("due.example").await;
    assert_eq!((&site.domain("fresh.example").await["source"], site.pebble.orders()), (&json!("imported"), 2));
}
