//! Emptying a project, or one of its environments.

use zarpa_proto::name::LABELS;

use super::Draft;
use crate::access::Place;

pub(super) fn clear(draft: &mut Draft<'_>, place: &Place) {
    let state = draft.before;
    let owners =
        state.owners_in(&place.project).filter(|(owner, _)| ["", &owner.environment].contains(&&*place.environment));
    for (owner, keys) in owners {
        keys.iter().for_each(|key| draft.remove(key));
        if owner.name == LABELS {
            draft
                .warnings
                .push(format!("what labels have made in {} comes back while its containers run", owner.environment));
        }
    }
}
