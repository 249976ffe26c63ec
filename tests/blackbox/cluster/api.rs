//! The API port: tokens, contexts and REST.

use serde_json::{Value, json};
use tokio::process::Command;

use super::{CONTROL, WORKER};
use crate::support::{Cluster, Node, assert_contains, run};

async fn token(node: &Node, arguments: &str) -> String {
    node.zctl(&format!("tokens add {arguments}")).await.succeeded().trim().to_owned()
}

/// By curl, which verifies the cluster CA. `request` is a verb and a path.
async fn rest(node: &Node, token: &str, request: &str, more: &[&str]) -> (u16, Value) {
    let (verb, path) = request.split_once(' ').unwrap();
    node.write("ca.pem", node.ca().await);
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "-w", "%{http_code}", "-X", verb, "--cacert"])
        .arg(node.path("ca.pem"))
        .args(more);
    curl.args((!token.is_empty()).then(|| format!("-HAuthorization: Bearer {token}")));
    let said = run(curl.arg(format!("https://{}{path}", node.address("api")))).await.succeeded();
    let (body, status) = said.split_at(said.len() - 3);
    (status.parse().unwrap(), serde_json::from_str(body).unwrap())
}

#[tokio::test]
async fn a_token_works_on_every_node_within_its_role_until_it_is_removed() {
    let (cluster, laptop) = (Cluster::start("", &[CONTROL, WORKER]).await, Node::new(""));
    let shop = token(&cluster.nodes[1], "ci --project shop --role developer").await;
    let viewer = token(&cluster.nodes[1], "eye --role viewer").await;
    cluster.nodes[0].zctl("routes add other.test --to :1").await.succeeded();
    let call = async |index: usize, token: &str, command: &str| {
        laptop.zctl(&format!("--server {} --token {token} {command}", cluster.nodes[index].address("api"))).await
    };
    for index in 0..3 {
        call(index, &shop, &format!("routes add shop-{index}.test --to :1 --project shop")).await.succeeded();
        assert_eq!(call(index, &shop, "routes --json").await.json().as_array().unwrap().len(), index + 1);
        call(index, &shop, "routes rm other.test").await.refused(&["confined to project shop"]);
        call(index, &shop, "export").await.refused(&["confined to project shop"]);
        call(index, &shop, "nodes").await.refused(&["may not"]);
        call(index, &viewer, "routes add x.test --to :1").await.refused(&["may not"]);
        call(index, &format!("{}AAAA", &shop[..shop.len() - 4]), "export").await.refused(&["token is not valid"]);
    }
    assert_contains(&cluster.nodes[0].zctl("history").await.succeeded(), "token:ci");
    assert!(cluster.nodes[0].zctl("tokens --json").await.json()[0]["last_used"].is_string());
    cluster.nodes[1].zctl("tokens rm ci").await.succeeded();
    call(2, &shop, "whoami").await.refused(&["token is not valid"]);
}

#[tokio::test]
async fn a_route_to_the_nodes_own_socket_gives_the_public_no_rights() {
    let node = Node::start("").await;
    node.zctl(&format!("routes add x.test --to unix:{} --tls off", node.path("data/zctl.sock").display()))
        .await
        .succeeded();
    assert_eq!(node.get("x.test/v1/tokens").await.head.status, 401);
}

#[tokio::test]
async fn a_saved_context_pins_the_ca_and_fails_over() {
    let (mut cluster, laptop) = (Cluster::start("", &[CONTROL, CONTROL]).await, Node::new(""));
    let login = format!(
        "login --server {} --token {}",
        cluster.nodes[0].address("api"),
        token(&cluster.nodes[0], "me --role admin").await
    );
    laptop
        .zctl(&format!("{login} --fingerprint {}", "0".repeat(64)))
        .await
        .refused(&["not from the expected cluster CA"]);
    assert_eq!(laptop.zctl(&format!("{login} --context prod --json")).await.json()["name"], "token:me");
    cluster.nodes[0].kill();
    laptop.zctl("--context prod routes add a.test --to 127.0.0.1:1 --node *").await.succeeded();
}

#[tokio::test]
async fn rest_serves_the_same_methods_in_pages_and_makes_a_repeated_write_once() {
    let cluster = Cluster::start("", &[CONTROL]).await;
    let (node, token) = (&cluster.nodes[1], token(&cluster.nodes[0], "me --role admin").await);
    let (status, document) = rest(node, "", "GET /openapi.json", &[]).await;
    assert_eq!(status, 200);
    for (path, verbs) in document["paths"].as_object().unwrap() {
        for verb in verbs.as_object().unwrap().keys() {
            for (token, header) in [("", "-Hzarpa-console: 1"), ("wrong", "-Hx: y")] {
                assert_eq!(
                    rest(node, token, &format!("{} {path}", verb.to_uppercase()), &[header]).await.0,
                    401,
                    "{verb} {path}"
                );
            }
        }
    }

    let add = async |host: &str, key: &str| {
        let body = json!({ "route": { "host": host, "respond": { "body": "hi" }, "tls": "TLS_MODE_OFF" } }).to_string();
        rest(node, &token, "POST /v1/routes", &["-d", &body, "-H", &format!("Idempotency-Key: {key}")]).await
    };
    let (status, first) = add("a.test", "1").await;
    assert_eq!((status, &*node.get("a.test").await.body), (200, "hi"));
    assert_eq!(rest(node, &token, "DELETE /v1/routes?host=a.test", &[]).await.0, 200);
    assert_eq!(add("a.test", "1").await.1["revision"], first["revision"]);
    assert_eq!(
        (node.get("a.test").await.head.status, add("z.test", "1").await.0, add("not a host", "2").await.0),
        (404, 409, 422)
    );

    for host in ["b.test", "c.test"] {
        add(host, host).await;
    }
    let page = rest(node, &token, "GET /v1/routes?page_size=1", &[]).await.1;
    let next =
        rest(node, &token, &format!("GET /v1/routes?page_token={}", page["next_page_token"].as_str().unwrap()), &[])
            .await
            .1;
    assert_eq!([&page["routes"][0]["route"]["host"], &next["routes"][0]["route"]["host"]], ["b.test", "c.test"]);
    assert_eq!(rest(node, &token, "GET /v1/export", &[]).await.1["routes"].as_array().unwrap().len(), 2);
}
