//! One HTTP request on a connection of its own.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, USER_AGENT};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use zarpa_proto::trust::provider;

const MAX_BODY: usize = 64 << 10;

pub(crate) type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

pub(crate) fn trusting(roots: RootCertStore) -> Result<Arc<ClientConfig>, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

/// A GET, or with a `signed` body a POST.
pub(super) async fn fetch(tls: &Arc<ClientConfig>, url: &str, signed: Option<String>) -> Fallible<Response<Bytes>> {
    let url: Uri = url.parse()?;
    let authority = url.authority().filter(|_| url.scheme_str() == Some("https")).ok_or("the URL is not https")?;
    let host = authority.host().trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, authority.port_u16().unwrap_or(443))).await?;
    let stream = TlsConnector::from(tls.clone()).connect(host.to_owned().try_into()?, stream).await?;
    exchange(stream, authority.as_str(), url.path_and_query().map_or("/", |target| target.as_str()), signed).await
}

pub(crate) async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    host: &str,
    target: &str,
    signed: Option<String>,
) -> Fallible<Response<Bytes>> {
    let request = match signed {
        Some(_) => Request::post(target).header(CONTENT_TYPE, "application/jose+json"),
        None => Request::get(target),
    };
    let request = request.header(HOST, host).header(USER_AGENT, format!("zarpa/{}", crate::VERSION));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let answered = async move {
        let (head, body) =
            sender.send_request(request.body(Full::<Bytes>::from(signed.unwrap_or_default()))?).await?.into_parts();
        Ok(Response::from_parts(head, Limited::new(body, MAX_BODY).collect().await?.to_bytes()))
    };
    // The connection ends once the sender is dropped.
    tokio::join!(answered, connection).0
}
