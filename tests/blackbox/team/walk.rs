//! Every method, called by every kind of caller, over gRPC and over REST.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use serde_json::{Value, json};
use tonic::transport::Channel;
use tonic::{Code, Status};
use tower::ServiceExt;
use zarpa_proto::{token, trust};

use super::{PASSWORD, WORKER, user};
use crate::support::Protocol::{H1, H2};
use crate::support::{Client, Cluster, Head, Node, post, rest, token};

const ROLES: [&str; 4] = ["viewer", "developer", "admin", "owner"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    Nobody,
    /// By its certificate alone, and as it passes on a call from its socket.
    Worker,
    WorkersSocket,
    /// Each with its place in `ROLES`.
    Shop(usize),
    Cluster(usize),
    OwnerElsewhere,
    /// An owner's tokens for the shop.
    Staging,
    Domains,
}

#[derive(Debug, PartialEq)]
enum Answer {
    Unknown,
    Denied,
    Admitted,
}

fn expected(rule: &str, who: Who) -> Answer {
    let words: Vec<_> = rule.split(',').collect();
    let (needs, has) = (ROLES.iter().position(|role| *role == words[0]), |word| words.contains(&word));
    let is_admitted = match (words[0], who) {
        ("open", _) => true,
        ("member", _) => matches!(who, Who::Worker | Who::WorkersSocket),
        ("control" | "instance", _) => false,
        (_, Who::Nobody | Who::Worker) => return Answer::Unknown,
        ("anyone", _) | (_, Who::Cluster(2..)) => true,
        (_, Who::Cluster(rank)) => needs <= Some(rank),
        (_, Who::WorkersSocket) => needs <= Some(1),
        _ if has("cluster") => false,
        (_, Who::Shop(rank)) => needs <= Some(rank),
        (_, Who::OwnerElsewhere | Who::Staging) => has("listing"),
        (_, Who::Domains) => has("domains"),
    };
    if is_admitted { Answer::Admitted } else { Answer::Denied }
}

