//! The routes of one host, in the form that requests use.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use regex::bytes::Regex;
use zarpa_proto::key::Key;
use zarpa_proto::policy::pattern;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, Conditions, TlsMode, route};

use crate::message::RequestHead;
use crate::policy::{Meters, Owner, Policy, meets};

#[derive(Clone, Default)]
pub(super) struct Site {
    /// Sorted by path, and then with the most conditions first.
    routes: Vec<Arc<Route>>,
    /// Both follow from the routes; see [`Site::settle`].
    longest_path: usize,
    pub(super) tls: Tls,
}

/// It does not know its host, so that many can share it.
pub(crate) struct Route {
    /// The path and any conditions, as its key has them.
    pub(super) place: Box<str>,
    /// The digest of all but its host. Absent with a policy, whose counts are the route's own.
    likeness: Option<u128>,
    pub(super) path: Box<str>,
    pub(super) action: Action,
    conditions: Option<Box<Conditions>>,
    pub(super) strip_prefix: bool,
    pub(super) rewrite: Option<Box<Rewrite>>,
    pub(super) policy: Option<Arc<Policy>>,
    pub(super) tls: Tls,
    project: Box<str>,
    /// Empty unless certificates are ordered on demand.
    ask: Box<str>,
}

/// Without a pattern, it replaces the route's prefix.
pub(super) struct Rewrite {
    pub(super) from: Option<Regex>,
    pub(super) to: Box<str>,
}

pub(super) enum Action {
    /// The routes of `host`; with an `app`, only as far as they lead to it.
    Like {
        host: Box<str>,
        app: Option<Key>,
    },
    App(Key),
    /// Each app with the sum of the weights up to and including its own.
    Split(Box<[(u32, Key)]>),
    Redirect {
        to: Box<str>,
        status: StatusCode,
        keep_path: bool,
    },
    Respond {
        status: StatusCode,
        fields: Box<[(String, String)]>,
        body: Bytes,
    },
}

/// A host has one certificate, so where its routes differ the greatest of these holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tls {
    #[default]
    Off,
    Auto,
    Internal,
    Own(Key),
    Passthrough,
}

impl Route {
    pub(super) fn new(spec: &v1::Route, meters: &Meters) -> Result<Self, String> {
        let status = |code: u32| {
            u16::try_from(code).ok().and_then(|code| StatusCode::from_u16(code).ok()).ok_or("its status is not valid")
        };
        let action = match spec.action.as_ref().ok_or("its action is unknown to this version")? {
            route::Action::App(app) => Action::App(spec.app_key(app)),
            route::Action::Like(like) => Action::Like {
                host: like.host.as_str().into(),
                app: (!like.app.is_empty()).then(|| spec.app_key(&like.app)),
            },
            route::Action::Split(split) => {
                let running =
                    split.weights.iter().filter(|(_, weight)| **weight > 0).scan(0_u32, |sum, (app, weight)| {
                        *sum = sum.saturating_add(*weight);
                        Some((*sum, spec.app_key(app)))
                    });
                Action::Split(running.collect())
            }
            route::Action::Redirect(redirect) => Action::Redirect {
                to: redirect.to.as_str().into(),
                status: status(redirect.status)?,
                keep_path: redirect.keep_path(),
            },
            route::Action::Respond(respond) => Action::Respond {
                status: status(respond.status)?,
                fields: respond.headers.clone().into_iter().collect(),
                body: respond.body.clone().into(),
            },
        };
        let tls = match TlsMode::try_from(spec.tls).map_err(|_| "its TLS mode is unknown to this version")? {
            TlsMode::Off => Tls::Off,
            TlsMode::Auto => Tls::Auto,
            TlsMode::Passthrough => Tls::Passthrough,
            TlsMode::Internal => Tls::Internal,
            TlsMode::Own => Tls::Own(Key::certificate(spec.certificate_id().unwrap_or_default())),
        };
        let owner = Owner { key: spec.key(), project: &spec.project, environment: &spec.environment };
        let rewrite = spec.rewrite.as_ref().map(|it| {
            let from = (!it.from.is_empty()).then(|| pattern(&it.from)).transpose();
            from.map(|from| Box::new(Rewrite { from, to: it.to.as_str().into() }))
        });
        let likeness = || u128::from_le_bytes(Kind::Route(v1::Route { host: String::new(), ..spec.clone() }).digest());
        Ok(Self {
            conditions: spec.conditions.clone(),
            rewrite: rewrite.transpose()?,
            policy: spec.policy.as_ref().map(|it| Policy::new(it, &owner, meters)).transpose()?,
            place: owner.key.as_str()[Key::ROUTES.len() + spec.host.len()..].into(),
            likeness: spec.policy.is_none().then(likeness),
            path: spec.path.as_str().into(),
            action,
            strip_prefix: spec.strip_prefix,
            tls,
            project: spec.project.as_str().into(),
            ask: spec.ask.as_str().into(),
        })
    }

