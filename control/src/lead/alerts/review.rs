//! Which alerts fire and which resolve: a plain function of the state, the signs and the time.

use std::collections::{BTreeMap, HashMap};

use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Alert, AlertRule, Event};

use super::signs::{BUILT_IN, Signs};
use crate::state::State;

/// When a CA fails a thousand names, a hundred notices say as much.
const MAX_A_RULE: usize = 100;

#[derive(Clone)]
pub(super) struct Memory {
    /// The last event that has been dealt with.
    pub(super) seen: u64,
    /// Since when each sign has held that has yet to fire. A new leader starts these clocks anew.
    since: HashMap<Key, u64>,
}

#[derive(Default)]
pub(super) struct Verdict {
    pub(super) put: Vec<Alert>,
    pub(super) removed: Vec<Key>,
    /// Each with whether it fires, or resolves.
    pub(super) notices: Vec<(bool, Alert)>,
}

impl Memory {
    pub(super) fn after(seen: u64) -> Self {
        Self { seen, since: HashMap::new() }
    }
}

impl Verdict {
    pub(super) fn is_empty(&self) -> bool {
        self.put.is_empty() && self.removed.is_empty() && self.notices.is_empty()
    }
}

pub(super) fn key(alert: &Alert) -> Key {
    Kind::Alert(alert.clone()).key()
}

/// Whether a rule's project, environment and app take in such a place.
pub(super) fn covers(rule: &AlertRule, project: &str, environment: &str, app: &str) -> bool {
    [(&rule.project, project), (&rule.environment, environment), (&rule.app, app)]
        .iter()
        .all(|(own, it)| own.is_empty() || own == it)
}

pub(super) fn review(state: &State, signs: &Signs, memory: &mut Memory, now: u64) -> Verdict {
    let stored: BTreeMap<_, _> = state.alerts().map(|alert| (key(alert), alert.clone())).collect();
    let (mut alerts, mut notices) = (stored.clone(), Vec::new());
    let rule_of = |alert: &Alert| state.alert_rule(&alert.owner, &alert.rule);
    let hold = |alert: &Alert| rule_of(alert).map_or(0, |rule| rule.hold_ms);

    let rules: Vec<_> = state.alert_rules().filter(|rule| !rule.event.is_empty()).collect();
    for event in state.events(memory.seen).take_while(|_| !rules.is_empty()) {
        rules.iter().for_each(|rule| follow(rule, event, &mut alerts, &mut notices));
    }
    memory.seen = state.last_event_id();

    memory.since.retain(|key, _| signs.holding.contains_key(key));
    for (key, sign) in signs.holding.iter().filter(|(key, _)| !stored.contains_key(*key)) {
        let since_ms = *memory.since.entry(key.clone()).or_insert(now);
        if now >= since_ms + hold(sign) {
            open(&mut alerts, Alert { since_ms, ..sign.clone() });
        }
    }
    alerts.retain(|key, alert| {
        let stays = match rule_of(alert) {
            Some(rule) if !rule.event.is_empty() => true,
            None if !(alert.owner.is_empty() && BUILT_IN.contains(&alert.rule.as_str())) => false,
            _ => signs.holding.contains_key(key) || signs.is_unknown(alert),
        };
        if stays != alert.firing && (!stays || now >= alert.since_ms + hold(alert)) {
            alert.firing = stays;
            notices.push((stays, alert.clone()));
        }
        stays
    });
    Verdict {
        removed: stored.keys().filter(|key| !alerts.contains_key(*key)).cloned().collect(),
        put: alerts.into_iter().filter(|(key, alert)| stored.get(key) != Some(alert)).map(|(_, alert)| alert).collect(),
        notices,
    }
}

fn open(alerts: &mut BTreeMap<Key, Alert>, alert: Alert) {
    if alerts.values().filter(|it| (&it.owner, &it.rule) == (&alert.owner, &alert.rule)).count() < MAX_A_RULE {
        alerts.entry(key(&alert)).or_insert(alert);
    }
}

fn follow(rule: &AlertRule, event: &Event, alerts: &mut BTreeMap<Key, Alert>, notices: &mut Vec<(bool, Alert)>) {
    let app = event.subject.rsplit('/').next().unwrap_or_default();
    if event.id <= rule.after_event || !covers(rule, &event.project, &event.environment, app) {
        return;
    }
    let alert = Alert {
        owner: rule.project.clone(),
        rule: rule.name.clone(),
        subject: event.subject.clone(),
        project: event.project.clone(),
        environment: event.environment.clone(),
        message: format!("{} by {}: {}", event.r#type, event.actor, event.message)
            .trim_end_matches([':', ' '])
            .to_owned(),
        since_ms: event.time_ms,
        firing: false,
    };
    if event.r#type == rule.until {
        notices.extend(alerts.remove(&key(&alert)).filter(|alert| alert.firing).map(|alert| (false, alert)));
    } else if event.r#type == rule.event && !rule.until.is_empty() {
        open(alerts, alert);
    } else if event.r#type == rule.event && notices.len() < MAX_A_RULE {
        notices.push((true, alert));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sign_fires_once_after_its_hold_time_and_a_break_starts_that_anew() {
        let (mut state, mut memory) = (State::default(), Memory::after(0));
        state.put(Kind::AlertRule(AlertRule {
            name: "slow".into(),
            metric: "p99".into(),
            hold_ms: 10,
            ..AlertRule::default()
        }));
        let alert = Alert { rule: "slow".into(), subject: "web".into(), ..Alert::default() };
        let mut look = |now, holds: bool| {
            let signs = Signs {
                holding: holds.then(|| (key(&alert), alert.clone())).into_iter().collect(),
                ..Signs::default()
            };
            let verdict = review(&state, &signs, &mut memory, now);
            verdict.removed.iter().for_each(|key| state.remove(key));
            verdict.put.into_iter().for_each(|alert| state.put(Kind::Alert(alert)));
            verdict.notices.iter().map(|(fires, _)| if *fires { '+' } else { '-' }).collect::<String>()
        };
        let looks = [(0, true), (9, false), (10, true), (19, true), (20, true), (99, true), (100, false), (101, false)];
        assert_eq!(looks.map(|(now, holds)| look(now, holds)), ["", "", "", "", "+", "", "-", ""]);
    }
}
