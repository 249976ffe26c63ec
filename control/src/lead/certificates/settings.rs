//! `acme set`: merges what is given into what is stored, and checks the result.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tonic::Status;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    Acme, Authority, Change, Cluster, DnsAccess, GetAcmeReply, Hidden, Outcome, Rate, SetAcmeRequest,
};
use zarpa_proto::{certificate, host};

use super::step::DEFAULT_KEEP_MS;
use crate::acme::{LETS_ENCRYPT, LETS_ENCRYPT_STAGING, parse_server, signer};
use crate::lead::change::refuse;
use crate::lead::{Leader, Order};
use crate::pki::Seal;
use crate::state::State;

/// Those of Let's Encrypt.
const ORDERS: Rate = Rate { count: 300, period_ms: 3 * 3_600_000 };
const FAILURES: Rate = Rate { count: 5, period_ms: 3_600_000 };
const MAX_EMAIL: usize = 254;

pub(crate) fn show_acme(state: &State) -> GetAcmeReply {
    let settings = state.acme().cloned().and_then(|acme| {
        let mut object = Kind::Acme(acme);
        Seal::withhold(&mut object);
        if let Kind::Acme(acme) = object { Some(acme) } else { None }
    });
    let cluster = state.cluster().clone();
    GetAcmeReply { on: cluster.acme, settings, api_name: cluster.api_name, cluster_domain: cluster.domain }
}

impl Leader {
    pub(crate) async fn set_acme(self: &Arc<Self>, order: &Order, request: SetAcmeRequest) -> Result<Outcome, Status> {
        self.change(order, |transaction| {
            let state = transaction.state.clone();
            let merged = self.open_settings(&state).map_err(|status| status.message().to_owned()).and_then(|old| {
                let new =
                    if request.off { old.clone() } else { Some(merge(old.clone().unwrap_or_default(), &request)?) };
                let api_name =
                    request.api_name.as_deref().map_or_else(|| Ok(state.cluster().api_name.clone()), api_name)?;
                Ok((new.clone().filter(|_| new != old), new.is_some_and(|it| it.dns.is_some()), api_name))
            });
            let (changed, dns_access, api_name) = match merged {
                Ok(merged) => merged,
                Err(message) => return refuse(message),
            };
            let cluster = Cluster { acme: !request.off, dns_access, api_name, ..state.cluster().clone() };
            if changed.is_none() && cluster == *state.cluster() {
                return Ok(Vec::new());
            }
            if let Some(acme) = changed {
                transaction.put(Kind::Acme(Acme { changed_ms: transaction.now.max(acme.changed_ms + 1), ..acme }));
            }
            transaction.put(Kind::Cluster(cluster));
            transaction.record("settings.changed", "acme", if request.off { "off" } else { "on" });
            Ok(vec![Change::new("update", "setting", "acme")])
        })
        .await
    }
}

fn api_name(text: &str) -> Result<String, String> {
    let name = if text.is_empty() {
        return Ok(String::new());
    } else {
        host::parse_exact(text).map_err(|it| it.to_string())?
    };
    let is_public = host::is_certifiable(&name) && !host::is_private(&name);
    if is_public { Ok(name) } else { Err(format!("no CA certifies {name}, so it can't be the API's name")) }
}

/// Takes `given`, unless it is empty.
fn take<T: Default + PartialEq>(kept: &mut T, given: T) {
    if given != T::default() {
        *kept = given;
    }
}

fn merge(mut acme: Acme, request: &SetAcmeRequest) -> Result<Acme, String> {
    let given = request.settings.clone().unwrap_or_default();
    take(&mut acme.email, given.email.trim().to_owned());
    let (local, domain) = acme.email.rsplit_once('@').unwrap_or_default();
    let is_plain = |c: char| c.is_ascii_graphic() && !matches!(c, ',' | '?' | '%' | '@' | ':');
    if acme.email.is_empty() {
        return Err("a CA wants an address to write to: pass --email".to_owned());
    } else if local.is_empty()
        || !local.chars().all(is_plain)
        || acme.email.len() > MAX_EMAIL
        || host::parse_exact(domain).is_err()
    {
        return Err(format!("{:?} is not an e-mail address", acme.email));
    }

    acme.primary = Some(merge_authority(acme.primary, *given.primary.unwrap_or_default(), LETS_ENCRYPT)?);
    acme.fallback.take_if(|_| request.no_fallback);
    if let Some(fallback) = given.fallback {
        acme.fallback = Some(merge_authority(acme.fallback, *fallback, "")?);
    }
    if acme
        .primary
        .as_ref()
        .zip(acme.fallback.as_ref())
        .is_some_and(|(first, second)| first.directory == second.directory)
    {
        return Err("the fallback CA is the same as the first: pass another --directory, or --no-fallback".to_owned());
    }

    if request.no_resolvers {
        acme.resolvers.clear();
    }
    let resolver = |text: &String| {
        parse_server(text).map(|it| it.to_string()).ok_or_else(|| format!("resolver {text:?} is not IP or IP:PORT"))
    };
    take(&mut acme.resolvers, given.resolvers.iter().map(resolver).collect::<Result<_, _>>()?);
    acme.dns.take_if(|_| request.no_dns);
    if let Some(dns) = given.dns {
        acme.dns = Some(merge_dns(*acme.dns.unwrap_or_default(), *dns)?.into());
    }
    acme.keep_ms = [given.keep_ms, acme.keep_ms]
        .into_iter()
        .find(|ms| *ms > 0)
        .unwrap_or(DEFAULT_KEEP_MS)
        .min(MAX_DURATION.as_millis() as u64);
    Ok(acme)
}

