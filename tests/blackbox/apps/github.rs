//! From a push or a pull request to a running app. GitHub is a mock; git, the engines and the webhooks' shape are real.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use super::{WORKER, images, said, web};
use crate::support::Protocol::H1;
use crate::support::{
    Cluster, Engine, GitHub, Node, PATIENCE, assert_contains, eventually, get, import_postgres, post, route, token,
    within,
};

const OWN: &str = "acme/shop";

/// Each node has an engine of its own.
struct Yard {
    cluster: Cluster,
    engines: Vec<Engine>,
}

impl Yard {
    async fn start(joiners: &[&str]) -> Option<Self> {
        let mut yard = Self { cluster: Cluster::in_namespaces(joiners).await?, engines: Vec::new() };
        for node in &mut yard.cluster.nodes {
            yard.engines.push(Engine::give_to(node).await?);
        }
        yard.cluster.converges(0).await;
        Some(yard)
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        self.cluster.nodes.iter_mut().for_each(Node::kill);
        self.engines.clear();
    }
}

/// As `NAME STATE`.
async fn deploys(node: &Node) -> Vec<String> {
    let all = node.listed("github").await.pop().unwrap_or_else(|| json!({ "deploys": [] }));
    all["deploys"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["environment"], it["state"]).replace('"', ""))
        .collect()
}

async fn environments(node: &Node) -> Vec<Value> {
    node.listed("environments").await.into_iter().map(|it| it["name"].clone()).collect()
}

#[tokio::test]
async fn a_pull_request_is_built_on_one_engine_previewed_on_another_and_removed() {
    let Some(yard) = Yard::start(&[WORKER]).await else { return };
    let ([first, second], [builder, server]) = (&yard.cluster.nodes[..], &yard.engines[..]) else { panic!() };
    let github = GitHub::start(&yard.cluster.own_address(), "shop").await;
    first.zctl("nodes label n1 builder=true").await.succeeded();
    first.zctl(&(github.add_as_app() + " --preview-domain preview.test --preview-sleep 1s")).await.succeeded();
    images::install_server(github.repository.path()).unwrap();
    let commit = |word: &str| {
        let dockerfile = format!("FROM scratch\nCOPY server /\nENV LISTEN=0.0.0.0 SAY={word}\nCMD [\"/server\"]");
        github
            .repository
            .commit(&[("Dockerfile", &dockerfile), ("zarpa.toml", &web("build = '.'\nnode = 'n2'\nreplicas = 2"))])
    };

    let proposed = commit("proposed");
    assert_eq!(
        github.deliver(second, "pull_request", &GitHub::pull("opened", 7, (OWN, &proposed), 0)).await,
        "queued: pr-7-shop"
    );
    let status = github.verdict(&proposed).await;
    assert_eq!(
        [&status["state"], &status["target_url"], &status["token"]],
        ["success", "http://pr-7-shop.preview.test/", "installed"],
        "{status}"
    );
    assert_eq!(github.statuses(&proposed)[0]["state"], "pending");
    assert_eq!(first.get("web.test").await.head.status, 404);
    let here = "--project shop --environment pr-7-shop";
    assert_eq!(first.listed(&format!("releases web {here}")).await[0]["commit"], proposed);
    assert!(
        first
            .listed(&format!("logs web {here}"))
            .await
            .iter()
            .any(|it| it["node"] == "n1" && it["text"] == "Step 2/6 : COPY server /")
    );
    eventually(async || server.list("ps -a --format {{.State}}"), |states| states == &["paused"]).await;
    assert_eq!(builder.list("ps -aq").len(), 0);
    assert_eq!(said(&second.page("pr-7-shop.preview.test").await), "proposed");

    // The second copy is made even of an image that only its builder runs.
    first.zctl("nodes label n1 builder-").await.succeeded();
    let merged = commit("merged");
    github.deliver(first, "push", &GitHub::push("main", &merged)).await;
    assert_eq!(github.verdict(&merged).await["context"], "zarpa/shop/production");
    assert_eq!(first.says().await, "merged");
    let count = async || [builder, server].map(|engine| engine.list("images -q zarpa-*").len());
    eventually(count, |counts| *counts == [2, 2]).await;

    github.deliver(first, "pull_request", &GitHub::pull("closed", 7, (OWN, &proposed), 1)).await;
    eventually(async || deploys(first).await, |all| all == &["production deployed"]).await;
    assert_eq!(second.get("pr-7-shop.preview.test").await.head.status, 404);
    assert_eq!((environments(first).await, server.list("ps -aq").len()), (vec!["production".into()], 2));
    eventually(count, |counts| *counts == [1, 1]).await;
}

