//! Whose turn it is. Each name is in one place at a time: at rest, on a timer, in a queue, or at work.

use std::collections::{BTreeSet, HashMap};

use zarpa_proto::v1::{Authority, Held};

use super::gate::Gates;
use super::job::{Blame, Cleared, Done, Job, Setback};
use super::queue::{Queue, Ticket, Urgency};
use super::step::{self, DAY_MS, Step, authorities};
use crate::acme::Window;
use crate::plan::serving_route;
use crate::state::State;

/// Jobs of each kind that run at once.
const MAX_CHECKS: usize = 32;
const MAX_ORDERS: usize = 32;
const MAX_ADVICE: usize = 4;
const MAX_CHORES: usize = 2000;
/// How far down the line a name for the other CA is looked for, while the first name has to wait.
const LOOK_AHEAD: usize = 256;
const HOPELESS_AFTER: u32 = 4;

/// A setback is looked into again after a fifth of the time that it has lasted, within these.
const RECHECK_MS: (u64, u64) = (2000, 300_000);
/// Between requests for advice on one certificate: by default, and the least whatever the CA says.
const ADVISE_EVERY_MS: u64 = 6 * 3_600_000;
const MIN_ADVISE_MS: u64 = 60_000;
/// What one order takes at a public CA, for estimates.
const ORDER_MS: u64 = 10_000;

#[derive(Default)]
pub(super) struct Desk {
    entries: HashMap<String, Entry>,
    timers: BTreeSet<(u64, String)>,
    to_check: Queue,
    to_order: Queue,
    to_advise: Queue,
    chores: BTreeSet<String>,
    /// Jobs at work: checks, orders and requests for advice.
    running: [usize; 3],
    gates: Gates,
    /// When the first in `to_order` may go.
    opens_at: Option<u64>,
}

#[derive(Default)]
struct Entry {
    place: Place,
    setback: Option<Lasting>,
    advice: Option<Advice>,
}

#[derive(Default)]
enum Place {
    #[default]
    Resting,
    Timer(u64),
    Chore,
    ToAbandon(Ticket),
    ToCheck(Ticket),
    ToOrder(Ticket, Cleared),
    ToAdvise(Ticket),
    /// `is_first` while an order runs for a name that no node had a certificate for.
    Working {
        is_order: bool,
        is_first: bool,
    },
}

pub(super) struct Lasting {
    pub(super) setback: Setback,
    is_from_check: bool,
    since_ms: u64,
    again_ms: u64,
}

#[derive(Clone, Copy)]
struct Advice {
    /// Tells the certificate that it is about from the next.
    obtained_ms: u64,
    window: Option<Window>,
    has_asked: bool,
    again_ms: u64,
}

/// Where a name stands, for listings.
pub(super) enum Standing {
    Idle,
    Checking,
    Queued,
    Ordering { is_first: bool },
}

impl Desk {
    /// Puts `host` where the state says that it belongs. One at work is reviewed when it has finished.
    pub(super) fn review(&mut self, state: &State, host: &str, now: u64) {
        let mut entry = self.entries.remove(host).unwrap_or_default();
        if !matches!(entry.place, Place::Working { .. }) {
            self.place(state, host, &mut entry, now);
        }
        if !matches!(entry.place, Place::Resting) {
            self.entries.insert(host.to_owned(), entry);
        }
    }

    fn place(&mut self, state: &State, host: &str, entry: &mut Entry, now: u64) {
        let held = state.held(host).filter(|held| authorities(state).any(|ca| ca.directory == held.directory));
        entry.advice = held.map(|held| {
            let known = entry.advice.filter(|advice| advice.obtained_ms == held.obtained_ms);
            known.unwrap_or_else(|| Advice::none_yet(held, self.entries.len(), now))
        });
        let again = entry.setback.as_ref().map_or(0, |it| it.again_ms);
        let step = step::next(state, host, entry.advice.and_then(|advice| advice.window), now);
        if !matches!(step, Step::Obtain(at) if at <= now) && step != Step::Abandon {
            entry.setback = None;
        }
        let is_waiting = matches!(entry.place, Place::ToCheck(_) | Place::ToOrder(..));
        if is_waiting && matches!(step, Step::Obtain(at) if at <= now) {
            return;
        }
        self.vacate(host, &mut entry.place);
        // The CA has the last word before a renewal, and may know of a reason for an early one.
        let advise_at =
            |at: u64| entry.advice.map_or(u64::MAX, |it| if it.has_asked { it.again_ms } else { it.again_ms.min(at) });
        entry.place = match step {
            Step::Rest => Place::Resting,
            Step::Wait(at) => self.set_timer(host, at),
            Step::Chore(_) => {
                self.chores.insert(host.to_owned());
                Place::Chore
            }
            Step::Abandon if again > now => self.set_timer(host, again),
            Step::Abandon => Place::ToAbandon(self.to_check.join(host, "", Urgency::Begun)),
            Step::Obtain(at) if advise_at(at) <= now => Place::ToAdvise(self.to_advise.join(host, "", Urgency::New)),
            Step::Obtain(at) if at.max(again) > now => self.set_timer(host, at.max(again).min(advise_at(at))),
            Step::Obtain(_) => Place::ToCheck(join(&mut self.to_check, state, host)),
        };
    }

