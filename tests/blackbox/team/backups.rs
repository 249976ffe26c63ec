//! Backups, and the way back from them.

use std::fs;

use super::{CONTROL, PASSPHRASE, WORKER, column, user};
use crate::apps::{Site, web};
use crate::support::Protocol::H1;
use crate::support::{
    Client, Cluster, Node, Pebble, PebbleSettings, Seaweed, assert_contains, eventually, route, run, run_on,
};

fn saying(host: &str, body: &str) -> String {
    route(host, &format!("respond = {{ body = '{body}' }}"))
}

#[tokio::test]
async fn after_every_node_is_destroyed_a_backup_in_s3_serves_the_same_certificate_and_secret() {
    let mut site = Site::with_commands("--dead-after 3s", &[CONTROL, CONTROL]).await;
    let Some(s3) = Seaweed::start(&site.loopback(201)).await else { return };
    let (node, pebble) = (&site.nodes[0], Pebble::start(&site.loopback(200), PebbleSettings::default()));
    pebble.point_all_at(&site.loopback(1));
    node.zctl(&format!("acme set {}", pebble.flags())).await.succeeded();
    node.feed("secrets set word", "s3cr3t").await.succeeded();
    node.apply(&web(&format!(
        "command = ['{}']\nreplicas = 2\nenv.WORD.secret = 'word'",
        site.file("server").display()
    )))
    .await;
    node.zctl("domains add shop.example --app web --wait").await.succeeded();
    let certificate = async |node: &Node| {
        Client::secure(node.address("https"), H1, "shop.example", &pebble.root).await.unwrap().certificate
    };
    let (before, ca, ana) = (certificate(node).await.unwrap(), node.ca().await, user(node, "ana --role admin").await);

    let set = "backup set s3://safe/zarpa --every off";
    run_on(s3.admit(&mut node.command(set)).env("AWS_SECRET_ACCESS_KEY", "wrong"), PASSPHRASE)
        .await
        .refused(&["can't use s3://safe/zarpa"]);
    run_on(s3.admit(&mut node.command(set)), PASSPHRASE).await.succeeded();
    run(s3.admit(&mut node.command("audit archive s3://safe/log --every 100ms"))).await.succeeded();
    site.nodes[1].zctl("backup now").await.succeeded();
    assert_contains(&node.zctl("backup verify").await.succeeded(), "is whole");
    assert!(!node.has_stored(Seaweed::SECRET).await);
    node.zctl("tokens add after-the-backup").await.succeeded();
    eventually(async || s3.holds("log", "after-the-backup").await, |holds| *holds).await;
    site.nodes.iter_mut().for_each(Node::stop);
    site.nodes.clear();

    let mut heir = site.prepare("");
    run_on(s3.admit(&mut heir.command("restore s3://safe/zarpa --name n4")), PASSPHRASE).await.succeeded();
    heir.launch().await;
    site.nodes.push(heir);
    let heir = &site.nodes[0];
    assert_eq!((certificate(heir).await.unwrap(), heir.ca().await), (before, ca));
    eventually(async || heir.get("web.test/variable?WORD").await.body, |body| body == "s3cr3t").await;
    ana.feed(&format!("login --user ana --server {}", heir.address("api")), super::PASSWORD).await.succeeded();
    assert_eq!(ana.listed("audit --search after-the-backup").await.len(), 1);

    for _ in 0..2 {
        site.join(CONTROL).await;
    }
    site.voters_become(0, 3).await;
    site.nodes[0].stop();
    assert_eq!(site.nodes[2].zctl("secrets reveal word").await.succeeded(), "s3cr3t\n");
}

#[tokio::test]
async fn a_wrong_passphrase_and_a_cut_or_altered_backup_are_refused_before_anything_is_written() {
    let (node, heir) = (Node::serving(&saying("plain.test", "hi")).await, Node::new(""));
    node.zctl("backup now").await.refused(&["zctl backup set"]);
    node.feed("secrets passphrase", PASSPHRASE).await.succeeded();
    node.feed("backup set safe", "another passphrase").await.refused(&["not the recovery passphrase"]);
    node.feed("backup set safe --every 200ms --keep 2", PASSPHRASE).await.succeeded();
    let names = async || column(&node, "backup list", "name").await;
    let first = eventually(&names, |names| !names.is_empty()).await.remove(0);
    eventually(&names, |names| names.len() == 2 && !names.contains(&first)).await;
    node.feed("backup set safe --every off", PASSPHRASE).await.succeeded();
    let file = node.path("safe").join(node.zctl("backup now --json").await.json()["name"].as_str().unwrap());
    let whole = fs::read(&file).unwrap();
    assert!(memchr::memmem::find(&whole, b"plain.test").is_none());

    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    for (bytes, passphrase, why) in [
        (whole.clone(), "another passphrase", "not the recovery passphrase"),
        (whole[..whole.len() - 1].into(), PASSPHRASE, "cut short or altered"),
        (whole[..30].into(), PASSPHRASE, "cut short or altered"),
        (flipped(25), PASSPHRASE, "cut short or altered"),
        (flipped(whole.len() / 2), PASSPHRASE, "cut short or altered"),
        (b"zarpa backup 2\n".into(), PASSPHRASE, "newer version"),
        (Vec::new(), PASSPHRASE, "not a backup"),
    ] {
        heir.write("one.backup", bytes);
        heir.feed("restore one.backup", passphrase).await.refused(&[why, "nothing was written"]);
        assert!(!heir.path("data").exists());
    }
    node.feed("restore safe", PASSPHRASE).await.refused(&["is not empty"]);
    fs::write(&file, flipped(whole.len() / 2)).unwrap();
    node.zctl("backup verify").await.refused(&["cut short or altered"]);
}

