//! Writes the keys of a policy.

use toml::{Table, Value};

use super::{Fields, duration, exact_size};
use crate::v1::{HeaderEdit, Policy};

fn edits(edits: &[HeaderEdit]) -> Option<Fields> {
    let edit = |fields: Fields, it: &HeaderEdit| {
        let value = if it.values.is_empty() { Value::from(false) } else { it.values.clone().into() };
        fields.with(&format!("{}{}", if it.add { "+" } else { "" }, it.name), value)
    };
    (!edits.is_empty()).then(|| edits.iter().fold(Fields::default(), edit))
}

impl Fields {
    pub(super) fn policy(self, policy: Option<&Policy>) -> Self {
        let (Some(it), new) = (policy, Self::default) else { return self };
        let cors = it.cors.as_ref().map(|it| {
            let lists = new().list("origins", &it.origins).list("methods", &it.methods).list("headers", &it.headers);
            lists.list("expose", &it.expose).when(it.credentials, "credentials", true).time("max_age", it.max_age_ms)
        });
        let maintenance = it
            .maintenance
            .as_ref()
            .map(|it| new().time("hold", it.hold_ms).time("retry_after", it.retry_after_ms).list("except", &it.except));
        let rates = it.rate_limits.iter().map(|it| {
            let rate = new().with("rate", format!("{}/{}", it.requests, duration(it.per_ms)));
            rate.with("burst", it.burst).text("by", &it.by).when(it.shared, "shared", true).0
        });
        let jwt = it.jwt.as_ref().map(|it| {
            new()
                .text("jwks", &it.jwks)
                .list("issuer", &it.issuers)
                .list("audience", &it.audiences)
                .pairs("claims", &it.claims)
        });
        let forward_auth = it.forward_auth.as_ref().map(|it| {
            new()
                .text("app", &it.app)
                .text("path", &it.path)
                .list("copy_headers", &it.copy_headers)
                .text("sign_in", &it.sign_in)
        });
        let timeouts = it.timeouts.map(|it| {
            new().time("connect", it.connect_ms).time("upstream", it.upstream_ms).time("stream", it.stream_ms)
        });
        let pages: Table =
            it.error_pages.iter().map(|(status, html)| (status.clone(), new().text("html", html).0.into())).collect();
        let hsts = it.hsts.map(|it| {
            new()
                .time("max_age", it.max_age_ms)
                .when(it.subdomains, "subdomains", true)
                .when(it.preload, "preload", true)
        });
        self.list("deny", &it.deny)
            .list("allow", &it.allow)
            .text("client_certs", &it.client_ca_pem)
            .table("cors", cors)
            .table("maintenance", maintenance)
            .when(!it.rate_limits.is_empty(), "rate_limit", rates.collect::<Vec<_>>())
            .when(it.max_requests > 0, "max_requests", it.max_requests)
            .when(it.max_body > 0, "max_body", exact_size(it.max_body))
            .table(
                "basic_auth",
                it.basic_auth.as_ref().map(|it| new().text("realm", &it.realm).pairs("users", &it.users)),
            )
            .table("jwt", jwt)
            .table("forward_auth", forward_auth)
            .table("request_headers", edits(&it.request_headers))
            .table("mirror", it.mirror.as_ref().map(|it| new().text("app", &it.app).with("percent", it.percent)))
            .text("sticky", &it.sticky)
            .text("hash", &it.hash)
            .table("timeouts", timeouts)
            .when(!pages.is_empty(), "error_pages", pages)
            .list("compress", &it.compress)
            .table("hsts", hsts)
            .table("response_headers", edits(&it.response_headers))
    }
}
