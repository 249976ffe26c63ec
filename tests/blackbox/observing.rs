//! Metrics and the access log.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::Protocol::{H1, H2};
use crate::support::{Node, Pair, Rig, eventually, get, post, raw, route};

const HOST: &str = Rig::HOST;
const PAIR: Pair = Pair { client: H1, origin: H1, tls: false };

async fn log_lines(node: &Node, count: usize) -> Vec<Value> {
    let read = async || std::fs::read_to_string(node.path("access.log")).unwrap_or_default();
    let text = eventually(read, |text| text.matches('\n').count() == count).await;
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn requests_are_counted_by_app_and_class_with_their_latency() {
    let mut rig = Rig::new(PAIR).await;
    for status in [200, 201, 404, 500] {
        let (mut client, origin) = rig.begin(get(HOST, "/")).await;
        origin.reply(status, "12345").await;
        client.whole_reply().await;
    }
    rig.node.get("unrouted.test").await;

    let web = "{project=\"default\",environment=\"production\",app=\"web\"";
    for (series, value) in [
        (format!("zarpa_requests_total{web},class=\"2xx\""), 2),
        (format!("zarpa_requests_total{web},class=\"4xx\""), 1),
        (format!("zarpa_requests_total{web},class=\"5xx\""), 1),
        ("zarpa_requests_total{project=\"\",environment=\"\",app=\"\",class=\"4xx\"".to_owned(), 1),
        (format!("zarpa_request_duration_seconds_bucket{web},le=\"60\""), 4),
        (format!("zarpa_request_duration_seconds_bucket{web},le=\"+Inf\""), 4),
        (format!("zarpa_request_duration_seconds_count{web}"), 4),
        (format!("zarpa_response_body_bytes_total{web}"), 20),
        (format!("zarpa_upstream_healthy{web}"), 1),
        ("zarpa_revision".to_owned(), 2),
    ] {
        rig.node.metric_becomes(&series, value).await;
    }
    assert!(rig.node.metric(&format!("zarpa_request_duration_seconds_sum{web}")).await > 0.0);
}

#[tokio::test]
async fn the_access_log_has_a_json_line_for_each_request_whatever_it_holds() {
    let flags = "--access-log access.log --trusted-proxies 127.0.0.1 --threads 1";
    let mut rig = Rig::with(PAIR, flags, &[("shop.example.com/api", "app = 'web'\nstrip_prefix = true")]).await;
    let agent = "\"}\t\\n{";
    let request = post(HOST, "/api/x?y").with("user-agent", agent).with("x-forwarded-for", "198.51.100.1, 203.0.113.9");
    let (mut client, mut origin) = rig.begin(request).await;
    client.writer.finish("abc").await;
    origin.reader.rest().await.unwrap();
    let id = origin.head.field("x-request-id").unwrap().to_owned();
    origin.reply(201, "12345").await;
    client.whole_reply().await;
    raw(rig.node.address("http"), b"GET /\xff HTTP/1.0\r\nHost: other.test\r\n\r\n").await;

    let lines = log_lines(&rig.node, 2).await;
    let wanted = json!({
        "request_id": id, "client": "203.0.113.9", "method": "POST", "host": HOST, "path": "/api/x?y", "status": 201,
        "bytes_in": 3, "bytes_out": 5, "app": "web", "upstream": rig.origin.address, "user_agent": agent, "error": null,
    });
    wanted.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&lines[0][key], value, "{key}"));
    assert_eq!((&lines[1]["status"], &lines[1]["path"]), (&json!(404), &json!("/\u{fffd}")));
}

#[tokio::test]
async fn the_access_log_is_reopened_on_sighup_and_flushed_on_exit() {
    let mut node = Node::start("--access-log access.log").await;
    std::fs::rename(node.path("access.log"), node.path("rotated.log")).unwrap();
    node.signal(Signal::HUP);
    eventually(async || (node.get("a.test").await, node.path("access.log").exists()), |(_, exists)| *exists).await;
    node.get("a.test/last").await;
    node.signal(Signal::TERM);
    node.exited().await;
    assert!(std::fs::read_to_string(node.path("access.log")).unwrap().contains("/last"));
}

#[tokio::test]
async fn an_access_log_that_nobody_reads_blocks_no_request() {
    // The node's stdout is a pipe that this test never reads.
    let mut node = Node::start("--access-log - --threads 1").await;
    node.apply(&route("a.test", "respond = 200")).await;
    let client = node.client(H2).await;
    for _ in 0..400 {
        assert_eq!(client.fetch(get("a.test", &format!("/{}", "x".repeat(40_000)))).await.head.status, 200);
    }
    assert!(node.metric("zarpa_access_log_dropped_total").await > 0.0);
    node.signal(Signal::TERM);
    assert!(node.exited().await.success());
}