#[tokio::test]
async fn the_example_runs_with_its_database_its_job_and_a_preview() {
    let Some(yard) = Yard::start(&[]).await else { return };
    let (node, engine) = (&yard.cluster.nodes[0], &yard.engines[0]);
    import_postgres(engine.command(), "postgres:17", "test=example");
    engine.list("tag postgres:17 busybox:1-musl");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/guestbook");
    let read = async |host: &str| node.secure_client(H1, host).await.fetch(get(host, "/")).await.body;
    for environment in ["production", "preview"] {
        node.feed(&format!("secrets set db-password --project guestbook --environment {environment}"), environment)
            .await
            .succeeded();
    }
    node.zctl(&format!("apply -f {example}/zarpa.toml")).await.succeeded();
    let (host, words) = ("guestbook.example.com", "Hello'); drop table entries; --");
    let mut signing =
        node.secure_client(H1, host).await.send(post(host, "/").with("content-length", &words.len())).await;
    signing.writer.finish(words).await;
    assert_eq!(signing.whole_reply().await.body, format!("Guestbook\n{words}\n"));
    assert_eq!(node.zctl("jobs run web --job expire --project guestbook").await.succeeded(), "DELETE 0\n");

    let github = GitHub::start(&yard.cluster.own_address(), "guestbook").await;
    images::run(Command::new("cp").args(["-r", &format!("{example}/.")]).arg(github.repository.path())).unwrap();
    node.zctl(&(github.add() + " --preview-domain preview.example.com")).await.succeeded();
    let commit = github.repository.commit(&[]);
    github.deliver(node, "pull_request", &GitHub::pull("opened", 1, (OWN, &commit), 0)).await;
    let status = github.verdict(&commit).await;
    assert_eq!(status["target_url"], "https://pr-1-shop.preview.example.com/", "{status}");
    assert_eq!(read("pr-1-shop.preview.example.com").await, "Guestbook\n\n");
    assert_eq!(
        node.zctl("secrets reveal db-password --project guestbook --environment pr-1-shop").await.succeeded(),
        "preview\n"
    );
    assert_eq!(node.listed("jobs schedules --environment pr-1-shop").await[0]["due"], Value::Null);

    github.deliver(node, "pull_request", &GitHub::pull("closed", 1, (OWN, &commit), 1)).await;
    within(2 * PATIENCE, async || deploys(node).await, Vec::is_empty).await;
    assert_eq!((node.listed("volumes").await.len(), node.listed("secrets").await.len()), (1, 2));
    assert_contains(&read(host).await, words);
}

fn saying(word: &str) -> String {
    route("web.test", &format!("respond = '{word}'"))
}

#[tokio::test]
async fn a_push_counts_once_if_it_is_signed_and_has_only_a_developers_rights() {
    let (node, github) = (Node::start("--api 127.0.0.1:0").await, GitHub::start("127.0.0.1", "shop").await);
    node.zctl(&(github.add() + " --branch main --branch next=staging")).await.succeeded();
    assert!(!node.has_stored("personal").await && !node.has_stored("only GitHub").await);
    let commit = github.repository.commit(&[("zarpa.toml", &saying("one"))]);
    let body = GitHub::push("main", &commit).to_string();
    for signature in ["", "sha256=", &GitHub::signature("another body")] {
        assert_eq!(github.post(&node, ("push", "1"), &body, signature).await.0, 401);
    }
    assert_eq!(deploys(&node).await.len(), 0);
    let post = async |id, body: &str| github.post(&node, ("push", id), body, &GitHub::signature(body)).await.1;
    assert_eq!(post("1", &body).await, "queued: production");
    assert_eq!((github.verdict(&commit).await["state"].as_str(), node.says().await.as_str()), (Some("success"), "one"));
    assert_contains(&post("1", &format!("{body} ")).await, "delivered before");
    assert_contains(&post("2", &body).await, "delivered before");
    assert_contains(&github.deliver(&node, "push", &GitHub::push("topic", &commit)).await, "no environment");
    assert_contains(&github.deliver(&node, "ping", &json!({ "zen": "Keep it logically awesome." })).await, "ignored");

    // As a form, which is what GitHub sends unless told otherwise.
    github.repository.git("switch -c next");
    let next = github.repository.commit(&[(
        "zarpa.toml",
        &(saying("one") + "[[environments.staging.routes]]\nhost = 'next.test'\ntls = 'off'\nrespond = 'two'"),
    )]);
    let encoded: String = GitHub::push("next", &next).to_string().bytes().map(|byte| format!("%{byte:02X}")).collect();
    assert_eq!(post("3", &format!("payload={encoded}")).await, "queued: staging");
    github.verdict(&next).await;
    assert_eq!(node.page("next.test").await, "two");

    github.repository.git("switch main");
    symlink(node.path("data/identity"), github.repository.path().join("key.pem")).unwrap();
    for (manifest, fault) in [
        (saying("bad") + "pth = '/'", "zarpa.toml:6: unknown key `pth`"),
        (saying("bad") + "[apps.a]\ncommand = ['true']", "only an admin"),
        (saying("bad") + "[apps.a]\nbuild = '/etc'", "the repository has no /etc"),
        (route("web.test", "respond = 'bad'\ntls = { cert = 'key.pem' }"), "the repository has no key.pem"),
        (saying("bad") + &route("next.test/more", "respond = 'bad'"), "staging"),
        (format!("project = 'other'\n{}", saying("bad")), "contradicts"),
    ] {
        let commit = github.repository.commit(&[("zarpa.toml", &manifest)]);
        github.deliver(&node, "push", &GitHub::push("main", &commit)).await;
        let status = github.verdict(&commit).await;
        assert!(status["state"] == "failure" && status["description"].as_str().unwrap().contains(fault), "{status}");
    }
    assert_eq!(node.says().await, "one");

    // Whoever is no admin of the cluster gets neither past the fence, nor the token to a server of their own.
    let owner = node.laptop(&token(&node, "ci --project shop --role owner").await).await;
    owner
        .zctl("github add acme/shop --project shop --clone-url https://other.invalid/a")
        .await
        .refused(&["give it again"]);
    node.zctl("github rm acme/shop --project shop").await.succeeded();
    owner.zctl(&github.add()).await.succeeded();
    github.deliver(&node, "push", &GitHub::push("main", &commit)).await;
    eventually(async || node.zctl("github").await.succeeded(), |listed| listed.contains("loopback")).await;
}

