//! Volumes: their one writer, their files, and all that keeps them from being lost.

use std::fs;

use rustix::process::Signal;
use tar::{EntryType, Header};

use super::{Site, Traffic, WORKER, web};
use crate::support::{Node, assert_contains, eventually, token};

/// Its server notes each start in the volume's file `lock`.
pub(super) fn keeping(image: &str, keys: &str) -> String {
    web(&format!("image = '{image}'\nenv.LOCK = '/data/lock'\nvolumes.data = '/data'\n{keys}"))
}

pub(super) async fn cat(node: &Node, path: &str) -> String {
    node.zctl(&format!("volumes cat data {path}")).await.succeeded()
}

/// Entries as they are spelled, each with its content or its target.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, path, text) in entries {
        let (mut header, (content, target)) =
            (Header::new_gnu(), if kind.is_file() { (*text, "") } else { ("", *text) });
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(1);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

#[tokio::test]
async fn a_deploy_stops_the_old_writer_first_and_requests_wait_for_the_new_or_for_the_old_again() {
    let Some(site) = Site::with_shell("", &[WORKER]).await else { return };
    let (node, bad) = (&site.nodes[0], site.images.as_ref().unwrap().make("bad", "SAY=bad FAULT=crash").unwrap());
    node.apply(&keeping(&site.image("v1"), "node = 'n2'")).await;
    let traffic = Traffic::start(&site.nodes, 2, "/work?20").await;
    node.apply(&keeping(&site.image("v2"), "node = 'n2'")).await;
    assert_eq!(node.says().await, "v2");
    node.zctl(&format!("deploy web --image {bad}")).await.failed(&["bad has no database", "release 2 goes on serving"]);
    assert_eq!(node.says().await, "v2");
    node.zctl("rollback web").await.succeeded();
    assert_eq!(node.says().await, "v1");
    assert!(!traffic.end().await.is_empty());
    assert_eq!((cat(node, "lock").await.as_str(), site.containers("{{.State}}").len()), ("v1\nv2\nv2\nv1\n", 1));

    assert_eq!(node.zctl("jobs run web ls /data/lock").await.code, Some(1));
    assert_eq!(node.zctl("jobs run web --volumes ls /data").await.succeeded(), "lock\n");
    node.zctl("apps scale web 2").await.refused(&["only one instance"]);
    node.zctl("deploy web --canary 10").await.refused(&["single instance"]);
    node.try_apply(&keeping("a", "replicas = 2"), "").await.refused(&["zarpa.toml:5", "at most one replica"]);
    node.try_apply(&keeping("a", "[apps.b]\nimage = 'b'\nvolumes.data = '/b'"), "")
        .await
        .refused(&["both name volume data"]);
}

#[tokio::test]
async fn an_app_stays_with_its_volume_when_its_node_is_lost_and_leaves_only_by_a_move() {
    let Some(mut site) = Site::with_docker("--dead-after 2s", &[WORKER]).await else { return };
    let (node, image) = (&site.nodes[0], site.image("v1"));
    node.zctl("volumes add data --node n2").await.succeeded();
    node.apply(&keeping(&image, "")).await;
    node.runs(&["n2 running"]).await;
    node.zctl("nodes drain n2").await.refused(&["default/production/data"]);
    node.zctl("nodes rm n2 --force").await.refused(&["default/production/data"]);
    node.zctl("projects rm default --yes").await.refused(&["default/production/data"]);
    node.try_apply(&keeping(&image, "node = 'n1'"), "").await.refused(&["volumes move data --node n1"]);

    // To the cluster this is a partition, behind which the container goes on writing.
    site.nodes[1].signal(Signal::STOP);
    node.runs(&["n2 failed"]).await;
    node.zctl("volumes move data --node n1").await.refused(&["does not answer"]);
    node.zctl("deploy web --force").await.failed(&["its volumes are on n2"]);
    node.zctl("apps scale web 0 --detach").await.succeeded();
    node.runs(&[]).await;
    node.zctl("apps scale web --reset --detach").await.succeeded();
    site.nodes[1].kill();
    assert_eq!(site.containers("{{.State}}"), ["running"]);
    site.nodes[1].launch().await;
    let node = &site.nodes[0];
    node.runs(&["n2 running"]).await;

    node.zctl("volumes move data --node n1").await.succeeded();
    node.runs(&["n1 running"]).await;
    assert_eq!((node.says().await.as_str(), cat(node, "lock").await.as_str()), ("v1", "v1\nv1\nv1\n"));
    assert_eq!(fs::read_dir(site.nodes[1].path("data/volumes")).unwrap().count(), 0);
    node.zctl("nodes drain n2").await.succeeded();
}

