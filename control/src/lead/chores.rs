//! Has nodes do work with files, and carries the data: between two of them, and to and from the backup destination.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tonic::Status;
use zarpa_proto::v1::errand::Kind as Errand;
use zarpa_proto::v1::shelf_call::Verb;
use zarpa_proto::v1::{
    Chore, Done, Item, Node, Receive, ShelfCall, Shelving, Snapshot, Visit, chore, frame, shelving, visit,
};
use zarpa_proto::visit::{End, Inbox};

use super::{Leader, errand};
use crate::backup::Shelf;
use crate::visits;

const STOCK_PATIENCE: Duration = Duration::from_secs(15);
const DISCARD_PATIENCE: Duration = Duration::from_secs(600);
const FOLDERS: [&str; 5] = ["config", "keys", "index", "snapshots", "data"];
/// Packs begin at 32 MiB, and grow with the root of a repository's size.
const MAX_PACK: usize = 512 << 20;

/// A lock for each name, for as long as somebody wants it.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub(super) async fn take(&self, name: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut all = self.0.lock();
            all.retain(|_, lock| lock.strong_count() > 0);
            let lock = all.get(name).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(name.to_owned(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

pub(super) fn refusal(why: impl std::fmt::Display) -> Status {
    Status::failed_precondition(why.to_string())
}

pub(super) fn on(node: &Node) -> impl Fn(io::Error) -> Status {
    move |error| refusal(format!("on node {}, {error}", node.name))
}

impl Leader {
    pub(super) async fn begin_chore(&self, node: &Node, kind: chore::Kind) -> Result<End, Status> {
        let kind = Some(visit::Kind::Chore(Chore { kind: Some(kind) }.into()));
        visits::open(&self.control, node, Visit { instance: 0, kind }).await
    }

    /// One that takes its data from `source`. A failure to read that is blamed on `origin`.
    pub(super) async fn feed_chore(
        &self,
        node: &Node,
        kind: chore::Kind,
        mut source: Inbox,
        origin: &str,
    ) -> Result<Done, Status> {
        let End { mut inbox, outbox } = self.begin_chore(node, kind).await?;
        tokio::select! {
            done = inbox.done() => done.map_err(on(node)),
            Err(error) = source.relay(&outbox) => Err(refusal(format!("from {origin}, {error}"))),
        }
    }

    /// `copy` is what `item` is to be there.
    pub(super) async fn copy(&self, from: &Node, item: Item, to: &Node, copy: Item) -> Result<(), Status> {
        let End { inbox, outbox: _open } = self.begin_chore(from, chore::Kind::Send(item)).await?;
        let receive = chore::Kind::Receive(Receive { item: Some(copy), any_links: true });
        self.feed_chore(to, receive, inbox, &format!("node {}", from.name)).await.map(drop)
    }

    pub(super) async fn stock_of(&self, node: &Node) -> Result<Vec<Item>, String> {
        errand(&self.control, node, Errand::TakeStock(true), STOCK_PATIENCE).await.map(|answer| answer.stock)
    }

    /// Of each node that answers.
    pub(super) async fn stock(&self) -> Vec<(Node, Vec<Item>)> {
        let live: Vec<_> = self.state().nodes().filter(|node| self.is_live(node.id)).cloned().collect();
        let answers = join_all(live.iter().map(|node| self.stock_of(node))).await;
        live.into_iter().zip(answers).filter_map(|(node, stock)| Some((node, stock.ok()?))).collect()
    }

    pub(super) async fn holders(&self, item: &Item) -> Vec<Node> {
        self.stock().await.into_iter().filter(|(_, stock)| stock.contains(item)).map(|(node, _)| node).collect()
    }

    pub(super) async fn discard(&self, node: &Node, item: Item) -> Result<(), String> {
        errand(&self.control, node, Errand::Discard(item), DISCARD_PATIENCE).await.map(drop)
    }

    /// The place of one repository at the backup destination.
    pub(super) fn shelf_path(&self, repository: &str) -> String {
        format!("{}/{repository}", self.state().cluster_name())
    }

    /// Has `node` work on a repository, and returns what that has afterwards. The node gets the key of this one alone.
    ///
    /// One node is at it at a time, and a leader that has been replaced lets none at it.
    pub(super) async fn shelve(
        &self,
        node: &Node,
        repository: &str,
        kind: Option<shelving::Kind>,
    ) -> Result<Vec<Snapshot>, Status> {
        let key = ["cipher", "mac"]
            .map(|part| self.seal.derive(format!("snapshots {part} {repository}").as_bytes()))
            .concat();
        let (shelf, path, _turn) =
            (self.backup_shelf()?, self.shelf_path(repository), self.turns.take(repository).await);
        let mut end = self.begin_chore(node, chore::Kind::Shelving(Shelving { key, kind })).await?;
        let serve = async {
            loop {
                match end.inbox.next().await {
                    Some(frame::Kind::Shelf(call)) => answer(&shelf, &path, call, &mut end).await,
                    Some(frame::Kind::Done(done)) => return Ok(done.snapshots),
                    Some(frame::Kind::Error(why)) => Err(io::Error::other(why)),
                    _ => Err(io::Error::other("the connection has ended too soon")),
                }
                .map_err(on(node))?;
            }
        };
        self.ended
            .run_until_cancelled(serve)
            .await
            .unwrap_or_else(|| Err(refusal("the leader has changed meanwhile: try again")))
    }
}

async fn answer(shelf: &Shelf, repository: &str, call: ShelfCall, end: &mut End) -> io::Result<()> {
    let (folder, id) = call.name.split_once('/').unwrap_or((&call.name, ""));
    let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !FOLDERS.contains(&folder) || !(is_id || (id.is_empty() && call.verb() == Verb::List)) {
        return Err(io::Error::other("a file was asked for that no repository has"));
    }
    let (name, mut content) = (format!("{repository}/{}", call.name), Vec::new());
    while let Some(data) = end.inbox.data().await? {
        content.extend_from_slice(&data);
        if content.len() > MAX_PACK {
            return Err(io::Error::other("a file of the repository is over 512 MiB"));
        }
    }
    let line = |(name, size)| format!("{name} {size}\n");
    let answer = match call.verb() {
        Verb::List => shelf.list(&name).await.map(|files| files.into_iter().map(line).collect::<String>().into()),
        Verb::Get if call.length == 0 => shelf.get(&name).await,
        Verb::Get => shelf.get_part(&name, call.offset..call.offset.saturating_add(call.length)).await,
        Verb::Put => shelf.put(&name, content).await.map(|()| Vec::new()),
        Verb::Remove => shelf.remove(&name).await.map(|()| Vec::new()),
    };
    end.outbox.pour_all(&answer.map_err(io::Error::other)?[..]).await
}
