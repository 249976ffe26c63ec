//! Who is let in.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{Site, example};
use crate::support::Protocol::H1;
use crate::support::{Authority, Head, Origin, Unreachable, assert_contains, get, post, route, run};

/// Of "open sesame", by the argon2 reference program.
const ARGON2: &str = "$argon2id$v=19$m=64,t=1,p=1$Zqw94o/y9o6cbW9e5o3yvw$e4W656+6qQrUdNsf6WA7R1P9k9FyKy3tAFb335IRL5I";

#[tokio::test]
async fn addresses_are_allowed_and_denied_and_only_a_trusted_proxy_can_name_one() {
    let mut site = Site::with(example("allow")).await;
    for (address, status) in [
        ("10.1.2.4", 200),
        ("2001:db8::7", 200),
        ("10.1.2.3", 403),
        ("10.66.9.9", 403),
        ("10.0.0.1, 192.0.2.1", 403),
        ("junk", 403),
    ] {
        assert_eq!(site.status_from(address).await, status, "{address}");
    }
    site.node.kill();
    site.node.flags.clear();
    site.node.launch().await;
    assert_eq!(site.status_from("10.1.2.4").await, 403);
}

#[tokio::test]
async fn a_client_certificate_must_come_from_the_named_ca() {
    let (site, ours, theirs) = (Site::start("").await, Authority::new(), Authority::new());
    let node = &site.node;
    node.write("clients-ca.pem", ours.pem());
    let routes = route("localhost/in", &format!("app = 'web'\ntls = 'internal'\n{}", example("client_certs")));
    node.apply(&(site.origin.app("web") + &routes + &route("localhost", "app = 'web'\ntls = 'internal'"))).await;
    node.write("ca.pem", node.ca().await);
    for (file, pem) in
        [("ours", ours.issue("ana")), ("theirs", theirs.issue("ana")), ("old", ours.issue_for("ana", -99..-9))]
    {
        node.write(file, pem.concat());
    }
    let curl = async |flags: &str, path: &str| {
        let url = format!("https://localhost:{}{path}", node.address("https").port());
        let arguments = format!("-sS --noproxy * --cacert ca.pem -w %{{http_code}} {flags} {url}");
        run(Command::new("curl").current_dir(node.path(".")).args(arguments.split_whitespace())).await.succeeded()
    };
    for version in ["--http1.1 --tls-max 1.2", "--http2"] {
        assert_contains(&curl(&format!("{version} --cert ours"), "/in").await, "x-forwarded-client-cert: Hash=");
        for flags in ["", "--cert theirs", "--cert old"] {
            assert!(curl(&format!("{version} {flags}"), "/in").await.ends_with("403"), "{flags}");
        }
        assert!(curl(version, "/open").await.ends_with("200"));
    }
}

#[tokio::test]
async fn basic_auth_takes_bcrypt_and_argon2_from_a_table_or_a_file() {
    let site = Site::with(example("basic_auth")).await;
    let login = async |given: &str| site.given("authorization", &format!("bAsIc {}", STANDARD.encode(given))).await;
    let refused = site.fetch(get("a.test", "/")).await.head;
    assert_eq!(
        (refused.status, refused.field("www-authenticate")),
        (401, Some("Basic realm=\"Staff\", charset=\"UTF-8\""))
    );
    for _ in 0..2 {
        assert_contains(&login("ana:open sesame").await.body, "x-forwarded-user: ana\n");
        for wrong in ["ana:open", "bo:open sesame", "ana", ""] {
            assert_eq!(login(wrong).await.head.status, 401, "{wrong}");
        }
    }
    site.node.write("users", format!("# staff\r\nbo:{ARGON2}\r\n"));
    site.set("basic_auth = 'users'").await;
    assert_eq!(
        [login("bo:open sesame").await, login("bo:x").await, login("ana:open sesame").await].map(|it| it.head.status),
        [200, 401, 401]
    );
}

pub(super) struct Signer(Ed25519KeyPair);

impl Signer {
    pub(super) fn new() -> Self {
        Self(Ed25519KeyPair::generate().unwrap())
    }

