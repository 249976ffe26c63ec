//! Starts the origin and the proxies in front of it, from the files in `config/`.

use std::fmt::Write;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::process::{LOAD_CORE, PROXY_CORE, Process, pinned};

pub(crate) const BODY_SIZE: usize = 1024;
const BULK_SIZE: usize = 1 << 20;
pub(crate) const OTHER_HOSTS: usize = 1000;
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    Zarpa,
    Nginx,
    Haproxy,
    Caddy,
    Traefik,
    /// Another build of Zarpa, which `ZARPA_BASELINE` names.
    Baseline,
}

/// Hosts whose routes are alike share them in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Routes {
    Alike,
    Distinct,
}

pub(crate) struct Bench {
    _origin: Process,
    origins: [u16; 2],
    directory: TempDir,
}

pub(crate) struct Proxy {
    pub(crate) kind: Kind,
    pub(crate) process: Process,
    pub(crate) http: u16,
    pub(crate) https: u16,
    /// Passes TCP on to the origin, where the proxy can.
    pub(crate) tcp: u16,
    pub(crate) tcp_bulk: u16,
    pub(crate) data_dir: PathBuf,
}

impl Kind {
    pub(crate) const ALL: [Self; 5] = [Self::Zarpa, Self::Nginx, Self::Haproxy, Self::Caddy, Self::Traefik];

    pub(crate) fn name(self) -> &'static str {
        ["Zarpa", "nginx", "HAProxy", "Caddy", "Traefik", "Baseline"][self as usize]
    }

    pub(crate) fn program(self) -> String {
        let own = std::env::var("ZARPA_PROGRAM").unwrap_or_else(|_| env!("CARGO_BIN_EXE_zctl").to_owned());
        let baseline = std::env::var("ZARPA_BASELINE").unwrap_or_default();
        [&own, "nginx", "haproxy", "caddy", "traefik", &baseline][self as usize].to_owned()
    }

    pub(crate) fn version(self) -> Result<String> {
        let flag = ["--version", "-v", "-v", "version", "version", "--version"][self as usize];
        let said = Command::new(self.program())
            .arg(flag)
            .output()
            .with_context(|| format!("{} is not installed", self.name()))?;
        let said = String::from_utf8_lossy(&[said.stdout, said.stderr].concat()).into_owned();
        let number = said.split(|c: char| !c.is_ascii_digit() && c != '.').find(|word| word.contains('.'));
        Ok(format!("{} {}", self.name(), number.unwrap_or("of unknown version")))
    }

    /// The name and the template of its configuration, and its arguments.
    fn setup(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Zarpa | Self::Baseline => (
                "zarpa-@http@.toml",
                include_str!("config/zarpa.toml"),
                "serve --data-dir @dir@/zarpa-@http@ --file @dir@/zarpa-@http@.toml --threads 1 --http 127.0.0.1:@http@ \
                 --https 127.0.0.1:@https@ --metrics 127.0.0.1:0 --api off --mesh off --docker off",
            ),
            Self::Nginx => ("nginx.conf", include_str!("config/nginx.conf"), "-e stderr -c @dir@/nginx.conf"),
            Self::Haproxy => ("haproxy.cfg", include_str!("config/haproxy.cfg"), "-db -f @dir@/haproxy.cfg"),
            Self::Caddy => ("Caddyfile", include_str!("config/Caddyfile"), "run --config @dir@/Caddyfile"),
            Self::Traefik => ("traefik.toml", include_str!("config/traefik.toml"), "--configFile @dir@/traefik.toml"),
        }
    }
}

