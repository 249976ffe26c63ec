//! The cluster CA. Its root signs issuers only, each for one purpose.

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, CertifiedIssuer, DnType, IsCa, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use time::{Duration, OffsetDateTime};
use zarpa_proto::certificate::hex;
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::trust::{API_NAME, NodeCertificate};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Cluster, Delta, Identity, Issuer, Node, Role};

use super::{PkiError, Seal, random};
use crate::state::State;

/// Users install the root by hand, so it must outlast the cluster.
const LIFETIME: Duration = Duration::days(30 * 365);
/// For clocks that are behind. A node's certificate is backdated by at most its own lifetime.
const BACKDATE: Duration = Duration::hours(1);

/// The first revision of a new cluster, with its keys sealed.
pub(super) fn found_cluster(first: &Node, seal: &Seal) -> Result<Delta, PkiError> {
    let name = format!("zarpa-{}", hex(&random::<4>()));
    let root = CertifiedIssuer::self_signed(authority(&name, Issuer::ROOT, 1), KeyPair::generate()?)?;
    let stored = |purpose: &str, issuer: &CertifiedIssuer<'_, KeyPair>| {
        let (cert_pem, key_pem) = (issuer.pem(), issuer.key().serialize_pem());
        let mut object = Kind::Issuer(Issuer { name: purpose.to_owned(), cert_pem, key_pem, sealed_key: Vec::new() });
        seal.close(&mut object);
        object.into()
    };
    let mut put = vec![stored(Issuer::ROOT, &root), Kind::Node(first.clone()).into()];
    for purpose in [Issuer::ROUTES, Issuer::NODES, Issuer::API] {
        let mut params = authority(&name, purpose, 0);
        params.extended_key_usages =
            if purpose == Issuer::NODES { vec![ServerAuth, ClientAuth] } else { vec![ServerAuth] };
        params.use_authority_key_identifier_extension = true;
        put.push(stored(purpose, &CertifiedIssuer::signed_by(params, KeyPair::generate()?, &root)?));
    }
    put.push(Kind::Cluster(Cluster { name, first_node: first.name.clone(), ..Cluster::default() }).into());
    Ok(Delta { revision: 1, put, removed: Vec::new() })
}

fn authority(cluster: &str, purpose: &str, issuers_below: u8) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("{cluster} {purpose}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(issuers_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    (params.not_before, params.not_after) = (now - Duration::days(1), now + LIFETIME);
    params
}

/// Fails unless the request is signed by its own key.
pub(crate) fn public_key(csr_pem: &str) -> Result<Vec<u8>, PkiError> {
    Ok(CertificateSigningRequestParams::from_pem(csr_pem)?.public_key.der_bytes().into())
}

/// The certificates of `node`. Only the key is taken from its request: all else is the cluster's word.
pub(crate) fn certify(
    state: &State,
    seal: &Seal,
    node: &Node,
    csr_pem: &str,
    lifetime: std::time::Duration,
) -> Result<Identity, PkiError> {
    let key = CertificateSigningRequestParams::from_pem(csr_pem)?.public_key;
    let sign = |purpose: &str, names: Vec<String>| -> Result<String, PkiError> {
        let mut stored = state.get(&Key::issuer(purpose)).cloned().ok_or(PkiError::Incomplete)?;
        seal.open(&mut stored)?;
        let Kind::Issuer(stored) = stored else { return Err(PkiError::Incomplete) };
        let issuer = rcgen::Issuer::from_ca_cert_pem(&stored.cert_pem, KeyPair::from_pem(&stored.key_pem)?)?;
        let (mut params, now) = (CertificateParams::new(names)?, OffsetDateTime::now_utc());
        params.distinguished_name.push(DnType::CommonName, &node.name);
        params.distinguished_name.push(DnType::OrganizationalUnitName, node.role().word());
        params.serial_number = Some([&[1][..], &random::<15>()].concat().into());
        (params.not_before, params.not_after) = (now - BACKDATE.min(Duration::ZERO + lifetime / 4), now + lifetime);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            if purpose == Issuer::NODES { vec![ServerAuth, ClientAuth] } else { vec![ServerAuth] };
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&key, &issuer)?.pem())
    };

    let root_pem = state.issuer_pem(Issuer::ROOT);
    let mut api_chain_pem = String::new();
    if node.ingress {
        // For clients such as curl, which check the name that they dialled.
        let advertised = host::split_port(&node.address).0.trim_matches(['[', ']']);
        let names = [API_NAME, "localhost", "127.0.0.1", "::1", advertised].into_iter().filter(|name| !name.is_empty());
        api_chain_pem =
            sign(Issuer::API, names.map(str::to_owned).collect())? + &state.issuer_pem(Issuer::API) + &root_pem;
    }
    Ok(Identity {
        node: Some(node.clone()),
        node_issuer_pem: state.issuer_pem(Issuer::NODES),
        node_cert_pem: sign(Issuer::NODES, vec![NodeCertificate::server_name(node.id)])?,
        controls: state.nodes().filter(|node| node.role() == Role::Control).cloned().collect(),
        api_chain_pem,
        root_pem,
        ..Identity::default()
    })
}
