//! Containers that somebody else started get routes from their labels.

use std::process::Command;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::{docker, engine, images, said, web};
use crate::support::images::Images;
use crate::support::{Node, assert_contains, eventually, skip};

/// A node with a name of its own, so that no other test's node takes up its containers.
struct Host {
    node: Node,
    images: Images,
}

impl Host {
    async fn start(engine: &str) -> Option<Self> {
        Self::with_flags(&format!("--docker {engine} --stale-for 2s")).await
    }

    async fn with_flags(flags: &str) -> Option<Self> {
        let images = images()?;
        Some(Self { node: Node::start(&format!("--name {} {flags}", images.name)).await, images })
    }

    /// `how` is `run -d` or `create`, with any flags. Returns its id.
    fn container(&self, how: &str, say: &str, labels: &str) -> String {
        let (name, image) = (&self.images.name, self.images.make(say, &format!("SAY={say}")).unwrap());
        let labels: Vec<_> = labels.split(' ').map(|label| format!("--label zarpa.{label}")).collect();
        docker(&format!(
            "{how} --init --name {name}-{say} --label zarpa.node={name} --label zarpa.tls=off {} {image}",
            labels.join(" ")
        ))
    }

    async fn answers(&self, place: &str, status: u16) -> String {
        said(&eventually(async || self.node.get(place).await, |reply| reply.head.status == status).await.body)
    }

    async fn complains(&self, part: &str) {
        eventually(async || self.node.zctl("apps").await.stderr, |said| said.contains(part)).await;
    }
}

#[tokio::test]
async fn labels_make_routes_which_go_stale_and_then_go() {
    // A request that is sent as the container dies waits 3 s to connect. The route must be stale for longer.
    let Some(host) = Host::with_flags(&format!("--docker {} --stale-for 10s", engine())).await else { return };
    let id = host.container(
        "run -d",
        "shop",
        "host=a.test,B.test path=/shop project=shop environment=staging app=front port=8080",
    );
    host.container("run -d", "bad", "host=c.test prot=80");
    assert_eq!([host.answers("a.test/shop", 200).await, host.answers("b.test/shop", 200).await], ["shop", "shop"]);
    host.complains("did you mean zarpa.port?").await;
    assert_eq!([host.node.get("a.test").await.head.status, host.node.get("c.test").await.head.status], [404, 404]);
    host.node.zctl("apps sleep front --project shop --environment staging").await.refused(&["zarpa.sleep"]);

    docker(&format!("kill {id}"));
    host.answers("a.test/shop", 503).await;
    host.answers("a.test/shop", 404).await;
    docker(&format!("start {id}"));
    host.answers("a.test/shop", 200).await;
}

#[tokio::test]
async fn a_manifest_routes_to_a_discovered_app_and_its_label_lets_it_sleep() {
    let Some(mut host) = Host::start(&engine()).await else { return };
    host.node.apply(&web("discovered = true")).await;
    assert_eq!(host.node.get("web.test").await.head.status, 503);
    let id = host.container("run -d", "web", "app=web sleep=200ms");
    let state = async || docker(&format!("inspect --format {{{{.State.Status}}}} {id}"));
    for _ in 0..2 {
        assert_eq!(host.answers("web.test", 200).await, "web");
        eventually(&state, |state| state == "paused").await;
    }
    host.node.stop();
    assert_eq!(state().await, "running");
}

#[tokio::test]
async fn of_two_claims_to_a_route_the_working_one_stays_and_the_conflict_is_named() {
    let Some(host) = Host::start(&engine()).await else { return };
    let first = host.container("run -d", "first", "host=web.test app=first");
    host.answers("web.test", 200).await;
    host.container("run -d", "second", "host=web.test app=second");
    host.complains("conflict: route web.test/ already goes to app first").await;
    assert_contains(&host.node.zctl("events").await.succeeded(), "container.refused");
    assert_eq!(host.node.says().await, "first");
    docker(&format!("rm -f {first}"));
    eventually(async || said(&host.node.get("web.test").await.body), |it| it == "second").await;
}

#[tokio::test]
async fn of_two_networks_the_reachable_one_is_used_every_time() {
    let Some(host) = Host::start(&engine()).await else { return };
    let networks = ["a", "b"].map(|letter| format!("{}{letter}", host.images.name));
    for name in &networks {
        docker(&format!(
            "network create --label test={} -o com.docker.network.bridge.name={name} {name}",
            host.images.name
        ));
    }
    for (unreachable, say) in networks.iter().zip(["one", "two"]) {
        let id = host.container(&format!("create --network {}", networks[0]), say, &format!("host={say}.test"));
        docker(&format!("network connect {} {id}", networks[1]));
        // The bridge drops whatever it is given.
        let set = |state| Command::new("ip").args(["link", "set", unreachable, "arp", state]).output().unwrap();
        let cut = set("off");
        if !cut.status.success() {
            return skip("root", String::from_utf8_lossy(&cut.stderr));
        }
        docker(&format!("start {id}"));
        host.answers(&format!("{say}.test"), 200).await;
        for _ in 0..20 {
            assert_eq!(said(&host.node.page(&format!("{say}.test")).await), say);
        }
        let lost = docker(&format!("inspect --format {{{{.NetworkSettings.Networks.{unreachable}.IPAddress}}}} {id}"));
        let listed = host.node.zctl("ps --json").await.succeeded();
        assert!(!lost.is_empty() && !listed.contains(&format!("\"{lost}:")), "{lost} is in {listed}");
        docker(&format!("rm -f {id}"));
        set("on");
    }
}

/// Passes connections on to the engine. They all end when it is dropped.
fn relay(path: &std::path::Path) -> JoinSet<()> {
    let _ = std::fs::remove_file(path);
    let (listener, mut task) = (UnixListener::bind(path).unwrap(), JoinSet::new());
    task.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut client, _)) = listener.accept().await {
            let mut engine = UnixStream::connect(engine().trim_start_matches("unix://")).await.unwrap();
            connections.spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut engine).await });
        }
    });
    task
}

#[tokio::test]
async fn known_routes_stay_while_the_engine_is_away_and_across_a_restart_of_the_node() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("docker.sock");
    let first = relay(&socket);
    let Some(mut host) = Host::start(socket.to_str().unwrap()).await else { return };
    host.container("run -d", "web", "host=web.test");
    host.answers("web.test", 200).await;

    drop(first);
    host.node.logs("its containers keep their routes").await;
    let lost = std::time::Instant::now();
    while lost.elapsed().as_secs() < 4 {
        assert_eq!(host.node.says().await, "web");
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    host.container("run -d", "late", "host=late.test");
    host.node.kill();
    host.node.launch().await;
    assert_eq!(host.node.listed("routes").await[0]["host"], "web.test");
    let _second = relay(&socket);
    host.answers("late.test", 200).await;
    assert_eq!(host.answers("web.test", 200).await, "web");
    assert!(!host.node.zctl("events").await.succeeded().contains("remove"));
}

#[tokio::test]
async fn a_discovered_container_is_left_running_when_an_image_takes_its_place() {
    let Some(host) = Host::start(&engine()).await else { return };
    host.node.apply(&web("discovered = true")).await;
    let id = host.container("run -d", "compose", "app=web");
    host.answers("web.test", 200).await;
    host.node.apply(&web(&format!("image = '{}'", host.images.make("own", "SAY=own").unwrap()))).await;
    assert_eq!(host.node.says().await, "own");
    host.node.apply("").await;
    assert_eq!(docker(&format!("inspect --format {{{{.State.Status}}}} {id}")), "running");
}
