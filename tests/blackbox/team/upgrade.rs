//! `zctl upgrade`, and what waits until every voter knows it.

use std::fs;
use std::path::Path;

use tokio::process::Command;
use zarpa_proto::v1::Report;
use zarpa_proto::v1::members_client::MembersClient;

use super::{CONTROL, WORKER, holder};
use crate::apps::{Traffic, web};
use crate::support::Protocol::H1;
use crate::support::{Cluster, Node, Origin, assert_contains, eventually, run};

/// In another process: a file that this one had open for writing could still be open in a fork, and so be busy.
async fn shell(node: &Node, script: &str) -> String {
    run(Command::new("sh").args(["-c", script]).env("ZCTL", env!("CARGO_BIN_EXE_zctl")).current_dir(node.path("")))
        .await
        .succeeded()
}

/// Each node has a binary of its own to replace.
async fn installed(joiners: &[&str]) -> Cluster {
    let mut cluster = Cluster::start("", joiners).await;
    for node in &mut cluster.nodes {
        node.stop();
        shell(node, r#"mkdir bin && { ln "$ZCTL" bin 2>/dev/null || cp "$ZCTL" bin; }"#).await;
        node.binary = node.path("bin/zctl");
        node.launch().await;
    }
    cluster.converges(0).await;
    cluster
}

fn size(path: impl AsRef<Path>) -> u64 {
    fs::metadata(path).unwrap().len()
}

#[tokio::test]
async fn three_nodes_are_upgraded_under_traffic_with_the_leader_last_and_no_request_fails() {
    let (mut cluster, origin) = (installed(&[CONTROL, CONTROL]).await, Origin::start(H1).await.saying("hi"));
    let (laptop, leader) = (holder(&cluster.nodes[0], "root --role admin").await, cluster.leader(0).await);
    laptop.apply(&web(&format!("upstreams = ['{}']", origin.address))).await;
    let checksum = shell(&laptop, r#"cp "$ZCTL" next && echo more >> next && sha256sum next"#).await[..64].to_owned();
    laptop.zctl(&format!("upgrade next --sha256 {}", "0".repeat(64))).await.refused(&["has the checksum", &checksum]);
    let plan = laptop.zctl("upgrade next --dry-run --json").await.json();
    assert_eq!([&plan["nodes"][2]["name"], &plan["nodes"][2]["status"]], [&format!("n{}", leader + 1), "pending"]);

    let traffic = Traffic::start(&cluster.nodes, 2, "/").await;
    let upgraded = laptop.zctl(&format!("upgrade next --sha256 {checksum}")).await;
    for node in cluster.nodes.iter_mut().filter(|_| upgraded.code == Some(0)) {
        node.find_successor().await;
        eventually(async || size(&node.binary), |own| *own == size(laptop.path("next"))).await;
    }
    assert_eq!((upgraded.code, upgraded.stderr.lines().count()), (Some(0), 3), "{upgraded:?}");
    assert!(traffic.end().await.len() > 100);
    assert_eq!(laptop.zctl("upgrade next").await.succeeded().matches("current").count(), 3);
}

#[tokio::test]
async fn it_stops_at_a_failure_with_that_node_on_its_old_binary_and_resumes() {
    let mut cluster = installed(&[WORKER]).await;
    let old = size(&cluster.nodes[0].binary);
    shell(&cluster.nodes[0], r#"printf '#!/bin/sh\nexit 9' > broken && cp "$ZCTL" next && echo more >> next"#).await;
    let failed = cluster.nodes[0].zctl("upgrade broken").await;
    failed.refused(&["stopped at node n2", "stays on its old binary", "status: 9"]);
    assert_eq!((size(&cluster.nodes[1].binary), fs::read_dir(cluster.nodes[1].path("bin")).unwrap().count()), (old, 1));

    cluster.nodes[0].zctl("upgrade next --skip n1").await.succeeded();
    cluster.nodes[1].find_successor().await;
    let resumed = cluster.nodes[0].zctl("upgrade next --json").await.json();
    cluster.nodes[0].find_successor().await;
    assert_eq!([&resumed["nodes"][0]["status"], &resumed["nodes"][1]["status"]], ["current", "upgraded"]);
    assert_contains(&cluster.nodes[0].zctl("audit --search upgrade").await.succeeded(), "node n1, to sha256:");

    let unwilling = Node::start("--upgrades off").await;
    unwilling.write("next", "x");
    unwilling.zctl("upgrade next").await.refused(&["--upgrades off"]);
}

#[tokio::test]
async fn a_new_kind_of_object_is_stored_only_once_every_voter_knows_it() {
    let mut cluster = Cluster::start("", &[CONTROL, CONTROL]).await;
    let leader = cluster.leader(0).await;
    let old = (leader + 1) % 3;
    cluster.nodes[old].stop();
    // This is all that a version from before levels says of itself.
    let hello = Report { address: cluster.nodes[old].address("api").to_string(), ..Report::default() };
    let mut members = MembersClient::new(cluster.nodes[old].as_node(&cluster.nodes[leader]).await);
    let _updates = members.attach(tokio_stream::once(hello)).await.unwrap();
    let node = &cluster.nodes[leader];
    let refused = eventually(
        async || node.feed("secrets set key", fastrand::u64(..).to_string()).await,
        |ran| ran.code != Some(0),
    )
    .await;
    refused.refused(&[&format!("node n{} runs a version that does not know this", old + 1)]);
    node.zctl("routes add a.test --to :1 --node *").await.succeeded();

    cluster.nodes[old].launch().await;
    eventually(async || cluster.nodes[leader].feed("secrets set key", "new").await, |ran| ran.code == Some(0)).await;

    cluster.nodes[leader].apply("[apps.job]\ncommand = ['true']\nreplicas = 0\nenv.KEY.secret = 'key'").await;
    let mut updates = members.attach(tokio_stream::once(Report::default())).await.unwrap().into_inner();
    assert!(updates.message().await.unwrap_err().message().contains("too old"));
}
