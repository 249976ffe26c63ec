//! Control nodes that keep no key on disk.

use super::{CONTROL, PASSPHRASE};
use crate::apps::{Site, web};
use crate::support::Protocol::H1;
use crate::support::{Authority, Client, Node, assert_contains, eventually, route};

async fn serves_tls(node: &Node, authority: &Authority) -> bool {
    Client::secure(node.address("https"), H1, "own.test", &authority.pem()).await.is_ok()
}

#[tokio::test]
async fn a_sealed_node_stores_no_key_and_serves_tls_once_a_peer_or_the_passphrase_gives_it_one() {
    let (mut site, authority) = (Site::with_commands("--key-on-disk off", &[CONTROL]).await, Authority::new());
    let ([chain, key], data_key) = (authority.issue("own.test"), site.nodes[0].identity().data_key);
    // With no passphrase, losing the key would be for good.
    assert_eq!(data_key.len(), 32);
    site.nodes[0].feed("secrets passphrase", "short").await.refused(&["from 12 to"]);
    site.nodes[0].feed("secrets passphrase", PASSPHRASE).await.succeeded();
    site.join(CONTROL).await;
    site.voters_become(0, 3).await;
    let node = &site.nodes[0];
    node.write("own.pem", chain + &key);
    node.feed("secrets set word", "s3cr3t").await.succeeded();
    let app = web(&format!("command = ['{}']\nnode = 'n1'\nenv.WORD.secret = 'word'", site.file("server").display()));
    let plain = route("plain.test", "respond = { body = 'hi' }");
    node.apply(&(app + &plain + &route("own.test", "app = 'web'\ntls = { cert = 'own.pem', key = 'own.pem' }"))).await;
    for node in &site.nodes {
        eventually(async || node.identity().data_key, Vec::is_empty).await;
        assert!(serves_tls(node, &authority).await && node.has_stored("own.test").await);
        assert!(!node.has_stored(key.lines().nth(1).unwrap()).await && !node.has_stored("s3cr3t").await);
    }

    site.nodes[2].kill();
    site.nodes[2].launch().await;
    eventually(async || serves_tls(&site.nodes[2], &authority).await, |serves| *serves).await;

    site.nodes.iter_mut().for_each(Node::stop);
    for node in &mut site.nodes {
        node.launch().await;
    }
    let node = &site.nodes[0];
    assert_eq!(
        (node.zctl("status --json").await.json()["sealed"].as_bool(), &*node.get("plain.test").await.body),
        (Some(true), "hi")
    );
    node.logs("its secrets can't be had").await;
    assert!(!serves_tls(node, &authority).await && node.get("web.test").await.head.status >= 500);
    assert_contains(&node.zctl("routes add x.test --to :1").await.stderr, "zctl unseal");
    site.nodes[1].feed("unseal", "not the passphrase").await.refused(&["not the recovery passphrase"]);
    site.nodes[1].feed("unseal", PASSPHRASE).await.succeeded();
    for node in &site.nodes {
        eventually(async || serves_tls(node, &authority).await, |serves| *serves).await;
    }
    eventually(async || node.get("web.test/variable?WORD").await.body, |body| body == "s3cr3t").await;
}

#[tokio::test]
async fn a_node_that_is_told_so_takes_its_keys_off_the_disk_and_a_handover_passes_the_key_on() {
    let mut node = Node::serving(&route("a.test", "respond = { body = 'hi' }\ntls = 'internal'")).await;
    node.feed("secrets passphrase", PASSPHRASE).await.succeeded();
    let has_keys = |node: &Node| {
        memchr::memmem::find(&std::fs::read(node.path("data/served.base")).unwrap(), b"PRIVATE KEY").is_some()
    };
    assert!(has_keys(&node));
    node.stop();
    node.flags = ["--key-on-disk", "off"].map(str::to_owned).into();
    node.launch().await;
    node.logs("no longer on disk").await;
    assert!(!has_keys(&node));
    node.hand_over().await;
    node.secure_client(H1, "a.test").await;
    node.zctl("routes add b.test --to :1").await.succeeded();
}