async fn by_grpc(
    channel: &Channel,
    header: &(&str, String),
    method: &MethodDescriptor,
    request: &Value,
) -> (Answer, String) {
    let message = DynamicMessage::deserialize(method.input(), request.clone()).unwrap().encode_to_vec();
    let framed = Bytes::from([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat());
    let call = http::Request::post(format!("/{}/{}", method.parent_service().full_name(), method.name()));
    let call = call.header("content-type", "application/grpc").header(header.0, &header.1);
    let (head, body) = channel
        .clone()
        .oneshot(call.body(tonic::body::Body::new(Full::new(framed))).unwrap())
        .await
        .unwrap()
        .into_parts();
    let body = body.collect().await.unwrap();
    let answer = match Status::from_header_map(body.trailers().unwrap_or(&head.headers)).unwrap().code() {
        Code::Unauthenticated => Answer::Unknown,
        Code::PermissionDenied => Answer::Denied,
        code @ (Code::Unimplemented | Code::Unavailable | Code::Internal) => panic!("{} gives {code}", method.name()),
        _ => Answer::Admitted,
    };
    (answer, String::from_utf8_lossy(&body.to_bytes()).into_owned())
}

async fn by_rest(
    client: &Client,
    header: &(&str, String),
    (verb, path): &(String, String),
    request: &Value,
) -> (Answer, String) {
    let (head, body) = (Head { method: verb.clone(), ..post("localhost", path) }, request.to_string());
    let mut side = client.send(head.with(header.0, &header.1).with("content-length", &body.len())).await;
    side.writer.finish(body).await;
    let reply = side.whole_reply().await;
    let answer = match reply.head.status {
        401 => Answer::Unknown,
        403 => Answer::Denied,
        500.. => panic!("{path} gives {reply:?}"),
        _ => Answer::Admitted,
    };
    (answer, if reply.head.status == 200 { reply.body } else { String::new() })
}

/// Fills the shop with one of each thing, all named for it or its app. Returns the revision of its manifest.
async fn stock(node: &Node) -> Value {
    let manifest = "project = 'shop'\n[apps.cart]\nupstreams = ['127.0.0.1:1']\nprotocol = 'http'\n[[routes]]\nhost = 'shop.test'\napp = 'cart'";
    let revision = node.try_apply(manifest, "--json").await.json()["revision"].clone();
    node.feed("secrets set cart-key --project shop", "x").await.succeeded();
    node.feed("registries add cart.test -u u --project shop", "x").await.succeeded();
    node.zctl("alerts rules add cart-slow --metric p99 --above 1 --project shop").await.succeeded();
    node.zctl("volumes add cart-data --project shop").await.succeeded();
    node.zctl("github add acme/cart --project shop").await.succeeded();
    token(node, "shop-ci --project shop --role viewer").await;
    node.secure_client(H1, "shop.test").await.fetch(crate::support::get("shop.test", "/")).await;
    revision
}

async fn callers(node: &Node) -> Vec<(Who, (&'static str, String))> {
    let bearer = |token: &str| ("authorization", format!("Bearer {token}"));
    let log_in = async |name: &str, flags: &str| {
        user(node, &format!("{name} {flags}")).await;
        let body = json!({ "user": name, "password": PASSWORD }).to_string();
        bearer(rest(node, "", "POST /v1/login", &["-d", &body]).await.1["token"].as_str().unwrap())
    };
    let mut all = vec![
        (Who::Nobody, ("zarpa-console", "1".to_owned())),
        (Who::Worker, ("x-nothing", "1".to_owned())),
        (Who::WorkersSocket, ("zarpa-console", "1".to_owned())),
        (Who::OwnerElsewhere, log_in("rival", "--project other --role owner").await),
        (Who::Cluster(2), log_in("root", "--role admin").await),
        (Who::Staging, bearer(&token(node, "staging --project shop --environment staging --role owner").await)),
        (Who::Domains, bearer(&token(node, "domains --project shop --domains-only --role owner").await)),
    ];
    for (rank, role) in ROLES.into_iter().enumerate() {
        all.push((Who::Shop(rank), log_in(&format!("shop-{role}"), &format!("--project shop --role {role}")).await));
        all.push((Who::Cluster(rank), bearer(&token(node, &format!("{role} --role {role}")).await)));
    }
    all
}

#[tokio::test]
async fn every_method_answers_every_caller_as_the_table_says() {
    let cluster = Cluster::start("", &[WORKER]).await;
    let (node, pool) = (&cluster.nodes[0], DescriptorPool::decode(zarpa_proto::v1::DESCRIPTORS).unwrap());
    let (revision, callers) = (stock(node).await, callers(node).await);
    let fingerprint = token::bearer_fingerprint(&token(node, "eye --role viewer").await).unwrap();
    let (as_user, as_worker) = (
        trust::connect_api(&node.address("api").to_string(), fingerprint).await.unwrap(),
        cluster.nodes[1].as_node(node).await,
    );
    let client = Client::secure(node.address("api"), H2, "localhost", &node.ca().await).await.unwrap();
    let mut paths = BTreeMap::new();
    for (path, verbs) in rest(node, "", "GET /openapi.json", &[]).await.1["paths"].as_object().unwrap() {
        let each = verbs.as_object().unwrap().iter();
        paths.extend(
            each.map(|(verb, it)| {
                (it["operationId"].as_str().unwrap().to_owned(), (verb.to_uppercase(), path.clone()))
            }),
        );
    }

    let mut unwalked: BTreeSet<_> =
        pool.services().flat_map(|it| it.methods().map(|it| it.full_name().to_owned()).collect::<Vec<_>>()).collect();
    for line in include_str!("methods.txt").lines().filter(|line| !line.starts_with('#')) {
        let [name, rule, request] = {
            let mut words = line.splitn(3, ' ');
            [(); 3].map(|()| words.next().unwrap_or("{}"))
        };
        let (service, short) = name.split_once('/').unwrap();
        let method = pool
            .get_service_by_name(&format!("zarpa.v1.{service}"))
            .unwrap()
            .methods()
            .find(|it| it.name() == short)
            .unwrap();
        let request = request
            .replace("HERE", r#""project":"shop","environment":"production""#)
            .replace("DRY", r#""options":{"dry_run":true}"#);
        let request: Value = serde_json::from_str(&request.replace("REVISION", &revision.to_string())).unwrap();
        unwalked.remove(method.full_name());
        for (who, header) in &callers {
            let is_node = matches!(who, Who::Worker | Who::WorkersSocket);
            let mut answers =
                vec![by_grpc(if is_node { &as_worker } else { &as_user }, header, &method, &request).await];
            // A second call would find its login ended.
            if let Some(path) = paths.get(short).filter(|_| !is_node && short != "Logout") {
                answers.push(by_rest(&client, header, path, &request).await);
            }
            for (answer, said) in answers {
                assert_eq!(answer, expected(rule, *who), "{name} by {who:?}");
                let is_echo = ["RetryDomains", "RemoveToken"].contains(&short) && said.contains("there is no");
                let hidden: &[_] = match who {
                    Who::OwnerElsewhere => &["shop", "cart"],
                    Who::Staging => &["shop.test", "shop-", "cart", "production"],
                    _ => &[],
                };
                assert!(is_echo || !hidden.iter().any(|word| said.contains(word)), "{name} tells {who:?}: {said}");
                if *who == Who::Shop(3)
                    && rule.contains("listing")
                    && short.starts_with(['L', 'G'])
                    && !["ListPorts", "ListJobs"].contains(&short)
                {
                    assert!(said.contains("shop"), "{name} hides the shop from its owner: {said}");
                }
            }
        }
    }
    assert_eq!(unwalked, BTreeSet::new());
}
