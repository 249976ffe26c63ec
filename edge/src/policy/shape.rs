//! Stands between the client and the forwarding loop, for the policies that act on bodies and on the response.

use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::compress::{self, Coding, Encoder};
use super::{Policies, cors, edit};
use crate::answer::Refusal;
use crate::connection::Client;
use crate::message::{
    Bare, Downstream, Fault, Fields, Frame, Framing, Kind, Presence, RequestHead, ResponseHead, Sink, Source,
};

/// A request with a larger body is not mirrored.
const MAX_COPY: usize = 1 << 20;

pub(super) struct Shaped<'a, D> {
    down: &'a mut D,
    pub(super) shape: Shape<'a>,
    output: Output,
    /// It waits for room behind the last of a compressed body.
    trailers: Option<Frame>,
}

/// What the policies make of one exchange.
pub(super) struct Shape<'a> {
    pub(super) policies: Policies<'a>,
    /// For the response.
    pub(super) added: Fields,
    allowed_origin: Option<Vec<u8>>,
    coding: Option<Coding>,
    wants_page: bool,
    is_head: bool,
    is_secure: bool,
    body_left: u64,
    pub(super) is_too_large: bool,
    /// Of the request's body, with whether that has ended.
    copy: Option<(Vec<u8>, bool)>,
}

enum Output {
    AsItIs,
    /// A page has been sent in its place.
    Dropped,
    /// With whether it holds anything back.
    Compressed(Box<Encoder>, bool),
}

impl<'a> Shape<'a> {
    pub(super) fn new(policies: Policies<'a>, client: &Client, head: &RequestHead) -> Self {
        let codings = policies.first(|it| Some(&it.codings).filter(|codings| !codings.is_empty()));
        Self {
            added: Fields::default(),
            allowed_origin: policies.first(|it| it.spec.cors.as_ref()).and_then(|cors| cors::allowed(cors, head)),
            coding: codings.and_then(|offered| Coding::choose(offered, head)),
            wants_page: head.accepts_html(),
            is_head: head.method == http::Method::HEAD,
            is_secure: head.fields.get(Kind::ForwardedProto).map_or(client.secure, |scheme| scheme == b"https"),
            body_left: u64::MAX,
            is_too_large: false,
            copy: None,
            policies,
        }
    }

    pub(super) fn limit_body(&mut self, head: &RequestHead) -> Result<(), Refusal> {
        let most = self.policies.each(|it| Some(it.spec.max_body).filter(|most| *most > 0 && !head.upgrade)).min();
        self.body_left = most.unwrap_or(u64::MAX);
        if head.framing.length > Some(self.body_left) { Err(Refusal::BodyTooLarge) } else { Ok(()) }
    }

    pub(super) fn copy_body(&mut self, is_wanted: bool, head: &RequestHead) {
        self.copy = is_wanted.then(|| (Vec::new(), !head.framing.has_body));
    }

    pub(super) fn whole_body(&mut self) -> Option<Vec<u8>> {
        self.copy.take().and_then(|(body, is_whole)| is_whole.then_some(body))
    }

    fn page(&self, head: &ResponseHead) -> Option<&'a str> {
        let status = head.status.as_str();
        let named = [status.to_owned(), format!("{}xx", &status[..1])];
        self.policies.first(|it| named.iter().find_map(|name| it.spec.error_pages.get(name))).map(String::as_str)
    }

    /// Returns a body to send in place of the response's own, and how to compress that one.
    fn apply(&self, head: &mut ResponseHead) -> (Option<&'a str>, Option<Coding>) {
        let page = (self.wants_page && head.status.as_u16() >= 400).then(|| self.page(head)).flatten();
        let mut coding = None;
        if let Some(page) = page {
            ["content-encoding", "etag", "last-modified"].iter().for_each(|name| head.fields.remove_alike(name));
            head.fields.set("Content-Type", "text/html; charset=utf-8");
            head.framing = Framing { length: Some(page.len() as u64), has_body: !self.is_head };
        } else if self.policies.first(|it| it.codings.first()).is_some() && compress::is_worth_it(head) {
            head.fields.push("Vary", "Accept-Encoding");
            coding = self.coding.filter(|_| head.framing.has_body).inspect(|coding| coding.mark(head));
        }
        self.added.iter().for_each(|(_, name, value)| head.fields.push(name, value));
        if let Some(cors) = self.policies.first(|it| it.spec.cors.as_ref()) {
            cors::mark(cors, self.allowed_origin.as_deref(), &mut head.fields);
        }
        if let Some(hsts) = self.policies.first(|it| it.spec.hsts).filter(|_| self.is_secure) {
            let (subdomains, preload) =
                (if hsts.subdomains { "; includeSubDomains" } else { "" }, if hsts.preload { "; preload" } else { "" });
            head.fields
                .set("Strict-Transport-Security", format!("max-age={}{subdomains}{preload}", hsts.max_age_ms / 1000));
        }
        // The route's come last here, as it is nearer to the client.
        for policy in self.policies.0.into_iter().rev().flatten() {
            edit::apply(&policy.spec.response_headers, &mut head.fields);
        }
        (page, coding)
    }
}

