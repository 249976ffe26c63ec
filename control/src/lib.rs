//! The control plane: it keeps the desired state, judges changes to it, and has them served.

mod api;
mod authority;
mod plan;
mod state;
mod store;

use std::collections::BTreeMap;
use std::path::Path;

use parking_lot::Mutex;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    ChangeOptions, Delta, Explanation, Issuer, NodeRevision, Outcome, Problem, UpstreamStatus, Verdict,
};

pub use self::api::service;
pub use self::plan::Proposal;
use self::state::State;
use self::store::Store;
pub use self::store::StoreError;

/// The edge of this node, as far as the control plane needs it.
pub trait LocalEdge: Send + Sync + 'static {
    /// Returns once the change is being served, with a line for each object that was refused.
    fn apply(&self, delta: &Delta) -> Vec<String>;
    fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus>;
    fn explain(&self, url: &str) -> Result<(Explanation, Option<Key>), String>;
}

/// What `status` says of this node.
pub struct NodeInfo {
    pub name: String,
    pub listeners: BTreeMap<String, String>,
}

pub struct Control {
    node: NodeInfo,
    edge: Box<dyn LocalEdge>,
    /// Held from planning a change to serving it, so that changes happen one after another.
    store: Mutex<Store>,
    state: Mutex<State>,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("can't create the cluster CA: {0}")]
    Authority(#[from] rcgen::Error),
}

impl Control {
    /// Loads the store at `path`, or starts a cluster in it, and hands everything to the edge.
    pub fn open(path: &Path, node: NodeInfo, edge: impl LocalEdge) -> Result<Self, OpenError> {
        let store = Store::open(path)?;
        let mut all = store.load()?;
        if all.revision == 0 {
            all = authority::found_cluster(&node.name)?;
            store.commit(&all)?;
        }
        let mut state = State::default();
        state.apply(&all);
        all.put.retain(|object| !matches!(&object.kind, Some(Kind::Issuer(issuer)) if issuer.name == Issuer::ROOT));
        for refusal in edge.apply(&all) {
            tracing::error!("{refusal}");
        }
        Ok(Self { node, edge: Box::new(edge), store: Mutex::new(store), state: Mutex::new(state) })
    }

    fn state(&self) -> State {
        self.state.lock().clone()
    }

    pub fn has_routes(&self) -> bool {
        self.state().route_count() > 0
    }

    pub fn ca_pem(&self) -> String {
        self.state().issuer(Issuer::ROOT).map(|issuer| issuer.cert_pem.clone()).unwrap_or_default()
    }

    /// Judges a proposal and, if it is valid, stores it and has it served. Blocks on the disk.
    pub fn change(&self, proposal: Proposal, options: &ChangeOptions) -> Result<Outcome, StoreError> {
        let store = self.store.lock();
        let state = self.state();
        let mut outcome = Outcome { revision: state.revision(), cluster: state.cluster_name(), ..Outcome::default() };
        let planned = match options.if_revision.filter(|&wanted| wanted != state.revision()) {
            Some(wanted) => {
                let message =
                    format!("the cluster is at revision {}, not {wanted}: look at what changed", state.revision());
                Err(vec![Problem::new("", message)])
            }
            None => plan::plan(&state, proposal, &self.node.name),
        };
        match planned {
            Err(problems) => {
                outcome.set_verdict(Verdict::Invalid);
                outcome.problems = problems;
            }
            Ok(plan) => {
                outcome.set_verdict(Verdict::Valid);
                outcome.changes = plan.changes;
                if !options.dry_run && plan.delta.revision > state.revision() {
                    store.commit(&plan.delta)?;
                    outcome.problems =
                        self.edge.apply(&plan.delta).iter().map(|refusal| Problem::new("", refusal)).collect();
                    outcome.revision = plan.delta.revision;
                    *self.state.lock() = plan.next;
                }
            }
        }
        outcome.nodes = vec![NodeRevision { name: self.node.name.clone(), revision: outcome.revision }];
        Ok(outcome)
    }
}
