//! Users, their logins and roles, and the removal of projects and environments.

use serde_json::json;

use super::{PASSWORD, WORKER, column, holder, user};
use crate::support::{Cluster, Node, assert_contains, eventually, rest, route};

fn site(project: &str, environment: &str) -> String {
    format!(
        "project = '{project}'\nenvironment = '{environment}'\n{}",
        route(&format!("{environment}.{project}.test"), "respond = { body = 'hi' }")
    )
}

#[tokio::test]
async fn an_invitation_works_once_and_a_login_lasts_until_it_is_ended() {
    let (cluster, ana, phone) = (Cluster::start("", &[WORKER]).await, Node::remote(), Node::remote());
    let node = &cluster.nodes[0];
    let invitation = node.zctl("users invite Ana@example.com --project shop").await.succeeded();
    ana.feed(&format!("login {}", &invitation[..60]), PASSWORD).await.refused(&["not valid"]);
    ana.feed(&format!("login {invitation}"), "short").await.refused(&["from 8 to"]);
    assert_eq!(
        ana.feed(&format!("login {invitation} --json"), PASSWORD).await.json()["projects"],
        json!({ "shop": "developer" })
    );
    phone.feed(&format!("login {invitation}"), PASSWORD).await.refused(&["has been used"]);
    assert!(node.has_stored("$argon2id$").await && !node.has_stored(PASSWORD).await);

    phone.write("ca.pem", node.ca().await);
    let log_in = format!("login --user ana@example.com --server {} --ca ca.pem", cluster.nodes[1].address("api"));
    phone.feed(&log_in, "wrong horse").await.refused(&["name or the password is wrong"]);
    phone.feed(&log_in, PASSWORD).await.succeeded();
    ana.feed("users passwd", format!("{PASSWORD}\nanother horse\n")).await.succeeded();
    phone.zctl("whoami").await.refused(&["token is not valid"]);
    ana.zctl("logout").await.succeeded();
    ana.zctl("whoami").await.refused(&["token is not valid"]);
    ana.feed("login --user ana@example.com", "another horse").await.succeeded();
    node.zctl("users rm ana@example.com").await.succeeded();
    ana.zctl("whoami").await.refused(&["token is not valid"]);

    let late = node.zctl("users invite bo --ttl 1ms").await.succeeded();
    phone.feed(&format!("login {late}"), PASSWORD).await.refused(&["has expired"]);
}

#[tokio::test]
async fn guessing_is_slowed_down_alike_for_users_and_strangers() {
    let cluster = Cluster::start("", &[]).await;
    let node = &cluster.nodes[0];
    user(node, "ana").await;
    let attempt = async |user: &str, password: &str| {
        rest(node, "", "POST /v1/login", &["-d", &json!({ "user": user, "password": password }).to_string()]).await.0
    };
    for name in ["ana", "nobody"] {
        for _ in 0..5 {
            assert_eq!(attempt(name, "a guess").await, 401);
        }
        eventually(async || attempt(name, "a guess").await, |status| *status == 429).await;
    }
    eventually(async || attempt("ana", PASSWORD).await, |status| *status == 200).await;
}

#[tokio::test]
async fn nobody_gives_more_than_they_have_and_a_role_counts_at_once() {
    let cluster = Cluster::start("", &[]).await;
    let node = &cluster.nodes[0];
    let owner = user(node, "olga --project shop --role owner").await;
    let admin = user(&owner, "adam --project shop --role admin").await;
    let dev = user(node, "dev --project blog --role owner").await;
    admin.zctl("users invite eve --project shop --role owner").await.refused(&["may not give"]);
    admin.zctl("tokens add t --project shop --role owner").await.refused(&["may not give"]);
    admin.zctl("tokens add t --role viewer").await.refused(&["whole cluster"]);
    admin.zctl("users grant adam --role admin").await.refused(&["whole cluster"]);
    admin.zctl("users revoke olga --project shop").await.refused(&["may not give or take"]);
    owner.zctl("users invite dev --project shop").await.refused(&["there is a user dev"]);
    owner.zctl("users revoke olga --project shop").await.refused(&["last owner"]);

    dev.try_apply(&site("shop", "production"), "").await.refused(&["no member of project shop"]);
    admin.zctl("users grant dev --project shop --role viewer").await.succeeded();
    dev.try_apply(&site("shop", "production"), "").await.refused(&["takes the role developer"]);
    admin.zctl("users grant dev --project shop --role developer").await.succeeded();
    dev.apply(&site("shop", "production")).await;
    assert_eq!(admin.listed("users").await[1]["projects"], json!({ "shop": "developer" }));
    assert_eq!(column(&dev, "projects", "role").await, ["owner", "developer"]);

    let staging = holder(node, "ci --project shop --environment staging --ttl 1h").await;
    staging.apply(&site("shop", "staging")).await;
    staging.try_apply(&site("shop", "production"), "").await.refused(&["confined to the environment staging"]);
    node.zctl("routes add *.shop.example --to 192.0.2.1:1 --tls off --project shop").await.succeeded();
    for command in [
        "routes add production.shop.test/checkout --to 192.0.2.1:1 --tls off",
        "routes add a.shop.example --to 192.0.2.1:1 --tls off",
        "domains add mine.test --like production.shop.test",
    ] {
        let ran = staging.zctl(&format!("{command} --project shop --environment staging")).await;
        ran.refused(&["in environment production"]);
    }
    let brief = crate::support::token(node, "brief --project shop --ttl 1ms").await;
    assert_eq!(rest(node, &brief, "GET /v1/whoami", &[]).await.0, 401);
}

#[tokio::test]
async fn removing_an_environment_or_a_project_shows_what_goes_and_asks_first() {
    let cluster = Cluster::start("", &[]).await;
    let node = &cluster.nodes[0];
    let (owner, ci) = (user(node, "olga --project shop --role owner").await, holder(node, "ci --project shop").await);
    for (project, environment) in [("shop", "production"), ("shop", "staging"), ("blog", "staging")] {
        node.apply(&site(project, environment)).await;
        node.feed(&format!("secrets set key --project {project} --environment {environment}"), "x").await.succeeded();
    }
    assert_eq!(column(&owner, "environments", "name").await, ["production", "staging"]);
    let asked = owner.zctl("environments rm staging --project shop").await;
    assert_eq!(asked.code, Some(1));
    ["- route staging.shop.test/", "- secret key", "--yes"]
        .iter()
        .for_each(|part| assert_contains(&asked.stderr, part));
    let admin = crate::support::token(node, "root --role admin").await;
    assert_eq!(rest(node, &admin, "DELETE /v1/projects?project=shop", &[]).await.0, 422);
    assert_eq!(node.listed("routes").await.len(), 3);

    owner.zctl("environments rm staging --project shop --yes").await.succeeded();
    assert_eq!(column(node, "routes", "host").await, ["production.shop.test", "staging.blog.test"]);
    owner.zctl("projects rm shop --yes").await.succeeded();
    assert_eq!(
        [column(node, "projects", "name").await, column(node, "secrets", "project").await],
        [["blog"], ["blog"]]
    );
    ci.zctl("whoami").await.refused(&["token is not valid"]);
    node.zctl("projects rm shop --yes").await.refused(&["there is no project shop"]);
}
