//! A load generator for HTTP/3, which Debian's h2load does not speak.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;
use quinn::crypto::rustls::QuicClientConfig;

use zarpa_proto::{certificate, trust};

use crate::load::Seen;
use crate::process::on_load_core;
use crate::proxy::{BODY_SIZE, Bench, Proxy};

const CONNECTIONS: usize = 8;
const STREAMS: usize = 16;

type Sender = h3::client::SendRequest<h3_quinn::OpenStreams, Bytes>;

pub(crate) fn load(bench: &Bench, proxy: &Proxy, seconds: u32) -> Result<Seen> {
    let roots = certificate::roots(&std::fs::read_to_string(bench.directory().join("site.pem"))?)?;
    let builder =
        rustls::ClientConfig::builder_with_provider(trust::provider()).with_safe_default_protocol_versions()?;
    let mut tls = builder.with_root_certificates(roots).with_no_client_auth();
    tls.alpn_protocols = vec![b"h3".into()];
    let (config, url) = (quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?)), proxy.url(true));
    let until = Instant::now() + Duration::from_secs(seconds.into());
    let connection = async || {
        let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into())?;
        let quic = endpoint.connect_with(config.clone(), ([127, 0, 0, 1], proxy.https).into(), "localhost")?.await?;
        let (mut driver, sender) = h3::client::new(h3_quinn::Connection::new(quic.clone())).await?;
        tokio::spawn(async move { poll_fn(|cx| driver.poll_close(cx)).await });
        let latencies =
            try_join_all((0..STREAMS).map(|_| tokio::spawn(ask_until(sender.clone(), url.clone(), until)))).await?;
        quic.close(0x100_u32.into(), b"");
        endpoint.wait_idle().await;
        latencies.into_iter().collect::<Result<Vec<_>>>()
    };
    on_load_core(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Seen::of(runtime.block_on(try_join_all((0..CONNECTIONS).map(|_| connection())))?.concat().concat())
    })
}

async fn ask_until(mut sender: Sender, url: String, until: Instant) -> Result<Vec<Duration>> {
    let mut latencies = Vec::new();
    while let Some(started) = Some(Instant::now()).filter(|now| *now < until) {
        let (mut stream, mut size) = (sender.send_request(http::Request::get(&url).body(())?).await?, 0);
        stream.finish().await?;
        let status = stream.recv_response().await?.status();
        while let Some(data) = stream.recv_data().await? {
            size += data.remaining();
        }
        ensure!(status == 200 && size == BODY_SIZE, "a request ended with {status} and {size} bytes");
        latencies.push(started.elapsed());
    }
    Ok(latencies)
}
