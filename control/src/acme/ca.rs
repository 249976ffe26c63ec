//! A CA's ACME interface. Only this file uses rustls-acme, and it adds what that lacks: time limits,
//! pacing, another try after a rejected nonce, and renewal information.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use futures_util::TryFutureExt;
use http::header::{LOCATION, RETRY_AFTER};
use parking_lot::Mutex;
use rustls::{ClientConfig, RootCertStore};
use rustls_acme::acme::{Account, AcmeError, AuthStatus, Challenge, ChallengeType, Directory, OrderStatus, Problem};
pub(crate) use rustls_acme::acme::{
    LETS_ENCRYPT_PRODUCTION_DIRECTORY as LETS_ENCRYPT, LETS_ENCRYPT_STAGING_DIRECTORY as LETS_ENCRYPT_STAGING,
};
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::time::{Instant, sleep_until, timeout};
use zarpa_proto::certificate;
use zarpa_proto::v1::{Authority, Hidden, Method};

use super::binding;
use super::http::{self as web, Fallible};

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_NONCES: usize = 30;
const DIRECTORY_LASTS: Duration = Duration::from_secs(3600);
/// Each request fetches a nonce, and Let's Encrypt gives an address 20 of those a second.
const LETS_ENCRYPT_PACE: Duration = Duration::from_millis(100);
const MAX_DETAIL: usize = 400;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum CaError {
    /// Nothing was learnt about the request, which may be made again.
    #[error("{0}")]
    Unavailable(String),
    /// `kind` is the last part of an error type of RFC 8555, such as `rateLimited`.
    #[error("{detail}")]
    Refused { kind: String, detail: String },
}

pub(crate) struct Ca {
    /// With its secret in the clear.
    pub(crate) settings: Authority,
    tls: Arc<ClientConfig>,
    directory: Mutex<Option<(Arc<Value>, Instant)>>,
    next_request: Mutex<Instant>,
}

/// When a CA would like a certificate renewed, in milliseconds since 1970.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window(pub(crate) u64, pub(crate) u64);

/// An account with a CA.
pub(crate) struct Session<'a> {
    ca: &'a Ca,
    account: Account,
}

pub(crate) enum Progress {
    /// With the URL of its one authorisation.
    Unproven(String),
    /// With the URL to send the signing request to.
    Proven(String),
    Signing,
    /// With the URL of the certificate.
    Signed(String),
    /// With the authorisation, which knows why, and the order's own word.
    Failed(String, Option<String>),
}

pub(crate) enum Validation {
    /// The challenge of the method that was asked for, if the CA offers it.
    Pending(Option<Proof>),
    Valid,
    Invalid(String),
}

pub(crate) struct Proof {
    pub(crate) url: String,
    pub(crate) key_authorization: String,
}

/// PKCS#8, in base64url.
pub(crate) fn new_account_key() -> String {
    BASE64.encode(Account::generate_key_pair())
}

impl Proof {
    /// What DNS-01 wants in a TXT record.
    pub(crate) fn digest(&self) -> String {
        BASE64.encode(certificate::sha256(self.key_authorization.as_bytes()))
    }
}

