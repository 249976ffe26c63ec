//! Says of each name how its certificate stands, in plain words.

use std::collections::HashMap;

use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::leaf::Leaf;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{DomainStatus, Held};

use super::desk::{Desk, Standing};
use super::job::Blame;
use super::step;
use crate::lead::Leader;
use crate::now_ms;
use crate::plan::{Want, serving_route, want};
use crate::state::State;

const PENDING: &str = "pending";
const ISSUED: &str = "issued";
const FAILED: &str = "failed";

/// The names that the cluster itself may need a certificate for.
pub(super) fn cluster_names(state: &State) -> impl Iterator<Item = String> + use<> {
    let cluster = state.cluster();
    [format!("*.{}", cluster.domain), cluster.api_name.clone()]
        .into_iter()
        .filter(|name| !["*.", ""].contains(&name.as_str()))
}

pub(crate) struct Listing<'a> {
    state: &'a State,
    /// Only the leader knows what is under way.
    desk: Option<&'a Desk>,
    positions: HashMap<&'a str, u32>,
    now: u64,
}

impl Listing<'_> {
    pub(crate) fn with<T>(state: &State, leader: Option<&Leader>, read: impl FnOnce(&Listing<'_>) -> T) -> T {
        let desk = leader.map(|leader| leader.office.desk.lock());
        let positions = desk.as_deref().map(Desk::positions).unwrap_or_default();
        read(&Listing { state, desk: desk.as_deref(), positions, now: now_ms() })
    }

    /// Every name that might be listed, once, each with the token of the page that follows it.
    pub(crate) fn hosts(&self, after: &str) -> impl Iterator<Item = (Key, String)> {
        let state = self.state;
        let own = cluster_names(state)
            .map(|host| (Key::of("cluster/", &host), host))
            .filter(move |(key, _)| key.as_str() > after);
        let demanded = state.under(Key::DEMANDS, after).filter_map(|object| match object {
            Kind::Demand(demand) => Some((object.key(), demand.host.clone())),
            _ => None,
        });
        let mut last = None;
        let routed =
            state.routes(after).map(|route| &route.host).filter(move |host| last.replace(*host) != Some(*host));
        // '0' follows '/', so that token lies just past all of a host's routes.
        let routed = routed.map(|host| (Key::route(host, "0"), host.clone()));
        own.chain(demanded).filter(|(_, host)| state.routes_of(host).next().is_none()).chain(routed)
    }

    /// `None` for a name that is not served over TLS.
    pub(crate) fn describe(&self, host: &str) -> Option<DomainStatus> {
        let (state, route) = (self.state, serving_route(self.state, host));
        let mut it = DomainStatus { host: host.to_owned(), status: ISSUED.to_owned(), ..DomainStatus::default() };
        if let Some(route) = route {
            (it.project, it.environment) = (route.project.clone(), route.environment.clone());
            it.app = route.apps().iter().map(|(app, _)| *app).collect::<Vec<_>>().join(",");
            it.like = route.follows().unwrap_or_default().to_owned();
        }
        let held = step::covering(state, host)
            .into_iter()
            .chain(state.held(host).filter(|held| step::may_use(state, held, host)))
            .max_by_key(|held| held.not_after_ms);
        match (want(state, host), held) {
            (Want::Nothing, _) => return None,
            (Want::Internal, _) => self.internal(&mut it, ""),
            (Want::NotAcme(why), None) => self.internal(&mut it, why),
            (Want::Own(id), _) => {
                let Some(Kind::Certificate(certificate)) = state.get(&Key::certificate(id)) else { return None };
                let leaf = Leaf::from_pem(&certificate.chain_pem).ok()?;
                if let Some(fault) = leaf.wrong_dates(self.now) {
                    (it.status, it.reason) = (FAILED.to_owned(), fault);
                }
                (it.source, it.issuer, it.not_after_ms) = ("own".to_owned(), leaf.issuer, leaf.not_after_ms);
            }
            (Want::OnDemand, None) => {
                (it.source, it.reason) =
                    ("on-demand".to_owned(), "each name gets a certificate once the app allows it".to_owned());
            }
            (Want::Impossible(why), None) => {
                (it.source, it.status, it.reason) = ("acme".to_owned(), FAILED.to_owned(), why.to_owned());
            }
            (Want::NotAcme(_) | Want::OnDemand | Want::Impossible(_), Some(held)) => {
                self.holding(&mut it, held);
                "ACME will not renew it".clone_into(&mut it.reason);
            }
            (Want::Acme, held) => self.managed(&mut it, held),
        }
        Some(it)
    }

    fn internal(&self, it: &mut DomainStatus, why: &str) {
        (it.source, it.reason) = ("internal".to_owned(), why.to_owned());
        it.issuer = format!("cluster CA {}", self.state.cluster().name);
    }

    fn holding(&self, it: &mut DomainStatus, held: &Held) {
        (it.issuer, it.not_after_ms) = (held.issuer.clone(), held.not_after_ms);
        let source = if held.directory.is_empty() {
            "imported"
        } else if held.host == it.host {
            "acme"
        } else {
            "wildcard"
        };
        it.source = source.to_owned();
        it.status = if held.not_after_ms > self.now { ISSUED } else { FAILED }.to_owned();
    }

    fn managed(&self, it: &mut DomainStatus, held: Option<&Held>) {
        let state = self.state;
        // A host that waits for its wildcard stands as that does.
        let subject =
            step::relied_on(state, &it.host).filter(|_| state.issuance(&it.host).is_none_or(|it| it.order.is_none()));
        let subject = subject.unwrap_or_else(|| it.host.clone());
        let (issuance, setback) = (state.issuance(&subject), self.desk.and_then(|desk| desk.setback(&subject)));
        let standing = self.desk.map_or(Standing::Idle, |desk| desk.standing(&subject));
        let rejected = issuance.map(|it| it.reason.as_str()).filter(|reason| !reason.is_empty());
        let trouble = self.desk.and_then(Desk::trouble).filter(|_| matches!(standing, Standing::Queued));
        let wrong = setback.map(|it| it.reason.as_str()).or(rejected).or(trouble);

        match held {
            // It is not issued until every node has it.
            Some(held) if held.host != subject || !matches!(standing, Standing::Ordering { is_first: true }) => {
                self.holding(it, held);
                let lead = if it.status == ISSUED { "its renewal is held up" } else { "it has expired" };
                it.reason = wrong
                    .map(|why| format!("{lead}: {why}"))
                    .unwrap_or_else(|| if it.status == ISSUED { String::new() } else { lead.to_owned() });
            }
            _ => {
                let has_failed = match setback {
                    Some(setback) => setback.blame == Blame::Setup,
                    None => issuance
                        .is_some_and(|it| it.rounds > 0 && it.failed_methods.is_empty() && it.next_try_ms > self.now),
                };
                let method =
                    issuance.and_then(|it| it.order.as_ref()).map(|order| format!(", by {}", order.method().word()));
                it.reason = match (&standing, wrong) {
                    (Standing::Ordering { .. }, _) if setback.is_none() => {
                        format!("it is being ordered{}", method.unwrap_or_default())
                    }
                    (_, Some(why)) => why.to_owned(),
                    (Standing::Queued, None) => "it is waiting for its turn with the CA".to_owned(),
                    _ if self.desk.is_none() => "it is waiting for a leader".to_owned(),
                    _ => "its DNS records are being checked".to_owned(),
                };
                it.status = if has_failed { FAILED } else { PENDING }.to_owned();
                it.source = if host::wildcard_over(&it.host).as_ref() == Some(&subject) { "wildcard" } else { "acme" }
                    .to_owned();
            }
        }
        if let Some(desk) = self.desk {
            it.next_try_ms = desk.next_try(state, &subject, self.now);
            // One that is only being looked at again is not in line.
            if setback.is_none_or(|it| matches!(it.blame, Blame::Ca(..))) {
                it.queue_position = self.positions.get(subject.as_str()).copied().unwrap_or_default();
            }
            if it.queue_position > 0 || matches!(standing, Standing::Ordering { .. }) {
                it.expected_ms = desk.expected(state, it.queue_position, self.now);
            }
        }
    }
}
