//! Where a name's certificate is to come from. Edges choose among what they hold by the same rules.

use zarpa_proto::host;
use zarpa_proto::v1::{Route, TlsMode};

use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want<'a> {
    Nothing,
    Internal,
    /// A user's own, by its id.
    Own(&'a str),
    /// From the cluster CA, for this reason, unless one has been imported.
    NotAcme(&'static str),
    Acme,
    /// None for the pattern itself: each name under it gets one when its app allows.
    OnDemand,
    Impossible(&'static str),
}

pub(crate) fn want<'a>(state: &'a State, host: &str) -> Want<'a> {
    let cluster = state.cluster();
    let own = |route: Option<&'a Route>| route?.certificate_id().map(Want::Own);
    let route = deciding_route(state, host);
    match route.map(Route::tls) {
        _ if host == cluster.api_name => {}
        None if cluster.dns_access && host.strip_prefix("*.") == Some(&cluster.domain) => {}
        None if state.demand(host).is_some() && asker(state, host).is_some() => {}
        None | Some(TlsMode::Off | TlsMode::Passthrough) => return Want::Nothing,
        Some(TlsMode::Internal) => return Want::Internal,
        Some(TlsMode::Own | TlsMode::Auto) => {
            if let Some(own) = own(route).or_else(|| own(deciding_route(state, &host::wildcard_over(host)?))) {
                return own;
            }
        }
    }
    if host::is_private(host) {
        Want::NotAcme("no public CA certifies such a name, so the cluster CA does")
    } else if !cluster.acme {
        Want::NotAcme("ACME is off, so the cluster CA certifies it: `zctl acme set` turns ACME on")
    } else if !host::is_certifiable(host) {
        Want::Impossible("no CA certifies a name with '_' in it, or with '-' beside a dot: set tls = \"internal\"")
    } else if host.starts_with('*') && state.routes_of(host).any(|route| !route.ask.is_empty()) {
        Want::OnDemand
    } else if host == "*" {
        Want::Impossible("names that only the catch-all route covers get no certificate: set tls = { ask = \"/PATH\" }")
    } else if host.starts_with('*') && !cluster.dns_access {
        Want::Impossible(
            "a wildcard certificate needs DNS-01: run `zctl acme set` with --dns-server or --dns-hook, \
             or give the route tls = { ask = \"/PATH\" } or a certificate of its own",
        )
    } else {
        Want::Acme
    }
}

/// A host has one certificate, so where its routes differ, the most particular of them decides.
pub(crate) fn deciding_route<'a>(state: &'a State, host: &str) -> Option<&'a Route> {
    let rank = |route: &&Route| {
        [TlsMode::Off, TlsMode::Auto, TlsMode::Internal, TlsMode::Own, TlsMode::Passthrough]
            .iter()
            .position(|mode| *mode == route.tls())
    };
    state.routes_of(host).max_by_key(rank)
}

/// For a name without routes of its own: the route whose app says whether it may have a certificate.
pub(crate) fn asker<'a>(state: &'a State, host: &str) -> Option<&'a Route> {
    let patterns = host::wildcard_over(host).into_iter().chain(["*".to_owned()]);
    let mut deciding = patterns.filter_map(|pattern| deciding_route(state, &pattern));
    let site = deciding.find(|route| route.tls() != TlsMode::Off).filter(|route| route.tls() == TlsMode::Auto)?;
    state.routes_of(&site.host).find(|route| !route.ask.is_empty()).filter(|_| state.routes_of(host).next().is_none())
}

/// The route that a name is served by, whether its own or one that it was demanded under.
pub(crate) fn serving_route<'a>(state: &'a State, host: &str) -> Option<&'a Route> {
    state.routes_of(host).next().or_else(|| state.demand(host).and_then(|_| asker(state, host)))
}
