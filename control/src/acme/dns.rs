//! What the DNS says of a name, as a CA would see it: nothing is cached, and `/etc/hosts` does not count.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hickory_proto::rr::rdata::CAA;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Resolver, TokioResolver};
use zarpa_proto::host;

const PORT: u16 = 53;
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_ALIASES: usize = 8;

pub(crate) struct Dns {
    /// A system without name servers has none.
    resolver: Result<TokioResolver, String>,
    is_systems: bool,
}

/// The CAA records that bind a name.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Caa {
    pub(crate) at: String,
    /// Empty if they allow no CA at all.
    pub(crate) issuers: Vec<String>,
}

/// `IP` or `IP:PORT`.
pub(crate) fn parse_server(text: &str) -> Option<SocketAddr> {
    text.trim().parse().ok().or_else(|| Some(SocketAddr::new(host::ip_address(text.trim())?, PORT)))
}

impl Dns {
    /// Without `servers`, it asks the system's.
    pub(crate) fn new(servers: &[SocketAddr]) -> Self {
        let build = || -> Result<_, NetError> {
            let server = |address: &SocketAddr| {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server.connections.iter_mut().for_each(|connection| connection.port = address.port());
                server
            };
            let mut builder = match servers {
                [] => Resolver::builder_tokio()?,
                _ => Resolver::builder_with_config(
                    ResolverConfig::from_name_servers(servers.iter().map(server).collect()),
                    TokioRuntimeProvider::new(),
                ),
            };
            let options = builder.options_mut();
            (options.cache_size, options.use_hosts_file, options.timeout) = (0, ResolveHosts::Never, PATIENCE);
            (options.positive_max_ttl, options.negative_max_ttl) = (Some(Duration::ZERO), Some(Duration::ZERO));
            options.max_active_requests = 256;
            builder.build()
        };
        Self { resolver: build().map_err(|error| error.to_string()), is_systems: servers.is_empty() }
    }

    async fn records(&self, name: &str, kind: RecordType) -> Result<Vec<RData>, String> {
        let absolute = Name::from_ascii(format!("{name}.")).map_err(|error| error.to_string())?;
        match self.resolver.as_ref()?.lookup(absolute, kind).await {
            Ok(found) => Ok(found
                .answers()
                .iter()
                .map(|record| record.data.clone())
                .filter(|data| data.record_type() == kind)
                .collect()),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(format!("looking up {name} failed: {error}")),
        }
    }

    /// An error if it has none.
    pub(crate) async fn addresses(&self, host: &str) -> Result<Vec<IpAddr>, String> {
        let (v4, v6) = tokio::join!(self.records(host, RecordType::A), self.records(host, RecordType::AAAA));
        let addresses: Vec<_> = v4.iter().chain(&v6).flatten().filter_map(RData::ip_addr).collect();
        if addresses.is_empty() {
            v4.and(v6)?;
            return Err(format!("{host} does not resolve: give it a DNS record that points at the cluster"));
        }
        Ok(addresses)
    }

    /// `None` if any CA may issue. Where a look-up fails, that is left for the CA to judge.
    pub(crate) async fn caa(&self, host: &str) -> Option<Caa> {
        for name in std::iter::successors(Some(host.trim_start_matches("*.")), |name| host::parent(name)) {
            let found = self.records(name, RecordType::CAA).await.ok()?;
            let records: Vec<_> = found
                .into_iter()
                .filter_map(|data| if let RData::CAA(caa) = data { Some(caa) } else { None })
                .collect();
            if !records.is_empty() {
                return Some(Caa { at: name.to_owned(), issuers: issuers(&records, host.starts_with('*'))? });
            }
        }
        None
    }

