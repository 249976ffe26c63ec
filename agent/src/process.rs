//! A `command` app's instance: a process group, which a signal pauses. It does not outlive its node.

use std::io;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{ChildStderr, ChildStdout, Command};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use zarpa_proto::v1::LogLine;

use crate::assignments::Assignment;
use crate::launched::{self, Child, signal};
use crate::launcher::Launcher;
use crate::logs::MAX_LINE;
use crate::runtime::{Failure, Presence, Runtime, STOP_PATIENCE, Seen, Usage};
use crate::{Shared, machine};

pub(crate) struct Process {
    shared: Arc<Shared>,
    job: Assignment,
    /// What each of its lines says besides its text.
    line: LogLine,
    stirred: Arc<Notify>,
    running: Option<Running>,
}

struct Running {
    presence: Presence,
    is_paused: bool,
    ended: watch::Receiver<Option<Ending>>,
}

/// In words, and as a shell would give it.
type Ending = (String, Option<i32>);

fn describe(status: io::Result<ExitStatus>) -> Ending {
    match status.map(|status| (status.code(), status.signal().unwrap_or_default())) {
        Ok((Some(code), _)) => (format!("exited with status {code}"), Some(code)),
        Ok((None, signal)) => (format!("was killed by signal {signal}"), Some(128 + signal)),
        Err(error) => (format!("was lost: {error}"), None),
    }
}

impl Process {
    pub(crate) fn new(shared: Arc<Shared>, job: &Assignment, stirred: Arc<Notify>) -> Self {
        let line = LogLine { instance: job.instance.id, release: job.instance.release, ..LogLine::default() };
        let mut process = Self { shared, job: job.clone(), line, stirred, running: None };
        process.adopt();
        process
    }

    fn alive(&self) -> Option<&Running> {
        self.running.as_ref().filter(|running| running.ended.borrow().is_none())
    }

    fn set_paused(&mut self, is_paused: bool) -> Result<(), Failure> {
        let pid = self.alive().ok_or_else(|| Failure::exited("has exited"))?.presence.pid;
        signal(pid, if is_paused { Signal::STOP } else { Signal::CONT });
        self.running.iter_mut().for_each(|running| running.is_paused = is_paused);
        Ok(())
    }

    fn launch(&mut self, launcher: &Launcher) -> io::Result<()> {
        let workload = self.job.workload();
        let port = match workload.port {
            Some(0) => None,
            port => Some(self.shared.launched.choose_port(port.unwrap_or(0) as u16)?),
        };
        let piped = |command: &mut Command| {
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
            Ok(())
        };
        let (mut child, ()) = launcher.spawn(&[workload.command, workload.args].concat(), port, piped)?;
        let output =
            [child.stdout.take().map(ChildStdout::into_owned_fd), child.stderr.take().map(ChildStderr::into_owned_fd)];
        let (pid, output) = (child.id().unwrap_or_default(), output.into_iter().flatten().flatten().collect());
        self.follow(Child { pid, port: port.unwrap_or(0), output }, async move { describe(child.wait().await) });
        Ok(())
    }

    /// One that the node's process before this one launched. Only a parent learns how a process has ended.
    fn adopt(&mut self) -> Option<()> {
        let child = launched::inherit(&self.shared.config, self.line.instance)?;
        let handle =
            zarpa_kernel::socket::watch(pidfd_open(Pid::from_raw(child.pid.cast_signed())?, PidfdFlags::empty()).ok()?)
                .ok()?;
        self.follow(child, async move {
            let _ = handle.readable().await;
            ("has exited".to_owned(), None)
        });
        Some(())
    }

    fn follow(&mut self, child: Child, end: impl Future<Output = Ending> + Send + 'static) {
        let (shared, instance, stirred, pid) =
            (self.shared.clone(), self.line.instance, self.stirred.clone(), child.pid);
        let presence =
            Presence { pid, addresses: launched::address(child.port).into_iter().collect(), is_alone: false };
        let pipe = |index: usize| pipe::Receiver::from_owned_fd(child.output.get(index)?.try_clone().ok()?).ok();
        let readers = (self.keep_lines(pipe(0), false), self.keep_lines(pipe(1), true));
        shared.launched.add(&shared.config, instance, child);
        let (tell, ended) = watch::channel(None);
        tokio::spawn(async move {
            let how = end.await;
            signal(pid, Signal::KILL);
            shared.launched.remove(&shared.config, instance);
            // So that its last words are there when its end is told.
            let _ = timeout(Duration::from_secs(1), async { tokio::join!(readers.0, readers.1) }).await;
            tell.send_replace(Some(how));
            stirred.notify_one();
        });
        self.running = Some(Running { presence, is_paused: machine::is_paused(pid), ended });
    }

