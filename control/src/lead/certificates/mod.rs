//! Gets and renews the cluster's certificates.
//!
//! `step` says what a name needs, `desk` says whose turn it is, and neither does any I/O. This file
//! feeds them changes and the time, and runs the jobs that they hand out.

mod bucket;
mod check;
mod commands;
mod desk;
mod gate;
mod held;
mod job;
mod order;
mod preflight;
mod queue;
mod rejection;
mod report;
mod settings;
mod step;
mod tools;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::Status;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::leaf::Leaf;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Event, Issuance};

use self::desk::Desk;
use self::job::{Done, Job, Setback};
pub(crate) use self::report::Listing;
pub(crate) use self::settings::show_acme;
use self::step::{Chore, Step};
use self::tools::Tools;
use super::Leader;
use crate::now_ms;
use crate::state::State;

const NAME: &str = "certificates";
/// Timers go by the wall clock, which may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const CHORES_RETRY: Duration = Duration::from_secs(1);

/// The leader's part that deals with certificates.
#[derive(Default)]
pub(super) struct Office {
    desk: Mutex<Desk>,
    /// Told when something other than a commit has given the desk work.
    stirred: Notify,
    tools: Mutex<Option<Arc<Tools>>>,
}

pub(super) fn start(leader: &Arc<Leader>) {
    leader.readiness.lock().insert(NAME.to_owned(), "starting".to_owned());
    leader.spawn(run(leader.clone()));
}

async fn run(leader: Arc<Leader>) {
    // A challenge must reach every node that is up, and those are still finding this leader.
    leader.await_all().await;
    let (desk, mut states) = (&leader.office.desk, leader.core().applied.latest.subscribe());
    let (mut seen, mut jobs, mut finished) = (State::default(), JoinSet::new(), Vec::new());
    loop {
        let (state, now) = (states.borrow_and_update().clone(), now_ms());
        let (due, chores) = crate::blocking(|| {
            let mut desk = desk.lock();
            if state.acme().map(|acme| acme.changed_ms) != seen.acme().map(|acme| acme.changed_ms) {
                desk.forgive_all();
            }
            finished.drain(..).for_each(|(job, done)| desk.finish(&state, &job, done, now));
            affected(&state, &seen).iter().for_each(|host| desk.review(&state, host, now));
            desk.review_due(&state, now);
            while let Some(job) = desk.next_job(&state, now) {
                let leader = leader.clone();
                jobs.spawn(async move { (leader.work(&job).await, job) });
            }
            leader.readiness.lock().insert(
                NAME.to_owned(),
                desk.trouble().map_or_else(|| "ready".to_owned(), |why| format!("retrying: {why}")),
            );
            (desk.next_due(), desk.chores())
        })
        .await;
        let has_chores = !chores.is_empty() || unneeded_chains(&state).next().is_some();
        seen = state;
        if has_chores {
            match leader.do_chores(&chores).await {
                Ok(()) => {
                    let (state, mut desk) = (leader.state(), desk.lock());
                    chores.iter().for_each(|host| desk.review(&state, host, now_ms()));
                }
                Err(_) => sleep(CHORES_RETRY).await,
            }
        } else {
            let wait =
                due.map_or(LONGEST_SLEEP, |due| Duration::from_millis(due.saturating_sub(now)).min(LONGEST_SLEEP));
            tokio::select! {
                _ = states.changed() => {}
                () = leader.office.stirred.notified() => {}
                () = sleep(wait) => {}
                Some(Ok((done, job))) = jobs.join_next() => finished.push((job, done)),
            }
        }
        finished.extend(std::iter::from_fn(|| jobs.try_join_next()).flatten().map(|(done, job)| (job, done)));
    }
}

