use super::*;

const CLEAN: &str = r#"project = "shop"
environment = "production"

[apps.web]
upstreams = ["127.0.0.1:3000", "web.lan:3000"]
health = { path = "/up", interval = "5s" }

[apps.next]
upstreams = ["unix:/run/next.sock"]
protocol = "h2c"

[[routes]]
host = "shop.example.com"
path = "/api"
split = { web = 90, next = 10 }
strip_prefix = true
tls = "internal"

[[routes]]
host = "www.example.com"
redirect = "https://shop.example.com"

[[routes]]
host = "*"
respond = { status = 410, body = "gone \"for\"\ngood", headers = { cache-control = "no-store" } }

[environments.staging.apps.web]
upstreams = ["127.0.0.1:4000"]

[[environments.staging.routes]]
host = "staging.example.com"
app = "web"
"#;

fn load_with(bytes: impl AsRef<[u8]>, scope: &Scope) -> Result<Manifest, ManifestError> {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("zarpa.toml");
    std::fs::write(&file, bytes).unwrap();
    Ok(Source::read(&file, Limits::default())?.load(scope)?.manifest)
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Manifest, ManifestError> {
    load_with(bytes, &Scope::default())
}

#[track_caller]
fn assert_refused(text: &str, line: usize, cause: &str) {
    let problems = load(text).unwrap_err().problems;
    assert!(matches!(&problems[..], [(Some(at), message)] if *at == line && message.contains(cause)), "{problems:?}");
}

#[test]
fn a_manifest_as_people_save_it_means_the_clean_one() {
    let clean = load(CLEAN).unwrap();
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load(utf16).unwrap(), clean);
    for (from, to) in [
        ("project", "\u{feff}project"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "  \n\t"),
        ("\"shop.example.com\"", "\" Shop.Example.COM. \""),
        ("\"127.0.0.1:3000\"", "\"HTTP://127.0.0.1:3000/\""),
        ("[\"unix:/run/next.sock\"]", "\"unix:///run/next.sock\""),
        ("[apps.web]", "[apps.Web]"),
        ("host =", "Host ="),
        ("strip_prefix = true", "strip-prefix = \"True\""),
        ("\"internal\"", "\"Internal \""),
        ("\"/api\"", "\"/api/\""),
        ("\"5s\"", "\"5 S\""),
    ] {
        assert!(CLEAN.contains(from));
        assert_eq!(load(CLEAN.replace(from, to)).unwrap(), clean, "{to:?}");
    }
}

#[test]
fn a_mistake_is_reported_once_at_its_line() {
    for (from, to, line, cause) in [
        ("upstreams = [\"127.0.0.1:3000\"", "upstream = [\"127.0.0.1:3000\"", 5, "did you mean `upstreams`"),
        ("\"web.lan:3000\"", "\n\"web.lan\"", 6, "has no port"),
        ("\"web.lan:3000\"", "\"https://web.lan\"", 5, "only some upstreams"),
        ("\"5s\"", "5", 6, "with its unit"),
        ("\"h2c\"", "\"spdy\"", 10, "use http, h2c, https, tcp or udp"),
        ("\"/api\"", "\"/api/*\"", 14, "plain prefix"),
        ("\"/api\"", "“/api”", 14, "curly quotes"),
        ("strip_prefix = true", "app = \"web\"", 15, "both `app` and `split`"),
        ("host = \"*\"", "host = \"WWW.example.com\"", 24, "declared twice"),
        ("host = \"*\"", "", 23, "needs a `host`"),
        ("\"no-store\"", "\"a\\r\\nb: c\"", 25, "line break"),
        ("app = \"web\"", "ap = \"web\"", 32, "did you mean `app`"),
    ] {
        assert_refused(&CLEAN.replace(from, to), line, cause);
    }
}

#[test]
fn every_mistake_is_found_in_one_run() {
    let text = CLEAN.replace("\"h2c\"", "1").replace("\"/api\"", "\"api\"").replace("redirect =", "redirct =");
    let lines: Vec<_> = load(text).unwrap_err().problems.into_iter().map(|(line, _)| line).collect();
    assert_eq!(lines, [Some(10), Some(14), Some(21)]);
}

#[test]
fn nesting_past_the_limit_is_refused_by_name() {
    let nested = |levels| format!("x = {}{}", "[".repeat(levels), "]".repeat(levels));
    assert_refused(&nested(32), 1, "unknown key");
    for text in [nested(33), nested(200_000), format!("{}a = 1", "a.".repeat(33))] {
        assert_refused(&text, 1, "32 levels");
    }
    assert!(load(format!("{}a = 1", "a.".repeat(200_000))).unwrap_err().to_string().contains("32 levels"));
}

#[test]
fn an_environment_changes_apps_by_key_and_replaces_routes() {
    let staging = load_with(CLEAN, &Scope { environment: Some("staging".into()), ..Scope::default() }).unwrap();
    assert_eq!(staging.apps[0].upstreams, ["127.0.0.1:4000"]);
    assert_eq!(staging.apps[0].health.as_ref().unwrap().path, "/up");
    assert_eq!(staging.routes.iter().map(|route| &route.host).collect::<Vec<_>>(), ["staging.example.com"]);
}

#[test]
fn a_flag_that_contradicts_the_manifest_is_refused() {
    for scope in [
        Scope { project: Some("blog".into()), environment: None },
        Scope { project: None, environment: Some("qa".into()) },
    ] {
        assert!(load_with(CLEAN, &scope).unwrap_err().to_string().contains("contradicts"));
    }
}

#[test]
fn an_export_loads_as_what_was_exported() {
    let mut manifest = load(CLEAN).unwrap();
    assert_eq!(load(export(&manifest)).unwrap(), manifest);
    manifest.routes[1].owner = name::ROUTES_ADD.to_owned();
    assert_eq!(load(export(&manifest)).unwrap(), manifest);
}

#[test]
fn checking_twice_changes_nothing() {
    let once = load(CLEAN).unwrap();
    let mut twice = once.clone();
    assert_eq!(check::manifest(&mut twice), []);
    assert_eq!(twice, once);
}