#[tokio::test]
async fn only_volumes_rm_deletes_data_and_only_an_admin_mounts_a_path_of_the_node() {
    let Some(site) = Site::with_shell("", &[]).await else { return };
    let (node, image) = (&site.nodes[0], site.image("v1"));
    let revision = node.try_apply(&keeping(&image, ""), "--json").await.json()["revision"].clone();
    node.zctl("volumes rm data --yes").await.refused(&["mounted by app web"]);
    node.feed("volumes import data --yes", archive(&[(EntryType::Regular, "a", "")]))
        .await
        .refused(&["mounted by app web"]);
    assert_contains(&node.try_apply(&node.zctl("export").await.succeeded(), "").await.succeeded(), "nothing to change");
    node.zctl(&format!("revert {revision}")).await.succeeded();
    assert_eq!((node.listed("apps").await.len(), cat(node, "lock").await.as_str()), (0, "v1\n"));

    node.apply(&keeping(&image, "")).await;
    let renamed = keeping(&image, "").replace("volumes.data", "volumes.fresh");
    node.try_apply(&renamed, "--prune").await.refused(&["empty volume fresh", "--allow-empty-volumes"]);
    node.try_apply(&renamed, "--allow-empty-volumes").await.succeeded();
    assert_eq!(
        (cat(node, "lock").await, node.zctl("volumes cat fresh lock").await.succeeded()),
        ("v1\nv1\n".into(), "v1\n".into())
    );
    node.zctl("rollback web").await.refused(&["mounts other things"]);
    node.zctl("volumes rm data").await.refused(&["--yes"]);
    node.zctl("volumes rm data --yes").await.succeeded();
    assert_eq!(fs::read_dir(node.path("data/volumes")).unwrap().count(), 1);

    // Files that have gone are not made up for by an empty directory.
    node.zctl("apps scale web 0").await.succeeded();
    fs::remove_dir_all(node.path("data/volumes")).unwrap();
    node.zctl("apps scale web 1 --detach").await.succeeded();
    eventually(async || node.zctl("apps").await.succeeded(), |apps| apps.contains("zctl volumes restore fresh")).await;

    fs::create_dir(node.path("shared")).unwrap();
    node.write("shared/word", "from the node");
    let (laptop, bound) = (
        node.laptop(&token(node, "ci --project default --role owner").await).await,
        web(&format!("image = '{image}'\nmounts = ['./shared:/shared:ro']")),
    );
    laptop.try_apply(&bound, "").await.refused(&["only an admin", "mounts a path"]);
    node.apply(&bound).await;
    assert_eq!(
        node.script("exec web", "cat /shared/word; ! touch /shared/more 2>/dev/null").await.succeeded(),
        "from the node"
    );
    for command in ["exec web true", "deploy web --image other", "jobs run web --volumes true"] {
        laptop.zctl(command).await.refused(&["only an admin"]);
    }
}

#[tokio::test]
async fn files_go_in_and_out_and_nothing_leads_outside_the_volume() {
    use EntryType::{Char, Directory, Link, Regular, Symlink};
    let node = Node::start("").await;
    node.write("outside", "the node's own");
    node.zctl("volumes add data --node n1").await.succeeded();
    node.zctl("volumes files data").await.refused(&["no files yet"]);
    let (outside, many) =
        (node.path("outside").display().to_string(), (0..600).map(|it| format!("many/{it}")).collect::<Vec<_>>());
    let mut good = vec![
        (Regular, "./a/b é", "first"),
        (Symlink, "near", "a/b é"),
        (Link, "same", "a/b é"),
        (Symlink, "far", &outside),
        (Symlink, "a/up", "../.."),
    ];
    good.extend(many.iter().map(|name| (Regular, name.as_str(), "")));
    node.feed("volumes import data", archive(&good)).await.refused(&["\"far\"", "outside its root"]);
    node.feed("volumes import data --any-links", archive(&good)).await.succeeded();
    assert_eq!((cat(&node, "/near").await, cat(&node, "same").await), ("first".into(), "first".into()));
    assert_eq!(node.listed("volumes files data many").await.len(), 600);
    assert_contains(&node.zctl("volumes files data").await.succeeded(), "near -> a/b é");
    for command in
        ["cat data far", "cat data ../../identity", "cat data a/up/../identity", "files data a/up", "files data .."]
    {
        node.zctl(&format!("volumes {command}")).await.refused(&["outside its root"]);
    }
    node.zctl("volumes cat data a").await.refused(&["not a file"]);

    let whole = archive(&[(Regular, "new", &"x".repeat(2000)), (Regular, "last", "")]);
    node.feed("volumes import data", &whole).await.refused(&["--yes"]);
    for (bad, fault) in [
        (archive(&[(Regular, "../../../outside", "lost")]), "outside its root"),
        (archive(&[(Regular, &outside, "lost")]), "outside its root"),
        (archive(&[(Symlink, "up", "../../.."), (Regular, "up/outside", "lost")]), "outside its root"),
        (archive(&[(Symlink, "up", "../../.."), (Directory, "up", "")]), "outside its root"),
        (archive(&[(Link, "hard", &outside)]), "outside its root"),
        (archive(&[(Char, "null", "")]), "no file, directory or link"),
        (whole[..1000].to_vec(), "archive"),
        (whole[..2560].to_vec(), "cut short"),
        (Vec::new(), "empty"),
        ("not an archive\n".repeat(100).into(), "not a whole tar archive"),
    ] {
        node.feed("volumes import data --yes --any-links", bad).await.refused(&[fault, "as it was"]);
    }
    assert_eq!(fs::read_to_string(&outside).unwrap(), "the node's own");
    assert_eq!(fs::read_dir(node.path("data/volumes")).unwrap().count(), 1);

    node.zctl("volumes export data all.tar").await.succeeded();
    super::images::run(std::process::Command::new("gzip").arg(node.path("all.tar"))).unwrap();
    node.zctl("volumes add copy --node n1").await.succeeded();
    node.zctl("volumes import copy all.tar.gz --any-links").await.succeeded();
    for path in ["/", "a"] {
        assert_eq!(
            node.listed(&format!("volumes files copy {path}")).await,
            node.listed(&format!("volumes files data {path}")).await
        );
    }
    assert_eq!(node.zctl("volumes cat copy near").await.succeeded(), "first");
}
