//! Lists that the leader fetches, from a server of the test's.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::Site;
use super::access::Signer;
use crate::support::Protocol::H1;
use crate::support::{Head, Origin, eventually};

/// Its URL, and what it answers there after a redirect.
async fn publisher() -> (String, Arc<Mutex<(u16, String)>>) {
    let answer = Arc::new(Mutex::new((404, String::new())));
    let told = answer.clone();
    let origin = Origin::start(H1).await.serving(move |mut side| {
        let (status, body) = told.lock().unwrap().clone();
        async move {
            match side.head.target.as_str() {
                "/moved" => side.reply(status, &body).await,
                _ => side.respond(Head::status(301).with("location", "/moved").with("content-length", "0")).await,
            }
        }
    });
    (format!("http://{}/list", origin.address), answer)
}

#[tokio::test]
async fn a_list_of_addresses_denies_until_it_has_come_and_outlasts_bad_answers_and_a_restart() {
    let (mut site, (url, answer)) = (Site::start("--list-refresh 50ms").await, publisher().await);
    let publish = |status, body: &str| *answer.lock().unwrap() = (status, body.to_owned());
    site.set(&format!("deny = ['{url}', '10.0.0.9']")).await;
    assert_eq!([site.status_from("10.0.0.1").await, site.status_from("10.0.0.9").await], [503, 403]);
    publish(200, "# bad\n10.0.0.0/30\n");
    eventually(async || site.status_from("10.0.0.1").await, |status| *status == 403).await;
    publish(200, r#"{"prefixes": [{"ip_prefix": "10.0.0.4/30"}]}"#);
    eventually(async || site.status_from("10.0.0.1").await, |status| *status == 200).await;

    let large = "10.0.0.1\n".repeat(300_000);
    for (status, body, why) in
        [(500, "", "500"), (200, "", "no address"), (200, "10.0.0.1\n<secret>", "line 2"), (200, &large, "limit")]
    {
        publish(status, body);
        let events = async || site.node.zctl("events").await.succeeded();
        let events = eventually(events, |all| {
            all.lines().any(|it| {
                it.contains("list.failed") && it.contains(&url) && it.split(&url).last().unwrap().contains(why)
            })
        })
        .await;
        assert!(!events.contains("secret"));
    }
    site.node.kill();
    site.node.launch().await;
    assert_eq!([site.status_from("10.0.0.1").await, site.status_from("10.0.0.5").await], [200, 403]);
}

#[tokio::test]
async fn a_key_set_is_followed_when_its_keys_change() {
    let (site, (url, answer)) = (Site::start("--list-refresh 50ms").await, publisher().await);
    site.set(&format!("jwt.jwks = '{url}'")).await;
    let status =
        async |signer: &Signer| site.given("authorization", &signer.bearer("EdDSA", &Value::Null)).await.head.status;
    let signers = [Signer::new(), Signer::new()];
    assert_eq!(status(&signers[0]).await, 503);
    for (new, other) in [(0, 1), (1, 0)] {
        *answer.lock().unwrap() = (200, signers[new].key_set());
        eventually(async || status(&signers[new]).await, |status| *status == 200).await;
        assert_eq!(status(&signers[other]).await, 401);
    }
}

#[tokio::test]
async fn a_list_that_an_edge_refuses_is_withdrawn() {
    let (site, (url, answer)) = (Site::start("--list-refresh 50ms --max-list-size 100B").await, publisher().await);
    *answer.lock().unwrap() = (200, "10.0.0.1".to_owned());
    site.set(&format!("deny = '{url}'")).await;
    eventually(async || site.status_from("10.0.0.1").await, |status| *status == 403).await;
    *answer.lock().unwrap() = (200, "10.0.0.2\n".repeat(20));
    eventually(async || site.node.zctl("events").await.succeeded(), |events| events.contains("list.withdrawn")).await;
    assert_eq!([site.status_from("10.0.0.1").await, site.status_from("10.0.0.2").await], [403, 200]);
    eventually(
        async || site.node.zctl("nodes --json").await.json(),
        |nodes| nodes[0]["refusals"] == serde_json::json!([]),
    )
    .await;
}
