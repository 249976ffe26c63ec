//! The parts of a policy that are both checked here and used by the edge.

use std::fmt;

use argon2::password_hash::PasswordVerifier;
use argon2::password_hash::phc::PasswordHash;
use http::HeaderName;
use regex::bytes::{Regex, RegexBuilder};

use crate::key::Key;
use crate::list::is_url;
use crate::v1::{Conditions, Policy};

/// Past these, one guess of a stranger's would take seconds, or much of the node's memory.
const MAX_BCRYPT_COST: u32 = 14;
const MAX_ARGON2_KIB: u32 = 256 << 10;
const MAX_ARGON2_PASSES: u32 = 16;
const MAX_PATTERN: usize = 256 << 10;

impl Policy {
    /// The keys that it sets, in the order in which they act, and whether each keeps some requests from an app.
    pub fn steps(&self) -> [(&'static str, bool, bool); 20] {
        [
            ("deny", !self.deny.is_empty(), true),
            ("allow", !self.allow.is_empty(), true),
            ("client_certs", !self.client_ca_pem.is_empty(), true),
            ("cors", self.cors.is_some(), false),
            ("maintenance", self.maintenance.is_some(), true),
            ("rate_limit", !self.rate_limits.is_empty(), true),
            ("max_requests", self.max_requests > 0, true),
            ("max_body", self.max_body > 0, true),
            ("basic_auth", self.basic_auth.is_some(), true),
            ("jwt", self.jwt.is_some(), true),
            ("forward_auth", self.forward_auth.is_some(), true),
            ("request_headers", !self.request_headers.is_empty(), true),
            ("mirror", self.mirror.is_some(), false),
            ("sticky", !self.sticky.is_empty(), false),
            ("hash", !self.hash.is_empty(), false),
            ("timeouts", self.timeouts.is_some(), false),
            ("error_pages", !self.error_pages.is_empty(), false),
            ("compress", !self.compress.is_empty(), false),
            ("hsts", self.hsts.is_some(), false),
            ("response_headers", !self.response_headers.is_empty(), false),
        ]
    }

    /// The first of its keys that another way to the app must not get round.
    pub fn guard(&self) -> Option<&'static str> {
        self.steps().into_iter().find(|(_, is_set, guards)| *is_set && *guards).map(|(key, ..)| key)
    }

    /// The first of its keys that needs to see requests, and so can't act on TCP or UDP.
    pub fn only_for_http(&self) -> Option<&'static str> {
        let is_plain = |by: &str| matches!(by, "" | "address" | "route");
        let fits = |key| match key {
            "rate_limit" => self.rate_limits.iter().all(|limit| is_plain(&limit.by)),
            "hash" => is_plain(&self.hash),
            _ => matches!(key, "deny" | "allow" | "max_requests" | "timeouts"),
        };
        self.steps().into_iter().find(|(key, is_set, _)| *is_set && !fits(key)).map(|(key, ..)| key)
    }

    /// The apps that it sends requests of its own to, each with the key that names it.
    pub fn apps(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let asked = self.forward_auth.iter().map(|it| ("forward_auth", it.app.as_str()));
        asked.chain(self.mirror.iter().map(|it| ("mirror", it.app.as_str())))
    }

    pub fn needs(&self, project: &str, environment: &str) -> Vec<Key> {
        let ranges = self.allow.iter().chain(&self.deny).filter(|it| is_url(it)).map(|url| Key::list(url, false));
        let keys = self.jwt.iter().filter(|it| is_url(&it.jwks)).map(|it| Key::list(&it.jwks, true));
        self.apps().map(|(_, app)| Key::app(project, environment, app)).chain(ranges).chain(keys).collect()
    }
}

impl Conditions {
    pub fn count(&self) -> usize {
        usize::from(!self.methods.is_empty()) + self.headers.len() + self.query.len() + self.cookies.len()
    }
}

/// This is part of a route's key, so it never changes.
impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"");
        f.write_str("when")?;
        if !self.methods.is_empty() {
            write!(f, " {}", self.methods.join("|"))?;
        }
        for (kind, pairs) in [("header", &self.headers), ("query", &self.query), ("cookie", &self.cookies)] {
            pairs.iter().try_for_each(|(name, value)| write!(f, " {kind}:{name}=\"{}\"", quoted(value)))?;
        }
        Ok(())
    }
}

/// What tells requests apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// Nothing does.
    Route,
    Address,
    Path,
    Header(String),
    Cookie(String),
    Query(String),
}

impl Selector {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
            ("route", "") => Ok(Self::Route),
            ("address" | "ip", "") => Ok(Self::Address),
            ("path", "") => Ok(Self::Path),
            ("header", name) if is_token(name) => Ok(Self::Header(name.to_ascii_lowercase())),
            ("cookie", name) if is_token(name) => Ok(Self::Cookie(name.to_owned())),
            ("query", name) if is_parameter(name) => Ok(Self::Query(name.to_owned())),
            _ => Err(format!("{text:?} is none of address, route, path, header:NAME, cookie:NAME and query:NAME")),
        }
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        match selector {
            Selector::Route => "route".to_owned(),
            Selector::Address => "address".to_owned(),
            Selector::Path => "path".to_owned(),
            Selector::Header(name) => format!("header:{name}"),
            Selector::Cookie(name) => format!("cookie:{name}"),
            Selector::Query(name) => format!("query:{name}"),
        }
    }
}

/// As the name of a header, a cookie or a method must be.
pub(crate) fn is_token(name: &str) -> bool {
    HeaderName::try_from(name).is_ok()
}

pub(crate) fn is_parameter(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic() && !b"=&#\"".contains(&byte))
}

/// Says why it can't be used, without repeating it: it may be a password.
pub(crate) fn check_hash(hash: &str) -> Result<(), &'static str> {
    let is_affordable = if let Ok(parts) = hash.parse::<bcrypt::HashParts>() {
        (4..=MAX_BCRYPT_COST).contains(&parts.get_cost())
    } else {
        let parsed = PasswordHash::new(hash).ok().filter(|it| hash.starts_with("$argon2") && it.hash.is_some());
        let costs = parsed.and_then(|it| argon2::Params::try_from(&it).ok());
        let costs = costs.ok_or("is not a bcrypt or argon2 hash: make one with `htpasswd -nB NAME`")?;
        costs.m_cost() <= MAX_ARGON2_KIB && costs.t_cost() <= MAX_ARGON2_PASSES
    };
    is_affordable.then_some(()).ok_or("is too costly: bcrypt goes up to cost 14, and argon2 to 256 MiB and 16 passes")
}

/// It takes long, by design.
pub fn is_password(password: &[u8], hash: &str) -> bool {
    bcrypt::verify(password, hash).unwrap_or_else(|_| argon2::Argon2::default().verify_password(password, hash).is_ok())
}

/// It matches in linear time.
pub fn pattern(text: &str) -> Result<Regex, String> {
    RegexBuilder::new(text).unicode(false).size_limit(MAX_PATTERN).build().map_err(|error| {
        format!("{text:?} is not a regular expression: {}", error.to_string().lines().last().unwrap_or_default())
    })
}
