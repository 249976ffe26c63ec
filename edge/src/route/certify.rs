//! Which certificate a name gets, by what its routes say.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::sign::CertifiedKey;
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::protocol::CHECK_NAME;

use super::site::{Action, Route, Site, Tls};
use super::snapshot::Snapshot;
use crate::balance::App;
use crate::stream::Destination;
use crate::tls::Held;

pub(crate) enum Choice {
    /// Without a certificate, the handshake fails.
    Ready(Option<Arc<CertifiedKey>>),
    /// It may have one if this app agrees, at this path.
    Ask(Arc<App>, Box<str>),
}

impl Snapshot {
    /// The site that decides on the certificate for `host`, and its word. `None` if no route covers it.
    fn certifier(&self, host: &str) -> Option<(&Site, &Tls)> {
        // A path that the host's own plain routes leave over may still be a wildcard's.
        let mut sites = self.sites(host).peekable();
        let first = *sites.peek()?;
        let site = sites.find(|site| site.tls != Tls::Off).unwrap_or(first);
        let own = || self.wildcard_over(host).map(|site| &site.tls).filter(|tls| matches!(tls, Tls::Own(_)));
        Some((site, (site.tls == Tls::Auto).then(own).flatten().unwrap_or(&site.tls)))
    }

    fn is_for_acme(&self, host: &str) -> bool {
        self.cluster.acme && !host::is_private(host)
    }

    /// Where the certificate for `host` comes from: `Auto` stands for ACME.
    pub(super) fn tls(&self, host: &str) -> Option<&Tls> {
        let (_, tls) = self.certifier(host)?;
        Some(if *tls == Tls::Auto && !self.is_for_acme(host) { &Tls::Internal } else { tls })
    }

    /// The certificate for a handshake that names `name` and reached the address `local`.
    ///
    /// Where the name is absent or has no route, it is the one for the address. So a load balancer
    /// that sends no name still gets through, and no certificate is made for a stranger's name.
    pub(crate) fn certificate(&self, name: Option<&str>, local: IpAddr) -> Choice {
        name.and_then(|name| self.choose(name)).unwrap_or_else(|| {
            // Behind NAT, the address in a route is not the one that the socket has.
            let local = host::from_ip(local);
            let routed = self.addresses.get_min().filter(|_| !self.addresses.contains(local.as_str()));
            self.choose(routed.map_or(&local, |address| address)).unwrap_or_else(|| self.mint(&local))
        })
    }

    /// `None` if the edge ends this handshake itself. Otherwise where it goes, if that can be had.
    pub(crate) fn passthrough(&self, name: Option<&str>, local: IpAddr) -> Option<Option<Destination>> {
        if !self.may_pass_through || name.is_some_and(|name| name == CHECK_NAME || name == self.cluster.api_name) {
            return None;
        }
        let (site, _) = self.certifier(&name.map_or_else(|| host::from_ip(local), str::to_owned))?;
        let route = site.routes().find(|route| route.tls == Tls::Passthrough)?;
        Some(
            route
                .draw()
                .and_then(|app| self.app(app.as_str()))
                .map(|app| Destination::of_route(app, route.policy.clone())),
        )
    }

    /// Whether any route that a handshake may lead to, or its app, wants the client's certificate.
    pub(crate) fn wants_certificate(&self, name: Option<&str>, local: IpAddr) -> bool {
        let of_app = |key: &Key| self.app(key.as_str()).and_then(|app| app.policy.as_ref());
        let wants = |route: &Route| {
            route.policy.iter().any(|it| it.wants_certificate())
                || route.apps().filter_map(of_app).any(|it| it.wants_certificate())
        };
        let routes = |host: &str| self.sites(host).flat_map(Site::routes).collect::<Vec<_>>();
        self.may_want_certificates
            && routes(&name.map_or_else(|| host::from_ip(local), str::to_owned)).into_iter().any(|route| {
                match &route.action {
                    Action::Like { host, .. } => routes(host).into_iter().any(wants),
                    _ => wants(route),
                }
            })
    }

    fn choose(&self, host: &str) -> Option<Choice> {
        if host == CHECK_NAME {
            return Some(self.mint(host));
        }
        // No project's wildcard or catch-all may pass for the API.
        if host == self.cluster.api_name && self.exact.get(host).is_none() {
            return None;
        }
        Some(match self.certifier(host)? {
            (_, Tls::Off | Tls::Passthrough) => return None,
            (_, Tls::Own(key)) => Choice::Ready(self.keyring.own(key).map(|(certificate, _)| certificate.clone())),
            (_, Tls::Internal) => self.mint(host),
            (_, Tls::Auto) => match self.held(host) {
                None if !self.is_for_acme(host) => self.mint(host),
                None => self.asker(host).map_or(Choice::Ready(None), |(app, path)| Choice::Ask(app, path)),
                held => Choice::Ready(held),
            },
        })
    }

    fn mint(&self, host: &str) -> Choice {
        Choice::Ready(self.keyring.mint.as_ref().and_then(|mint| mint.certificate(host)))
    }

    /// The certificate from ACME, or the imported one, that `host` is served with.
    pub fn held(&self, host: &str) -> Option<Arc<CertifiedKey>> {
        self.keyring.load(self.longest_lasting(host)?)
    }

    /// Of its own and its wildcard's. A wildcard serves the hosts under its project's route, or without one that project's own.
    fn longest_lasting(&self, host: &str) -> Option<&Held> {
        let may_use = |held: &&Held| {
            let user = self.wildcard_over(host).or_else(|| self.sites(host).next());
            held.project.is_empty()
                || host::parent(host) == Some(&self.cluster.domain)
                || user.is_some_and(|site| site.project() == &*held.project)
        };
        let wildcard = host::wildcard_over(host).and_then(|name| self.keyring.held(&name)).filter(may_use);
        wildcard.into_iter().chain(self.keyring.held(host)).max_by_key(|held| held.not_after_ms)
    }

    /// The app that says whether `host` may have a certificate, and the path to ask it at.
    pub(crate) fn asker(&self, host: &str) -> Option<(Arc<App>, Box<str>)> {
        let (app, path) = self.certifier(host)?.0.asker().filter(|_| host::is_certifiable(host))?;
        Some((self.app(app.as_str())?.clone(), path.into()))
    }

    /// When the certificate of each host expires, but for those that this node makes itself.
    pub(crate) fn expiries(&self) -> impl Iterator<Item = (u64, String)> {
        let is_unrouted = |host: &&str| !host.starts_with('*') && self.exact.get(host).is_none();
        let is_served = |host: &&str| *host == self.cluster.api_name || self.asker(host).is_some();
        let others = self.keyring.held_hosts().filter(is_unrouted).filter(is_served);
        let others = others.filter_map(|host| Some((self.longest_lasting(host)?.not_after_ms, host.to_owned())));
        let routed = self.hosts().filter_map(|host| {
            let expiry = match self.certifier(&host)?.1 {
                Tls::Own(key) => self.keyring.own(key)?.1,
                Tls::Auto => self.longest_lasting(&host)?.not_after_ms,
                Tls::Internal | Tls::Off | Tls::Passthrough => return None,
            };
            Some((expiry, host))
        });
        routed.chain(others)
    }
}