    /// Where the TXT record for DNS-01 belongs: at `_acme-challenge`, or where that is an alias of.
    pub(crate) async fn challenge_name(&self, host: &str) -> Result<String, String> {
        let mut name = format!("_acme-challenge.{}", host.trim_start_matches("*."));
        for _ in 0..MAX_ALIASES {
            let Some(target) = self.alias(&name).await? else { return Ok(name) };
            // A wildcard record answers for this name too, but only until it has a record of its own.
            let unused = format!("zarpa-{}.{}", fastrand::u32(..), host::parent(&name).unwrap_or_default());
            if self.alias(&unused).await?.as_ref() == Some(&target) {
                return Ok(name);
            }
            name = target;
        }
        Err(format!("the aliases of {name} do not end"))
    }

    async fn alias(&self, name: &str) -> Result<Option<String>, String> {
        let records = self.records(name, RecordType::CNAME).await?;
        Ok(if let Some(RData::CNAME(target)) = records.first() { Some(plain(target)) } else { None })
    }

    /// Whether a CA would find this TXT record. The zone's own servers are asked, since a resolver
    /// would remember an early no; but a yes from one that the admin chose is enough.
    pub(crate) async fn shows(&self, name: &str, value: &str) -> bool {
        let has = async |dns: &Self| {
            let records = dns.records(name, RecordType::TXT).await.ok()?;
            Some(
                records.iter().any(|data| matches!(data, RData::TXT(txt) if txt.txt_data.concat() == value.as_bytes())),
            )
        };
        if !self.is_systems && has(self).await == Some(true) {
            return true;
        }
        let mut answers = Vec::new();
        for server in self.name_servers(name).await {
            let addresses = self.addresses(&server).await.unwrap_or_default();
            let addresses: Vec<_> = addresses.into_iter().map(|ip| SocketAddr::new(ip, PORT)).collect();
            if !addresses.is_empty() {
                answers.extend(has(&Self::new(&addresses)).await);
            }
        }
        if answers.is_empty() { has(self).await == Some(true) } else { answers.iter().all(|shown| *shown) }
    }

    async fn name_servers(&self, name: &str) -> Vec<String> {
        for zone in std::iter::successors(Some(name), |name| host::parent(name)) {
            let found = self.records(zone, RecordType::NS).await.unwrap_or_default();
            if !found.is_empty() {
                return found
                    .iter()
                    .filter_map(|data| if let RData::NS(server) = data { Some(plain(server)) } else { None })
                    .collect();
            }
        }
        Vec::new()
    }
}

fn plain(name: &Name) -> String {
    name.to_lowercase().to_ascii().trim_end_matches('.').to_owned()
}

/// The CAs that one name's records allow, by RFC 8659; `None` for any.
fn issuers(records: &[CAA], is_wildcard: bool) -> Option<Vec<String>> {
    const KNOWN: [&str; 5] = ["issue", "issuewild", "iodef", "issuemail", "issuevmc"];
    if records.iter().any(|record| record.issuer_critical && !KNOWN.contains(&&*record.tag.to_ascii_lowercase())) {
        return Some(Vec::new());
    }
    let tagged = |tag: &'static str| records.iter().filter(move |record| record.tag.eq_ignore_ascii_case(tag));
    let tag = if is_wildcard && tagged("issuewild").next().is_some() { "issuewild" } else { "issue" };
    tagged(tag).next()?;
    let issuer =
        |record: &CAA| Some(String::from_utf8_lossy(&record.value).split(';').next()?.trim().to_ascii_lowercase());
    Some(tagged(tag).filter_map(issuer).filter(|issuer| !issuer.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_has_caa_records_of_its_own_where_there_are_any() {
        let name = |text| Name::from_ascii(text).ok();
        let (plain, none) =
            (CAA::new_issue(false, name("CA.example"), Vec::new()), CAA::new_issuewild(false, None, Vec::new()));
        let both = [plain.clone(), none.clone()];
        assert_eq!(issuers(&both, false), Some(vec!["ca.example".to_owned()]));
        assert_eq!(issuers(&both, true), Some(Vec::new()));
        assert_eq!(issuers(&[plain], true), Some(vec!["ca.example".to_owned()]));
        assert_eq!(issuers(&[none], false), None);
    }
}