    fn set_timer(&mut self, host: &str, at: u64) -> Place {
        self.timers.insert((at, host.to_owned()));
        Place::Timer(at)
    }

    fn vacate(&mut self, host: &str, place: &mut Place) {
        match std::mem::take(place) {
            Place::Timer(at) => drop(self.timers.remove(&(at, host.to_owned()))),
            Place::Chore => drop(self.chores.remove(host)),
            Place::ToAbandon(ticket) | Place::ToCheck(ticket) => self.to_check.leave(ticket),
            Place::ToOrder(ticket, _) => self.to_order.leave(ticket),
            Place::ToAdvise(ticket) => self.to_advise.leave(ticket),
            Place::Resting | Place::Working { .. } => {}
        }
    }

    pub(super) fn review_due(&mut self, state: &State, now: u64) {
        let due: Vec<_> = self.timers.iter().take_while(|(at, _)| *at <= now).map(|(_, host)| host.clone()).collect();
        due.iter().for_each(|host| self.review(state, host, now));
    }

    pub(super) fn next_due(&self) -> Option<u64> {
        self.timers.first().map(|(at, _)| *at).into_iter().chain(self.opens_at).min()
    }

    pub(super) fn next_job(&mut self, state: &State, now: u64) -> Option<Job> {
        let job = self.next_order(state, now).or_else(|| {
            let first = |queue: &Queue, has_room: bool| queue.hosts().next().filter(|_| has_room).map(str::to_owned);
            match first(&self.to_check, self.running[0] < MAX_CHECKS) {
                Some(host) if matches!(self.entries.get(&host)?.place, Place::ToAbandon(_)) => Some(Job::Abandon(host)),
                Some(host) => Some(Job::Check(host)),
                None => first(&self.to_advise, self.running[2] < MAX_ADVICE).map(Job::Advise),
            }
        })?;
        let mut entry = self.entries.remove(job.host())?;
        self.vacate(job.host(), &mut entry.place);
        entry.place =
            Place::Working { is_order: matches!(job, Job::Order { .. }), is_first: state.held(job.host()).is_none() };
        self.entries.insert(job.host().to_owned(), entry);
        self.running[kind(&job)] += 1;
        Some(job)
    }

    fn next_order(&mut self, state: &State, now: u64) -> Option<Job> {
        self.opens_at = None;
        let reach = if authorities(state).count() > 1 { LOOK_AHEAD } else { 1 };
        for host in self.to_order.hosts().take(reach).filter(|_| self.running[1] < MAX_ORDERS) {
            let Place::ToOrder(_, cleared) = &self.entries.get(host)?.place else { continue };
            let Some(ca) = self.gates.choose(state, host, &cleared.directories, now) else {
                return Some(Job::Check(host.to_owned()));
            };
            let order = step::open_order(state, host, now);
            let (bucket, paid) = (self.gates.bucket(state, ca), order.is_none_or(|it| it.directory != ca.directory));
            let opens_at = self.gates.paused_until(ca).max(if paid { bucket.gives(1, now) } else { 0 });
            if opens_at > now {
                self.opens_at = Some(opens_at.min(self.opens_at.unwrap_or(u64::MAX)));
                continue;
            }
            if paid {
                self.gates.set_bucket(ca, bucket.taken_from(now));
            }
            return Some(Job::Order {
                host: host.to_owned(),
                cleared: cleared.clone(),
                directory: ca.directory.clone(),
                paid,
            });
        }
        None
    }

    pub(super) fn finish(&mut self, state: &State, job: &Job, done: Done, now: u64) {
        self.running[kind(job)] -= 1;
        let Some(entry) = self.entries.get_mut(job.host()) else { return };
        entry.place = Place::Resting;
        if let (Job::Order { directory, paid: true, .. }, Done::Withdrawn | Done::Failed { ordered: false, .. }) =
            (job, &done)
            && let Some(ca) = authorities(state).find(|ca| ca.directory == *directory)
        {
            self.gates.set_bucket(ca, self.gates.bucket(state, ca).given_back());
        }
        match done {
            Done::Cleared(cleared) => {
                // One that came later than the check lasts, so that its back-off grows.
                entry.setback.take_if(|it| it.is_from_check);
                entry.place = Place::ToOrder(join(&mut self.to_order, state, job.host()), cleared);
            }
            Done::Settled => {
                entry.setback = None;
                if let Job::Order { directory, .. } = job {
                    self.gates.worked(directory, now);
                }
            }
            Done::Withdrawn => {}
            Done::Failed { setback, .. } => {
                if let Blame::Ca(directory, until) = &setback.blame {
                    self.gates.failed(directory, &setback.reason, *until, now);
                }
                let since_ms = entry.setback.as_ref().map_or(now, |it| it.since_ms);
                let again_ms = now + (now.saturating_sub(since_ms) / 5).clamp(RECHECK_MS.0, RECHECK_MS.1);
                entry.setback =
                    Some(Lasting { setback, is_from_check: matches!(job, Job::Check(_)), since_ms, again_ms });
            }
            Done::Advised(answer) => {
                if let Some(advice) = &mut entry.advice {
                    let again = answer.as_ref().ok().and_then(|given| given.as_ref()?.1);
                    let wait = again.map_or(ADVISE_EVERY_MS, |again| again.as_secs().saturating_mul(1000));
                    advice.window = answer.map_or(advice.window, |given| given.map(|(window, _)| window));
                    (advice.has_asked, advice.again_ms) = (true, now + wait.clamp(MIN_ADVISE_MS, DAY_MS));
                }
            }
        }
        self.review(state, job.host(), now);
    }

