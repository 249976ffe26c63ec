//! Alerts, as a webhook receiver and an SMTP server get them.

use std::fs::{self, File};

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Child;

use super::{CONTROL, PASSPHRASE, WORKER, column};
use crate::apps::{Site, web};
use crate::support::{Authority, Cluster, Node, Unreachable, assert_contains, eventually, python, route, skip};

struct Receiver {
    ports: Value,
    directory: TempDir,
    _process: Child,
}

impl Receiver {
    /// It is the cluster's channel `signed`.
    async fn of(node: &Node) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (secret, output) =
            (directory.path().join("secret"), File::create(directory.path().join("notices")).unwrap());
        let process = python("receiver.py").arg(&secret).stdout(output).spawn().unwrap();
        let mut receiver = Self { ports: Value::Null, directory, _process: process };
        receiver.ports = eventually(async || receiver.lines().pop(), Option::is_some).await.unwrap();
        let added = node.zctl(&format!("alerts channels add signed --webhook {}", receiver.url("signed"))).await;
        fs::write(secret, added.succeeded()).unwrap();
        receiver
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/{path}", self.ports[0])
    }

    fn lines(&self) -> Vec<Value> {
        fs::read_to_string(self.directory.path().join("notices"))
            .unwrap()
            .lines()
            .flat_map(serde_json::from_str)
            .collect()
    }

    /// Those that have come to a channel and mention a rule.
    fn got(&self, to: &str, rule: &str) -> Vec<Value> {
        self.lines().into_iter().filter(|it| it["to"] == to && it.to_string().contains(rule)).collect()
    }

    /// Waits until a webhook has had just these of a rule, each as `STATUS SUBJECT`.
    async fn hears_at(&self, to: &str, rule: &str, wanted: &[&str]) {
        let line = |it: &Value| format!("{} {}", it["data"]["status"], it["data"]["subject"]).replace('"', "");
        eventually(async || self.got(to, rule).iter().map(line).collect::<Vec<_>>(), |heard| heard == wanted).await;
    }

    async fn hears(&self, rule: &str, wanted: &[&str]) {
        self.hears_at("signed", rule, wanted).await;
    }
}

#[tokio::test]
async fn each_channel_hears_once_of_a_node_across_a_change_of_leader_and_a_dead_one_delays_none() {
    let mut cluster = Cluster::start("--dead-after 4s", &[CONTROL, CONTROL, WORKER]).await;
    let (receiver, silent) = (Receiver::of(&cluster.nodes[0]).await, Unreachable::silent());
    for channel in [
        format!("a-dead --webhook http://{}/s3cr3t", silent.address),
        format!("flaky --webhook {}", receiver.url("flaky")),
        format!("slack --slack {}", receiver.url("slack")),
        format!("mail --email ops@example.com --from zarpa@example.com --smtp smtp://127.0.0.1:{}", receiver.ports[1]),
        format!("shop --project shop --webhook {}", receiver.url("shop")),
    ] {
        cluster.nodes[0].zctl(&format!("alerts channels add {channel}")).await.succeeded();
    }
    cluster.nodes[3].kill();
    for to in ["signed", "flaky"] {
        receiver.hears_at(to, "node-down", &["firing n4"]).await;
    }
    assert!(column(&cluster.nodes[1], "alerts", "subject").await.contains(&"n4".to_owned()));
    // Once this is stored, so is each delivery before it.
    let faults = async || column(&cluster.nodes[0], "alerts channels", "fault").await;
    eventually(faults, |faults| faults[0] == "it did not answer in time" && faults[1].is_empty()).await;

    let leader = cluster.leader(0).await;
    cluster.nodes[leader].hand_over().await;
    cluster.nodes[3].launch().await;
    for to in ["signed", "flaky"] {
        receiver.hears_at(to, "node-down", &["firing n4", "resolved n4"]).await;
    }
    let mail = eventually(async || receiver.got("ops@example.com", "node-down"), |mail| mail.len() == 2).await;
    assert_eq!([&mail[0]["subject"], &mail[1]["subject"]], ["[FIRING] node-down: n4", "[RESOLVED] node-down: n4"]);
    eventually(async || receiver.got("slack", "node-down"), |messages| messages.len() == 2).await;
    assert!(receiver.got("shop", "").is_empty() && !cluster.nodes[leader].has_stored("s3cr3t").await);
}

