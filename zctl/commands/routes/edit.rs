//! `zctl routes add` and `zctl routes rm`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgGroup, Args};
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{AddRouteRequest, App, Certificate, Health, Protocol, RemoveRouteRequest, Route, TlsMode};

use crate::commands::Global;
use crate::commands::change::ChangeFlags;

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["to", "app"])), after_help = "\
Examples:
  zctl routes add shop.example.com --to 127.0.0.1:3000 127.0.0.1:3001 --health /up
  zctl routes add shop.example.com/api --app api --strip-prefix
  zctl routes add '*.example.com' --to unix:/run/web.sock --cert c.pem --key k.pem")]
pub(super) struct Add {
    /// A name, *.NAME or *, and optionally a path prefix
    #[arg(value_name = "HOST[/PATH]", value_parser = parse_place)]
    place: Place,
    /// Upstreams: IP:PORT, NAME:PORT, unix:PATH or a URL
    #[arg(long, value_name = "ADDR", num_args = 1.., value_delimiter = ',')]
    to: Vec<String>,
    /// An app that the environment already has
    #[arg(long)]
    app: Option<String>,
    /// The node that dials the upstreams, or * for each node itself
    #[arg(long, value_name = "NAME", conflicts_with = "app")]
    node: Option<String>,
    /// What the upstreams speak: http, h2c, https, or tcp for TLS that is passed through [default: http]
    #[arg(long, conflicts_with = "app", value_parser = |word: &str| Protocol::from_word(word).ok_or("use http, h2c, https or tcp"))]
    protocol: Option<Protocol>,
    /// Check the upstreams' health at this path
    #[arg(long, value_name = "PATH", conflicts_with = "app")]
    health: Option<String>,
    /// Remove the path prefix before forwarding
    #[arg(long)]
    strip_prefix: bool,
    /// auto, internal, passthrough, or off for plain HTTP only
    #[arg(long, value_name = "MODE", default_value = "auto")]
    #[arg(value_parser = |word: &str| TlsMode::from_word(word).ok_or("use auto, internal, off or passthrough"))]
    tls: TlsMode,
    /// Serve this PEM certificate chain
    #[arg(long, value_name = "FILE", conflicts_with = "tls")]
    cert: Option<PathBuf>,
    /// The certificate's PEM key [default: the --cert file]
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// For *.NAME and *: order a certificate for each name that the app allows at this path
    #[arg(long, value_name = "PATH", conflicts_with = "cert")]
    ask: Option<String>,
    #[command(flatten)]
    change: ChangeFlags,
}

#[derive(Args)]
pub(super) struct Remove {
    /// As it was added
    #[arg(value_name = "HOST[/PATH]", value_parser = parse_place)]
    place: Place,
    #[command(flatten)]
    change: ChangeFlags,
}

#[derive(Clone)]
struct Place {
    host: String,
    path: String,
}

fn parse_place(text: &str) -> Result<Place, &'static str> {
    let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    if host.ends_with(':') && path.starts_with("//") {
        return Err("leave out the scheme: --tls says whether the route is served over HTTPS");
    }
    Ok(Place { host: host.to_owned(), path: path.to_owned() })
}

impl Add {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let place = global.place();
        let certificate = self.cert.as_ref().map(|cert| Certificate::read(cert, self.key.as_ref().unwrap_or(cert)));
        let route = Route {
            project: place.0.clone(),
            environment: place.1.clone(),
            host: self.place.host,
            path: self.place.path,
            action: self.app.map(Action::App),
            strip_prefix: self.strip_prefix,
            tls: self.tls.into(),
            ask: self.ask.unwrap_or_default(),
            certificate: certificate.transpose()?.map(Box::new),
            ..Route::default()
        };
        let app = (!self.to.is_empty()).then(|| App {
            upstreams: self.to,
            node: self.node.unwrap_or_default(),
            protocol: self.protocol.unwrap_or_default().into(),
            health: self.health.map(|path| Box::new(Health { path, ..Health::default() })),
            ..App::default()
        });
        let request = AddRouteRequest { route: Some(route), app, options: self.change.options() };
        let outcome = self.change.send(global, async |api| api.add_route(request.clone()).await).await?;
        self.change.report(global, Some(&place), &outcome, None).await
    }
}

impl Remove {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (place, Place { host, path }) = (global.place(), self.place);
        let (project, environment) = place.clone();
        let request = RemoveRouteRequest { project, environment, host, path, options: self.change.options() };
        let outcome = self.change.send(global, async |api| api.remove_route(request.clone()).await).await?;
        self.change.report(global, Some(&place), &outcome, None).await
    }
}
