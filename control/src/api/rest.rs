//! REST and JSON. Each request becomes the gRPC call of the same method, and passes the same gate.

use std::net::IpAddr;
use std::sync::LazyLock;

use bytes::{Buf, Bytes};
use http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, TE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Body as _;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, MethodDescriptor, SerializeOptions};
use serde_json::{Value, json};
use tonic::body::Body;
use tonic::{Code, Status};
use zarpa_proto::protocol::STALE_HEADER;
use zarpa_proto::v1::Delivery;

use super::gate::{Gate, Origin};
use super::policy::{METHODS, Method};
use super::{dashboard, intake, openapi};
use crate::lead::WEBHOOK_PATH;

/// What one gRPC message can hold.
const MAX_BODY: usize = 4 << 20;

pub(crate) static DESCRIPTORS: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(zarpa_proto::v1::DESCRIPTORS).expect("our own descriptors are valid"));

pub(super) fn descriptor(method: &Method) -> Option<MethodDescriptor> {
    let (service, name) = method.name.split_once('/')?;
    DESCRIPTORS.get_service_by_name(service)?.methods().find(|method| method.name() == name)
}

pub(super) async fn call(gate: &Gate, origin: &Origin, from: IpAddr, request: Request<Body>) -> Response<Body> {
    translate(gate, origin, from, request).await.unwrap_or_else(|status| {
        let wait =
            status.metadata().get(RETRY_AFTER.as_str()).and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
        let code = match status.code() {
            _ if wait.is_some() => StatusCode::TOO_MANY_REQUESTS,
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::Unimplemented => StatusCode::NOT_FOUND,
            Code::AlreadyExists | Code::FailedPrecondition => StatusCode::CONFLICT,
            Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
            Code::ResourceExhausted => StatusCode::INSUFFICIENT_STORAGE,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let mut response = respond(code, &json!({ "code": status.code() as i32, "message": status.message() }));
        response.headers_mut().extend(wait.map(|wait| (RETRY_AFTER, wait)));
        response
    })
}

async fn translate(
    gate: &Gate,
    origin: &Origin,
    from: IpAddr,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let (head, body) = request.into_parts();
    let asked = format!("{} {}", head.method, head.uri.path());
    if ["GET /openapi.json", "GET /v1/openapi.json"].contains(&asked.as_str()) {
        return Ok(respond(StatusCode::OK, &openapi::document()));
    }
    if let Some(page) = dashboard::file(&asked) {
        return Ok(page);
    }
    let is_webhook = head.method == http::Method::POST && WEBHOOK_PATH.split('?').next() == Some(head.uri.path());
    let is_meant =
        |method: &&Method| if is_webhook { method.name == "zarpa.v1.Github/Deliver" } else { method.rest == asked };
    let method = METHODS.iter().find(is_meant).and_then(|method| Some((method, descriptor(method)?)));
    let (Method { name, needs, .. }, method) =
        method.ok_or_else(|| Status::not_found("there is no such method: /openapi.json lists them"))?;
    let call = async |body: Bytes| {
        let message = if is_webhook {
            delivery(&head, &body).encode_to_vec()
        } else {
            parse(method.input(), &body, head.uri.query().unwrap_or_default())?.encode_to_vec()
        };
        let (head, frames) = as_grpc(gate, origin, name, &head.headers, message).await?;
        answer(&method, &head, frames)
    };
    if !needs.is_for_users() {
        return if is_webhook { &gate.webhooks } else { &gate.strangers }.take(from, body, call).await;
    }
    if matches!(origin, Origin::User) {
        let token = head.headers.get(AUTHORIZATION).cloned();
        let token =
            token.ok_or_else(|| Status::unauthenticated("this needs an Authorization header with a bearer token"))?;
        // No body is held for a token that is not valid.
        if !body.is_end_stream() {
            Box::pin(gate.identify(origin, Some(token))).await?;
        }
    }
    call(intake::read(body, MAX_BODY).await?).await
}

async fn as_grpc(
    gate: &Gate,
    origin: &Origin,
    name: &str,
    headers: &HeaderMap,
    message: Vec<u8>,
) -> Result<(HeaderMap, Bytes), Status> {
    let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let mut call = Request::post(format!("/{name}"))
        .version(http::Version::HTTP_2)
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers");
    for name in [AUTHORIZATION.as_str(), "idempotency-key"] {
        call = headers.get(name).into_iter().fold(call, |call, value| call.header(name, value));
    }
    let call =
        call.body(Body::new(Full::new(Bytes::from(framed)))).map_err(|error| Status::internal(error.to_string()))?;
    let (head, body) = gate.call(origin, call).await.into_parts();
    let body = body.collect().await?;
    let status = Status::from_header_map(body.trailers().unwrap_or(&head.headers));
    status.filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)?;
    Ok((head.headers, body.to_bytes()))
}

