//! A mock CA: Pebble behind a front that adds what it lacks, which is renewal information, rate limits
//! and slowness. The front can also hold a request, so that a test can act in the middle of an order.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use super::Protocol::H1;
use super::{Pebble, eventually, pki};

#[derive(Clone)]
pub(crate) struct Front {
    ip: String,
    pem: String,
    rules: Arc<Mutex<Rules>>,
}

#[derive(Default)]
pub(crate) struct Rules {
    /// Requests whose path starts with this wait.
    pub(crate) hold: Option<&'static str>,
    /// The renewal window that it suggests, in seconds from now.
    pub(crate) window: Option<(i64, i64)>,
    /// The message that it refuses new orders with.
    pub(crate) limit: Option<String>,
    /// Finished orders are called processing until then.
    pub(crate) slow_until: Option<Instant>,
    seen: Vec<(String, Instant)>,
}

impl Front {
    pub(crate) async fn start(pebble: &Pebble) -> Self {
        let pem = std::fs::read_to_string(pebble.path("both.pem")).unwrap();
        let front = Self { ip: pebble.ip.clone(), pem, rules: Arc::default() };
        let (listener, served) = (TcpListener::bind((&*front.ip, 14001)).await.unwrap(), front.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(served.clone().serve(stream));
            }
        });
        front
    }

    /// For `zctl acme set`.
    pub(crate) fn flags(pebble: &Pebble) -> String {
        pebble.flags().replace(":14000", ":14001")
    }

    pub(crate) fn rules(&self) -> MutexGuard<'_, Rules> {
        self.rules.lock().unwrap()
    }

    /// The paths that start with `prefix`, and when each request came.
    pub(crate) fn seen(&self, prefix: &str) -> Vec<(String, Instant)> {
        self.rules().seen.iter().filter(|(path, _)| path.starts_with(prefix)).cloned().collect()
    }

    pub(crate) async fn sees(&self, prefix: &str, count: usize) {
        eventually(async || (prefix, self.seen(prefix).len()), |(_, seen)| *seen >= count).await;
    }

    async fn serve(self, stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let tls = pki::acceptor(&self.pem, H1).accept(stream).await.ok()?;
        let service = hyper::service::service_fn(|request| async { Ok::<_, Infallible>(self.answer(request).await) });
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(tls), service).await.ok()
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let path = request.uri().path().to_owned();
        self.rules().seen.push((path.clone(), Instant::now()));
        while self.rules().hold.is_some_and(|prefix| path.starts_with(prefix)) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let own = |status: u16, body: Value| Response::builder().status(status).body(body.to_string().into()).unwrap();
        if let Some(detail) = self.rules().limit.as_ref().filter(|_| path == "/order-plz") {
            return own(429, json!({ "type": "urn:ietf:params:acme:error:rateLimited", "detail": detail }));
        }
        if let Some((start, end)) = self.rules().window.filter(|_| path.starts_with("/ari/")) {
            let at = |seconds| {
                let time = time::OffsetDateTime::now_utc() + time::Duration::seconds(seconds);
                humantime::format_rfc3339(time.into()).to_string()
            };
            return own(200, json!({ "suggestedWindow": { "start": at(start), "end": at(end) } }));
        }

        // Pebble makes its URLs from the Host field, so they all lead back here.
        let stream = TcpStream::connect((&*self.ip, 14000)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let tls = pki::connector(&self.pem, H1).connect(self.ip.clone().try_into().unwrap(), stream).await.unwrap();
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(tls)).await.unwrap();
        tokio::spawn(connection);
        let Ok(response) = sender.send_request(request).await else { return own(502, json!({})) };
        let (mut head, body) = response.into_parts();
        let mut body = body.collect().await.unwrap().to_bytes();
        if let Ok(mut document) = serde_json::from_slice::<Value>(&body) {
            let rules = self.rules();
            if path == "/dir" && rules.window.is_some() {
                document["renewalInfo"] = json!(format!("https://{}:14001/ari", self.ip));
            }
            if document["certificate"].is_string() && rules.slow_until.is_some_and(|until| Instant::now() < until) {
                (document["status"], document["certificate"]) = (json!("processing"), Value::Null);
            }
            body = document.to_string().into();
            head.headers.remove("content-length");
        }
        Response::from_parts(head, body.into())
    }
}
