//! How changes, keys and requests get from one node to another.

use rustix::process::Signal;
use serde_json::json;

use super::{CONTROL, WORKER};
use crate::support::Protocol::{H1, H2};
use crate::support::{Authority, Client, Cluster, Head, Origin, assert_contains, eventually, get, post, route};

#[tokio::test]
async fn a_change_on_any_node_is_served_by_all_when_it_returns() {
    let cluster = Cluster::start("", &[CONTROL, CONTROL, WORKER]).await;
    for (round, node) in cluster.nodes.iter().cycle().take(12).enumerate() {
        let outcome = node.try_apply(&route("a.test", &format!("respond = '{round}'")), "--json").await.json();
        for (node, reported) in cluster.nodes.iter().zip(outcome["nodes"].as_array().unwrap()) {
            assert_eq!((&reported["revision"], &reported["status"]), (&outcome["revision"], &json!("serving")));
            assert_eq!(node.get("a.test").await.body, round.to_string());
        }
        assert!(outcome["phases_ms"]["commit"].as_f64().unwrap() > 0.0);
    }

    cluster.nodes[3].signal(Signal::STOP);
    let slow = cluster.nodes[1].try_apply(&route("a.test", "respond = 'slow'"), "--timeout 100ms").await;
    assert_eq!(slow.code, Some(3), "{slow:?}");
    assert_contains(
        &cluster.nodes[1].try_apply(&route("a.test", "respond = 'missed'"), "").await.succeeded(),
        "n4: unreachable",
    );
    cluster.nodes[3].signal(Signal::CONT);
    eventually(async || cluster.nodes[3].get("a.test").await.body, |body| body == "missed").await;
}

#[tokio::test]
async fn an_upstream_of_one_node_is_reached_through_its_gateway() {
    let cluster = Cluster::start("", &[WORKER, "--no-ingress"]).await;
    let (mut first, mut home) = (Origin::start(H1).await, Origin::start(H2).await);
    let routes = route("first.test/x", "app = 'first'\nstrip_prefix = true") + &route("home.test", "app = 'home'");
    cluster.nodes[0].apply(&[first.app("first"), home.app("home"), "node = 'n3'\n".to_owned(), routes].concat()).await;

    for (origin, host, target, app, owner) in
        [(&mut first, "first.test", "/x/", "first", 0), (&mut home, "home.test", "/", "home", 2)]
    {
        for protocol in [H1, H2] {
            let connection = cluster.nodes[1].client(protocol).await;
            let mut client =
                connection.send(post(host, target).with("zarpa-app", "app/default/production/other")).await;
            client.writer.finish("up").await;
            let mut request = origin.accept().await;
            let seen =
                ["host", "x-forwarded-for", "x-forwarded-proto", "zarpa-app"].map(|name| request.head.field(name));
            assert_eq!((seen, &*request.head.target), ([Some(host), Some("127.0.0.1"), Some("http"), None], "/"));
            assert_eq!(request.reader.rest().await.unwrap(), "up");
            request.reply(200, "down").await;
            assert_eq!(client.whole_reply().await.body, "down");
        }
        let counted = format!("zarpa_requests_total{{project=\"default\",environment=\"production\",app=\"{app}\"");
        cluster.nodes[owner].metric_becomes(&counted, 2).await;
    }

    let upgrade = get("first.test", "/x").with("connection", "upgrade").with("upgrade", "websocket");
    let mut client = cluster.nodes[1].client(H1).await.send(upgrade).await;
    let mut request = first.accept().await;
    request.respond(Head::status(101).with("upgrade", "websocket")).await;
    request.writer.write("frame").await.unwrap();
    assert_eq!(client.response().await.status, 101);
    client.reader.expect("frame").await;
    assert_eq!(cluster.nodes[1].zctl("routes --json").await.json()[1]["upstreams"][0]["node"], "n3");
}

#[tokio::test]
async fn an_app_moves_between_nodes_under_traffic_and_no_request_fails() {
    let (cluster, origin) = (Cluster::start("", &[WORKER, WORKER]).await, Origin::start(H1).await.saying("hi"));
    let manifest = |round: usize| {
        let app = format!("web-{}", round / 2);
        format!("{}node = 'n{}'\n{}", origin.app(&app), round % 3 + 1, route("a.test", &format!("app = '{app}'")))
    };
    cluster.nodes[0].apply(&manifest(0)).await;
    let done = std::cell::Cell::new(false);
    let traffic = cluster.nodes.iter().map(async |node| {
        let client = node.client(H1).await;
        while !done.get() {
            assert_eq!(client.fetch(get("a.test", "/")).await.body, "hi");
        }
    });
    let moves = async {
        for round in 1..20 {
            cluster.nodes[0].apply(&manifest(round)).await;
        }
        done.set(true);
    };
    tokio::join!(futures_util::future::join_all(traffic), moves);
}

