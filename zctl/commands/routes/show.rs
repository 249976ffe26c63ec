//! `zctl routes` and `zctl routes explain`

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{ExplainRouteRequest, ListRoutesRequest, Route, RouteStatus, UpstreamStatus};

use crate::client::{Api, Client};
use crate::commands::Global;
use crate::output;

const WATCH_EVERY: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(super) async fn list(global: &Global, watch: bool) -> Result<()> {
    let mut client = global.client()?;
    let mut shown = None;
    loop {
        let routes = fetch(&mut client, global).await?;
        if shown.as_ref() != Some(&routes) {
            match (global.json, watch) {
                (true, true) => output::raw(format!("{}\n", routes.iter().map(to_json).collect::<Value>())),
                (true, false) => output::json(&routes.iter().map(to_json).collect()),
                (false, _) => {
                    if watch && std::io::stdout().is_terminal() {
                        output::raw(CLEAR_SCREEN);
                    }
                    table(&routes);
                }
            }
        }
        if !watch {
            return Ok(());
        }
        shown = Some(routes);
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

async fn fetch(client: &mut Client, global: &Global) -> Result<Vec<RouteStatus>> {
    let (project, environment) =
        (global.project.clone().unwrap_or_default(), global.environment.clone().unwrap_or_default());
    let page = async |api: &mut Api, page_token| {
        let request =
            ListRoutesRequest { project: project.clone(), environment: environment.clone(), page_size: 0, page_token };
        Ok(api.list_routes(request).await?.map(|page| (page.routes, page.next_page_token)))
    };
    client.list(page).await
}

fn table(routes: &[RouteStatus]) {
    if routes.is_empty() {
        return output::note("There are no routes. Add one with `zctl routes add HOST --to ADDR`, or `zctl apply`.");
    }
    let rows = routes.iter().filter_map(|status| {
        let route = status.route.as_ref()?;
        let upstreams = status.upstreams.iter().map(|it| {
            format!(
                "{}{}{}",
                it.address,
                some(&it.node).map(|node| format!(" on {node}")).unwrap_or_default(),
                if it.healthy { "" } else { " (down)" }
            )
        });
        Some([
            format!("{}/{}", route.project, route.environment),
            route.host.clone(),
            route.path.clone(),
            route.tls().word().to_owned(),
            action(route),
            upstreams.collect::<Vec<_>>().join(", "),
        ])
    });
    output::table(["PROJECT", "HOST", "PATH", "TLS", "TO", "UPSTREAMS"], rows);
}

fn action(route: &Route) -> String {
    match &route.action {
        Some(Action::App(app)) => app.clone(),
        Some(Action::Split(split)) => {
            split.weights.iter().map(|(app, weight)| format!("{app}={weight}")).collect::<Vec<_>>().join(" ")
        }
        Some(Action::Redirect(redirect)) => format!("redirect {} {}", redirect.status, redirect.to),
        Some(Action::Respond(respond)) => format!("respond {}", respond.status),
        None => String::new(),
    }
}

fn to_json(status: &RouteStatus) -> Value {
    let Some(route) = &status.route else { return Value::Null };
    let upstreams = status.upstreams.iter().map(|UpstreamStatus { app, address, healthy, reason, resolved, node }| {
        json!({ "address": address, "healthy": healthy, "app": app, "reason": some(reason), "resolved": resolved, "node": some(node) })
    });
    let mut document = json!({
        "project": route.project,
        "environment": route.environment,
        "host": route.host,
        "path": route.path,
        "app": null,
        "upstreams": upstreams.collect::<Value>(),
        "tls": route.tls().word(),
        "strip_prefix": route.strip_prefix,
        "owner": route.owner,
    });
    match &route.action {
        Some(Action::App(app)) => document["app"] = json!(app),
        Some(Action::Split(split)) => document["split"] = json!(split.weights),
        Some(Action::Redirect(it)) => {
            document["redirect"] = json!({ "to": it.to, "status": it.status, "keep_path": it.keep_path() });
        }
        Some(Action::Respond(it)) => {
            document["respond"] = json!({ "status": it.status, "body": it.body, "headers": it.headers });
        }
        None => {}
    }
    document
}

fn some(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Fails where no route matches, so that a script can ask whether one does.
pub(super) async fn explain(global: &Global, url: String) -> Result<()> {
    let explanation =
        global.client()?.read(async |api| api.explain_route(ExplainRouteRequest { url: url.clone() }).await).await?;
    let request = format!("{}{}", explanation.host, explanation.path);
    if global.json {
        output::json(&json!({
            "host": explanation.host,
            "path": explanation.path,
            "route": explanation.route.as_ref().map(to_json),
            "forwarded_target": some(&explanation.forwarded_target),
            "status": Some(explanation.status).filter(|&status| status != 0),
            "location": some(&explanation.location),
            "reason": some(&explanation.reason),
        }));
    }
    let Some(RouteStatus { route: Some(route), upstreams }) = &explanation.route else {
        bail!("{request} would get a {}: {}", explanation.status, explanation.reason);
    };
    if global.json {
        return Ok(());
    }
    let answer = match explanation.status {
        0 => String::new(),
        status => format!("{status} {}{}", explanation.location, explanation.reason),
    };
    let facts = [
        ("request", request),
        ("route", format!("{}{}", route.host, route.path)),
        ("owner", format!("{} in {}/{}", route.owner, route.project, route.environment)),
        ("tls", route.tls().word().to_owned()),
        ("to", action(route)),
        ("answered with", answer),
        ("forwarded as", explanation.forwarded_target),
    ];
    let upstreams = upstreams.iter().map(|upstream| {
        let state = if upstream.healthy { "healthy".to_owned() } else { format!("down: {}", upstream.reason) };
        let resolved =
            some(&upstream.resolved.join(", ")).map(|addresses| format!(" ({addresses})")).unwrap_or_default();
        ("upstream", format!("{}{resolved}, {state}", upstream.address))
    });
    output::facts(facts.into_iter().chain(upstreams));
    Ok(())
}
