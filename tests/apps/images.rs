//! Builds `server.rs`, and images of it on the local Docker engine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use zarpa_proto::certificate::{chain, hex, sha256};

pub(crate) fn run(command: &mut Command) -> Result<String> {
    let ran = command.output().with_context(|| format!("{command:?}"))?;
    ensure!(ran.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ran.stderr));
    Ok(String::from_utf8_lossy(&ran.stdout).trim().to_owned())
}

pub(crate) fn docker(arguments: &str) -> Result<String> {
    run(Command::new("docker").args(arguments.split_whitespace()))
}

/// Copies the program into `directory`, where any user may run it.
pub(crate) fn install_server(directory: &Path) -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf>> = OnceLock::new();
    let built = BUILT.get_or_init(|| {
        let (source, kept) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/apps/server.rs"), env!("CARGO_TARGET_TMPDIR"));
        // Apart, since another run of the tests may be at it too.
        let apart = tempfile::tempdir_in(kept)?;
        let (made, program) = (apart.path().join("server"), Path::new(kept).join("server"));
        let flags = "--edition 2024 -C target-feature=+crt-static -C strip=symbols -o".split(' ');
        run(Command::new("rustc").arg(source).args(flags).arg(&made))?;
        fs::rename(made, &program)?;
        Ok(program)
    });
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
    // By another process: a file that this one had open for writing could still be open in a fork, and so be busy.
    run(Command::new("cp").arg(built.as_ref().map_err(|error| anyhow!("{error}"))?).arg(directory))?;
    Ok(directory.join("server"))
}

/// Its images, and every container and network with its label, go when it is dropped.
pub(crate) struct Images {
    /// Starts the name of each, and is the value of their label `test`.
    pub(crate) name: String,
    directory: tempfile::TempDir,
}

impl Images {
    pub(crate) fn new() -> Result<Self> {
        docker("version")?;
        let directory = tempfile::tempdir()?;
        install_server(directory.path())?;
        run(Command::new("tar").args(["-cf", "image.tar", "server"]).current_dir(directory.path()))?;
        Ok(Self { name: format!("zt{:08x}", fastrand::u32(..)), directory })
    }

    /// The images that are made from now on also have a shell.
    #[allow(dead_code, reason = "benchmarks need none")]
    pub(crate) fn add_shell(&self) -> Result<()> {
        let steps = "mkdir bin && cp /bin/busybox bin && bin/busybox --install bin && tar -rf image.tar bin";
        run(Command::new("sh").args(["-c", steps]).current_dir(self.directory.path())).map(drop)
    }

    /// Returns the image's name. `settings` are the server's variables.
    pub(crate) fn make(&self, tag: &str, settings: &str) -> Result<String> {
        let (image, mut import) = (format!("{}:{tag}", self.name), Command::new("docker"));
        import.arg("import");
        for change in [
            r#"ENTRYPOINT ["/server"]"#,
            "EXPOSE 8080",
            &format!("LABEL test={}", self.name),
            &format!("ENV LISTEN=0.0.0.0 {settings}"),
        ] {
            import.args(["--change", change.trim()]);
        }
        run(import.arg(self.directory.path().join("image.tar")).arg(&image)).map(|_| image)
    }
}

/// What a cluster with this CA marks its containers and networks with.
pub(crate) fn cluster_label(ca: &str) -> Result<String> {
    Ok(format!("zarpa.cluster={}", hex(&sha256(&chain(ca)?[0])[..8])))
}

/// Removes whatever has this label.
pub(crate) fn remove_labelled(label: &str) {
    let stages =
        docker(&format!("images {}-stages --format {{{{.Repository}}}}:{{{{.Tag}}}}", label.replace(".cluster=", "-")));
    let _ = stages.ok().filter(|tags| !tags.is_empty()).map(|tags| docker(&format!("rmi {tags}")));
    for (list, remove) in [("ps -a", "rm -f"), ("network ls", "network rm"), ("images", "rmi -f")] {
        // The engine may still be busy with what a node last asked of it.
        for _ in 0..20 {
            let found = docker(&format!("{list} -q --filter label={label}")).unwrap_or_default();
            if found.is_empty() || docker(&format!("{remove} {found}")).is_ok() {
                break;
            }
        }
    }
}

impl Drop for Images {
    fn drop(&mut self) {
        remove_labelled(&format!("test={}", self.name));
    }
}
