//! What a snapshot says to do with a request. This makes no system call, so `routes explain`
//! runs the very code that requests do.

use std::borrow::Cow;
use std::sync::Arc;

use http::StatusCode;
use regex::bytes::Captures;
use zarpa_proto::key::Key;
use zarpa_proto::protocol::{CHALLENGE_PATH, CHECK_NAME};
use zarpa_proto::{host, path};

use super::site::{Action, Rewrite, Route, Tls};
use super::snapshot::Snapshot;
use crate::answer::{Answer, Refusal};
use crate::balance::App;
use crate::message::RequestHead;
use crate::policy::Policy;

pub(crate) struct Question<'a> {
    pub(crate) head: &'a RequestHead,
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
    /// `None` if a rewrite has cut a segment so as to leave one of dots, which would lead out of its target.
    fn after(&self, route: &Route) -> Option<Vec<u8>> {
        let stripped = || path::strip(&self.path, &route.path);
        let rest = if route.strip_prefix { stripped() } else { &self.path };
        let rest = if rest.is_empty() { b"/" } else { rest };
        let Some(Rewrite { from, to }) = route.rewrite.as_deref() else { return Some([rest, self.query].concat()) };
        let mut rewritten = Vec::new();
        match from.as_ref().map(|from| from.captures(rest)) {
            Some(Some(groups)) => {
                let (path, query) = to.split_at(to.find('?').unwrap_or(to.len()));
                groups.expand(path.as_bytes(), &mut rewritten);
                expand_query(&groups, query, &mut rewritten);
            }
            Some(None) => rewritten.extend(rest),
            None if stripped().is_empty() => rewritten.extend(to.as_bytes()),
            None => rewritten = [to.trim_end_matches('/').as_bytes(), stripped()].concat(),
        }
        let Target { path: Cow::Borrowed(path), query, .. } = Target::new(&rewritten) else { return None };
        // As a server would read it that takes `%2F` or `\` for a slash, and drops what follows a `;`.
        let decoded: Vec<u8> = percent_encoding::percent_decode(path).collect();
        if decoded.split(|byte| b"/\\".contains(byte)).any(|segment| segment == b".." || segment.starts_with(b"..;")) {
            return None;
        }
        Some(match (query, self.query) {
            ([_, ..], [_, own @ ..]) => [path, query, b"&", own].concat(),
            _ => [path, query, self.query].concat(),
        })
    }
}

/// What a group holds stays inside its parameter.
fn expand_query(groups: &Captures<'_>, query: &str, out: &mut Vec<u8>) {
    for piece in query.split_inclusive(['&', '=']) {
        let (template, separator) = piece.split_at(piece.trim_end_matches(['&', '=']).len());
        let mut expanded = Vec::new();
        groups.expand(template.as_bytes(), &mut expanded);
        for byte in expanded {
            if template.contains('$') && b"&=+;".contains(&byte) {
                out.extend(format!("%{byte:02X}").bytes());
            } else {
                out.push(byte);
            }
        }
        out.extend(separator.bytes());
    }
}

pub(crate) struct Decided<'a> {
    pub(super) route: Option<&'a Route>,
    /// The route's, unless the request is only sent on to another scheme.
    pub(crate) policy: Option<&'a Arc<Policy>>,
    pub(crate) decision: Decision<'a>,
}

impl<'a, T: Into<Decision<'a>>> From<T> for Decided<'a> {
    fn from(decision: T) -> Self {
        Self { route: None, policy: None, decision: decision.into() }
    }
}

pub(crate) fn decide<'a>(snapshot: &'a Snapshot, question: &Question<'_>) -> Decided<'a> {
    let Some(host) = host::from_authority(question.head.authority()) else {
        return Refusal::BadRequest("missing or invalid Host").into();
    };
    if !matches!(&question.head.target[..], [b'/', ..] | b"*") {
        return Refusal::BadRequest("malformed request target").into();
    }
    if question.opened_for.is_some_and(|opened_for| is_misdirected(snapshot, opened_for, &host)) {
        return Refusal::Misdirected.into();
    }
    let target = Target::new(&question.head.target);
    let token = target.path.strip_prefix(CHALLENGE_PATH.as_bytes()).filter(|token| is_token(token));
    if let Some(answer) = token.and_then(|token| answer_challenge(snapshot, &host, token)) {
        return Decision::Answer(Box::new(Answer::fixed(StatusCode::OK, [], answer.to_owned().into()))).into();
    }
    let Found { route, is_followed, only } = match find(snapshot, &host, &target, question.head) {
        Ok(found) => found,
        Err(refusal) => return refusal.into(),
    };
    let decision = match (question.secure, route.tls == Tls::Off) {
        (true, true) if !is_followed => Refusal::PlainHttpOnly.into(),
        (true, _) if route.tls == Tls::Passthrough => Refusal::Misdirected.into(),
        // The app may run an ACME client of its own, and have no certificate here yet.
        (false, false) if token.is_none() || route.tls == Tls::Passthrough => {
            Decision::Answer(Box::new(to_https(&host, question)))
        }
        _ => {
            let decision = act(snapshot, route, only, &target);
            return Decided { route: Some(route), policy: route.policy.as_ref(), decision };
        }
    };
    Decided { route: Some(route), policy: None, decision }
}

