//! An instance that is a container: one of this node's own, or one that somebody else started.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use async_trait::async_trait;
use bollard::Docker;
use bollard::errors::Error;
use bollard::exec::StartExecResults;
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum, ExecConfig, HostConfig,
    HostConfigLogConfig,
};
use bollard::query_parameters::{CreateContainerOptions, RemoveContainerOptions, StopContainerOptions};
use futures_util::StreamExt;
use tokio::sync::Notify;
use tokio::time::timeout;
use zarpa_proto::v1::LogLine;

use super::output::Output;
use super::{PATIENCE, image, is_missing, labels, mounts};
use crate::assignments::Assignment;
use crate::runtime::{Failure, Presence, Rights, Runtime, STOP_PATIENCE, Seen, Usage, variables};
use crate::{Shared, machine, secrets};

/// For an image that exposes none.
const DEFAULT_PORT: u32 = 8080;

pub(crate) struct Container {
    shared: Arc<Shared>,
    job: Assignment,
    /// The name of our own, or the id of another's.
    name: String,
    rights: Rights,
    network: Option<Arc<str>>,
    output: Output,
    /// Its process and its id, as last seen.
    identity: (u32, String),
    exit_status: Option<i32>,
    /// It was last seen with an earlier release of its instance.
    is_outdated: bool,
}

/// Stops a container, in whatever state it is. One that is paused would not hear SIGTERM.
async fn halt(docker: &Docker, name: &str) -> Result<(), Error> {
    let _ = docker.unpause_container(name).await;
    let options = StopContainerOptions { signal: None, t: Some(STOP_PATIENCE.as_secs() as i32) };
    docker
        .stop_container(name, Some(options))
        .await
        .or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
}

pub(super) async fn discard(docker: &Docker, name: &str) -> Result<(), Error> {
    halt(docker, name).await?;
    let removed =
        docker.remove_container(name, Some(RemoveContainerOptions { v: true, force: true, link: false })).await;
    removed.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
}

impl Container {
    pub(crate) fn new(shared: Arc<Shared>, job: &Assignment, stirred: &Arc<Notify>) -> Self {
        let (instance, release, is_own) = (&job.instance, &job.release, job.instance.container.is_empty());
        let name = job.container();
        shared.engine.keepers.lock().insert(name.clone(), Arc::downgrade(stirred));
        let blank = LogLine { instance: instance.id, release: instance.release, ..LogLine::default() };
        Self {
            rights: if is_own { Rights::All } else { Rights::None },
            network: is_own
                .then(|| shared.engine.networks.claim(&shared.config, &release.project, &release.environment)),
            output: Output::new(shared.clone(), job.app.clone(), blank),
            identity: Default::default(),
            exit_status: None,
            is_outdated: false,
            job: job.clone(),
            shared,
            name,
        }
    }

    fn own_port(&self) -> Option<u16> {
        let exposed = self.job.release.pin.as_ref().map(|pin| pin.port).filter(|port| *port > 0);
        u16::try_from(self.job.workload().port.or(exposed).unwrap_or(DEFAULT_PORT)).ok().filter(|port| *port > 0)
    }

