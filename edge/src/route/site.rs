//! The routes of one host, in the form that requests use.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{self, TlsMode, route};

#[derive(Clone, Default)]
pub(super) struct Site {
    /// Sorted by path.
    routes: Vec<Arc<Route>>,
    /// Both follow from the routes; see [`Site::settle`].
    longest_path: usize,
    pub(super) tls: Tls,
}

pub(crate) struct Route {
    pub(super) key: Key,
    pub(super) path: Box<str>,
    pub(super) action: Action,
    pub(super) strip_prefix: bool,
    pub(super) tls: Tls,
}

pub(super) enum Action {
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
}

impl Route {
    pub(super) fn new(spec: &v1::Route) -> Result<Self, &'static str> {
        let status = |code: u32| {
            u16::try_from(code).ok().and_then(|code| StatusCode::from_u16(code).ok()).ok_or("its status is not valid")
        };
        let action = match spec.action.as_ref().ok_or("its action is unknown to this version")? {
            route::Action::App(app) => Action::App(spec.app_key(app)),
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
            TlsMode::Internal => Tls::Internal,
            TlsMode::Own => Tls::Own(Key::certificate(spec.certificate_id().unwrap_or_default())),
        };
        Ok(Self { key: spec.key(), path: spec.path.as_str().into(), action, strip_prefix: spec.strip_prefix, tls })
    }
}

impl Site {
    /// The route with the longest prefix of `path` that ends between segments.
    pub(super) fn find(&self, path: &[u8]) -> Option<&Route> {
        let mut prefix = &path[..path.len().min(self.longest_path + 1)];
        loop {
            if let Ok(index) = self.position(if prefix.is_empty() { b"/" } else { prefix }) {
                return Some(&self.routes[index]);
            }
            prefix = &prefix[..prefix.iter().rposition(|&b| b == b'/')?];
        }
    }

    fn position(&self, path: &[u8]) -> Result<usize, usize> {
        self.routes.binary_search_by(|route| route.path.as_bytes().cmp(path))
    }

    pub(super) fn put(&mut self, route: Route) {
        if self.routes.is_empty() {
            // Most hosts have one route.
            self.routes.reserve_exact(1);
        }
        match self.position(route.path.as_bytes()) {
            Ok(index) => self.routes[index] = Arc::new(route),
            Err(index) => self.routes.insert(index, Arc::new(route)),
        }
    }

    pub(super) fn remove(&mut self, path: &str) {
        if let Ok(index) = self.position(path.as_bytes()) {
            self.routes.remove(index);
        }
    }

    /// To be called after the last change of a batch.
    pub(super) fn settle(&mut self) {
        self.longest_path = self.routes.iter().map(|route| route.path.len()).max().unwrap_or(0);
        self.tls = self.routes.iter().map(|route| &route.tls).max().cloned().unwrap_or_default();
    }

    pub(super) fn len(&self) -> usize {
        self.routes.len()
    }
}
