//! Tells browsers which other sites may use this one.

use bytes::Bytes;
use http::{Method, StatusCode};
use zarpa_proto::v1::Cors;

use super::Policies;
use crate::answer::{Answer, Refusal};
use crate::message::{Fields, RequestHead};

/// What `Access-Control-Allow-Origin` is to say, if the request's origin is allowed.
pub(super) fn allowed(cors: &Cors, head: &RequestHead) -> Option<Vec<u8>> {
    if cors.origins.iter().any(|origin| origin == "*") {
        return Some(b"*".into());
    }
    let origin = head.fields.named("origin")?;
    let is_label = |label: &[u8]| !label.is_empty() && label.iter().all(|it| it.is_ascii_alphanumeric() || *it == b'-');
    let is_it = |pattern: &String| match pattern.split_once('*') {
        Some((start, end)) => {
            origin.strip_prefix(start.as_bytes()).and_then(|it| it.strip_suffix(end.as_bytes())).is_some_and(is_label)
        }
        None => pattern.as_bytes() == origin,
    };
    cors.origins.iter().any(is_it).then(|| origin.into())
}

/// A preflight carries no credentials, so the edge answers it before it asks for any.
pub(super) fn preflight(policies: Policies<'_>, head: &RequestHead) -> Result<(), Box<Answer>> {
    let asked = head.fields.named("access-control-request-method").filter(|_| head.method == Method::OPTIONS);
    let Some((cors, method)) = policies.first(|it| it.spec.cors.as_ref()).zip(asked) else { return Ok(()) };
    allowed(cors, head).ok_or(Refusal::Forbidden("this origin is not allowed"))?;
    let or_asked = |listed: &[String], asked: &[u8]| {
        if listed.is_empty() { asked.to_vec() } else { listed.join(", ").into_bytes() }
    };
    let headers = head.fields.named("access-control-request-headers").unwrap_or_default();
    let max_age =
        Some(cors.max_age_ms / 1000).filter(|seconds| *seconds > 0).map(|it| it.to_string()).unwrap_or_default();
    let fields = [
        ("Access-Control-Allow-Methods", or_asked(&cors.methods, method)),
        ("Access-Control-Allow-Headers", or_asked(&cors.headers, headers)),
        ("Access-Control-Max-Age", max_age.into_bytes()),
        ("Vary", b"Access-Control-Request-Method, Access-Control-Request-Headers".into()),
    ];
    let given = fields.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (*name, &value[..]));
    Err(Answer::fixed(StatusCode::NO_CONTENT, given, Bytes::new()).into())
}

/// Whatever the app has said on who may read the response is replaced.
pub(super) fn mark(cors: &Cors, allowed: Option<&[u8]>, fields: &mut Fields) {
    fields.remove_alike("access-control-allow-origin");
    fields.remove_alike("access-control-allow-credentials");
    if allowed != Some(b"*") {
        fields.push("Vary", "Origin");
    }
    let Some(origin) = allowed else { return };
    fields.push("Access-Control-Allow-Origin", origin);
    if cors.credentials {
        fields.push("Access-Control-Allow-Credentials", "true");
    }
    if !cors.expose.is_empty() {
        fields.set("Access-Control-Expose-Headers", cors.expose.join(", "));
    }
}
