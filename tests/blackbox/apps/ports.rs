//! Apps that speak TCP or UDP.

use tokio::net::{TcpStream, UdpSocket};

use super::{Site, said, web};
use crate::support::{Network, PATIENCE, ask, bounce, eventually, loopback, port, speak};

#[tokio::test]
async fn a_connection_wakes_its_app_and_keeps_it_awake() {
    let (site, at) = (Site::with_commands("", &[]).await, loopback());
    let (node, app) =
        (&site.nodes[0], format!("[apps.web]\n{}protocol = 'tcp'\nsleep.after = '200ms'\n", site.command("v1")));
    node.apply(&(app + &port(&format!("{at}:7000"), "web"))).await;
    node.zctl("apps sleep web --stop").await.succeeded();
    let mut open = TcpStream::connect((&*at, 7000)).await.unwrap();
    bounce(&mut open, "GET / HTTP/1.1\r\n\r\n", "HTTP/1.1 200").await;
    node.zctl("apps sleep web").await.refused(&["in use"]);
    drop(open);
    node.runs(&["n1 paused"]).await;
    assert!(speak((&*at, 7000), "GET / HTTP/1.1\r\n\r\n").await.unwrap().contains("v1"));
}

#[tokio::test]
async fn a_datagram_wakes_its_app_and_a_flow_follows_a_deploy() {
    let (site, at) = (Site::with_commands("", &[]).await, loopback());
    let manifest = |say| {
        let keys = site.command(say).replace("env = {", "env = { UDP = 1,");
        format!(
            "[apps.web]\n{keys}protocol = 'udp'\nsleep.after = '200ms'\ntimeouts.stream = '1s'\n{}",
            port(&format!("{at}:7000"), "web")
        )
    };
    let (node, socket) = (&site.nodes[0], UdpSocket::bind("127.0.0.1:0").await.unwrap());
    node.apply(&manifest("v1")).await;
    node.zctl("apps sleep web --stop").await.succeeded();
    socket.connect((&*at, 7000)).await.unwrap();
    let says = async || ask(&socket, "x", PATIENCE).await.remove(0);
    assert_eq!(says().await, "v1");
    let next = manifest("v2");
    tokio::join!(node.apply(&next), eventually(says, |say| say == "v2"));
    node.runs(&["n1 paused"]).await;
}

#[tokio::test]
async fn an_internal_name_leads_to_a_tcp_app_unread() {
    let Some(site) = (if Network::new().is_some() { Site::with_docker("", &[]).await } else { None }) else { return };
    let db = format!("[apps.db]\nimage = '{}'\nprotocol = 'tcp'\n", site.image("db"));
    site.nodes[0].apply(&(db + &web(&format!("image = '{}'", site.image("web"))))).await;
    assert_eq!(said(&site.nodes[0].page("web.test/fetch?db.internal:5432").await), "db");
    site.nodes[0].metric_becomes("zarpa_streams_total", 1).await;
}
