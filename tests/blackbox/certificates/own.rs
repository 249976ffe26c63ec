//! Users' own certificates, and the keys of session tickets.

use crate::support::Protocol::H1;
use crate::support::{Authority, Client, Cluster, Node, assert_contains, eventually, route};
use crate::tls::s_client;

#[tokio::test]
async fn a_certificate_for_another_name_or_another_time_is_refused() {
    let (node, authority) = (Node::start("").await, Authority::new());
    for (host, pair, cause) in [
        ("a.test", authority.issue("b.test"), "is for b.test, not for a.test"),
        ("x.y.a.test", authority.issue("*.a.test"), "not for x.y.a.test"),
        ("*.a.test", authority.issue("x.a.test"), "not for *.a.test"),
        ("a.test", authority.issue_for("a.test", -100..-10), "expired at"),
        ("a.test", authority.issue_for("a.test", 1000..2000), "not valid until"),
    ] {
        node.write("own.pem", pair.concat());
        node.try_apply(&route(host, "respond = 200\ntls = { cert = 'own.pem' }"), "")
            .await
            .refused(&["zarpa.toml:5:", cause]);
        node.zctl(&format!("routes add {host} --to :1 --cert own.pem")).await.refused(&[cause]);
    }
    node.write("own.pem", authority.issue("a.test").concat());
    node.zctl("routes add a.test --to :1 --cert own.pem").await.succeeded();
    let moved = node.zctl("export").await.succeeded().replace("host = \"a.test\"", "host = \"b.test\"");
    node.try_apply(&moved, "").await.refused(&["not for b.test"]);
    assert_eq!(node.zctl("domains --json").await.json()[0]["issuer"], "Test CA");
}

#[tokio::test]
async fn a_certificate_whose_files_change_under_a_watched_manifest_is_replaced() {
    let (mut node, old, new) = (Node::new("--file zarpa.toml"), Authority::new(), Authority::new());
    node.write("zarpa.toml", route("a.test", "respond = 200\ntls = { cert = 'c.pem', key = 'k.pem' }"));
    ["c.pem", "k.pem"].into_iter().zip(old.issue("a.test")).for_each(|(file, pem)| node.write(file, pem));
    node.launch().await;
    let is_from = async |authority: &Authority| {
        Client::secure(node.address("https"), H1, "a.test", &authority.pem()).await.is_ok()
    };

    let [certificate, key] = new.issue("a.test");
    node.write("c.pem", certificate);
    node.logs("does not match").await;
    assert!(is_from(&old).await);
    node.write("k.pem", key);
    eventually(async || is_from(&new).await, |is_new| *is_new).await;
}

#[tokio::test]
async fn a_session_resumes_on_another_node_until_its_key_is_rotated_out() {
    for (flags, rotates) in [("", false), ("--ticket-key-rotation 1s", true)] {
        let cluster = Cluster::start(flags, &["--role worker"]).await;
        let [first, second] = &cluster.nodes[..] else { unreachable!() };
        first.apply(&route("a.test", "respond = 'hello'\ntls = 'internal'")).await;
        let session = first.path("session").display().to_string();
        for version in ["-tls1_3", "-tls1_2"] {
            let begin = async || s_client(first, &["-servername", "a.test", version, "-sess_out", &session]).await;
            let resume = async || s_client(second, &["-servername", "a.test", version, "-sess_in", &session]).await;
            assert_contains(&begin().await, "New, ");
            if rotates {
                eventually(resume, |said| said.contains("New, ")).await;
                eventually(async || (begin().await, resume().await).1, |said| said.contains("Reused, ")).await;
            } else {
                assert_contains(&resume().await, "Reused, ");
            }
        }
    }
}