    fn keep_lines(&self, pipe: Option<pipe::Receiver>, stderr: bool) -> tokio::task::JoinHandle<Option<()>> {
        let (shared, app, blank) = (self.shared.clone(), self.job.app.clone(), LogLine { stderr, ..self.line.clone() });
        tokio::spawn(async move {
            let (mut pipe, mut bytes, mut lines) = (BufReader::new(pipe?), Vec::new(), Vec::new());
            while (&mut pipe).take(MAX_LINE as u64).read_until(b'\n', &mut bytes).await.ok()? > 0 {
                let time_ns = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64;
                lines.push(LogLine {
                    time_ns,
                    text: String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).to_owned(),
                    ..blank.clone()
                });
                bytes.clear();
                if !pipe.buffer().contains(&b'\n') {
                    shared.logs.append(&app, lines.drain(..));
                }
            }
            Some(())
        })
    }
}

#[async_trait]
impl Runtime for Process {
    async fn look(&mut self) -> Result<Seen, Failure> {
        let Some(Running { presence, is_paused, ended }) = &self.running else {
            return Ok(Seen::Stopped("has not been started".into()));
        };
        Ok(match ended.borrow().clone() {
            Some((how, _)) => Seen::Stopped(how),
            None if *is_paused => Seen::Paused(presence.clone()),
            None => Seen::Running(presence.clone()),
        })
    }

    fn exit_status(&self) -> Option<i32> {
        self.running.as_ref()?.ended.borrow().as_ref()?.1
    }

    async fn start(&mut self) -> Result<Seen, Failure> {
        if self.set_paused(false).is_err() {
            let (launcher, workload) = (Launcher::new(&self.shared, &self.job).await?, self.job.workload());
            let what = format!("{:?} can't be run from {}", workload.command[0], workload.directory);
            self.launch(&launcher)
                .map_err(|error| Failure::hopeless("the app can't be started", format!("{what}: {error}")))?;
        }
        self.look().await
    }

    async fn pause(&mut self) -> Result<(), Failure> {
        self.set_paused(true)
    }

    async fn resume(&mut self) -> Result<(), Failure> {
        self.set_paused(false)
    }

    async fn stop(&mut self) -> Result<(), Failure> {
        let Some((pid, mut ended)) = self.alive().map(|it| (it.presence.pid, it.ended.clone())) else { return Ok(()) };
        [Signal::TERM, Signal::CONT].into_iter().for_each(|it| signal(pid, it));
        if timeout(STOP_PATIENCE, ended.wait_for(Option::is_some)).await.is_err() {
            signal(pid, Signal::KILL);
            let _ = ended.wait_for(Option::is_some).await;
        }
        Ok(())
    }

    async fn remove(&mut self) -> Result<(), Failure> {
        self.stop().await
    }

    async fn let_go(&mut self) {
        let _ = self.stop().await;
    }

    async fn exec(&self, command: &[String]) -> Result<Result<(), String>, Failure> {
        let port = self.alive().and_then(|it| it.presence.addresses.first()).map(SocketAddr::port);
        let silent = |command: &mut Command| {
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
            Ok(())
        };
        let launcher = Launcher::new(&self.shared, &self.job).await?;
        let status = async { launcher.spawn(command, port, silent)?.0.wait().await }.await;
        Ok(if status.as_ref().is_ok_and(ExitStatus::success) {
            Ok(())
        } else {
            Err(format!("it {}", describe(status).0))
        })
    }

    async fn usage(&self) -> Option<Usage> {
        let group = self.alive()?.presence.pid;
        tokio::task::spawn_blocking(move || machine::group_usage(group)).await.ok()?
    }
}
