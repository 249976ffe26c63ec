//! The real Pebble, with its name server, on one loopback address. The benchmarks use it too.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Where it validates, and so where nodes have to listen.
const HTTP_PORT: u16 = 18080;
const HTTPS_PORT: u16 = 18443;

#[derive(Default)]
pub(crate) struct Settings {
    /// Of its certificates, in seconds; by default 90 days.
    pub(crate) lifetime: Option<u64>,
    /// In place of its own name server.
    pub(crate) resolver: Option<String>,
    /// An id and a key, which it then demands.
    pub(crate) binding: Option<(&'static str, &'static str)>,
}

/// Killed when dropped.
pub(crate) struct Pebble {
    pub(crate) ip: String,
    pub(crate) resolver: String,
    /// The root of what it issues, in PEM. It is new at each start.
    pub(crate) root: String,
    processes: Vec<Child>,
    directory: TempDir,
}

impl Pebble {
    /// It validates for real, and rejects a quarter of all good nonces. No name resolves at first.
    pub(crate) fn start(ip: &str, settings: Settings) -> Self {
        let resolver = settings.resolver.unwrap_or_else(|| format!("{ip}:8053"));
        let directory = tempfile::tempdir().unwrap();
        let mut pebble = Self { ip: ip.to_owned(), resolver, root: String::new(), processes: Vec::new(), directory };
        let own = rcgen::generate_simple_self_signed([ip.to_owned()]).unwrap();
        fs::write(pebble.path("tls.pem"), own.cert.pem()).unwrap();
        fs::write(pebble.path("both.pem"), own.cert.pem() + &own.signing_key.serialize_pem()).unwrap();
        let config = json!({ "pebble": {
            "listenAddress": format!("{ip}:14000"),
            "managementListenAddress": format!("{ip}:15000"),
            "certificate": "both.pem",
            "privateKey": "both.pem",
            "httpPort": HTTP_PORT,
            "tlsPort": HTTPS_PORT,
            "certificateValidityPeriod": settings.lifetime.unwrap_or(90 * 86_400),
            "externalAccountBindingRequired": settings.binding.is_some(),
            "externalAccountMACKeys": settings.binding.into_iter().collect::<Value>(),
        }});
        fs::write(pebble.path("config.json"), config.to_string()).unwrap();
        let listeners = format!("-dns01={ip}:8053 -management={ip}:8055 -http01= -https01= -tlsalpn01=");
        pebble.spawn("pebble-challtestsrv", &format!("{listeners} -defaultIPv4= -defaultIPv6="), &[8053, 8055]);
        pebble.start_ca();
        pebble
    }

    fn spawn(&mut self, program: &str, arguments: &str, ports: &[u16]) {
        let log = File::options().create(true).append(true).open(self.path(&format!("{program}.log"))).unwrap();
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .current_dir(self.directory.path())
            .stderr(log.try_clone().unwrap())
            .stdout(log);
        command.envs([("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "25"), ("PEBBLE_AUTHZREUSE", "0")]);
        self.processes
            .push(command.spawn().unwrap_or_else(|error| panic!("{program}: {error}; `make test` installs it")));
        let started = Instant::now();
        while !ports.iter().all(|port| TcpStream::connect((&*self.ip, *port)).is_ok()) {
            assert!(started.elapsed() < Duration::from_secs(60), "{program} does not listen");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// It remembers nothing from before.
    pub(crate) fn start_ca(&mut self) {
        self.spawn("pebble", &format!("-config config.json -dnsserver {}", self.resolver), &[14000, 15000]);
        self.root = self.curl(&["--cacert", "tls.pem", &format!("https://{}:15000/roots/0", self.ip)]);
    }

    pub(crate) fn stop_ca(&mut self) {
        self.processes.drain(1..).for_each(end);
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// For `zctl acme set`.
    pub(crate) fn flags(&self) -> String {
        let (ip, root, resolver) = (&self.ip, self.path("tls.pem"), &self.resolver);
        format!(
            "--email ops@shop.example --directory https://{ip}:14000/dir --root {} --resolver {resolver}",
            root.display()
        )
    }

    fn curl(&self, arguments: &[&str]) -> String {
        let ran = Command::new("curl")
            .args(["-sSf", "--noproxy", "*"])
            .args(arguments)
            .current_dir(self.directory.path())
            .output()
            .unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
        String::from_utf8(ran.stdout).unwrap()
    }

    /// Such as `add-a`, of its name server.
    pub(crate) fn tell_dns(&self, command: &str, body: &Value) {
        self.curl(&["-d", &body.to_string(), &format!("http://{}:8055/{command}", self.ip)]);
    }

    pub(crate) fn point_all_at(&self, ip: &str) {
        self.tell_dns("set-default-ipv4", &json!({ "ip": ip }));
    }

    /// The lines of its log that hold `part`.
    pub(crate) fn count(&self, part: &str) -> usize {
        fs::read_to_string(self.path("pebble.log")).unwrap().lines().filter(|line| line.contains(part)).count()
    }

    pub(crate) fn orders(&self) -> usize {
        self.count("Added order")
    }
}

fn end(mut process: Child) {
    let _ = process.kill().and_then(|()| process.wait());
}

impl Drop for Pebble {
    fn drop(&mut self) {
        self.processes.drain(..).for_each(end);
    }
}
