//! Says what a request for a URL would meet.

use http::Method;
use http::method::InvalidMethod;
use zarpa_proto::host::{self, HostError};
use zarpa_proto::key::Key;
use zarpa_proto::path;
use zarpa_proto::v1::{ExplainRouteRequest, Explanation};

use super::decide::{Decided, Decision, Question, Target, decide};
use super::snapshot::Snapshot;
use crate::message::{Fields, RequestHead};
use crate::policy;

#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error("only http and https URLs are routed")]
    Scheme,
    #[error("{0:?} is not a header: write NAME: VALUE")]
    Header(String),
    #[error(transparent)]
    Method(#[from] InvalidMethod),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// A URL without a scheme is explained in the one that its route is served in.
pub(crate) fn explain(
    snapshot: &Snapshot,
    asked: &ExplainRouteRequest,
    https_port: u16,
) -> Result<(Explanation, Option<Key>), UrlError> {
    let url = asked.url.trim().split('#').next().unwrap_or_default();
    let (secure, rest) = match url.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (Some(true), rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (Some(false), rest),
        Some(_) => return Err(UrlError::Scheme),
        None => (None, url),
    };
    let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let host = host::parse_exact(host::split_port(authority).0)?;
    let target = path::escape_illegal(format!("{}{target}", if target.starts_with('/') { "" } else { "/" }).as_bytes());
    let path = path::match_form(&Target::new(&target).path).into_owned();
    let mut fields = Fields::default();
    fields.push("Host", &host);
    for line in &asked.headers {
        let (name, value) = line.split_once(':').ok_or_else(|| UrlError::Header(line.clone()))?;
        fields.push(name.trim(), value.trim());
    }
    let method =
        if asked.method.is_empty() { Ok(Method::GET) } else { asked.method.trim().to_ascii_uppercase().parse() };
    let head = RequestHead::new(method?, target.clone().into(), fields);
    let secure = secure.unwrap_or_else(|| {
        snapshot.find(&host, &path, Some(&head)).is_none_or(|route| route.tls != super::site::Tls::Off)
    });

    let question = Question { head: &head, secure, opened_for: None, https_port };
    let Decided { route, policy, decision } = decide(snapshot, &question);
    let key = route.and_then(|_| snapshot.key_of(&host, &path, &head));
    if let Some(route) = route.filter(|route| secure && route.tls == super::site::Tls::Passthrough) {
        let of_app = route.apps().next().and_then(|app| snapshot.app(app.as_str())?.policy.as_deref());
        let policies = policy::describe(route.policy.as_deref(), of_app);
        return Ok((Explanation { host, path: "/".to_owned(), policies, ..Explanation::default() }, key));
    }
    let of_app = if let Decision::Forward { app, .. } = &decision { app.policy.as_deref() } else { None };
    let policies = policy::describe(policy.map(AsRef::as_ref), of_app);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut explanation = Explanation { path: text(&path), host, policies, ..Explanation::default() };
    match decision {
        Decision::Forward { target: changed, .. } => explanation.forwarded_target = text(&changed.unwrap_or(target)),
        Decision::Answer(answer) => {
            explanation.status = answer.head.status.as_u16().into();
            explanation.location = answer.head.fields.named("location").map(text).unwrap_or_default();
            explanation.reason = answer.refusal.map(|refusal| refusal.wording().details.to_owned()).unwrap_or_default();
        }
    }
    Ok((explanation, key))
}
