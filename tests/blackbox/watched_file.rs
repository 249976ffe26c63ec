//! `serve --file`.

use std::fs;
use std::io::Write;
use std::time::Duration;

use crate::support::{Node, eventually, route};

fn manifest(version: &str) -> String {
    ["a.test", "b.test"].map(|host| route(host, &format!("respond = '{version}'"))).concat()
}

async fn watching(flags: &str) -> Node {
    let mut node = Node::new(&format!("--file zarpa.toml {flags}"));
    node.write("zarpa.toml", manifest("first"));
    node.launch().await;
    assert_eq!(node.get("a.test").await.body, "first", "the file is served by the time that status answers");
    node
}

async fn comes_to_serve(node: &Node, version: &str) {
    eventually(async || node.get("b.test").await.body, |body| body == version).await;
}

#[tokio::test]
async fn the_file_is_followed_however_it_is_replaced() {
    let node = watching("").await;
    node.write("zarpa.toml", manifest("rewritten"));
    comes_to_serve(&node, "rewritten").await;

    node.write("draft", manifest("renamed"));
    fs::rename(node.path("draft"), node.path("zarpa.toml")).unwrap();
    comes_to_serve(&node, "renamed").await;

    for version in ["linked", "relinked"] {
        node.write(version, manifest(version));
        std::os::unix::fs::symlink(version, node.path("link")).unwrap();
        fs::rename(node.path("link"), node.path("zarpa.toml")).unwrap();
        comes_to_serve(&node, version).await;
    }
}

#[tokio::test]
async fn a_wrong_empty_or_missing_file_leaves_the_old_routes() {
    let mut node = watching("--prune").await;
    let whole = manifest("second");
    for (content, complaint) in [(&whole[..whole.len() - 4], "zarpa.toml:10:"), ("", "declares nothing")] {
        node.write("zarpa.toml", content);
        node.logs(complaint).await;
        assert_eq!(node.get("a.test").await.body, "first");
    }
    fs::remove_file(node.path("zarpa.toml")).unwrap();
    node.logs("can't read the manifest").await;

    node.kill();
    node.launch().await;
    assert_eq!(node.get("b.test").await.body, "first");
    node.write("zarpa.toml", whole);
    comes_to_serve(&node, "second").await;
}

#[tokio::test]
async fn a_valid_half_is_not_applied_while_its_writer_has_the_file_open() {
    let node = watching("--prune").await;
    let whole = manifest("second");
    let mut file = fs::File::create(node.path("zarpa.toml")).unwrap();
    file.write_all(&whole.as_bytes()[..whole.len() / 2]).unwrap();
    // The writer's pause is the input: it is several times as long as a file takes to settle.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(node.get("b.test").await.body, "first");
    file.write_all(&whole.as_bytes()[whole.len() / 2..]).unwrap();
    drop(file);
    comes_to_serve(&node, "second").await;
    assert_eq!(node.zctl("status --json").await.json()["revision"], 3);
}

#[tokio::test]
async fn removing_much_needs_prune_here_too() {
    let node = watching("").await;
    node.write("zarpa.toml", route("c.test", "respond = 200"));
    node.logs("add --prune").await;
    assert_eq!((node.get("a.test").await.head.status, node.get("c.test").await.head.status), (200, 404));
}

#[tokio::test]
async fn a_new_node_does_not_start_on_a_wrong_file() {
    let node = Node::new("");
    node.write("zarpa.toml", "[[routs]]\n");
    node.zctl("serve --file zarpa.toml").await.refused(&["zarpa.toml:1:", "did you mean `routes`?"]);
}
