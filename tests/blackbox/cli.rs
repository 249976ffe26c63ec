//! The commands, as people and scripts use them.

use serde_json::json;

use crate::support::Protocol::H1;
use crate::support::{Authority, Node, Origin, assert_contains, route, run, zctl};

const WEB: &str = "[apps.web]\nupstreams = ['127.0.0.1:3000']\n";

#[tokio::test]
async fn apply_reports_its_changes_and_where_they_went() {
    let node = Node::start("").await;
    let manifest = format!("project = 'shop'\n{WEB}{}", route("a.test", "app = 'web'"));
    let changes = json!([{ "action": "add", "kind": "app", "name": "web" }, { "action": "add", "kind": "route", "name": "a.test/" }]);

    let dry = node.try_apply(&manifest, "--dry-run --json").await.json();
    assert_eq!((&dry["verdict"], &dry["revision"], &dry["changes"]), (&json!("valid"), &json!(1), &changes));
    assert_eq!(node.zctl("routes --json").await.json(), json!([]));

    node.try_apply(&manifest, "--if-revision 7").await.refused(&["at revision 1, not 7"]);
    let real = node.try_apply(&manifest, "--json --if-revision 1 --timeout 5s").await.json();
    assert_eq!(
        (&real["changes"], &real["nodes"][0]["name"], &real["nodes"][0]["revision"]),
        (&changes, &json!("n1"), &json!(2))
    );

    let status = node.zctl("status --json").await.json();
    assert_eq!((&status["node"], &status["leader"], &status["revision"]), (&json!("n1"), &json!("n1"), &json!(2)));
    let again = node.try_apply(&manifest, "").await.succeeded();
    assert_contains(
        &again,
        &format!("nothing to change in shop/production on cluster {}", status["cluster"].as_str().unwrap()),
    );

    let listed = &node.zctl("routes --json").await.json()[0];
    assert_eq!(
        ["project", "host", "path", "app"].map(|key| listed[key].as_str().unwrap()),
        ["shop", "a.test", "/", "web"]
    );
    assert_eq!(
        (&listed["upstreams"][0]["address"], &listed["upstreams"][0]["healthy"]),
        (&json!("127.0.0.1:3000"), &json!(true))
    );
    assert_eq!(node.zctl("routes --project other --json").await.json(), json!([]));
    node.try_apply(&manifest, "--project other").await.refused(&["zarpa.toml:1:", "contradicts"]);
}

#[tokio::test]
async fn a_wrong_manifest_is_refused_whole_and_the_old_routes_serve() {
    let good = route("a.test", "respond = 'old'");
    let node = Node::serving(&good).await;
    for (keys, line, cause) in [
        ("ap = 'web'", 10, "unknown key `ap`: did you mean `app`?"),
        ("app = 'ghost'", 10, "there is no app \"ghost\""),
        ("app = 'web", 10, "string"),
        ("respond = 200\n[apps.x]\nupstreams = [':1']\nnode = 'n9'", 13, "there is no node \"n9\""),
    ] {
        let manifest = good.replace("old", "new") + &route("b.test", keys);
        node.try_apply(&manifest, "").await.refused(&[&format!("zarpa.toml:{line}: "), cause]);
        let refused = node.try_apply(&manifest, "--json").await;
        let document: serde_json::Value = serde_json::from_str(&refused.stdout).unwrap();
        assert_eq!(
            (refused.code, &document["verdict"], &document["errors"][0]["line"]),
            (Some(1), &json!("invalid"), &json!(line))
        );
    }
    assert_eq!(node.get("a.test").await.body, "old");
}

#[tokio::test]
async fn check_needs_no_node_and_covers_every_environment() {
    let offline = Node::new("");
    let manifest = format!("{WEB}{}", route("a.test", "app = 'web'"));
    offline.write("zarpa.toml", format!("\u{feff}{}", manifest.replace('\n', "\r\n")));
    assert_contains(&offline.zctl("check -f zarpa.toml").await.succeeded(), "1 app and 1 route");

    offline.write("zarpa.toml", manifest + "[[environments.qa.routes]]\nhost = 'qa.test'\napp = 'shared'\n");
    offline.zctl("check").await.refused(&["zarpa.toml:10:", "no app \"shared\" in default/qa"]);
    offline.zctl("check --assume-app shared").await.succeeded();
    offline.zctl("check -f absent.toml").await.refused(&["absent.toml", "No such file"]);
    assert!(!offline.path("data").exists());
}

#[tokio::test]
async fn a_manifest_past_a_limit_is_refused_with_the_limit() {
    let offline = Node::new("");
    std::fs::File::create(offline.path("huge.toml")).unwrap().set_len((64 << 20) + 1).unwrap();
    offline.zctl("check -f huge.toml").await.refused(&["64 MiB"]);
    offline.zctl("apply -f /dev/zero --max-manifest-size 1KiB").await.refused(&["1 KiB"]);
    offline.write("deep.toml", format!("a = {}", "[{ a = ".repeat(100_000)));
    offline.zctl("check -f deep.toml").await.refused(&["deep.toml:1:", "32 levels"]);
}

