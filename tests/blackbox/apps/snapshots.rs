//! Snapshots of volumes, and volumes and built images in a cluster's backups.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::volumes::{cat, keeping};
use super::{PASSPHRASE, Site, WORKER, docker, images, web};
use crate::support::{Node, Seaweed, assert_contains, eventually, import_postgres, run, run_on};

async fn query(node: &Node, text: &str) -> String {
    run(node.command("exec db -- psql -h /tmp -XAtqc").arg(text)).await.succeeded().trim().to_owned()
}

async fn is_ready(node: &Node) {
    eventually(async || node.zctl("exec db -- psql -h /tmp -c select").await, |ran| ran.code == Some(0)).await;
}

/// With all that it had, as if its machine had burnt.
fn destroy(site: &mut Site, index: usize) {
    let own = format!("label=zarpa.made-by={:016x}", site.nodes[index].identity().node.unwrap().id);
    site.nodes[index].kill();
    docker(&format!("rm -f {}", docker(&format!("ps -aq --filter {own}"))));
    fs::remove_dir_all(site.nodes[index].path("data")).unwrap();
}

#[tokio::test]
async fn postgresql_keeps_its_rows_through_a_deploy_and_the_loss_of_its_node() {
    let Some(mut site) = Site::with_docker("--dead-after 3s", &[WORKER]).await else { return };
    let Some(s3) = Seaweed::start(&site.loopback(201)).await else { return };
    let (node, name) = (&site.nodes[0], &site.images.as_ref().unwrap().name);
    import_postgres(Command::new("docker"), &format!("{name}:postgres"), &format!("test={name}"));
    let manifest = |release: u32| {
        let keys = "port = 5432\nprotocol = 'tcp'\nvolumes.data = '/var/lib/postgresql/data'";
        format!(
            "[apps.db]\nimage = '{name}:postgres'\n{keys}\nenv = {{ POSTGRES_PASSWORD = 'x', RELEASE = {release} }}"
        )
    };
    run_on(s3.admit(&mut node.command("backup set s3://safe/zarpa --every off")), PASSPHRASE).await.succeeded();
    node.zctl("volumes add data --node n2").await.succeeded();
    node.apply(&manifest(1)).await;
    is_ready(node).await;
    query(
        node,
        "create table t with (autovacuum_enabled = false) as select n, md5(n::text) || 'a-plain-word' as words from generate_series(1, 100000) n",
    )
    .await;
    node.apply(&manifest(2)).await;
    is_ready(node).await;
    assert_eq!(query(node, "select count(*) from t").await, "100000");
    query(node, "checkpoint").await;

    let first = node.zctl("volumes snapshot data --json").await.json();
    query(node, "insert into t values (0, 'the last row')").await;
    let second = node.zctl("volumes snapshot data --json").await.json();
    let [whole, part] = [&first, &second].map(|it| it["uploaded"].as_u64().unwrap());
    assert!(part > 0 && part < whole / 5, "{first} {second}");
    assert!(!s3.holds("zarpa", "a-plain-word").await && !s3.holds("zarpa", "PG_VERSION").await);
    node.zctl("volumes restore data --yes").await.refused(&["mounted by app db"]);

    destroy(&mut site, 1);
    let node = &site.nodes[0];
    eventually(async || node.listed("ps db").await, |all| all[0]["state"] == "failed").await;
    node.zctl("volumes restore data").await.refused(&["--node"]);
    let restored = node.zctl("volumes restore data --node n1").await;
    assert_contains(&restored.stderr, "whatever node n2 still has");
    restored.succeeded();
    is_ready(node).await;
    assert_eq!(query(node, "select count(*), min(words) filter (where n = 0) from t").await, "100001|the last row");
    node.zctl("nodes rm n2").await.succeeded();
}

