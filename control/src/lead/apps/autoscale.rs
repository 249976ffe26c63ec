//! How many replicas an app's load calls for: more at once, fewer slowly, and neither on missing data.

use std::collections::HashMap;

use zarpa_proto::key::Key;
use zarpa_proto::v1::{Duty, Load, Phase, Replicas, Workload};

use super::fleet::Fleet;
use crate::state::State;

type Measure = fn(&Load) -> Option<f32>;

/// For each app that has more than it needs: since when, and the most that it has needed since.
#[derive(Default)]
pub(super) struct Autoscaler(HashMap<Key, (u64, u32)>);

impl Autoscaler {
    pub(super) fn targets(&mut self, state: &State, fleet: &Fleet, now: u64) -> HashMap<Key, u32> {
        let (mut targets, mut surplus) = (HashMap::new(), HashMap::new());
        for deployment in state
            .deployments()
            .filter(|it| it.scaled.is_none() && it.under_way().is_none_or(|it| it.phase() == Phase::Canary))
        {
            let key = deployment.app_key();
            let measured = || {
                let (app, release) = (state.app(&key)?, state.release(&key, deployment.current)?);
                let rules = app.replicas.as_deref().filter(|it| it.is_automatic())?;
                let serving = deployment.instances.iter().filter(|it| it.duty() == Duty::Serving);
                let loads = serving.map(|it| fleet.report(it)?.load).collect::<Option<Vec<_>>>()?;
                Some((rules, needed(rules, release.workload.as_deref()?, &loads)?, deployment.replicas(app)))
            };
            let Some((rules, needed, replicas)) = measured() else { continue };
            if needed >= replicas {
                targets.insert(key, needed);
                continue;
            }
            let (since, most) = self
                .0
                .get(&key)
                .filter(|(_, most)| *most < replicas)
                .map_or((now, needed), |(since, most)| (*since, needed.max(*most)));
            targets.extend((now >= since + rules.down_after_ms).then(|| (key.clone(), most)));
            surplus.insert(key, (since, most));
        }
        self.0 = surplus;
        targets
    }
}

/// Enough to bring every measure down to its target. `None` if one is missing.
fn needed(rules: &Replicas, workload: &Workload, loads: &[Load]) -> Option<u32> {
    let cores = if workload.cpu_millis > 0 { workload.cpu_millis as f32 } else { 1000.0 };
    let measures: [(f32, Measure); 4] = [
        (rules.concurrency as f32, |load| Some(load.concurrency)),
        (rules.rps as f32, |load| Some(load.rps)),
        (rules.cpu as f32 * cores / 100.0, |load| load.cpu_millis),
        (rules.memory as f32 * workload.memory_bytes as f32 / 100.0, |load| Some(load.memory_bytes? as f32)),
    ];
    let mut most = rules.min;
    for (target, measure) in measures.into_iter().filter(|(target, _)| *target > 0.0) {
        most = most.max((loads.iter().map(measure).sum::<Option<f32>>()? / target).ceil() as u32);
    }
    Some(most.min(rules.max)).filter(|_| !loads.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_measure_decides_and_a_missing_one_decides_nothing() {
        let rules = Replicas { min: 1, max: 8, concurrency: 20, cpu: 50, ..Replicas::default() };
        let workload = Workload { cpu_millis: 500, ..Workload::default() };
        let load = |concurrency, cpu_millis| Load { concurrency, cpu_millis, ..Load::default() };
        assert_eq!(needed(&rules, &workload, &[load(0.0, Some(0.0))]), Some(1));
        assert_eq!(needed(&rules, &workload, &[load(30.0, Some(10.0)), load(11.0, Some(10.0))]), Some(3));
        assert_eq!(needed(&rules, &workload, &[load(1.0, Some(500.0)), load(1.0, Some(400.0))]), Some(4));
        assert_eq!(needed(&rules, &workload, &[load(999.0, Some(0.0))]), Some(8));
        assert_eq!(needed(&rules, &workload, &[load(999.0, Some(0.0)), load(0.0, None)]), None);
        assert_eq!(needed(&rules, &workload, &[]), None);
    }
}
