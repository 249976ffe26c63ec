use super::app;
use crate::support::{Node, loopback, port, route, token};

#[tokio::test]
async fn what_would_not_work_is_refused_with_its_line() {
    let node = Node::new("");
    let (tcp, http) =
        (|keys| app("db", "tcp", &[&"127.0.0.1:5432"], keys), |keys| app("db", "http", &[&"127.0.0.1:5432"], keys));
    let passed = |keys: &str| route("a.test", &format!("app = 'db'\ntls = 'passthrough'\n{keys}"));
    for (manifest, line, why) in [
        (tcp("") + &port("70000", "db"), 6, "from 1 to 65535"),
        (tcp("") + &port("1-9000", "db"), 6, "at most 4096"),
        (tcp("") + &port("7000", "bd"), 7, "no app \"bd\""),
        (tcp("") + &port("5432", "db"), 6, "would lead to itself"),
        (tcp("") + &port("7000-7010", "db") + &port("127.0.0.1:7010", "db"), 9, "overlaps port 7000-7010"),
        (tcp("compress = true"), 4, "needs to see HTTP requests"),
        (tcp("") + &route("a.test", "app = 'db'"), 9, "takes no HTTP requests"),
        (http("hsts = true") + &port("7000", "db"), 6, "would get round"),
        (http("hsts = true") + &passed(""), 8, "would get round"),
        (tcp("") + &passed("cors = true"), 10, "only the app does"),
        (app("db", "udp", &[&"127.0.0.1:53"], "proxy_protocol = 'v2'"), 4, "for a tcp app"),
        (tcp("proxy_protocol = 'v3'"), 4, "v1"),
    ] {
        node.write("zarpa.toml", manifest);
        node.zctl("check").await.refused(&[&format!("zarpa.toml:{line}"), why]);
    }
}

#[tokio::test]
async fn a_port_has_one_owner_and_keeps_its_app() {
    let (node, at) = (Node::start("--api 127.0.0.1:0").await, loopback());
    let (db, entry) = (|keys| app("db", "http", &[&"127.0.0.1:1"], keys), port(&format!("{at}:7000"), "db"));
    node.apply(&db("")).await;
    node.apply(&format!("name = 'ports'\n{entry}")).await;
    node.try_apply(&format!("project = 'other'\n{}{entry}", db("")), "")
        .await
        .refused(&["overlaps", "default/production"]);
    node.try_apply("", "--prune").await.refused(&["still used by port"]);
    node.try_apply(&db("cors = true"), "").await.refused(&["would not suit", "`cors`"]);

    let exported = node.zctl("export").await.succeeded();
    assert!(exported.contains("[[ports]]"));
    assert_eq!(node.try_apply(&exported, "--json").await.json()["changes"], serde_json::json!([]));

    let developer = format!(
        "--server {} --token {}",
        node.address("api"),
        token(&node, "ci --project shop --role developer").await
    );
    let of_shop = |rest: &str| format!("project = 'shop'\n{}{rest}", app("db", "http", &[&"192.0.2.1:1"], ""));
    let own = of_shop(&port(&format!("{at}:7001"), "db"));
    node.try_apply(&own, &developer).await.refused(&["only an admin"]);
    node.try_apply(&of_shop("[apps.site]\nfiles = '/etc'"), &developer).await.refused(&["only an admin"]);
    node.apply(&(own.clone() + "keep_port = true")).await;
    let moved = own.replace("192.0.2.1", "192.0.2.2") + "keep_port = true";
    node.try_apply(&moved, &developer).await.refused(&["only an admin", "keep_port leads to"]);
    assert_eq!(node.zctl(&format!("ports --json {developer}")).await.json().as_array().unwrap().len(), 1);
}
