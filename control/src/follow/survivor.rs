//! What a node would lose by following a cluster that has been restored from an older backup.

use zarpa_proto::key::{Key, Named};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::words::first_few;

use crate::state::State;

const LISTED: usize = 50;
const UNTIL: &str = "until `zctl restore --accept`";

/// Any refusal, less what [`losses`] has listed in it.
pub(crate) fn without_losses(refusal: &str) -> &str {
    refusal.find(UNTIL).map_or(refusal, |at| &refusal[..at + UNTIL.len()])
}

/// `None` if the node `id` may go from `own` to `next`.
pub(super) fn losses(id: u64, own: &State, next: &State) -> Option<String> {
    let restoration = next.cluster().restoration.as_deref()?;
    let is_known = own.cluster().restoration.as_ref().is_some_and(|it| it.time_ms == restoration.time_ms);
    if is_known || own.revision() <= restoration.revision || restoration.accepted.contains(&id) {
        return None;
    }
    let loss = |key: &Key| {
        let (now, then) = (own.get(key), next.get(key));
        match (key.named(), now, then) {
            _ if now.map(Kind::digest) == then.map(Kind::digest) => None,
            (Named::App { .. } | Named::Route { .. } | Named::Port { .. }, None, _) => {
                Some(format!("{key} would come"))
            }
            (Named::App { .. } | Named::Route { .. } | Named::Port { .. }, _, None) => Some(format!("{key} would go")),
            (Named::App { .. } | Named::Route { .. } | Named::Port { .. }, ..) => Some(format!("{key} would change")),
            (Named::Held { host }, Some(Kind::Held(held)), _) => {
                let is_later = next.held(host).is_none_or(|other| other.not_after_ms < held.not_after_ms);
                is_later.then(|| format!("the certificate for {host} would go"))
            }
            (_, Some(Kind::Deployment(it)), _) => {
                let is_known = |data: &String| {
                    let mut mounted =
                        next.deployments().flat_map(|it| &it.instances).flat_map(|it| it.volumes.values());
                    mounted.any(|it| it.data == *data)
                };
                let mut mounted = it.instances.iter().flat_map(|it| it.volumes.iter().map(move |volume| (it, volume)));
                let (instance, (name, volume)) = mounted.find(|(_, (_, volume))| !is_known(&volume.data))?;
                Some(format!(
                    "app {} would let go of volume {name}, in volumes/{} on {}",
                    it.app, volume.data, instance.node
                ))
            }
            (_, Some(Kind::Release(it)), _) => Some(format!("release {} of app {} would go", it.number, it.app)),
            _ => None,
        }
    };
    let all: Vec<_> = next.changed_since(own).filter_map(loss).collect();
    let (revision, listed) = (own.revision(), first_few(&all, all.len(), LISTED));
    (!all.is_empty()).then(|| format!("it keeps revision {revision}, which is past the backup, {UNTIL}: {listed}"))
}
