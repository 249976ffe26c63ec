//! Asks another app whether a request may pass, in the way that Authelia and oauth2-proxy expect.

use bytes::Bytes;
use http::{Method, StatusCode};
use zarpa_proto::key::Key;
use zarpa_proto::path;
use zarpa_proto::v1::ForwardAuth;

use super::subrequest;
use crate::answer::{Answer, Refusal};
use crate::message::{Fields, Kind, RequestHead};
use crate::worker::Worker;

/// A 2xx lets it pass, and the cookies that come with that go into `for_client`. Any other answer is the client's.
pub(super) async fn ask(
    worker: &Worker,
    judge: &Key,
    spec: &ForwardAuth,
    head: &mut RequestHead,
    for_client: &mut Fields,
) -> Result<(), Box<Answer>> {
    // The client's own credentials are what is judged, even where the answer is to replace them.
    let is_credential = |name: &&String| ["authorization", "cookie"].iter().any(|it| name.eq_ignore_ascii_case(it));
    spec.copy_headers.iter().filter(|name| !is_credential(name)).for_each(|name| head.fields.remove_alike(name));
    // Without dot segments, as the app will get it.
    let (path, query) = head.target.split_at(memchr::memchr(b'?', &head.target).unwrap_or(head.target.len()));
    let target = [path::resolve_dots(path).as_deref().unwrap_or(path), query].concat();
    let told = |kind| head.fields.get(kind).unwrap_or_default();
    let url = [told(Kind::ForwardedProto), b"://", told(Kind::ForwardedHost), &target].concat();
    let mut fields = head.fields.clone();
    fields.remove(&[Kind::Upgrade, Kind::Expect]);
    for name in ["X-Forwarded-Method", "X-Original-Method"] {
        fields.set(name, head.method.as_str());
    }
    fields.set("X-Forwarded-Uri", &target);
    fields.set("X-Original-URL", &url);
    let question = RequestHead::new(Method::GET, spec.path.clone().into(), fields);
    let answered = subrequest::fetch(worker, judge, question, Bytes::new()).await;
    let answered = answered.filter(|(answer, _)| !answer.status.is_server_error());
    let (answer, body) = answered.ok_or(Refusal::CannotCheck("the app that checks access has not answered"))?;
    if answer.status == StatusCode::UNAUTHORIZED && !spec.sign_in.is_empty() && head.is_from_browser() {
        let (joint, back) = (if spec.sign_in.contains('?') { '&' } else { '?' }, form_urlencoded::byte_serialize(&url));
        let location = format!("{}{joint}rd={}", spec.sign_in, back.collect::<String>());
        return Err(Answer::redirect(StatusCode::FOUND, location.as_bytes()).into());
    }
    if !answer.status.is_success() {
        return Err(Answer::new(answer, body).into());
    }
    for name in &spec.copy_headers {
        head.fields.remove_alike(name);
        answer.fields.all_named(name).for_each(|value| head.fields.push(name, value));
    }
    answer.fields.all_named("set-cookie").for_each(|cookie| for_client.push("Set-Cookie", cookie));
    Ok(())
}