    fn order(&self) -> (&str, Reverse<usize>, &str) {
        (&self.path, Reverse(self.conditions.as_ref().map_or(0, |it| it.count())), &self.place)
    }

    /// The app for one request or connection.
    pub(super) fn draw(&self) -> Option<&Key> {
        match &self.action {
            Action::App(app) => Some(app),
            Action::Split(apps) => {
                let drawn = fastrand::u32(..apps.last()?.0);
                apps.iter().find(|(sum, _)| drawn < *sum).map(|(_, app)| app)
            }
            _ => None,
        }
    }

    /// Each app that it may forward to.
    pub(super) fn apps(&self) -> impl Iterator<Item = &Key> {
        let (one, several) = match &self.action {
            Action::App(app) => (Some(app), &[][..]),
            Action::Split(apps) => (None, &apps[..]),
            _ => (None, &[][..]),
        };
        one.into_iter().chain(several.iter().map(|(_, app)| app))
    }
}

impl Site {
    /// The route with the longest prefix of `path` that ends between segments, of those whose conditions `head` meets.
    pub(super) fn find(&self, path: &[u8], head: Option<&RequestHead>) -> Option<&Route> {
        let is_met =
            |route: &&Arc<Route>| route.conditions.as_ref().is_none_or(|it| head.is_some_and(|head| meets(head, it)));
        let mut prefix = &path[..path.len().min(self.longest_path + 1)];
        loop {
            if let Some(route) =
                self.at(if prefix.is_empty() { b"/" } else { prefix }).map(|(_, route)| route).find(is_met)
            {
                return Some(route);
            }
            prefix = &prefix[..prefix.iter().rposition(|&b| b == b'/')?];
        }
    }

    /// Those for exactly this path, with their places.
    fn at(&self, path: &[u8]) -> impl Iterator<Item = (usize, &Arc<Route>)> {
        let first = self.routes.partition_point(|route| route.path.as_bytes() < path);
        (first..).zip(&self.routes[first..]).take_while(move |(_, route)| route.path.as_bytes() == path)
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &Route> {
        self.routes.iter().map(Arc::as_ref)
    }

    pub(super) fn put(&mut self, route: Route) {
        if self.routes.is_empty() {
            // Most hosts have one route.
            self.routes.reserve_exact(1);
        }
        match self.routes.binary_search_by(|other| other.order().cmp(&route.order())) {
            Ok(index) => self.routes[index] = Arc::new(route),
            Err(index) => self.routes.insert(index, Arc::new(route)),
        }
    }

    pub(super) fn remove(&mut self, place: &str) {
        let path = place.split(' ').next().unwrap_or(place);
        let found = self.at(path.as_bytes()).find(|(_, route)| *route.place == *place).map(|(index, _)| index);
        if let Some(index) = found {
            self.routes.remove(index);
        }
    }

    /// To be called after the last change of a batch.
    pub(super) fn settle(&mut self) {
        self.longest_path = self.routes.iter().map(|route| route.path.len()).max().unwrap_or(0);
        self.tls = self.routes.iter().map(|route| &route.tls).max().cloned().unwrap_or_default();
    }

    /// The same for two sites that can stand for each other.
    pub(super) fn likeness(&self) -> Option<Box<[u128]>> {
        self.routes.iter().map(|route| route.likeness).collect()
    }

    pub(super) fn project(&self) -> &str {
        self.routes.first().map_or("", |route| &route.project)
    }

    pub(super) fn asker(&self) -> Option<(&Key, &str)> {
        let route = self.routes.iter().find(|route| !route.ask.is_empty())?;
        Some((route.apps().next()?, &route.ask))
    }

    pub(super) fn len(&self) -> usize {
        self.routes.len()
    }
}
