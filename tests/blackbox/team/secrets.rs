//! Secrets, from a user to an app.

use super::{WORKER, column};
use crate::apps::{Site, web};
use crate::support::{Node, assert_contains};

const FIRST: &str = "postgres://app:s3cr3t-one@db";
const SECOND: &str = "postgres://app:s3cr3t-two@db";

async fn value(node: &Node) -> String {
    node.page("web.test/variable?DB_URL").await
}

#[tokio::test]
async fn a_secret_reaches_its_app_and_nothing_else_and_a_change_names_the_app_or_rolls_it() {
    let site = Site::with_commands("", &[WORKER, WORKER]).await;
    let node = &site.nodes[0];
    let manifest = web(&format!(
        "command = ['{}']\nnode = 'n2'\nenv = {{ DB_URL = {{ secret = 'db-url' }} }}",
        site.file("server").display()
    ));
    node.try_apply(&manifest, "").await.refused(&["zarpa.toml:4", "there is no secret db-url"]);
    node.feed("secrets set db-url", format!("{FIRST}\n")).await.succeeded();
    node.feed("secrets set db-url --environment staging", "another").await.succeeded();
    node.apply(&manifest).await;
    assert_eq!(value(node).await, FIRST);
    node.zctl("secrets rm db-url").await.refused(&["still used by app web"]);

    let changed = node.feed("secrets set db-url", SECOND).await;
    assert_contains(&changed.stderr, "app web still runs an old value of db-url");
    assert_eq!((value(node).await, &node.listed("secrets").await[0]["stale"][0]), (FIRST.to_owned(), &"web".into()));
    node.feed("secrets set db-url --deploy", SECOND).await.succeeded();
    assert_eq!(
        (value(node).await, node.listed("secrets").await[0]["stale"].to_string()),
        (SECOND.to_owned(), "[]".to_owned())
    );
    assert_eq!(node.zctl("secrets reveal db-url").await.succeeded(), format!("{SECOND}\n"));

    for command in ["export", "events", "audit", "history", "secrets", "releases web", "apps", "logs web"] {
        assert!(!node.zctl(&format!("{command} --json")).await.succeeded().contains("s3cr3t"), "{command}");
    }
    for node in &site.nodes {
        assert!(node.has_stored("db-url").await && !node.has_stored("s3cr3t").await);
    }
    site.nodes[1].zctl("secrets reveal db-url").await.refused(&["may not"]);
}

#[tokio::test]
async fn a_container_gets_its_secret() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    site.nodes[0].feed("secrets set DB_URL", "two\nlines\n").await.succeeded();
    site.nodes[0].apply(&web(&format!("image = '{}'\nenv.DB_URL.secret = 'DB_URL'", site.image("v1")))).await;
    assert_eq!(value(&site.nodes[0]).await, "two\nlines");
}

#[tokio::test]
async fn a_dotenv_file_is_taken_whole_or_not_at_all_and_no_error_repeats_a_value() {
    let node = Node::start("").await;
    node.write(".env", "A=1\nB=\"hunter2\n");
    for (ran, why) in [
        (node.zctl("secrets import .env").await, ".env: line 2: its quote is never closed"),
        (node.feed("secrets set KEY=hunter2", "").await, "name alone"),
        (node.feed("secrets set key", "hunter2".repeat(10_000)).await, "over 64 KiB"),
        (node.feed("secrets set key", "hunter2\0").await, "NUL"),
        (node.feed("secrets set key", b"hunter2\xff").await, "not UTF-8"),
        (node.feed("secrets set key", "").await, "standard input"),
    ] {
        assert!(!ran.stderr.contains("hunter2"), "{ran:?}");
        ran.refused(&[why]);
    }
    assert!(node.listed("secrets").await.is_empty());
    node.feed("secrets import", "# Keys\r\nexport A = 1\r\nKEY='pa$$ #word'\r\n").await.succeeded();
    assert_eq!(column(&node, "secrets", "name").await, ["a", "key"]);
    assert_eq!(node.zctl("secrets reveal KEY").await.succeeded(), "pa$$ #word\n");
    node.zctl("secrets rm a").await.succeeded();
    node.zctl("secrets reveal a").await.refused(&["there is no secret a"]);
}