fn merge_authority(kept: Option<Box<Authority>>, given: Authority, default: &str) -> Result<Box<Authority>, String> {
    let directory = match given.directory.trim() {
        "" => kept.as_ref().map_or(default, |ca| &ca.directory),
        "letsencrypt" => LETS_ENCRYPT,
        "staging" => LETS_ENCRYPT_STAGING,
        url => url,
    }
    .to_owned();
    if !directory.parse::<http::Uri>().is_ok_and(|url| url.scheme_str() == Some("https") && url.host().is_some()) {
        return Err(format!("directory {directory:?} is not an https URL, \"letsencrypt\" or \"staging\""));
    }
    let new = || {
        Authority {
            directory: directory.clone(),
            orders: Some(ORDERS),
            failures: Some(FAILURES),
            ..Authority::default()
        }
        .into()
    };
    let mut ca = kept.filter(|ca| ca.directory == directory).unwrap_or_else(new);
    take(&mut ca.root_pem, given.root_pem);
    if !ca.root_pem.is_empty() {
        certificate::roots(&ca.root_pem).map_err(|error| format!("the root {error}"))?;
        ca.root_pem = certificate::blocks(&ca.root_pem, "CERTIFICATE");
    }
    take(&mut ca.eab_id, given.eab_id.trim().to_owned());
    // CAs hand the key out in either alphabet, padded or not.
    let key = Hidden::text(&given.eab_key).trim().trim_end_matches('=').replace('+', "-").replace('/', "_");
    if !key.is_empty() {
        URL_SAFE_NO_PAD.decode(&key).map_err(|_| "the key for external account binding is not in base64")?;
        ca.eab_key = Hidden::of(key);
    }
    if ca.eab_id.is_empty() != ca.eab_key.is_none() {
        return Err("external account binding takes both --eab-id and --eab-key".to_owned());
    }
    take(&mut ca.caa_names, names(&given.caa_names)?);
    for (kept, given) in [(&mut ca.orders, given.orders), (&mut ca.failures, given.failures)] {
        if given.is_some_and(|rate| rate.count == 0 || !(1..=MAX_DURATION.as_millis() as u64).contains(&rate.period_ms))
        {
            return Err("a rate is a count above zero and a period, as in 300/3h".to_owned());
        }
        take(kept, given);
    }
    Ok(ca)
}

fn merge_dns(mut kept: DnsAccess, given: DnsAccess) -> Result<DnsAccess, String> {
    take(&mut kept.zones, names(&given.zones)?);
    match (given.hook.as_str(), given.server.trim()) {
        ("", "") => {}
        (hook, "") if hook.starts_with('/') => {
            kept = DnsAccess { hook: hook.to_owned(), zones: kept.zones, ..DnsAccess::default() }
        }
        (_, "") => return Err("the DNS hook is an absolute path, which every control node must have".to_owned()),
        ("", server) => {
            let (name, port) = host::split_port(server);
            let by_name = || host::parse_exact(name).map(|name| name + if port.is_empty() { ":53" } else { port });
            kept.server =
                parse_server(server).map_or_else(by_name, |it| Ok(it.to_string())).map_err(|it| it.to_string())?;
            kept.hook.clear();
        }
        _ => return Err("records are written either at --dns-server or by --dns-hook".to_owned()),
    }
    if !kept.hook.is_empty() {
        return Ok(kept);
    }
    if !given.tsig_name.is_empty() {
        kept.tsig_algorithm = if given.tsig_algorithm.is_empty() {
            "hmac-sha256".into()
        } else {
            given.tsig_algorithm.to_ascii_lowercase()
        };
        (kept.tsig_name, kept.tsig_secret) = (given.tsig_name, Hidden::of(Hidden::text(&given.tsig_secret).trim()));
    }
    if kept.server.is_empty() || kept.zones.is_empty() || kept.tsig_name.is_empty() {
        return Err("DNS updates take all of --dns-server, --dns-zone and --tsig".to_owned());
    }
    signer(&kept).map_err(|why| format!("the TSIG key is not valid: {why}"))?;
    Ok(kept)
}

fn names(texts: &[String]) -> Result<Vec<String>, String> {
    texts.iter().map(|text| host::parse_exact(text).map_err(|error| error.to_string())).collect()
}