fn is_token(token: &[u8]) -> bool {
    token == CHECK_NAME.as_bytes()
        || (!token.is_empty() && token.iter().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')))
}

fn answer_challenge<'a>(snapshot: &'a Snapshot, host: &str, token: &[u8]) -> Option<&'a str> {
    if token == CHECK_NAME.as_bytes() {
        return Some(&snapshot.cluster.name);
    }
    snapshot.keyring.challenge(host).filter(|answer| answer.split('.').next().map(str::as_bytes) == Some(token))
}

/// Whether both hosts are served, and under different TLS settings.
fn is_misdirected(snapshot: &Snapshot, opened_for: &str, host: &str) -> bool {
    opened_for != host && snapshot.tls(opened_for).zip(snapshot.tls(host)).is_some_and(|(theirs, ours)| theirs != ours)
}

struct Found<'a> {
    route: &'a Route,
    /// Whether it is another host's, which the request's host follows.
    is_followed: bool,
    /// The one app that it may lead to.
    only: Option<&'a Key>,
}

fn find<'a>(snapshot: &'a Snapshot, host: &str, target: &Target<'_>, head: &RequestHead) -> Result<Found<'a>, Refusal> {
    let find = |path: &[u8]| {
        let route = snapshot.find(host, path, Some(head))?;
        Some(match &route.action {
            Action::Like { host, app } => {
                Found { route: snapshot.find(host, path, Some(head))?, is_followed: true, only: app.as_ref() }
            }
            _ => Found { route, is_followed: false, only: None },
        })
    };
    if target.is_plain {
        return find(&target.path).ok_or(Refusal::NoRoute);
    }
    let found = find(&path::match_form(&target.path)).ok_or(Refusal::NoRoute)?;
    // Some servers take `/public/..%2Fadmin` or `/admin;x` to `/admin`, round that route's rules.
    // The route's own prefix is read the same way, for one that holds such characters itself.
    let leniently =
        |path: &[u8]| find(&path::match_form(&path::lenient_form(path))).map(|found| std::ptr::from_ref(found.route));
    if leniently(&target.path) != leniently(found.route.path.as_bytes()) {
        return Err(Refusal::BadRequest("servers differ on which route this path belongs to"));
    }
    Ok(found)
}

fn to_https(host: &str, question: &Question<'_>) -> Answer {
    let port = if question.https_port == 443 { String::new() } else { format!(":{}", question.https_port) };
    let target = if question.head.target == "*" { b"/" } else { &question.head.target[..] };
    let location = [format!("https://{host}{port}").as_bytes(), target].concat();
    Answer::redirect(StatusCode::PERMANENT_REDIRECT, &location)
}

fn act<'a>(snapshot: &'a Snapshot, route: &'a Route, only: Option<&'a Key>, target: &Target<'_>) -> Decision<'a> {
    const LEADS_OUT: Refusal = Refusal::BadRequest("this path can't be rewritten");
    let app = match &route.action {
        Action::App(_) | Action::Split(_) if only.is_some() => match route.apps().find(|app| Some(*app) == only) {
            None => return Refusal::NoRoute.into(),
            app => app,
        },
        Action::Like { .. } => return Refusal::NoRoute.into(),
        Action::App(_) | Action::Split(_) => route.draw(),
        Action::Redirect { to, status, keep_path } => {
            let Some(rest) = target.after(route) else { return LEADS_OUT.into() };
            let location = if *keep_path { append(to, &rest) } else { to.as_bytes().to_vec() };
            return Decision::Answer(Box::new(Answer::redirect(*status, &location)));
        }
        Action::Respond { status, fields, body } => {
            let fields = fields.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
            return Decision::Answer(Box::new(Answer::fixed(*status, fields, body.clone())));
        }
    };
    let Some(app) = app.and_then(|app| snapshot.app(app.as_str())) else { return Refusal::NoHealthyUpstream.into() };
    let stripped = (route.strip_prefix && &*route.path != "/").then_some(&*route.path);
    // The relative links in its index would otherwise lead beside the prefix.
    if app.spec.files.is_some() && stripped.is_some() && path::strip(&target.path, &route.path).is_empty() {
        let location = [route.path.as_bytes(), b"/", target.query].concat();
        return Decision::Answer(Box::new(Answer::redirect(StatusCode::MOVED_PERMANENTLY, &location)));
    }
    let changed = stripped.is_some() || route.rewrite.is_some() || matches!(target.path, Cow::Owned(_));
    match changed.then(|| target.after(route)) {
        Some(None) => LEADS_OUT.into(),
        target => Decision::Forward { app, target: target.flatten(), stripped },
    }
}

fn append(base: &str, rest: &[u8]) -> Vec<u8> {
    let base = base.trim_end_matches('/');
    if !base.is_empty() {
        return [base.as_bytes(), rest].concat();
    }
    // A browser would read `//evil.example` or `/\evil.example` as another host.
    [b"/", &rest[rest.iter().take_while(|b| matches!(b, b'/' | b'\\')).count()..]].concat()
}
