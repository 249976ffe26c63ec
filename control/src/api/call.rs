//! What the services for users share: a call with its caller, and listings in pages.

use prost::Message;
use tonic::{Request, Response, Status};
use zarpa_proto::certificate::sha256;
use zarpa_proto::key::Key;
use zarpa_proto::v1::ChangeOptions;

use crate::access::Rights;
use crate::lead::{Cause, Order};

const MAX_PAGE: usize = 1000;
const MAX_PAGE_BYTES: usize = 1 << 20;

pub(super) type Reply<T> = Result<Response<T>, Status>;

/// A call's message, and who made it.
pub(super) struct Call<T> {
    pub(super) rights: Rights,
    /// From the `Idempotency-Key` header, which stands in for the option.
    key: Option<String>,
    pub(super) message: T,
}

impl<T> Call<T> {
    pub(super) fn new(request: Request<T>) -> Result<Self, Status> {
        let (metadata, mut extensions, message) = request.into_parts();
        let key = metadata.get("idempotency-key").and_then(|key| key.to_str().ok()).map(str::to_owned);
        Ok(Self {
            rights: extensions.remove().ok_or_else(|| Status::unauthenticated("there is no caller"))?,
            key,
            message,
        })
    }

    /// `asked` is the request without its options.
    pub(super) fn order(&self, command: &'static str, options: Option<ChangeOptions>, asked: &impl Message) -> Order {
        let mut options = options.unwrap_or_default();
        options.idempotency_key = self.key.clone().unwrap_or(options.idempotency_key);
        // The key is not stored, so the hash does not give away a secret in the request.
        let request_hash =
            sha256(&[command.as_bytes(), options.idempotency_key.as_bytes(), &asked.encode_to_vec()].concat()).into();

        Order {
            command,
            rights: self.rights.clone(),
            cause: Cause::new(&self.rights.caller.name, &options.idempotency_key),
            options,
            request_hash,
        }
    }
}

/// The first page of `items`, and whether there are more.
pub(super) fn page<T: Message>(items: impl Iterator<Item = T>, size: u32) -> (Vec<T>, bool) {
    let size = Some(size as usize).filter(|size| (1..MAX_PAGE).contains(size)).unwrap_or(MAX_PAGE);
    let (mut page, mut bytes) = (Vec::new(), 0);
    for item in items {
        if page.len() >= size || bytes >= MAX_PAGE_BYTES {
            return (page, true);
        }
        bytes += item.encoded_len();
        page.push(item);
    }
    (page, false)
}

/// A page of items that come with their keys, and the token of the next.
pub(super) fn keyed_page<T: Message>(items: impl Iterator<Item = (Key, T)>, size: u32) -> (Vec<T>, String) {
    let mut keys = Vec::new();
    let with_keys_noted = items.map(|(key, item)| {
        keys.push(key);
        item
    });
    let (page, more) = page(with_keys_noted, size);
    let token = if more { keys[page.len() - 1].as_str().to_owned() } else { String::new() };
    (page, token)
}

/// Whether `value` gets through a listing's `filter`.
pub(super) fn passes(filter: &str, value: &str) -> bool {
    filter.is_empty() || filter.trim().eq_ignore_ascii_case(value)
}

/// For a request that has no options but this.
pub(super) fn keyed(idempotency_key: &str) -> Option<ChangeOptions> {
    Some(ChangeOptions { idempotency_key: idempotency_key.to_owned(), ..ChangeOptions::default() })
}

/// A call, and the order that it gives. With `in place`, that is within the message's project and environment.
macro_rules! ordered {
    ($request:expr, $command:literal) => {{
        let mut call = Call::new($request)?;
        let options = call.message.options.take();
        let order = call.order($command, options, &call.message);
        (call, order)
    }};
    ($request:expr, $command:literal, in place) => {{
        let (call, order) = ordered!($request, $command);
        let place = call.rights.place(&call.message.project, &call.message.environment)?;
        (call, order.within(place))
    }};
}

pub(super) use ordered;
