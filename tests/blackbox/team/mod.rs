//! What a team needs to run a cluster: people, secrets, a look inside, alerts, backups and upgrades.

mod alerts;
mod audit;
mod backups;
mod dashboard;
mod doctor;
mod fence;
pub(crate) mod inside;
mod people;
mod sealing;
mod secrets;
mod stats;
mod upgrade;
mod walk;

use crate::support::{Node, token};

const CONTROL: &str = "--role control";
const WORKER: &str = "--role worker";
const PASSWORD: &str = "correct horse";
const PASSPHRASE: &str = "a long recovery passphrase";

/// The laptop of a user who has accepted an invitation. `arguments` are those of `users invite`.
async fn user(node: &Node, arguments: &str) -> Node {
    let (invitation, laptop) = (node.zctl(&format!("users invite {arguments}")).await.succeeded(), Node::remote());
    laptop.feed(&format!("login {invitation}"), PASSWORD).await.succeeded();
    laptop
}

/// That of a token. `arguments` are those of `tokens add`.
async fn holder(node: &Node, arguments: &str) -> Node {
    node.laptop(&token(node, arguments).await).await
}

/// One field of each item that a command lists.
async fn column(node: &Node, command: &str, field: &str) -> Vec<String> {
    node.listed(command).await.iter().map(|it| it[field].as_str().unwrap_or_default().to_owned()).collect()
}