impl Bench {
    pub(crate) fn start() -> Result<Self> {
        ensure!(std::thread::available_parallelism()?.get() >= 2, "the benchmark needs two cores");
        let directory = tempfile::tempdir()?;
        let site = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        fs::write(directory.path().join("site.pem"), site.cert.pem() + &site.signing_key.serialize_pem())?;

        let origins = free_ports()?;
        let config = directory.path().join("origin.conf");
        fs::write(&config, fill(include_str!("config/origin.conf"), directory.path(), origins, [0; 4]))?;
        fs::write(directory.path().join("bulk"), vec![b'x'; BULK_SIZE])?;
        let origin =
            run(pinned(LOAD_CORE, "nginx").args(["-e", "stderr", "-c"]).arg(config), directory.path(), origins)?;
        Ok(Self { _origin: origin, origins, directory })
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn launch(&self, kind: Kind) -> Result<Proxy> {
        self.launch_with(kind, OTHER_HOSTS, Routes::Alike)
    }

    /// Zarpa also gets a route for each of `hosts`. The others take any host as it is.
    pub(crate) fn launch_with(&self, kind: Kind, hosts: usize, routes: Routes) -> Result<Proxy> {
        let ports @ [http, https, tcp, tcp_bulk] = free_ports()?;
        let fill = |template: &str| fill(template, self.directory(), self.origins, ports);
        let (file, template, arguments) = kind.setup();
        let mut config = fill(template);
        if kind == Kind::Nginx {
            config.insert_str(0, &stream_module()?);
        }
        if kind == Kind::Zarpa {
            config += &fill(include_str!("config/zarpa-ports.toml"));
        }
        if matches!(kind, Kind::Zarpa | Kind::Baseline) {
            for host in 0..hosts {
                write!(config, "\n[[routes]]\nhost = \"site-{host}.test\"\napp = \"origin\"\ntls = \"off\"\n")?;
                if routes == Routes::Distinct {
                    writeln!(config, "rewrite = \"/site-{host}\"")?;
                }
            }
        }
        fs::write(self.directory().join(fill(file)), config)?;
        // An earlier node may have had the same port.
        let data_dir = PathBuf::from(fill("@dir@/zarpa-@http@"));
        let _ = fs::remove_dir_all(&data_dir);
        let mut command = pinned(PROXY_CORE, kind.program());
        command.args(arguments.split_whitespace().map(fill));
        // Caddy keeps files under these.
        command.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, self.directory())));
        let process = run(&mut command, self.directory(), [http, https])?;
        let proxy = Proxy { kind, process, http, https, tcp, tcp_bulk, data_dir };
        proxy.await_answers()?;
        Ok(proxy)
    }
}

impl Proxy {
    pub(crate) fn url(&self, secure: bool) -> String {
        if secure {
            format!("https://localhost:{}/secure", self.https)
        } else {
            format!("http://localhost:{}/plain", self.http)
        }
    }

    /// Load generators count a redirect as a success, so the origin's own body must be seen first.
    fn await_answers(&self) -> Result<()> {
        let answers = |secure| {
            let fetched =
                Command::new("curl").args(["-sk", "--noproxy", "*", "--max-time", "5", &self.url(secure)]).output();
            fetched.is_ok_and(|fetched| fetched.stdout.len() == BODY_SIZE)
        };
        ensure!(poll(|| answers(false) && answers(true)), "{} does not pass on the origin's answer", self.kind.name());
        Ok(())
    }
}

/// The line that gives nginx its `stream` block, unless that is built in.
fn stream_module() -> Result<String> {
    let said = String::from_utf8(Command::new("nginx").arg("-V").output()?.stderr)?;
    let flag = |name| said.split([' ', '\n', '\0']).find_map(|word| word.strip_prefix(name));
    let directory = Path::new(flag("--prefix=").unwrap_or_default()).join(flag("--modules-path=").unwrap_or("modules"));
    let line = format!("load_module {}/ngx_stream_module.so;\n", directory.display());
    Ok(if said.contains("--with-stream=dynamic") { line } else { String::new() })
}

fn fill(
    template: &str,
    directory: &Path,
    [origin1, origin2]: [u16; 2],
    [http, https, tcp, tcp_bulk]: [u16; 4],
) -> String {
    let ports = [
        ("@origin1@", origin1),
        ("@origin2@", origin2),
        ("@http@", http),
        ("@https@", https),
        ("@tcp@", tcp),
        ("@tcp_bulk@", tcp_bulk),
    ];
    let text = ports.iter().fold(template.to_owned(), |text, (name, port)| text.replace(name, &port.to_string()));
    text.replace("@body@", &"x".repeat(BODY_SIZE)).replace("@dir@", &directory.to_string_lossy())
}

fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let held = (0..N).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let ports = held.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
    Ok(std::array::from_fn(|index| ports[index].port()))
}

/// Starts a server, and waits for it to listen.
fn run(command: &mut Command, directory: &Path, ports: [u16; 2]) -> Result<Process> {
    let path = directory.join(format!("{}.log", ports[0]));
    let log = File::create(&path)?;
    let process = Process(command.stdout(log.try_clone()?).stderr(log).spawn()?);
    if !poll(|| ports.iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_ok())) {
        bail!("{command:?} did not start:\n{}", fs::read_to_string(path)?);
    }
    Ok(process)
}

fn poll(mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > START_TIMEOUT {
            return false;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    true
}
