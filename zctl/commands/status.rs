//! `zctl status`

use anyhow::Result;
use serde_json::json;
use zarpa_proto::v1::{StatusReply, StatusRequest};

use super::Global;
use crate::client::Replied;
use crate::output::{self, count};

pub(super) async fn run(global: &Global) -> Result<()> {
    let StatusReply { node, revision, leader, cluster, version, listeners, routes, apps } =
        global.connect().await?.status(StatusRequest {}).await.reply()?;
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
        }));
        return Ok(());
    }
    let facts = [
        ("node", format!("{node}, version {version}")),
        ("cluster", cluster),
        ("leader", leader.unwrap_or_else(|| "none".to_owned())),
        ("revision", revision.to_string()),
        ("serving", format!("{} and {}", count(routes as usize, "route"), count(apps as usize, "app"))),
    ];
    output::facts(facts.into_iter().chain(listeners.iter().map(|(flag, address)| (flag.as_str(), address.clone()))));
    Ok(())
}
