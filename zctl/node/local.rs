//! Joins the edge, the agent and the mesh to the control plane. None of the four knows the others' crates.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustls::sign::CertifiedKey;
use tokio::sync::{Notify, oneshot, watch};
use zarpa_agent::{Agent, Wanted};
use zarpa_control::{Control, LocalMesh, LocalNode};
use zarpa_edge::{Edge, Refused};
use zarpa_proto::key::Key;
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{
    AgentReport, Answer, Delta, Diagnosis, Errand, ExplainRouteRequest, Explanation, Spending, Tick, UpstreamStatus,
    Visit, errand, visit,
};
use zarpa_proto::visit::End;

use super::checkup;
use super::mesh::Wired;
use super::upgrade::Upgrades;

#[derive(Clone)]
pub(super) struct Local {
    pub(super) edge: Arc<Edge>,
    pub(super) agent: Arc<Agent>,
    pub(super) mesh: Option<Wired>,
    pub(super) preloaded: Arc<Mutex<Option<Preloaded>>>,
    pub(super) upgrades: Arc<Upgrades>,
    pub(super) setup: Arc<Setup>,
}

/// What a checkup needs to know.
pub(super) struct Setup {
    pub(super) directory: PathBuf,
    pub(super) docker: Option<String>,
    pub(super) addresses: BTreeMap<&'static str, SocketAddr>,
}

/// The revision that a successor's edge serves ahead of the rest, and what it has refused of that.
pub(super) type Preloaded = (u64, Vec<Refused>);

impl Local {
    /// Passes on what they have to ask of the leader.
    pub(super) fn connect(&self, control: &Arc<Control>) {
        self.mesh.iter().for_each(|mesh| mesh.connect(control.clone()));
        let (Self { edge, agent, .. }, for_edge, for_agent) = (self.clone(), control.clone(), control.clone());
        tokio::spawn(async move {
            while let Some(host) = edge.next_demand().await {
                for_edge.demand(host).await;
            }
        });
        tokio::spawn(async move {
            while let Some((request, wanted)) = agent.next_want().await {
                let control = for_agent.clone();
                tokio::spawn(async move {
                    match wanted {
                        Wanted::Login(answer) => drop(answer.send(control.pull_login(request).await)),
                        Wanted::Image(answer) => drop(answer.send(control.pull_image(request).await)),
                        Wanted::Secrets(answer) => drop(answer.send(control.pull_secrets(request).await)),
                    }
                });
            }
        });
    }

    fn examine(&self) -> Vec<Diagnosis> {
        let Setup { directory, docker, addresses } = &*self.setup;
        let bound: Vec<_> = addresses.iter().map(|(flag, address)| format!("{flag} on {address}")).collect();
        let mesh = match self.mesh.as_ref().map(|mesh| mesh.status().fault) {
            None => Diagnosis::ok("tun", "the mesh is off"),
            Some(fault) if fault.is_empty() => checkup::tun(),
            Some(fault) => {
                Diagnosis::error("tun", format!("the mesh is down: {fault}"), "mend that, or pass --mesh off")
            }
        };
        let ports = Diagnosis::ok("ports", format!("it listens for {}", bound.join(", ")));
        let docker = checkup::docker(docker.as_deref(), self.agent.reports().borrow().docker);
        [vec![ports], checkup::machine(directory), vec![docker, mesh]].concat()
    }
}

impl LocalNode for Local {
    fn apply(&self, delta: &Delta) -> Vec<(Key, String)> {
        self.mesh.iter().for_each(|mesh| mesh.apply(delta));
        let preloaded =
            self.preloaded.lock().ok().and_then(|mut it| it.take()).filter(|(revision, _)| *revision == delta.revision);
        let refused = preloaded.map_or_else(|| self.edge.apply(delta), |(_, refused)| refused);
        self.agent.apply(delta);
        refused.into_iter().map(|refused| (refused.key, refused.reason)).collect()
    }

    fn held(&self, host: &str) -> Option<Arc<CertifiedKey>> {
        self.edge.snapshot().held(host)
    }

    fn ask(&self, host: &str) -> Option<oneshot::Receiver<Result<bool, String>>> {
        self.edge.ask(host)
    }

    fn reports(&self) -> watch::Receiver<AgentReport> {
        self.agent.reports()
    }

    fn run(&self, errand: Errand) -> oneshot::Receiver<Answer> {
        let is_checkup = matches!(errand.kind, Some(errand::Kind::Examine(_)));
        if !is_checkup && !matches!(errand.kind, Some(errand::Kind::Identify(_))) {
            return self.agent.run(errand);
        }
        let (local, (done, answer)) = (self.clone(), oneshot::channel());
        tokio::task::spawn_blocking(move || {
            let (diagnoses, binary) =
                if is_checkup { (local.examine(), None) } else { (Vec::new(), Some(local.upgrades.identify())) };
            let _ = done.send(Answer { id: errand.id, time_ms: now_ms(), diagnoses, binary, ..Answer::default() });
        });
        answer
    }

    fn admit(&self, visit: Visit, end: End) {
        let Some(visit::Kind::Install(install)) = visit.kind else { return self.agent.admit(visit, end) };
        let upgrades = self.upgrades.clone();
        tokio::spawn(async move { upgrades.install(&install, end).await });
    }

    fn traffic(&self) -> Tick {
        self.edge.traffic()
    }

    fn adopt(&self, stream: std::net::TcpStream) {
        self.edge.adopt(stream);
    }

    fn mesh(&self) -> Option<&dyn LocalMesh> {
        Some(self.mesh.as_ref()?)
    }

    fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus> {
        self.edge.upstreams(app)
    }

    fn has_spent(&self) -> &Notify {
        self.edge.meters().has_spent()
    }

    fn spending(&self) -> Spending {
        self.edge.meters().take_spending()
    }

    fn debit(&self, spending: &Spending) {
        self.edge.meters().debit(spending);
    }

    fn explain(&self, request: &ExplainRouteRequest) -> Result<(Explanation, Option<Key>), String> {
        self.edge.explain(request).map_err(|error| error.to_string())
    }
}