    async fn create(&self, docker: &Docker, network: &str) -> Result<(), Failure> {
        let (Shared { config, engine, .. }, release) = (&*self.shared, &self.job.release);
        let workload = secrets::fill_in(&self.shared, &self.job).await?;
        let (reference, found) = image::obtain(docker, &self.shared, &self.job).await?;
        let mounts = mounts::prepare(docker, config, &self.job, &reference).await?;
        let dns = engine.networks.ensure(docker, &self.shared, network).await?;
        // An init passes SIGTERM on, which process 1 ignores by default. But s6 insists on being process 1.
        let has_own_init = found
            .config
            .and_then(|it| it.entrypoint)
            .is_some_and(|it| self.job.run.is_none() && it.first().is_some_and(|first| first == "/init"));
        let memory = Some(workload.memory_bytes.cast_signed()).filter(|limit| *limit > 0);
        let rotation =
            [("max-size", "10m"), ("max-file", "2")].map(|(option, value)| (option.to_owned(), value.to_owned()));
        let host_config = HostConfig {
            init: Some(!workload.no_init && !has_own_init),
            nano_cpus: Some(i64::from(workload.cpu_millis) * 1_000_000).filter(|limit| *limit > 0),
            memory,
            dns,
            mounts: Some(mounts),
            network_mode: Some(network.to_owned()),
            log_config: Some(HostConfigLogConfig { typ: Some("json-file".to_owned()), config: Some(rotation.into()) }),
            ..HostConfig::default()
        };
        let number = release.number.to_string();
        let about = [
            ("project", &*release.project),
            ("environment", &release.environment),
            ("app", &release.app),
            ("release", &number),
            ("name", &self.name),
        ];
        let body = ContainerCreateBody {
            image: Some(reference),
            env: Some(variables(&workload, self.own_port()).map(|(name, value)| format!("{name}={value}")).collect()),
            entrypoint: self.job.run.as_ref().map(|job| job.command.clone()),
            cmd: Some(workload.args).filter(|args| !args.is_empty()),
            labels: Some(labels::of_own(config, &about)),
            host_config: Some(host_config),
            ..ContainerCreateBody::default()
        };
        let options = CreateContainerOptions { name: Some(self.name.clone()), ..CreateContainerOptions::default() };
        Ok(docker.create_container(Some(options), body).await.map(drop)?)
    }

    fn read(&mut self, about: ContainerInspectResponse) -> Seen {
        let (state, config) = (about.state.unwrap_or_default(), about.config.unwrap_or_default());
        let (mut port, labels) = (self.own_port(), config.labels.unwrap_or_default());
        let has_run = state.status != Some(ContainerStateStatusEnum::CREATED) && state.running != Some(true);
        self.exit_status = state.exit_code.filter(|_| has_run).map(|code| code as i32);
        self.is_outdated = labels.get("zarpa.release") != Some(&self.job.release.number.to_string());
        if self.network.is_none() {
            (self.rights, port) = (
                labels::rights(&labels).unwrap_or(Rights::None),
                labels::port(&labels, image::tcp_ports(config.exposed_ports)).ok(),
            );
        }
        if state.running != Some(true) || state.restarting == Some(true) {
            return Seen::Stopped(match state.exit_code.unwrap_or_default() {
                _ if state.oom_killed == Some(true) => "ran out of memory".to_owned(),
                code => format!("exited with status {code}"),
            });
        }
        let networks = about.network_settings.and_then(|it| it.networks).unwrap_or_default();
        let is_alone = !networks.contains_key("host");
        let mut ips: Vec<IpAddr> = networks.values().filter_map(|it| it.ip_address.as_ref()?.parse().ok()).collect();
        ips.sort_unstable();
        ips.extend((!is_alone).then_some(IpAddr::from(Ipv4Addr::LOCALHOST)));
        self.identity = (state.pid.unwrap_or_default() as u32, about.id.unwrap_or_default());
        let addresses = ips.into_iter().filter_map(|ip| Some(SocketAddr::new(ip, port?))).collect();
        let presence = Presence { pid: self.identity.0, addresses, is_alone };
        if state.paused == Some(true) { Seen::Paused(presence) } else { Seen::Running(presence) }
    }

    async fn inspect(&mut self, docker: &Docker) -> Result<Seen, Failure> {
        match docker.inspect_container(&self.name, None).await {
            Err(error) if is_missing(&error) => Ok(Seen::Stopped("was removed".to_owned())),
            about => Ok(self.read(about?)),
        }
    }

    async fn docker(&self) -> Result<Docker, Failure> {
        self.shared.engine.client().await.cloned()
    }
}

#[async_trait]
impl Runtime for Container {
    async fn look(&mut self) -> Result<Seen, Failure> {
        let docker = self.docker().await?;
        let seen = self.inspect(&docker).await?;
        // A run may have ended while the node was down.
        if (!matches!(seen, Seen::Stopped(_)) || self.job.run.is_some()) && !self.output.is_copying() {
            self.output.follow(&docker, &self.name);
        }
        Ok(seen)
    }

