//! The API port: tokens, contexts and REST.

use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::raft_client::RaftClient;
use zarpa_proto::v1::{HeadRequest, VoteRequest};
use zarpa_proto::{protocol, token, trust};

use super::{CONTROL, WORKER};
use crate::support::Protocol::H1;
use crate::support::{Client, Cluster, Node, Origin, assert_contains, get, rest, token};

#[tokio::test]
async fn a_token_works_on_every_node_within_its_role_until_it_is_removed() {
    let (cluster, laptop) = (Cluster::start("", &[CONTROL, WORKER]).await, Node::new(""));
    let shop = token(&cluster.nodes[1], "ci --project shop --role developer").await;
    let viewer = token(&cluster.nodes[1], "eye --role viewer").await;
    cluster.nodes[0].zctl("routes add other.test --to :1").await.succeeded();
    cluster.nodes[0].zctl("projects allow shop 127.0.0.1").await.succeeded();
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
    assert_eq!(node.get("x.test/v1/tokens").await.refusal(), (502, "connection_refused"));

    let other = Node::start("").await;
    other
        .zctl(&format!("routes add x.test --to unix:{} --tls off", node.path("data/zctl.sock").display()))
        .await
        .succeeded();
    assert_eq!(other.get("x.test/v1/tokens").await.head.status, 401);
}

#[tokio::test]
async fn health_is_open_and_reflection_needs_a_token() {
    let cluster = Cluster::start("", &[]).await;
    let token = token(&cluster.nodes[0], "eye --role viewer").await;
    let (address, fingerprint) =
        (cluster.nodes[0].address("api").to_string(), token::bearer_fingerprint(&token).unwrap());
    let channel = trust::connect_api(&address, fingerprint).await.unwrap();
    let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);

    let list = async |authorization: &str| {
        let asked = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let mut request = tonic::Request::new(tokio_stream::once(asked));
        request.metadata_mut().insert("authorization", authorization.parse().unwrap());
        ServerReflectionClient::new(channel.clone()).server_reflection_info(request).await?.into_inner().message().await
    };
    assert_eq!(list("Bearer wrong").await.unwrap_err().code(), Code::Unauthenticated);
    assert_contains(&format!("{:?}", list(&format!("Bearer {token}")).await.unwrap()), "zarpa.v1.Control");
}

#[tokio::test]
async fn a_workers_certificate_opens_neither_raft_nor_the_gateway_once_it_is_removed() {
    let cluster = Cluster::start("", &[WORKER]).await;
    let origin = Origin::start(H1).await.saying("hi");
    cluster.nodes[0].apply(&origin.app("web")).await;
    let (first, worker) = (&cluster.nodes[0], &cluster.nodes[1]);
    let channel = worker.as_node(first).await;
    MembersClient::new(channel.clone()).head(HeadRequest {}).await.unwrap();
    let voted = RaftClient::new(channel).vote(VoteRequest::default()).await;
    assert_eq!(voted.unwrap_err().code(), Code::PermissionDenied);

    let through_gateway = async || {
        let connector = TlsConnector::from(worker.tls());
        let stream = TcpStream::connect(first.address("api")).await.unwrap();
        let tls = connector
            .with_alpn(vec![protocol::GATEWAY_PROTOCOLS[1].into()])
            .connect(first.server_name().try_into().unwrap(), stream);
        let client = Client::over(Box::new(tls.await.unwrap()), H1).await;
        client.fetch(get("a.test", "/").with("zarpa-app", "app/default/production/web")).await.head.status
    };
    assert_eq!(through_gateway().await, 200);
    cluster.nodes[0].zctl("nodes rm n2").await.succeeded();
    assert_eq!(through_gateway().await, 503);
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

    let make_token = async || {
        rest(node, &token, "POST /v1/tokens", &["-d", r#"{"name":"t","role":"viewer"}"#, "-HIdempotency-Key: t"]).await
    };
    let made = make_token().await;
    assert_eq!((made.0, &make_token().await), (200, &made));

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
