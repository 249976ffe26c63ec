//! Lets a user into an instance: to run a command there, to reach a port, or to see its processes.

mod command;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;
use zarpa_proto::gate::Pass;
use zarpa_proto::v1::{Process, frame, visit};
use zarpa_proto::visit::End;

use crate::assignments::Assignment;
use crate::{Shared, docker, launched, machine};

pub(crate) const GONE: &str = "the instance is no longer there";
const WAKE_PATIENCE: Duration = Duration::from_secs(60);
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

/// Returns the last frame.
pub(crate) async fn visit(
    shared: &Shared,
    job: &Assignment,
    kind: visit::Kind,
    end: &mut End,
) -> Result<frame::Kind, String> {
    let _awake = wake(shared, job).await;
    let status = match kind {
        visit::Kind::Exec(exec) if exec.command.is_empty() => return Err("no command was given".to_owned()),
        visit::Kind::Exec(exec) if job.workload().is_command() => command::run(shared, job, &exec, end).await?,
        visit::Kind::Exec(exec) => docker::exec(shared, job, exec, end).await.map_err(|failure| failure.detail)?,
        visit::Kind::Port(port) => forward(locate(shared, job, port).await?, end).await.map(|()| 0)?,
        visit::Kind::Install(_) | visit::Kind::Chore(_) => return Err("that is not for an instance".to_owned()),
    };
    Ok(frame::Kind::Exit(status))
}

/// A visit counts as a request. An instance that lets none in may still be running, and is then most worth a look.
async fn wake(shared: &Shared, job: &Assignment) -> Option<Pass> {
    let gate = shared.config.gates.get(job.instance.id);
    if job.sleep.is_none() && job.instance.container.is_empty() {
        return gate.try_enter(true);
    }
    timeout(WAKE_PATIENCE, gate.park().ok()?).await.ok()?.ok()
}

async fn locate(shared: &Shared, job: &Assignment, port: u32) -> Result<SocketAddr, String> {
    let port = u16::try_from(port).map_err(|_| "a port is from 1 to 65535")?;
    match shared.config.gates.get(job.instance.id).address() {
        Some(own) if port == 0 => Ok(own),
        Some(own) => Ok((own.ip(), port).into()),
        None if port == 0 => Err("the instance takes no traffic, so say which port is meant".to_owned()),
        None if job.workload().is_command() => Ok((Ipv4Addr::LOCALHOST, port).into()),
        None => Ok((docker::address(shared, job).await.map_err(|failure| failure.detail)?, port).into()),
    }
}

async fn forward(address: SocketAddr, end: &mut End) -> Result<(), String> {
    let failed = |error: std::io::Error| format!("port {}: {error}", address.port());
    let connection = timeout(CONNECT_PATIENCE, TcpStream::connect(address)).await.map_err(Into::into).flatten();
    let connection = connection.map_err(failed)?;
    let _ = connection.set_nodelay(true);
    end.carry(connection).await.map_err(failed)
}

pub(crate) async fn top(shared: &Shared, job: &Assignment) -> Result<Vec<Process>, String> {
    if !job.workload().is_command() {
        return docker::top(shared, job).await.map_err(|failure| failure.detail);
    }
    let group = launched::group(&shared.config, job.instance.id).ok_or("it is not running")?;
    tokio::task::spawn_blocking(move || machine::group_processes(group)).await.map_err(|error| error.to_string())
}