impl<'a, D: Downstream> Shaped<'a, D> {
    pub(super) fn new(down: &'a mut D, shape: Shape<'a>) -> Self {
        Self { down, shape, output: Output::AsItIs, trailers: None }
    }
}

impl<D: Downstream> Downstream for Shaped<'_, D> {
    fn bodies(&mut self) -> &mut (impl Source + Sink) {
        self
    }

    fn send_head(&mut self, head: &ResponseHead) -> Result<(), Fault> {
        if head.is_interim() {
            return self.down.send_head(head);
        }
        let mut head = head.clone();
        let (page, coding) = self.shape.apply(&mut head);
        self.down.send_head(&head)?;
        if let Some(page) = page.filter(|_| head.framing.has_body) {
            self.output = Output::Dropped;
            self.down.bodies().put(Frame::Last(Bytes::copy_from_slice(page.as_bytes())))?;
        } else if let Some(coding) = coding {
            self.output = Output::Compressed(Encoder::new(coding)?.into(), false);
        }
        Ok(())
    }

    fn presence(&mut self, cx: &mut Context<'_>) -> Presence {
        self.down.presence(cx)
    }

    fn presence_while_unread(&mut self, cx: &mut Context<'_>) -> Presence {
        self.down.presence_while_unread(cx)
    }

    fn distrust(&mut self) {
        self.down.distrust();
    }

    fn abort(&mut self, reason: h2::Reason) {
        self.down.abort(reason);
    }
}

impl<D: Downstream> Source for Shaped<'_, D> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        const TOO_LARGE: Fault = Fault::Malformed("the request's body is too large");
        let shape = &mut self.shape;
        if shape.is_too_large {
            return Poll::Ready(Err(TOO_LARGE));
        }
        let frame = ready!(self.down.bodies().poll_frame(cx))?;
        shape.is_too_large = frame.len() as u64 > shape.body_left;
        shape.body_left = shape.body_left.checked_sub(frame.len() as u64).ok_or(TOO_LARGE)?;
        shape.copy.take_if(|(copy, _)| copy.len() + frame.len() > MAX_COPY);
        if let Some((copy, is_whole)) = &mut shape.copy {
            if let Frame::Data(data) | Frame::Last(data) = &frame {
                copy.extend_from_slice(data);
            }
            *is_whole = frame.ends_body();
        }
        Poll::Ready(Ok(frame))
    }
}

impl<D: Downstream> Sink for Shaped<'_, D> {
    fn bare_output(&mut self) -> Option<Bare<'_>> {
        self.down.bodies().bare_output().filter(|_| matches!(self.output, Output::AsItIs))
    }

    fn backlog(&mut self) -> usize {
        self.down.bodies().backlog()
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.down.bodies().poll_room(cx)
    }

    fn put(&mut self, frame: Frame) -> Result<(), Fault> {
        let (mut encoder, sink) = match std::mem::replace(&mut self.output, Output::Dropped) {
            Output::Dropped => return Ok(()),
            Output::AsItIs => {
                self.output = Output::AsItIs;
                return self.down.bodies().put(frame);
            }
            Output::Compressed(encoder, _) => (encoder, self.down.bodies()),
        };
        match frame {
            Frame::Data(data) => {
                encoder.input().write_all(&data)?;
                let ready = encoder.take();
                self.output = Output::Compressed(encoder, true);
                if ready.is_empty() { Ok(()) } else { sink.put(Frame::Data(ready)) }
            }
            Frame::Last(data) => {
                encoder.input().write_all(&data)?;
                sink.put(Frame::Last(encoder.finish()?))
            }
            Frame::Trailers(_) => {
                self.trailers = Some(frame);
                sink.put(Frame::Data(encoder.finish()?))
            }
        }
    }

    /// The loop flushes whenever the upstream has no more for now, so nothing waits for a later piece.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let sink = self.down.bodies();
        if let Output::Compressed(encoder, holds @ true) = &mut self.output {
            ready!(sink.poll_room(cx))?;
            encoder.input().flush()?;
            *holds = false;
            Some(encoder.take()).filter(|held| !held.is_empty()).map_or(Ok(()), |held| sink.put(Frame::Data(held)))?;
        }
        if self.trailers.is_some() {
            ready!(sink.poll_room(cx))?;
            self.trailers.take().map_or(Ok(()), |trailers| sink.put(trailers))?;
        }
        sink.poll_flush(cx)
    }
}