#[tokio::test]
async fn previews_are_limited_expire_and_wait_for_approval_if_they_are_from_a_fork() {
    let (mut node, github) = (Node::start("--api 127.0.0.1:0").await, GitHub::start("127.0.0.1", "shop").await);
    let add = github.add() + " --no-branch --preview-domain preview.test --max-previews 1";
    node.zctl(&add).await.succeeded();
    let commit = |manifest: &str| github.repository.commit(&[("zarpa.toml", manifest)]);
    let tell = async |node: &Node, action, number, head, minute| {
        github.deliver(node, "pull_request", &GitHub::pull(action, number, head, minute)).await
    };
    let stands =
        async |node: &Node, wanted: &[&str]| drop(eventually(async || deploys(node).await, |all| all == wanted).await);

    let (reviewed, sly) = (commit(&saying("reviewed")), commit(&saying("sly")));
    assert_eq!(tell(&node, "opened", 1, ("mallory/shop", &reviewed), 0).await, "unapproved: pr-1-shop");
    eventually(async || github.statuses(&reviewed), |all| all.len() == 1 && all[0]["state"] == "pending").await;
    assert_eq!(environments(&node).await.len(), 0);
    let developer = node.laptop(&token(&node, "ci --project shop --role developer").await).await;
    developer.zctl(&format!("github approve acme/shop 1 {reviewed} --project shop")).await.refused(&["role admin"]);
    node.zctl(&format!("github approve acme/shop 1 {} --project shop", &reviewed[..7])).await.succeeded();
    stands(&node, &["pr-1-shop deployed"]).await;
    tell(&node, "synchronize", 1, ("mallory/shop", &sly), 1).await;
    node.zctl(&format!("github approve acme/shop 1 {reviewed} --project shop")).await.refused(&[&sly]);
    assert_contains(&tell(&node, "synchronize", 1, (OWN, &reviewed), 0).await, "a later change");

    let second = commit(&(saying("second") + &route("api.test", "respond = 'more'")));
    tell(&node, "opened", 2, (OWN, &second), 2).await;
    eventually(
        async || github.statuses(&second),
        |all| all.iter().any(|it| it["description"].as_str().unwrap().contains("limit of 1")),
    )
    .await;
    node.kill();
    node.launch().await;
    assert_eq!(
        (node.page("pr-1-shop.preview.test").await.as_str(), node.get("pr-2-shop.preview.test").await.head.status),
        ("reviewed", 404)
    );
    tell(&node, "closed", 1, ("mallory/shop", &sly), 3).await;
    stands(&node, &["pr-2-shop deployed"]).await;
    assert_contains(&tell(&node, "synchronize", 1, (OWN, &sly), 2).await, "a later change");
    assert_eq!(
        [node.page("pr-2-shop.preview.test").await, node.page("pr-2-shop-2.preview.test").await],
        ["second", "more"]
    );

    node.feed("secrets set key --project shop", "production's").await.succeeded();
    let greedy = commit(&web("image = 'a'\nenv.KEY.secret = 'key'"));
    tell(&node, "synchronize", 2, (OWN, &greedy), 4).await;
    assert_contains(github.verdict(&greedy).await["description"].as_str().unwrap(), "previews have no secret key");
    stands(&node, &["pr-2-shop failed"]).await;
    assert_eq!(tell(&node, "synchronize", 2, (OWN, &greedy), 4).await, "queued: pr-2-shop");

    node.zctl(&(add + " --preview-ttl 1s")).await.succeeded();
    tell(&node, "synchronize", 2, (OWN, &second), 5).await;
    stands(&node, &[]).await;
    assert_eq!(environments(&node).await, ["production"]);
}
