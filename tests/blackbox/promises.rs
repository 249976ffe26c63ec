//! What was written against an earlier version, or stored by one, works with this one.
//!
//! Each folder of `tests/fixtures` is what `scripts/fixture` has had one version store. None is ever changed.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use prost_reflect::{DescriptorPool, Kind};

use crate::support::Protocol::H1;
use crate::support::{Client, Node, assert_contains, eventually, get, images, run, zctl};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const PASSPHRASE: &str = "the passphrase of a fixture";

fn fixtures() -> Vec<PathBuf> {
    let all = fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path());
    Some(all.filter(|path| path.is_dir()).collect::<Vec<_>>()).filter(|all| !all.is_empty()).unwrap()
}

async fn has_all_of(node: &Node, fixture: PathBuf) {
    let read = |name: &str| fs::read_to_string(fixture.join(name)).unwrap();
    assert_eq!(node.get("plain.test").await.body, "kept");
    let client = Client::secure(node.address("https"), H1, "secure.test", &read("ca.pem")).await.unwrap();
    assert_eq!(client.fetch(get("secure.test", "/")).await.body, "kept");
    assert_eq!(node.zctl("secrets reveal key").await.succeeded(), "a secret\n");
    assert_contains(&node.laptop(read("token").trim()).await.zctl("routes").await.succeeded(), "by-hand.test");
    assert_contains(&node.zctl("audit").await.succeeded(), "secrets set");
    // Its image is tried again, as no engine has run it. Nothing else differs.
    let planned =
        node.zctl(&format!("apply --dry-run --json -f {}", fixture.join("zarpa.toml").display())).await.json();
    assert!(planned["changes"].as_array().unwrap().iter().all(|it| it["kind"] == "deployment"), "{planned}");
    eventually(async || node.zctl("volumes cat data word").await.stdout, |word| word == "stored\n").await;
    node.zctl("routes add new.test --to :1").await.succeeded();
}

#[tokio::test]
async fn the_data_directory_of_each_format_opens_whole() {
    for fixture in fixtures() {
        let mut node = Node::new("--api 127.0.0.1:0");
        images::run(Command::new("tar").arg("-xf").arg(fixture.join("data.tar.gz")).current_dir(node.path("")))
            .unwrap();
        node.launch().await;
        has_all_of(&node, fixture).await;
    }
}

#[tokio::test]
async fn the_backup_of_each_format_restores_whole() {
    for fixture in fixtures() {
        let mut node = Node::new("--api 127.0.0.1:0");
        images::run(Command::new("tar").arg("-xf").arg(fixture.join("backup.tar.gz")).current_dir(node.path("")))
            .unwrap();
        node.feed("restore safe", PASSPHRASE).await.succeeded();
        node.launch().await;
        node.feed("backup set safe --every off", PASSPHRASE).await.succeeded();
        // The restore by itself has looked where the backup was made, and may be at it again.
        eventually(async || node.zctl("volumes restore data --yes").await, |ran| ran.code == Some(0)).await;
        has_all_of(&node, fixture).await;
    }
}

/// A line for each method, field and value, with all of it that a program may rely on.
fn protobuf() -> BTreeSet<String> {
    let (pool, mut lines) = (DescriptorPool::decode(zarpa_proto::v1::DESCRIPTORS).unwrap(), BTreeSet::new());
    for method in pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()) {
        let [input, output] =
            [(method.is_client_streaming(), method.input()), (method.is_server_streaming(), method.output())]
                .map(|(is_stream, it)| format!("{}{}", if is_stream { "stream " } else { "" }, it.name()));
        lines.insert(format!("{}({input}) {output}", method.full_name()));
    }
    for field in pool.all_messages().flat_map(|message| message.fields().collect::<Vec<_>>()) {
        let kind = match field.kind() {
            Kind::Message(it) => it.name().to_owned(),
            Kind::Enum(it) => it.name().to_owned(),
            scalar => format!("{scalar:?}"),
        };
        let group = field.containing_oneof().map(|it| format!(" in {}", it.name())).unwrap_or_default();
        let many = if field.is_list() || field.is_map() { "repeated " } else { "" };
        lines.insert(format!("{} = {} {many}{kind}{group}", field.full_name(), field.number()));
    }
    for it in pool.all_enums() {
        lines.extend(it.values().map(|value| format!("{}.{} = {}", it.full_name(), value.name(), value.number())));
    }
    lines.into_iter().filter_map(|line| Some(line.strip_prefix("zarpa.v1.")?.to_owned())).collect()
}

/// A line for each command and each flag, as the completions for bash have them.
async fn commands() -> BTreeSet<String> {
    let script = run(zctl().args(["completions", "bash"])).await.succeeded();
    let (mut lines, mut command) = (BTreeSet::new(), String::new());
    for line in script.lines().map(str::trim) {
        if let Some(name) = line.strip_suffix(')').filter(|it| it.starts_with("zctl") && !it.contains(',')) {
            command = name.replace("__subcmd__", " ").replace("__", " ");
        } else if let Some(words) = line.strip_prefix("opts=\"").filter(|_| !command.contains("help")) {
            let words = words
                .trim_end_matches('"')
                .split(' ')
                .filter(|it| it.starts_with(|it: char| it == '-' || it.is_lowercase()));
            // A global flag is listed once.
            let own: Vec<_> = words
                .filter(|it| *it != "help" && !(it.starts_with('-') && lines.contains(&format!("zctl {it}"))))
                .collect();
            lines.extend(own.into_iter().map(|word| format!("{command} {word}")));
        }
    }
    lines
}

/// `GROW=1` adds what is new to the lists. Nothing takes a line out.
#[tokio::test]
async fn the_api_and_the_command_line_only_grow() {
    for (name, now) in [("api.txt", protobuf()), ("commands.txt", commands().await)] {
        let file = format!("{FIXTURES}/{name}");
        let promised: BTreeSet<_> = fs::read_to_string(&file).unwrap().lines().map(str::to_owned).collect();
        assert_eq!(Vec::from_iter(promised.difference(&now)), [""; 0], "these have gone or changed");
        if std::env::var_os("GROW").is_some() {
            fs::write(file, now.into_iter().map(|line| line + "\n").collect::<String>()).unwrap();
        } else {
            assert_eq!(Vec::from_iter(now.difference(&promised)), [""; 0], "these are new: run this test with GROW=1");
        }
    }
}
