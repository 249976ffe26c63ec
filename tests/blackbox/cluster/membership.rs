//! Joining, leaving, and coming back.

use rustix::process::Signal;

use super::{CONTROL, WORKER};
use crate::support::Protocol::H1;
use crate::support::{Cluster, Node, Origin, Unreachable, eventually, get, route, run};

/// Runs `serve` for a node that is to be refused, and checks that it kept nothing.
async fn assert_turned_away(node: Node, cause: &str) {
    let mut command = node.command("serve");
    run(command.args(&node.flags)).await.refused(&[cause]);
    assert!(!node.path("data/identity").exists());
}

#[tokio::test]
async fn a_wrong_used_or_expired_token_is_refused_and_changes_nothing() {
    let (mut cluster, mut other) = (Cluster::start("", &[]).await, Cluster::start("", &[]).await);
    let (once, expired) = (cluster.token(WORKER).await, cluster.token("--ttl 1ms").await);
    let control = cluster.token(CONTROL).await;
    let closed = Unreachable::refusing();
    assert_turned_away(cluster.prepare(&format!("--join {}", &once[..once.len() - 2])), "not valid").await;
    assert_turned_away(cluster.prepare(&format!("--join {expired}")), "has expired").await;
    assert_turned_away(cluster.prepare(&format!("--join {control} --advertise {}", closed.address)), "can't reach")
        .await;
    assert_turned_away(Node::new(&format!("--join {once} --name n1")), "is taken").await;

    let mut forged = zarpa_proto::v1::Invitation::from_token(&once).unwrap();
    forged.addresses = vec![other.nodes[0].address("api").to_string()];
    assert_turned_away(cluster.prepare(&format!("--join {}", forged.to_token())), "not from the expected cluster CA")
        .await;
    assert_eq!(cluster.listing(0).await.len(), 1);

    // The role is the cluster's word, whatever the token is made to say.
    let mut raised = zarpa_proto::v1::Invitation::from_token(&once).unwrap();
    raised.set_role(zarpa_proto::v1::Role::Control);
    let worker = Node::start(&format!("--join {} --name w", raised.to_token())).await;
    assert_eq!(worker.zctl("status --json").await.json()["role"], "worker");
    worker.zctl("nodes token --role control").await.refused(&["may not"]);
    assert_turned_away(cluster.prepare(&format!("--join {once}")), "has been used").await;

    other.nodes[0].kill();
    other.nodes[0].zctl(&format!("serve --join {once}")).await.refused(&["another cluster"]);
    std::fs::remove_file(other.nodes[0].path("data/control.redb")).unwrap();
    other.nodes[0].zctl("recover").await.refused(&["not that of a control node"]);
    other.nodes[0].launch().await;
    other.nodes[0].zctl("routes add a.test --to :1 --timeout 1s").await.refused(&["has lost its control.redb"]);
    assert!(!other.nodes[0].path("data/control.redb").exists());
    other.nodes[0].kill();
    other.nodes[0].write("data/served.base", "damaged too");
    assert!(other.nodes[0].zctl("serve").await.stderr.contains("has lost its control.redb"));
    other.nodes[0].write("data/format", "99\n");
    other.nodes[0].zctl("serve").await.refused(&["newer format"]);
}

#[tokio::test]
async fn a_reusable_token_lets_several_join_and_nodes_are_labelled_and_cordoned() {
    let cluster = Cluster::start("", &[]).await;
    let token = cluster.token("--reusable").await;
    let workers = [
        Node::start(&format!("--join {token} --name a")).await,
        Node::start(&format!("--join {token} --name b")).await,
    ];
    for command in ["label a region=eu disk=ssd", "label a disk-", "cordon a", "cordon b", "uncordon b"] {
        workers[1].zctl(&format!("nodes {command}")).await.succeeded();
    }
    let listed = cluster.listing(0).await;
    assert_eq!(listed[0]["labels"], serde_json::json!({ "region": "eu" }));
    assert_eq!([&listed[0]["cordoned"], &listed[1]["cordoned"]], [true, false]);
}

