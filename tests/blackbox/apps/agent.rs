//! What a node does to its containers and processes.

use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Site, docker, said, web};
use crate::support::{Node, assert_contains, eventually, route};

/// A real docker-registry, where `ci` logs in with `secret`.
struct Registry(Child);

impl Registry {
    async fn start(site: &Site, address: &str) -> Self {
        let root = site.directory.path().display();
        std::fs::write(site.file("users"), "ci:$2b$04$yTl10qsfe5yi77/de3otUO5L0jQM9mipxyAmcCxJK03cARpiK5i0S\n")
            .unwrap();
        let config = format!(
            "version: 0.1\nstorage: {{ filesystem: {{ rootdirectory: {root}/images }} }}\nhttp: {{ addr: '{address}' }}\n\
             auth: {{ htpasswd: {{ realm: test, path: {root}/users }} }}\n"
        );
        std::fs::write(site.file("registry.yml"), config).unwrap();
        let mut serve = Command::new("docker-registry");
        let registry = Self(
            serve
                .arg("serve")
                .arg(site.file("registry.yml"))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        eventually(async || std::net::TcpStream::connect(address).is_ok(), |it| *it).await;
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
async fn an_image_is_pulled_with_the_projects_login_and_pinned_to_its_digest() {
    let Some(site) = Site::with_docker("", &["--role worker"]).await else { return };
    let (node, host) = (&site.nodes[0], format!("{}:15000", site.loopback(1)));
    let (_registry, image) = (Registry::start(&site, &host).await, format!("{host}/shop/web:1"));
    std::fs::write(site.file("config.json"), format!(r#"{{"auths": {{"{host}": {{"auth": "Y2k6c2VjcmV0"}}}}}}"#))
        .unwrap();
    let push = |say| {
        let local = site.image(say);
        docker(&format!("tag {local} {image}"));
        docker(&format!("--config {} push {image}", site.directory.path().display()));
        docker(&format!("rmi {local} {image}"));
    };
    push("pulled");
    let manifest = web(&format!("image = '{image}'\nplacement.node = 'n2'"));
    let denied = node.try_apply(&manifest, "").await;
    assert_eq!(denied.code, Some(1));
    assert_contains(&denied.stderr, "no basic auth credentials");

    node.write("password", "secret\n");
    let mut login = node.command(&format!("registries add {host} --username ci"));
    assert!(login.stdin(std::fs::File::open(node.path("password")).unwrap()).output().await.unwrap().status.success());
    node.apply(&manifest).await;
    assert_eq!(node.says().await, "pulled");
    let pinned = node.listed("releases web").await[0]["pinned"].as_str().unwrap().to_owned();
    assert_contains(&pinned, &format!("{host}/shop/web@sha256:"));

    // A node that has lost the image pulls that same one, wherever the tag has gone.
    node.zctl("apps scale web 0").await.succeeded();
    docker(&format!("rmi -f {}", docker(&format!("images -q {host}/shop/web"))));
    push("moved");
    node.zctl("apps scale web 1").await.succeeded();
    assert_eq!(node.says().await, "pulled");
    node.zctl("deploy web").await.succeeded();
    assert_eq!(node.says().await, "moved");
    let borrowed = node.try_apply(&format!("[apps.web]\nimage = '{image}'"), "--project other").await;
    assert_eq!(borrowed.code, Some(1), "another project has used the engine's copy: {borrowed:?}");
    for shown in
        [node.zctl("export").await.succeeded(), node.zctl("events").await.succeeded(), node.log(), site.nodes[1].log()]
    {
        assert!(!shown.contains("secret"), "{shown}");
    }
}

#[tokio::test]
async fn containers_have_limits_and_a_network_for_each_environment_and_outlive_their_node() {
    let Some(mut site) = Site::with_docker("", &[]).await else { return };
    let image = site.image("web");
    let stranger = docker(&format!("run -d --network none --label {} --label zarpa.made-by=1 {image}", site.label));
    site.nodes[0]
        .apply(&web(&format!("image = '{image}'\ncpu = 0.5\nmemory = '32MiB'\nhealth.exec = ['/server', '0']")))
        .await;
    site.nodes[0].try_apply(&format!("[apps.other]\nimage = '{image}'"), "--environment staging").await.succeeded();
    let settings = |app| -> Value {
        let id = docker(&format!("ps -q --filter label={} --filter label=zarpa.app={app}", site.label));
        serde_json::from_str::<Value>(&docker(&format!("inspect {id}"))).unwrap()[0]["HostConfig"].take()
    };
    let (web, other) = (settings("web"), settings("other"));
    assert_eq!([&web["NanoCpus"], &web["Memory"]], [500_000_000, 32 << 20]);
    assert_ne!(web["NetworkMode"], other["NetworkMode"]);

    // This one has all the labels of the node's own.
    let copy = docker(&format!(
        "commit {}",
        docker(&format!("ps -q --filter label={} --filter label=zarpa.app=web", site.label))
    ));
    let copy = docker(&format!("run -d --network none {copy}"));

    let before = site.nodes[0].page("web.test").await;
    for end in [Node::kill, Node::stop] {
        end(&mut site.nodes[0]);
        site.nodes[0].launch().await;
        assert_eq!(site.nodes[0].page("web.test").await, before);
    }
    site.nodes[0].zctl("apps rm web").await.refused(&["still used by"]);
    site.nodes[0].zctl("apps rm other --environment staging").await.succeeded();
    site.nodes[0].apply("").await;
    assert_eq!(site.containers("{{.ID}}:{{.State}}"), [copy, stranger].map(|id| format!("{}:running", &id[..12])));
    assert_eq!(docker(&format!("network ls -q --filter label={}", site.label)), "");
}

#[tokio::test]
async fn a_container_that_dies_or_is_removed_comes_back_and_a_failing_exec_check_is_named() {
    let Some(site) = Site::with_docker("", &[]).await else { return };
    let (node, image) = (&site.nodes[0], site.image("web"));
    node.apply(&web(&format!("image = '{image}'"))).await;
    for harm in ["kill", "rm -f"] {
        let before = node.page("web.test").await;
        docker(&format!("{harm} {}", site.containers("{{.ID}}")[0]));
        eventually(async || node.get("web.test").await, |reply| reply.head.status == 200 && reply.body != before).await;
    }
    let ran = node
        .try_apply(
            &web(&format!("image = '{image}'\nhealth = {{ exec = ['/server', '7'], timeout = '20s' }}")),
            "--timeout 2s",
        )
        .await;
    assert_eq!(ran.code, Some(1));
    assert_contains(&ran.stderr, "(/server 7) fails: it exited with status 7");
}

#[tokio::test]
async fn a_command_needs_the_flag_runs_unprivileged_and_ends_with_its_whole_group() {
    let mut site = Site::with_commands("", &[]).await;
    let script = format!("id -u; sleep 600 & echo $!; exec {}", site.file("server").display());
    let manifest = web(&format!("command = ['sh', '-c', '{script}']\nenv.SAY = 'web'"));
    let ran = Node::start("").await.try_apply(&manifest, "").await;
    assert_eq!(ran.code, Some(1));
    assert_contains(&ran.stderr, "runs without --allow-commands");

    site.nodes[0].apply(&manifest).await;
    let is_alive = |pid: &Value| {
        std::fs::read_to_string(format!("/proc/{}/cmdline", pid["text"].as_str().unwrap()))
            .is_ok_and(|it| it.contains("600"))
    };
    for end in [Node::kill, Node::stop] {
        let lines = site.nodes[0].listed("logs web --tail 3").await;
        assert!(lines[0]["text"] != "0" && is_alive(&lines[1]), "{lines:?}");
        end(&mut site.nodes[0]);
        site.nodes[0].launch().await;
        assert_eq!(site.nodes[0].says().await, "web");
        eventually(async || is_alive(&lines[1]), |it| !it).await;
    }
}

#[tokio::test]
async fn what_crashes_or_turns_unhealthy_is_started_again_and_holds_no_other_app_up() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    let manifest = web(&format!("{}health = {{ path = '/up', interval = '100ms' }}", site.command("web")));
    node.apply(&manifest).await;
    let sick = node.page("web.test/sicken").await;
    eventually(async || node.get("web.test").await, |reply| said(&reply.body) == "web" && reply.body != sick).await;

    site.set("crash", true);
    node.page("web.test/exit").await;
    eventually(
        async || node.listed("apps").await[0]["reason"].to_string(),
        |it| it.contains("keeps failing: it exited with status 3"),
    )
    .await;
    let other = format!(
        "[apps.other]\ncommand = ['{}']\n{}",
        site.file("server").display(),
        route("other.test", "app = 'other'")
    );
    node.apply(&(manifest + &other)).await;
    node.page("other.test").await;
    site.set("crash", false);
    node.runs(&["n1 running"]).await;
    assert_eq!(node.says().await, "web");
}

#[tokio::test]
async fn commands_that_ask_for_one_port_never_get_each_others_requests() {
    let site = Site::with_commands("", &[]).await;
    let (node, port) =
        (&site.nodes[0], std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
    let app = |name| {
        format!(
            "[apps.{name}]\n{}port = {port}\n{}",
            site.command(name),
            route(&format!("{name}.test"), &format!("app = '{name}'"))
        )
    };
    site.set("wait", true);
    node.try_apply(&(app("one") + &app("two")), "--detach").await.succeeded();
    for name in ["one", "two"] {
        eventually(async || node.listed(&format!("logs {name}")).await, |lines| !lines.is_empty()).await;
    }
    site.set("wait", false);
    for name in ["one", "two"] {
        let reply =
            eventually(async || node.get(&format!("{name}.test")).await, |reply| reply.head.status == 200).await;
        assert_eq!((said(&reply.body), node.listed(&format!("logs {name}")).await.len()), (name.to_owned(), 1));
    }
}

#[tokio::test]
async fn no_request_waits_for_a_crashed_replica_while_another_is_up() {
    let site = Site::with_commands("", &["--role worker"]).await;
    site.nodes[0].apply(&web(&(site.command("web") + "replicas = 2"))).await;
    site.set("wait", true);
    site.nodes[0].page("web.test/exit").await;
    eventually(async || site.nodes[0].zctl("ps").await.succeeded(), |listed| listed.contains("starting")).await;
    for node in site.nodes.iter().cycle().take(40) {
        assert_eq!(node.says().await, "web");
    }
}

#[tokio::test]
async fn a_developer_can_neither_declare_nor_deploy_a_command() {
    let site = Site::with_commands("", &[]).await;
    let node = &site.nodes[0];
    let token = node.zctl("tokens add ci --project default --role developer").await.succeeded();
    let developer = format!("--server {} --token {token}", node.address("api"));
    node.try_apply(&web(&site.command("web")), &developer).await.refused(&["only an admin"]);
    node.apply(&web(&site.command("web"))).await;
    for command in ["deploy web --force", "apps scale web 9"] {
        node.zctl(&format!("{command} {developer}")).await.refused(&["only an admin"]);
    }
    node.try_apply(&web("discovered = true\nhealth.exec = ['id']"), &developer)
        .await
        .refused(&["somebody else's container"]);
}
