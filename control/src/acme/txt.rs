//! Writes and removes one TXT record for DNS-01, leaving any others under its name alone.

use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hickory_proto::op::{Message, ResponseCode, update_message};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::rdata::tsig::TsigAlgorithm;
use hickory_proto::rr::{Name, RData, RecordSet, RecordType, TSigner};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{DnsAccess, Hidden};

use super::http::Fallible;

const TTL: u32 = 60;
/// The difference between clocks that a signature allows for, in seconds.
const FUDGE: u16 = 300;
const UPDATE_PATIENCE: Duration = Duration::from_secs(10);
const HOOK_PATIENCE: Duration = Duration::from_secs(120);
const MAX_COMPLAINT: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edit {
    Present,
    CleanUp,
}

pub(crate) struct TxtWriter {
    /// With its secret in the clear.
    access: DnsAccess,
    /// A hook that reads a name's records and writes them back must not run beside itself.
    hook_turn: Mutex<()>,
}

pub(crate) fn signer(access: &DnsAccess) -> Fallible<TSigner> {
    let secret = BASE64.decode(Hidden::text(&access.tsig_secret)).ok().filter(|secret| !secret.is_empty());
    let algorithm = TsigAlgorithm::from_name(Name::from_ascii(&access.tsig_algorithm)?);
    let signer = TSigner::new(
        secret.ok_or("its secret is not in base64")?,
        algorithm,
        Name::from_ascii(&access.tsig_name)?,
        FUDGE,
    );
    Ok(signer.map_err(|_| "its algorithm is not hmac-sha256, hmac-sha384 or hmac-sha512")?)
}

impl TxtWriter {
    pub(crate) fn new(access: DnsAccess) -> Self {
        Self { access, hook_turn: Mutex::default() }
    }

    /// The most particular of its zones that holds `name`.
    pub(crate) fn zone_of(&self, name: &str) -> Option<&str> {
        let holds = |zone: &&String| format!(".{name}").ends_with(&format!(".{zone}"));
        self.access.zones.iter().filter(holds).max_by_key(|zone| zone.len()).map(String::as_str)
    }

    /// A hook may be given no zones, and is then tried for any wildcard.
    pub(crate) fn has_zones(&self) -> bool {
        !self.access.zones.is_empty()
    }

    pub(crate) async fn edit(&self, edit: Edit, name: &str, value: &str) -> Result<(), String> {
        let DnsAccess { hook, server, .. } = &self.access;
        let (who, done) = if hook.is_empty() {
            (format!("the DNS server {server}"), timeout(UPDATE_PATIENCE, self.update(edit, name, value)).await)
        } else {
            let _turn = self.hook_turn.lock().await;
            (format!("the DNS hook {hook}"), timeout(HOOK_PATIENCE, self.run_hook(edit, name, value)).await)
        };
        done.unwrap_or_else(|_| Err("it took too long".into()))
            .map_err(|why| format!("{who} did not change {name}: {why}"))
    }

    /// RFC 2136, over TCP.
    async fn update(&self, edit: Edit, name: &str, value: &str) -> Fallible<()> {
        let zone = Name::from_ascii(format!("{}.", self.zone_of(name).ok_or("it is in none of the zones")?))?;
        let mut records = RecordSet::with_ttl(Name::from_ascii(format!("{name}."))?, RecordType::TXT, TTL);
        records.add_rdata(RData::TXT(TXT::try_new(std::iter::once(value.as_bytes()))?));
        if !zone.zone_of(records.name()) {
            return Err("it is in none of the zones".into());
        }
        let mut message = match edit {
            Edit::Present => update_message::append(records, zone, false, false),
            Edit::CleanUp => update_message::delete_by_rdata(records, zone, false),
        };
        let verifier = message.finalize(&signer(&self.access)?, now_ms() / 1000)?;
        let (bytes, mut stream) = (message.to_vec()?, TcpStream::connect(&self.access.server).await?);
        stream.write_all(&[&u16::try_from(bytes.len())?.to_be_bytes()[..], &bytes].concat()).await?;
        let mut answer = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut answer).await?;
        match Message::from_vec(&answer)?.metadata.response_code {
            ResponseCode::NoError => Ok(verifier.ok_or("it can't be verified")?.verify(&answer).map(drop)?),
            code => Err(format!("it answered \"{code}\": check the TSIG key and the zone").into()),
        }
    }

    async fn run_hook(&self, edit: Edit, name: &str, value: &str) -> Fallible<()> {
        let mut command = tokio::process::Command::new(&self.access.hook);
        command.args([if edit == Edit::Present { "present" } else { "cleanup" }, &format!("{name}."), value]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
        let ran = command.spawn()?.wait_with_output().await?;
        if ran.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&ran.stderr);
        let last: String = said.lines().last().unwrap_or_default().chars().take(MAX_COMPLAINT).collect();
        Err(format!("{}; {last}", ran.status).into())
    }
}