#[tokio::test]
async fn a_surviving_worker_keeps_its_newer_state_and_lists_the_loss_until_that_is_accepted() {
    let (mut cluster, safe) = (Cluster::start("", &[WORKER]).await, tempfile::tempdir().unwrap());
    let node = &cluster.nodes[0];
    node.apply(&saying("a.test", "old")).await;
    node.feed(&format!("backup set {} --every 1h", safe.path().display()), PASSPHRASE).await.succeeded();
    eventually(async || node.listed("backup list").await.len(), |count| *count == 1).await;
    node.apply(&(saying("a.test", "new") + &saying("b.test", "new"))).await;
    cluster.nodes[0].kill();

    // It has the name of the lost node, but another address, which the worker learns from a token.
    let mut heir = cluster.prepare("");
    heir.flags[1] = "n1".to_owned();
    heir.feed(&format!("restore {}", safe.path().display()), PASSPHRASE).await.succeeded();
    heir.launch().await;
    cluster.nodes[0] = heir;
    eventually(
        async || column(&cluster.nodes[0], "nodes", "address").await,
        |all| all[0].starts_with(&cluster.loopback(3)),
    )
    .await;
    cluster.nodes[1].stop();
    *cluster.nodes[1].flags.last_mut().unwrap() = cluster.token("").await;
    cluster.nodes[1].launch().await;
    let (heir, worker) = (&cluster.nodes[0], &cluster.nodes[1]);
    let losses = "route a.test/ would change, route b.test/ would go";
    eventually(async || heir.zctl("restore --accept --dry-run").await.succeeded(), |said| said.contains(losses)).await;
    assert_eq!(heir.zctl("routes add c.test --to :1").await.code, Some(3));
    let member = super::holder(heir, "ci --project shop").await;
    let told = member.zctl("routes add d.test --to 192.0.2.1:1 --project shop --json").await;
    assert!(told.stdout.contains("restore --accept") && !told.stdout.contains("b.test"), "{told:?}");
    assert_contains(&heir.zctl("backup").await.succeeded(), "the restore has paused the schedule");
    assert_eq!(heir.listed("backup list").await.len(), 1);
    assert_eq!([heir.get("a.test").await.body, worker.get("a.test").await.body], ["old", "new"]);

    heir.zctl("restore --accept").await.succeeded();
    assert_eq!((&*worker.get("a.test").await.body, worker.get("b.test").await.head.status), ("old", 404));
    heir.zctl("routes rm c.test").await.succeeded();
}

#[tokio::test]
async fn an_export_of_the_whole_cluster_applies_again_as_no_change() {
    let cluster = Cluster::start("", &[]).await;
    let (node, member) = (&cluster.nodes[0], super::holder(&cluster.nodes[0], "ci --project shop").await);
    node.feed("secrets set word --environment staging", "x").await.succeeded();
    node.apply("environment = 'staging'\n[apps.job]\ncommand = ['true']\nreplicas = 0\nenv = { A = 'b', WORD = { secret = 'word' } }").await;
    member.zctl("routes add shop.test --to 192.0.2.1:1 --project shop").await.succeeded();
    member.apply(&format!("project = 'shop'\n{}", saying("a.test", "hi"))).await;
    assert_eq!(node.zctl("export --all all").await.succeeded(), "all/default.staging.toml\nall/shop.production.toml\n");
    assert_eq!(node.zctl("apply -f all --json").await.json()["changes"].to_string(), "[]");
    node.zctl("routes rm shop.test --project shop").await.succeeded();
    assert_eq!(node.zctl("apply -f all --json").await.json()["changes"].as_array().unwrap().len(), 2);
}
