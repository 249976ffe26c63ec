//! TLS towards clients and towards upstreams.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::support::Protocol::{H1, H2};
use crate::support::{Authority, Client, Node, Origin, assert_contains, get, route, run, soon};

/// What OpenSSL's client says of a connection that carries one request.
pub(crate) async fn s_client(node: &Node, arguments: &[&str]) -> String {
    let mut command = Command::new("openssl");
    command.current_dir(node.path(".")).args(["s_client", "-ign_eof", "-connect", &node.address("https").to_string()]);
    let pipe = std::process::Stdio::piped;
    let mut child =
        command.args(arguments).stdin(pipe()).stdout(pipe()).stderr(pipe()).kill_on_drop(true).spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(b"GET / HTTP/1.0\r\nHost: a.test\r\n\r\n").await;
    let mut said = String::new();
    soon("openssl", child.stdout.take().unwrap().read_to_string(&mut said)).await.unwrap();
    said
}

#[tokio::test]
async fn tls_1_2_and_1_3_verify_strictly_and_resume() {
    let node = Node::serving(&route("a.test", "respond = 'hello'\ntls = 'internal'")).await;
    node.write("ca.pem", node.ca().await);
    let verified = ["-servername", "a.test", "-CAfile", "ca.pem", "-x509_strict", "-verify_hostname", "a.test"];
    for (flags, version) in
        [(&["-tls1_3"][..], "TLSv1.3"), (&["-tls1_2"], "TLSv1.2"), (&["-tls1_2", "-no_ticket"], "TLSv1.2")]
    {
        let first = s_client(&node, &[&verified[..], flags, &["-sess_out", "session"]].concat()).await;
        ["Verify return code: 0 (ok)", &format!("New, {version}"), "hello"]
            .iter()
            .for_each(|part| assert_contains(&first, part));
        let second = s_client(&node, &[&verified[..], flags, &["-sess_in", "session"]].concat()).await;
        [&format!("Reused, {version}"), "hello"].iter().for_each(|part| assert_contains(&second, part));
    }
}

#[tokio::test]
async fn the_cluster_ca_covers_wildcards_the_catch_all_and_addresses() {
    let respond = "respond = 'hi'\ntls = 'auto'";
    let node = Node::serving(&route("*.a.test", respond)).await;
    assert_eq!(node.secure_client(H2, "x.a.test").await.fetch(get("x.a.test", "/")).await.body, "hi");
    assert!(Client::secure(node.address("https"), H1, "stranger.test", &node.ca().await).await.is_err());
    // A client that names no host still reaches the routes.
    assert_eq!(node.secure_client(H2, "127.0.0.1").await.fetch(get("x.a.test", "/")).await.body, "hi");

    node.apply(&route("*", respond)).await;
    assert_eq!(node.secure_client(H1, "stranger.test").await.fetch(get("stranger.test", "/")).await.body, "hi");
}

#[tokio::test]
async fn a_users_own_certificate_is_served_by_name_and_replaced_live() {
    let node = Node::start("").await;
    let manifest = [
        route("*.own.test", "respond = 'own'\ntls = { cert = 'c.pem', key = 'k.pem' }"),
        route("shop.own.test", "respond = 'own'\ntls = 'auto'"),
        route("other.test", "respond = 'other'\ntls = 'auto'"),
    ];
    let mut open = Vec::new();
    for authority in [Authority::new(), Authority::new()] {
        let [certificate, key] = authority.issue("*.own.test");
        node.write("c.pem", certificate.replace('\n', "\r\n"));
        node.write("k.pem", key);
        node.apply(&manifest.concat()).await;
        for name in ["x.own.test", "shop.own.test"] {
            open.push(Client::secure(node.address("https"), H2, name, &authority.pem()).await.unwrap());
        }
    }
    for client in open {
        assert_eq!(client.fetch(get("x.own.test", "/")).await.body, "own");
    }
    node.secure_client(H1, "other.test").await;
}

#[tokio::test]
async fn keys_as_openssl_writes_them_are_accepted() {
    let node = Node::start("").await;
    let openssl = async |arguments: &str| {
        run(Command::new("openssl").current_dir(node.path(".")).args(arguments.split(' '))).await.succeeded()
    };
    for make_key in
        ["genrsa -traditional -out k.pem 2048", "genrsa -out k.pem 2048", "ecparam -genkey -name prime256v1 -out k.pem"]
    {
        openssl(make_key).await;
        openssl("req -x509 -key k.pem -subj /CN=a.test -addext subjectAltName=DNS:a.test -out c.pem").await;
        node.apply(&route("a.test", "respond = 'hello'\ntls = { cert = 'c.pem', key = 'k.pem' }")).await;
        assert_contains(
            &s_client(&node, &["-servername", "a.test", "-CAfile", "c.pem"]).await,
            "Verify return code: 0 (ok)",
        );
    }
    openssl("genrsa -aes128 -passout pass:secret -out k.pem 2048").await;
    node.zctl("check -f zarpa.toml").await.refused(&["k.pem", "encrypted"]);
}

#[tokio::test]
async fn a_wrong_key_gets_one_clear_line() {
    let (node, authority) = (Node::start("").await, Authority::new());
    node.write("c.pem", &authority.issue("a.test")[0]);
    node.write("other.pem", &authority.issue("a.test")[1]);
    node.write("junk.pem", "not a key");
    for (key, cause) in
        [("other.pem", "does not match"), ("junk.pem", "no private key"), ("absent.pem", "can't be read")]
    {
        let manifest = route("a.test", &format!("respond = 200\ntls = {{ cert = 'c.pem', key = '{key}' }}"));
        node.try_apply(&manifest, "").await.refused(&["zarpa.toml:5:", key, cause]);
        node.zctl(&format!("routes add a.test --to :1 --cert c.pem --key {key}")).await.refused(&[key, cause]);
    }
}

#[tokio::test]
async fn an_https_upstream_is_verified() {
    let (node, authority) = (Node::start("").await, Authority::new());
    node.write("ca.pem", authority.pem());
    node.write("other.pem", Authority::new().pem());
    for protocol in [H1, H2] {
        let origin = Origin::secure(protocol, &authority.issue("web.internal").concat()).await.saying("hi");
        for (tls, answer) in [
            ("{ ca = 'ca.pem', server_name = 'web.internal' }", (200, "")),
            ("{ ca = 'ca.pem' }", (502, "tls_certificate_error")),
            ("{ ca = 'other.pem', server_name = 'web.internal' }", (502, "tls_certificate_error")),
            ("{ server_name = 'web.internal' }", (502, "tls_certificate_error")),
        ] {
            let app = format!("[apps.web]\nupstreams = ['{}']\nprotocol = 'https'\ntls = {tls}\n", origin.address);
            node.apply(&(app + &route("a.test", "app = 'web'"))).await;
            assert_eq!(node.get("a.test").await.refusal(), answer, "{tls}");
        }
    }
}