#[tokio::test]
async fn voters_are_promoted_in_pairs_and_a_removed_node_is_locked_out() {
    let mut cluster = Cluster::start("", &[CONTROL]).await;
    assert_eq!(cluster.listing(1).await[1]["voter"], false);
    cluster.nodes[0].zctl("nodes rm n1").await.refused(&["would lose the quorum"]);
    cluster.join(CONTROL).await;
    cluster.voters_become(0, 3).await;
    cluster.converges(0).await;

    cluster.nodes[2].kill();
    eventually(async || cluster.listing(0).await, |nodes| nodes[2]["status"] == "unreachable").await;
    cluster.nodes[0].zctl("nodes rm n2 --force").await.refused(&["would lose the quorum"]);
    cluster.nodes[2].launch().await;
    cluster.converges(0).await;

    // The leader itself, with an app that only it dials.
    cluster.nodes[0].zctl("routes add a.test --to 127.0.0.1:1").await.succeeded();
    cluster.nodes[1].zctl("nodes rm n1").await.refused(&["app a-test", "--force"]);
    cluster.nodes[1].zctl("nodes rm n1 --force").await.succeeded();
    cluster.voters_become(1, 1).await;
    cluster.nodes[0].logs("has been removed").await;
    cluster.nodes[0].zctl("routes add b.test --to :1").await.refused(&["has been removed"]);
    cluster.nodes[2].apply(&route("c.test", "respond = 200")).await;
    assert_eq!(
        (cluster.nodes[1].get("c.test").await.head.status, cluster.nodes[0].get("c.test").await.head.status),
        (200, 404)
    );
}

#[tokio::test]
async fn a_leader_that_is_told_to_stop_hands_over_first() {
    let mut cluster = Cluster::start("", &[CONTROL, CONTROL]).await;
    cluster.converges(0).await;
    let leader = cluster.leader(0).await;
    // Open work keeps it running and voting, so no election would ever replace it.
    let mut origin = Origin::start(H1).await;
    cluster.nodes[0].apply(&(origin.app("web") + "node = '*'\n" + &route("a.test", "app = 'web'"))).await;
    let mut client = cluster.nodes[leader].client(H1).await.send(get("a.test", "/")).await;
    let held = origin.accept().await;
    cluster.nodes[leader].signal(Signal::TERM);
    eventually(async || cluster.leader((leader + 1) % 3).await, |&now| now != leader).await;
    held.reply(200, "done").await;
    assert_eq!(client.whole_reply().await.body, "done");
    assert!(cluster.nodes[leader].exited().await.success());
}

#[tokio::test]
async fn one_survivor_recovers_a_cluster_that_has_lost_its_majority() {
    let mut cluster = Cluster::start("", &[CONTROL, CONTROL, WORKER]).await;
    cluster.nodes[0].apply(&route("kept.test", "respond = 'kept'")).await;
    cluster.nodes[..3].iter_mut().for_each(Node::kill);
    cluster.nodes[1].zctl("recover").await.succeeded();
    cluster.nodes[1].launch().await;
    eventually(async || cluster.leader(3).await, |&leader| leader == 1).await;
    cluster.converges(1).await;
    assert_eq!(cluster.listing(3).await.iter().map(|node| &node["name"]).collect::<Vec<_>>(), ["n2", "n4"]);
    cluster.nodes[3].zctl("routes add new.test --to :1 --node n4 --tls off").await.succeeded();
    assert_eq!(cluster.nodes[3].get("kept.test").await.body, "kept");

    cluster.nodes[0].launch().await;
    cluster.nodes[0].logs("has been removed").await;
}

#[tokio::test]
async fn node_certificates_renew_themselves() {
    let mut cluster = Cluster::start("--node-cert-lifetime 8s", &[WORKER]).await;
    // By its fourth renewal, a node's first certificate has run out.
    for _ in 0..4 {
        let identities =
            || cluster.nodes.iter().map(|node| std::fs::read(node.path("data/identity")).unwrap()).collect::<Vec<_>>();
        let before = identities();
        eventually(async || identities().iter().zip(&before).all(|(now, before)| now != before), |&renewed| renewed)
            .await;
    }
    cluster.nodes[1].kill();
    cluster.nodes[1].launch().await;
    cluster.nodes[1].apply(&route("a.test", "respond = 200")).await;
}
