//! What projects pull images with. A password is sealed, and goes only to a node that is about to pull.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::image;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Hidden, Outcome, PullLoginRequest, Registry};

use crate::lead::change::refuse;
use crate::lead::{Leader, Order};

const MAX_LOGIN: usize = 16 << 10;

impl Leader {
    pub(in crate::lead) fn login(&self, project: &str, host: &str) -> Result<Option<Registry>, Status> {
        let opened = self.open(&self.state(), &Key::registry(project, host))?;

        Ok(if let Some(Kind::Registry(registry)) = opened { Some(registry) } else { None })
    }

    pub(crate) fn pull_login(&self, node: &str, request: &PullLoginRequest) -> Result<Registry, Status> {
        let state = self.state();
        let release = state.release_on(node, request)?;

        Ok(self.login(&release.project, image::registry(&release.source()))?.unwrap_or_default())
    }

    /// Without a password, it removes the login.
    pub(crate) async fn set_registry(self: &Arc<Self>, order: &Order, given: Registry) -> Result<Outcome, Status> {
        self.change(order, |transaction| {
            let (host, password) = (given.host.trim().to_ascii_lowercase(), Hidden::text(&given.password));
            let (key, example) = (Key::registry(&given.project, &host), format!("{host}/image"));
            if image::parse(&example).is_err() || image::registry(&example) != host {
                return refuse(format!(
                    "{host:?} is not a registry: give its host, as in docker.io or registry.example.com:5000"
                ));
            }
            let action = match (transaction.state.get(&key).is_some(), password.is_empty()) {
                (false, true) => return refuse(format!("project {} has no login for {host}", given.project)),
                (true, true) => "remove",
                _ if given.username.is_empty() || given.username.len() + password.len() > MAX_LOGIN => {
                    return refuse("a login has a user name, and is at most 16 KiB");
                }
                (true, false) => "update",
                (false, false) => "add",
            };
            match action {
                "remove" => transaction.remove(&key),
                _ => transaction.put(Kind::Registry(Registry {
                    host: host.clone(),
                    password: Hidden::of(password),
                    ..given.clone()
                })),
            }
            transaction.record("settings.changed", &format!("registry {host} of {}", given.project), action);
            Ok(vec![Change::new(action, "registry", &host)])
        })
        .await
    }
}
