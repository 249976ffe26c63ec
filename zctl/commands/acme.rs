//! `zctl acme`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zarpa_proto::certificate::read_pem;
use zarpa_proto::units::{format_duration, parse_duration};
use zarpa_proto::v1::{self, Authority, DnsAccess, GetAcmeReply, GetAcmeRequest, Hidden, Rate, SetAcmeRequest};

use super::Global;
use super::change::ChangeFlags;
use crate::output::{self, some};

#[derive(Args)]
#[command(after_help = "Without a command, shows the settings.")]
pub(super) struct Acme {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Turn ACME on, which accepts the CA's terms. What is left out stays as it was
    Set(Box<Set>),
    /// Stop ordering. Certificates that are held are served until they expire
    Off(ChangeFlags),
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  zctl acme set --email ops@example.com
  zctl acme set --dns-server ns1.example.com --dns-zone example.com --tsig zarpa:c2VjcmV0
  zctl acme set --fallback --directory https://ca.example.net/directory --eab-id ID --eab-key KEY")]
struct Set {
    /// The address that the CA may write to
    #[arg(long)]
    email: Option<String>,
    /// Name servers to check domains with, or "system"
    #[arg(long, value_name = "IP[:PORT]", value_delimiter = ',')]
    resolver: Vec<String>,
    /// A public name for the API port to get a certificate for, or "off"
    #[arg(long, value_name = "HOST")]
    api_name: Option<String>,
    /// How long the certificate of a removed host is kept [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep_removed: Option<Duration>,
    #[command(flatten)]
    change: ChangeFlags,
    #[command(flatten)]
    ca: CaFlags,
    #[command(flatten)]
    dns: DnsFlags,
}

#[derive(Args)]
#[command(next_help_heading = "The CA")]
struct CaFlags {
    /// Its ACME directory, or "letsencrypt" or "staging" [default: letsencrypt]
    #[arg(long, value_name = "URL")]
    directory: Option<String>,
    /// Short for --directory staging
    #[arg(long, conflicts_with = "directory")]
    staging: bool,
    /// A PEM file with the root that its directory is served under [default: the public roots]
    #[arg(long, value_name = "PEM")]
    root: Option<PathBuf>,
    /// The key id for external account binding
    #[arg(long, value_name = "ID", alias = "eab-kid")]
    eab_id: Option<String>,
    /// And its key
    #[arg(long, value_name = "KEY", env = "ZARPA_EAB_KEY", hide_env_values = true, allow_hyphen_values = true)]
    eab_key: Option<String>,
    /// What CAA records call it, if its directory does not say
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    caa_name: Vec<String>,
    /// The orders that it takes [default: 300/3h]
    #[arg(long, value_name = "N/PERIOD", value_parser = parse_rate)]
    orders: Option<Rate>,
    /// The failed validations that it allows a name [default: 5/1h]
    #[arg(long, value_name = "N/PERIOD", value_parser = parse_rate)]
    failures: Option<Rate>,
    /// These flags are for a second CA, which is used when the first keeps failing
    #[arg(long)]
    fallback: bool,
    /// Drop the second CA
    #[arg(long, conflicts_with = "fallback")]
    no_fallback: bool,
}

#[derive(Args)]
#[command(next_help_heading = "DNS-01, for wildcards")]
struct DnsFlags {
    /// The server that takes updates by RFC 2136
    #[arg(long, value_name = "HOST[:PORT]")]
    dns_server: Option<String>,
    /// The zones that records may be written in
    #[arg(long, value_name = "ZONE", value_delimiter = ',')]
    dns_zone: Vec<String>,
    /// The key that signs updates
    #[arg(long, value_name = "[ALGORITHM:]NAME:SECRET", env = "ZARPA_TSIG", hide_env_values = true)]
    tsig: Option<String>,
    /// Or a program on every control node, run as: PROGRAM present|cleanup NAME VALUE
    #[arg(long, value_name = "PROGRAM", conflicts_with = "dns_server")]
    dns_hook: Option<PathBuf>,
    /// Stop using DNS-01
    #[arg(long, conflicts_with_all = ["dns_server", "dns_zone", "dns_hook"])]
    no_dns: bool,
}

fn parse_rate(text: &str) -> Result<Rate> {
    let (count, period) = text.split_once('/').context("give a count and a period, as in 300/3h")?;
    Ok(Rate { count: count.trim().parse()?, period_ms: parse_duration(period)?.as_millis() as u64 })
}

impl Acme {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (request, change) = match self.command {
            None => return show(global).await.map(|()| ExitCode::SUCCESS),
            Some(Command::Off(change)) => (SetAcmeRequest { off: true, ..SetAcmeRequest::default() }, change),
            Some(Command::Set(set)) => (set.request()?, set.change),
        };
        let request = SetAcmeRequest { options: change.options(), ..request };
        let outcome = change.send(global, async |api| api.domains.set_acme(request.clone()).await).await?;
        change.report(global, None, &outcome, None).await
    }
}

