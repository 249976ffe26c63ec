//! The dashboard, in real Chromium.

use super::{PASSWORD, WORKER, user};
use crate::apps::{Site, web};
use crate::support::{Origin, Protocol, browser, route, run};

#[tokio::test]
async fn it_shows_the_cluster_live_behind_a_login_and_text_stays_text() {
    let site = Site::with_commands("", &[WORKER]).await;
    let node = &site.nodes[0];
    let apps = format!("[apps.idle]\n{}sleep = '100ms'\n[apps.odd]\ncommand = ['<img src=x>']\n", site.command("idle"));
    let routes = route("safe.test", "app = 'idle'\ntls = 'internal'");
    assert_eq!(node.try_apply(&(web(&site.command("v1")) + &apps + &routes), "").await.code, Some(1));
    node.zctl("routes add blog.test --to :1 --node n2 --tls off --project blog").await.succeeded();
    let origin = Origin::start(Protocol::H1).await.saying("hi");
    node.zctl(&format!("routes add docs.test --to {} --node n2 --tls off", origin.address)).await.succeeded();
    for _ in 0..10 {
        assert_eq!((node.get("web.test").await.head.status, node.get("blog.test").await.head.status), (200, 502));
    }
    user(node, "root --role admin").await;
    user(node, "ana --project blog --role viewer").await;

    let mut visitor = browser("visitor.py");
    visitor.args([&format!("https://{}/", site.nodes[1].address("api")), PASSWORD, env!("CARGO_BIN_EXE_zctl")]);
    run(visitor.args(["routes", "add", "live.test", "--app", "web", "--data-dir"]).arg(node.path("data")))
        .await
        .succeeded();
}
