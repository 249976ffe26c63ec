//! The audit log.

use super::{WORKER, column, holder};
use crate::support::{Cluster, Node, eventually};

async fn lines(node: &Node, flags: &str) -> Vec<String> {
    let line = |it: &serde_json::Value| {
        ["actor", "action", "outcome", "object"].map(|field| it[field].as_str().unwrap()).join("|")
    };
    node.listed(&format!("audit {flags}")).await.iter().map(line).collect()
}

#[tokio::test]
async fn each_deed_is_on_record_with_its_outcome_and_text_stays_text() {
    let cluster = Cluster::start("", &[WORKER]).await;
    let (node, ci) = (
        &cluster.nodes[0],
        cluster.nodes[1]
            .laptop(&crate::support::token(&cluster.nodes[0], "ci --project shop --role admin").await)
            .await,
    );
    ci.zctl("routes add a.test --to 192.0.2.1:1 --project shop --dry-run").await.succeeded();
    ci.zctl("routes add a.test --to 192.0.2.1:1 --project shop").await.succeeded();
    ci.feed("secrets set key --project shop", "hunter2").await.succeeded();
    ci.zctl("secrets reveal key --project shop").await.succeeded();
    ci.zctl("routes rm b.test --project shop").await.refused(&[]);
    ci.zctl("nodes rm n2").await.refused(&[]);
    let wanted = [
        "token:ci|routes add|done|add app a-test, add route a.test/",
        "token:ci|secrets set|done|add secret key",
        "token:ci|secrets reveal|done|secret key",
        "token:ci|routes rm|refused|",
        "token:ci|RemoveNode|denied|n2",
    ];
    eventually(async || lines(node, "--actor ci").await, |lines| *lines == wanted).await;
    assert_eq!(lines(&ci, "--search REVEAL").await, wanted[2..3]);
    assert_eq!(lines(node, "--actor ci -n 2").await, wanted[3..]);
    assert!(lines(node, "--until 1h").await.is_empty());

    let viewer = holder(node, "eye --project shop --role viewer").await;
    viewer.zctl("secrets reveal key --project shop").await.refused(&["may not"]);
    viewer.zctl("exec a-test --project shop -- env").await.refused(&["may not"]);
    let denied = ["token:eye|RevealSecret|denied|key", "token:eye|Exec|denied|a-test"];
    eventually(async || lines(&ci, "--actor eye").await, |lines| *lines == denied).await;

    let body = r#"{"name":"\u001b[2J","options":{}}"#;
    let admin = crate::support::token(node, "root --role admin").await;
    assert_eq!(crate::support::rest(node, &admin, "DELETE /v1/nodes", &["-d", body]).await.0, 422);
    let shown = eventually(async || node.zctl("audit").await.succeeded(), |shown| shown.contains("[2J")).await;
    assert!(!shown.contains('\x1b'));
}

#[tokio::test]
async fn the_log_is_bounded_and_a_search_finds_what_has_gone_to_the_archive() {
    let cluster = Cluster::start("--max-audit-entries 5 --max-events 5", &[]).await;
    let (node, other) = (&cluster.nodes[0], holder(&cluster.nodes[0], "other --project other --role admin").await);
    let add = async |numbers: std::ops::Range<u32>| {
        for number in numbers {
            node.zctl(&format!("routes add h{number}.test --to :1")).await.succeeded();
        }
    };
    add(0..8).await;
    assert_eq!(lines(node, "").await.len(), 5);

    node.zctl("audit archive archive --every 100ms").await.succeeded();
    add(8..20).await;
    let is_pruned = async || {
        add(20..21).await;
        node.zctl("routes rm h20.test").await.succeeded();
        !node.zctl("events").await.succeeded().contains("h8.test")
    };
    eventually(is_pruned, |is_pruned| *is_pruned).await;
    let ids: Vec<_> = node.listed("audit -n 1000").await.iter().map(|it| it["id"].as_u64().unwrap()).collect();
    assert!(ids.len() > 18 && ids.windows(2).all(|pair| pair[1] == pair[0] + 1), "{ids:?}");
    assert_eq!(lines(node, "--search h8.test").await.len(), 1);
    assert!(lines(&other, "--search h8.test").await.is_empty());
    assert_eq!(column(node, "events --after 1", "message").await.iter().filter(|it| it.contains("h8.test")).count(), 1);
}
