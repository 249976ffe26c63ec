//! `zctl demo`: a node and three sample apps, on loopback. One is a process of its own, and sleeps.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::Request;
use axum::response::sse::{Event, Sse};
use tokio::net::TcpListener;
use tokio_stream::StreamExt;
use tracing::level_filters::LevelFilter;
use zarpa_agent::User;
use zarpa_edge::Settings;
use zarpa_proto::name::{DEFAULT_ENVIRONMENT, DEFAULT_PROJECT};
use zarpa_proto::v1::Pending;

use crate::client::{Client, Destination};
use crate::data_dir::DataDir;
use crate::node::{self, AppsConfig, ClusterConfig, Config, Node, Signals, WatchedFile};
use crate::output::{self, BOLD};

const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub(super) async fn run() -> Result<()> {
    let mut signals = Signals::catch()?;
    let directory =
        tempfile::Builder::new().prefix("zarpa-demo-").tempdir().context("can't make a temporary directory")?;
    let (manifest, ca) = (directory.path().join("zarpa.toml"), directory.path().join("ca.pem"));
    let hello = [sample(hello("first")).await?, sample(hello("second")).await?];
    std::fs::write(&manifest, manifest_text(hello, sample(countdown()).await?, &std::env::current_exe()?))?;

    let node = Node::start(
        Config {
            data_dir: DataDir::new(Some(directory.path().into()))?,
            name: Some("demo".to_owned()),
            http: Some(ANY_PORT),
            https: Some(ANY_PORT),
            http3: true,
            metrics: Some(ANY_PORT),
            api: None,
            mesh: None,
            cluster: ClusterConfig {
                join: None,
                advertise: None,
                certificate_lifetime: A_YEAR,
                key_on_disk: true,
                max_audit_entries: 1000,
                max_events: 1000,
                max_event_age: A_YEAR,
                ticket_key_rotation: A_YEAR,
                list_refresh: A_YEAR,
                dead_after: A_YEAR,
                stale_for: A_YEAR,
            },
            public_https_port: None,
            access_log: None,
            file: Some(WatchedFile {
                path: manifest.clone(),
                scope: Default::default(),
                limits: Default::default(),
                prune: true,
            }),
            edge: Settings::default(),
            hands_over: false,
            takes_upgrades: false,
            apps: AppsConfig {
                docker: None,
                subnets: Default::default(),
                commands: Some(User::OWN),
                log_size: 1 << 20,
                internal_names: false,
            },
        },
        &mut signals,
    )
    .await?;
    node::log_to_stderr(LevelFilter::INFO);
    let mut client = Client::new(Destination::Socket(DataDir::new(Some(directory.path().into()))?));
    let first = Pending {
        project: DEFAULT_PROJECT.into(),
        environment: DEFAULT_ENVIRONMENT.into(),
        app: "sleepy".into(),
        rollout: 1,
    };
    super::progress::follow(&mut client, &[first], None).await?.into_result()?;
    std::fs::write(&ca, node.control.ca_pem())?;

    let [http, https, metrics] = ["http", "https", "metrics"].map(|flag| node.addresses[flag].port());
    let quote = |path: &std::path::Path| shell_word(&path.to_string_lossy());
    let (ca, zctl, data_dir) = (quote(&ca), quote(&std::env::current_exe()?), quote(directory.path()));
    let secure = |host: &str| format!("--cacert {ca} --resolve {host}:{https}:127.0.0.1 https://{host}:{https}/");
    output::line(format_args!(
        "{BOLD}Zarpa is running.{BOLD:#} Paste these into another terminal.

  # HTTPS from the cluster CA, balanced over two instances of an app
  curl {hello}

  # An event stream, passed on as it comes
  curl -N {countdown}

  # An app that is paused after 3 s and stopped after 30, and woken by your request
  {zctl} --data-dir {data_dir} ps
  curl {sleepy}

  # Plain HTTP is sent to HTTPS
  curl -i -H 'Host: hello.localhost' http://127.0.0.1:{http}/

  # Metrics, and the routes with their health
  curl http://127.0.0.1:{metrics}/metrics
  {zctl} --data-dir {data_dir} routes

Edit {manifest} and the node follows it. Ctrl-C stops the demo and removes its files.",
        hello = secure("hello.localhost"),
        countdown = secure("countdown.localhost"),
        sleepy = secure("sleepy.localhost"),
        manifest = manifest.display(),
    ));
    node.run(signals).await
}

fn manifest_text([first, second]: [SocketAddr; 2], countdown: SocketAddr, zctl: &std::path::Path) -> String {
    let zctl = serde_json::Value::from(zctl.to_string_lossy());
    format!(
        r#"[apps.hello]
upstreams = ["{first}", "{second}"]
health = {{ path = "/", interval = "5s" }}

[apps.countdown]
upstreams = ["{countdown}"]

[apps.sleepy]
command = [{zctl}, "demo-app"]
sleep = {{ after = "3s", stop_after = "30s" }}

[[routes]]
host = "sleepy.localhost"
app = "sleepy"

[[routes]]
host = "hello.localhost"
app = "hello"

[[routes]]
host = "countdown.localhost"
app = "countdown"
"#
    )
}

/// The app that sleeps. It says how often it has been asked since it last started.
pub(super) async fn sleepy() -> Result<()> {
    static VISITS: AtomicU64 = AtomicU64::new(1);
    let port = std::env::var("PORT").ok().and_then(|port| port.parse().ok()).context("this is run by `zctl demo`")?;
    let app = Router::new()
        .fallback(async || format!("Awake, for request {} since it started.\n", VISITS.fetch_add(1, Relaxed)));
    output::line(format_args!("listening on port {port}"));
    Ok(axum::serve(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?, app).await?)
}

async fn sample(app: Router) -> Result<SocketAddr> {
    let listener = TcpListener::bind(ANY_PORT).await.context("can't listen on loopback")?;
    let address = listener.local_addr()?;
    tokio::spawn(async { axum::serve(listener, app).await });
    Ok(address)
}

/// Says what it was asked.
fn hello(instance: &'static str) -> Router {
    Router::new().fallback(async move |request: Request| {
        let fields = request
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes())));
        let (method, uri) = (request.method(), request.uri());
        format!("Hello from the {instance} instance. It was asked:\n\n{method} {uri}\n{}", fields.collect::<String>())
    })
}

fn countdown() -> Router {
    Router::new().fallback(async || {
        let events = ["3", "2", "1", "anchors aweigh"].map(|data| Ok::<_, Infallible>(Event::default().data(data)));
        Sse::new(tokio_stream::iter(events).throttle(Duration::from_millis(400)))
    })
}

fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
