//! What one name needs next, and when: a plain function of the state and the time.

use zarpa_proto::certificate::sha256;
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{Acme, Authority, Held, Issuance, Order};

use crate::acme::Window;
use crate::plan::{Want, serving_route, want};
use crate::state::State;

pub(super) const DAY_MS: u64 = 86_400_000;
pub(super) const DEFAULT_KEEP_MS: u64 = 30 * DAY_MS;
/// An order that has come to nothing in this time is replaced.
const ORDER_LASTS_MS: u64 = 3_600_000;
/// Failed rounds of a wildcard after which the hosts under it order for themselves.
const WILDCARD_ROUNDS: u32 = 3;
const NEVER: u64 = u64::MAX;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Rest,
    /// Nothing until then.
    Wait(u64),
    /// Get a certificate, from then on.
    Obtain(u64),
    /// Clear up after an order that is no longer wanted.
    Abandon,
    Chore(Chore),
}

/// A small write, which is made together with others.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Chore {
    /// Start the time for which an unneeded certificate is kept, or stop it.
    Release,
    Reclaim,
    /// Remove the name's object of this kind.
    Forget(&'static str),
}

pub(super) fn authorities(state: &State) -> impl Iterator<Item = &Authority> {
    state.acme().into_iter().flat_map(|acme| acme.primary.iter().chain(&acme.fallback)).map(Box::as_ref)
}

pub(super) fn open_order<'a>(state: &'a State, host: &str, now: u64) -> Option<&'a Order> {
    state.issuance(host)?.order.as_deref().filter(|order| now < order.made_ms + ORDER_LASTS_MS)
}

/// `window` is what the CA advises for the held certificate.
pub(super) fn next(state: &State, host: &str, window: Option<Window>, now: u64) -> Step {
    let (wanted, held, issuance) = (want(state, host), state.held(host), state.issuance(host));
    let has_order = issuance.is_some_and(|it| it.order.is_some());
    if wanted != Want::Acme {
        return if has_order { Step::Abandon } else { unwanted(state, host, wanted, now) };
    }
    if issuance.is_some_and(|it| it.released_ms != 0) {
        return Step::Chore(Chore::Reclaim);
    }
    // Its next handshake asks again.
    if held.is_none() && state.demand(host).is_some_and(|demand| now > demand.made_ms + DAY_MS) {
        return Step::Chore(Chore::Forget(Key::DEMANDS));
    }
    let due = match held {
        _ if has_order || issuance.is_some_and(|it| it.forced) => 0,
        Some(held) if !may_use(state, held, host) => 0,
        Some(held) => renewal_time(state, held, window).max(covered_until(state, host)),
        None => covered_until(state, host),
    };
    match held {
        None if due == NEVER => Step::Rest,
        Some(held) if due == NEVER => expire(held, now),
        _ => {
            Step::Obtain(due.max(issuance.zip(state.acme()).map_or(0, |(issuance, acme)| allowed_from(issuance, acme))))
        }
    }
}

/// New settings may be the cure, so they end a back-off. Only another CA ends what a CA's limits bar.
fn allowed_from(issuance: &Issuance, acme: &Acme) -> u64 {
    let is_same_ca =
        acme.fallback.is_none() && acme.primary.as_ref().is_some_and(|ca| ca.directory == issuance.directory);
    if issuance.settings_ms == acme.changed_ms {
        issuance.next_try_ms
    } else if is_same_ca {
        issuance.barred_ms
    } else {
        0
    }
}

fn expire(held: &Held, now: u64) -> Step {
    if now >= held.not_after_ms { Step::Chore(Chore::Forget(Key::HELD)) } else { Step::Wait(held.not_after_ms) }
}

fn unwanted(state: &State, host: &str, wanted: Want<'_>, now: u64) -> Step {
    if state.demand(host).is_some() {
        return Step::Chore(Chore::Forget(Key::DEMANDS));
    }
    let issuance = state.issuance(host);
    let Some(held) = state.held(host) else {
        // Its failures are remembered for as long as the CA remembers them.
        return match issuance.map(|it| it.full_ms.max(it.barred_ms)) {
            Some(until) if now >= until => Step::Chore(Chore::Forget(Key::ISSUANCES)),
            Some(until) => Step::Wait(until),
            None => Step::Rest,
        };
    };
    let covers_hosts =
        host.strip_prefix("*.").is_some_and(|domain| state.projects_below(domain).any(|it| it == held.project));
    let is_served = covers_hosts || matches!(wanted, Want::NotAcme(_) | Want::OnDemand | Want::Impossible(_));
    match (is_served, issuance.map_or(0, |it| it.released_ms)) {
        (true, 0) => expire(held, now),
        (true, _) => Step::Chore(Chore::Reclaim),
        (false, 0) => Step::Chore(Chore::Release),
        (false, released) => {
            let until = held.not_after_ms.min(released + state.acme().map_or(DEFAULT_KEEP_MS, |acme| acme.keep_ms));
            if now >= until { Step::Chore(Chore::Forget(Key::HELD)) } else { Step::Wait(until) }
        }
    }
}

pub(super) fn lifetime(held: &Held) -> u64 {
    held.not_after_ms.saturating_sub(held.not_before_ms)
}

