//! Whether routes, policies and ports suit the apps that they lead to, and ports each other.

use std::net::Ipv4Addr;

use crate::key::Key;
use crate::port::Listen;
use crate::upstream::Upstream;
use crate::v1::{App, Manifest, Port, Problem, Protocol, TlsMode};

/// For a manifest in stored form. `others` are the ports that exist beside it. An app that `find` lacks is passed over.
pub fn misfits<'a>(manifest: &Manifest, others: &[&Port], find: impl Fn(&Key) -> Option<&'a App>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (index, route) in manifest.routes.iter().enumerate() {
        let asked = route.policy.iter().flat_map(|it| it.apps());
        for (field, name) in route.apps().into_iter().map(|(name, _)| ("app", name)).chain(asked) {
            let why = find(&route.app_key(name)).and_then(|app| match route.tls() {
                TlsMode::Passthrough if app.protocol() == Protocol::Udp => {
                    Some(format!("{} speaks UDP, and TLS is passed through over TCP", app.key()))
                }
                TlsMode::Passthrough => unfit_for_streams(app),
                _ => unfit_for_requests(app),
            });
            problems.extend(why.map(|why| Problem::new(format!("routes[{index}].{field}"), why)));
        }
    }
    for (index, app) in manifest.apps.iter().enumerate() {
        for (field, name) in app.policy.iter().flat_map(|it| it.apps()) {
            let why = find(&Key::app(&app.project, &app.environment, name)).and_then(unfit_for_requests);
            problems.extend(why.map(|why| Problem::new(format!("apps[{index}].{field}"), why)));
        }
    }
    let parse = |port: &Port| Some((Listen::parse(&port.listen).ok()?, find(&port.app_key())?));
    let is_udp = |app: &App| app.protocol() == Protocol::Udp;
    let mut taken: Vec<_> = others.iter().filter_map(|port| parse(port)).collect();
    for (index, port, (listen, app)) in
        manifest.ports.iter().enumerate().filter_map(|(index, it)| Some((index, it, parse(it)?)))
    {
        let clash = taken.iter().find(|(other, its_app)| is_udp(its_app) == is_udp(app) && other.overlaps(&listen));
        let clash = clash.map(|(other, App { name, project, environment, .. })| {
            format!("port {listen} overlaps port {other}, which leads to app {name} in {project}/{environment}")
        });
        let why = unfit_for_streams(app).or(clash).or_else(|| circle(port, &listen, app));
        problems.extend(why.map(|why| Problem::new(format!("ports[{index}].listen"), why)));
        taken.push((listen, app));
    }
    problems
}

fn unfit_for_requests(app: &App) -> Option<String> {
    let (key, protocol) = (app.key(), app.protocol().word());
    (!app.protocol().is_http())
        .then(|| format!("{key} speaks {protocol} and takes no HTTP requests: give it a [[ports]] entry"))
}

fn unfit_for_streams(app: &App) -> Option<String> {
    if app.files.is_some() {
        return Some(format!("{} serves files, which takes a route that ends TLS", app.key()));
    }
    let policy = app.policy.as_ref()?.only_for_http()?;
    Some(format!(
        "{} has the policy `{policy}`, which a connection that is passed on unread would get round",
        app.key()
    ))
}

fn circle(port: &Port, listen: &Listen, app: &App) -> Option<String> {
    let leads_back = |text: &&String| {
        let Ok((upstream, _)) = Upstream::parse(text) else { return false };
        let (ip, number) = match &upstream {
            Upstream::Ip(address) => (address.ip(), address.port()),
            Upstream::Name(_, number) => (Ipv4Addr::LOCALHOST.into(), *number),
            Upstream::Unix(_) => return false,
        };
        let is_here = upstream.is_local() || matches!(upstream, Upstream::Ip(_) if ip == listen.ip);
        is_here && listen.takes(ip) && (port.keep_port || listen.ports.contains(&number))
    };
    let upstream = app.upstreams.iter().find(leads_back)?;
    Some(format!("port {listen} would lead to itself, through upstream {upstream}: listen on another port or address"))
}
