//! `zctl ports`

use anyhow::Result;
use serde_json::json;
use zarpa_proto::v1::PortStatus;

use super::Global;
use super::routes::show::{request, upstreams_json, upstreams_text};
use crate::client::Api;
use crate::output;

pub(super) async fn run(global: &Global) -> Result<()> {
    let page = async |api: &mut Api, token| {
        Ok(api.list_ports(request(global, token)).await?.map(|it| (it.ports, it.next_page_token)))
    };
    let listed = global.client()?.list(page).await?;
    let ports = listed.iter().filter_map(|PortStatus { port, udp, upstreams }| {
        Some((port.as_ref()?, if *udp { "udp" } else { "tcp" }, upstreams))
    });
    if global.json {
        let documents = ports.map(|(port, protocol, upstreams)| {
            json!({
                "project": port.project,
                "environment": port.environment,
                "listen": port.listen,
                "protocol": protocol,
                "app": port.app,
                "keep_port": port.keep_port,
                "upstreams": upstreams_json(upstreams),
                "owner": port.owner,
            })
        });
        output::json(&documents.collect());
    } else if listed.is_empty() {
        output::note("There are no ports. Declare one under [[ports]] in a manifest.");
    } else {
        let rows = ports.map(|(it, protocol, upstreams)| {
            [
                format!("{}/{}", it.project, it.environment),
                it.listen.clone(),
                protocol.to_owned(),
                it.app.clone(),
                upstreams_text(upstreams),
            ]
        });
        output::table(["PROJECT", "LISTEN", "PROTOCOL", "TO", "UPSTREAMS"], rows);
    }
    Ok(())
}
