//! `zctl exec`, `zctl top` and `zctl port-forward`

use std::io::{IsTerminal, stdin, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::json;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};
use zarpa_proto::units::format_size;
use zarpa_proto::v1::frame::Kind;
use zarpa_proto::v1::{self, ListReleasesRequest, Opening, Process, Terminal, Visit, visit};
use zarpa_proto::visit::{End, Inbox, Outbox};

use super::Global;
use crate::client::Client;
use crate::output;

#[derive(Args)]
pub(super) struct Which {
    app: String,
    /// The instance on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The instance whose id, as `zctl ps` lists it, starts so
    #[arg(long, value_name = "ID")]
    instance: Option<String>,
}

#[derive(Args)]
#[command(
    after_help = "It wakes an app that sleeps, and exits with the command's status.\n\nExample:\n  zctl exec api -- ls -l /data"
)]
pub(super) struct Exec {
    #[command(flatten)]
    which: Which,
    /// Give it a terminal [default: if you are at one]
    #[arg(long, short)]
    tty: bool,
    /// Give it none
    #[arg(long, short = 'T', conflicts_with = "tty")]
    no_tty: bool,
    /// As Docker has it; standard input is always passed on
    #[arg(long, short, hide = true)]
    interactive: bool,
    #[arg(trailing_var_arg = true, default_value = "sh")]
    command: Vec<String>,
}

#[derive(Args)]
#[command(after_help = "It runs until Ctrl-C.\n\nExample:\n  zctl port-forward db 15432:5432")]
pub(super) struct PortForward {
    #[command(flatten)]
    which: Which,
    /// [[ADDRESS:]LOCAL:]PORT; after a colon, no PORT is the app's own [default: a free port of 127.0.0.1 to the app's own]
    #[arg(value_parser = parse_ports, default_value = "0:", hide_default_value = true)]
    ports: (SocketAddr, u16),
}

fn parse_ports(text: &str) -> Result<(SocketAddr, u16), &'static str> {
    let (local, remote) = text.trim().rsplit_once(':').unwrap_or((text, text));
    let port = |text: &str| if text.is_empty() { Ok(0) } else { text.trim().parse() };
    let local = local.parse().or_else(|_| port(local).map(|port| (Ipv4Addr::LOCALHOST, port).into()));
    local.ok().zip(port(remote).ok()).ok_or("write PORT, LOCAL:PORT or ADDRESS:LOCAL:PORT")
}

impl Which {
    fn opening(&self, global: &Global, kind: Option<visit::Kind>) -> Opening {
        let ((project, environment), flag) = (global.place(), |flag: &Option<String>| flag.clone().unwrap_or_default());
        let visit = Some(Visit { instance: 0, kind });
        Opening {
            project,
            environment,
            app: self.app.clone(),
            node: flag(&self.node),
            instance: flag(&self.instance),
            visit,
            transfer: None,
        }
    }

    pub(super) async fn top(self, global: &Global) -> Result<()> {
        let reply = global.client()?.read(async |api| api.inside.top(self.opening(global, None)).await).await?;
        reply.missing.iter().for_each(|why| output::note(format_args!("warning: {}", output::plain(why))));
        let document = |Process { pid, user, cpu_seconds, memory_bytes, command, node, instance }: &_| json!({ "node": node, "instance": instance, "pid": pid, "user": user, "cpu_seconds": cpu_seconds, "memory_bytes": memory_bytes, "command": command });
        output::listing(
            global.json,
            &reply.processes,
            document,
            ["NODE", "INSTANCE", "PID", "USER", "CPU", "MEMORY", "COMMAND"],
            |it| {
                let (cpu, memory) = (format!("{}s", it.cpu_seconds), format_size(it.memory_bytes as usize));
                [
                    it.node.clone(),
                    it.instance.clone(),
                    it.pid.to_string(),
                    it.user.clone(),
                    cpu,
                    memory,
                    it.command.clone(),
                ]
            },
        );
        Ok(())
    }
}

/// While this lives, each key goes to the command.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let (before, mut raw) = termios::tcgetattr(stdin()).map(|it| (it.clone(), it)).ok()?;
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

fn terminal() -> Terminal {
    let size = termios::tcgetwinsize(stdout()).ok().filter(|size| size.ws_col > 0);
    let (columns, rows) = size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()));
    Terminal { columns, rows, name: std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned()) }
}

impl Exec {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let has_tty = self.tty || (!self.no_tty && stdin().is_terminal() && stdout().is_terminal());
        let (mut resized, mut ended) = (signal(SignalKind::window_change())?, signal(SignalKind::terminate())?);
        let exec = v1::Exec { command: self.command, terminal: has_tty.then(terminal) };
        let mut client = global.client()?;
        let End { inbox, outbox } = client.visit(self.which.opening(global, Some(visit::Kind::Exec(exec)))).await?;
        let _raw = has_tty.then(RawMode::enter);
        let keys: Outbox = outbox.clone();
        tokio::spawn(async move { keys.pour_all(tokio::io::stdin()).await });
        tokio::spawn(async move {
            while resized.recv().await.is_some() && outbox.send(Kind::Resize(terminal())).await.is_ok() {}
        });
        tokio::select! {
            status = show(inbox) => status,
            _ = ended.recv() => bail!("told to stop before the command had ended"),
        }
    }
}

async fn show(mut inbox: Inbox) -> Result<ExitCode> {
    async fn write(mut sink: impl AsyncWrite + Unpin, data: &[u8]) -> Result<()> {
        sink.write_all(data).await?;
        Ok(sink.flush().await?)
    }
    loop {
        match inbox
            .next()
            .await
            .context("the connection has ended before the command did, so its outcome is unknown")?
        {
            Kind::Data(data) => write(tokio::io::stdout(), &data).await?,
            Kind::Stderr(data) => write(tokio::io::stderr(), &data).await?,
            Kind::Exit(status) => return Ok(ExitCode::from(status as u8)),
            Kind::Error(why) => bail!(why),
            _ => {}
        }
    }
}

impl PortForward {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let ((local, port), (project, environment)) = (self.ports, global.place());
        let opening = self.which.opening(global, Some(visit::Kind::Port(port.into())));
        // So that a slip in the app's name is told now.
        let request = ListReleasesRequest { project, environment, app: opening.app.clone() };
        global.client()?.read(async |api| api.apps.list_releases(request.clone()).await).await?;
        let listener = TcpListener::bind(local).await.with_context(|| format!("can't listen on {local}"))?;
        let local = listener.local_addr()?;
        if global.json {
            output::raw(format!("{}\n", json!({ "listen": local.to_string() })));
        } else {
            output::line(format_args!("Forwarding {local} to app {}.", opening.app));
        }
        let accept = async {
            loop {
                let (connection, client, opening) = (listener.accept().await?.0, global.client()?, opening.clone());
                spawn_local(async move { forward(client, opening, connection).await.inspect_err(output::error) });
            }
        };
        LocalSet::new().run_until(accept).await
    }
}

async fn forward(mut client: Client, opening: Opening, mut connection: TcpStream) -> Result<()> {
    connection.set_nodelay(true)?;
    let mut end = client.visit(opening).await?;
    if let Err(error) = end.carry(&mut connection).await {
        // No reader is to take this for a clean end.
        socket2::SockRef::from(&connection).set_linger(Some(std::time::Duration::ZERO))?;
        bail!(error);
    }
    // The last of what was sent may still be on its way.
    ensure!(matches!(end.inbox.next().await, Some(Kind::Exit(_))), "a connection was cut short");
    Ok(())
}
