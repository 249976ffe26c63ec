//! Sends one notice: to a webhook, signed as Standard Webhooks has it, to Slack, or by e-mail.

use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lettre::message::header::ContentType;
use lettre::transport::smtp::client::{Tls, TlsParameters};
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde_json::json;
use tokio::time::timeout;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{AlertChannel, Event, Hidden};

use super::FIRED;
use super::channels::rule_of;
use crate::acme::http::Fallible;
use crate::lead::Leader;
use crate::{now_ms, outbound};

const PATIENCE: Duration = Duration::from_secs(15);

struct Notice<'a> {
    /// The same in each try, so that a receiver can tell one that it has had.
    id: String,
    cluster: String,
    rule: &'a str,
    event: &'a Event,
}

pub(super) fn port(url: &Url) -> u16 {
    url.port_or_known_default().unwrap_or(if url.scheme() == "smtps" { 465 } else { 25 })
}

pub(super) fn signing_key(secret: &str) -> Option<hmac::Key> {
    let bytes = STANDARD.decode(secret.strip_prefix("whsec_")?).ok().filter(|bytes| bytes.len() >= 24)?;
    Some(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

impl Leader {
    /// The error names no URL, which may be a secret.
    pub(super) async fn deliver_notice(&self, channel: &Key, event: &Event) -> Result<(), String> {
        let state = self.state();
        let Ok(Some(Kind::AlertChannel(channel))) = self.open(&state, channel) else {
            return Err("there is no such channel: `zctl alerts` lists them".to_owned());
        };
        let (rule, cluster) = (rule_of(event).unwrap_or_default().1, state.cluster_name());
        let notice = Notice { id: format!("{cluster}-{}", event.correlation_id), cluster, rule, event };
        let sent = async {
            let (url, fenced) = (Url::parse(Hidden::text(&channel.url))?, channel.fenced.then_some(&*channel.project));
            let addresses = outbound::resolve(&self.control, &channel.host, port(&url), fenced).await?;
            if channel.kind == "email" {
                notice.mail(&channel, &url, &addresses).await
            } else {
                notice.post(&channel, url, &addresses).await
            }
        };
        timeout(PATIENCE, sent)
            .await
            .map_err(|_| "it did not answer in time")?
            .map_err(|error| outbound::root_cause(&*error))
    }
}

impl Notice<'_> {
    fn status(&self) -> &'static str {
        if self.event.r#type == FIRED { "firing" } else { "resolved" }
    }

    fn title(&self) -> String {
        format!("[{}] {}: {}", self.status().to_uppercase(), self.rule, self.event.subject)
            .replace(char::is_control, " ")
    }

    fn text(&self) -> String {
        let past = if self.event.r#type == FIRED { "" } else { "It was: " };
        format!("{}\n{past}{}\nCluster {}, at {}", self.title(), self.event.message, self.cluster, self.time())
    }

    fn time(&self) -> String {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(self.event.time_ms)).to_string()
    }

    async fn post(&self, channel: &AlertChannel, url: Url, addresses: &[SocketAddr]) -> Fallible<()> {
        let Event { r#type, subject, message, project, environment, .. } = self.event;
        let body = if channel.kind == "slack" {
            json!({ "text": self.text().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"), "mrkdwn": false })
        } else {
            let (cluster, rule, status) = (&self.cluster, self.rule, self.status());
            let data = json!({ "status": status, "rule": rule, "subject": subject, "message": message, "project": project, "environment": environment, "cluster": cluster });
            json!({ "type": r#type, "timestamp": self.time(), "data": data })
        };
        let client = outbound::client(&url, addresses)?;
        let (mut request, body) = (client.post(url).header("content-type", "application/json"), body.to_string());
        if let Some(key) = signing_key(Hidden::text(&channel.secret)) {
            let (id, time) = (&self.id, now_ms() / 1000);
            let signature = STANDARD.encode(hmac::sign(&key, format!("{id}.{time}.{body}").as_bytes()));
            request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", time)
                .header("webhook-signature", format!("v1,{signature}"));
        }
        match request.body(body).send().await.map_err(reqwest::Error::without_url)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the answer is {status}").into()),
        }
    }

    /// A password is sent only over TLS. Without one, TLS is used where the server offers it.
    async fn mail(&self, channel: &AlertChannel, url: &Url, addresses: &[SocketAddr]) -> Fallible<()> {
        let mut message =
            Message::builder().from(channel.from.parse()?).message_id(Some(format!("<{}@zarpa>", self.id)));
        for to in &channel.to {
            message = message.to(to.parse()?);
        }
        let message = message.subject(self.title()).header(ContentType::TEXT_PLAIN).body(self.text() + "\n")?;
        let (mut sent, plain) =
            (Err("it has no address".into()), |text| percent_decode_str(text).decode_utf8_lossy().into_owned());
        for address in addresses {
            let tls = TlsParameters::new(channel.host.trim_matches(['[', ']']).to_owned())?;
            let mut transport =
                AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(address.ip().to_string()).port(address.port());
            transport = transport.tls(match url.password() {
                _ if url.scheme() == "smtps" => Tls::Wrapper(tls),
                Some(_) => Tls::Required(tls),
                None => Tls::Opportunistic(tls),
            });
            if let Some(password) = url.password() {
                transport = transport.credentials((plain(url.username()), plain(password)).into());
            }
            sent = transport.build().send(message.clone()).await.map(drop).map_err(Into::into);
            if sent.is_ok() {
                break;
            }
        }
        sent
    }
}
