//! A request at an instance's gate. If that is closed, the request waits unread while the instance wakes.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::time::Instant;
use zarpa_proto::gate::{Barred, Gate, Pass};
use zarpa_proto::v1::Monitor;

use crate::answer::{Answer, Refusal};
use crate::attempt::InFlight;
use crate::balance::App;
use crate::deadline::Deadline;
use crate::message::{Downstream, Presence, RequestHead};
use crate::settings::Limits;

/// A wake from a pause is over long before this, and so never shows the page.
const PAGE_AFTER: Duration = Duration::from_millis(750);
/// A client that has closed its sending side has most likely left, but may be waiting.
const HALF_CLOSE_GRACE: Duration = Duration::from_secs(2);
const WAITING_PAGE: &str = "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
    <meta name=\"viewport\" content=\"width=device-width\"><meta name=\"color-scheme\" content=\"light dark\">\
    <title>Starting</title><body style=\"font: 1.1rem system-ui; text-align: center; margin-top: 35vh\">\
    <p role=\"status\">This site is starting. It will open in a moment.</p></body></html>\n";

pub(crate) enum Denied {
    /// Another instance may be had.
    Barred(Refusal),
    Answer(Box<Answer>),
    ClientLeft,
}

impl From<Barred> for Refusal {
    fn from(why: Barred) -> Self {
        match why {
            Barred::Failed(why) => Self::Down(why),
            Barred::TimedOut => Self::WakeTimeout,
            Barred::Retired => Self::NoHealthyUpstream,
        }
    }
}

/// The rule that makes this request a monitor's, if any.
pub(crate) fn monitor<'a>(app: &'a App, head: &RequestHead) -> Option<&'a Monitor> {
    app.spec.sleep.as_ref()?.monitors.iter().find(|monitor| {
        let path = head.target.split(|byte| *byte == b'?').next().unwrap_or_default();
        let is_its_agent = || {
            let agent = head.fields.named("user-agent").unwrap_or_default();
            agent.windows(monitor.user_agent.len()).any(|part| part.eq_ignore_ascii_case(monitor.user_agent.as_bytes()))
        };
        matches!(head.method, Method::GET | Method::HEAD)
            && (monitor.path.is_empty() || monitor.path.as_bytes() == path)
            && (monitor.user_agent.is_empty() || is_its_agent())
    })
}

pub(crate) async fn wait_at(
    gate: &Arc<Gate>,
    app: &App,
    limits: &Limits,
    head: &RequestHead,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
) -> Result<Pass, Denied> {
    let barred = |why: Barred| Denied::Barred(why.into());
    let answer = |answer: Answer| Denied::Answer(Box::new(answer));
    if let Some((monitor, closure)) = monitor(app, head).zip(gate.closure()) {
        let status = u16::try_from(monitor.status).ok().and_then(|status| StatusCode::from_u16(status).ok());
        return Err(match closure {
            zarpa_proto::gate::Closure::Barred(why) => barred(why),
            _ => answer(Answer::fixed(status.unwrap_or(StatusCode::OK), [], monitor.body.clone().into())),
        });
    }
    let (_counted, others) = InFlight::enter(&app.parked);
    if others >= limits.parked {
        return Err(answer(Refusal::WakeQueueFull.into()));
    }
    let (mut parked, now) = (gate.park().map_err(barred)?, Instant::now());
    let has_page = app.spec.sleep.as_ref().is_some_and(|sleep| sleep.waiting_page) && head.is_from_browser();
    let (mut due, mut is_leaving) =
        (now + if has_page { PAGE_AFTER.min(limits.wake_timeout) } else { limits.wake_timeout }, false);
    poll_fn(|cx| {
        if let Poll::Ready(admitted) = Pin::new(&mut parked).poll(cx) {
            return Poll::Ready(admitted.map_err(barred));
        }
        match down.presence_while_unread(cx) {
            Presence::Gone => return Poll::Ready(Err(Denied::ClientLeft)),
            Presence::HalfClosed if !is_leaving => {
                (due, is_leaving) = (due.min(Instant::now() + HALF_CLOSE_GRACE), true);
            }
            Presence::HalfClosed | Presence::Present => {}
        }
        deadline.poll(cx, due).map(|()| {
            Err(match (is_leaving, has_page) {
                (true, _) => Denied::ClientLeft,
                (_, true) => answer(waiting_page()),
                _ => answer(Refusal::WakeTimeout.into()),
            })
        })
    })
    .await
}

fn waiting_page() -> Answer {
    let fields = [
        ("Content-Type", "text/html; charset=utf-8"),
        ("Cache-Control", "no-store"),
        ("Refresh", "1"),
        ("Retry-After", "1"),
    ];
    let fields = fields.map(|(name, value)| (name, value.as_bytes()));
    Answer::fixed(StatusCode::SERVICE_UNAVAILABLE, fields, Bytes::from_static(WAITING_PAGE.as_bytes()))
}
