//! `zctl logs`

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Site, web};
use crate::support::{eventually, soon};

#[tokio::test]
async fn lines_of_all_nodes_are_merged_by_time_and_can_be_followed() {
    let site = Site::with_commands("", &["--role worker"]).await;
    let node = &site.nodes[1];
    site.nodes[0].apply(&web(&(site.command("web") + "replicas = 2"))).await;
    let mut follower = node.command("logs web --follow").stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut wanted = vec!["web is starting".to_owned(); 2];
    for (number, node) in site.nodes.iter().chain(site.nodes.iter().rev()).cycle().take(8).enumerate() {
        node.page(&format!("web.test/print?line{number}")).await;
        let line = wanted.push_mut(format!("line{number} 0"));
        while !soon("a line", followed.next_line()).await.unwrap().unwrap().ends_with(&*line) {}
    }
    let lines = node.listed("logs web").await;
    assert_eq!(lines.iter().map(|it| it["text"].as_str().unwrap()).collect::<Vec<_>>(), wanted);
    assert!(["n1", "n2"].iter().all(|name| lines.iter().any(|it| it["node"] == *name)));
    assert_eq!(node.listed(&format!("logs web --since {}", lines[8]["time"].as_str().unwrap())).await, lines[8..]);
}

#[tokio::test]
async fn a_log_keeps_within_its_size_and_keeps_its_newest_lines() {
    let site = Site::with_commands("--max-log-size 64KiB", &[]).await;
    let node = &site.nodes[0];
    node.apply(&web(&site.command("web"))).await;
    node.page("web.test/print?20000").await;
    let lines = eventually(
        async || node.listed("logs web").await,
        |it| it.last().is_some_and(|it| it["text"] == "20000 19999"),
    )
    .await;
    assert!((500..3000).contains(&lines.len()), "{}", lines.len());
}

#[tokio::test]
async fn a_container_that_lives_for_an_instant_leaves_each_line_once() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    let (node, image) = (&site.nodes[0], site.images.as_ref().unwrap().make("1", "SAY=web FAULT=crash").unwrap());
    assert_eq!(node.try_apply(&web(&format!("image = '{image}'")), "").await.code, Some(1));
    eventually(async || site.containers("{{.ID}}"), Vec::is_empty).await;
    let lines = node.listed("logs web").await;
    let count = |stream, text| lines.iter().filter(|it| it["stream"] == stream && it["text"] == text).count();
    let starts = count("stdout", "web is starting");
    assert!(
        (3..=4).contains(&starts) && count("stderr", "web has no database") == starts && lines.len() == 2 * starts,
        "{lines:?}"
    );
}
