//! Runs a user's command beside a `command` app's instance.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use tokio::process::{Child, Command};
use tokio::time::sleep;
use zarpa_kernel::terminal::Terminal;
use zarpa_proto::v1::frame::Kind;
use zarpa_proto::v1::{self, Exec};
use zarpa_proto::visit::{End, Inbox, Outbox};

use crate::Shared;
use crate::assignments::Assignment;
use crate::launched::signal;
use crate::launcher::Launcher;

/// Whatever has left the command's group may keep its output open.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Nothing of it outlives the visit.
struct Group(u32);

impl Drop for Group {
    fn drop(&mut self) {
        signal(self.0, Signal::KILL);
    }
}

pub(super) async fn run(shared: &Shared, job: &Assignment, exec: &Exec, end: &mut End) -> Result<i32, String> {
    let launcher = Launcher::new(shared, job).await.map_err(|failure| failure.detail)?;
    let port = shared.config.gates.get(job.instance.id).address().map(|address| address.port());
    let connect = |command: &mut Command| match &exec.terminal {
        Some(terminal) => {
            let attached = Terminal::attach(command.env("TERM", &terminal.name).as_std_mut())?;
            resize(&attached, terminal);
            Ok(Some(attached))
        }
        None => {
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            Ok(None)
        }
    };
    let spawned = launcher.spawn(&exec.command, port, connect);
    let (mut child, terminal) = spawned.map_err(|error| format!("{:?} can't be run: {error}", exec.command[0]))?;
    let (End { inbox, outbox }, pipes) = (end, (child.stdin.take(), child.stdout.take(), child.stderr.take()));
    let ended = match (&terminal, pipes) {
        (Some(terminal), _) => {
            let input = async |inbox: &mut Inbox| inbox.drain(terminal, |size| resize(terminal, &size)).await;
            attend(child, (inbox, outbox), input, outbox.pour(terminal, Kind::Data)).await
        }
        (None, (Some(stdin), Some(stdout), Some(stderr))) => {
            let output = async { tokio::try_join!(outbox.pour(stdout, Kind::Data), outbox.pour(stderr, Kind::Stderr)) };
            attend(child, (inbox, outbox), async |inbox: &mut Inbox| inbox.drain(stdin, drop).await, output).await
        }
        _ => Err(io::ErrorKind::BrokenPipe.into()),
    };
    ended.map_err(|error| error.to_string())
}

fn resize(terminal: &Terminal, size: &v1::Terminal) {
    terminal.resize(size.columns as u16, size.rows as u16);
}

/// Returns the exit status, as a shell would give it.
async fn attend(
    mut child: Child,
    (inbox, outbox): (&mut Inbox, &Outbox),
    input: impl AsyncFnOnce(&mut Inbox) -> io::Result<()>,
    output: impl Future,
) -> io::Result<i32> {
    let group = Group(child.id().ok_or(io::ErrorKind::NotFound)?);
    let listen = async {
        let _ = input(inbox).await;
        while inbox.next().await.is_some() {}
    };
    let (mut output, mut has_output) = (std::pin::pin!(output), true);
    let mut listen = std::pin::pin!(listen);
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            _ = &mut output, if has_output => has_output = false,
            () = &mut listen => return Err(io::ErrorKind::BrokenPipe.into()),
            () = outbox.0.closed() => return Err(io::ErrorKind::BrokenPipe.into()),
        }
    };
    drop(group);
    // A user who reads slowly still gets all of it.
    while has_output {
        tokio::select! {
            _ = &mut output => has_output = false,
            () = sleep(LAST_WORDS) => has_output = outbox.0.capacity() < outbox.0.max_capacity(),
        }
    }
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()))
}
