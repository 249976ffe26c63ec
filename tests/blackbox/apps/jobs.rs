//! Commands that run to their end: by hand, by a schedule, and before a release.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Site, WORKER, web};
use crate::support::{Node, assert_contains, eventually, soon, token};

const CONTROL: &str = "--role control";

/// Those of one job, or with `null` those that were given by hand.
async fn runs(node: &Node, job: impl Into<Value>) -> Vec<Value> {
    let job = job.into();
    node.listed("jobs").await.into_iter().filter(|run| run["job"] == job).collect()
}

async fn comes_to(node: &Node, job: &str, state: &str) -> Vec<Value> {
    eventually(async || runs(node, job).await, |runs| runs.iter().any(|run| run["state"] == state)).await
}

/// A file that a command's user can write to.
fn journal(site: &Site, name: &str) -> String {
    site.set(name, true);
    fs::set_permissions(site.file(name), fs::Permissions::from_mode(0o666)).unwrap();
    site.file(name).display().to_string()
}

/// For the app `web`, which says `v1`.
async fn run_by_hand(node: &Node) {
    let ran = node.script("jobs run web", "echo $SAY; echo oops >&2; exit 42").await;
    assert_eq!((ran.code, &*ran.stdout), (Some(42), "v1\n"));
    assert!(ran.stderr.starts_with("oops\n"), "{ran:?}");
    assert_eq!(node.script("jobs run web", "seq 5000").await.succeeded().lines().count(), 5000);
    assert_eq!(node.zctl("jobs logs web 1").await.stdout, "v1\n");
    assert_ne!(node.zctl("jobs run web no-such-program").await.code, Some(0));

    let retried = node.script("jobs run web --retries 1", "echo try; exit 3").await;
    assert_eq!((retried.code, &*retried.stdout), (Some(3), "try\ntry\n"));
    let late = node.zctl("jobs run web --timeout 200ms sleep 600").await;
    assert!(late.code == Some(124) && late.stderr.contains("time limit of 200ms"), "{late:?}");

    let mut command = node.command("jobs run web -- sh -c");
    let mut going =
        command.arg("echo begun; exec sleep 600").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    soon("its first line", BufReader::new(going.stdout.as_mut().unwrap()).read_line(&mut String::new())).await.unwrap();
    kill_process(Pid::from_raw(going.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert_eq!(soon("its end", going.wait()).await.unwrap().code(), Some(1));
    node.zctl("jobs cancel web 6").await.refused(&["no run 6 that is still going"]);
    let states: Vec<_> = runs(node, Value::Null).await.iter().map(|run| run["state"].clone()).collect();
    assert_eq!(states, ["failed", "succeeded", "failed", "failed", "failed", "cancelled"]);
}

#[tokio::test]
async fn a_job_runs_once_in_a_container_of_the_release_even_across_a_restart_of_its_node() {
    let Some(mut site) = Site::with_shell("", &[WORKER]).await else { return };
    site.nodes[0].apply(&web(&format!("image = '{}'\nnode = 'n2'", site.image("v1")))).await;
    run_by_hand(&site.nodes[0]).await;

    let waiting = "echo begun; until [ -e /go ]; do sleep 0.1; done; echo ended; exit 5";
    assert_eq!(site.nodes[0].script("jobs run web --detach", waiting).await.succeeded(), "7\n");
    eventually(async || site.nodes[0].zctl("logs web").await.succeeded(), |lines| lines.matches("begun").count() == 2)
        .await;
    site.nodes[1].kill();
    let newest = super::docker(&format!("ps -ql --filter label={}", site.label));
    // The command may end this before it has answered.
    let _ = super::images::docker(&format!("exec {newest} touch /go"));
    super::docker(&format!("wait {newest}"));
    site.nodes[1].launch().await;
    let ran = site.nodes[0].zctl("jobs logs web 7").await;
    assert_eq!((ran.code, &*ran.stdout), (Some(5), "begun\nended\n"));
    eventually(async || site.containers("{{.State}}"), |states| states == &["running"]).await;
}

#[tokio::test]
async fn a_job_of_a_command_app_takes_an_admin_and_is_never_begun_twice() {
    let mut site = Site::with_commands("", &[]).await;
    site.nodes[0].zctl("jobs run web true").await.refused(&["no app web"]);
    site.nodes[0].apply(&web(&site.command("v1"))).await;
    run_by_hand(&site.nodes[0]).await;
    let laptop = site.nodes[0].laptop(&token(&site.nodes[0], "ci --project default --role owner").await).await;
    laptop.zctl("jobs run web true").await.refused(&["only an admin"]);
    site.nodes[0].zctl("jobs run web --job nightly").await.refused(&["no job \"nightly\""]);

    site.nodes[0].zctl("nodes cordon n1").await.succeeded();
    let file = journal(&site, "begun");
    site.nodes[0].script("jobs run web --detach", &format!("echo once >>{file}; exec sleep 600")).await.succeeded();
    eventually(async || fs::read_to_string(&file).unwrap(), |text| !text.is_empty()).await;
    site.nodes[0].kill();
    site.nodes[0].launch().await;
    site.nodes[0].zctl("jobs logs web 7").await.failed(&["outcome is unknown"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "once\n");
}

#[tokio::test]
async fn a_schedule_fires_once_a_slot_across_the_death_of_the_leader() {
    let mut site = Site::with_commands("", &[CONTROL, CONTROL, WORKER]).await;
    let file = journal(&site, "fired");
    let job = format!(
        "jobs.tick = {{ command = ['sh', '-c', 'echo tick >>{file}'], schedule = '* * * * * *', overlap = 'allow' }}"
    );
    let app = format!("{}node = 'n4'\n", site.command("web"));
    site.nodes[0].apply(&web(&(app.clone() + &job))).await;
    let before = comes_to(&site.nodes[3], "tick", "succeeded").await.len();
    let leader = site.leader(3).await;
    site.nodes[leader].kill();

    // An election takes longer than a slot.
    let (node, count) =
        (&site.nodes[3], async || site.nodes[3].zctl("jobs --json").await.stdout.matches("succeeded").count());
    eventually(count, |count| *count >= before + 8).await;
    site.nodes[(leader + 1) % 3].apply(&web(&app)).await;
    let all = eventually(async || runs(node, "tick").await, |all| all.iter().all(|run| !run["ended"].is_null())).await;
    assert!(all.iter().all(|run| run["state"] == "succeeded"), "{all:#?}");
    let slots: Vec<_> =
        all.iter().map(|run| humantime::parse_rfc3339(run["slot"].as_str().unwrap()).unwrap()).collect();
    let steps: BTreeSet<_> =
        slots.windows(2).map(|pair| pair[1].duration_since(pair[0]).unwrap().as_millis()).collect();
    assert_eq!((steps, fs::read_to_string(&file).unwrap().lines().count()), ([1000].into(), all.len()));
}

#[tokio::test]
async fn a_slot_that_overlaps_is_skipped_replaces_or_runs_beside() {
    let site = Site::with_commands("", &[]).await;
    let job = |rule| {
        format!("jobs.{rule} = {{ command = ['sleep', '600'], schedule = '*/2 * * * * *', overlap = '{rule}' }}\n")
    };
    let nightly = "jobs.nightly = { command = ['echo', 'done'], schedule = '30 3 * * *', timezone = 'asia/kolkata' }";
    let node = &site.nodes[0];
    node.apply(&web(&[site.command("web"), job("forbid"), job("replace"), job("allow"), nightly.to_owned()].concat()))
        .await;
    let running = |runs: &Vec<Value>| runs.iter().filter(|run| run["state"] == "running").count();
    eventually(async || runs(node, "allow").await, |runs| running(runs) > 1).await;
    let (forbidden, replaced) =
        (comes_to(node, "forbid", "skipped").await, comes_to(node, "replace", "cancelled").await);
    assert!(forbidden[0]["state"] == "running" && running(&forbidden) == 1, "{forbidden:?}");
    assert!(
        replaced[0]["reason"].as_str().unwrap().ends_with("replaced it") && running(&replaced) <= 1,
        "{replaced:?}"
    );

    let listed = node.listed("jobs schedules").await.into_iter().find(|it| it["name"] == "nightly").unwrap();
    assert_contains(listed["due"].as_str().unwrap(), "T22:00:00");
    assert_contains(&node.try_apply(&node.zctl("export").await.succeeded(), "").await.succeeded(), "nothing to change");
    node.apply(&web(&(site.command("web") + nightly))).await;
    assert_eq!(node.zctl("jobs run web --job nightly").await.succeeded(), "done\n");
    node.apply("").await;
    assert_eq!(node.listed("jobs").await.len(), 0);

    for (keys, fault) in [
        ("schedule = '61 * * * *'", "is not a schedule"),
        ("schedule = '0 0 30 2 *'", "never due"),
        ("schedule = '@daily', timezone = 'Mars/Olympus'", "not a time zone"),
        ("overlap = 'queue'", "forbid, replace or allow"),
    ] {
        let manifest = web(&format!("image = 'a'\njobs.a = {{ command = ['true'], {keys} }}"));
        node.try_apply(&manifest, "").await.refused(&["zarpa.toml:3", fault]);
    }
}

#[tokio::test]
async fn a_release_command_succeeds_before_traffic_moves_and_a_rollback_does_not_repeat_it() {
    let site = Site::with_commands("", &[]).await;
    let (node, file, crash, wait) =
        (&site.nodes[0], journal(&site, "migrated"), site.file("refuse"), site.file("hold"));
    let script = format!(
        "echo migrating to $SAY; while [ -e {} ]; do sleep 0.05; done; [ ! -e {} ] && echo $SAY >>{file}",
        wait.display(),
        crash.display()
    );
    let manifest = |say| web(&format!("{}release_command = ['sh', '-c', '{script}']", site.command(say)));
    let first = node.try_apply(&manifest("v1"), "").await;
    assert_contains(&first.stderr, "web | migrating to v1\n");
    first.succeeded();

    site.set("refuse", true);
    node.try_apply(&manifest("v2"), "").await.failed(&[
        "web | migrating to v2",
        "release command",
        "status 1",
        "release 1 goes on",
    ]);
    node.zctl("rollback web --to 2").await.failed(&["web | migrating to v2", "release 1 goes on"]);
    site.set("refuse", false);
    site.set("hold", true);
    node.try_apply(&manifest("v3"), "--detach").await.succeeded();
    comes_to(node, "release command", "running").await;
    assert_eq!((node.says().await.as_str(), node.listed("ps --all").await.len()), ("v1", 1));
    node.zctl("deploy web --cancel").await.succeeded();
    comes_to(node, "release command", "cancelled").await;

    site.set("hold", false);
    node.apply(&manifest("v4")).await;
    node.zctl("rollback web").await.succeeded();
    assert_eq!((node.says().await.as_str(), fs::read_to_string(&file).unwrap().as_str()), ("v1", "v1\nv4\n"));
}
