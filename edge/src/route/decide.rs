//! What a snapshot says to do with a request. This makes no system call, so `routes explain`
//! runs the very code that requests do.

use std::borrow::Cow;
use std::sync::Arc;

use http::StatusCode;
use zarpa_proto::{host, path};

use super::site::{Action, Route, Tls};
use super::snapshot::Snapshot;
use crate::answer::{Answer, Refusal};
use crate::balance::App;

pub(crate) struct Question<'a> {
    pub(crate) authority: &'a [u8],
    pub(crate) target: &'a [u8],
    pub(crate) secure: bool,
    /// The host that the connection was opened for, where a client may have moved a request to it.
    pub(crate) opened_for: Option<&'a str>,
    pub(crate) https_port: u16,
}

pub(crate) enum Decision<'a> {
    Forward {
        app: &'a Arc<App>,
        /// Where it differs from the one that was sent.
        target: Option<Vec<u8>>,
        stripped: Option<&'a str>,
    },
    Answer(Box<Answer>),
}

impl From<Refusal> for Decision<'_> {
    fn from(refusal: Refusal) -> Self {
        Self::Answer(Box::new(refusal.into()))
    }
}

/// A request's target, taken apart.
pub(super) struct Target<'a> {
    /// As an upstream gets it: as sent, unless it had dot segments.
    pub(super) path: Cow<'a, [u8]>,
    /// With its `?`, or empty.
    query: &'a [u8],
    is_plain: bool,
}

impl<'a> Target<'a> {
    pub(super) fn new(target: &'a [u8]) -> Self {
        // `OPTIONS *` asks about the whole host.
        let target = if target == b"*" { b"/" } else { target };
        let (path, query) = target.split_at(memchr::memchr(b'?', target).unwrap_or(target.len()));
        let is_plain = path::is_plain(path);
        let resolved = if is_plain { None } else { path::resolve_dots(path) };
        Self { path: resolved.map_or(path.into(), Cow::Owned), query, is_plain }
    }

    /// What is left for the route's action: a path that starts with `/`, and the query.
    fn after(&self, route: &Route) -> Vec<u8> {
        let rest = if route.strip_prefix { path::strip(&self.path, &route.path) } else { &self.path };
        [if rest.is_empty() { b"/" } else { rest }, self.query].concat()
    }
}

/// Also returns the route that matched.
pub(crate) fn decide<'a>(snapshot: &'a Snapshot, question: &Question<'_>) -> (Option<&'a Route>, Decision<'a>) {
    let Some(host) = host::from_authority(question.authority) else {
        return (None, Refusal::BadRequest("missing or invalid Host").into());
    };
    if !matches!(question.target, [b'/', ..] | b"*") {
        return (None, Refusal::BadRequest("malformed request target").into());
    }
    if question.opened_for.is_some_and(|opened_for| is_misdirected(snapshot, opened_for, &host)) {
        return (None, Refusal::Misdirected.into());
    }
    let target = Target::new(question.target);
    let route = match find(snapshot, &host, &target) {
        Ok(route) => route,
        Err(refusal) => return (None, refusal.into()),
    };
    let decision = match (question.secure, route.tls == Tls::Off) {
        (true, true) => Refusal::PlainHttpOnly.into(),
        (false, false) => Decision::Answer(Box::new(to_https(&host, question))),
        _ => act(snapshot, route, &target),
    };
    (Some(route), decision)
}

/// Whether both hosts are served, and under different TLS settings.
fn is_misdirected(snapshot: &Snapshot, opened_for: &str, host: &str) -> bool {
    opened_for != host && snapshot.tls(opened_for).zip(snapshot.tls(host)).is_some_and(|(theirs, ours)| theirs != ours)
}

fn find<'a>(snapshot: &'a Snapshot, host: &str, target: &Target<'_>) -> Result<&'a Route, Refusal> {
    if target.is_plain {
        return snapshot.find(host, &target.path).ok_or(Refusal::NoRoute);
    }
    let find = |path: &[u8]| snapshot.find(host, &path::match_form(path));
    let route = find(&target.path).ok_or(Refusal::NoRoute)?;
    // Some servers take `/public/..%2Fadmin` or `/admin;x` to `/admin`, round that route's rules.
    // The route's own prefix is read the same way, for one that holds such characters itself.
    let meant = find(&path::lenient_form(route.path.as_bytes())).map(|route| &route.key);
    let reached = find(&path::lenient_form(&target.path)).map(|route| &route.key);
    if reached != meant {
        return Err(Refusal::BadRequest("servers differ on which route this path belongs to"));
    }
    Ok(route)
}

fn to_https(host: &str, question: &Question<'_>) -> Answer {
    let port = if question.https_port == 443 { String::new() } else { format!(":{}", question.https_port) };
    let target = if question.target == b"*" { b"/" } else { question.target };
    let location = [format!("https://{host}{port}").as_bytes(), target].concat();
    Answer::redirect(StatusCode::PERMANENT_REDIRECT, &location)
}

fn act<'a>(snapshot: &'a Snapshot, route: &'a Route, target: &Target<'_>) -> Decision<'a> {
    let app = match &route.action {
        Action::App(app) => Some(app),
        Action::Split(apps) => apps.last().and_then(|(total, _)| {
            let drawn = fastrand::u32(..total);
            apps.iter().find(|(sum, _)| drawn < *sum).map(|(_, app)| app)
        }),
        Action::Redirect { to, status, keep_path } => {
            let location = if *keep_path { append(to, &target.after(route)) } else { to.as_bytes().to_vec() };
            return Decision::Answer(Box::new(Answer::redirect(*status, &location)));
        }
        Action::Respond { status, fields, body } => {
            let fields = fields.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
            return Decision::Answer(Box::new(Answer::fixed(*status, fields, body.clone())));
        }
    };
    let Some(app) = app.and_then(|app| snapshot.app(app.as_str())) else { return Refusal::NoHealthyUpstream.into() };
    let stripped = (route.strip_prefix && &*route.path != "/").then_some(&*route.path);
    let changed = stripped.is_some() || matches!(target.path, Cow::Owned(_));
    Decision::Forward { app, target: changed.then(|| target.after(route)), stripped }
}

fn append(base: &str, rest: &[u8]) -> Vec<u8> {
    let base = base.trim_end_matches('/');
    if !base.is_empty() {
        return [base.as_bytes(), rest].concat();
    }
    // A browser would read `//evil.example` or `/\evil.example` as another host.
    [b"/", &rest[rest.iter().take_while(|b| matches!(b, b'/' | b'\\')).count()..]].concat()
}
