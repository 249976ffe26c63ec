//! Undoing one revision, and nothing that came after it.

use zarpa_proto::key::Key;
use zarpa_proto::name::CLUSTER_DOMAIN;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Manifest, Problem, Undo};

use super::Draft;
use crate::state::State;

/// What it takes to get from after `delta` back to `before`.
pub(crate) fn undo(before: &State, delta: &Delta) -> impl Iterator<Item = Undo> {
    // Deployments, fences and the names under the cluster domain follow from the rest. A volume stays.
    let is_declared = |object: &Kind| {
        !matches!(object, Kind::Deployment(_) | Kind::FencedList(_) | Kind::Volume(_))
            && !matches!(object, Kind::Route(route) if route.owner == CLUSTER_DOMAIN)
    };
    let put = delta.put.iter().filter_map(|object| object.kind.as_ref()).filter(move |kind| is_declared(kind));
    let put = put.map(|kind| (kind.key(), kind.digest().to_vec()));
    let removed = delta.removed.iter().map(|key| (Key::from(key.as_str()), Vec::new()));
    let removed = removed.filter(move |(key, _)| before.get(key).is_none_or(is_declared));
    put.chain(removed).map(|(key, after)| Undo {
        before: before.get(&key).cloned().map(Into::into),
        key: key.as_str().to_owned(),
        after,
    })
}

pub(super) fn revision(draft: &mut Draft<'_>, number: u64) -> Result<(), Vec<Problem>> {
    let refuse = |message: String| Err(vec![Problem::new("", message)]);
    let Some(Kind::Revision(revision)) = draft.before.get(&Key::numbered(Key::HISTORY, number)) else {
        return refuse(format!(
            "revision {number} changed no app or route, or is no longer kept: `zctl history` lists those that are"
        ));
    };
    if !revision.revertible {
        return refuse(format!("revision {number} was too large to keep: apply the earlier manifest again"));
    }
    let (mut restored, mut removed) = (Manifest::default(), Vec::new());
    for undo in &revision.undo {
        let key = Key::from(undo.key.as_str());
        let now = draft.before.get(&key);
        match undo.before.clone().and_then(|object| object.kind) {
            // Certificates come and go with their routes.
            Some(certificate @ Kind::Certificate(_)) if now.is_none() => draft.put(certificate),
            _ if matches!(now, Some(Kind::Certificate(_))) => {}
            _ if now.map(Kind::digest).as_ref().map_or(&[][..], |digest| digest) != undo.after => {
                draft.problems.push(Problem::new(
                    "",
                    format!("{key} has changed since revision {number}: revert that change first"),
                ));
            }
            Some(Kind::App(app)) => restored.apps.push(app),
            Some(Kind::Route(route)) => restored.routes.push(route),
            Some(Kind::Port(port)) => restored.ports.push(port),
            _ => removed.push(key),
        }
    }
    removed.iter().for_each(|key| draft.remove(key));
    draft.declare(&restored);
    for key in removed.iter().filter(|key| draft.after.is_needed(key)) {
        draft.problems.push(Problem::new("", format!("{key} can't be removed: a later route or port uses it")));
    }
    Ok(())
}
