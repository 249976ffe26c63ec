//! `zctl status`

use anyhow::Result;
use serde_json::json;
use zarpa_proto::v1::{Role, StatusReply, StatusRequest};

use super::Global;
use crate::output::{self, count};

pub(super) async fn run(global: &Global) -> Result<()> {
    let StatusReply {
        node,
        revision,
        leader,
        cluster,
        version,
        listeners,
        routes,
        apps,
        role,
        controllers,
        removed,
        sealed,
    } = global.client()?.read(async |api| api.status(StatusRequest {}).await).await?;
    let role = Role::try_from(role).unwrap_or_default().word();
    if global.json {
        output::json(&json!({
            "node": node,
            "revision": revision,
            "leader": leader,
            "cluster": cluster,
            "version": version,
            "listeners": listeners,
            "routes": routes,
            "apps": apps,
            "role": role,
            "controllers": controllers,
            "removed": removed,
            "sealed": sealed,
        }));
        return Ok(());
    }
    let facts = [
        (
            "node",
            format!("{node}, {role}, version {version}{}", if removed { ", removed from the cluster" } else { "" }),
        ),
        ("sealed", if sealed { "it serves no TLS until `zctl unseal`" } else { "" }.to_owned()),
        ("cluster", cluster),
        ("leader", leader.unwrap_or_else(|| "none".to_owned())),
        (
            "controllers",
            controllers.iter().map(|(name, state)| format!("{name} {state}")).collect::<Vec<_>>().join(", "),
        ),
        ("revision", revision.to_string()),
        ("serving", format!("{} and {}", count(routes as usize, "route"), count(apps as usize, "app"))),
    ];
    output::facts(facts.into_iter().chain(listeners.iter().map(|(flag, address)| (flag.as_str(), address.clone()))));
    Ok(())
}
