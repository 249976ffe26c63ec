//! Internal names, from inside real containers. The name server for all other names is a mock.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use rustix::process::Signal;

use super::{Site, said, web};
use crate::support::{Network, Protocol, assert_contains, eventually, name_server, post, route};

/// Also returns the address that all other names have.
async fn start(joiners: &[&str]) -> Option<(Site, Arc<Mutex<Option<Ipv4Addr>>>)> {
    // What may make a network may also write packet rules.
    Network::new()?;
    let others = Arc::default();
    let flags = format!("--resolver {}", name_server(Arc::clone(&others)).await);
    Some((Site::with_docker(&flags, joiners).await?, others))
}

#[tokio::test]
async fn a_name_balances_over_other_nodes_wakes_its_app_and_outlasts_a_restart() {
    let Some((mut site, _)) = start(&["--no-ingress", "--role worker"]).await else { return };
    for labels in ["n1 part=back", "n2 part=front", "n3 part=back"] {
        site.nodes[0].zctl(&format!("nodes label {labels}")).await.succeeded();
    }
    let api =
        format!("[apps.api]\nimage = '{}'\nreplicas = 2\nsleep = true\nplacement.part = 'back'\n", site.image("api"));
    site.nodes[0].apply(&(api + &web(&format!("image = '{}'\nplacement.part = 'front'", site.image("web"))))).await;

    let (node, mut answers) = (&site.nodes[0], BTreeSet::new());
    let address = node.page("web.test/resolve?api.internal").await;
    assert_eq!(node.page("web.test/resolve?API.production.default.internal").await, address);
    for name in ["api.internal:80", "api.production.default.internal:8080"].repeat(15) {
        answers.insert(node.page(&format!("web.test/fetch?{name}")).await);
    }
    assert_eq!(answers.iter().map(|it| said(it)).collect::<Vec<_>>(), ["api", "api"]);

    node.zctl("apps sleep api --stop").await.succeeded();
    assert_eq!(said(&node.page("web.test/fetch?api.internal:80").await), "api");

    site.nodes[1].kill();
    site.nodes[1].launch().await;
    let fetch = async || site.nodes[0].get(&format!("web.test/fetch?{address}:80")).await.body;
    eventually(fetch, |body| said(body) == "api").await;
    assert_eq!(site.nodes[0].page("web.test/resolve?api.internal").await, address);
}

#[tokio::test]
async fn another_project_or_environment_neither_resolves_nor_reaches_it_and_other_names_work() {
    let Some((site, others)) = start(&[]).await else { return };
    let (node, image) = (&site.nodes[0], site.image("web"));
    node.apply(&format!("[apps.api]\nimage = '{}'\n{}", site.image("api"), web(&format!("image = '{image}'")))).await;
    let address = node.page("web.test/resolve?api.internal").await;
    assert_eq!(said(&node.page(&format!("web.test/fetch?{address}:80")).await), "api");

    for (scope, host) in [("project = 'other'", "other.test"), ("environment = 'staging'", "staging.test")] {
        node.apply(&format!("{scope}\n[apps.web]\nimage = '{image}'\n{}", route(host, "app = 'web'"))).await;
        for name in ["api.internal", "api.production.default.internal", "web.production.default.internal"] {
            let answer = node.page(&format!("{host}/resolve?{name}")).await;
            assert!(answer.contains("failed to lookup"), "{name}: {answer}");
        }
        let answer = node.page(&format!("{host}/fetch?{address}:80")).await;
        assert!(answer.to_lowercase().contains("reset"), "{answer}");
        assert_eq!(node.page(&format!("{host}/fetch?web.internal:80")).await, node.page(host).await);
    }

    // An instance's own address is out of another network's reach too.
    let instance = node.listed("ps api").await[0]["address"].as_str().unwrap().to_owned();
    assert_eq!(said(&node.page(&format!("web.test/fetch?{instance}")).await), "api");
    assert_contains(&node.page(&format!("other.test/fetch?{instance}")).await, "timed out");

    *others.lock().unwrap() = Some(Ipv4Addr::new(192, 0, 2, 7));
    for name in ["example.test", "db.eu-west-1.compute.internal"] {
        assert_eq!(node.page(&format!("web.test/resolve?{name}")).await, "192.0.2.7");
    }
}

#[tokio::test]
async fn a_request_that_a_drain_waits_for_can_still_call_another_app() {
    let Some((mut site, _)) = start(&[]).await else { return };
    let image = site.image("web");
    let node = &mut site.nodes[0];
    node.apply(&format!("[apps.api]\nimage = '{image}'\n{}", web(&format!("image = '{image}'")))).await;
    node.stop();
    node.flags.retain(|flag| flag != "--drain-timeout" && flag != "1s");
    node.launch().await;
    eventually(async || node.get("web.test/fetch?api.internal:80").await.body, |body| said(body) == "web").await;

    // The app makes its call once it has the whole body.
    let client = node.client(Protocol::H1).await;
    let mut request = client.send(post("web.test", "/fetch?api.internal:80").with("content-length", "1")).await;
    node.metric_becomes("zarpa_requests_in_flight", 1).await;
    node.signal(Signal::TERM);
    eventually(async || node.admin("/readyz").await.body, |body| body == "draining\n").await;
    request.writer.finish("x").await;
    assert_eq!(said(&request.whole_reply().await.body), "web");
}
