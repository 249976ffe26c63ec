//! The cluster CA. Its root signs issuers only, each for one purpose.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};
use zarpa_proto::certificate::hex;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Cluster, Delta, Issuer};

/// Users install the root by hand, so it must outlast the cluster.
const LIFETIME: Duration = Duration::days(30 * 365);
const BACKDATE: Duration = Duration::days(1);

/// The first revision of a new cluster.
pub(crate) fn found_cluster(first_node: &str) -> Result<Delta, rcgen::Error> {
    let root_key = KeyPair::generate()?;
    let name = format!("zarpa-{}", hex(&CertificateParams::default().key_identifier(&root_key)[..4]));
    let root = CertifiedIssuer::self_signed(authority(&format!("{name} root"), 1), root_key)?;

    let mut routes = authority(&format!("{name} routes"), 0);
    routes.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    routes.use_authority_key_identifier_extension = true;
    let routes = CertifiedIssuer::signed_by(routes, KeyPair::generate()?, &root)?;

    let stored = |name: &str, issuer: &CertifiedIssuer<'_, KeyPair>| {
        Kind::Issuer(Issuer { name: name.to_owned(), cert_pem: issuer.pem(), key_pem: issuer.key().serialize_pem() })
    };
    let cluster = Kind::Cluster(Cluster { name, first_node: first_node.to_owned() });
    let put = [cluster, stored(Issuer::ROOT, &root), stored(Issuer::ROUTES, &routes)];
    Ok(Delta { revision: 1, put: put.map(Into::into).into(), removed: Vec::new() })
}

fn authority(common_name: &str, issuers_below: u8) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(issuers_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    (params.not_before, params.not_after) = (now - BACKDATE, now + LIFETIME);
    params
}
