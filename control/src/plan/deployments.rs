//! What a change to an app means for its deployment: a rollout, another number of replicas, or its end.

use prost::Message;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Deployment, Outcome, Pending, Phase, Problem, Rollout, Workload};

use super::Draft;
use crate::state::State;

/// For each app that a proposal declares, changes or removes.
pub(super) fn follow(draft: &mut Draft<'_>, key: &Key) {
    let (state, before) = (draft.after.clone(), draft.before.app(key));
    let deployment = match (state.app(key).filter(|app| app.is_managed()), state.deployment(key).cloned()) {
        (None, None) => return,
        (None, Some(deployment)) => {
            draft.pending.push(deployment.pending(0));
            Deployment { deleting: true, ..cancelled(deployment, "the app was removed") }
        }
        (Some(app), known) => {
            let mut deployment = match known {
                Some(known) if !known.deleting && before.is_some_and(|it| it.discovered == app.discovered) => known,
                known => anew(app, before, known.unwrap_or_default()),
            };
            let is_moved = before.is_some_and(|it| {
                (&it.replicas, &it.placement, &it.node) != (&app.replicas, &app.placement, &app.node)
            });
            deployment.scaled.take_if(|_| before.is_none_or(|it| it.replicas != app.replicas));
            match app.template().map(|template| roll_out(draft, app, &mut deployment, template)).transpose() {
                Ok(rollout) => {
                    draft.pending.extend(rollout.flatten().or(is_moved.then_some(0)).map(|it| deployment.pending(it)));
                }
                Err(why) => draft.problems.push(Problem::new("", why)),
            }
            let held = held(&state, app, &deployment).into_iter();
            draft.warnings.extend(held.map(|what| format!("{key} keeps {what}, until the manifest changes that")));
            deployment
        }
    };
    draft.put(Kind::Deployment(deployment));
}

/// Nothing of what it ran before carries over, but its instances are still to be cleared away.
fn anew(app: &App, before: Option<&App>, old: Deployment) -> Deployment {
    let Deployment { instances, rollout, earlier, last_release, failed_releases, unprepared, runs, last_run, .. } =
        cancelled(old, "the app has changed its kind");
    let (project, environment) = (app.project.clone(), app.environment.clone());
    let stand_in = before.filter(|it| !it.is_managed() && !app.discovered).map(App::encode_to_vec).unwrap_or_default();
    Deployment {
        project,
        environment,
        app: app.name.clone(),
        instances,
        rollout,
        earlier,
        last_release,
        failed_releases,
        unprepared,
        stand_in,
        runs,
        last_run,
        ..Deployment::default()
    }
}

pub(super) fn cancelled(mut deployment: Deployment, why: &str) -> Deployment {
    if let Some(rollout) = &mut deployment.rollout {
        rollout.awaits_node = false;
        if !rollout.phase().has_ended() {
            rollout.set_phase(Phase::Cancelled);
            why.clone_into(&mut rollout.reason);
        }
    }
    deployment
}

/// The rollout that has yet to move the traffic, if any.
pub(crate) fn undecided(deployment: &Deployment) -> Option<&Rollout> {
    deployment.under_way().filter(|rollout| rollout.phase() != Phase::Draining)
}

pub(super) fn busy(deployment: &Deployment) -> String {
    let app = &deployment.app;
    format!("app {app} has a rollout under way: wait for it, or end it with `zctl deploy {app} --cancel`")
}

/// The current release's workload, with whatever the manifest has changed since.
pub(super) fn rebased(state: &State, deployment: &Deployment, template: &Workload) -> Workload {
    let current = state.release(&deployment.app_key(), deployment.current).and_then(|it| it.workload.as_deref());
    current
        .zip(deployment.declared.as_deref())
        .map_or_else(|| template.clone(), |(current, declared)| current.rebased(declared, template))
}

/// What every rollout of this draft starts from.
pub(super) fn rollout(draft: &Draft<'_>, app: &App, workload: Workload) -> Rollout {
    let author = draft.author.clone();
    let patience_ms = if author.patience_ms > 0 {
        author.patience_ms.min(MAX_DURATION.as_millis() as u64)
    } else {
        app.rules().timeout_ms
    };
    Rollout {
        workload: Some(workload),
        declared: app.template(),
        patience_ms,
        actor: author.actor,
        correlation_id: author.correlation,
        ..Rollout::default()
    }
}

/// The number of the rollout that brings `template` about, if it takes one. What the manifest says counts
/// as done only once a rollout has succeeded, so applying it again after a failure tries again.
fn roll_out(
    draft: &Draft<'_>,
    app: &App,
    deployment: &mut Deployment,
    template: Workload,
) -> Result<Option<u64>, String> {
    let is_done = deployment.declared.as_deref() == Some(&template);
    if let Some(rollout) = undecided(deployment) {
        return if rollout.declared == Some(template) {
            Ok(Some(rollout.number).filter(|_| !is_done))
        } else {
            Err(busy(deployment))
        };
    }
    let (wanted, current) =
        (rebased(&draft.after, deployment, &template), draft.after.release(&app.key(), deployment.current));
    if is_done || current.is_some_and(|it| it.workload.as_deref() == Some(&wanted)) {
        deployment.declared = Some(template.into());
        return Ok(None);
    }
    deployment.begin(rollout(draft, app, wanted));
    Ok(deployment.rollout.as_ref().map(|it| it.number))
}

/// What commands have set, and the manifest has not changed since.
pub(crate) fn held(state: &State, app: &App, deployment: &Deployment) -> Vec<String> {
    let Some(template) = app.template() else { return Vec::new() };
    let wanted = rebased(state, deployment, &template);
    let fields = wanted.differences(&template).into_iter().map(|key| match key {
        "image" if wanted.build.is_none() => format!("the image {}, from `deploy` or `rollback`", wanted.image),
        key => format!("its `{key}`, from `rollback`"),
    });
    fields.chain(deployment.scaled.map(|count| format!("{count} replicas, from `apps scale`"))).collect()
}

/// What a stored order has left pending, as far as the state still shows. `reach` starts the keys of its apps.
pub(crate) fn pending_from(state: &State, outcome: &Outcome, reach: Option<&str>) -> Vec<Pending> {
    let pending = |deployment: &Deployment| {
        let own =
            deployment.rollout.iter().chain(&deployment.earlier).find(|it| it.correlation_id == outcome.correlation_id);
        let is_named = outcome.changes.iter().any(|it| it.name == deployment.app);
        let is_in_reach = reach.is_some_and(|reach| deployment.app_key().as_str().starts_with(reach));
        own.map(|it| it.number).or((is_named && is_in_reach).then_some(0)).map(|rollout| deployment.pending(rollout))
    };
    state.deployments().filter_map(pending).collect()
}
