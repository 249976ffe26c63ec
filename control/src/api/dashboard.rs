//! The dashboard's files. They hold no data: the page logs in and reads the REST API like any client.

use bytes::Bytes;
use http::Response;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http_body_util::Full;
use tonic::body::Body;

/// No text of a user's can become markup or script, whatever the page does with it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(super) fn file(asked: &str) -> Option<Response<Body>> {
    let (kind, text) = match asked {
        "GET /" => ("html", include_str!("../../dashboard/index.html")),
        "GET /style.css" => ("css", include_str!("../../dashboard/style.css")),
        "GET /main.js" => ("javascript", include_str!("../../dashboard/main.js")),
        "GET /views.js" => ("javascript", include_str!("../../dashboard/views.js")),
        "GET /parts.js" => ("javascript", include_str!("../../dashboard/parts.js")),
        _ => return None,
    };
    let response = Response::builder()
        .header(CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))
        .header(CONTENT_SECURITY_POLICY, POLICY)
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(REFERRER_POLICY, "no-referrer")
        .header(CACHE_CONTROL, "no-cache");
    response.body(Body::new(Full::new(Bytes::from_static(text.as_bytes())))).ok()
}
