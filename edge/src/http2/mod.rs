//! HTTP/2, towards clients and towards upstreams.
//!
//! This uses the `h2` crate directly: Pingora's sessions over it drop interim responses and
//! request trailers.

mod body;
mod client;
mod head;
mod link;
mod server;

use http::{HeaderMap, HeaderName, HeaderValue, header};

pub(crate) use self::client::{Call, Channel};
pub(crate) use self::head::{look_for_body, to_head};
pub(crate) use self::server::{PREFACE, serve};
use crate::message::{Fault, Fields, Frame, Framing, Kind};

/// What a peer may send on one stream before we have passed it on.
const STREAM_WINDOW: u32 = 512 << 10;
/// What one stream may have queued for a connection that is slow to write.
const SEND_BUFFER: usize = 128 << 10;

fn to_fields(map: &HeaderMap) -> Fields {
    let mut fields = Fields::with_capacity(map.len(), 64 * (map.len() + 1));
    for (name, value) in map {
        fields.push(name, value);
    }
    fields
}

pub(crate) fn to_trailers(map: &HeaderMap) -> Frame {
    let mut fields = to_fields(map);
    fields.remove_hop_by_hop(false);
    fields.remove(&[Kind::Host]);
    fields.remove(Kind::PROVENANCE);
    Frame::Trailers(Box::new(fields))
}

pub(crate) fn to_map(fields: &Fields, framing: Framing) -> Result<HeaderMap, Fault> {
    const INVALID: Fault = Fault::Malformed("a field that HTTP/2 can't carry");
    let mut map = HeaderMap::try_with_capacity(fields.len() + 2).map_err(|_| INVALID)?;
    for (_, name, value) in fields.iter().filter(|(kind, ..)| *kind != Kind::Host) {
        let name = HeaderName::from_bytes(name).map_err(|_| INVALID)?;
        map.append(name, HeaderValue::from_bytes(value.trim_ascii()).map_err(|_| INVALID)?);
    }
    if let Some(length) = framing.length {
        map.insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(map)
}

impl From<h2::Error> for Fault {
    fn from(error: h2::Error) -> Self {
        match error.reason() {
            Some(h2::Reason::REFUSED_STREAM) if error.is_remote() => Self::Unprocessed,
            // An orderly GOAWAY fails only the streams that lie beyond it.
            Some(h2::Reason::NO_ERROR) if error.is_go_away() && error.is_remote() => Self::Unprocessed,
            Some(reason) if error.is_reset() && error.is_remote() => Self::Reset(reason),
            Some(_) if error.is_library() => Self::Malformed("a breach of HTTP/2"),
            _ => Self::Closed,
        }
    }
}
