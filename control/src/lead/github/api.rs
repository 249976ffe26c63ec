//! The calls to GitHub: for an App's token, and to set a commit's status.

use std::time::Duration;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use reqwest::{Method, Url};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use zarpa_proto::v1::{Event, Hidden, Repository, Track};

use crate::access::Place;
use crate::acme::http::Fallible;
use crate::lead::{Cause, Leader};
use crate::{now_ms, outbound};

const PATIENCE: Duration = Duration::from_secs(15);
const MAX_ANSWER: usize = 1 << 20;
const MAX_DESCRIPTION: usize = 140;
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

pub(super) fn app_key(pem: &str) -> Result<RsaKeyPair, String> {
    let key = match PrivateKeyDer::from_pem_slice(pem.as_bytes()) {
        Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
        Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
        _ => None,
    };
    key.ok_or_else(|| "a GitHub App needs its private key, as the PEM file that GitHub gave out".to_owned())
}

/// The JWT by which an App shows who it is. It is dated a minute back, as clocks differ.
fn app_proof(id: &str, pem: &str) -> Result<String, String> {
    let (key, now, part) = (app_key(pem)?, now_ms() / 1000, |it: Value| URL_SAFE_NO_PAD.encode(it.to_string()));
    let text = format!(
        "{}.{}",
        part(json!({ "alg": "RS256", "typ": "JWT" })),
        part(json!({ "iat": now - 60, "exp": now + 300, "iss": id }))
    );
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), text.as_bytes(), &mut signature)
        .map_err(|error| error.to_string())?;
    Ok(format!("{text}.{}", URL_SAFE_NO_PAD.encode(signature)))
}

impl Leader {
    /// A POST if there is a body.
    async fn call_github(
        &self,
        repository: &Repository,
        path: &str,
        token: &str,
        body: Option<Value>,
    ) -> Result<Value, String> {
        let call = async {
            let url = Url::parse(&format!("{}{path}", repository.api_url))?;
            let addresses =
                outbound::locate(&self.control, &url, (!repository.unfenced).then_some(&repository.project)).await?;
            let method = if body.is_some() { Method::POST } else { Method::GET };
            let request = outbound::client(&url, &addresses)?.request(method, url).bearer_auth(token);
            let request =
                request.header("accept", "application/vnd.github+json").header("x-github-api-version", "2022-11-28");
            let request = body
                .into_iter()
                .fold(request, |it, body| it.header("content-type", "application/json").body(body.to_string()));
            let (mut response, mut answer) = (request.send().await?, Vec::new());
            while let Some(piece) = response.chunk().await?.filter(|_| answer.len() < MAX_ANSWER) {
                answer.extend_from_slice(&piece);
            }
            if !response.status().is_success() {
                let said = serde_json::from_slice::<Value>(&answer).unwrap_or_default();
                let said = said["message"]
                    .as_str()
                    .map(|it| format!(": {:?}", &it[..it.floor_char_boundary(MAX_DESCRIPTION)]));
                return Err(format!("the answer is {}{}", response.status(), said.unwrap_or_default()).into());
            }
            Fallible::Ok(serde_json::from_slice(&answer)?)
        };
        let answer = timeout(PATIENCE, call).await.unwrap_or_else(|_| Err("it did not answer in time".into()));
        answer.map_err(|error| format!("{}{path}: {}", repository.api_url, outbound::root_cause(&*error)))
    }

    /// `None` if the repository has no credential. An App's is good for this repository alone, and for an hour.
    pub(in crate::lead) async fn github_token(&self, repository: &Repository) -> Result<Option<String>, String> {
        let opened = self.open_repository(repository).map_err(|status| status.message().to_owned())?;
        let credential = Hidden::text(&opened.credential);
        if credential.is_empty() || repository.app_id.is_empty() {
            return Ok(Some(credential.to_owned()).filter(|it| !it.is_empty()));
        }
        let (proof, name) = (app_proof(&repository.app_id, credential)?, &repository.name);
        let installation = self.call_github(repository, &format!("/repos/{name}/installation"), &proof, None).await?;
        let path = format!(
            "/app/installations/{}/access_tokens",
            installation["id"].as_u64().ok_or("GitHub has named no installation")?
        );
        let scope = json!({ "repositories": [name.rsplit('/').next()], "permissions": { "contents": "read", "statuses": "write" } });
        let granted = self.call_github(repository, &path, &proof, Some(scope)).await?;
        let token = granted["token"].as_str().filter(|it| it.bytes().all(|byte| byte.is_ascii_graphic()));
        Ok(Some(token.ok_or("GitHub has given no token")?.to_owned()))
    }

    /// Sets the status of the track's commit. A failure is an event, and holds no deploy up.
    pub(super) async fn report_to_github(
        &self,
        repository: &Repository,
        track: &Track,
        state: &str,
        description: &str,
    ) {
        let context =
            format!("zarpa/{}/{}", track.project, if track.pull > 0 { "preview" } else { &track.environment });
        // GitHub refuses a character that takes four bytes.
        let description: String = description.chars().filter(|it| it.len_utf8() < 4).take(MAX_DESCRIPTION).collect();
        let url = Some(&track.url).filter(|url| !url.is_empty() && state == "success");
        let status = json!({ "state": state, "description": description, "context": context, "target_url": url });
        let post = async || {
            let Some(token) = self.github_token(repository).await? else { return Ok(()) };
            let path = format!("/repos/{}/statuses/{}", repository.name, track.commit);
            self.call_github(repository, &path, &token, Some(status.clone())).await.map(drop)
        };
        let mut message = String::new();
        for pause in &PAUSES[..if state == "pending" { 1 } else { PAUSES.len() }] {
            sleep(*pause).await;
            let Err(why) = post().await else { return };
            message = why;
        }
        let cause = Cause { place: Place::new(&track.project, &track.environment), ..self.own_cause() };
        self.note(
            cause,
            Event { r#type: "github.unreported".into(), subject: repository.name.clone(), message, ..Event::default() },
        );
    }
}