#[tokio::test]
async fn a_failed_deploy_a_failed_backup_and_an_expiring_certificate_fire_and_resolve() {
    let (site, authority) = (Site::with_commands("", &[]).await, Authority::new());
    let (node, receiver) = (&site.nodes[0], Receiver::of(&site.nodes[0]).await);
    node.zctl(&format!("alerts channels add team --project default --slack {}", receiver.url("slack")))
        .await
        .succeeded();
    node.write("own.pem", authority.issue_for("own.test", -80 * 86_400..86_400).concat());
    let own = route("own.test", "app = 'web'\ntls = { cert = 'own.pem', key = 'own.pem' }");
    assert_eq!(node.try_apply(&(web("command = ['<!channel>']") + &own), "").await.code, Some(1));
    node.feed("backup set safe --every off", PASSPHRASE).await.succeeded();
    fs::remove_dir(node.path("safe")).unwrap();
    node.write("safe", "");
    node.zctl("backup now").await.refused(&["can't use"]);
    let subjects = [
        ("deploy-failed", "default/production/web"),
        ("backup-failed", "backups"),
        ("certificate-expiring", "own.test"),
    ];
    for (rule, subject) in subjects {
        receiver.hears(rule, &[&format!("firing {subject}")]).await;
    }
    let message = eventually(async || receiver.got("slack", "deploy-failed").pop(), Option::is_some).await.unwrap();
    assert_contains(message["text"].as_str().unwrap(), "&lt;!channel&gt;");

    node.write("own.pem", authority.issue("own.test").concat());
    node.apply(&(web(&site.command("v1")) + &own)).await;
    fs::remove_file(node.path("safe")).unwrap();
    node.zctl("backup now").await.succeeded();
    for (rule, subject) in subjects {
        receiver.hears(rule, &[&format!("firing {subject}"), &format!("resolved {subject}")]).await;
    }
    assert!(receiver.got("slack", "backup-failed").is_empty());
}

#[tokio::test]
async fn rules_fire_on_events_and_on_thresholds_that_hold() {
    let node = Node::serving(&web("upstreams = ['127.0.0.1:1']")).await;
    let receiver = Receiver::of(&node).await;
    node.zctl("alerts rules add x --event token.create").await.refused(&["did you mean token.created?"]);
    node.zctl("alerts rules add x --metric errors --above 1 --channel nobody").await.refused(&["no channel nobody"]);
    for rule in [
        "made --event token.created",
        "lingers --event token.created --until token.removed --for 1s",
        "failing --metric errors --above 50 --for 1s --app web",
        "patient --metric errors --above 50 --for 1h",
    ] {
        node.zctl(&format!("alerts rules add {rule}")).await.succeeded();
    }
    node.zctl("tokens add ci").await.succeeded();
    assert_eq!(node.get("web.test").await.head.status, 502);
    receiver.hears("made", &["firing ci"]).await;
    receiver.hears("lingers", &["firing ci"]).await;
    node.zctl("tokens rm ci").await.succeeded();
    receiver.hears("lingers", &["firing ci", "resolved ci"]).await;
    eventually(async || (node.get("web.test").await, receiver.got("signed", "failing")).1, |got| !got.is_empty()).await;
    node.apply(&route("web.test", "respond = { body = '' }")).await;
    receiver.hears("failing", &["firing default/production/web", "resolved default/production/web"]).await;
    receiver.hears("patient", &[]).await;
}

#[tokio::test]
async fn a_disk_that_is_nearly_full_fires() {
    let mut node = Node::new("");
    fs::create_dir(node.path("data")).unwrap();
    let mount = |arguments: &[&str]| {
        std::process::Command::new(arguments[0]).args(&arguments[1..]).arg(node.path("data")).output().unwrap()
    };
    let mounted = mount(&["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs"]);
    if !mounted.status.success() {
        return skip("root", String::from_utf8_lossy(&mounted.stderr));
    }
    let _mounted = Mounted(node.path("data"));
    node.launch().await;
    let receiver = Receiver::of(&node).await;
    node.write("data/ballast", vec![0; 182 << 20]);
    receiver.hears("disk-nearly-full", &["firing n1"]).await;
    assert!(column(&node, "doctor", "fix").await.iter().any(|fix| fix.contains("free some space")));
    fs::remove_file(node.path("data/ballast")).unwrap();
    receiver.hears("disk-nearly-full", &["firing n1", "resolved n1"]).await;
}

struct Mounted(std::path::PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = std::process::Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
