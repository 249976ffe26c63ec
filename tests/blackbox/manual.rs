//! The manual's examples, and what it lists, held against the product.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, stream};

use crate::support::namespace::Namespace;
use crate::support::{Node, python, run, skip, zctl};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let more = ["README.md", "examples/guestbook/README.md"].map(|name| Path::new(ROOT).join(name));
    pages.chain(more).map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

/// Those that begin with a key are parts of a table, and no manifests.
#[tokio::test]
async fn every_manifest_passes_check_and_the_schema() {
    let (place, mut files) = (Node::new(""), vec![format!("{ROOT}/examples/guestbook/zarpa.toml").into()]);
    place.write("Dockerfile", "FROM scratch");
    let is_whole = |block: &&str| ["[", "project", "environment", "name"].iter().any(|it| block.starts_with(it));
    for (path, page) in pages() {
        for block in blocks(&page, "toml").into_iter().filter(is_whole) {
            let name = format!("{}.toml", files.len());
            place.write(&name, block);
            let checked = place.zctl(&format!("check -f {name} --json")).await;
            let errors = serde_json::from_str::<serde_json::Value>(&checked.stdout).unwrap()["errors"].take();
            // An example may name an app of another example, or a file of the reader's.
            let is_excused = |it: &serde_json::Value| {
                ["--assume-app", "No such file"].iter().any(|part| it.to_string().contains(part))
            };
            assert!(errors.as_array().unwrap().iter().all(is_excused), "{}: {errors}\n{block}", path.display());
            files.push(place.path(&name));
        }
    }
    assert!(files.len() > 10);
    let schema = format!("{ROOT}/packaging/zarpa.schema.json");
    run(python("schema.py").arg(schema).arg(zctl().as_std().get_program()).args(files)).await.succeeded();
}

/// The words of a `zctl` command in a line of shell, up to its first argument, and its flags.
fn command(line: &str) -> Option<(Vec<&str>, Vec<&str>)> {
    let line = line.split(" #").next()?.rsplit("| ").find_map(|it| it.trim().strip_prefix("zctl "))?;
    let words: Vec<_> = line.split(' ').take_while(|word| *word != "--").collect();
    let names =
        words.iter().take(3).take_while(|it| it.starts_with(char::is_lowercase) && !it.contains(['.', '/', ':']));
    Some((names.copied().collect(), words.iter().copied().filter(|word| word.starts_with("--")).collect()))
}

#[tokio::test]
async fn every_command_and_flag_in_an_example_exists() {
    let pages: Vec<_> = pages().into_iter().map(|(path, page)| (path, page.replace("\\\n", ""))).collect();
    let lines = pages
        .iter()
        .flat_map(|(path, page)| blocks(page, "sh").into_iter().flat_map(str::lines).map(move |it| (path, it)));
    let commands: Vec<_> = lines.filter_map(|(path, line)| Some((path, line, command(line)?))).collect();
    assert!(commands.len() > 50);
    let check = async |(path, line, (names, flags)): (&PathBuf, &str, (Vec<&str>, Vec<&str>))| {
        let help = run(zctl().args(names).arg("--help")).await;
        let is_listed = |flag: &&str| help.stdout.split([' ', '\n', '[', '=']).any(|word| word == *flag);
        assert!(help.code == Some(0) && flags.iter().all(is_listed), "{}: {line}\n{}", path.display(), help.stderr);
    };
    stream::iter(commands).for_each_concurrent(2, check).await;
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let anchor = |line: &str| {
        let heading = line.strip_prefix('#')?.trim_start_matches(['#', ' ']).to_lowercase();
        Some(heading.replace(' ', "-").replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), ""))
    };
    for (path, page) in pages() {
        for link in page.split("](").skip(1).filter_map(|it| it.split(')').next()).filter(|it| !it.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading =
                || fs::read_to_string(&target).unwrap().lines().filter_map(anchor).any(|it| it == heading);
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{}: {link}", path.display());
        }
    }
}

/// As far as it needs no CA and no registry. The node has the default ports, in a namespace of its own.
#[tokio::test]
async fn getting_started_works_as_it_is_written() {
    let name = format!("zarpa-manual-{}", std::process::id());
    let Ok(namespace) = Namespace::new(name).map_err(|error| skip("root", error)) else { return };
    let mut node = Node::new("--http [::]:80 --https [::]:443");
    node.namespace = Some(namespace.name.clone());
    node.launch().await;
    let page = fs::read_to_string(format!("{ROOT}/docs/getting-started.md")).unwrap();
    let part = page.split_once("## A route").unwrap().1.split_once("## A container").unwrap().0;
    node.write("zarpa.toml", blocks(part, "toml")[0]);
    let lines = blocks(part, "sh").into_iter().flat_map(str::lines).filter(|line| !line.starts_with("zctl acme"));
    let script = lines.fold(
        "trap 'kill $!' EXIT; curl() { command curl --fail --retry 60 --retry-delay 1 \"$@\"; }; zctl() { \"$0\" \"$@\"; }".to_owned(),
        |script, line| script + "\n" + line,
    );
    let mut shell = tokio::process::Command::new("nsenter");
    shell.args([&format!("--net=/run/netns/{}", namespace.name), "sh", "-ec", &script]).arg(&node.binary);
    shell.env("ZARPA_DATA_DIR", node.path("data")).env("no_proxy", "*").current_dir(node.path(""));
    assert_eq!(run(&mut shell).await.succeeded().matches("<h1>Directory listing").count(), 2);
    assert_eq!(node.listed("routes").await.len(), 3);
}

#[tokio::test]
async fn the_metrics_are_those_that_are_listed() {
    let served = Node::start("").await.admin("/metrics").await.body;
    let served: BTreeSet<_> = served.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let page = fs::read_to_string(format!("{ROOT}/docs/observability.md")).unwrap();
    // This node has no mesh.
    let listed = page.split('`').filter(|it| it.starts_with("zarpa_") && !it.starts_with("zarpa_mesh_"));
    assert_eq!(served, listed.collect());
}
