//! A request's head, as HTTP/2 and HTTP/3 both give it.

use std::future::poll_fn;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{Method, Version, header, request};
use tokio::time::Instant;
use zarpa_proto::host;

use super::to_fields;
use crate::answer::Refusal;
use crate::deadline::Deadline;
use crate::message::{Frame, Framing, Kind, RequestHead, Source};
use crate::settings::Limits;

/// How long a GET that leaves its stream open gets to show that it has no body after all.
const BODY_GRACE: Duration = Duration::from_millis(250);

pub(crate) fn to_head(parts: request::Parts, has_body: bool, limits: &Limits) -> Result<RequestHead, Refusal> {
    let mut fields = to_fields(&parts.headers);
    if let Some(authority) = parts.uri.authority().map(|authority| authority.as_str().as_bytes()) {
        if fields.get(Kind::Host).is_some_and(|named| host::from_authority(named) != host::from_authority(authority)) {
            return Err(Refusal::BadRequest("Host differs from :authority"));
        }
        fields.remove(&[Kind::Host]);
        fields.push("host", authority);
    }
    if parts.headers.get_all(header::HOST).iter().nth(1).is_some() {
        return Err(Refusal::BadRequest("repeated Host"));
    }
    let target = parts.uri.path_and_query().map_or("", |target| target.as_str());
    let size = fields.size() + target.len();
    // HTTP/2 clients split the cookie for the sake of compression (RFC 9113, 8.2.3).
    if fields.all(Kind::Cookie).nth(1).is_some() {
        fields.join(Kind::Cookie, "cookie", "; ", None);
    }
    if size > limits.head_size || fields.len() > limits.head_fields {
        return Err(Refusal::HeadTooLarge);
    }
    let length = fields.content_length();
    if fields.tokens(Kind::ContentLength).count() > usize::from(length.is_some()) {
        return Err(Refusal::BadRequest("ambiguous Content-Length"));
    }
    let accepts_trailers = fields.has(Kind::Te);
    fields.remove_hop_by_hop(false);
    let mut head = RequestHead {
        target: Bytes::copy_from_slice(target.as_bytes()),
        method: parts.method,
        version: Version::HTTP_2,
        fields,
        framing: Framing { length, has_body },
        upgrade: false,
        accepts_trailers,
    };
    // RFC 8441. To the rest of the edge, and to the upstream, it is the upgrade of HTTP/1.1.
    if parts.extensions.get::<h2::ext::Protocol>().is_some_and(|it| it.as_str().eq_ignore_ascii_case("websocket")) {
        (head.method, head.upgrade, head.framing) = (Method::GET, true, Framing::default());
        head.fields.push("Upgrade", "websocket");
        head.fields.set("Sec-WebSocket-Key", STANDARD.encode(fastrand::u128(..).to_le_bytes()));
    }
    Ok(head)
}

/// Some clients end a GET with an empty frame of its own. Taken for a body, that would reach an
/// HTTP/1 upstream as a chunked GET, which many refuse. Returns a frame that has been read ahead.
pub(crate) async fn look_for_body(
    head: &mut RequestHead,
    body: &mut impl Source,
    deadline: &mut Deadline,
) -> Option<Frame> {
    let unusual = head.method.is_safe() || head.method == Method::DELETE;
    if !head.framing.has_body || !unusual || head.framing.length.is_some_and(|length| length > 0) {
        return None;
    }
    // After an error, the next read meets the same one.
    let frame = deadline.run(Instant::now() + BODY_GRACE, poll_fn(|cx| body.poll_frame(cx))).await?.ok()?;
    head.framing.has_body = !matches!(&frame, Frame::Last(data) if data.is_empty());
    head.framing.has_body.then_some(frame)
}
