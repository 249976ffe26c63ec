//! Events, history, and going back.

use serde_json::{Value, json};

use super::WORKER;
use crate::support::{Cluster, Node, assert_contains, eventually, route};

#[tokio::test]
async fn a_change_can_be_followed_from_its_command_to_its_acknowledgement() {
    let cluster = Cluster::start("", &[WORKER]).await;
    let outcome = cluster.nodes[1].zctl("routes add a.test --to :1 --json").await.json();
    let after = outcome["revision"].as_u64().unwrap() - 1;
    let read = async || cluster.nodes[1].zctl(&format!("events --after {after} --json")).await.json();
    let events = eventually(read, |events| events[1].is_object()).await;
    let [committed, acknowledged] = [&events[0], &events[1]];
    assert_eq!([&committed["type"], &committed["actor"]], ["change.committed", "node:n2"]);
    assert_eq!([&acknowledged["type"], &acknowledged["message"]], ["change.acknowledged", "n1 serving, n2 serving"]);
    assert_eq!(acknowledged["causation_id"], committed["id"]);
    assert_eq!([&committed["correlation_id"], &acknowledged["correlation_id"]], [&outcome["correlation_id"]; 2]);

    let all = cluster.nodes[0].zctl("events").await.succeeded();
    ["leader.elected", "node.joined"].iter().for_each(|kind| assert_contains(&all, kind));
    let ready =
        json!({ "apps": "ready", "certificates": "ready", "expiry": "ready", "tickets": "ready", "voters": "ready" });
    eventually(async || cluster.nodes[1].zctl("status --json").await.json(), |status| status["controllers"] == ready)
        .await;
}

#[tokio::test]
async fn following_resumes_from_a_checkpoint_and_says_when_that_is_pruned() {
    use tokio::io::AsyncBufReadExt;
    let node = Node::start("--max-events 4").await;
    for site in 0..5 {
        node.zctl(&format!("routes add {site}.test --to :1")).await.succeeded();
    }
    assert_contains(&node.zctl("events --after 1").await.stderr, "pruned");
    assert_eq!(node.zctl("events --after 5").await.stderr, "");

    let mut command = node.command("events --follow --after 6 --json");
    let mut following = command.stdout(std::process::Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    node.zctl("routes rm 0.test").await.succeeded();
    let mut lines = tokio::io::BufReader::new(following.stdout.take().unwrap()).lines();
    // The last change's acknowledgement may still come first.
    while let Some(line) = crate::support::soon("an event", lines.next_line()).await.unwrap() {
        let event: Value = serde_json::from_str(&line).unwrap();
        if event["type"] == "change.committed" {
            return assert_eq!(event["revision"], 7);
        }
    }
    panic!("the command ended");
}

#[tokio::test]
async fn a_revert_undoes_one_revision_and_nothing_else() {
    let node = Node::serving(&route("a.test", "respond = 'first'")).await;
    node.apply(&(route("a.test", "respond = 'second'") + &route("b.test", "respond = 200"))).await;
    node.zctl("routes add later.test --to :1 --tls off").await.succeeded();
    assert_eq!(node.zctl("history --json").await.json()[1]["change_count"], 2);

    assert_contains(&node.zctl("revert 3 --dry-run").await.succeeded(), "- route b.test/");
    assert_eq!(node.get("a.test").await.body, "second");
    node.zctl("revert 2").await.refused(&["route a.test/ has changed since"]);
    node.zctl("revert 3").await.succeeded();
    assert_eq!(node.get("a.test").await.body, "first");
    assert_eq!((node.get("b.test").await.head.status, node.get("later.test").await.head.status), (404, 502));
    node.zctl("revert 99").await.refused(&["zctl history"]);
}