/// The jitter comes from the certificate, so that every leader draws the same.
pub(super) fn renewal_time(state: &State, held: &Held, window: Option<Window>) -> u64 {
    let is_imported = held.directory.is_empty();
    if !is_imported && authorities(state).all(|ca| ca.directory != held.directory) {
        return 0;
    }
    let hash = sha256(&held.leaf);
    let within = |span: u64| span / 1000 * (u64::from(u16::from_le_bytes([hash[0], hash[1]])) % 1000);
    let (lifetime, end) = (lifetime(held), held.not_after_ms);
    match window {
        Some(Window(from, to)) => (from + within(to - from)).min(end - lifetime / 10),
        None if is_imported => end - lifetime / 3 - within(lifetime / 30),
        // One that was backdated by most of its life must not be due as soon as it arrives.
        None => (end - lifetime / 3 - within(lifetime / 30))
            .max(held.obtained_ms + end.saturating_sub(held.obtained_ms) / 3),
    }
}

/// The held wildcard that edges may serve `host` with.
pub(super) fn covering<'a>(state: &'a State, host: &str) -> Option<&'a Held> {
    let held = state.held(&host::wildcard_over(host)?)?;
    may_use(state, held, host).then_some(held)
}

/// A wildcard is its project's: for the hosts under that project's route, or without one for its own hosts.
pub(super) fn may_use(state: &State, held: &Held, host: &str) -> bool {
    let user = state.routes_of(&held.host).next().or_else(|| serving_route(state, host));
    held.host.strip_prefix("*.").is_none_or(|domain| {
        domain == state.cluster().domain || held.project.is_empty() || user.is_some_and(|it| it.project == held.project)
    })
}

/// The wildcard over `host` that the cluster keeps renewed, and does not keep failing to get.
pub(super) fn relied_on(state: &State, host: &str) -> Option<String> {
    let is_sound = |wildcard: &String| state.issuance(wildcard).is_none_or(|it| it.rounds < WILDCARD_ROUNDS);
    host::wildcard_over(host).filter(|wildcard| want(state, wildcard) == Want::Acme && is_sound(wildcard))
}

/// Until when a wildcard spares `host` an order of its own.
fn covered_until(state: &State, host: &str) -> u64 {
    match covering(state, host) {
        _ if relied_on(state, host).is_some() => NEVER,
        Some(held) if want(state, &held.host) == Want::Acme => held.not_after_ms - lifetime(held) / 6,
        Some(held) => renewal_time(state, held, None),
        None => 0,
    }
}

#[cfg(test)]
mod tests {
    use zarpa_proto::v1::object::Kind;
    use zarpa_proto::v1::{Cluster, Route};

    use super::*;

    const START: u64 = 20_000 * DAY_MS;

    fn cluster(hosts: &[&str]) -> State {
        let mut state = State::default();
        state.put(Kind::Cluster(Cluster { acme: true, dns_access: true, ..Cluster::default() }));
        let primary = Some(Box::new(Authority { directory: "ca".into(), ..Authority::default() }));
        state.put(Kind::Acme(Acme { primary, keep_ms: DEFAULT_KEEP_MS, ..Acme::default() }));
        hosts.iter().for_each(|host| {
            state.put(Kind::Route(Route { host: (*host).into(), path: "/".into(), ..Route::default() }));
        });
        state
    }

    fn held(host: &str, days: u64, serial: u8) -> Held {
        let (not_before_ms, not_after_ms) = (START, START + days * DAY_MS);
        Held {
            host: host.into(),
            leaf: vec![serial],
            directory: "ca".into(),
            not_before_ms,
            not_after_ms,
            obtained_ms: START,
            ..Held::default()
        }
    }

    #[test]
    fn renewals_are_spread_just_before_the_last_third_or_over_the_cas_window() {
        let state = cluster(&[]);
        for days in [6, 90] {
            let window = Window(START + DAY_MS, START + 2 * DAY_MS);
            let third = START + days * DAY_MS * 2 / 3;
            for (window, range) in [(None, third - days * DAY_MS / 30..third + 1), (Some(window), window.0..window.1)] {
                let times: Vec<_> =
                    (0..100).map(|serial| renewal_time(&state, &held("a.example", days, serial), window)).collect();
                assert!(times.iter().all(|time| range.contains(time)));
                assert!(times.iter().max().unwrap() - times.iter().min().unwrap() > (range.end - range.start) / 2);
            }
        }
        assert_eq!(renewal_time(&state, &Held { directory: "staging".into(), ..held("a.example", 90, 0) }, None), 0);
    }

    #[test]
    fn a_host_relies_on_its_wildcard_until_that_fails() {
        let mut state = cluster(&["*.a.example", "x.a.example"]);
        assert_eq!(next(&state, "x.a.example", None, START), Step::Rest);
        state.put(Kind::Issuance(Issuance { host: "*.a.example".into(), rounds: 3, ..Issuance::default() }));
        assert_eq!(next(&state, "x.a.example", None, START), Step::Obtain(0));
        state.put(Kind::Held(held("*.a.example", 90, 0)));
        assert_eq!(next(&state, "x.a.example", None, START), Step::Obtain(START + 75 * DAY_MS));
    }

    #[test]
    fn a_removed_hosts_certificate_is_kept_for_thirty_days() {
        let mut state = cluster(&[]);
        state.put(Kind::Held(held("a.example", 90, 0)));
        assert_eq!(next(&state, "a.example", None, START), Step::Chore(Chore::Release));
        state.put(Kind::Issuance(Issuance { host: "a.example".into(), released_ms: START, ..Issuance::default() }));
        assert_eq!(next(&state, "a.example", None, START + 29 * DAY_MS), Step::Wait(START + 30 * DAY_MS));
        assert_eq!(next(&state, "a.example", None, START + 30 * DAY_MS), Step::Chore(Chore::Forget(Key::HELD)));
    }
}
