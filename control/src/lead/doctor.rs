//! Examines the cluster as a whole, and has each node examine itself.

use std::time::Duration;

use futures_util::future::join_all;
use zarpa_proto::v1::{Diagnosis, Node, errand};

use super::alerts::{expiring_certificates, failing_certificates};
use crate::pki::vault::SEALED;
use crate::state::State;
use crate::{Control, now_ms};

const PATIENCE: Duration = Duration::from_secs(10);
/// Past this, logs mislead. Past the second, certificates and tokens are judged wrongly.
const SKEW_MS: [u64; 2] = [1000, 60_000];

pub(crate) async fn examine(control: &Control) -> Vec<Diagnosis> {
    let state = control.state();
    let mut all = vec![quorum(control, &state)];
    all.extend(certificates(&state));
    all.extend(control.has_store().then(|| backups(&state)));
    let asked = state.nodes().filter(|node| control.leading().is_ok() || node.id == control.node().id);
    all.extend(join_all(asked.map(|node| of_node(control, node))).await.concat());
    all
}

async fn of_node(control: &Control, node: &Node) -> Vec<Diagnosis> {
    let sent = now_ms();
    let found = match super::errand(control, node, errand::Kind::Examine(true), PATIENCE).await {
        Ok(answer) => {
            // Its clock was read at some moment between ours.
            let skew = sent.saturating_sub(answer.time_ms).max(answer.time_ms.saturating_sub(now_ms()));
            let (detail, fix) = (
                format!("it is {skew} ms or more from the leader's"),
                "run an NTP client, such as chrony, on every node",
            );
            let clock = match SKEW_MS.partition_point(|bound| *bound < skew) {
                0 => Diagnosis::ok("clock", "it agrees with the leader's"),
                1 => Diagnosis::warning("clock", detail, fix),
                _ => Diagnosis::error("clock", detail, fix),
            };
            let refusals =
                control.leading().ok().and_then(|it| it.report_of(node.id, |report| report.refusals.clone()));
            let refusals = refusals.unwrap_or_default().into_values();
            let refusals =
                refusals.map(|why| Diagnosis::error("serving", why, "mend that, and the node tries again by itself"));
            answer
                .diagnoses
                .into_iter()
                .chain(refusals)
                .chain((node.id != control.node().id).then_some(clock))
                .collect()
        }
        Err(why) => vec![Diagnosis::error("node", why, format!("start it, or run `zctl nodes rm {}`", node.name))],
    };
    found.into_iter().map(|it| Diagnosis { node: node.name.clone(), ..it }).collect()
}

fn quorum(control: &Control, state: &State) -> Diagnosis {
    let Ok(leader) = control.leading() else {
        return match control.is_sealed() {
            true => Diagnosis::error("quorum", SEALED, "run `zctl unseal` on a control node"),
            false => Diagnosis::error(
                "quorum",
                "there is no leader",
                "start a majority of the control nodes, or see `zctl recover --help`",
            ),
        };
    };
    let voters: Vec<_> = leader.core().raft.voter_ids().collect();
    let live = voters.iter().filter(|id| **id == control.node().id || leader.can_vote(**id)).count();
    let detail = format!("{live} of {} voters are live", voters.len());
    if live < voters.len() {
        Diagnosis::warning("quorum", detail, "start or replace those that `zctl nodes` shows as unreachable")
    } else if voters.len() == 1 && state.nodes().nth(1).is_some() {
        Diagnosis::warning(
            "quorum",
            "there is one voter, so changes stop when it does",
            "join control nodes until there are three",
        )
    } else {
        Diagnosis::ok("quorum", detail)
    }
}

fn certificates(state: &State) -> Vec<Diagnosis> {
    const LISTED: usize = 20;
    let troubled = failing_certificates(state).into_iter().chain(expiring_certificates(state, now_ms())).take(LISTED);
    let found = troubled.map(|it| {
        let fix =
            format!("run `zctl domains check {}`; or if the certificate is your own, apply a new one", it.subject);
        Diagnosis::warning("certificates", format!("{}: {}", it.subject, it.message), fix)
    });
    let found: Vec<_> = found.collect();
    if found.is_empty() { vec![Diagnosis::ok("certificates", "none is failing or about to expire")] } else { found }
}

fn backups(state: &State) -> Diagnosis {
    match state.backup_plan() {
        None => Diagnosis::warning("backups", "there are none", "run `zctl backup set`"),
        Some(plan) if plan.failure.is_empty() => {
            Diagnosis::ok("backups", "they are set up, and none has failed since the last")
        }
        Some(plan) => Diagnosis::error("backups", &plan.failure, "mend the destination, and run `zctl backup now`"),
    }
}
