//! The commands that are about one app: deploy, roll back, scale and remove.

use zarpa_proto::check::MAX_REPLICAS;
use zarpa_proto::image;
use zarpa_proto::key::Key;
use zarpa_proto::name::LABELS;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Phase, Rollout};

use super::Draft;
use super::deployments::{busy, cancelled, rebased, rollout, undecided};

pub(crate) enum Command {
    /// With another image, unless that is empty, and for a share of the traffic, unless that is zero.
    Deploy {
        image: String,
        force: bool,
        canary: u32,
    },
    /// The same image again.
    Refresh,
    Promote,
    Cancel,
    /// To a release, or with zero to the one before.
    Rollback(u64),
    Scale(Option<u32>),
    Remove,
}

pub(super) fn command(draft: &mut Draft<'_>, key: &Key, command: Command) -> Result<(), String> {
    let state = draft.before;
    let app = state
        .app(key)
        .ok_or_else(|| format!("there is no {key} in this project and environment: `zctl apps` lists them"))?;
    if let Command::Remove = command {
        if app.owner == LABELS {
            return Err(format!("{key} comes from a container's labels, and goes with that container"));
        }
        if let Some(user) = state.is_needed(key).then(|| state.users_of(key).next()).flatten() {
            return Err(format!("{key} can't be removed: it is still used by {user}"));
        }
        draft.remove(key);
        return Ok(());
    }
    let not_run = || {
        format!(
            "the cluster does not run {key}: only an app with an `image`, a `build` or a `command` has releases and replicas"
        )
    };
    let (template, mut deployment) = app.template().zip(state.deployment(key).cloned()).ok_or_else(not_run)?;
    let mut waits_for_rollout = true;
    match command {
        Command::Deploy { .. } | Command::Refresh | Command::Rollback(_) if undecided(&deployment).is_some() => {
            return Err(busy(&deployment));
        }
        Command::Deploy { image, force, canary } => {
            let mut workload = rebased(state, &deployment, &template);
            match (image.is_empty(), workload.is_command()) {
                (true, _) => {}
                (false, true) => return Err(format!("{key} runs a command, so it takes no image")),
                (false, false) => {
                    (workload.image, workload.build) = (image::parse(&image).map_err(|error| error.to_string())?, None);
                }
            }
            if canary > 0 && !workload.volumes.is_empty() {
                return Err(format!("{key} has volumes and so a single instance, which leaves no room for a canary"));
            }
            if canary >= 100 || (canary > 0 && (deployment.current == 0 || deployment.replicas(app) == 0)) {
                return Err(
                    "a canary takes from 1 to 99 percent of the traffic of a release that is serving".to_owned()
                );
            }
            deployment.begin(Rollout { resolve: true, force, canary, ..rollout(draft, app, workload) });
        }
        Command::Refresh => {
            let workload = rebased(state, &deployment, &template);
            deployment.begin(Rollout { force: true, ..rollout(draft, app, workload) });
        }
        Command::Rollback(number) => {
            let number = if number == 0 { deployment.previous } else { number };
            let release = state.release(key, number).ok_or_else(|| match number {
                0 => format!("{key} has no earlier release"),
                _ => format!("{key} has no release {number}: `zctl releases {}` lists those that are kept", app.name),
            })?;
            if number == deployment.current {
                return Err(format!("release {number} of {key} is the one that is serving"));
            }
            let workload = release.workload.as_deref().cloned().unwrap_or_default();
            if workload.is_command() != template.is_command() {
                return Err(format!("release {number} is from before {key} changed between an image and a command"));
            } else if (&workload.volumes, &workload.mounts) != (&template.volumes, &template.mounts) {
                return Err(format!(
                    "release {number} mounts other things than {key} does now: change its manifest instead"
                ));
            }
            let awaits_command = deployment.unprepared.contains(&number);
            deployment.begin(Rollout { release: number, awaits_command, ..rollout(draft, app, workload) });
        }
        Command::Promote => {
            let canary = deployment.rollout.as_mut().filter(|it| it.phase() == Phase::Canary);
            canary.ok_or_else(|| format!("{key} has no canary that is taking traffic"))?.promoted = true;
        }
        Command::Cancel => {
            undecided(&deployment).ok_or_else(|| format!("{key} has no rollout that could still be cancelled"))?;
            (deployment, waits_for_rollout) =
                (cancelled(deployment, &format!("{} cancelled it", draft.author.actor)), false);
        }
        Command::Scale(Some(count)) if count > MAX_REPLICAS => {
            return Err(format!("an app has at most {MAX_REPLICAS} replicas"));
        }
        Command::Scale(Some(2..)) if !template.volumes.is_empty() => {
            return Err(format!("{key} has volumes, and only one instance may write to them"));
        }
        Command::Scale(count) => (deployment.scaled, waits_for_rollout) = (count, false),
        Command::Remove => {}
    }
    let number = deployment.rollout.as_ref().filter(|_| waits_for_rollout).map_or(0, |it| it.number);
    draft.pending.push(deployment.pending(number));
    draft.put(Kind::Deployment(deployment));
    Ok(())
}