#[tokio::test]
async fn a_node_that_refuses_an_object_keeps_its_last_good_form_until_the_cause_is_gone() {
    let (mut cluster, authority) = (Cluster::start("", &[]).await, Authority::new());
    let mut bare = cluster.prepare(&format!("--join {}", cluster.token(WORKER).await));
    bare.environment = vec![("SSL_CERT_FILE", bare.path("roots.pem")), ("SSL_CERT_DIR", bare.path("none"))];
    bare.launch().await;
    let old = Origin::start(H1).await.saying("old");
    let new = Origin::secure(H1, &authority.issue("127.0.0.1").concat()).await.saying("new");
    let routes = |other: &str| "node = 'n2'\n".to_owned() + &route("a.test", "app = 'web'") + &route("b.test", other);
    bare.apply(&(old.app("web") + &routes("respond = '1'"))).await;

    let secure = format!("[apps.web]\nupstreams = ['https://{}']\n", new.address);
    let refused = bare.try_apply(&(secure + &routes("respond = '2'")), "").await;
    assert_eq!(refused.code, Some(3), "{refused:?}");
    assert_contains(&refused.stderr, "node n2 does not serve all of it: app web: this system has no root certificates");
    assert_eq!([bare.get("a.test").await.body, bare.get("b.test").await.body], ["old", "2"]);
    bare.zctl("routes add unrelated.test --to :1").await.succeeded();
    assert_contains(&bare.zctl("nodes --json").await.succeeded(), "no root certificates");

    bare.write("roots.pem", authority.pem());
    eventually(async || bare.get("a.test").await.body, |body| body == "new").await;
    eventually(async || cluster.listing(0).await, |nodes| nodes[1]["refusals"] == json!([])).await;
}

#[tokio::test]
async fn binding_an_app_to_a_node_that_cannot_be_reached_is_inconclusive() {
    let mut cluster = Cluster::start("", &[WORKER]).await;
    cluster.nodes[1].kill();
    let ran = cluster.nodes[0].zctl("routes add a.test --to :1 --node n2 --timeout 600ms --json").await;
    assert_contains(&ran.stdout, "\"verdict\": \"inconclusive\"");
    ran.refused(&["nothing was stored"]);
    assert_eq!(cluster.nodes[0].zctl("routes --json").await.json(), json!([]));

    let [first, second] = &mut cluster.nodes[..] else { unreachable!() };
    tokio::join!(first.zctl("routes add a.test --to :1 --node n2 --timeout 1m"), second.launch()).0.succeeded();
}

#[tokio::test]
async fn keys_are_sealed_in_the_store_and_reach_only_ingress_nodes() {
    let (cluster, authority) = (Cluster::start("", &[CONTROL, WORKER, "--no-ingress"]).await, Authority::new());
    cluster.nodes[0].write("own.pem", authority.issue("own.test").concat());
    cluster.nodes[0].apply(&route("own.test", "respond = 200\ntls = { cert = 'own.pem' }")).await;
    let holds_key = |index: usize, file: &str| {
        let bytes = std::fs::read(cluster.nodes[index].path("data").join(file)).unwrap();
        bytes.windows(11).any(|window| window == b"PRIVATE KEY")
    };
    for node in &cluster.nodes[..3] {
        Client::secure(node.address("https"), H1, "own.test", &authority.pem()).await.unwrap();
    }
    assert!(holds_key(2, "served.journal"));
    for (index, file) in [(0, "control.redb"), (1, "control.redb"), (3, "served.base"), (3, "served.journal")] {
        assert!(!holds_key(index, file), "n{} has a key in {file}", index + 1);
    }
    let status = cluster.nodes[3].zctl("status --json").await.json();
    assert!(status["listeners"]["http"].is_null() && status["listeners"]["https"].is_null());
    cluster.nodes[3].zctl("routes rm own.test").await.refused(&["may not"]);
}

#[tokio::test]
async fn a_corrupt_file_is_set_aside_and_drift_is_repaired_and_recorded() {
    let (mut cluster, other) = (Cluster::start("", &[WORKER]).await, Cluster::start("", &[WORKER]).await);
    cluster.nodes[0].apply(&route("a.test", "respond = 'ours'")).await;
    other.nodes[0].apply(&route("a.test", "respond = 'theirs'")).await;
    let worker = &mut cluster.nodes[1];

    worker.kill();
    let mut base = std::fs::read(worker.path("data/served.base")).unwrap();
    base[100] ^= 1;
    worker.write("data/served.base", base);
    worker.launch().await;
    assert_eq!(worker.get("a.test").await.body, "ours");
    assert!(worker.path("data/served.base.corrupt").exists());

    // Files that are sound, and of the right revision, but not this cluster's.
    worker.kill();
    for file in ["data/served.base", "data/served.journal"] {
        std::fs::copy(other.nodes[1].path(file), worker.path(file)).unwrap();
    }
    worker.launch().await;
    eventually(async || worker.get("a.test").await.body, |body| body == "ours").await;
    eventually(async || worker.zctl("events").await.succeeded(), |events| events.contains("drift.repaired")).await;
}

#[tokio::test]
async fn a_late_control_node_gets_a_snapshot_and_a_large_change_arrives_whole() {
    let mut cluster = Cluster::start("", &[]).await;
    // Enough entries that the start of the log has been purged.
    for site in 0..140 {
        cluster.nodes[0].zctl(&format!("routes add early-{site}.test --to :1")).await.succeeded();
    }
    cluster.join(CONTROL).await;
    cluster.join(CONTROL).await;
    cluster.voters_become(0, 3).await;
    let body = "x".repeat(1000);
    cluster.nodes[1]
        .apply(
            &(0..5000).map(|site| route(&format!("{site}.test"), &format!("respond = '{body}'"))).collect::<String>(),
        )
        .await;

    let leader = cluster.leader(0).await;
    cluster.nodes[leader].kill();
    let survivor = (leader + 1) % 3;
    eventually(async || cluster.leader(survivor).await, |&now| now != leader).await;
    cluster.nodes[survivor].zctl("routes rm early-0.test").await.succeeded();
    assert_eq!(cluster.nodes[survivor].zctl("status --json").await.json()["routes"], 5139);
    assert_eq!(cluster.nodes[survivor].get("4999.test").await.body, body);
}
