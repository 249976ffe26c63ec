//! How a node comes by its identity, by starting a cluster or joining one, and keeps it valid.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, KeyPair};
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;
use zarpa_proto::certificate;
use zarpa_proto::level::LEVEL;
use zarpa_proto::trust::{self, NodeCertificate};
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{Identity, Invitation, JoinRequest, Node, RenewRequest, Role};

use super::{Credentials, PkiError, Seal, authority, random};
use crate::state::State;
use crate::{Control, STORE_FILE, StartError};

const JOIN_PATIENCE: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Enrolment<'a> {
    pub name: &'a str,
    /// Its API port as others reach it; empty if it has none.
    pub address: &'a str,
    pub join_token: Option<&'a str>,
    pub certificate_lifetime: Duration,
    pub key_on_disk: bool,
}

/// The identity in `directory`, which is made first if there is none. A refusal writes nothing.
pub async fn enrol(directory: &Path, enrolment: &Enrolment<'_>) -> Result<Credentials, StartError> {
    let invitation = enrolment
        .join_token
        .map(|token| Invitation::from_token(token).ok_or(StartError::MalformedToken))
        .transpose()?;
    if let Some(credentials) = Credentials::load(directory)? {
        // A token for the node's own cluster may stay in its service file.
        return match invitation {
            Some(invitation) if invitation.ca_fingerprint != credentials.fingerprint => Err(StartError::Foreign),
            Some(Invitation { ids, addresses, .. }) => {
                // A cluster that has been restored may be somewhere else.
                let control = |(id, address)| Node { id, address, role: Role::Control.into(), ..Node::default() };
                credentials.learn_of(ids.into_iter().zip(addresses).map(control));
                Ok(credentials)
            }
            None => Ok(credentials),
        };
    }
    if directory.join(STORE_FILE).exists() {
        return Err(StartError::NoIdentity);
    }
    let key_pem = KeyPair::generate().map_err(PkiError::from)?.serialize_pem();
    let identity = match invitation {
        Some(invitation) => join(invitation, enrolment, signing_request(&key_pem)?).await?,
        None => found(enrolment, &signing_request(&key_pem)?)?,
    };
    Credentials::create(directory, Identity { key_pem, ..identity })
}

/// For the one control node of a `state` that has come from a backup.
pub(crate) fn enrol_restored(directory: &Path, state: &State, seal: &Seal, node: &Node) -> Result<(), StartError> {
    /// It is renewed halfway, for as long as the node is then told.
    const LIFETIME: Duration = Duration::from_secs(86_400);
    let key_pem = KeyPair::generate().map_err(PkiError::from)?.serialize_pem();
    let identity = authority::certify(state, seal, node, &signing_request(&key_pem)?, LIFETIME)?;
    Credentials::create(directory, Identity { key_pem, data_key: seal.data_key(), ..identity }).map(drop)
}

fn signing_request(key_pem: &str) -> Result<String, PkiError> {
    Ok(CertificateParams::default().serialize_request(&KeyPair::from_pem(key_pem)?)?.pem()?)
}

fn found(enrolment: &Enrolment<'_>, csr_pem: &str) -> Result<Identity, PkiError> {
    let node = Node {
        name: enrolment.name.to_owned(),
        id: u64::from_le_bytes(random()),
        role: Role::Control.into(),
        ingress: true,
        address: enrolment.address.to_owned(),
        ..Node::default()
    };
    let data_key = random::<32>().to_vec();
    let seal = Seal::new(&data_key)?;
    let (founding, mut state) = (authority::found_cluster(&node, &seal)?, State::default());
    state.apply(&founding);
    let identity = authority::certify(&state, &seal, &node, csr_pem, enrolment.certificate_lifetime)?;
    Ok(Identity { data_key, founding: Some(founding), ..identity })
}

/// Asking again with the same key is safe, even once the token is spent.
async fn join(invitation: Invitation, enrolment: &Enrolment<'_>, csr_pem: String) -> Result<Identity, StartError> {
    let fingerprint = invitation.ca_fingerprint.try_into().map_err(|_| StartError::MalformedToken)?;
    let request = JoinRequest {
        secret: invitation.secret,
        name: enrolment.name.to_owned(),
        address: enrolment.address.to_owned(),
        csr_pem,
        level: LEVEL,
        keeps_no_key: !enrolment.key_on_disk,
    };
    let started = Instant::now();
    loop {
        let (mut complaints, mut hopeless) = (Vec::new(), true);
        for address in &invitation.addresses {
            let complaint = match trust::connect_api(address, fingerprint).await {
                Ok(channel) => match MembersClient::new(channel).join(request.clone()).await {
                    Ok(identity) => return Ok(identity.into_inner()),
                    Err(status) if matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled) => {
                        status.message().to_owned()
                    }
                    Err(status) => return Err(StartError::Join(status.message().to_owned())),
                },
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    complaints.push(format!("{address}: {error}"));
                    continue;
                }
                Err(error) => error.to_string(),
            };
            complaints.push(format!("{address}: {complaint}"));
            hopeless = false;
        }
        if hopeless || started.elapsed() > JOIN_PATIENCE {
            return Err(StartError::Join(complaints.join("; ")));
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Renews once half of the lifetime is gone, or the node's address has changed.
pub(crate) async fn keep_renewed(control: Arc<Control>) {
    let mut failing = false;
    loop {
        let identity = control.credentials.identity();
        let certificate =
            certificate::chain(&identity.node_cert_pem).ok().and_then(|chain| NodeCertificate::parse(&chain[0]));
        let halfway = certificate.map_or(0, |certificate| certificate.validity.0.midpoint(certificate.validity.1));
        let certified_at = identity.node.as_ref().map(|node| node.address.as_str());
        let moved =
            control.served().node(&control.node().name).is_some_and(|node| Some(node.address.as_str()) != certified_at);
        let wait = halfway - (crate::now_ms() / 1000) as i64;
        if wait <= 0 || moved {
            let renewed = renew(&control, &identity).await;
            if let (Err(error), false) = (&renewed, failing) {
                tracing::warn!("can't renew this node's certificate yet: {error}");
            }
            failing = renewed.is_err();
        }
        sleep(LOOK_EVERY * (wait.clamp(1, 10) as u32)).await;
    }
}

/// A control node holds the issuers, so even one whose certificate has run out can renew it.
async fn renew(control: &Control, identity: &Identity) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let csr_pem = signing_request(&identity.key_pem)?;
    let issued = match control.core.as_ref().zip(control.credentials.seal()) {
        Some((core, seal)) => {
            let state = core.applied.state();
            let node = state.member(control.node().id, &control.node().name).ok_or("it is not a member")?;
            authority::certify(&state, &seal, node, &csr_pem, control.config.certificate_lifetime)?
        }
        None => {
            let leader = control.leader().ok_or("there is no leader")?;
            let mut client = MembersClient::new(control.peers.channel(&leader));
            timeout(JOIN_PATIENCE, client.renew(RenewRequest { csr_pem })).await??.into_inner()
        }
    };
    Ok(control.credentials.renew(issued)?)
}
