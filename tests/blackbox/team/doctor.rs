//! `zctl doctor`

use serde_json::Value;

use super::{CONTROL, WORKER};
use crate::support::{Cluster, Node, Ran, WITHOUT_IO_URING, eventually};

/// Each as `NODE CHECK LEVEL`. Whatever is not well must come with a fix.
fn findings(ran: &Ran) -> Vec<String> {
    let all: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    assert!(all.iter().all(|it| (it["level"] == "ok") == it["fix"].is_null()), "{ran:?}");
    assert_eq!(ran.code, Some(all.iter().any(|it| it["level"] == "error").into()));
    all.iter().map(|it| format!("{} {} {}", it["node"], it["check"], it["level"]).replace('"', "")).collect()
}

async fn finds(node: &Node, flags: &str, wanted: &[&str]) {
    let look = async || findings(&node.zctl(&format!("doctor --json {flags}")).await);
    eventually(look, |found| wanted.iter().all(|line| found.iter().any(|it| it == line))).await;
}

#[tokio::test]
async fn without_a_node_it_examines_the_machine() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--http {} --docker /no/docker.sock", taken.local_addr().unwrap());
    finds(&Node::new(""), &flags, &["null ports error", "null ports ok", "null docker warning"]).await;
}

#[tokio::test]
async fn it_examines_each_node_and_the_cluster() {
    let mut cluster = Cluster::start("", &[CONTROL, CONTROL]).await;
    let mut worker = cluster.prepare(&format!("--join {} --io auto", cluster.token(WORKER).await));
    worker.launcher = format!("prlimit --nofile=2000 {WITHOUT_IO_URING}");
    worker.launch().await;
    let well = ["null quorum ok", "null certificates ok", "null backups warning", "n1 ports ok", "n4 clock ok"];
    finds(&worker, "", &[&well[..], &["n4 limits warning", "n4 io_uring warning"]].concat()).await;
    cluster.nodes[2].kill();
    finds(&worker, "", &["null quorum warning", "n3 node error"]).await;
    cluster.nodes[1].kill();
    finds(&worker, "", &["null quorum error", "n4 ports ok"]).await;
}
