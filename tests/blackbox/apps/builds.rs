//! Images that the cluster builds: from a directory, and from git.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use super::{Site, WORKER, docker, web};
use crate::support::{Node, Repository, assert_contains, eventually, token};

/// The tags of the images that the cluster has built.
fn built(site: &Site) -> Vec<String> {
    let repository = site.label.replace(".cluster=", "-");
    docker(&format!("images {repository} --format {{{{.Tag}}}}")).lines().map(str::to_owned).collect()
}

fn sources(node: &Node) -> usize {
    fs::read_dir(node.path("data/sources")).map_or(0, Iterator::count)
}

#[tokio::test]
async fn a_directory_is_built_once_a_failed_build_moves_no_traffic_and_what_is_unused_goes() {
    let Some(site) = Site::with_shell("", &[WORKER]).await else { return };
    let (node, base) = (&site.nodes[1], site.image("base"));
    fs::create_dir_all(node.path("app/logs")).unwrap();
    // Its steps run in containers that have this label.
    let start = format!(
        "FROM {base}\nLABEL zarpa.host=stolen.test\nRUN echo slow step\nARG WORD\nENV SAY=$WORD\nCOPY . /src\n"
    );
    node.write("app/Dockerfile", format!("{start}RUN find /src -type f | sort | xargs echo files:; sleep 1"));
    node.write(
        "app/.dockerignore",
        "\u{feff}# Not these\r\n.env\r\nlogs\r\n!logs/keep\r\n.dockerignore\r\nDockerfile\r\n",
    );
    ["app/.env", "app/logs/old", "app/logs/keep", "app/main"].into_iter().for_each(|name| node.write(name, "text"));
    let manifest = |word: &str| web(&format!("build = {{ context = 'app', args.WORD = '{word}' }}"));

    node.try_apply(&manifest("one"), "--dry-run").await.succeeded();
    assert_eq!(site.nodes.iter().map(sources).sum::<usize>(), 0);
    let first = node.try_apply(&manifest("one"), "").await;
    assert_contains(&first.stderr, "web | files: /src/logs/keep /src/main\n");
    first.succeeded();
    assert_eq!(node.says().await, "one");
    assert_eq!(site.nodes.iter().map(sources).collect::<Vec<_>>(), [1, 1]);
    assert!(!node.zctl("events").await.succeeded().contains("stolen"));

    node.write("app/.env", "what is ignored is no change");
    node.write("app/main", "text");
    let again = node.try_apply(&manifest("one"), "").await;
    assert_eq!(again.stderr, "");
    assert_contains(&again.succeeded(), "nothing to change");
    assert_contains(&node.try_apply(&node.zctl("export").await.succeeded(), "").await.succeeded(), "nothing to change");
    assert_contains(&node.zctl("deploy web").await.stderr, "is up to date");

    let second = node.try_apply(&manifest("two"), "").await;
    assert!(
        second.stderr.contains("Using cache")
            && !second.stderr.contains("| slow step")
            && !second.stderr.contains("uploading"),
        "{second:?}"
    );
    assert_eq!(node.says().await, "two");

    node.write("app/Dockerfile", format!("{start}RUN echo no such module >&2; exit 7"));
    node.try_apply(&manifest("three"), "").await.failed(&[
        "web | no such module\n",
        "code: 7",
        "release 2 goes on serving",
    ]);
    assert_eq!(node.says().await, "two");
    let renamed = manifest("three").replace("apps.web", "apps.next").replace("app = 'web'", "app = 'next'");
    node.try_apply(&renamed, "--prune").await.failed(&["next | no such module\n", "Only the new apps"]);
    assert_eq!(node.says().await, "two");
    node.zctl("rollback web").await.succeeded();
    assert_eq!((node.says().await.as_str(), built(&site).len()), ("one", 2));

    // The stages of its last build take the place of those of the one that failed.
    let stages = || docker(&format!("images {}-stages --format {{{{.Tag}}}}", site.label.replace(".cluster=", "-")));
    let failed = stages();
    node.write("app/Dockerfile", format!("FROM {base} AS tools\nRUN touch /made\n{start}COPY --from=tools /made /"));
    node.try_apply(&renamed, "--prune").await.succeeded();
    assert_eq!(node.says().await, "three");
    assert!(failed.lines().count() == 2 && stages().lines().count() == 2 && stages() != failed, "{failed}");

    node.apply("").await;
    eventually(async || (built(&site), site.nodes.iter().map(sources).sum()), |left| *left == (Vec::new(), 0_usize))
        .await;
}