impl Set {
    fn request(&self) -> Result<SetAcmeRequest> {
        let (authority, no_resolvers) = (Some(Box::new(self.ca.authority()?)), self.resolver == ["system"]);
        let (primary, fallback) = if self.ca.fallback { (None, authority) } else { (authority, None) };
        let settings = v1::Acme {
            email: self.email.clone().unwrap_or_default(),
            primary,
            fallback,
            resolvers: if no_resolvers { Vec::new() } else { self.resolver.clone() },
            dns: Some(self.dns.access()?)
                .filter(|access| *access != DnsAccess::default() && !self.dns.no_dns)
                .map(Box::new),
            keep_ms: self.keep_removed.unwrap_or_default().as_millis() as u64,
            changed_ms: 0,
        };
        Ok(SetAcmeRequest {
            settings: Some(settings),
            api_name: self.api_name.clone().map(|name| if name == "off" { String::new() } else { name }),
            no_fallback: self.ca.no_fallback,
            no_resolvers,
            no_dns: self.dns.no_dns,
            ..SetAcmeRequest::default()
        })
    }
}

impl CaFlags {
    fn authority(&self) -> Result<Authority> {
        let root_pem = self.root.as_deref().map(read_pem).transpose()?;
        if root_pem.as_ref().is_some_and(String::is_empty) {
            bail!("the file given as --root is empty");
        }
        Ok(Authority {
            directory: self.directory.clone().unwrap_or_else(|| if self.staging { "staging" } else { "" }.to_owned()),
            root_pem: root_pem.unwrap_or_default(),
            eab_id: self.eab_id.clone().unwrap_or_default(),
            eab_key: self.eab_key.clone().and_then(Hidden::of),
            caa_names: self.caa_name.clone(),
            orders: self.orders,
            failures: self.failures,
        })
    }
}

impl DnsFlags {
    fn access(&self) -> Result<DnsAccess> {
        let (algorithm, name, secret) = match self.tsig.iter().flat_map(|key| key.split(':')).collect::<Vec<_>>()[..] {
            [] => ("", "", None),
            [name, secret] => ("", name, Hidden::of(secret)),
            [algorithm, name, secret] => (algorithm, name, Hidden::of(secret)),
            _ => bail!("--tsig takes NAME:SECRET, or ALGORITHM:NAME:SECRET"),
        };
        let hook = self.dns_hook.as_ref().map(std::path::absolute).transpose()?;
        Ok(DnsAccess {
            server: self.dns_server.clone().unwrap_or_default(),
            zones: self.dns_zone.clone(),
            tsig_name: name.to_owned(),
            tsig_algorithm: algorithm.to_owned(),
            tsig_secret: secret,
            hook: hook.map(|path| path.display().to_string()).unwrap_or_default(),
        })
    }
}

fn rate(rate: Option<Rate>) -> String {
    let Rate { count, period_ms } = rate.unwrap_or_default();
    format!("{count}/{}", format_duration(Duration::from_millis(period_ms)))
}

async fn show(global: &Global) -> Result<()> {
    let GetAcmeReply { on, settings, api_name, cluster_domain } =
        global.client()?.read(async |api| api.domains.get_acme(GetAcmeRequest {}).await).await?;
    let v1::Acme { email, primary, fallback, resolvers, dns, .. } = settings.unwrap_or_default();
    if global.json {
        let ca = |ca: Box<Authority>| json!({ "directory": ca.directory, "eab_id": some(&ca.eab_id), "orders": rate(ca.orders), "failures": rate(ca.failures) });
        let dns = dns
            .map_or(Value::Null, |it| json!({ "server": some(&it.server), "hook": some(&it.hook), "zones": it.zones }));
        output::json(&json!({
            "on": on,
            "email": some(&email),
            "ca": primary.map(ca),
            "fallback": fallback.map(ca),
            "resolvers": resolvers,
            "dns": dns,
            "api_name": some(&api_name),
            "cluster_domain": some(&cluster_domain),
        }));
        return Ok(());
    }
    let ca = |ca: Box<Authority>| {
        format!("{} ({} orders, {} failures a name)", ca.directory, rate(ca.orders), rate(ca.failures))
    };
    output::facts([
        ("acme", if on { "on" } else { "off: `zctl acme set --email ADDRESS` turns it on" }.to_owned()),
        ("email", email),
        ("ca", primary.map(ca).unwrap_or_default()),
        ("fallback", fallback.map(ca).unwrap_or_default()),
        ("resolvers", resolvers.join(", ")),
        ("dns-01", dns.as_ref().map(|it| format!("{}{}", it.server, it.hook)).unwrap_or_default()),
        ("zones", dns.map(|it| it.zones.join(", ")).unwrap_or_default()),
        ("api name", api_name),
        ("cluster domain", cluster_domain),
    ]);
    Ok(())
}
