//! What the first certificate of a chain says: its names, its dates and its issuer.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use x509_parser::extensions::{GeneralName, ParsedExtension};

use crate::certificate::{self, CertificateError};
use crate::host::{self, HostPattern};

const NAMES_SHOWN: usize = 5;

#[derive(Clone, Debug)]
pub struct Leaf {
    /// Spelled as routes spell hosts.
    pub names: Vec<String>,
    pub not_before_ms: u64,
    pub not_after_ms: u64,
    pub issuer: String,
    /// What its CA knows it by, when asked about renewal (RFC 9773).
    pub renewal_id: Option<String>,
}

impl Leaf {
    pub fn from_pem(chain_pem: &str) -> Result<Self, CertificateError> {
        Self::parse(&certificate::chain(chain_pem)?[0])
    }

    pub fn parse(der: &[u8]) -> Result<Self, CertificateError> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).map_err(|_| CertificateError::Malformed)?;
        let spelled = |name: &str| HostPattern::parse(name).ok().map(String::from);
        let name = |name: &GeneralName<'_>| match name {
            GeneralName::DNSName(name) => spelled(name),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
                v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok().map(host::from_ip)
            }
            _ => None,
        };
        // Browsers look at the alternative names alone, but curl and others fall back to the common name.
        let names = match parsed.subject_alternative_name().map_err(|_| CertificateError::Malformed)? {
            Some(names) => names.value.general_names.iter().filter_map(name).collect(),
            None => parsed.subject().iter_common_name().filter_map(|name| spelled(name.as_str().ok()?)).collect(),
        };
        let issuer = parsed.issuer().iter_organization().take(1).chain(parsed.issuer().iter_common_name().take(1));
        let authority_key = parsed.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(authority) => Some(authority.key_identifier.as_ref()?.0),
            _ => None,
        });
        let ms = |seconds: i64| seconds.max(0).cast_unsigned() * 1000;
        Ok(Self {
            names,
            not_before_ms: ms(parsed.validity().not_before.timestamp()),
            not_after_ms: ms(parsed.validity().not_after.timestamp()),
            issuer: issuer.filter_map(|part| part.as_str().ok()).collect::<Vec<_>>().join(" "),
            renewal_id: authority_key
                .map(|key| [key, parsed.raw_serial()].map(|it| URL_SAFE_NO_PAD.encode(it)).join(".")),
        })
    }

    /// Why it is no certificate for a route's host. Any will do for the catch-all.
    pub fn wrong_name(&self, host: &str) -> Option<String> {
        let wildcard = host::wildcard_over(host);
        if host == "*" || self.names.iter().any(|name| name == host || Some(name) == wildcard.as_ref()) {
            return None;
        }
        let names = match &self.names[..] {
            [] => "no host".to_owned(),
            names if names.len() > NAMES_SHOWN => format!("{} and others", names[..NAMES_SHOWN].join(", ")),
            names => names.join(", "),
        };
        Some(format!("the certificate is for {names}, not for {host}"))
    }

    pub fn wrong_dates(&self, now_ms: u64) -> Option<String> {
        let date = |ms| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(ms));
        if now_ms > self.not_after_ms {
            Some(format!("the certificate expired at {}", date(self.not_after_ms)))
        } else {
            (now_ms < self.not_before_ms)
                .then(|| format!("the certificate is not valid until {}", date(self.not_before_ms)))
        }
    }
}
