//! Names and tokens.

use zarpa_proto::host::{self, HostPattern};
use zarpa_proto::v1::Invitation;
use zarpa_proto::{path, token, trust};

/// A stored form is its own stored form, and a request that spells it meets it.
pub(crate) fn host_and_path(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(pattern) = HostPattern::parse(&text).map(String::from) {
        assert_eq!(HostPattern::parse(&pattern).map(String::from).ok(), Some(pattern));
    }
    if let Ok(name) = host::parse_exact(&text) {
        assert_eq!(host::from_authority(name.as_bytes()).as_deref(), Some(name.as_str()));
    }
    if let Some(name) = host::from_authority(input) {
        assert_eq!(host::from_authority(name.as_bytes()).as_ref(), Some(&name));
    }
    if let Ok(prefix) = path::parse_prefix(&text) {
        assert_eq!(path::parse_prefix(&prefix).ok().as_ref(), Some(&prefix));
        assert_eq!(path::match_form(&path::escape_illegal(prefix.as_bytes())), prefix.as_bytes());
    }

    let asked = path::escape_illegal(&[b"/", input].concat());
    let resolved = path::resolve_dots(&asked).unwrap_or(asked);
    let matched = path::match_form(&resolved);
    for form in [&resolved[..], &matched, &path::lenient_form(&resolved)] {
        assert!(form.starts_with(b"/") && path::resolve_dots(form).is_none(), "{}", form.escape_ascii());
    }
    if let Ok(prefix) = str::from_utf8(&matched) {
        assert!(path::strip(&resolved, prefix).iter().all(|byte| *byte == b'/'));
    }
}

pub(crate) fn join_token(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Some(invitation) = Invitation::from_token(&text) {
        assert_eq!(Invitation::from_token(&invitation.to_token()), Some(invitation));
    }
    if let Some(invitation) = Invitation::of_user(&text) {
        assert_eq!(Invitation::of_user(&invitation.for_user()), Some(invitation));
    }
    let _ = (token::bearer_fingerprint(&text), trust::NodeCertificate::parse(input));
}
