//! The manifest that a commit brings to a track's environment.

use std::path::Path;

use zarpa_proto::manifest::{Limits, Scope, Source};
use zarpa_proto::v1::{Manifest, Repository, Track};

use super::preview;
use crate::lead::builds::{Checkout, is_same_repository};
use crate::state::State;

/// Whatever it builds of its own repository and branch is named as a part of that commit.
pub(super) fn load(
    state: &State,
    checkout: &Checkout,
    repository: &Repository,
    track: &Track,
) -> Result<Manifest, String> {
    let source = Source::read_within(&checkout.root, Path::new(&repository.manifest), Limits::default());
    let environment = if track.pull > 0 { preview::TEMPLATE } else { &track.environment };
    let scope = Scope { project: Some(repository.project.clone()), environment: Some(environment.to_owned()) };
    let mut manifest = source.and_then(|it| it.load(&scope)).map_err(|error| error.to_string())?.manifest;
    for build in manifest.apps.iter_mut().filter_map(|app| app.workload.as_mut()?.build.as_mut()) {
        let is_named = |it: &Repository| it.project == track.project && is_same_repository(&it.clone_url, &build.git);
        if build.is_local() {
            let context = Path::new(&build.context).strip_prefix(&checkout.root).map_err(|error| error.to_string())?;
            build.context = context.display().to_string();
        } else if !is_named(repository) {
            match state.repositories().find(|it| track.pull > 0 && is_named(it)) {
                Some(other) => {
                    return Err(format!(
                        "a preview may not build {}, another of the project's repositories",
                        other.name
                    ));
                }
                None => continue,
            }
        } else if !["", &track.branch].contains(&build.r#ref.as_str()) {
            continue;
        }
        (build.git, build.r#ref) = (repository.clone_url.clone(), checkout.commit.clone());
    }
    let is_rival = |it: &&Track| {
        (&it.project, &it.environment, &it.owner) == (&track.project, &track.environment, &manifest.name)
            && it.repository != track.repository
    };
    match state.tracks().find(is_rival) {
        Some(rival) => Err(format!(
            "{} has a manifest of the same name in {environment}: give this one a `name`",
            rival.repository
        )),
        None => Ok(manifest),
    }
}
