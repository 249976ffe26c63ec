//! `zctl routes` and `zctl routes explain`

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{ExplainRouteRequest, ListRoutesRequest, Point, Route, RouteStatus, Series, UpstreamStatus};

use crate::client::{Api, Client};
use crate::commands::{Global, stats};
use crate::output::{self, some};

const WATCH_EVERY: Duration = Duration::from_millis(500);
const LIVE: Duration = Duration::from_secs(10);

pub(super) async fn list(global: &Global, watch: bool) -> Result<()> {
    let mut client = global.client()?;
    if !watch {
        let routes = fetch(&mut client, global).await?;
        if global.json {
            output::json(&routes.iter().map(to_json).collect());
        } else {
            table(&routes, None);
        }
        return Ok(());
    }
    let (mut shown, request) = (None, stats::request(global, LIVE));
    loop {
        let routes = fetch(&mut client, global).await?;
        let series = client.read(async |api| api.operations.get_stats(request.clone()).await).await?.series;
        let traffic: Vec<_> = routes.iter().map(|status| traffic(status, &series)).collect();
        let now = (routes, traffic.iter().map(|it| (it.requests, it.errors)).collect::<Vec<_>>());
        if shown.as_ref() != Some(&now) && global.json {
            let documents = now.0.iter().zip(&traffic).map(|(status, traffic)| {
                let mut document = to_json(status);
                document["traffic"] = json!({ "requests": traffic.requests, "errors": traffic.errors, "rate": traffic.rate, "p99_ms": traffic.p99_ms });
                document
            });
            output::raw(format!("{}\n", documents.collect::<Value>()));
        } else if shown.as_ref() != Some(&now) {
            output::clear();
            table(&now.0, Some(&traffic));
        }
        shown = Some(now);
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

/// That of its apps, which is what is counted.
fn traffic(status: &RouteStatus, series: &[Series]) -> Point {
    let is_its = |it: &&Series| {
        status.route.as_ref().is_some_and(|route| {
            (&route.project, &route.environment) == (&it.project, &it.environment)
                && route.apps().iter().any(|(app, _)| *app == it.app)
        })
    };
    series.iter().filter(is_its).filter_map(|it| it.total).fold(Point::default(), |sum, it| Point {
        requests: sum.requests + it.requests,
        errors: sum.errors + it.errors,
        rate: sum.rate + it.rate,
        p99_ms: sum.p99_ms.max(it.p99_ms),
        ..sum
    })
}

pub(crate) fn request(global: &Global, page_token: String) -> ListRoutesRequest {
    let (project, environment) =
        (global.project.clone().unwrap_or_default(), global.environment.clone().unwrap_or_default());
    ListRoutesRequest { project, environment, page_size: 0, page_token }
}

async fn fetch(client: &mut Client, global: &Global) -> Result<Vec<RouteStatus>> {
    let page = async |api: &mut Api, page_token| {
        Ok(api.list_routes(request(global, page_token)).await?.map(|page| (page.routes, page.next_page_token)))
    };
    client.list(page).await
}

fn table(routes: &[RouteStatus], traffic: Option<&[Point]>) {
    if routes.is_empty() {
        return output::note("There are no routes. Add one with `zctl routes add HOST --to ADDR`, or `zctl apply`.");
    }
    let rows = routes.iter().filter_map(|status| {
        let route = status.route.as_ref()?;

        Some([
            format!("{}/{}", route.project, route.environment),
            route.host.clone(),
            path(route),
            route.tls().word().to_owned(),
            action(route),
            upstreams_text(&status.upstreams),
        ])
    });
    let Some(traffic) = traffic else {
        return output::table(["PROJECT", "HOST", "PATH", "TLS", "TO", "UPSTREAMS"], rows);
    };
    let rows = rows.zip(traffic).map(|([project, host, path, tls, to, upstreams], it)| {
        [
            project,
            host,
            path,
            tls,
            to,
            format!("{:.1}/s", it.rate),
            it.errors.to_string(),
            format!("{:.1} ms", it.p99_ms),
            upstreams,
        ]
    });
    output::table(["PROJECT", "HOST", "PATH", "TLS", "TO", "REQUESTS", "ERRORS", "P99", "UPSTREAMS"], rows);
}

pub(crate) fn upstreams_text(upstreams: &[UpstreamStatus]) -> String {
    let each = upstreams.iter().map(|it| {
        let node = some(&it.node).map(|node| format!(" on {node}")).unwrap_or_default();
        format!("{}{node}{}", it.address, if it.healthy { "" } else { " (down)" })
    });
    each.collect::<Vec<_>>().join(", ")
}

pub(crate) fn upstreams_json(upstreams: &[UpstreamStatus]) -> Value {
    let each = upstreams.iter().map(|UpstreamStatus { app, address, healthy, reason, resolved, node }| {
json!({ "address": address, "healthy": healthy, "app": app, "reason": some(reason), "resolved": resolved, "node": some(node) })
});
    each.collect()
}

fn path(route: &Route) -> String {
    route.conditions.as_ref().map_or(route.path.clone(), |conditions| format!("{} {conditions}", route.path))
}

fn action(route: &Route) -> String {
    match &route.action {
        Some(Action::App(app)) => app.clone(),
        Some(Action::Like(like)) if like.app.is_empty() => format!("like {}", like.host),
        Some(Action::Like(like)) => format!("{}, like {}", like.app, like.host),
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

    let mut document = json!({
        "project": route.project,
        "environment": route.environment,
        "host": route.host,
        "path": route.path,
        "app": null,
        "upstreams": upstreams_json(&status.upstreams),
        "tls": route.tls().word(),
        "strip_prefix": route.strip_prefix,
        "owner": route.owner,
        "match": route.conditions.as_ref().map(|it| json!({ "method": it.methods, "header": it.headers, "query": it.query, "cookie": it.cookies })),
        "rewrite": route.rewrite.as_ref().map(|it| json!({ "from": some(&it.from), "to": it.to })),
        "policies": route.policy.iter().flat_map(|it| it.steps()).filter(|step| step.1).map(|step| step.0).collect::<Value>(),
    });
    match &route.action {
        Some(Action::App(app)) => document["app"] = json!(app),
        Some(Action::Like(like)) => (document["like"], document["app"]) = (json!(like.host), json!(some(&like.app))),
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

pub(super) async fn explain(global: &Global, asked: ExplainRouteRequest) -> Result<()> {
    let explanation = global.client()?.read(async |api| api.explain_route(asked.clone()).await).await?;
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
        "policies": explanation.policies,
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
        ("route", format!("{}{}", route.host, path(route))),
        ("owner", format!("{} in {}/{}", route.owner, route.project, route.environment)),
        ("tls", route.tls().word().to_owned()),
        ("to", action(route)),
        ("policies", explanation.policies.join(", ")),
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