#[tokio::test]
async fn a_source_that_is_too_large_or_leads_outside_is_refused_before_anything_is_sent() {
    let (node, manifest) = (Node::start("").await, web("build = 'app'"));
    node.try_apply(&manifest, "").await.refused(&["zarpa.toml:2", "no \"Dockerfile\""]);
    fs::create_dir(node.path("app")).unwrap();
    node.write("app/Dockerfile", "FROM scratch");
    node.try_apply(&web("build = { context = 'app', dockerfile = '../zarpa.toml' }"), "")
        .await
        .refused(&["outside its root"]);
    node.try_apply(&web("build = { git = 'https://git.test/a', ref = '--upload-pack=x' }"), "")
        .await
        .refused(&["not a branch"]);
    node.try_apply(&web("build = 'https://me:secret@git.test/a'"), "").await.refused(&["holds no login"]);

    File::create(node.path("app/huge")).unwrap().set_len(513 << 20).unwrap();
    node.try_apply(&manifest, "").await.refused(&["512 MiB", ".dockerignore"]);
    node.write("app/.dockerignore", "huge");
    for target in ["/etc/passwd", "../zarpa.toml", "here/.."] {
        symlink(target, node.path("app/link")).unwrap();
        node.try_apply(&manifest, "").await.refused(&["\"link\"", "outside its root"]);
        fs::remove_file(node.path("app/link")).unwrap();
    }
    assert_eq!((sources(&node), node.listed("apps").await.len()), (0, 0));
}

#[tokio::test]
async fn a_git_ref_is_pinned_to_its_commit_and_only_an_admin_names_a_repository_on_the_node() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    let (node, repository, base) = (&site.nodes[0], Repository::new(), site.image("base"));
    fs::create_dir(repository.path().join("web")).unwrap();
    let commit = |word: &str| repository.commit(&[("web/Dockerfile", &format!("FROM {base}\nENV SAY={word}"))]);
    let manifest =
        |name: &str, keys: &str| web(&format!("build = 'file://{}#{name}:web'\n{keys}", repository.path().display()));
    let serving = async || {
        let current = node.listed("releases web").await.into_iter().find(|it| it["status"] == "current").unwrap();
        (node.says().await, current["commit"].as_str().unwrap().to_owned())
    };
    let one = ("one".to_owned(), commit("one"));
    repository.git("tag -a v1 -m first");

    let laptop = node.laptop(&token(node, "ci --project shop --role owner").await).await;
    laptop
        .try_apply(&manifest("main", "").replace("web.test", "shop.test"), "--project shop")
        .await
        .refused(&["only an admin"]);
    let on_loopback = web("build = 'http://127.0.0.1:1/a.git'").replace("web.test", "shop.test");
    laptop.try_apply(&on_loopback, "--project shop").await.failed(&["can't be fetched", "loopback"]);

    node.apply(&manifest("main", "")).await;
    let two = ("two".to_owned(), commit("two"));
    node.apply(&manifest("main", "env.MORE = 'yes'")).await;
    assert_eq!(serving().await, one);
    node.zctl("deploy web").await.succeeded();
    assert_eq!(serving().await, two);
    node.try_apply(&manifest("nowhere", ""), "").await.failed(&["nowhere", "can't be fetched"]);
    assert_eq!(serving().await, two);
    node.apply(&manifest("v1", "")).await;
    assert_eq!((serving().await, built(&site).len()), (one, 2));
}
