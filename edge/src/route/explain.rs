//! Says what a request for a URL would meet.

use zarpa_proto::host::{self, HostError};
use zarpa_proto::key::Key;
use zarpa_proto::path;
use zarpa_proto::v1::Explanation;

use super::decide::{Decision, Question, Target, decide};
use super::snapshot::Snapshot;

#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error("only http and https URLs are routed")]
    Scheme,
    #[error(transparent)]
    Host(#[from] HostError),
}

/// A URL without a scheme is explained in the one that its route is served in.
pub(crate) fn explain(snapshot: &Snapshot, url: &str, https_port: u16) -> Result<(Explanation, Option<Key>), UrlError> {
    let url = url.trim().split('#').next().unwrap_or_default();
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
    let secure =
        secure.unwrap_or_else(|| snapshot.find(&host, &path).is_none_or(|route| route.tls != super::site::Tls::Off));

    let question = Question { authority: host.as_bytes(), target: &target, secure, opened_for: None, https_port };
    let (route, decision) = decide(snapshot, &question);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut explanation = Explanation { path: text(&path), host, ..Explanation::default() };
    match decision {
        Decision::Forward { target: changed, .. } => explanation.forwarded_target = text(&changed.unwrap_or(target)),
        Decision::Answer(answer) => {
            explanation.status = answer.head.status.as_u16().into();
            explanation.location = answer.head.fields.named("location").map(text).unwrap_or_default();
            explanation.reason = answer.refusal.map(|refusal| refusal.wording().details.to_owned()).unwrap_or_default();
        }
    }
    Ok((explanation, route.map(|route| route.key.clone())))
}