    pub(super) fn chores(&self) -> Vec<String> {
        self.chores.iter().take(MAX_CHORES).cloned().collect()
    }

    /// Has `host` looked into again at once.
    pub(super) fn forgive(&mut self, state: &State, host: &str, now: u64) {
        self.entries.get_mut(host).into_iter().for_each(|entry| entry.setback = None);
        self.review(state, host, now);
    }

    /// After a change of settings, nothing that was found out holds. Every name must then be reviewed.
    pub(super) fn forgive_all(&mut self) {
        self.gates.forgive();
        for (host, mut entry) in std::mem::take(&mut self.entries) {
            entry.setback = None;
            if matches!(entry.place, Place::ToOrder(..)) {
                self.vacate(&host, &mut entry.place);
            }
            self.entries.insert(host, entry);
        }
    }

    pub(super) fn full_ms(&self, state: &State, ca: &Authority) -> u64 {
        self.gates.bucket(state, ca).full_ms
    }

    pub(super) fn trouble(&self) -> Option<&str> {
        self.gates.trouble()
    }

    pub(super) fn backlog(&self) -> usize {
        self.to_check.hosts().len() + self.to_order.hosts().len()
    }

    pub(super) fn setback(&self, host: &str) -> Option<&Setback> {
        self.entries.get(host)?.setback.as_ref().map(|it| &it.setback)
    }

    /// When `host` will next be tried, or renewed; zero if that is now or never.
    pub(super) fn next_try(&self, state: &State, host: &str, now: u64) -> u64 {
        let entry = self.entries.get(host);
        let again = entry.and_then(|it| it.setback.as_ref()).map_or(0, |it| it.again_ms);
        match step::next(state, host, entry.and_then(|it| it.advice?.window), now) {
            Step::Obtain(at) if at.max(again) > now => at.max(again),
            _ => 0,
        }
    }

    pub(super) fn standing(&self, host: &str) -> Standing {
        match self.entries.get(host).map(|entry| &entry.place) {
            Some(Place::ToCheck(_) | Place::Working { is_order: false, is_first: true }) => Standing::Checking,
            Some(Place::ToOrder(..)) => Standing::Queued,
            Some(&Place::Working { is_order: true, is_first }) => Standing::Ordering { is_first },
            _ => Standing::Idle,
        }
    }

    /// Each waiting name's position, from 1. Those that are still to be checked come last.
    pub(super) fn positions(&self) -> HashMap<&str, u32> {
        self.to_order.hosts().chain(self.to_check.hosts()).zip(1..).collect()
    }

    /// When the name at `position` should have its certificate; zero stands for one being ordered.
    pub(super) fn expected(&self, state: &State, position: u32, now: u64) -> u64 {
        let turn =
            |ca: &Authority| self.gates.bucket(state, ca).gives(position.into(), now).max(self.gates.paused_until(ca));
        let by_slots = now + u64::from(position) / MAX_ORDERS as u64 * ORDER_MS;
        authorities(state).next().map_or(now, turn).max(by_slots) + ORDER_MS
    }
}

impl Advice {
    /// A new leader spreads its first requests, by 100 ms for each of the `others`. A renewed certificate
    /// waits a while, so that a CA whose window is always open does not get order after order.
    fn none_yet(held: &Held, others: usize, now: u64) -> Self {
        let rest = if held.renewed { (step::lifetime(held) / 10).min(3_600_000) } else { 0 };
        let is_new = now < held.obtained_ms + MIN_ADVISE_MS;
        let spread = if is_new { 0 } else { fastrand::u64(..=ADVISE_EVERY_MS.min(100 * others as u64)) };
        Self {
            obtained_ms: held.obtained_ms,
            window: None,
            has_asked: false,
            again_ms: (held.obtained_ms + rest).max(now + spread),
        }
    }
}

fn kind(job: &Job) -> usize {
    match job {
        Job::Check(_) | Job::Abandon(_) => 0,
        Job::Order { .. } => 1,
        Job::Advise(_) => 2,
    }
}

fn join(queue: &mut Queue, state: &State, host: &str) -> Ticket {
    let urgency = match state.issuance(host) {
        Some(issuance) if issuance.order.is_some() => Urgency::Begun,
        Some(issuance) if issuance.rounds >= HOPELESS_AFTER => Urgency::Hopeless,
        _ if state.held(host).or(step::covering(state, host)).is_some() => Urgency::Renewal,
        _ => Urgency::New,
    };
    queue.join(host, serving_route(state, host).map_or("", |route| &route.project), urgency)
}
