//! Changing routes while traffic flows.

use std::cell::Cell;

use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;

use crate::support::Protocol::{H1, H2};
use crate::support::{Node, Origin, get, post, route, soon};

async fn websocket_echo() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let app = format!("[apps.ws]\nupstreams = ['{}']\n", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (sink, messages) = tokio_tungstenite::accept_async(stream).await.unwrap().split();
                messages.forward(sink).await
            });
        }
    });
    app
}

#[tokio::test]
async fn a_thousand_changes_under_traffic_fail_nothing_and_are_each_live_at_once() {
    let origins = [Origin::start(H1).await.saying("blue"), Origin::start(H2).await.saying("green")];
    let websocket = websocket_echo().await + &route("ws.test", "app = 'ws'");
    // Each change moves the busy route to another app and removes the one that it had. The
    // WebSockets' own route and app come and go.
    let manifest = |change: usize| {
        [
            origins[change % 2].app(&format!("web-{change}")),
            route("busy.test", &format!("app = 'web-{change}'")),
            route("secure.test", &format!("app = 'web-{change}'\ntls = 'internal'")),
            route(&format!("new-{change}.test"), &format!("respond = '{change}'")),
            if change.is_multiple_of(3) { websocket.clone() } else { String::new() },
        ]
        .concat()
    };
    let node = Node::serving(&manifest(0)).await;
    let mut sockets = Vec::new();
    for _ in 0..4 {
        let stream = TcpStream::connect(node.address("http")).await.unwrap();
        sockets.push(tokio_tungstenite::client_async("ws://ws.test/", stream).await.unwrap().0);
    }

    let (stop, served) = (Cell::new(false), Cell::new(0));
    let traffic = [(H1, false), (H2, false), (H1, true), (H2, true)].map(async |(protocol, tls)| {
        let host = if tls { "secure.test" } else { "busy.test" };
        let client = if tls { node.secure_client(protocol, host).await } else { node.client(protocol).await };
        while !stop.get() {
            for request in [get(host, "/"), post(host, "/")] {
                let reply = client.fetch(request).await;
                assert!(["blue", "green"].contains(&&*reply.body), "{reply:?}");
                served.update(|served| served + 1);
            }
            // Leaves the changes some of the machine.
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    });
    let changes = async {
        let kept_open = node.client(H2).await;
        for change in 1..=1000 {
            node.apply(&manifest(change)).await;
            assert_eq!(node.get(&format!("new-{change}.test")).await.body, change.to_string());
            assert_eq!(kept_open.fetch(get(&format!("new-{}.test", change - 1), "/")).await.head.status, 404);
            assert_eq!(kept_open.fetch(get("busy.test", "/")).await.body, ["blue", "green"][change % 2]);
            for socket in &mut sockets {
                socket.send(Message::text(change.to_string())).await.unwrap();
                assert_eq!(soon("the echo", socket.next()).await.unwrap().unwrap(), Message::text(change.to_string()));
            }
        }
        stop.set(true);
    };
    tokio::join!(join_all(traffic), changes);
    assert!(served.get() > 1000, "only {} requests were made", served.get());
    assert_eq!(node.zctl("status --json").await.json()["revision"], 1002);
}

#[tokio::test]
async fn a_manifest_larger_than_one_message_is_applied_listed_and_exported() {
    const ROUTES: usize = 6000;
    let body = "x".repeat(1000);
    let manifest: String =
        (0..ROUTES).map(|site| route(&format!("site-{site}.test"), &format!("respond = '{body}'"))).collect();
    let node = Node::serving(&manifest).await;
    assert_eq!(node.get("site-5999.test").await.body, body);
    assert_eq!(node.zctl("routes --json").await.json().as_array().unwrap().len(), ROUTES);
    assert_eq!(node.zctl("export").await.succeeded().matches("[[routes]]").count(), ROUTES);
}
