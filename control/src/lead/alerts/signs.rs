//! What holds now, by the built-in rules and by those with a threshold.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;
use zarpa_proto::key::Key;
use zarpa_proto::leaf::Leaf;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Alert, AlertRule, GetStatsReply, Phase, Point, Route};

use super::review::{covers, key};
use crate::lead::Leader;
use crate::plan::{Want, serving_route, want};
use crate::state::State;
use crate::{now_ms, stats};

const NODE_DOWN: &str = "node-down";
const DEPLOY_FAILED: &str = "deploy-failed";
const CERTIFICATE_FAILING: &str = "certificate-failing";
const CERTIFICATE_EXPIRING: &str = "certificate-expiring";
const BACKUP_FAILED: &str = "backup-failed";
const DISK_FULL: &str = "disk-nearly-full";
pub(crate) const BUILT_IN: [&str; 6] =
    [NODE_DOWN, DEPLOY_FAILED, CERTIFICATE_FAILING, CERTIFICATE_EXPIRING, BACKUP_FAILED, DISK_FULL];
/// Each with its unit.
pub(super) const METRICS: [(&str, &str); 6] =
    [("requests", " a second"), ("errors", "%"), ("p99", " ms"), ("cpu", " cores"), ("memory", " MiB"), ("disk", "%")];

/// It fires from the first, and resolves below the second.
const DISK_PERCENT: [u32; 2] = [90, 88];
/// Or a fifth of its life, if that is less. ACME renews at a third.
const EXPIRY_MS: u64 = 14 * 86_400_000;
/// A metric is that of the last 10 to 20 s.
const WINDOW_MS: u64 = 10_000;
/// For what takes work to find out.
const SLOW_EVERY: Duration = Duration::from_secs(5);
const CERTIFICATES_EVERY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Signs {
    pub(super) holding: BTreeMap<Key, Alert>,
    /// The subjects of which nothing can be told now, by rule; under the empty one, for all.
    pub(super) unknown: HashSet<(String, String)>,
}

impl Signs {
    pub(super) fn is_unknown(&self, alert: &Alert) -> bool {
        [&alert.rule, ""].into_iter().any(|rule| self.unknown.contains(&(rule.to_owned(), alert.subject.clone())))
    }

    fn add(&mut self, alerts: impl IntoIterator<Item = Alert>) {
        self.holding.extend(alerts.into_iter().map(|alert| (key(&alert), alert)));
    }
}

/// Keeps what is slow to find out.
#[derive(Default)]
pub(super) struct Watch {
    stats: Option<(Instant, GetStatsReply)>,
    /// With the revision and the last event that they were found at.
    certificates: Option<(Instant, (u64, u64), Vec<Alert>)>,
}

fn sign(rule: &str, subject: &str, message: impl Into<String>) -> Alert {
    Alert { rule: rule.to_owned(), subject: subject.to_owned(), message: message.into(), ..Alert::default() }
}

fn at(route: Option<&Route>, alert: Alert) -> Alert {
    let (project, environment) = route.map(|it| (it.project.clone(), it.environment.clone())).unwrap_or_default();
    Alert { project, environment, ..alert }
}

impl Watch {
    pub(super) async fn signs(&mut self, leader: &Leader, state: &State) -> Signs {
        let (mut signs, mark) = (Signs::default(), (state.revision(), state.last_event_id()));
        nodes(leader, state, &mut signs);
        deploys(state, &mut signs);
        signs.add(
            state
                .backup_plan()
                .filter(|it| !it.failure.is_empty())
                .map(|it| sign(BACKUP_FAILED, "backups", &it.failure)),
        );
        signs.add(state.volumes().filter(|it| !it.failure.is_empty()).map(|it| {
            let alert = sign(BACKUP_FAILED, &it.key().to_string(), &it.failure);
            Alert { project: it.project.clone(), environment: it.environment.clone(), ..alert }
        }));

        let is_fresh = |(at, known, _): &(Instant, _, _)| {
            at.elapsed() < if *known == mark { CERTIFICATES_EVERY } else { SLOW_EVERY }
        };
        if !self.certificates.as_ref().is_some_and(is_fresh) {
            let found =
                crate::blocking(|| [failing_certificates(state), expiring_certificates(state, now_ms())].concat());
            self.certificates = Some((Instant::now(), mark, found.await));
        }
        signs.add(self.certificates.iter().flat_map(|(.., found)| found).cloned());

        for rule in state.alert_rules().filter(|rule| !["", "disk"].contains(&rule.metric.as_str())) {
            if self.stats.as_ref().is_none_or(|(at, _)| at.elapsed() >= SLOW_EVERY) {
                let gathered = stats::gather(&leader.control, (WINDOW_MS, 1), vec![String::new()], false).await;
                self.stats = Some((Instant::now(), gathered));
            }
            signs.add(self.stats.iter().flat_map(|(_, stats)| apps(rule, state, stats)));
        }
        signs
    }
}