/// The names whose step may differ between two states.
fn affected(state: &State, earlier: &State) -> BTreeSet<String> {
    let mut hosts = BTreeSet::new();
    for key in state.changed_since(earlier) {
        match host_in(key) {
            Some(host) if !host.starts_with('*') => drop(hosts.insert(host.to_owned())),
            None if ![Key::CLUSTER, Key::ACME].contains(&key.as_str()) => {}
            // A wildcard or a setting bears on names that no index lists, and seldom changes.
            _ => {
                let nothing = State::default();
                hosts.extend(
                    state
                        .changed_since(&nothing)
                        .chain(state.changed_since(earlier))
                        .filter_map(host_in)
                        .map(str::to_owned),
                );
                hosts.extend(report::cluster_names(state).chain(report::cluster_names(earlier)));
                break;
            }
        }
    }
    hosts
}

fn host_in(key: &Key) -> Option<&str> {
    match key.named() {
        Named::Route { host, .. } | Named::Held { host } => Some(host),
        _ => [Key::ISSUANCES, Key::DEMANDS].iter().find_map(|kind| key.as_str().strip_prefix(kind)),
    }
}

fn unneeded_chains(state: &State) -> impl Iterator<Item = Key> {
    state.under(Key::CHAINS, "").map(Kind::key).filter(|key| !state.is_needed(key))
}

impl Leader {
    async fn work(self: &Arc<Self>, job: &Job) -> Done {
        let tools = match self.tools() {
            Ok(tools) => tools,
            Err(status) => return Done::Failed { setback: status.into(), ordered: false },
        };
        let done = match job {
            Job::Check(host) => match self.preflight(&tools, host).await {
                Ok(cleared) => cleared.map_or(Done::Settled, Done::Cleared),
                Err(setback) => Done::Failed { setback, ordered: false },
            },
            Job::Order { host, cleared, directory, .. } => self.obtain(&tools, host, cleared, directory).await,
            Job::Abandon(host) => match self.abandon(&tools, host).await {
                Ok(()) => Done::Settled,
                Err(status) => Done::Failed { setback: status.into(), ordered: false },
            },
            Job::Advise(host) => {
                let held = self.state().held(host).cloned().unwrap_or_default();
                match tools.ca(&held.directory).zip(Leaf::parse(&held.leaf).ok().and_then(|leaf| leaf.renewal_id)) {
                    Some((ca, id)) => Done::Advised(ca.advice(&id).await),
                    None => Done::Advised(Ok(None)),
                }
            }
        };
        if let Done::Failed { setback, .. } = &done {
            self.tell_of(job.host(), setback);
        }
        done
    }

    /// A customer's DNS is often late, which is no event. A renewal that is held up is one, once.
    fn tell_of(self: &Arc<Self>, host: &str, setback: &Setback) {
        if self.state().held(host).is_some() && self.office.desk.lock().setback(host).is_none() {
            let (subject, message) = (host.to_owned(), setback.reason.clone());
            tracing::warn!("the renewal of the certificate for {host} is held up: {message:?}");
            self.note(
                self.own_cause(),
                Event { r#type: "certificate.delayed".into(), subject, message, ..Event::default() },
            );
        }
    }

    /// Each is decided again, since the state may have moved on.
    async fn do_chores(&self, hosts: &[String]) -> Result<(), Status> {
        let mut transaction = self.begin(self.own_cause()).await?;
        let (state, now) = (transaction.state.clone(), transaction.now);
        for host in hosts {
            let Step::Chore(chore) = step::next(&state, host, None, now) else { continue };
            let issuance =
                state.issuance(host).cloned().unwrap_or(Issuance { host: host.clone(), ..Issuance::default() });
            match chore {
                Chore::Release => transaction.put(Kind::Issuance(Issuance { released_ms: now, ..issuance })),
                Chore::Reclaim => transaction.put(Kind::Issuance(Issuance { released_ms: 0, ..issuance })),
                Chore::Forget(kind) => transaction.remove(&Key::of(kind, host)),
            }
        }
        unneeded_chains(&state).for_each(|key| transaction.remove(&key));
        if !transaction.is_empty() {
            transaction.commit().await?;
        }
        Ok(())
    }
}
