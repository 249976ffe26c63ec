//! What a call was about, for the audit log of those that get no further than to an error.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use prost_reflect::{DynamicMessage, Value};
use tonic::body::Body;

use super::policy::Method;
use super::rest;
use crate::access::{Place, spelled};

/// A message follows its flag and its length.
const PREFIX: usize = 5;
const PATIENCE: Duration = Duration::from_secs(1);

/// The first piece of a request. That is the whole message, unless it is a large one.
#[derive(Default)]
pub(super) struct Attempt(Arc<OnceLock<Bytes>>);

impl Attempt {
    pub(super) fn watch(&self, request: Request<Body>) -> Request<Body> {
        let first = self.0.clone();
        request.map(|body| {
            Body::new(body.map_frame(move |frame| {
                frame.data_ref().inspect(|data| _ = first.get_or_init(|| (*data).clone()));
                frame
            }))
        })
    }

    /// For a watched request that no service is going to read.
    pub(super) async fn read(request: Request<Body>) {
        let _ = tokio::time::timeout(PATIENCE, request.into_body().frame()).await;
    }

    /// The place that it named, and the thing there.
    pub(super) fn aim(&self, method: &Method) -> Option<(Place, String)> {
        let (prefix, rest) = self.0.get()?.split_first_chunk::<PREFIX>()?;
        let length = u32::from_be_bytes(prefix[1..].try_into().ok()?) as usize;
        let message = DynamicMessage::decode(rest::descriptor(method)?.input(), rest.get(..length)?).ok()?;
        let name = |field| spelled(&text(&message, field).unwrap_or_default(), "").unwrap_or_default();
        let object = ["name", "host", "hosts", "app"].into_iter().find_map(|field| text(&message, field));
        Some((Place::new(&name("project"), &name("environment")), object.unwrap_or_default()))
    }
}

/// A field of the message, or of one that it wraps.
fn text(message: &DynamicMessage, name: &str) -> Option<String> {
    let own = message.fields().find(|(field, _)| field.name() == name).and_then(|(_, value)| match value {
        Value::List(items) => items.first()?.as_str(),
        single => single.as_str(),
    });
    own.map(str::to_owned).or_else(|| message.fields().find_map(|(_, value)| text(value.as_message()?, name)))
}