#[tokio::test]
async fn a_schedule_runs_its_hook_keeps_the_latest_and_sees_all_files_at_one_instant() {
    let Some(site) = Site::with_shell("", &[]).await else { return };
    let (node, image) = (&site.nodes[0], site.image("v1"));
    let with = |rules: &str| {
        keeping(&image, "").replace("'/data'", &format!("{{ path = '/data', snapshots = {{ {rules} }} }}"))
    };
    node.apply(&with("every = '1s', keep = 2, before = ['sh', '-c', 'echo dump >/data/hook']")).await;
    eventually(async || node.zctl("alerts").await.succeeded(), |alerts| alerts.contains("zctl backup set")).await;
    node.feed("backup set safe --every off", PASSPHRASE).await.succeeded();
    let numbers = async || {
        node.listed("volumes snapshots data")
            .await
            .iter()
            .map(|it| it["snapshot"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(eventually(numbers, |numbers| numbers.last() > Some(&2)).await.len(), 2);
    node.apply(&with("before = ['sh', '-c', 'echo no dump; exit 1']")).await;
    node.zctl("volumes snapshot data").await.refused(&["`before` command", "no dump"]);
    assert_eq!(node.listed("releases web").await.len(), 1);

    // It counts in two files, with much to read between them. The first is never behind, nor more than one ahead.
    node.apply(&keeping(&image, "")).await;
    let count = "while :; do echo >>/data/$0a; echo >>/data/$0z; usleep 2000; done";
    node.script("exec web", &format!("head -c 1000000 /dev/urandom >/data/m; sh -c '{count}' '' >/dev/null 2>&1 &"))
        .await
        .succeeded();
    node.script("jobs run web --volumes --detach", &count.replace("$0", "job-").replace("job-z", "z-job"))
        .await
        .succeeded();
    eventually(async || node.zctl("volumes files data").await.stdout, |files| files.contains("z-job")).await;
    node.zctl("volumes snapshot data").await.succeeded();
    assert_eq!(node.says().await, "v1");
    node.zctl("volumes restore data --into copy").await.succeeded();
    let lines = async |name| node.zctl(&format!("volumes cat copy {name}")).await.succeeded().lines().count();
    for (first, last) in [(lines("a").await, lines("z").await), (lines("job-a").await, lines("z-job").await)] {
        assert!(last > 0 && (last..=last + 1).contains(&first), "{first} and {last}");
    }
    node.zctl("jobs cancel web 1").await.succeeded();
    assert_eq!(node.zctl("volumes cat copy hook").await.succeeded(), "dump\n");
    node.zctl("volumes restore data 1 --into copy --yes").await.refused(&["no snapshot 1", "as it was"]);
}

fn files_in(node: &Node, folder: &str) -> Vec<String> {
    let found = images::run(Command::new("find").arg(node.path(folder)).args(["-type", "f"]));
    found.unwrap_or_default().lines().map(str::to_owned).collect()
}

#[tokio::test]
async fn an_interrupted_snapshot_or_restore_leaves_the_earlier_data_whole() {
    let mut node = Node::start("").await;
    node.feed("backup set safe --every off", PASSPHRASE).await.succeeded();
    node.zctl("volumes add data --node n1").await.succeeded();
    let fill = async |node: &Node, word: &str| {
        node.write("word", word);
        node.write("zeros", vec![0; 1 << 20]);
        images::run(Command::new("tar").current_dir(node.path("")).args(["-cf", "all.tar", "word", "zeros"])).unwrap();
        node.zctl("volumes import data all.tar --yes").await.succeeded();
    };
    fill(&node, "saved").await;
    node.zctl("volumes snapshot data").await.succeeded();
    fill(&node, "live").await;

    // The node dies as soon as the second snapshot has begun to store anything.
    let stored = files_in(&node, "safe").len();
    let directory = node.listed("volumes").await[0]["directory"].as_str().unwrap().to_owned();
    node.write(
        &format!("data/{directory}/noise"),
        std::iter::repeat_with(|| fastrand::u8(..)).take(8 << 20).collect::<Vec<_>>(),
    );
    let saving =
        node.command("volumes snapshot data").kill_on_drop(true).stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually(async || files_in(&node, "safe").len(), |count| *count > stored).await;
    node.kill();
    drop(saving);
    node.launch().await;
    node.zctl("volumes restore data 1 --into copy").await.succeeded();
    assert_eq!(node.zctl("volumes cat copy word").await.succeeded(), "saved");
    let latest = node.zctl("volumes snapshot data --json").await.json()["snapshot"].clone();
    node.zctl(&format!("volumes restore data {latest} --into copy --yes")).await.succeeded();
    assert_eq!(node.zctl("volumes cat copy word").await.succeeded(), "live");

    // A restore breaks off at a pack that has been altered.
    for pack in files_in(&node, "safe").iter().filter(|name| name.contains("/data/")) {
        let mut bytes = fs::read(pack).unwrap();
        if let Some(byte) = bytes.get_mut(4 << 20) {
            *byte ^= 1;
        }
        fs::write(pack, bytes).unwrap();
    }
    fill(&node, "later").await;
    node.zctl("volumes restore data --yes").await.refused(&["as it was"]);
    assert_eq!(cat(&node, "word").await, "later");
    assert_eq!(fs::read_dir(node.path("data/volumes")).unwrap().count(), 2);
}

#[tokio::test]
async fn a_restored_cluster_gets_its_volumes_and_built_images_back() {
    let Some(mut site) = Site::with_docker("", &[]).await else { return };
    let (node, safe) = (&site.nodes[0], site.file("safe").display().to_string());
    fs::create_dir(node.path("app")).unwrap();
    node.write("app/Dockerfile", format!("FROM {}\nENV SAY=built", site.image("base")));
    node.apply(&web("build = 'app'\nenv.LOCK = '/data/lock'\nvolumes.data = '/data'")).await;
    node.feed(&format!("backup set {safe} --every off"), PASSPHRASE).await.succeeded();
    node.zctl("jobs run web --detach /server").await.succeeded();
    node.zctl("backup now").await.succeeded();
    assert_eq!(node.listed("volumes snapshots data").await[0]["cause"], "backup");

    destroy(&mut site, 0);
    images::remove_labelled(&site.label);
    site.nodes[0].feed(&format!("restore {safe}"), PASSPHRASE).await.succeeded();
    site.nodes[0].launch().await;
    let node = &site.nodes[0];
    let page = eventually(async || node.get("web.test").await, |reply| reply.head.status == 200).await;
    assert_contains(&page.body, "built");
    assert_eq!(cat(node, "lock").await, "built\nbuilt\n");
    assert_eq!(node.listed("volumes").await[0]["reason"], Value::Null);
    node.zctl("jobs logs web 1").await.failed(&["the cluster was restored"]);
}
