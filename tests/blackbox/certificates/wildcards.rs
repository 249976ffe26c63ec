//! DNS-01: by RFC 2136 at a real name server, and by a hook.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::Site;
use crate::support::{Cluster, Front, Knot, PebbleSettings, assert_contains, eventually};

const RECORD: &str = "_acme-challenge.shop.example";

async fn with_knot(records: &str) -> (Site, Knot, String) {
    let cluster = Cluster::start("", &[]).await;
    let knot = Knot::start(&cluster.loopback(202), records).await;
    let site =
        Site::around(cluster, PebbleSettings { resolver: Some(knot.address()), ..PebbleSettings::default() }).await;
    let flags = format!("--dns-server {} --dns-zone shop.example --tsig zarpa:{}", knot.address(), Knot::SECRET);
    (site, knot, flags)
}

#[tokio::test]
async fn a_name_and_its_wildcard_have_records_side_by_side_and_only_ours_are_removed() {
    let (site, knot, flags) = with_knot("_acme-challenge TXT theirs").await;
    let front = Front::start(&site.pebble).await;
    site.set_acme(&format!("{} {flags}", Front::flags(&site.pebble))).await;
    front.rules().hold = Some("/chalZ/");
    site.zctl("domains add shop.example *.shop.example early.shop.example --app web").await;
    front.sees("/chalZ/", 2).await;
    assert_eq!(knot.ask(RECORD, "TXT").await.len(), 3);
    front.rules().hold = None;
    site.issued("shop.example").await;
    site.issued("*.shop.example").await;
    assert_eq!(knot.ask(RECORD, "TXT").await, ["\"theirs\""]);

    site.zctl("domains add late.shop.example --app web --wait").await;
    for host in ["early.shop.example", "late.shop.example"] {
        assert_eq!(site.domain(host).await["source"], "wildcard");
        assert_eq!(site.certificate(host).await, site.certificate("any.shop.example").await);
    }
    site.zctl("domains add deep.late.shop.example --app web --wait").await;
    assert_eq!(site.pebble.orders(), 3);
}

#[tokio::test]
async fn a_wrong_key_is_named_and_an_order_that_is_given_up_leaves_no_record() {
    let (site, knot, flags) = with_knot("").await;
    let front = Front::start(&site.pebble).await;
    site.set_acme(&format!("{} {}", Front::flags(&site.pebble), flags.replace(Knot::SECRET, "d3Jvbmc="))).await;
    site.zctl("domains add *.shop.example --app web").await;
    assert_eq!(site.says("*.shop.example", "check the TSIG key").await["status"], "failed");

    front.rules().hold = Some("/chalZ/");
    site.set_acme(&flags).await;
    front.sees("/chalZ/", 1).await;
    assert_eq!(knot.ask(RECORD, "TXT").await.len(), 1);
    site.zctl("domains rm *.shop.example").await;
    front.rules().hold = None;
    eventually(async || knot.ask(RECORD, "TXT").await, Vec::is_empty).await;
}

#[tokio::test]
async fn a_hook_writes_the_record_where_a_customer_has_delegated_it() {
    let site = Site::ready().await;
    let (hook, dns) = (site.node().path("hook"), &site.pebble.ip);
    let script = format!(
        r#"#!/bin/sh
echo "$1 $2" >>"$0.log"
[ "$1" = present ] && verb=set || verb=clear
curl -sSf -d "{{\"host\": \"$2\", \"value\": \"$3\"}}" "http://{dns}:8055/$verb-txt"
"#
    );
    site.node().write("hook", script);
    std::fs::set_permissions(&hook, PermissionsExt::from_mode(0o700)).unwrap();
    site.set_acme("--dns-hook hook --dns-zone acme.shop.example").await;
    site.zctl("domains add *.customer.example --app web").await;
    site.says("*.customer.example", "make it a CNAME").await;

    let alias = json!({ "host": "_acme-challenge.customer.example.", "target": "customer.acme.shop.example." });
    site.pebble.tell_dns("set-cname", &alias);
    assert_contains(&site.zctl("domains check *.customer.example").await, "written at customer.acme.shop.example");
    site.zctl("domains retry *.customer.example").await;
    site.issued("*.customer.example").await;
    site.certificate("www.customer.example").await;
    let calls = std::fs::read_to_string(site.node().path("hook.log")).unwrap();
    assert_eq!(calls, "present customer.acme.shop.example.\ncleanup customer.acme.shop.example.\n");
}

#[tokio::test]
async fn one_wildcard_serves_every_name_under_the_cluster_domain() {
    // That record also answers for `_acme-challenge`, and is no delegation.
    let (site, _knot, flags) = with_knot("*.apps CNAME balancer.cloud.example.").await;
    site.set_acme(&format!("{} {flags}", site.pebble.flags())).await;
    site.zctl("domains cluster apps.shop.example").await;
    site.zctl("routes add a.test --to :1 --project other").await;
    for host in ["web-production-default.apps.shop.example", "a-test-production-other.apps.shop.example"] {
        site.issued(host).await;
        site.certificate(host).await;
    }
    assert_eq!(site.pebble.orders(), 1);
}
