//! `zctl check`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zarpa_proto::manifest::{Loaded, ManifestError, Scope, Source};
use zarpa_proto::name;
use zarpa_proto::v1::Manifest;

use super::{Global, ManifestLimits, change};
use crate::output::{self, count};

#[derive(Args)]
#[command(after_help = "\
Every environment of the manifest is checked, unless --environment picks one. What depends on the
cluster, such as who owns a host, is checked by `zctl apply --dry-run`.")]
pub(super) struct Check {
    /// The manifest, or - for standard input
    #[arg(short, long, default_value = "zarpa.toml")]
    file: PathBuf,
    /// An app that routes may name although another manifest declares it
    #[arg(long, value_name = "APP", value_parser = name::parse)]
    assume_app: Vec<String>,
    #[command(flatten)]
    limits: ManifestLimits,
}

impl Check {
    pub(super) fn run(self, global: &Global) -> Result<()> {
        let Manifest { project, environment, name, apps, routes, ports } =
            self.check_all(global.scope()).map_err(|error| change::refuse(global, error))?;
        if global.json {
            output::json(&json!({
                "verdict": "valid",
                "errors": [],
                "project": project,
                "environment": environment,
                "name": name,
                "apps": apps.len(),
                "routes": routes.len(),
            "ports": ports.len(),
            }));
        } else {
            let (apps, routes) = (count(apps.len(), "app"), count(routes.len(), "route"));
            let objects = match ports.len() {
                0 => format!("{apps} and {routes}"),
                ports => format!("{apps}, {routes} and {}", count(ports, "port")),
            };
            output::line(format_args!("{} is valid: {objects} in {project}/{environment}.", self.file.display()));
        }
        Ok(())
    }

    fn check_all(&self, scope: Scope) -> Result<Manifest, ManifestError> {
        let source = Source::read(&self.file, self.limits.into())?;
        let check = |scope: &Scope| {
            let loaded = source.load(scope)?;
            let problems = loaded.undeclared_apps(&self.assume_app);
            if problems.is_empty() { Ok(loaded) } else { Err(source.explain(&loaded.places, &problems)) }
        };
        let Loaded { manifest, environments, .. } = check(&scope)?;
        let Scope { project, environment: picked } = scope;
        for environment in environments.into_iter().filter(|_| picked.is_none()) {
            check(&Scope { project: project.clone(), environment: Some(environment) })?;
        }
        Ok(manifest)
    }
}
