//! What a manifest becomes as the preview of a pull request: small, asleep when idle, and under names of its own.

use std::collections::BTreeMap;

use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{Manifest, Previews, Repository, Sleep, TlsMode};

/// The environment whose overrides and secrets previews get.
pub(super) const TEMPLATE: &str = "preview";
/// Of the repository's part of a name, which leaves room in a label for the rest.
const MAX_STEM: usize = 30;

/// Such as `pr-12-shop`. It is also the label of the preview's host.
pub(super) fn environment(repository: &Repository, pull: u64) -> String {
    let own = repository.name.rsplit('/').next().unwrap_or_default();
    let stem =
        own.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect::<Vec<_>>().join("-");
    if stem == own && stem.len() <= MAX_STEM {
        return format!("pr-{pull}-{stem}");
    }
    // Names that are cut or respelled could otherwise meet.
    format!("pr-{pull}-{}{}", &stem[..stem.len().min(MAX_STEM)], hex(&sha256(repository.name.as_bytes())[..2]))
}

/// The manifest's first host gets the preview's name, and each further one that with a number.
pub(super) fn adapt(manifest: &mut Manifest, environment: &str, previews: &Previews) {
    environment.clone_into(&mut manifest.environment);
    manifest.ports.clear();
    for app in &mut manifest.apps {
        (app.private, app.owner) = (true, String::new());
        app.replicas.take_if(|it| it.max > 0);
        if let Some(routines) = &mut app.routines {
            routines.snapshots.clear();
            routines.jobs.values_mut().for_each(|job| (job.schedule, job.timezone) = Default::default());
        }
        if app.workload.as_ref().is_some_and(|it| it.port != Some(0)) {
            app.sleep.get_or_insert_with(|| Sleep { after_ms: previews.sleep_after_ms, ..Sleep::default() }.into());
        }
    }
    let mut hosts = BTreeMap::new();
    for route in &manifest.routes {
        let number = if hosts.is_empty() { String::new() } else { format!("-{}", hosts.len() + 1) };
        hosts.entry(route.host.clone()).or_insert_with(|| format!("{environment}{number}.{}", previews.domain));
    }
    for route in &mut manifest.routes {
        let followed = if let Some(Action::Like(like)) = &mut route.action { Some(&mut like.host) } else { None };
        for host in followed.into_iter().chain([&mut route.host]) {
            *host = hosts.get(host).unwrap_or(host).clone();
        }
        (route.owner, route.ask, route.shared, route.certificate) = Default::default();
        if route.tls() == TlsMode::Own {
            route.set_tls(TlsMode::Auto);
        }
    }
}