impl Ca {
    pub(crate) fn new(settings: Authority) -> Fallible<Self> {
        let roots = if settings.root_pem.is_empty() {
            let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() };
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots
        } else {
            certificate::roots(&settings.root_pem)?
        };
        Ok(Self {
            settings,
            tls: web::trusting(roots)?,
            directory: Mutex::default(),
            next_request: Instant::now().into(),
        })
    }

    /// The host of its directory.
    pub(crate) fn name(&self) -> String {
        let url = self.settings.directory.parse::<http::Uri>().unwrap_or_default();
        url.host().unwrap_or_default().to_owned()
    }

    /// Whether one of these names, from CAA records, means this CA.
    pub(crate) async fn is_among(&self, issuers: &[String]) -> Result<bool, CaError> {
        let host = format!(".{}", self.name());
        let is_known =
            |issuer: &String| self.settings.caa_names.contains(issuer) || host.ends_with(&format!(".{issuer}"));
        if issuers.is_empty() || issuers.iter().any(is_known) {
            return Ok(!issuers.is_empty());
        }
        let directory = self.directory().await?;
        let names = directory["meta"]["caaIdentities"].as_array().into_iter().flatten();
        Ok(names.filter_map(Value::as_str).any(|name| issuers.contains(&name.to_ascii_lowercase())))
    }

    /// Its advice on a certificate (RFC 9773), and when to ask again. `None` if it gives none.
    pub(crate) async fn advice(&self, renewal_id: &str) -> Result<Option<(Window, Option<Duration>)>, CaError> {
        let Some(url) = self.directory().await?["renewalInfo"]
            .as_str()
            .map(|url| format!("{}/{renewal_id}", url.trim_end_matches('/')))
        else {
            return Ok(None);
        };
        let (head, document) = self.request(|| self.fetch(&url, None)).await?;
        let time = |end: &str| OffsetDateTime::parse(document["suggestedWindow"][end].as_str()?, &Rfc3339).ok();
        let ms = |end| u64::try_from(time(end)?.unix_timestamp_nanos() / 1_000_000).ok();
        let window = ms("start").zip(ms("end")).filter(|(start, end)| start < end);
        let (start, end) = window.ok_or_else(|| unavailable("its renewal window is malformed"))?;
        let again = head.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()).map(Duration::from_secs);
        Ok(Some((Window(start, end), again)))
    }

    /// Returns the account's URL. With a key that it knows, a CA gives that of the account it has.
    pub(crate) async fn register(&self, key: &str, email: &str) -> Result<String, CaError> {
        let Session { account, .. } = self.session(key, "").await?;
        let (contact, Authority { eab_id, eab_key, .. }) = (format!("mailto:{email}"), &self.settings);
        if eab_id.is_empty() {
            let (key, contacts) = (BASE64.decode(key).map_err(unavailable)?, [contact]);
            let create =
                || Account::create_with_keypair(&self.tls, account.directory.clone(), &contacts, &key).err_into();
            return Ok(self.request(create).await?.kid);
        }
        let (url, mac_key) =
            (&account.directory.new_account, BASE64.decode(Hidden::text(eab_key)).map_err(unavailable)?);
        let create = || async {
            let nonce = account.directory.nonce(&self.tls).await?;
            let body = binding::new_account(&account.key_pair, url, &nonce, &contact, (eab_id, &mac_key))
                .map_err(unavailable)?;
            self.fetch(url, Some(body)).await
        };
        let (head, _) = self.request(create).await?;
        head.get(LOCATION)
            .and_then(|url| Some(url.to_str().ok()?.to_owned()))
            .ok_or_else(|| unavailable("it named no account"))
    }

    pub(crate) async fn session(&self, key: &str, url: &str) -> Result<Session<'_>, CaError> {
        let directory = serde_json::from_value::<Directory>(Value::clone(&*self.directory().await?));
        let directory = directory.map_err(|_| unavailable("its URL is not that of an ACME directory"))?;
        let key = BASE64.decode(key).map_err(unavailable)?;
        let key_pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key).map_err(unavailable)?;
        Ok(Session { ca: self, account: Account { key_pair, directory, kid: url.to_owned() } })
    }

    pub(crate) async fn directory(&self) -> Result<Arc<Value>, CaError> {
        if let Some((directory, _)) = self.directory.lock().clone().filter(|(_, read)| read.elapsed() < DIRECTORY_LASTS)
        {
            return Ok(directory);
        }
        let (_, document) = self.request(|| self.fetch(&self.settings.directory, None)).await.map_err(unavailable)?;
        Ok(self.directory.lock().insert((Arc::new(document), Instant::now())).0.clone())
    }

    async fn fetch(&self, url: &str, signed: Option<String>) -> Result<(http::HeaderMap, Value), CaError> {
        let (head, body) = web::fetch(&self.tls, url, signed).await.map_err(unavailable)?.into_parts();
        if !head.status.is_success() {
            return Err(CaError::of_answer(head.status.as_u16(), &String::from_utf8_lossy(&body)));
        }
        Ok((head.headers, serde_json::from_slice(&body).map_err(|_| unavailable("its answer is not JSON"))?))
    }

    async fn request<T, F: Future<Output = Result<T, CaError>>>(&self, make: impl Fn() -> F) -> Result<T, CaError> {
        for _ in 0..MAX_NONCES {
            if self.name().ends_with(".letsencrypt.org") {
                let turn = {
                    let mut next = self.next_request.lock();
                    *next = Instant::now().max(*next + LETS_ENCRYPT_PACE);
                    *next
                };
                sleep_until(turn).await;
            }
            match timeout(PATIENCE, make()).await.map_err(|_| unavailable("it did not answer in time"))? {
                Err(error) if error.is("badNonce") => {}
                answer => return answer,
            }
        }
        Err(unavailable("it rejects every nonce"))
    }
}

