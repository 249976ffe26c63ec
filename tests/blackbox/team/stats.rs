//! `zctl stats`, and the live traffic of `routes --watch`.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{WORKER, holder};
use crate::apps::{Site, web};
use crate::support::{assert_contains, eventually, route, soon};

#[tokio::test]
async fn each_request_counts_once_by_app_and_by_node_and_load_is_shown() {
    let site = Site::with_commands("", &[WORKER]).await;
    let (first, second) = (&site.nodes[0], &site.nodes[1]);
    let broken = format!("[apps.broken]\nupstreams = ['127.0.0.1:1']\n{}", route("broken.test", "app = 'broken'"));
    first.apply(&(web(&(site.command("v1") + "node = 'n1'")) + &broken)).await;
    let mut watch = first.command("routes --watch --json").stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    for node in [first, first, first, second, second] {
        node.page("web.test/work?30").await;
    }
    assert_eq!(second.get("broken.test").await.head.status, 502);
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let next =
        async || serde_json::from_str::<Value>(&soon("a line", lines.next_line()).await.unwrap().unwrap()).unwrap();
    eventually(next, |routes| routes[0]["traffic"]["errors"] == 1 && routes[1]["traffic"]["rate"].as_f64() > Some(0.0))
        .await;

    let counts = async |command: &str| {
        let line =
            |it: &Value| format!("{} {} {} {}", it["app"], it["node"], it["requests"], it["errors"]).replace('"', "");
        second.listed(command).await.iter().map(line).collect::<Vec<_>>()
    };
    for period in ["5m", "3h", "30d"] {
        let wanted = ["null n1 3 0", "null n2 3 1", "broken null 1 1", "web null 5 0"];
        eventually(async || counts(&format!("stats --since {period}")).await, |counts| *counts == wanted).await;
    }
    assert_eq!(counts("stats web").await, ["web null 5 0", "web n1 3 0", "web n2 2 0"]);
    let burn = async || {
        first.page("web.test/burn?100").await;
        first.listed("stats web").await.remove(0)
    };
    let web = eventually(burn, |it| it["cpu"].as_f64() > Some(0.0) && it["memory_bytes"].as_u64() > Some(0)).await;
    assert!(web["p50_ms"].as_f64() > Some(25.0), "{web}");
    assert_contains(&first.zctl("stats").await.succeeded(), "▁▁▁");
    assert!(holder(first, "ci --project other").await.listed("stats").await.is_empty());
}
