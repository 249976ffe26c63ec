//! Releases, and how traffic moves between them.

use std::collections::BTreeSet;

use super::{Site, Traffic, said, web};
use crate::support::{Protocol, assert_contains, eventually, get};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn twenty_deploys_a_failed_one_and_a_rollback_lose_no_request() {
    let Some(site) = Site::with_docker("", &["--role worker"]).await else { return };
    let [first, second] = &site.nodes[..] else { unreachable!() };
    first.apply(&web(&format!("image = '{}'\nreplicas = 2\nhealth.path = '/up'", site.image("v0")))).await;
    first.runs(&["n1 running", "n2 running"]).await;

    let traffic = Traffic::start(&site.nodes, 2, "/work?15").await;
    for version in (1..=20).map(|number| format!("v{number}")) {
        first.zctl(&format!("deploy web --image {}", site.image(&version))).await.succeeded();
        assert_eq!([first.says().await, second.says().await], [version.clone(), version]);
    }
    let bad = site.images.as_ref().unwrap().make("bad", "SAY=bad FAULT=sick").unwrap();
    assert_eq!(second.zctl(&format!("deploy web --image {bad} --timeout 2s")).await.code, Some(1));
    assert_eq!(second.says().await, "v20");
    second.zctl("rollback web").await.succeeded();
    let after = first.page("web.test").await;
    let bodies = traffic.end().await;

    let versions: BTreeSet<_> = bodies.iter().map(|body| said(body)).collect();
    assert_eq!(versions, (0..=20).map(|number| format!("v{number}")).collect());
    let starts: BTreeSet<_> = bodies.iter().chain([&after]).filter(|body| said(body) == "v19").collect();
    assert!(said(&after) == "v19" && starts.len() <= 2, "the rollback did not use the paused set: {starts:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_bad_release_fails_with_its_cause_while_the_old_one_serves() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    let (node, make) =
        (&site.nodes[0], |fault| site.images.as_ref().unwrap().make(fault, &format!("SAY=bad FAULT={fault}")).unwrap());
    node.apply(&web(&format!("image = '{}'\nhealth.path = '/up'", site.image("good")))).await;
    let traffic = Traffic::start(&site.nodes, 2, "/work?15").await;
    for (image, timeout, causes) in [
        (format!("{}:1/missing:1", site.loopback(9)), "20s", &["missing:1 can't be pulled"][..]),
        (make("crash"), "20s", &["keeps failing", "exited with status 3", "bad has no database"]),
        (make("port"), "3s", &["nothing answers on port 8080", "9999"]),
        (make("sick"), "3s", &["health check (/up) fails: status 500", "bad is starting"]),
    ] {
        let ran = node.zctl(&format!("deploy web --image {image} --timeout {timeout}")).await;
        assert_eq!(ran.code, Some(1), "{ran:?}");
        causes.iter().chain(&["release 1 goes on serving"]).for_each(|cause| assert_contains(&ran.stderr, cause));
    }
    assert!(traffic.end().await.iter().all(|body| said(body) == "good"));
    let statuses: Vec<_> = node.listed("releases web").await.iter().map(|it| it["status"].clone()).collect();
    assert_eq!(statuses, ["current", "failed", "failed", "failed"]);
    eventually(async || site.containers("{{.State}}"), |states| states == &["running"]).await;
}

#[tokio::test]
async fn a_tag_is_resolved_again_only_by_deploy_and_what_commands_set_holds() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    let (node, images) = (&site.nodes[0], site.images.as_ref().unwrap());
    let manifest = web(&format!("image = '{}'", images.make("latest", "SAY=old").unwrap()));
    node.apply(&manifest).await;
    assert_eq!(node.zctl("deploy web --json").await.json()["rollouts"][0]["result"], "unchanged");

    images.make("latest", "SAY=new").unwrap();
    node.apply(&manifest.replace("[apps.web]", "[apps.web]\nenv.OTHER = '1'")).await;
    assert_eq!((node.says().await, node.listed("releases web").await.len()), ("old".into(), 2));
    node.zctl("deploy web").await.succeeded();
    assert_eq!(node.says().await, "new");

    node.zctl(&format!("deploy web --image {}", site.image("other"))).await.succeeded();
    node.zctl("apps scale web 2").await.succeeded();
    let ran = node.try_apply(&manifest, "").await;
    [":other, from `deploy`", "2 replicas, from `apps scale`"].iter().for_each(|it| assert_contains(&ran.stderr, it));
    assert_eq!((node.says().await, node.listed("ps").await.len()), ("other".into(), 2));
    node.apply(&web(&format!("image = '{}'\nreplicas = 1", site.image("third")))).await;
    assert_eq!((node.says().await, node.listed("ps").await.len()), ("third".into(), 1));

    node.apply("").await;
    assert_eq!(site.containers("{{.ID}}"), [""; 0]);
}