    pub(super) fn key_set(&self) -> String {
        json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "x": URL_SAFE_NO_PAD.encode(self.0.public_key()) }] })
            .to_string()
    }

    /// The value of `Authorization`, for a good token with these claims changed.
    pub(super) fn bearer(&self, algorithm: &str, changes: &Value) -> String {
        let mut claims = json!({ "iss": "https://id.example.com", "aud": "shop", "sub": "ana", "exp": 1_u64 << 33 });
        claims.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let signed =
            [json!({ "alg": algorithm }), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("Bearer {signed}.{}", URL_SAFE_NO_PAD.encode(self.0.sign(signed.as_bytes())))
    }
}

#[tokio::test]
async fn a_token_must_be_signed_current_and_meant_for_us() {
    let (site, signer) = (Site::start("").await, Signer::new());
    site.node.write("keys.json", signer.key_set());
    site.set(example("jwt")).await;
    let with =
        async |token: String| site.fetch(get("a.test", "/").with("authorization", &token).with("X_User", "root")).await;
    let body = with(signer.bearer("EdDSA", &Value::Null)).await.body;
    assert!(body.contains("x-user: ana\n") && !body.contains("root"), "{body}");
    assert!(!with(signer.bearer("EdDSA", &json!({ "sub": "a\r\nx-admin: 1" }))).await.body.contains("x-admin"));

    let changed = [
        json!({ "exp": 1000 }),
        json!({ "exp": null }),
        json!({ "nbf": 1_u64 << 32 }),
        json!({ "aud": "other" }),
        json!({ "aud": null }),
        json!({ "iss": "x" }),
    ];
    let others = [
        Signer::new().bearer("EdDSA", &Value::Null),
        signer.bearer("none", &Value::Null),
        signer.bearer("HS256", &Value::Null),
        "Bearer".to_owned(),
    ];
    for token in changed.iter().map(|changes| signer.bearer("EdDSA", changes)).chain(others) {
        assert_eq!(with(token.clone()).await.head.status, 401, "{token}");
    }
}

#[tokio::test]
async fn rsa_and_ecdsa_keys_verify_too() {
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, RSA_PKCS1_SHA256};
    use aws_lc_rs::{rand::SystemRandom, rsa};
    let (rsa, ec) = (
        rsa::KeyPair::generate(rsa::KeySize::Rsa2048).unwrap(),
        EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap(),
    );
    let (site, text) = (Site::start("").await, |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes));
    let (public, point) = (rsa::PublicKeyComponents::<Vec<u8>>::from(rsa.public_key()), ec.public_key().as_ref());
    let keys = [
        json!({ "kty": "RSA", "n": text(&public.n), "e": text(&public.e) }),
        json!({ "kty": "EC", "crv": "P-256", "x": text(&point[1..33]), "y": text(&point[33..]) }),
    ];
    site.node.write("keys.json", json!({ "keys": keys }).to_string());
    site.set("jwt.jwks = 'keys.json'").await;
    for algorithm in ["RS256", "ES256"] {
        let signed = [json!({ "alg": algorithm }), json!({ "exp": 1_u64 << 33 })]
            .map(|part| text(part.to_string().as_bytes()))
            .join(".");
        let mut signature = vec![0; 256];
        if algorithm == "RS256" {
            rsa.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature).unwrap();
        } else {
            signature = ec.sign(&SystemRandom::new(), signed.as_bytes()).unwrap().as_ref().into();
        }
        for status in [200, 401] {
            assert_eq!(
                site.given("authorization", &format!("Bearer {signed}.{}", text(&signature))).await.head.status,
                status,
                "{algorithm}"
            );
            signature[9] ^= 1;
        }
    }
}

#[tokio::test]
async fn a_range_of_one_family_holds_no_address_of_the_other() {
    let site = Site::with("allow = ['10.0.0.0/8', '::/0']").await;
    assert_eq!(
        [
            site.status_from("192.0.2.1").await,
            site.status_from("::ffff:10.0.0.1").await,
            site.status_from("2001:db8::1").await
        ],
        [403, 200, 200]
    );
}

