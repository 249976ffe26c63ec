//! What takes an admin of the cluster, and the addresses that a project is kept from.

use std::net::Ipv4Addr;
use std::sync::Arc;

use super::holder;
use crate::support::Protocol::H1;
use crate::support::{Cluster, Network, Node, Origin, assert_contains, eventually, name_server, route};

fn app(upstream: &str) -> String {
    format!("project = 'shop'\n[apps.web]\nupstreams = ['{upstream}']\n{}", route("web.test", "app = 'web'"))
}

#[tokio::test]
async fn a_member_is_refused_what_reaches_past_the_project_but_may_route_to_its_apps() {
    let (cluster, origin) = (Cluster::start("", &[]).await, Origin::start(H1).await.saying("hi"));
    let (node, member) = (&cluster.nodes[0], holder(&cluster.nodes[0], "ci --project shop --role owner").await);
    node.apply("project = 'blog'\n[apps.db]\nupstreams = ['10.9.9.9:5432']").await;
    // Nothing is sent to any of these, not even if the guard fails: they are dry runs.
    for (upstream, why) in [
        ("127.0.0.1:80", "loopback"),
        ("[::ffff:127.0.0.1]:80", "loopback"),
        ("0.0.0.0:80", "loopback"),
        ("localhost:80", "loopback"),
        ("169.254.0.9:80", "link-local"),
        ("10.207.0.1:80", "on the mesh"),
        ("10.208.0.2:80", "container"),
        ("10.9.9.9:5432", "another project's"),
        ("unix:/run/a.sock", "sockets"),
    ] {
        member.try_apply(&app(upstream), "--dry-run").await.refused(&[why, "admin of the cluster"]);
    }
    for keys in [
        "[apps.x]\ncommand = ['true']".to_owned(),
        route("*", "respond = { body = '' }"),
        "[apps.x]\nupstreams = ['192.0.2.1:1']\nprotocol = 'tcp'\n[[ports]]\nlisten = '127.0.0.1:19999'\napp = 'x'"
            .to_owned(),
        route("a.test", "respond = { body = '' }\nallow = ['http://127.0.0.1:1/list']"),
    ] {
        member.try_apply(&format!("project = 'shop'\n{keys}"), "--dry-run").await.refused(&["admin of the cluster"]);
    }
    member.zctl("alerts channels add c --webhook http://127.0.0.1:1 --project shop").await.refused(&["loopback"]);

    node.apply(&app(&origin.address)).await;
    member.apply(&(app(&origin.address) + &route("more.test", "app = 'web'"))).await;
    member.zctl("routes add third.test --app web --tls off --project shop").await.succeeded();
    assert_eq!([node.get("more.test").await.body, node.get("third.test").await.body], ["hi", "hi"]);
}

#[tokio::test]
async fn a_name_is_judged_by_where_it_leads_and_an_admin_can_allow_a_range() {
    let resolver = name_server(Arc::new(Some(Ipv4Addr::LOCALHOST).into())).await;
    let (cluster, origin) =
        (Cluster::start(&format!("--resolver {resolver}"), &[]).await, Origin::start(H1).await.saying("hi"));
    let (node, member) = (&cluster.nodes[0], holder(&cluster.nodes[0], "ci --project shop").await);
    let manifest = app(&format!("sly.example:{}", origin.port()));
    member.apply(&manifest).await;
    assert_eq!(node.get("web.test").await.refusal(), (502, "destination_ip_prohibited"));
    assert_contains(member.listed("routes").await[0]["upstreams"][0]["reason"].as_str().unwrap(), "loopback");
    // An admin who applies it unchanged has chosen nothing.
    node.apply(&manifest).await;
    assert_eq!((node.get("web.test").await.head.status, origin.connections()), (502, 0));

    node.zctl("projects allow shop 127.0.0.0/24").await.succeeded();
    assert_eq!(node.get("web.test").await.body, "hi");
    node.zctl("projects disallow shop 127.0.0.0/24").await.succeeded();
    assert_eq!(node.get("web.test").await.head.status, 502);
}

#[tokio::test]
async fn a_name_does_not_lead_to_another_projects_upstream() {
    let Some(mut network) = Network::new() else { return };
    let ((namespace, api), ip) = (network.add_host(), "10.9.9.9");
    namespace.run(&format!("ip address add {ip}/32 dev lo")).unwrap();
    let (origin, mut node) = (Origin::within(&namespace.name, ip).saying("hi"), Node::new(""));
    node.namespace = Some(namespace.name.clone());
    node.write("hosts", format!("{ip} sly.example\n"));
    node.write("own-hosts", "mount --bind hosts /etc/hosts && exec \"$@\"");
    node.launcher = "unshare --mount sh own-hosts".to_owned();
    node.flags = vec!["--api".into(), format!("{api}:17443"), "--threads".into(), "1".into()];
    node.launch().await;
    let member = holder(&node, "ci --project shop").await;
    member.apply(&app(&format!("sly.example:{}", origin.port()))).await;
    assert_eq!(node.get("web.test").await.body, "hi");

    node.apply(&format!("project = 'blog'\n{}", origin.app("db"))).await;
    assert_contains(member.listed("routes").await[0]["upstreams"][0]["reason"].as_str().unwrap(), "another project's");
    // These would keep the first request's connection in use.
    eventually(async || node.get("web.test").await.head.status, |status| *status == 502).await;
}

#[tokio::test]
async fn a_members_list_and_webhook_are_judged_each_time_they_are_dialled() {
    let (cluster, origin) =
        (Cluster::start("--list-refresh 100ms", &[]).await, Origin::start(H1).await.saying("127.0.0.1"));
    let (node, member) = (&cluster.nodes[0], holder(&cluster.nodes[0], "ci --project shop --role admin").await);
    node.zctl("projects allow shop 127.0.0.1").await.succeeded();
    let guarded = route("a.test", &format!("respond = {{ body = 'in' }}\nallow = ['http://{}/list']", origin.address));
    member.apply(&format!("project = 'shop'\n{guarded}")).await;
    member.zctl(&format!("alerts channels add c --webhook http://{} --project shop", origin.address)).await.succeeded();
    member.zctl("alerts channels test c --project shop").await.succeeded();
    eventually(async || node.get("a.test").await.body, |body| body == "in").await;

    node.zctl("projects disallow shop 127.0.0.1").await.succeeded();
    member.zctl("alerts channels test c --project shop").await.refused(&["loopback"]);
    node.logs("is a loopback address").await;
}

#[tokio::test]
async fn a_worker_may_name_its_own_unix_sockets_and_no_other_nodes() {
    let cluster = Cluster::start("", &[super::WORKER]).await;
    let add =
        async |node| cluster.nodes[1].zctl(&format!("routes add a.test --to unix:/run/a.sock --node {node}")).await;
    add("n1").await.refused(&["take an admin"]);
    add("n2").await.succeeded();
}
