use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zarpa_proto::trust::provider;

use super::app;
use crate::support::Protocol::{H1, H2};
use crate::support::{Authority, Client, Cluster, Echo, Node, Origin, assert_contains, get, route, soon};

#[tokio::test]
async fn the_app_ends_tls_for_its_host_and_the_edge_for_the_others() {
    let authority = Authority::new();
    let origin = Origin::secure(H2, &authority.issue("a.pass.test").concat()).await.saying("inside");
    let manifest = |keys: &str| {
        let passed = route("*.pass.test", &format!("app = 'own'\ntls = 'passthrough'\n{keys}"));
        app("own", "tcp", &[&origin.address], "node = 'n2'")
            + &passed
            + &route("b.pass.test", "respond = 'outside'\ntls = 'internal'")
    };
    let cluster = Cluster::start("", &["--no-ingress"]).await;
    let node = &cluster.nodes[0];
    node.apply(&manifest("")).await;
    let dial = async || Client::secure(node.address("https"), H2, "a.pass.test", &authority.pem()).await;
    assert_eq!(dial().await.unwrap().fetch(get("a.pass.test", "/")).await.body, "inside");
    assert_eq!(node.get("a.pass.test").await.head.status, 308);
    assert_contains(&node.zctl("routes explain https://a.pass.test/x").await.succeeded(), "passthrough");

    let ended_here = node.secure_client(H1, "b.pass.test").await;
    assert_eq!(ended_here.fetch(get("b.pass.test", "/")).await.body, "outside");
    assert_eq!(ended_here.fetch(get("a.pass.test", "/")).await.head.status, 421);
    node.apply(&manifest("deny = '127.0.0.0/8'")).await;
    assert!(dial().await.is_err());
}

#[tokio::test]
async fn a_large_hello_in_delayed_pieces_is_reassembled_before_its_name_is_read() {
    let echo = Echo::start("127.0.0.1:0", "").await;
    let routes =
        route("a.test", "app = 'own'\ntls = 'passthrough'") + &route("b.test", "respond = 'hi'\ntls = 'internal'");
    let node = Node::serving(&(app("own", "tcp", &[&echo.address], "") + &routes)).await;
    for host in ["a.test", "b.test"] {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        config.alpn_protocols = vec![vec![b'x'; 250], vec![b'y'; 250], vec![b'z'; 250], b"h2".into()];
        let mut hello = Vec::new();
        ClientConnection::new(Arc::new(config), host.try_into().unwrap()).unwrap().write_tls(&mut hello).unwrap();
        assert!(hello.len() > 2000);

        let mut stream = TcpStream::connect(node.address("https")).await.unwrap();
        let name = hello.windows(6).position(|part| part == host.as_bytes()).unwrap();
        stream.write_all(&hello[..name + 2]).await.unwrap();
        node.comes_to_rest().await;
        stream.write_all(&hello[name + 2..]).await.unwrap();
        let mut answer = vec![0; if host == "a.test" { hello.len() } else { 6 }];
        soon("an answer", stream.read_exact(&mut answer)).await.unwrap();
        // The app's echo, or the edge's ServerHello.
        assert!(if host == "a.test" { answer == hello } else { (answer[0], answer[5]) == (0x16, 2) });
    }
}
