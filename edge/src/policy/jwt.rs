//! Bearer tokens that a key set has signed.

use serde_json::Value;
use zarpa_proto::key::Key;
use zarpa_proto::list::{Content, Keys, is_url};
use zarpa_proto::v1::Jwt;

use super::select::credentials;
use crate::answer::{Answer, Refusal};
use crate::message::RequestHead;
use crate::route::Snapshot;

pub(super) struct Tokens {
    spec: Jwt,
    keys: Source,
}

enum Source {
    Own(Keys),
    List(Key),
}

impl Tokens {
    pub(super) fn new(spec: &Jwt) -> Result<Self, String> {
        let keys = if is_url(&spec.jwks) {
            Source::List(Key::list(&spec.jwks, true))
        } else {
            Source::Own(Keys::parse(&spec.jwks)?)
        };
        Ok(Self { spec: spec.clone(), keys })
    }

    pub(super) fn admit(&self, head: &mut RequestHead, snapshot: &Snapshot) -> Result<(), Box<Answer>> {
        let refuse = |why, challenge| Answer::from(Refusal::Unauthorized(why)).with("WWW-Authenticate", challenge);
        let token = credentials(head, "bearer").ok_or_else(|| refuse("this needs a bearer token", "Bearer"))?;
        let keys = match &self.keys {
            Source::Own(keys) => keys,
            Source::List(key) => match snapshot.list(key) {
                Some(Content::Keys(keys)) => keys,
                _ => return Err(Refusal::CannotCheck("the key set has not been fetched yet").into()),
            },
        };
        let claims = keys.verify(token, &self.spec);
        let claims = claims.ok_or_else(|| refuse("the token is not valid", "Bearer error=\"invalid_token\""))?;
        for (claim, header) in &self.spec.claims {
            head.fields.remove_alike(header);
            if let Some(text) = claims.get(claim).map(text).filter(|text| !text.contains(char::is_control)) {
                head.fields.push(header, text);
            }
        }
        Ok(())
    }
}

fn text(claim: &Value) -> String {
    match claim {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
