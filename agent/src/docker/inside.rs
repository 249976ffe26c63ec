//! What the engine shows of a running container, and commands that are run in it.

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::exec::{ResizeExecOptions, StartExecOptions, StartExecResults};
use bollard::models::ExecConfig;
use bollard::query_parameters::{StatsOptions, TopOptions};
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use zarpa_proto::v1::frame::Kind;
use zarpa_proto::v1::{Exec, Process};
use zarpa_proto::visit::End;

use super::PATIENCE;
use crate::Shared;
use crate::assignments::Assignment;
use crate::runtime::{Failure, Usage};

const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// Returns the exit status. The engine has no way to end a command whose user has left; its input ends.
pub(crate) async fn exec(shared: &Shared, job: &Assignment, exec: Exec, end: &mut End) -> Result<i32, Failure> {
    let (docker, tty, End { inbox, outbox }) = (shared.engine.client().await?, exec.terminal.is_some(), end);
    let config = ExecConfig {
        cmd: Some(exec.command),
        env: exec.terminal.as_ref().map(|terminal| vec![format!("TERM={}", terminal.name)]),
        tty: Some(tty),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..ExecConfig::default()
    };
    let id = docker.create_exec(&job.container(), config).await?.id;
    let started = docker.start_exec(&id, Some(StartExecOptions { tty, ..StartExecOptions::default() })).await?;
    let left = || Failure::new("", "the user has left");
    let StartExecResults::Attached { mut output, input } = started else { return Err(left()) };
    let (size, mut sizes) = watch::channel(exec.terminal);
    let resize = async {
        loop {
            let wanted = sizes.borrow_and_update().clone();
            if let Some(size) = wanted {
                let _ = docker
                    .resize_exec(&id, ResizeExecOptions { height: size.rows as u16, width: size.columns as u16 })
                    .await;
            }
            let Ok(()) = sizes.changed().await else { return };
        }
    };
    let listen = async {
        let _ = inbox.drain(input, |terminal| drop(size.send_replace(Some(terminal)))).await;
        while inbox.next().await.is_some() {}
    };
    let speak = async {
        while let Some(chunk) = output.next().await {
            let frame = match chunk? {
                LogOutput::StdErr { message } => Kind::Stderr(message),
                other => Kind::Data(other.into_bytes()),
            };
            outbox.send(frame).await.map_err(|_| left())?;
        }
        loop {
            let about = docker.inspect_exec(&id).await?;
            if about.running != Some(true) {
                return Ok(about.exit_code.unwrap_or(-1) as i32);
            }
            sleep(LOOK_AGAIN).await;
        }
    };
    tokio::select! {
        status = speak => status,
        () = listen => Err(left()),
        () = resize => Err(left()),
        () = outbox.0.closed() => Err(left()),
    }
}

pub(crate) async fn address(shared: &Shared, job: &Assignment) -> Result<IpAddr, Failure> {
    let about = shared.engine.client().await?.inspect_container(&job.container(), None).await?;
    let networks = about.network_settings.and_then(|it| it.networks).unwrap_or_default();
    let ips = networks.values().filter_map(|it| it.ip_address.as_ref()?.parse().ok());
    ips.min().ok_or_else(|| Failure::new("", "its container has no address"))
}

pub(crate) async fn top(shared: &Shared, job: &Assignment) -> Result<Vec<Process>, Failure> {
    let options = TopOptions { ps_args: "-o pid,user,time,rss,args".to_owned() };
    let listed = shared.engine.client().await?.top_processes(&job.container(), Some(options)).await?;
    let process = |columns: Vec<String>| {
        let [pid, user, time, kib, command] = <[String; 5]>::try_from(columns).ok()?;
        // It is `[DAYS-]HOURS:MINUTES:SECONDS`.
        let units = time.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
        let cpu_seconds = units.map(|(count, unit)| count.parse().unwrap_or(0_u64) * unit).sum();
        let memory_bytes = kib.parse::<u64>().ok()? << 10;
        Some(Process { pid: pid.parse().ok()?, user, cpu_seconds, memory_bytes, command, ..Process::default() })
    };
    Ok(listed.processes.unwrap_or_default().into_iter().filter_map(process).collect())
}

pub(crate) async fn usage(shared: &Shared, job: &Assignment) -> Option<Usage> {
    let options = StatsOptions { stream: false, one_shot: true };
    let mut stats = pin!(shared.engine.client().await.ok()?.stats(&job.container(), Some(options)));
    let stats = timeout(PATIENCE, stats.next()).await.ok()??.ok()?;
    let (memory, cpu_ns) = (stats.memory_stats?, stats.cpu_stats?.cpu_usage?.total_usage?);
    // The kernel would give these caches up before it met the limit.
    let cached = memory.stats.and_then(|it| it.get("total_inactive_file").or(it.get("inactive_file")).copied());
    Some(Usage { cpu_ns, memory_bytes: memory.usage?.saturating_sub(cached.unwrap_or(0)) })
}
