//! Static sites.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::Protocol::{H1, H2, H3};
use crate::support::{Cluster, Head, Node, Reply, eventually, get, post, route};

async fn site(files: &str) -> Node {
    let node = Node::start("").await;
    fs::create_dir_all(node.path("public/docs")).unwrap();
    for (name, content) in
        [("index.html", "home"), ("docs/index.html", "docs"), ("app.js", "0123456789"), ("ä b.txt", "odd")]
    {
        node.write(&format!("public/{name}"), content);
    }
    node.apply(&format!("[apps.site]\nfiles = {files}\n{}", route("a.test", "app = 'site'"))).await;
    node
}

async fn fetch(node: &Node, target: &str, fields: &[(&str, &str)]) -> Reply {
    let head = fields.iter().fold(get("a.test", target), |head, (name, value)| head.with(name, value));
    node.client(H1).await.fetch(head).await
}

#[tokio::test]
async fn files_directories_and_the_fallback_are_served() {
    let node = site("'public'").await;
    for (target, body, kind) in [
        ("/", "home", "text/html"),
        ("/docs/?x", "docs", "text/html"),
        ("/app.js", "0123456789", "text/javascript"),
        ("/%C3%A4%20b.txt", "odd", "text/plain"),
    ] {
        let reply = fetch(&node, target, &[]).await;
        assert_eq!(
            (&*reply.body, reply.head.field("content-type").unwrap()),
            (body, &*format!("{kind}; charset=utf-8"))
        );
    }
    assert_eq!(fetch(&node, "//docs?x=1", &[]).await.head.field("location"), Some("./docs/?x=1"));
    assert_eq!(fetch(&node, "/cart/7", &[]).await.refusal(), (404, "destination_not_found"));
    let client = node.client(H1).await;
    let reply = client.fetch(Head { method: "HEAD".into(), ..get("a.test", "/app.js") }).await;
    assert_eq!((reply.head.field("content-length"), &*reply.body), (Some("10"), ""));
    assert_eq!(client.fetch(post("a.test", "/")).await.head.field("allow"), Some("GET, HEAD"));

    let node = site("{ root = 'public', fallback = 'index.html' }").await;
    assert_eq!(fetch(&node, "/cart/7", &[]).await.body, "home");
    assert_eq!(fetch(&node, "/users/a.b", &[("accept", "text/html")]).await.body, "home");
    assert_eq!(fetch(&node, "/gone.js", &[]).await.head.status, 404);
    node.apply(&format!("name = 'more'\n{}", route("a.test/manual", "app = 'site'\nstrip_prefix = true"))).await;
    assert_eq!(fetch(&node, "/manual?x", &[]).await.head.field("location"), Some("/manual/?x"));
    assert_eq!(fetch(&node, "/manual/docs/", &[]).await.body, "docs");
}

#[tokio::test]
async fn nothing_outside_the_directory_and_nothing_hidden_is_served() {
    let node = site("'public'").await;
    for name in ["secret", "public/.env", "public/docs/.git"] {
        node.write(name, "secret");
    }
    for (target, name) in [
        ("../secret".into(), "up"),
        (node.path("secret"), "absolute"),
        (node.path(""), "out"),
        ("../secret".into(), "app.js.gz"),
        ("app.js".into(), "inside"),
    ] {
        symlink::<std::path::PathBuf, _>(target, node.path("public").join(name)).unwrap();
    }
    rustix::fs::mkfifoat(rustix::fs::CWD, node.path("public/pipe"), rustix::fs::Mode::RWXU).unwrap();
    let long = "/x".repeat(9000);
    let targets = [
        "/../secret",
        "/%2e%2e/secret",
        "/..%2fsecret",
        "/docs/..%2F..%2Fsecret",
        "/..\\secret",
        "/.env",
        "/%2Eenv",
        "/docs/.git",
        "/up",
        "/absolute",
        "/out/secret",
        "/app.js%00",
        "/pipe",
        "/app.js/",
        &long,
    ];
    for target in targets {
        let reply = fetch(&node, target, &[]).await;
        assert!(matches!(reply.head.status, 400 | 404) && reply.body != "secret", "{target}: {reply:?}");
    }
    for target in ["/inside", "/app.js"] {
        assert_eq!(fetch(&node, target, &[("accept-encoding", "gzip")]).await.body, "0123456789");
    }
}

#[tokio::test]
async fn ranges_validators_and_precompressed_files_are_honoured() {
    let node = site("'public'").await;
    let whole = fetch(&node, "/app.js", &[]).await.head;
    let (tag, date) = (whole.field("etag").unwrap(), whole.field("last-modified").unwrap());
    for (fields, status, body) in [
        (&[("range", "bytes=2-4")][..], 206, "234"),
        (&[("range", "bytes=-3")], 206, "789"),
        (&[("range", "bytes=8-99999999999999999999999")], 206, "89"),
        (&[("range", "bytes=0-1,4-5")], 200, "0123456789"),
        (&[("range", "bytes=7-"), ("if-range", tag)], 206, "789"),
        (&[("range", "bytes=7-"), ("if-range", "\"old\"")], 200, "0123456789"),
        (&[("if-none-match", &format!("\"old\", W/{tag}"))], 304, ""),
        (&[("if-modified-since", date)], 304, ""),
        (&[("if-none-match", "\"old\""), ("if-modified-since", date)], 200, "0123456789"),
    ] {
        let reply = fetch(&node, "/app.js", fields).await;
        assert_eq!((reply.head.status, &*reply.body), (status, body), "{fields:?}");
    }
    let past = fetch(&node, "/app.js", &[("range", "bytes=10-")]).await.head;
    assert_eq!((past.status, past.field("content-range")), (416, Some("bytes */10")));
    node.write("public/app.js", "changed");
    assert_eq!(fetch(&node, "/app.js", &[("if-match", tag)]).await.head.status, 412);
    assert_eq!(fetch(&node, "/app.js", &[("if-none-match", tag)]).await.body, "changed");

    ["gz", "br"].into_iter().for_each(|suffix| node.write(&format!("public/app.js.{suffix}"), suffix));
    for (accepted, body, coding) in
        [("gzip, br, zstd", "br", Some("br")), ("gzip, br;q=0", "gz", Some("gzip")), ("zstd", "changed", None)]
    {
        let Reply { head, body: got } = fetch(&node, "/app.js", &[("accept-encoding", accepted)]).await;
        assert_eq!(
            (&*got, head.field("content-encoding"), head.field("vary")),
            (body, coding, Some("Accept-Encoding"))
        );
    }
}

#[tokio::test]
async fn another_node_serves_a_large_file_and_follows_a_swapped_link() {
    let cluster = Cluster::start("", &[""]).await;
    let (home, other, large) = (&cluster.nodes[0], &cluster.nodes[1], "0123456789abcde".repeat(300_000));
    let ran = home
        .try_apply(
            &format!("[apps.site]\nfiles = 'current'\n{}", route("a.test", "app = 'site'\ntls = 'internal'")),
            "",
        )
        .await;
    assert!(ran.code == Some(3) && ran.stderr.contains("can't be read on this node"), "{ran:?}");
    for (release, content) in [("one", "small"), ("two", &large)] {
        fs::create_dir(home.path(release)).unwrap();
        home.write(&format!("{release}/index.html"), content);
        symlink(release, home.path("next")).and_then(|()| fs::rename(home.path("next"), home.path("current"))).unwrap();
        for protocol in [H1, H2, H3] {
            let client = other.secure_client(protocol, "a.test").await;
            eventually(async || client.fetch(get("a.test", "/")).await.body == content, |is_it| *is_it).await;
        }
    }
}
