//! Losing nodes, in network namespaces, under traffic and writes.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use rustix::process::Signal;

use super::{CONTROL, WORKER};
use crate::support::Protocol::H1;
use crate::support::{Client, Cluster, Node, Origin, SmallDisk, assert_contains, eventually, get, route};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Cut,
}

#[tokio::test]
async fn losing_the_leader_loses_no_write_and_fails_no_request() {
    let Some(mut cluster) = Cluster::in_namespaces(&[CONTROL, CONTROL, WORKER]).await else { return };
    let origin = Origin::bind(&format!("{}:0", cluster.own_address()), H1).await.saying("hi");
    let behind_gateway = origin.app("far") + "node = 'n4'\n" + &route("busy.test/far", "app = 'far'");
    cluster.nodes[3].apply(&(origin.app("web") + &route("busy.test", "app = 'web'") + &behind_gateway)).await;
    let (next, acknowledged) = (Cell::new(0), RefCell::new(Vec::new()));

    for fault in [Fault::Kill, Fault::Freeze, Fault::Cut] {
        let leader = cluster.leader(3).await;
        let (nodes, stop) = (&cluster.nodes, Cell::new(false));
        let others = || (0..4).filter(|&index| index != leader);
        // A node that is cut off is still an edge.
        let traffic = (0..4).filter(|&index| index != leader || matches!(fault, Fault::Cut)).map(async |index| {
            let client = Client::plain(nodes[index].address("http"), H1).await;
            while !stop.get() {
                for path in ["/", "/far"].into_iter().take(if index == leader { 1 } else { 2 }) {
                    assert_eq!(client.fetch(get("busy.test", path)).await.body, "hi", "{fault:?}, at n{}", index + 1);
                }
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
        });
        let writes = others().map(async |index| {
            while !stop.get() {
                let host = format!("site-{}.test", next.replace(next.get() + 1));
                if nodes[index].zctl(&format!("routes add {host} --app web --tls off")).await.code == Some(0) {
                    acknowledged.borrow_mut().push(host);
                }
            }
        });
        let script = async {
            let more_writes = async || {
                let enough = acknowledged.borrow().len() + 12;
                eventually(async || acknowledged.borrow().len(), |&count| count >= enough).await;
            };
            more_writes().await;
            match fault {
                Fault::Kill => nodes[leader].signal(Signal::KILL),
                Fault::Freeze => nodes[leader].signal(Signal::STOP),
                Fault::Cut => cluster.set_cut(leader, true),
            }
            more_writes().await;
            assert_ne!(cluster.leader(3).await, leader);
            if matches!(fault, Fault::Cut) {
                nodes[leader].zctl("routes add lost.test --app web --timeout 1s").await.refused(&["no quorum"]);
            }
            stop.set(true);
        };
        tokio::join!(join_all(traffic), join_all(writes), script);

        match fault {
            Fault::Kill => {
                cluster.nodes[leader].kill();
                cluster.nodes[leader].launch().await;
            }
            Fault::Freeze => cluster.nodes[leader].signal(Signal::CONT),
            Fault::Cut => cluster.set_cut(leader, false),
        }
        cluster.converges(3).await;
    }

    for node in &cluster.nodes {
        for host in acknowledged.clone().into_inner() {
            assert_eq!(node.get(&host).await.body, "hi", "{host}");
        }
        assert_eq!(node.get("lost.test").await.head.status, 404);
    }
}

#[tokio::test]
async fn with_every_control_node_down_a_restarted_worker_serves_and_says_what_it_cannot_do() {
    let Some(mut cluster) = Cluster::in_namespaces(&[CONTROL, CONTROL, WORKER]).await else { return };
    cluster.nodes[0].apply(&route("a.test", "respond = 'kept'\ntls = 'internal'")).await;
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes[3].launch().await;

    let worker = &cluster.nodes[3];
    assert_eq!(worker.secure_client(H1, "a.test").await.fetch(get("a.test", "/")).await.body, "kept");
    assert!(worker.zctl("status --json").await.json()["leader"].is_null());
    let listed = worker.zctl("routes").await;
    assert_contains(&listed.stderr, "stale");
    assert_contains(&listed.succeeded(), "a.test");
    worker.zctl("routes add b.test --to :1").await.refused(&["no quorum"]);

    for index in [1, 2] {
        cluster.nodes[index].launch().await;
    }
    cluster.leader(3).await;
    cluster.nodes[3].zctl("routes add b.test --to 127.0.0.1:1 --node n4").await.succeeded();
}

#[tokio::test]
async fn a_full_disk_refuses_writes_and_loses_nothing() {
    let Some(_root) = Cluster::in_namespaces(&[]).await else { return };
    let mut node = Node::new("");
    let disk = SmallDisk::mount(node.path("data"));
    node.launch().await;
    node.apply(&route("a.test", "respond = 'kept'")).await;

    std::fs::write(disk.0.join("filler"), vec![1; SmallDisk::SIZE]).unwrap_err();
    node.zctl("routes add b.test --to :1").await.refused(&["disk", "full"]);
    node.kill();
    node.launch().await;
    assert_eq!(node.get("a.test").await.body, "kept");

    std::fs::remove_file(disk.0.join("filler")).unwrap();
    eventually(async || node.zctl("routes add b.test --to :1").await, |ran| ran.code == Some(0)).await;
    assert_eq!(node.zctl("status --json").await.json()["routes"], 2);
}

#[tokio::test]
async fn a_leader_that_is_short_of_disk_hands_over() {
    let Some(mut cluster) = Cluster::in_namespaces(&[CONTROL]).await else { return };
    let mut node = cluster.prepare(&format!("--join {}", cluster.token(CONTROL).await));
    let disk = SmallDisk::mount(node.path("data"));
    node.launch().await;
    cluster.nodes.push(node);
    cluster.voters_become(0, 3).await;
    // Of two voters that are level, either may take over.
    loop {
        let leader = cluster.leader(2).await;
        if leader == 2 {
            break;
        }
        cluster.nodes[leader].signal(Signal::TERM);
        cluster.nodes[leader].exited().await;
        cluster.nodes[leader].launch().await;
        cluster.converges(2).await;
    }
    std::fs::write(disk.0.join("filler"), vec![1; SmallDisk::SIZE - (8 << 20)]).unwrap();
    cluster.nodes[2].zctl("routes add a.test --to :1").await.succeeded();
    assert_ne!(cluster.leader(2).await, 2);
}

#[tokio::test]
async fn a_node_whose_disk_fills_up_serves_and_saves_once_it_can() {
    let Some(mut cluster) = Cluster::in_namespaces(&[]).await else { return };
    let mut node = cluster.prepare(&format!("--join {}", cluster.token(CONTROL).await));
    let disk = SmallDisk::mount(node.path("data"));
    node.launch().await;
    std::fs::write(disk.0.join("filler"), vec![1; SmallDisk::SIZE]).unwrap_err();
    let body = "x".repeat(900_000);
    let unsaved = cluster.nodes[0].try_apply(&route("a.test", &format!("respond = '{body}'")), "").await;
    assert_contains(&unsaved.stderr, "served but not saved");
    assert_eq!((unsaved.code, node.get("a.test").await.body.len()), (Some(3), body.len()));
    node.logs("will keep trying").await;

    std::fs::remove_file(disk.0.join("filler")).unwrap();
    eventually(async || cluster.listing(0).await, |nodes| nodes[1]["refusals"] == serde_json::json!([])).await;
    cluster.join(CONTROL).await;
    cluster.voters_become(0, 3).await;
    cluster.nodes.iter_mut().chain([&mut node]).for_each(Node::kill);
    node.launch().await;
    assert_eq!(node.get("a.test").await.body.len(), body.len());
}

#[tokio::test]
async fn a_control_node_with_a_damaged_store_goes_on_serving() {
    let mut cluster = Cluster::start("", &[CONTROL, CONTROL]).await;
    cluster.nodes[0].apply(&route("a.test", "respond = 'old'")).await;
    let node = &mut cluster.nodes[2];
    node.kill();
    node.write("data/control.redb", [7; 5000]);
    node.launch().await;
    assert_eq!(node.get("a.test").await.body, "old");
    assert_contains(&node.zctl("status").await.succeeded(), "serves without a vote");
    node.apply(&route("a.test", "respond = 'new'")).await;
    assert_eq!(node.get("a.test").await.body, "new");
    assert_contains(&node.zctl("nodes").await.succeeded(), "serves without a vote");
    cluster.nodes[0].zctl("nodes rm n2").await.refused(&["would lose the quorum"]);
}