    fn exit_status(&self) -> Option<i32> {
        self.exit_status
    }

    async fn prepare(&self) -> Result<(), Failure> {
        secrets::fill_in(&self.shared, &self.job).await?;
        image::obtain(&self.docker().await?, &self.shared, &self.job).await.map(drop)
    }

    async fn start(&mut self) -> Result<Seen, Failure> {
        let docker = self.docker().await?;
        let Some(network) = self.network.clone() else {
            if let Seen::Paused(_) = self.look().await? {
                self.resume().await?;
            }
            return self.look().await;
        };
        // Its release may have changed while the node was down, and its volumes are to be looked at before each start.
        if self.job.release.has_volumes()
            && (matches!(self.inspect(&docker).await?, Seen::Stopped(_)) || self.is_outdated)
        {
            self.output.finish().await;
            discard(&docker, &self.name).await?;
        }
        match docker.start_container(&self.name, None).await {
            Ok(()) => {}
            // Either it is missing, or its network has been pruned.
            Err(error) if is_missing(&error) => {
                discard(&docker, &self.name).await?;
                self.create(&docker, &network).await?;
                docker.start_container(&self.name, None).await?;
            }
            Err(error) => docker.unpause_container(&self.name).await.map_err(|_| error)?,
        }
        let seen = self.inspect(&docker).await;
        self.output.follow(&docker, &self.name);
        seen
    }

    async fn pause(&mut self) -> Result<(), Failure> {
        if self.rights == Rights::None {
            return Err(Failure::new("", "its container has no label zarpa.sleep"));
        }
        Ok(self.docker().await?.pause_container(&self.name).await?)
    }

    async fn resume(&mut self) -> Result<(), Failure> {
        if self.rights == Rights::None {
            return Err(Failure::new("the app is paused", "somebody has paused its container"));
        }
        Ok(self.docker().await?.unpause_container(&self.name).await?)
    }

    async fn stop(&mut self) -> Result<(), Failure> {
        if self.rights == Rights::All { Ok(halt(&self.docker().await?, &self.name).await?) } else { Ok(()) }
    }

    async fn remove(&mut self) -> Result<(), Failure> {
        if self.rights != Rights::All || self.shared.engine.url.is_none() {
            self.let_go().await;
            return Ok(());
        }
        let docker = self.docker().await?;
        halt(&docker, &self.name).await?;
        self.output.finish().await;
        discard(&docker, &self.name).await?;
        self.network = None;
        self.shared.engine.networks.sweep(&docker, &self.shared).await;
        Ok(())
    }

    async fn let_go(&mut self) {
        if let Rights::Pause(_) = self.rights {
            let _ = timeout(PATIENCE, self.resume()).await;
        }
    }

    async fn reclaim(&self) {
        let (pid, id) = self.identity.clone();
        // Not waited for, so that a wake need not be either.
        tokio::task::spawn_blocking(move || machine::reclaim(pid, &id));
    }

    async fn exec(&self, command: &[String]) -> Result<Result<(), String>, Failure> {
        let run = async {
            let (docker, cmd) = (self.docker().await?, Some(command.to_vec()));
            let config =
                ExecConfig { cmd, attach_stdout: Some(true), attach_stderr: Some(true), ..ExecConfig::default() };
            let id = docker.create_exec(&self.name, config).await?.id;
            if let StartExecResults::Attached { output, .. } = docker.start_exec(&id, None).await? {
                output.take_while(|chunk| std::future::ready(chunk.is_ok())).count().await;
            }
            Ok::<_, Failure>(docker.inspect_exec(&id).await?.exit_code)
        };
        Ok(match run.await? {
            Some(0) => Ok(()),
            code => Err(format!("it exited with status {}", code.unwrap_or(-1))),
        })
    }

    async fn usage(&self) -> Option<Usage> {
        super::usage(&self.shared, &self.job).await
    }

    fn rights(&self) -> Rights {
        self.rights
    }
}
