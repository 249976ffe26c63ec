//! One request to an upstream over HTTP/1.1.

use std::task::{Context, Poll, ready};

use bytes::Buf;
use http::{Method, StatusCode};

use super::body::{Bodies, Reading, Writing, is_persistent};
use super::engine::{self, Parsed};
use super::plain;
use super::scan::Scan;
use crate::message::{Fault, Framing, Kind, RequestHead, ResponseHead};
use crate::settings::Limits;
use crate::wire::Wire;

/// Roomier than the limit on requests: an upstream is the user's own, and cookies add up.
const MAX_RESPONSE_HEAD: usize = 256 << 10;

pub(crate) struct Call {
    pub(crate) bodies: Bodies,
    scan: Scan,
    is_head: bool,
    upgrade: bool,
}

impl Call {
    /// Queues the head; the first flush sends it.
    pub(crate) fn start(wire: Wire, head: &RequestHead) -> Self {
        let mut bodies = Bodies::new(wire);
        let out = bodies.wire.output();
        out.extend_from_slice(head.method.as_str().as_bytes());
        out.push(b' ');
        out.extend_from_slice(&head.target);
        out.extend_from_slice(b" HTTP/1.1\r\n");
        head.fields.write_lines(out);
        if head.upgrade {
            out.extend_from_slice(b"Connection: Upgrade\r\n");
        }
        let mut framing = head.framing;
        // Some servers answer 411 to these methods without a length.
        if !framing.has_body && matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
            framing.length = Some(0);
        }
        bodies.end_head(framing, true);
        Self { bodies, scan: Scan::default(), is_head: head.method == Method::HEAD, upgrade: head.upgrade }
    }

    /// The next head, interim or final.
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, Fault>> {
        loop {
            let input = &mut self.bodies.wire.input;
            if !input.is_empty() {
                if !b"HTTP/1.".starts_with(&input[..input.len().min(7)]) {
                    return Poll::Ready(Err(Fault::Malformed("the reply is not HTTP/1")));
                }
                let scanned = self.scan.advance(input, MAX_RESPONSE_HEAD, Limits::MAX_HEAD_FIELDS);
                if let Some(length) = scanned.map_err(|_| Fault::Malformed("the response head is too large"))? {
                    let raw = &input[..length];
                    let parsed = plain::parse_response(raw).map_or_else(|| engine::parse_response(raw), Ok);
                    input.advance(length);
                    return Poll::Ready(self.begin_response(parsed.map_err(Fault::Malformed)?));
                }
            }
            if ready!(self.bodies.wire.poll_fill(cx))? == 0 {
                return Poll::Ready(Err(Fault::Closed));
            }
        }
    }

    fn begin_response(&mut self, parsed: Parsed<ResponseHead>) -> Result<ResponseHead, Fault> {
        let Parsed { mut head, version, chunks } = parsed;
        let switches = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            if !self.upgrade || !head.fields.has(Kind::Upgrade) {
                return Err(Fault::Malformed("a switch of protocols that was not asked for"));
            }
            head.framing = Framing { length: None, has_body: true };
            self.bodies.become_tunnel();
        } else if !head.is_interim() {
            head.framing.has_body &= ResponseHead::may_have_body(head.status, self.is_head);
            self.bodies.keep_alive = is_persistent(version, &head.fields);
            self.bodies.reading = Reading::new(head.framing, chunks);
        }
        head.fields.remove_hop_by_hop(switches);
        Ok(head)
    }

    pub(crate) fn has_sent_all(&self, cx: &mut Context<'_>) -> bool {
        self.bodies.wire.poll_sent(cx).is_ready()
    }

    /// The connection, if it stands exactly between two messages.
    pub(crate) fn into_idle(self) -> Option<Wire> {
        let bodies = self.bodies;
        let between = bodies.is_read() && bodies.writing == Writing::Done && bodies.wire.input.is_empty();
        (between && bodies.keep_alive).then_some(bodies.wire)
    }
}
