//! What a change to apps means for volumes. It may add one, and never removes or empties any.

use std::collections::BTreeSet;

use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Problem, Volume};

use super::Draft;
use crate::state::State;
use crate::{now_ms, pki};

pub(crate) fn new_volume(project: &str, environment: &str, name: &str) -> Volume {
    let [project, environment, name] = [project, environment, name].map(str::to_owned);
    Volume { project, environment, name, id: pki::random_id(), made_ms: now_ms(), ..Volume::default() }
}

/// Each volume that one of `apps` names, with that app and the path there.
fn named<'a>(state: &'a State, apps: &BTreeSet<Key>) -> Vec<(&'a Volume, &'a App, &'a String)> {
    let of = |app: &'a App| {
        let volumes = app.workload.iter().flat_map(|it| &it.volumes);
        volumes.filter_map(move |(name, path)| {
            Some((state.volume(&Key::volume(&app.project, &app.environment, name))?, app, path))
        })
    };
    apps.iter().filter_map(|key| state.app(key)).flat_map(of).collect()
}

/// `apps` are those that a proposal declares, changes or removes.
pub(super) fn follow(draft: &mut Draft<'_>, apps: &BTreeSet<Key>) {
    let (before, declared) = (draft.before, draft.after.clone());
    for app in apps.iter().filter_map(|key| declared.app(key)) {
        if app.workload.as_ref().is_some_and(|it| !it.release_command.is_empty() && !it.volumes.is_empty()) {
            let step = "what changes those belongs in its own start";
            draft.warnings.push(format!("the release command of {} does not mount its volumes: {step}", app.key()));
        }
        let is_missing = |name: &&String| before.volume(&Key::volume(&app.project, &app.environment, name)).is_none();
        app.volumes()
            .filter(is_missing)
            .for_each(|name| draft.put(Kind::Volume(new_volume(&app.project, &app.environment, name))));
    }
    let (after, mut problems) = (draft.after.clone(), BTreeSet::new());
    let (old, new) = (named(before, apps), named(&after, apps));
    for (volume @ Volume { name, node, .. }, app, _) in &new {
        let mut others =
            after.apps_of(&app.project, &app.environment).filter(|it| it.name > app.name || !apps.contains(&it.key()));
        let wanted = app.placement.get("node").unwrap_or(&app.node);
        if let Some(other) = others.find(|it| it.volumes().any(|it| it == name)) {
            problems.insert(format!(
                "{} and {} both name volume {name}, and only one may write to it",
                app.key(),
                other.key()
            ));
        } else if !wanted.is_empty() && !node.is_empty() && wanted != node {
            let step = format!("`zctl volumes move {name} --node {wanted}`, while the app names no node");
            problems.insert(format!(
                "{} is to run on {wanted}, and its {} is on {node}: first run {step}",
                app.key(),
                name_of(volume)
            ));
        }
    }
    for (left, app, path) in old.iter().filter(|(it, ..)| it.is_used() && after.app_with(it).is_none()) {
        let stands_in = |(it, other, at): &&(&Volume, &App, &String)| {
            !it.is_used() && it.environment == left.environment && (other.key() == app.key() || at == path)
        };
        match new.iter().find(stands_in).filter(|_| !draft.allows_empty_volumes) {
            Some((empty, app, _)) => _ = problems.insert(format!(
                "{} would get the empty {} in place of {}, which has data: add --allow-empty-volumes if that is meant",
                app.key(),
                name_of(empty),
                name_of(left)
            )),
            None => {
                draft.warnings.push(format!("{} keeps its data until `zctl volumes rm {}`", name_of(left), left.name));
            }
        }
    }
    draft.problems.extend(problems.into_iter().map(|message| Problem::new("", message)));
}

fn name_of(volume: &Volume) -> String {
    format!("volume {}", volume.name)
}
