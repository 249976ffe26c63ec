//! Writes the metrics in the Prometheus text format.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use zarpa_proto::stats::BUCKETS;

use super::metrics::{Counter, Counts, ThreadMetrics, Traffic};
use crate::Shared;

/// An alert needs only the first, and a series for every customer would swamp a scraper.
const MAX_EXPIRIES: usize = 1000;

pub(crate) fn render(shared: &Shared) -> String {
    let snapshot = shared.snapshot.load_full();
    let mut apps: Vec<_> = snapshot.apps().collect();
    apps.sort_unstable_by_key(|app| (&app.spec.project, &app.spec.environment, &app.spec.name));
    let apps: Vec<_> =
        apps.into_iter().map(|app| (labels(&app.spec.project, &app.spec.environment, &app.spec.name), app)).collect();
    let own = labels("", "", "");
    let mut traffic = vec![(own.as_str(), &shared.metrics.own)];
    traffic.extend(apps.iter().map(|(labels, app)| (labels.as_str(), &*app.traffic)).filter(|(_, it)| !it.is_unused()));

    let mut page = Page::default();
    requests(&mut page, &traffic);
    durations(&mut page, &traffic);
    streams(&mut page, &traffic);

    page.family("zarpa_upstream_healthy", "gauge", "Whether an upstream gets traffic.");
    for (labels, app) in &apps {
        for upstream in app.status() {
            page.sample(
                "",
                format_args!("{{{labels},upstream=\"{}\"}}", escape(&upstream.address)),
                u8::from(upstream.healthy),
            );
        }
    }

    let mut expiries: Vec<_> = snapshot.expiries().collect();
    expiries.sort_unstable();
    page.family(
        "zarpa_certificate_expiry_timestamp_seconds",
        "gauge",
        "When a host's certificate expires, for those that do so first.",
    );
    for (expiry, host) in expiries.iter().take(MAX_EXPIRIES) {
        page.sample("", format_args!("{{host=\"{host}\"}}"), expiry / 1000);
    }

    let threads = &shared.metrics.threads;
    page.family("zarpa_connections_open", "gauge", "Client connections, by edge thread.");
    for (index, thread) in threads.iter().enumerate() {
        page.sample(
            "",
            format_args!("{{thread=\"{index}\"}}"),
            thread.opened.get().saturating_sub(thread.closed.get()),
        );
    }
    let sum = |counter: fn(&ThreadMetrics) -> &Counter| threads.iter().map(|thread| counter(thread).get()).sum();
    let dropped = shared.access_log.as_ref().map_or(0, super::AccessLog::dropped);
    for (name, kind, help, value) in [
        ("zarpa_connections_total", "counter", "Client connections accepted.", sum(|it| &it.opened)),
        ("zarpa_connections_refused_total", "counter", "Connections past a limit.", sum(|it| &it.turned_away)),
        (
            "zarpa_proxy_header_failures_total",
            "counter",
            "Connections that lacked a valid PROXY header.",
            sum(|it| &it.bad_proxy_headers),
        ),
        ("zarpa_udp_flows", "gauge", "UDP flows that are open.", shared.flows.load(Relaxed) as u64),
        ("zarpa_overload_stage", "gauge", "How far the node sheds load, from 0 to 3.", shared.overload.stage().into()),
        (
            "zarpa_spans_dropped_total",
            "counter",
            "Sampled spans that did not reach the collector.",
            sum(|it| &it.dropped_spans),
        ),
        (
            "zarpa_tls_handshake_failures_total",
            "counter",
            "TLS handshakes with clients that failed.",
            sum(|it| &it.failed_handshakes),
        ),
        ("zarpa_requests_in_flight", "gauge", "Requests being forwarded.", shared.in_flight.load(Relaxed) as u64),
        ("zarpa_access_log_dropped_total", "counter", "Access log lines that could not be written.", dropped),
        ("zarpa_routes", "gauge", "Routes being served.", snapshot.route_count() as u64),
        (
            "zarpa_certificates",
            "gauge",
            "Certificates held from ACME, or imported.",
            snapshot.keyring.held_hosts().len() as u64,
        ),
        ("zarpa_revision", "gauge", "The revision being served.", snapshot.revision()),
    ] {
        page.family(name, kind, help);
        page.sample("", "", value);
    }
    page.text
}

fn requests(page: &mut Page, traffic: &[(&str, &Traffic)]) {
    page.family("zarpa_requests_total", "counter", "Requests that ended, by app and status class.");
    for (labels, traffic) in traffic {
        for class in 1..=5 {
            page.sample(
                "",
                format_args!("{{{labels},class=\"{class}xx\"}}"),
                traffic.sum(|counts| &counts.classes[class - 1]),
            );
        }
    }
    let mut total = |name, help, counter: fn(&Counts) -> &Counter| {
        page.family(name, "counter", help);
        for (labels, traffic) in traffic {
            page.sample("", format_args!("{{{labels}}}"), traffic.sum(counter));
        }
    };
    total("zarpa_request_body_bytes_total", "Bytes of request bodies.", |counts| &counts.received);
    total("zarpa_response_body_bytes_total", "Bytes of response bodies.", |counts| &counts.sent);
    total("zarpa_retries_total", "Attempts after a request's first.", |counts| &counts.retries);
    total("zarpa_requests_aborted_total", "Requests that ended without a whole response.", |counts| &counts.aborted);
}

fn streams(page: &mut Page, traffic: &[(&str, &Traffic)]) {
    let used: Vec<_> =
        traffic.iter().filter(|(_, it)| (0..2).any(|kind| it.sum(|counts| &counts.streams[kind]) > 0)).collect();
    let mut total = |name, help, counter: fn(&Counts) -> &Counter| {
        page.family(name, "counter", help);
        used.iter().for_each(|(labels, traffic)| page.sample("", format_args!("{{{labels}}}"), traffic.sum(counter)));
    };
    total("zarpa_streams_total", "TCP connections and UDP flows that were passed on, and have ended.", |it| {
        &it.streams[0]
    });
    total("zarpa_streams_failed_total", "Those that were denied, or reached no upstream.", |it| &it.streams[1]);
    total("zarpa_stream_received_bytes_total", "Their bytes from clients.", |it| &it.stream_received);
    total("zarpa_stream_sent_bytes_total", "Their bytes to clients.", |it| &it.stream_sent);
}

fn durations(page: &mut Page, traffic: &[(&str, &Traffic)]) {
    page.family("zarpa_request_duration_seconds", "histogram", "From a request's head to its response's last byte.");
    for (labels, traffic) in traffic {
        let mut count = 0;
        let bounds = BUCKETS.iter().map(|&micros| (micros as f64 / 1e6).to_string()).chain(["+Inf".to_owned()]);
        for (index, bound) in bounds.enumerate() {
            count += traffic.sum(|counts| &counts.buckets[index]);
            page.sample("_bucket", format_args!("{{{labels},le=\"{bound}\"}}"), count);
        }
        page.sample("_sum", format_args!("{{{labels}}}"), traffic.sum(|counts| &counts.micros) as f64 / 1e6);
        page.sample("_count", format_args!("{{{labels}}}"), count);
    }
}

/// These names hold nothing that needs escaping.
fn labels(project: &str, environment: &str, app: &str) -> String {
    format!("project=\"{project}\",environment=\"{environment}\",app=\"{app}\"")
}

fn escape(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, suffix: &str, labels: impl Display, value: impl Display) {
        let _ = writeln!(self.text, "{}{suffix}{labels} {value}", self.family);
    }
}