impl Session<'_> {
    /// Returns the order's URL.
    pub(crate) async fn order(&self, host: &str) -> Result<String, CaError> {
        Ok(self.call(|account, tls| account.new_order(tls, vec![host.to_owned()])).await?.0)
    }

    pub(crate) async fn progress(&self, url: &str) -> Result<Progress, CaError> {
        let order = self.call(|account, tls| account.order(tls, url)).await?;
        let authorization = order.authorizations.into_iter().next().unwrap_or_default();
        Ok(match order.status {
            OrderStatus::Pending => Progress::Unproven(authorization),
            OrderStatus::Ready => Progress::Proven(order.finalize),
            OrderStatus::Processing => Progress::Signing,
            OrderStatus::Valid { certificate } => Progress::Signed(certificate),
            OrderStatus::Invalid => Progress::Failed(authorization, order.error.map(detail)),
        })
    }

    pub(crate) async fn validation(&self, url: &str, method: Method) -> Result<Validation, CaError> {
        let authorization = self.call(|account, tls| account.auth(tls, url)).await?;
        let wanted = match method {
            Method::Unspecified | Method::TlsAlpn => ChallengeType::TlsAlpn01,
            Method::Http => ChallengeType::Http01,
            Method::Dns => ChallengeType::Dns01,
        };
        let mut challenges = authorization.challenges.into_iter();
        Ok(match authorization.status {
            AuthStatus::Valid => Validation::Valid,
            AuthStatus::Pending => Validation::Pending(challenges.find(|it| it.typ == wanted).and_then(|challenge| {
                // The library gives the key authorisation for this one type, but it is the same for all.
                let challenges = [Challenge { typ: ChallengeType::Http01, ..challenge }];
                let (challenge, key_authorization) = self.account.http_01(&challenges).ok()?;
                Some(Proof { url: challenge.url.clone(), key_authorization })
            })),
            _ => Validation::Invalid(
                challenges.find_map(|it| it.error).map_or_else(|| "the authorisation has lapsed".to_owned(), detail),
            ),
        })
    }

    /// An earlier leader may have asked already, which some CAs call malformed.
    pub(crate) async fn validate(&self, proof: &Proof) -> Result<(), CaError> {
        let asked = self.call(|account, tls| account.challenge(tls, &proof.url)).await;
        asked.or_else(|error| if error.is("malformed") { Ok(()) } else { Err(error) })
    }

    /// Likewise, it may have been done already.
    pub(crate) async fn finalize(&self, url: &str, request: &[u8]) -> Result<(), CaError> {
        let sent = self.call(|account, tls| account.finalize(tls, url, request)).await.map(drop);
        sent.or_else(|error| if error.is("orderNotReady") { Ok(()) } else { Err(error) })
    }

    /// The chain, in PEM.
    pub(crate) async fn download(&self, url: &str) -> Result<String, CaError> {
        self.call(|account, tls| account.certificate(tls, url)).await
    }

    async fn call<'s, T, F: Future<Output = Result<T, AcmeError>>>(
        &'s self,
        make: impl Fn(&'s Account, &'s Arc<ClientConfig>) -> F,
    ) -> Result<T, CaError> {
        self.ca.request(|| make(&self.account, &self.ca.tls).err_into()).await
    }
}

impl CaError {
    pub(crate) fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { kind, .. } if kind == wanted)
    }

    /// The library drops `Retry-After`, but Let's Encrypt also writes the time into its message.
    pub(crate) fn retry_at_ms(&self) -> Option<u64> {
        let text = self.to_string();
        let time = text.get(text.to_ascii_lowercase().find("retry after ")? + "retry after ".len()..)?.get(..19)?;
        Some(humantime::parse_rfc3339_weak(time).ok()?.duration_since(UNIX_EPOCH).ok()?.as_millis() as u64)
    }

    fn of_answer(status: u16, body: &str) -> Self {
        let problem = serde_json::from_str::<Problem>(body).ok().filter(|problem| problem.typ.is_some());
        match (status, problem) {
            (400..500, Some(problem)) => {
                let kind =
                    problem.typ.as_deref().and_then(|kind| kind.rsplit(':').next()).unwrap_or_default().to_owned();
                Self::Refused { kind, detail: detail(problem) }
            }
            (404, None) => Self::Refused { kind: String::new(), detail: "it answered 404".to_owned() },
            (_, Some(problem)) => unavailable(format!("it answered {status}: {}", detail(problem))),
            (_, None) => unavailable(format!("it answered {status}")),
        }
    }
}

impl From<AcmeError> for CaError {
    /// The type of the library's HTTP error is private, so its status and body are read from its text.
    fn from(error: AcmeError) -> Self {
        let AcmeError::HttpRequest(cause) = &error else { return unavailable(error) };
        let text = cause.to_string();
        let answer = text.strip_prefix("non 2xx http status: ").and_then(|rest| rest.split_once(' '));
        match answer.and_then(|(status, quoted)| Some((status.parse().ok()?, quoted))) {
            Some((status, quoted)) => {
                Self::of_answer(status, &serde_json::from_str::<String>(quoted).unwrap_or_default())
            }
            None if text.contains("ConnectionRefused") => unavailable("it refused the connection"),
            None => unavailable(text),
        }
    }
}

fn unavailable(why: impl Display) -> CaError {
    CaError::Unavailable(why.to_string().chars().take(MAX_DETAIL).collect())
}

fn detail(problem: Problem) -> String {
    problem.detail.or(problem.typ).unwrap_or_default().chars().take(MAX_DETAIL).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_gives_its_time_in_either_spelling() {
        for time in ["retry after 1970-01-01 00:01:00 UTC: see", "Retry after 1970-01-01T00:01:00Z"] {
            let body = format!(r#"{{"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many, {time}"}}"#);
            let error = CaError::of_answer(429, &body);
            assert_eq!((error.is("rateLimited"), error.retry_at_ms()), (true, Some(60_000)));
        }
    }
}
