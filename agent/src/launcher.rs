//! Starts a program as a `command` app's own would be started: as its user, in its directory, with its variables.

use std::path::Path;
use std::{fs, io};

use rustix::process::geteuid;
use tokio::process::{Child, Command};
use zarpa_proto::v1::Workload;

use crate::assignments::Assignment;
use crate::runtime::{Failure, variables};
use crate::{Shared, secrets};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Whom commands run as: a user and a group, or the node's own.
#[derive(Clone, Copy)]
pub struct User(Option<(u32, u32)>);

#[derive(Debug, thiserror::Error)]
pub enum UserError {
    #[error("/etc/passwd has no user {0:?} to run commands as: pass --command-user")]
    Unknown(String),
    #[error("only a node that runs as root can run commands as another user: drop --command-user")]
    NotRoot,
}

impl User {
    pub const OWN: Self = Self(None);

    /// By default `nobody` for a node that runs as root, and otherwise the node's own.
    pub fn named(name: Option<&str>) -> Result<Self, UserError> {
        if !geteuid().is_root() {
            return if name.is_some() { Err(UserError::NotRoot) } else { Ok(Self::OWN) };
        }
        let (name, users) = (name.unwrap_or("nobody"), fs::read_to_string("/etc/passwd").unwrap_or_default());
        let ids = users.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [user, _, uid, gid, ..] if user == name || uid == name => uid.parse().ok().zip(gid.parse().ok()),
            _ => None,
        });
        ids.map(Some).map(Self).ok_or_else(|| UserError::Unknown(name.to_owned()))
    }
}

pub(crate) struct Launcher {
    user: Option<User>,
    /// With the values of its secrets.
    workload: Workload,
}

impl Launcher {
    pub(crate) async fn new(shared: &Shared, job: &Assignment) -> Result<Self, Failure> {
        Ok(Self { user: shared.config.commands, workload: secrets::fill_in(shared, job).await? })
    }

    /// A program from the path also runs where its directory is closed to its user, or on another machine.
    pub(crate) fn spawn<T>(
        &self,
        words: &[String],
        port: Option<u16>,
        connect: impl Fn(&mut Command) -> io::Result<T>,
    ) -> io::Result<(Child, T)> {
        let spawn = |directory| {
            let mut command = self.command(words, port, directory)?;
            let connected = connect(&mut command)?;
            Ok::<_, io::Error>((command.spawn()?, connected))
        };
        spawn(&self.workload.directory).or_else(|error| spawn("/").map_err(|_| error))
    }

    fn command(&self, words: &[String], port: Option<u16>, directory: &str) -> io::Result<Command> {
        let user = self.user.ok_or_else(|| io::Error::other("this node runs without --allow-commands"))?;
        // There is no shell to do this.
        let port_text = port.unwrap_or_default().to_string();
        let fill = |word: &String| {
            word.strip_suffix("$PORT")
                .map_or_else(|| word.replace("${PORT}", &port_text), |start| format!("{start}{port_text}"))
        };
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(if program.contains('/') {
            Path::new(&self.workload.directory).join(program)
        } else {
            program.into()
        });
        command.args(arguments.iter().map(fill)).current_dir(directory);
        zarpa_kernel::process::in_own_session(command.as_std_mut());
        command.env_clear().env("PATH", PATH).envs(variables(&self.workload, port));
        if let Some((uid, gid)) = user.0 {
            command.uid(uid).gid(gid);
        }
        Ok(command)
    }
}