/// The asked app is scripted, after the documents of oauth2-proxy and Authelia.
#[tokio::test]
async fn forward_auth_asks_first_and_denies_when_it_cannot() {
    let (site, mut judge) = (Site::start("").await, Origin::start(H1).await);
    site.node.apply(&(judge.app("auth") + &site.manifest(example("forward_auth")))).await;
    let mut answered = async |request: Head, answer: Head| {
        let judging = async {
            let mut side = judge.accept().await;
            side.respond(answer.with("content-length", "2")).await;
            side.writer.finish("no").await;
            side.head
        };
        tokio::join!(site.fetch(request), judging)
    };
    let request = post("a.test", "/public/../cart?x=1").with("remote-user", "root").with("cookie", "s=1");
    let (reply, asked) =
        answered(request, Head::status(202).with("remote-user", "ana").with("set-cookie", "s=2")).await;
    assert_eq!((&*asked.method, &*asked.target, asked.has_body), ("GET", "/oauth2/auth", false));
    let told = ["x-forwarded-method", "x-forwarded-uri", "x-original-url", "cookie", "remote-user"]
        .map(|name| asked.field(name));
    assert_eq!(told, [Some("POST"), Some("/cart?x=1"), Some("http://a.test/cart?x=1"), Some("s=1"), None]);
    assert!(
        reply.body.starts_with("POST /cart?x=1")
            && reply.body.contains("remote-user: ana\n")
            && !reply.body.contains("root")
    );
    assert_eq!(reply.head.field("set-cookie"), Some("s=2"));

    let reply = answered(get("a.test", "/"), Head::status(302).with("location", "https://id.test/")).await.0;
    assert_eq!((reply.head.status, reply.head.field("location"), &*reply.body), (302, Some("https://id.test/"), "no"));
    assert_eq!(answered(get("a.test", "/"), Head::status(401)).await.0.head.status, 401);
    let reply = answered(get("a.test", "/a?b").with("accept", "text/html"), Head::status(401)).await.0;
    assert_eq!(reply.head.field("location"), Some("/oauth2/start?rd=http%3A%2F%2Fa.test%2Fa%3Fb"));
    assert_eq!(answered(get("a.test", "/"), Head::status(500)).await.0.refusal(), (503, "proxy_internal_error"));

    let gone = Unreachable::refusing();
    site.node
        .apply(&format!("[apps.auth]\nupstreams = '{}'\n{}", gone.address, site.manifest(example("forward_auth"))))
        .await;
    assert_eq!(site.fetch(get("a.test", "/")).await.refusal(), (503, "proxy_internal_error"));
    site.node.zctl("apps rm auth").await.refused(&["still used by route a.test/"]);
}

#[tokio::test]
async fn a_preflight_is_answered_before_any_login_and_only_for_named_origins() {
    let site = Site::with(&format!("{}{}", example("cors"), example("basic_auth"))).await;
    let preflight = async |origin: &str| {
        let asking = get("a.test", "/").with("origin", origin).with("access-control-request-method", "PUT");
        site.fetch(Head { method: "OPTIONS".into(), ..asking.with("access-control-request-headers", "x-a") }).await.head
    };
    for origin in ["https://shop.example.com", "https://eu.shop.example.com"] {
        let head = preflight(origin).await;
        let said = ["allow-origin", "allow-methods", "allow-headers", "allow-credentials", "max-age"]
            .map(|name| head.field(&format!("access-control-{name}")).unwrap());
        assert_eq!((head.status, said), (204, [origin, "PUT", "x-a", "true", "3600"]));
        let head = site.given("origin", origin).await.head;
        assert_eq!(
            (head.status, head.field("access-control-allow-origin"), head.field("vary")),
            (401, Some(origin), Some("Origin"))
        );
    }
    for origin in
        ["http://shop.example.com", "https://evil.test/.shop.example.com", "https://shop.example.com.evil.test", "null"]
    {
        let head = preflight(origin).await;
        assert_eq!((head.status, head.field("access-control-allow-origin")), (403, None), "{origin}");
    }
}
