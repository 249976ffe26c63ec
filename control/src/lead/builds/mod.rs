//! Turns a source or a commit into an image, on one of the nodes.
//!
//! Sources and images are artifacts: the state says which there are, and `upkeep` sees to where they are.

mod git;
mod shelved;
mod upkeep;
mod upload;

use std::collections::HashSet;
use std::io::{self, Seek};
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Semaphore;
use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Artifact, Build, BuildImage, Deployment, Node, Pin, chore};
use zarpa_proto::{source, visit};

pub(super) use self::git::{Checkout, is_same_repository};
use super::Leader;
use super::chores::refusal;
use crate::{now_ms, pki};

/// A node's label: `true` or a project's name for one that builds before others do, and `false` for one that never does.
const BUILDER: &str = "builder";
const CHECKOUTS_AT_ONCE: usize = 4;

/// Whether `node` builds for another project alone, and so must neither hold nor run the images of this one.
pub(super) fn is_reserved(node: &Node, project: &str) -> bool {
    node.labels.get(BUILDER).is_some_and(|it| !["true", "false", project].contains(&it.as_str()))
}

pub(super) struct Office {
    /// The ids of artifacts that a node may hold before the state has them.
    coming: Mutex<HashSet<String>>,
    checkouts: Arc<Semaphore>,
}

impl Default for Office {
    fn default() -> Self {
        Self { coming: Mutex::default(), checkouts: Semaphore::new(CHECKOUTS_AT_ONCE).into() }
    }
}

/// While this is held, no node is told to discard the artifact.
struct Coming<'a>(&'a Office, String);

impl Office {
    fn expect(&self, id: String) -> Coming<'_> {
        self.coming.lock().insert(id.clone());
        Coming(self, id)
    }
}

impl Drop for Coming<'_> {
    fn drop(&mut self) {
        self.0.coming.lock().remove(&self.1);
    }
}

impl Leader {
    /// For the rollout of `deployment`, which one of `nodes` is going to run.
    pub(super) async fn build(
        self: &Arc<Self>,
        deployment: &Deployment,
        mut build: Build,
        nodes: &[Node],
    ) -> Result<Pin, String> {
        let (mut commit, mut packed) = (String::new(), None);
        if !build.git.is_empty() {
            let (checkout, how) = (self.check_out(&deployment.project, &build).await?, build.clone());
            commit.clone_from(&checkout.commit);
            let file = tempfile::tempfile_in(&self.control.config.directory).map_err(|error| error.to_string())?;
            let pack = move || {
                let digest =
                    source::pack(&checkout.directory(&how.context)?, &how.dockerfile, source::Modes::Git, &file)?;
                (&file).rewind().map(|()| (digest, Some(file)))
            };
            let done = tokio::task::spawn_blocking(pack).await.map_err(io::Error::other).flatten();
            (build.source, packed) = done.map_err(|error| format!("commit {commit} can't be built: {error}"))?;
        }
        let build =
            Build { git: String::new(), r#ref: String::new(), context: String::new(), unfenced: false, ..build };
        let pin = self.image_of(deployment, build, packed, nodes).await;
        pin.map(|pin| Pin { commit, ..pin }).map_err(|status| status.message().to_owned())
    }

    /// One that was built from the same is used again, unless the rollout is forced.
    async fn image_of(
        &self,
        deployment: &Deployment,
        build: Build,
        packed: Option<std::fs::File>,
        nodes: &[Node],
    ) -> Result<Pin, Status> {
        let (state, rollout) = (self.state(), deployment.rollout.clone().unwrap_or_default());
        let (builder, architecture) = self
            .builder(deployment, nodes)
            .ok_or_else(|| refusal("no node can build it: see their label `builder`"))?;
        let (project, recipe) =
            (&deployment.project, hex(&sha256(&[build.encode_to_vec(), architecture.into()].concat())));
        let known = state.artifact(project, &recipe).filter(|_| !rollout.force);
        let (stock, source) = (self.stock().await, state.artifact(project, &build.source));
        let holder = |it: &Artifact| stock.iter().find(|(_, stock)| stock.contains(&it.item())).map(|(node, _)| node);
        let (near, far) = visit::pair();
        let (input, _open) = match (
            known.and_then(|it| Some((holder(it), it.image.clone()?))),
            packed,
            source.and_then(|it| Some((holder(it)?, it))),
        ) {
            // With no source left, a backup may still have the image.
            (Some((Some(_), pin)), ..) | (Some((None, pin)), None, None) => return Ok(*pin),
            (_, Some(file), _) => {
                tokio::spawn(async move { near.outbox.pour_all(tokio::fs::File::from(file)).await });
                (far.inbox, far.outbox)
            }
            (_, _, Some((node, source))) => {
                let end = self.begin_chore(node, chore::Kind::Send(source.item())).await?;
                (end.inbox, end.outbox)
            }
            _ => {
                return Err(refusal(format!(
                    "no node that answers has its {}: apply its manifest again",
                    build.origin()
                )));
            }
        };
        let registries = state.under(Key::in_project(Key::REGISTRIES, project, "").as_str(), "");
        let logins = registries.filter_map(|it| {
            if let Kind::Registry(it) = it { self.login(project, &it.host).transpose() } else { None }
        });
        let coming = self.builds.expect(pki::random_id());
        let order = BuildImage {
            id: coming.1.clone(),
            build: Some(build),
            project: project.clone(),
            app: deployment.app_key().as_str().to_owned(),
            task: rollout.task,
            logins: logins.collect::<Result<_, _>>()?,
        };
        let built = self.feed_chore(&builder, chore::Kind::Build(order), input, "the node with its source").await;
        let built = built.map_err(|status| refusal(format!("its build has failed: {}", status.message())))?;
        let pin = Pin { artifact: coming.1.clone(), ..built.image.unwrap_or_default() };
        let (project, id, image) = (project.clone(), coming.1.clone(), Some(pin.clone().into()));
        self.store_artifact(Artifact { project, id, digest: recipe, image, made_ms: now_ms(), spared_until_ms: 0 })
            .await?;
        Ok(pin)
    }

    /// An app is built on the same node each time and in each environment, for the sake of its layer cache.
    fn builder(&self, deployment: &Deployment, nodes: &[Node]) -> Option<(Node, String)> {
        let engine = |node: &Node| {
            let agent = self.heard_from(node.id).agent.filter(|it| it.docker && self.is_live(node.id))?;
            Some(agent.architecture.clone())
        };
        let (state, architecture) = (self.state(), nodes.iter().find_map(engine)?);
        let labelled = state.nodes().filter(|it| !it.cordoned && it.labels.contains_key(BUILDER));
        let rank = |node: &Node| match node.labels.get(BUILDER).map(String::as_str) {
            None => Some(0),
            Some("true") => Some(1),
            Some(project) => (project == deployment.project && project != "false").then_some(2),
        };
        let all = labelled.chain(nodes).filter_map(|node| Some((rank(node)?, node)));
        let draw = |node: &Node| sha256(format!("{} {} {}", deployment.project, deployment.app, node.id).as_bytes());
        let fitting = all.filter(|(_, node)| engine(node).as_ref() == Some(&architecture));
        Some((fitting.max_by_key(|(rank, node)| (*rank, draw(node)))?.1.clone(), architecture))
    }

    async fn store_artifact(&self, artifact: Artifact) -> Result<(), Status> {
        let mut transaction = self.begin(self.own_cause()).await?;
        transaction.set_checkpoint(upkeep::HAS_BEGUN, 1);
        transaction.put(Kind::Artifact(artifact));
        transaction.commit().await.map(drop)
    }
}
