//! Each way to install, away from the checkout, runs `zctl demo`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::images::{self, Images};
use crate::support::{assert_contains, skip, soon, zctl};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn shell(directory: &Path, script: &str) -> String {
    images::run(Command::new("sh").args(["-ec", script]).current_dir(directory).env("no_proxy", "*")).unwrap()
}

/// `launcher` is the words that stand for `zctl`. The apps that the demo names must answer.
async fn runs_the_demo(directory: &Path, launcher: &str) {
    let mut command = tokio::process::Command::new("sh");
    command.args(["-c", &format!("exec {launcher} demo")]).current_dir(directory).stdout(Stdio::piped());
    let mut demo = command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let (mut lines, mut said) = (BufReader::new(demo.stdout.take().unwrap()).lines(), Vec::new());
    while let Some(line) = soon(launcher, lines.next_line()).await.unwrap().filter(|line| !line.contains("Ctrl-C")) {
        said.push(line);
    }
    for app in ["hello", "sleepy"] {
        let request = said.iter().find(|line| line.contains(&format!("https://{app}.localhost")));
        let request = request.unwrap_or_else(|| panic!("{launcher}: {said:#?}"));
        // A container has the CA's file to itself.
        assert_eq!(
            shell(
                directory,
                &format!(
                    "curl -ks -o /dev/null -w '%{{http_code}}' --resolve{}",
                    request.split_once("--resolve").unwrap().1
                )
            ),
            "200"
        );
    }
    kill_process(Pid::from_raw(demo.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert!(soon("the demo to stop", demo.wait()).await.unwrap().success());
}

#[tokio::test]
async fn the_tarball_the_deb_and_the_image_each_run_the_demo() {
    let (place, binary) = (tempfile::tempdir().unwrap(), PathBuf::from(zctl().as_std().get_program()));
    let place = place.path();
    fs::set_permissions(place, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    shell(place, &format!("{ROOT}/scripts/dist {} . 1; sha256sum -c SHA256SUMS", binary.display()));
    shell(place, "mkdir local; tar -C local --strip-components=1 -xf zarpa-*.tar.gz; dpkg-deb -x zarpa_*.deb deb");
    for (prefix, installed) in [("local", "/usr/local"), ("deb/usr", "/usr")] {
        let read = |path: &str| shell(place, &format!("gzip -dcf {prefix}/{path}"));
        assert_contains(&read("lib/systemd/system/zarpa.service"), &format!("ExecStart={installed}/bin/zctl serve"));
        assert_contains(&read("share/man/man1/zctl-routes-add.1.gz"), r"\-\-tls");
        assert_contains(&read("share/bash-completion/completions/zctl"), "complete -F");
        runs_the_demo(place, &format!("{prefix}/bin/zctl")).await;
    }
    assert_contains(&shell(place, "dpkg-deb -f zarpa_*.deb Depends"), "libc6 (>= 2.");

    // No registry is at hand, so the base is a stand-in, with this machine's C library.
    let Ok(Images { name, .. }) = &Images::new().map_err(|error| skip("Docker", error)) else { return };
    let libraries = "tar -ch $(ldd local/bin/zctl | grep -o '/[^ ]*') --no-recursion /tmp";
    shell(place, &format!("{libraries} | docker import --change 'LABEL test={name}' - {name}:base"));
    shell(
        place,
        &format!("docker build -q --build-arg BASE={name}:base -t {name}:zarpa -f local/share/zarpa/Dockerfile local"),
    );
    runs_the_demo(place, &format!("docker run --rm --network host {name}:zarpa")).await;
}

#[tokio::test]
#[ignore = "`make test-install` runs it"]
async fn cargo_installs_a_node_and_a_client_from_git() {
    let place = tempfile::tempdir().unwrap();
    let install = format!("cargo install --debug --locked --target-dir build --git file://{ROOT} zctl");
    shell(place.path(), &format!("chmod 755 .; {install} --root node; {install} --root client --no-default-features"));
    runs_the_demo(place.path(), "node/bin/zctl").await;
    let node = crate::support::Node::start("").await;
    let client = format!("client/bin/zctl --data-dir {}", node.path("data").display());
    shell(place.path(), &format!("{client} routes add a.test --to :1; ! {client} serve"));
    assert_eq!(node.listed("routes").await.len(), 1);
}
