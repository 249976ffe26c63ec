//! Policies as part of a manifest: their mistakes, their export, their order, and the ways round them.

use serde_json::json;

use super::access::Signer;
use super::{Site, example, examples};
use crate::support::{Authority, assert_contains, get, route};

#[tokio::test]
async fn every_example_applies_to_a_route_and_to_an_app_and_is_exported_unchanged() {
    let site = Site::start("").await;
    let (node, mut manifest) = (&site.node, site.origin.app("auth") + &site.origin.app("next"));
    for (name, content) in [
        ("clients-ca.pem", Authority::new().pem()),
        ("keys.json", Signer::new().key_set()),
        ("missing.html", "\"<p>\n".into()),
    ] {
        node.write(name, content);
    }
    for (number, keys) in examples().enumerate() {
        let matching = "match = { method = 'GET', header.a = 'x\" y' }\nrewrite = { from = '(?<a>.*)', to = '/x${a}' }\ntls = 'internal'";
        manifest += &format!(
            "{}{keys}{}",
            site.origin.app(&format!("a{number}")),
            route(&format!("a{number}.test"), &format!("app = 'a{number}'\n{matching}\n{keys}"))
        );
    }
    node.apply(&manifest).await;
    let again = node.try_apply(&node.zctl("export").await.succeeded(), "--json").await.json();
    assert_eq!(again["changes"], json!([]));
}

#[tokio::test]
async fn a_wrong_policy_is_refused_with_its_line() {
    let site = Site::start("").await;
    for (keys, why) in [
        ("allow = ['10.0.0.0/33']", "not an address"),
        ("allow = []", "empty"),
        ("deny = 'ftp://lists.test/a'", "http or https"),
        ("client_certs = 'none.pem'", "none.pem"),
        ("cors = { origins = '*', credentials = true }", "name the origins"),
        ("cors = 'shop.example.com'", "not an origin"),
        ("rate_limit = '100'", "not a rate"),
        ("rate_limit = { rate = '0/s' }", "above 0"),
        ("rate_limit = { rate = '1/s', by = 'user' }", "none of address"),
        ("max_body = 'big'", "not a size"),
        ("max_requests = 0", "above 0"),
        ("basic_auth.users.ana = 'hunter2'", "not a bcrypt or argon2 hash"),
        ("jwt.jwks = '{\"keys\": [{\"kty\": \"oct\", \"k\": \"hunter2\"}]}'", "secret key"),
        ("forward_auth.app = 'wbe'", "there is no app \"wbe\""),
        ("request_headers.Content-Length = '1'", "set by the edge"),
        ("response_headers.A = \"b\\r\\nSet-Cookie: c\"", "line break"),
        ("compress = ['lzma']", "none of zstd"),
        ("error_pages.200.html = 'x'", "from 400 to 599"),
        ("hsts.preload = true", "subdomains"),
        ("rewrite = { from = '(', to = '/' }", "not a regular expression"),
        ("rewrite = { from = '(.)', to = '/$1a' }", "no group \"1a\""),
        ("match.headers.a = 'b'", "did you mean `header`"),
        ("rate_limt = '1/s'", "did you mean `rate_limit`"),
    ] {
        let manifest = site.manifest(keys);
        let ran = site.node.try_apply(&manifest, "").await;
        assert!(!ran.stderr.contains("hunter2"));
        ran.refused(&[&format!("zarpa.toml:{}", manifest.lines().count()), why]);
    }
}

#[tokio::test]
async fn those_of_the_route_and_the_app_both_hold_in_the_order_that_explain_shows() {
    let site = Site::start("").await;
    let app = format!(
        "{}{}allow = '10.0.0.0/8'\nresponse_headers.x-by = 'app'\n",
        site.origin.app("web"),
        example("basic_auth")
    );
    site.node
        .apply(&(app + &route("a.test", "app = 'web'\nresponse_headers.x-by = 'route'\nrate_limit = '1/d'")))
        .await;
    let order = [
        "allow of the app",
        "rate_limit of the route",
        "basic_auth of the app",
        "response_headers of the app",
        "response_headers of the route",
    ];
    assert_eq!(site.node.zctl("routes explain a.test --json").await.json()["policies"], json!(order));
    for (address, status) in [("192.0.2.1", 403), ("192.0.2.1", 403), ("10.0.0.1", 401), ("10.0.0.1", 429)] {
        let head = site.given("x-forwarded-for", address).await.head;
        assert_eq!((head.status, head.field("x-by")), (status, Some("route")));
    }
}

#[tokio::test]
async fn no_spelling_and_no_other_name_gets_round_a_policy() {
    let site = Site::start("").await;
    site.node
        .apply(&(site.manifest("") + &route("a.test/admin", &format!("app = 'web'\n{}", example("basic_auth")))))
        .await;
    for target in
        ["/admin", "//admin/", "/%61dmin", "/public/../admin", "/public/%2e%2e/admin", "/admin;x", "/x/..%2Fadmin"]
    {
        assert_ne!(site.fetch(get("a.test", target)).await.head.status, 200, "{target}");
    }
    site.node.zctl("domains cluster apps.test").await.succeeded();
    let explained = site.node.zctl("routes explain https://web-production-default.apps.test/admin").await.succeeded();
    assert_contains(&explained, "basic_auth of the route");
}