fn crossed(rule: &AlertRule, subject: &str, value: f64) -> Option<Alert> {
    let AlertRule { project, name, metric, threshold, below, .. } = rule;
    let (unit, side) = (METRICS.iter().find(|(known, _)| known == metric)?.1, if *below { "below" } else { "above" });
    let message = format!("{metric}: {value:.1}{unit}, {side} {threshold}");
    (if *below { value < *threshold } else { value > *threshold })
        .then(|| Alert { owner: project.clone(), ..sign(name, subject, message) })
}

fn nodes(leader: &Leader, state: &State, signs: &mut Signs) {
    for node in state.nodes() {
        let Some(percent) = leader.report_of(node.id, |report| report.disk_percent) else {
            signs.unknown.insert((String::new(), node.name.clone()));
            signs.add(
                leader.heard_from(node.id).is_dead.then(|| sign(NODE_DOWN, &node.name, "the node does not answer")),
            );
            continue;
        };
        signs.add(
            (percent >= DISK_PERCENT[0]).then(|| sign(DISK_FULL, &node.name, format!("its disk is {percent}% full"))),
        );
        signs.unknown.extend((percent >= DISK_PERCENT[1]).then(|| (DISK_FULL.to_owned(), node.name.clone())));
        signs.add(
            state
                .alert_rules()
                .filter(|it| it.metric == "disk")
                .filter_map(|rule| crossed(rule, &node.name, percent.into())),
        );
    }
}

/// It lasts until a rollout succeeds.
fn deploys(state: &State, signs: &mut Signs) {
    for deployment in state.deployments().filter(|it| !it.deleting) {
        let Some(rollout) = deployment.rollout.as_ref().filter(|it| it.phase() != Phase::Done) else { continue };
        let (project, environment) = (deployment.project.clone(), deployment.environment.clone());
        let subject = format!("{project}/{environment}/{}", deployment.app);
        let failed = (rollout.phase() == Phase::Failed).then(|| sign(DEPLOY_FAILED, &subject, &rollout.reason));
        signs.add(failed.map(|alert| Alert { project, environment, ..alert }));
        signs.unknown.insert((DEPLOY_FAILED.to_owned(), subject));
    }
}

fn apps(rule: &AlertRule, state: &State, stats: &GetStatsReply) -> Vec<Alert> {
    let measured = stats.series.iter().filter_map(|it| Some(((&it.project, &it.environment, &it.app), it.total?)));
    let measured: BTreeMap<_, _> = measured.collect();
    let judged = state.apps().filter(|app| covers(rule, &app.project, &app.environment, &app.name)).filter_map(|app| {
        let Point { requests, errors, rate, p99_ms, cpu, memory_bytes, .. } =
            measured.get(&(&app.project, &app.environment, &app.name)).copied().unwrap_or_default();
        let value = match rule.metric.as_str() {
            "requests" => rate,
            "errors" => 100.0 * errors as f64 / requests.max(1) as f64,
            "p99" => p99_ms,
            "cpu" => cpu,
            _ => memory_bytes as f64 / f64::from(1 << 20),
        };
        let alert = crossed(rule, &format!("{}/{}/{}", app.project, app.environment, app.name), value)?;
        Some(Alert { project: app.project.clone(), environment: app.environment.clone(), ..alert })
    });
    judged.collect()
}

pub(in crate::lead) fn failing_certificates(state: &State) -> Vec<Alert> {
    let failing = state.under(Key::ISSUANCES, "").filter_map(|object| match object {
        Kind::Issuance(it) if it.rounds > 0 && want(state, &it.host) == Want::Acme => {
            Some(at(serving_route(state, &it.host), sign(CERTIFICATE_FAILING, &it.host, &it.reason)))
        }
        _ => None,
    });
    failing.collect()
}

pub(in crate::lead) fn expiring_certificates(state: &State, now: u64) -> Vec<Alert> {
    let is_ending = |from: u64, until: u64| until < now + EXPIRY_MS.min(until.saturating_sub(from) / 5);
    let ending = |host: &str, until| {
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(until));
        at(serving_route(state, host), sign(CERTIFICATE_EXPIRING, host, format!("its certificate lasts until {time}")))
    };
    let all = state.under(Key::HELD, "").chain(state.under(Key::certificate("").as_str(), "")).filter_map(|object| {
        match object {
            Kind::Held(it) if is_ending(it.not_before_ms, it.not_after_ms) => {
                let is_served = !matches!(want(state, &it.host), Want::Nothing | Want::Internal | Want::Own(_));
                is_served.then(|| ending(&it.host, it.not_after_ms))
            }
            Kind::Certificate(it) => {
                let leaf =
                    Leaf::from_pem(&it.chain_pem).ok().filter(|it| is_ending(it.not_before_ms, it.not_after_ms))?;
                Some(ending(&state.route(&state.users_of(&object.key()).next()?)?.host, leaf.not_after_ms))
            }
            _ => None,
        }
    });
    all.collect()
}
