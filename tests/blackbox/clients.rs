//! Clients and servers that others wrote, on both sides of the edge.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::support::Protocol::{H1, H2};
use crate::support::{Node, Origin, assert_contains, python, route, run, soon};

/// Starts a script as a server. It prints its port.
async fn python_server(script: &str) -> (Child, String) {
    let mut server =
        python(script).arg("serve").stdout(Stdio::piped()).spawn().expect("`make test` installs Python's clients");
    let port = soon("the server's port", BufReader::new(server.stdout.take().unwrap()).lines().next_line()).await;
    (server, port.unwrap().expect("the server to start"))
}

/// A node with `app` as `web`, over plain HTTP at 127.0.0.1 and over TLS at localhost.
async fn node_for(app: &str) -> Node {
    let node = Node::serving(
        &[app, &route("127.0.0.1", "app = 'web'"), &route("localhost", "app = 'web'\ntls = 'auto'")].concat(),
    )
    .await;
    node.write("ca.pem", node.ca().await);
    node
}

/// Runs a script's checks through both of a node's ports.
async fn check_with(script: &str, protocol: &str) {
    let (_server, port) = python_server(script).await;
    let node = node_for(&format!("[apps.web]\nupstreams = ['127.0.0.1:{port}']\nprotocol = '{protocol}'\n")).await;
    let plain = run(python(script).args(["check", &node.address("http").to_string()])).await;
    let secure = format!("localhost:{}", node.address("https").port());
    let secure = run(python(script).args(["check", &secure]).arg(node.path("ca.pem"))).await;
    assert_eq!([plain.succeeded(), secure.succeeded()], ["passed\n"; 2]);
    node.metric_becomes("zarpa_requests_in_flight", 0).await;
}

#[tokio::test]
async fn grpcio_works_as_without_a_proxy() {
    check_with("grpc_peer.py", "h2c").await;
}

#[tokio::test]
async fn websockets_works() {
    check_with("websocket_peer.py", "http").await;
}

#[tokio::test]
async fn curl_nghttp_and_aioquic_upload_and_download_in_every_version() {
    for protocol in [H1, H2] {
        let origin = Origin::start(protocol).await.serving(|mut side| async move {
            let body = side.reader.rest().await.unwrap();
            side.reply(200, &body).await;
        });
        let node = node_for(&origin.app("web")).await;
        let body = "0123456789".repeat(300_000);
        node.write("body", &body);
        let plain = format!("http://{}/", node.address("http"));
        let secure = format!("https://localhost:{}/", node.address("https").port());
        let client = async |program, arguments: &str| {
            run(Command::new(program).current_dir(node.path(".")).args(arguments.split(' '))).await.succeeded()
        };

        for (flag, url, version) in [
            ("--http1.0", &plain, "1.1"),
            ("--http1.1", &plain, "1.1"),
            ("--http2", &plain, "1.1"),
            ("--http2-prior-knowledge", &plain, "2"),
            ("--http1.0", &secure, "1.1"),
            ("--http1.1", &secure, "1.1"),
            ("--http2", &secure, "2"),
        ] {
            let said = client(
                "curl",
                &format!("-sS --noproxy * --cacert ca.pem {flag} --data-binary @body -w %{{http_version}} {url}"),
            )
            .await;
            assert!(said.strip_suffix(version) == Some(&body), "curl {flag} {url} gave {} bytes", said.len());
        }
        let port = node.address("https").port().to_string();
        assert_eq!(run(python("http3_peer.py").arg(port).arg(node.path("ca.pem"))).await.succeeded(), "passed\n");
        for url in [&plain, &secure] {
            assert!(client("nghttp", &format!("--data body {url}")).await == body, "nghttp {url}");
            assert_contains(
                &client("nghttp", &format!("-nv {url}")).await,
                "SETTINGS_MAX_CONCURRENT_STREAMS(0x03):128",
            );
        }
    }
}