#[tokio::test]
async fn a_canary_takes_its_share_until_it_is_promoted_or_aborted() {
    let Some(site) = Site::with_docker("", &["--role worker"]).await else { return };
    let node = &site.nodes[0];
    node.apply(&web(&format!("image = '{}'", site.image("old")))).await;
    let new_in_300 = async || {
        let mut count = 0;
        for node in site.nodes.iter().cycle().take(300) {
            count += usize::from(node.says().await == "new");
        }
        count
    };
    let deploy = format!("deploy web --image {} --canary 30", site.image("new"));
    for (decision, after) in [("--abort", 0), ("--promote", 300)] {
        node.zctl(&deploy).await.succeeded();
        let share = new_in_300().await;
        assert!((45..=135).contains(&share), "{share}");
        node.zctl("deploy web --force").await.refused(&["rollout under way"]);
        node.zctl(&format!("deploy web {decision}")).await.succeeded();
        assert_eq!(new_in_300().await, after);
    }
}

#[tokio::test]
async fn the_old_release_finishes_its_open_requests() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    node.apply(&web(&site.command("old"))).await;
    let mut socket = super::sleep::open_socket(node).await;
    node.try_apply(&web(&site.command("new")), "--detach").await.succeeded();
    eventually(async || node.says().await, |it| it == "new").await;

    socket.writer.write("still here").await.unwrap();
    socket.reader.expect("still here").await;
    assert_eq!(node.listed("apps").await[0]["rollout"], "draining");
    drop(socket);
    eventually(async || node.listed("apps").await, |apps| apps[0]["rollout"] == "done").await;
    let all = node.listed("ps --all").await;
    assert!(all.iter().any(|it| it["duty"] == "standby" && it["state"] == "paused"), "{all:?}");
}

#[tokio::test]
async fn a_rollout_can_be_cancelled_and_a_new_leader_carries_one_on() {
    let mut site = Site::with_commands("", &["--role control", "--role control", "--role worker"]).await;
    let manifest = |say| web(&format!("{}placement.node = 'n4'", site.command(say)));
    let [old, new] = ["old", "new"].map(manifest);
    site.nodes[0].apply(&old).await;
    site.set("wait", true);
    for is_cancelled in [true, false] {
        site.nodes[0].try_apply(&new, "--detach").await.succeeded();
        site.nodes[0].runs(&["n4 running", "n4 starting"]).await;
        if is_cancelled {
            site.nodes[0].zctl("deploy web --cancel").await.succeeded();
            site.nodes[0].runs(&["n4 running"]).await;
        }
    }
    let leader = site.leader(0).await;
    site.nodes[leader].kill();
    let client = site.nodes[3].client(Protocol::H1).await;
    assert_eq!(said(&client.fetch(get("web.test", "/")).await.body), "old");
    site.set("wait", false);
    eventually(async || site.nodes[(leader + 1) % 3].says().await, |it| it == "new").await;
}
