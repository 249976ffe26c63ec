//! Where customer domains and the names under the cluster domain lead. These need no CA.

use serde_json::json;

use crate::support::Protocol::H1;
use crate::support::{Authority, Cluster, Node, Origin, assert_contains, get, rest, route, token};

/// The body, or else the status.
async fn fetch(node: &Node, place: &str) -> String {
    let (host, path) = place.split_once('/').unwrap_or((place, ""));
    let reply = node.secure_client(H1, host).await.fetch(get(host, &format!("/{path}"))).await;
    if reply.head.status == 200 { reply.body } else { reply.head.status.to_string() }
}

async fn apps(names: &[&'static str]) -> String {
    let mut apps = String::new();
    for name in names {
        apps += &Origin::start(H1).await.saying(name).app(name);
    }
    apps
}

fn secure(place: &str, keys: &str) -> String {
    route(place, &format!("{keys}\ntls = 'auto'"))
}

#[tokio::test]
async fn a_domain_follows_another_host_through_its_changes_and_its_rules() {
    let apps = apps(&["web", "api"]).await;
    let base = apps.clone() + &secure("shop.test", "app = 'web'") + &secure("shop.test/admin", "respond = 403");
    let node = Node::serving(&base).await;
    assert_eq!(node.zctl("domains add c.test --like SHOP.test").await.stderr, "");
    assert_eq!([fetch(&node, "c.test").await, fetch(&node, "c.test/api").await], ["web", "web"]);
    for (path, status) in [("admin", "403"), ("x/../admin", "403"), ("x/..%2Fadmin", "400")] {
        assert_eq!(fetch(&node, &format!("c.test/{path}")).await, status);
    }
    assert_eq!(node.get("c.test").await.head.status, 308);
    node.apply(&(base + &secure("shop.test/api", "app = 'api'"))).await;
    assert_eq!(fetch(&node, "c.test/api").await, "api");

    assert_contains(
        &node.zctl("domains add d.test --app web").await.stderr,
        "shop.test keeps /admin from it: `--like shop.test`",
    );
    assert_contains(&node.zctl("domains add d.test --app api").await.stderr, "lets only /api reach it");
    node.zctl("domains add e.test --like c.test").await.refused(&["no routes of its own"]);
    node.zctl("domains add shop.test --app web").await.refused(&["belongs to the manifest"]);
    node.try_apply(&apps, "--prune").await.refused(&["c.test still follows it"]);
    let exported = node.zctl("export").await.succeeded();
    assert_eq!(node.try_apply(&exported, "--json").await.json()["changes"], json!([]));
}

#[tokio::test]
async fn domains_are_moved_together_and_the_move_can_be_reverted() {
    let node = Node::serving(&(apps(&["old", "new"]).await + &secure("shop.test", "app = 'new'"))).await;
    node.zctl("domains add a.test b.test c.test --app old").await.succeeded();
    node.zctl("domains move a.test absent.test --app new").await.refused(&["no domain absent.test"]);
    node.zctl("domains move a.test --like shop.test").await.succeeded();
    let moved = node.zctl("domains move --from-app old --app new --json").await.json();
    assert_eq!((moved["changes"].as_array().unwrap().len(), &*fetch(&node, "c.test").await), (2, "new"));
    node.zctl(&format!("revert {}", moved["revision"])).await.succeeded();
    assert_eq!([fetch(&node, "a.test").await, fetch(&node, "c.test").await], ["new", "old"]);
}

#[tokio::test]
async fn a_backend_manages_its_own_projects_domains_over_rest() {
    let cluster = Cluster::start("", &[]).await;
    let (node, token) = (&cluster.nodes[0], token(&cluster.nodes[0], "saas --project shop").await);
    node.apply(&format!("project = 'shop'\n{}", apps(&["web"]).await)).await;
    node.zctl("routes add other.test --to :1").await.succeeded();
    let hosts: Vec<_> = (0..1500).map(|customer| format!("c{customer}.test")).collect();
    let body = json!({ "hosts": hosts, "app": "web", "project": "shop" }).to_string();
    assert_eq!(rest(node, &token, "POST /v1/domains", &["-d", &body]).await.0, 200);

    let list = async |query: &str| rest(node, &token, &format!("GET /v1/domains?{query}"), &[]).await.1;
    let first = list("status=issued").await;
    let second = list(&format!("page_token={}", first["next_page_token"].as_str().unwrap())).await;
    assert_eq!([&first, &second].map(|page| page["domains"].as_array().unwrap().len()), [1000, 500]);
    assert_eq!(list("status=failed").await["domains"], json!([]));
    let found = list("hosts=C7.test&hosts=other.test&hosts=absent.test").await;
    assert_eq!((found["domains"].as_array().unwrap().len(), &found["domains"][0]["app"]), (1, &json!("web")));

    for (request, status) in [
        ("DELETE /v1/domains?project=shop&hosts=c1.test&hosts=c2.test", 200),
        ("DELETE /v1/domains?project=shop&hosts=other.test", 422),
        ("DELETE /v1/domains?hosts=other.test", 403),
        ("PATCH /v1/acme", 403),
        ("POST /v1/domains/import", 403),
        ("GET /v1/domains?status=fine", 400),
    ] {
        assert_eq!(rest(node, &token, request, &[]).await.0, status, "{request}");
    }
    assert_eq!(node.zctl("status --json").await.json()["routes"], 1499);
}

#[tokio::test]
async fn a_project_cannot_reach_for_anothers_certificate_or_the_apis_name() {
    let cluster = Cluster::start("", &[]).await;
    let node = &cluster.nodes[0];
    node.write("own.pem", Authority::new().issue("*.shop.test").concat());
    node.zctl("routes add www.shop.test --to :1 --cert own.pem").await.succeeded();
    node.zctl(
        "acme set --email a@shop.test --directory https://127.0.0.1:1/ --resolver 127.0.0.1:1 --api-name api.example",
    )
    .await
    .succeeded();
    let stored = node.zctl("export").await.succeeded().lines().find(|line| line.contains("stored")).unwrap().to_owned();
    let as_other =
        format!("--server {} --token {} --project other", node.address("api"), token(node, "t --project other").await);
    for (manifest, cause) in [
        (route("login.shop.test", &format!("respond = 200\n{stored}")), "no such certificate"),
        (route("*.shop.test", "respond = 200\nshared = true"), "only an admin of the cluster may share"),
        (route("api.example", "respond = 200"), "the API's name"),
    ] {
        node.try_apply(&manifest, &as_other).await.refused(&[cause]);
    }
    node.zctl(&format!("domains check a.example --http-port 22 {as_other}")).await.refused(&["ports 80 and 443 only"]);
}

#[tokio::test]
async fn each_app_has_a_name_under_the_cluster_domain_that_keeps_to_its_rules() {
    let apps = apps(&["web", "api", "db"]).await + "private = true\n";
    let node = Node::serving(&apps).await;
    node.zctl("domains cluster apps.test").await.succeeded();
    let at = async |app: &str, path: &str| fetch(&node, &format!("{app}-production-default.apps.test/{path}")).await;
    assert_eq!([at("web", "admin").await, at("api", "").await], ["web", "api"]);
    assert_eq!(node.get("db-production-default.apps.test").await.head.status, 404);

    let rules = secure("shop.test", "app = 'web'")
        + &secure("shop.test/admin", "respond = 403")
        + &secure("shop.test/api", "app = 'api'");
    let ruled = node.try_apply(&(apps + &rules), "--json").await.json();
    assert_eq!([at("web", "").await, at("web", "admin").await, at("web", "api").await], ["web", "403", "404"]);
    assert_eq!([at("api", "").await, at("api", "api/x").await], ["404", "api"]);
    assert!(!node.zctl("export").await.succeeded().contains("apps.test"));
    node.zctl(&format!("revert {}", ruled["revision"])).await.succeeded();
    assert_eq!(at("web", "admin").await, "404");

    // Two apps whose names would be the same, and one whose name would be too long.
    for (app, environment) in [("a-b", "c"), ("a", "b-c"), (&"long_".repeat(12), "d")] {
        node.apply(&format!("environment = '{environment}'\n[apps.{app}]\nupstreams = ':1'\n")).await;
    }
    let routes = node.zctl("routes --json").await.json();
    let host_of = |app: &str| {
        routes.as_array().unwrap().iter().find(|it| it["app"] == app).unwrap()["host"].as_str().unwrap().to_owned()
    };
    assert_eq!(host_of("a-b"), "a-b-c-default.apps.test");
    assert!(host_of("a").starts_with("a-b-c-default-") && host_of(&"long_".repeat(12)).starts_with("long-long-"));
    node.zctl("routes add a-b-c-default.apps.test --to :1").await.refused(&["under the cluster domain"]);
    node.apply("environment = 'c'").await;
    assert_contains(&node.zctl("routes").await.succeeded(), &host_of("a"));
    node.zctl("domains cluster off").await.succeeded();
    assert_eq!(node.zctl("routes --json").await.json(), json!([]));
}
