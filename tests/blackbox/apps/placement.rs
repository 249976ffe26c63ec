//! Where instances run, and how many.

use std::collections::BTreeSet;

use rustix::process::Signal;

use super::{Site, Traffic, web};
use crate::support::{assert_contains, eventually};

#[tokio::test]
async fn replicas_spread_over_regions_and_keep_off_a_node_without_ingress() {
    let site = Site::with_commands("", &["--role worker", "--role worker", "--no-ingress"]).await;
    let (node, manifest) = (&site.nodes[0], |keys| web(&(site.command("web") + keys)));
    for labels in ["n1 region=eu", "n2 region=eu", "n3 region=us", "n4 region=home"] {
        node.zctl(&format!("nodes label {labels}")).await.succeeded();
    }
    node.apply(&manifest("replicas = 2")).await;
    assert_eq!(node.listed("ps").await.iter().filter(|it| it["node"] == "n3").count(), 1);
    node.apply(&manifest("replicas = 4")).await;
    node.runs(&["n1 running", "n2 running", "n3 running", "n3 running"]).await;
    node.apply(&manifest("placement.region = 'home'")).await;
    node.runs(&["n4 running"]).await;
    assert_eq!(node.says().await, "web");

    node.zctl("apps scale web 0").await.succeeded();
    assert_eq!((node.get("web.test").await.head.status, node.listed("ps --all").await.len()), (503, 0));
    node.zctl("apps scale web --reset").await.succeeded();
    assert_eq!(node.says().await, "web");
}

#[tokio::test]
async fn an_app_that_cannot_be_placed_says_why_and_starts_once_it_can() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    for (keys, why) in [
        ("image = 'web:1'".to_owned(), "n1 has no Docker engine"),
        (site.command("web") + "placement.arch = 'vax'", "n1 has no label arch=vax"),
        (site.command("web") + "placement.gpu = 'yes'", "n1 has no label gpu=yes"),
    ] {
        let ran = node.try_apply(&web(&keys), "").await;
        assert_eq!(ran.code, Some(1), "{ran:?}");
        assert_contains(&ran.stderr, why);
        assert_contains(&node.zctl("apps").await.succeeded(), why);
    }
    node.zctl("nodes label n1 gpu=yes").await.succeeded();
    eventually(async || node.get("web.test").await.head.status, |status| *status == 200).await;
}

#[tokio::test]
async fn a_container_goes_only_where_there_is_room() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    let ran = site.nodes[0].try_apply(&web(&format!("image = '{}'\nmemory = '9000GiB'", site.image("web"))), "").await;
    assert_eq!(ran.code, Some(1));
    assert_contains(&ran.stderr, "of memory free");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_drained_node_loses_no_request_and_a_dead_ones_replicas_are_replaced() {
    let site = Site::with_commands("--dead-after 3s", &["--role worker", "--role worker"]).await;
    let node = &site.nodes[0];
    node.zctl("nodes cordon n1").await.succeeded();
    node.apply(&web(&(site.command("web") + "replicas = 2"))).await;
    node.runs(&["n2 running", "n3 running"]).await;
    node.zctl("nodes uncordon n1").await.succeeded();

    let traffic = Traffic::start(&site.nodes, 2, "/work?15").await;
    node.zctl("nodes drain n2").await.succeeded();
    let nodes: BTreeSet<_> =
        node.listed("ps --all").await.iter().map(|it| it["node"].as_str().unwrap().to_owned()).collect();
    assert_eq!(nodes, ["n1".to_owned(), "n3".to_owned()].into());
    assert!(!traffic.end().await.is_empty());

    site.nodes[2].signal(Signal::STOP);
    node.runs(&["n1 running", "n1 running"]).await;
    site.nodes[2].signal(Signal::CONT);
    site.converges(0).await;
    assert_eq!(site.nodes[2].says().await, "web");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replicas_follow_each_measure_up_to_the_maximum_and_back() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    for (measure, target) in [("concurrency = 1", "/work?50"), ("rps = 5", "/work?50"), ("cpu = 2", "/burn?50")] {
        node.apply(&web(&format!(
            "{}replicas = {{ min = 1, max = 3, {measure}, down_after = '2s' }}",
            site.command("web")
        )))
        .await;
        let traffic = Traffic::start(&site.nodes, if target.contains("burn") { 1 } else { 6 }, target).await;
        node.runs(&["n1 running"; 3]).await;
        traffic.end().await;
        node.runs(&["n1 running"]).await;
    }
}

#[tokio::test]
async fn parked_requests_count_as_load() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    node.apply(&web(&(site.command("web") + "sleep = true\nreplicas = { max = 2, concurrency = 2 }"))).await;
    node.zctl("apps sleep web --stop").await.succeeded();
    site.set("wait", true);
    let traffic = Traffic::start(&site.nodes, 4, "/").await;
    node.runs(&["n1 starting"; 2]).await;
    site.set("wait", false);
    traffic.end().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_edge_prefers_its_own_replica_until_that_is_busy() {
    let site = Site::with_commands("", &["--role worker"]).await;
    site.nodes[0].apply(&web(&(site.command("web") + "replicas = 2"))).await;
    let mut own = Vec::new();
    for node in &site.nodes {
        own.push(node.page("web.test").await);
        for _ in 0..20 {
            assert_eq!(Some(&node.page("web.test").await), own.last());
        }
    }
    assert_ne!(own[0], own[1]);
    let burst = futures_util::future::join_all((0..32).map(|_| site.nodes[0].page("web.test/work?1000"))).await;
    assert!(burst.contains(&own[1]));
}
