//! `exec`, `top` and `port-forward`.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use super::{WORKER, column, holder};
use crate::apps::{Site, web};
use crate::support::Protocol::H1;
use crate::support::{Client, Node, Ran, assert_contains, eventually, get, is_alive, post, python, run, run_on, soon};

async fn shell(node: &Node, script: &str, input: &[u8]) -> Ran {
    run_on(node.command("exec web -- sh -c").arg(script), input).await
}

/// Also returns its first line.
async fn begin(node: &Node, arguments: &str, last: &[&str]) -> (Child, String) {
    let mut command = node.command(arguments);
    let mut child = command
        .args(last)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut line = String::new();
    soon("a first line", BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line)).await.unwrap();
    (child, line)
}

/// For the app `web`, which says `v1`, and sleeps.
pub(crate) async fn look_inside(node: &Node) {
    node.zctl("apps sleep web").await.succeeded();
    let ran = shell(node, "echo $SAY; echo oops >&2; exit 3", b"").await;
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(3), "v1\n", "oops\n"));
    let bulk = "0123456789abcde\n".repeat(1 << 18);
    assert!(shell(node, "cat", bulk.as_bytes()).await.succeeded() == bulk);
    assert_ne!(node.zctl("exec web no-such-program").await.code, Some(0));
    assert!(column(node, "top web", "command").await.iter().any(|command| command.ends_with("/server")));

    let (exec, mut typist) = (node.command("exec web"), python("typist.py"));
    let exec = exec.as_std();
    typist
        .arg(exec.get_program())
        .args(exec.get_args())
        .envs(exec.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_eq!(run(&mut typist).await.succeeded(), "7\n");

    node.zctl("apps sleep web").await.succeeded();
    let (_forwarding, line) = begin(node, "port-forward web --json", &[]).await;
    let address = serde_json::from_str::<Value>(&line).unwrap()["listen"].as_str().unwrap().parse().unwrap();
    for _ in 0..2 {
        let client = Client::plain(address, H1).await;
        assert_contains(&client.fetch(get("x", "/")).await.body, "v1");
        let mut side = client.send(post("x", "/upload").with("content-length", &bulk.len())).await;
        side.writer.finish(&bulk).await;
        assert_eq!(side.whole_reply().await.body, bulk.len().to_string());
    }
    assert_eq!(column(node, "audit --search port-forward", "outcome").await, ["done"; 2]);
    assert_contains(&column(node, "audit --search exec", "object").await[0], "exit 3");
}

#[tokio::test]
async fn a_container_on_one_worker_is_entered_from_another_until_the_token_is_removed() {
    let Some(site) = Site::with_docker("", &[WORKER, WORKER]).await else { return };
    site.images.as_ref().unwrap().add_shell().unwrap();
    site.nodes[0].apply(&web(&format!("image = '{}'\nnode = 'n2'\nsleep = '1h'", site.image("v1")))).await;
    let laptop =
        site.nodes[2].laptop(&crate::support::token(&site.nodes[0], "ci --project default --role admin").await).await;
    look_inside(&laptop).await;
    laptop.zctl("exec web --node n1 true").await.refused(&["no such instance"]);

    let (mut session, _) = begin(&laptop, "exec web -- sh -c", &["echo in; cat"]).await;
    let _input = session.stdin.take();
    site.nodes[0].zctl("tokens rm ci").await.succeeded();
    assert_eq!(soon("the end of the session", session.wait()).await.unwrap().code(), Some(1));
}

#[tokio::test]
async fn a_command_app_is_entered_only_by_an_admin_and_nothing_outlives_the_visit() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    node.apply(&web(&(site.command("v1") + "sleep = '1h'"))).await;
    look_inside(node).await;
    holder(node, "ci --project default --role owner").await.zctl("exec web true").await.refused(&["only an admin"]);

    let (session, pid) = begin(node, "exec web -- sh -c", &["echo $$; exec sleep 600"]).await;
    drop(session);
    eventually(async || is_alive(pid.trim().parse().unwrap()), |is_alive| !is_alive).await;
}