#[tokio::test]
async fn routes_are_added_replaced_explained_and_removed_by_hand() {
    let (first, second) = (Origin::start(H1).await.saying("first"), Origin::start(H1).await.saying("second"));
    let node = Node::serving(&(first.app("web") + &route("owned.test", "app = 'web'"))).await;
    for origin in [&first, &second] {
        node.zctl(&format!("routes add A.test/api --to http://{} --node n1 --tls off --strip-prefix", origin.address))
            .await
            .succeeded();
    }
    node.zctl("routes add b.test --app web --tls off").await.succeeded();
    assert_eq!((&*node.get("a.test/api").await.body, &*node.get("b.test").await.body), ("second", "first"));
    assert_contains(&node.zctl("routes").await.succeeded(), &format!("/api  off  a-test-api  {}", second.address));

    let explained = node.zctl("routes explain http://A.test:80/x/../api/cart?id=1 --json").await.json();
    assert_eq!(
        (&explained["route"]["app"], &explained["forwarded_target"]),
        (&json!("a-test-api"), &json!("/cart?id=1"))
    );
    assert_contains(&node.zctl("routes explain a.test/api").await.succeeded(), &format!("{}, healthy", second.address));
    node.zctl("routes explain a.test/apiary").await.refused(&["404", "no route"]);

    node.zctl("routes add owned.test --app web").await.refused(&["belongs to the manifest \"zarpa.toml\""]);
    node.zctl("routes rm owned.test").await.refused(&["belongs to the manifest \"zarpa.toml\""]);
    node.zctl("routes add c.test --app ghost").await.refused(&["no app \"ghost\""]);
    node.try_apply("", "--prune").await.refused(&["app web can't be removed", "route b.test/"]);

    assert_eq!(node.zctl("routes rm a.test/api --json").await.json()["changes"].as_array().unwrap().len(), 2);
    assert_eq!(node.get("a.test/api").await.head.status, 404);
    node.zctl("routes rm a.test/api").await.refused(&["there is no route a.test/api"]);
}

#[tokio::test]
async fn removing_much_needs_prune_and_leaves_other_owners_alone() {
    let hosts = |names: &[&str]| names.iter().map(|host| route(host, "respond = 200")).collect::<String>();
    let node = Node::serving(&hosts(&["a.test", "b.test", "c.test"])).await;
    node.write("other.toml", hosts(&["other.test"]));
    node.zctl("apply -f other.toml").await.succeeded();

    node.try_apply(&hosts(&["a.test"]), "").await.refused(&["2 of the manifest's 3 routes", "--prune"]);
    node.try_apply(&hosts(&["a.test", "b.test"]), "").await.succeeded();
    node.try_apply(&hosts(&["a.test", "other.test"]), "").await.refused(&["zarpa.toml:7:", "\"other.toml\""]);
    node.try_apply("", "--prune").await.succeeded();
    assert_eq!((node.get("a.test").await.head.status, node.get("other.test").await.head.status), (404, 200));
}

#[tokio::test]
async fn an_export_applies_again_unchanged_with_its_owners_and_without_keys() {
    let (node, authority) = (Node::start("").await, Authority::new());
    node.write("own.pem", authority.issue("own.test").concat());
    node.write("ca.pem", authority.pem());
    let secure =
        "[apps.secure]\nupstreams = ['https://127.0.0.1:1']\ntls = { ca = 'ca.pem', server_name = 'x.test' }\n";
    node.apply(&format!("{WEB}{secure}{}", route("own.test", "app = 'secure'\ntls = { cert = 'own.pem' }"))).await;
    node.zctl("routes add hand.test --to :1 --health /up").await.succeeded();

    let exported = node.zctl("export").await.succeeded();
    assert!(!exported.contains("PRIVATE"), "{exported}");
    node.write("exported.toml", &exported);
    node.zctl("check -f exported.toml").await.succeeded();
    assert_eq!(node.zctl("apply -f exported.toml --json").await.json()["changes"], json!([]));

    let other = Node::start("").await;
    other.try_apply(&exported, "").await.refused(&["has no such certificate"]);
    other.write("own.pem", std::fs::read(node.path("own.pem")).unwrap());
    let stored = exported.lines().find(|line| line.contains("stored")).unwrap();
    other.apply(&exported.replace(stored, "tls = { cert = 'own.pem' }")).await;
    assert_eq!(other.zctl("export").await.succeeded(), exported);
    other.zctl("routes rm hand.test").await.succeeded();
}

#[tokio::test]
async fn wrong_usage_exits_with_2() {
    for arguments in [
        "",
        "frobnicate",
        "routes add a.test",
        "routes add a.test --to :1 --app x",
        "serve --http nowhere",
        "serve --threads 0",
    ] {
        assert_eq!(Node::new("").zctl(arguments).await.code, Some(2), "{arguments}");
    }
}

#[tokio::test]
async fn every_flag_of_serve_is_also_a_variable() {
    let help = run(zctl().args(["serve", "--help"]).env("COLUMNS", "1000")).await.succeeded();
    let flags: Vec<_> = help
        .split(" --")
        .skip(1)
        .filter_map(|rest| rest.split_once(" <").map(|(flag, _)| flag))
        .filter(|flag| !flag.contains([' ', '\n']))
        .collect();
    assert!(flags.len() > 20, "{help}");
    for flag in flags.into_iter().chain(["prune"]) {
        assert_contains(&help, &format!("[env: ZARPA_{}", flag.to_uppercase().replace('-', "_")));
    }
}

#[tokio::test]
async fn completions_load_in_bash() {
    let script = run(zctl().args(["completions", "bash"])).await.succeeded();
    let offline = Node::new("");
    offline.write(
        "zctl.bash",
        script + "\nCOMP_WORDS=(zctl rou); COMP_CWORD=1; _zctl zctl rou zctl; echo ${COMPREPLY[@]}",
    );
    assert_eq!(run(tokio::process::Command::new("bash").arg(offline.path("zctl.bash"))).await.succeeded(), "routes\n");
}
