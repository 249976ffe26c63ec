//! The flags for sending spans to a collector.

use clap::Args;
use http::{HeaderName, HeaderValue, Uri};
use zarpa_edge::Tracing;

#[derive(Args)]
#[command(next_help_heading = "Tracing")]
pub(super) struct TracingFlags {
    /// Send sampled spans to this collector, by OTLP over HTTP; such as http://localhost:4318
    #[arg(long, env = "ZARPA_OTLP", value_name = "URL", value_parser = parse_collector)]
    otlp: Option<Uri>,
    /// For the collector, such as its key
    #[arg(long, env = "ZARPA_OTLP_HEADER", hide_env_values = true, value_name = "NAME=VALUE", value_delimiter = ',')]
    #[arg(requires = "otlp", value_parser = parse_header)]
    otlp_header: Vec<(String, String)>,
    /// The share of the requests without a trace that begin one, from 0 to 1
    #[arg(long, env = "ZARPA_TRACE_SAMPLE", value_name = "SHARE", default_value = "0.01", value_parser = parse_share)]
    trace_sample: f64,
}

impl TracingFlags {
    pub(super) fn into_settings(self) -> Option<Tracing> {
        let url = self.otlp?;
        let path = url.path().trim_end_matches('/').trim_end_matches("/v1/traces");
        Some(Tracing {
            collector: format!("{}://{}", url.scheme()?, url.authority()?),
            path: format!("{path}/v1/traces"),
            headers: self.otlp_header,
            sample: self.trace_sample,
        })
    }
}

fn parse_collector(text: &str) -> Result<Uri, &'static str> {
    let is_plain =
        |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.query().is_none() && !text.contains('@');
    text.trim()
        .parse()
        .ok()
        .filter(is_plain)
        .ok_or("write http://HOST:PORT or https://HOST, with any key in --otlp-header")
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()));
    pair.filter(|(name, value)| HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok())
        .ok_or("write NAME=VALUE")
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("write a number from 0 to 1")
}