fn answer(method: &MethodDescriptor, headers: &HeaderMap, frames: Bytes) -> Result<Response<Body>, Status> {
    let document = render(method.output(), frames).map_err(|error| Status::internal(error.to_string()))?;
    let code = match document["verdict"].as_str() {
        Some("VERDICT_INVALID") => StatusCode::UNPROCESSABLE_ENTITY,
        Some("VERDICT_INCONCLUSIVE") => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::OK,
    };
    let mut response = respond(code, &document);
    response
        .headers_mut()
        .extend(headers.get(STALE_HEADER).map(|value| (http::HeaderName::from_static(STALE_HEADER), value.clone())));
    Ok(response)
}

/// GitHub signs its body as it is, and says the rest in headers.
fn delivery(head: &http::request::Parts, body: &[u8]) -> Delivery {
    let header = |name| head.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default().to_owned();
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    Delivery {
        project: query.find(|(name, _)| name == "project").unwrap_or_default().1.into_owned(),
        event: header("x-github-event"),
        id: header("x-github-delivery"),
        signature: header("x-hub-signature-256"),
        body: body.into(),
    }
}

/// The message in `body`, with the query's parameters as further fields.
fn parse(input: MessageDescriptor, body: &[u8], query: &str) -> Result<DynamicMessage, Status> {
    let invalid = |error| Status::invalid_argument(format!("the request is not valid: {error}"));
    let mut fields: serde_json::Map<_, _> =
        if body.is_empty() { Default::default() } else { serde_json::from_slice(body).map_err(invalid)? };
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let field = input.get_field_by_name(&name);
        let flag = field.as_ref().filter(|field| field.kind() == Kind::Bool).and_then(|_| value.parse().ok());
        let value = flag.map_or_else(|| value.into(), Value::Bool);
        match fields
            .entry(name)
            .or_insert_with(|| if field.is_some_and(|it| it.is_list()) { json!([]) } else { Value::Null })
        {
            Value::Array(items) => items.push(value),
            single => *single = value,
        }
    }
    DynamicMessage::deserialize(input, Value::Object(fields)).map_err(invalid)
}

/// The messages of a stream are merged into one.
fn render(output: MessageDescriptor, mut frames: Bytes) -> Result<Value, Box<dyn std::error::Error>> {
    let mut message = DynamicMessage::new(output);
    while frames.try_get_u8().is_ok() {
        let length = frames.try_get_u32()? as usize;
        message.merge(frames.split_to(length.min(frames.len())))?;
    }
    Ok(to_json(&message)?)
}

pub(crate) fn to_json(message: &DynamicMessage) -> serde_json::Result<Value> {
    let options =
        SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false).stringify_64_bit_integers(false);
    message.serialize_with_options(serde_json::value::Serializer, &options)
}

fn respond(code: StatusCode, document: &Value) -> Response<Body> {
    let mut response = Response::new(Body::new(Full::new(Bytes::from(format!("{document}\n")))));
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if code == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
