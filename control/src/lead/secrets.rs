//! Secrets. They stay in the control nodes' state, and a value goes only to a node that has an instance which uses it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::name;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    App, Change, Hidden, Outcome, PullLoginRequest, Recovery, Release, SetSecretsRequest, StoredSecret, Variables,
    Workload,
};

use super::change::refuse;
use super::propose::enact;
use super::{Leader, Order};
use crate::access::Place;
use crate::pki::{Seal, recovery};
use crate::plan::Proposal;
use crate::state::State;

/// Linux takes no variable of twice this.
const MAX_VALUE: usize = 64 << 10;
const MAX_SECRETS: usize = 1000;

fn parse(name: &str) -> Result<String, Status> {
    // What was given for a name may be a value.
    name::parse_secret(name)
        .map_err(|_| Status::invalid_argument("a secret's name has up to 63 letters, digits, '_', '-' and '.'"))
}

fn no_such_secret(name: &str) -> String {
    format!("there is no secret {name} in this project and environment: `zctl secrets` lists them")
}

pub(super) fn value(state: &State, seal: &Seal, key: &Key) -> Result<Option<String>, Status> {
    let Some(Kind::Secret(secret)) = state.get(key).map(|it| seal.opened(it)).transpose()? else { return Ok(None) };
    Ok(Some(Hidden::text(&secret.value).to_owned()))
}

/// For one of `node`'s instances. A secret that is not set is left out.
pub(crate) fn variables(
    state: &State,
    seal: &Seal,
    node: &str,
    request: &PullLoginRequest,
) -> Result<Variables, Status> {
    let Release { project, environment, workload, .. } = state.release_on(node, request)?;
    let mut values = BTreeMap::new();
    for (variable, name) in workload.iter().flat_map(|it| &it.secrets) {
        let found = value(state, seal, &Key::secret(project, environment, name))?;
        values.extend(found.and_then(Hidden::of).map(|value| (variable.clone(), value)));
    }
    Ok(Variables { values })
}

/// The apps that use it, each with whether it serves a release that was made before the secret's last change.
pub(crate) fn users_of_secret<'a>(state: &'a State, secret: &'a StoredSecret) -> impl Iterator<Item = (&'a App, bool)> {
    let uses = |workload: &Option<Box<Workload>>| {
        workload.iter().flat_map(|it| it.secrets.values()).any(|it| *it == secret.name)
    };
    state.apps_of(&secret.project, &secret.environment).filter_map(move |app| {
        let current = state.deployment(&app.key()).and_then(|it| state.release(&app.key(), it.current));
        let current = current.filter(|release| uses(&release.workload));
        (uses(&app.workload) || current.is_some())
            .then(|| (app, current.is_some_and(|it| it.made_ms < secret.updated_ms)))
    })
}

impl Leader {
    pub(crate) async fn set_secrets(
        self: &Arc<Self>,
        order: &Order,
        request: &SetSecretsRequest,
    ) -> Result<Outcome, Status> {
        let (Place { project, environment }, mut values, mut pending) =
            (&order.cause.place, BTreeMap::new(), Vec::new());
        for (name, value) in &request.values {
            let name = parse(name)?;
            if value.len() > MAX_VALUE || value.contains('\0') {
                return Err(Status::invalid_argument(format!("the secret {name} is over 64 KiB, or holds a NUL")));
            } else if values.insert(name.clone(), value).is_some() {
                return Err(Status::invalid_argument(format!("the secret {name} is given twice")));
            }
        }
        let outcome = self.change(order, |transaction| {
            let (state, mut changes, mut stale) = (transaction.state.clone(), Vec::new(), BTreeMap::new());
            let mut count = state.under(Key::secret(project, environment, "").as_str(), "").count();
            for (name, text) in values {
                let key = Key::secret(project, environment, &name);
                let secret = match state.get(&key) {
                    Some(Kind::Secret(old))
                        if value(&state, &self.seal, &key).ok().flatten().as_ref() == Some(text) =>
                    {
                        old.clone()
                    }
                    old => {
                        count += usize::from(old.is_none());
                        changes.push(Change::new(if old.is_some() { "update" } else { "add" }, "secret", &name));
                        transaction.record("secret.changed", &name, "");
                        let (Place { project, environment }, actor) =
                            (order.cause.place.clone(), order.cause.actor.clone());
                        let secret = StoredSecret {
                            project,
                            environment,
                            name,
                            value: None,
                            updated_ms: transaction.now,
                            actor,
                        };
                        transaction.put(Kind::Secret(StoredSecret { value: Hidden::of(text), ..secret.clone() }));
                        secret
                    }
                };
                let users = users_of_secret(&state, &secret).filter(|(_, is_stale)| *is_stale);
                stale.extend(users.map(|(app, _)| (app.key(), secret.name.clone())));
            }
            if count > MAX_SECRETS {
                return refuse(format!("an environment has at most {MAX_SECRETS} secrets"));
            } else if request.deploy {
                let rolled;
                (rolled, pending) = enact(transaction, order, Proposal::Refresh(stale.into_keys().collect()))?;
                changes.extend(rolled);
            } else {
                let warning =
                    |(app, name)| format!("{app} still runs an old value of {name}: do this again with --deploy");
                transaction.warnings.extend(stale.into_iter().map(warning));
            }
            Ok(changes)
        });
        let outcome = outcome.await?;
        Ok(Outcome { pending, ..outcome })
    }

    pub(crate) async fn reveal(&self, order: &Order, name: &str) -> Result<String, Status> {
        let (Place { project, environment }, name) = (&order.cause.place, parse(name)?);
        let found = value(&self.state(), &self.seal, &Key::secret(project, environment, &name))?;
        let found = found.ok_or_else(|| Status::not_found(no_such_secret(&name)))?;
        self.audit(order.cause.clone(), order.command, &format!("secret {name}")).await.map(|()| found)
    }

    pub(crate) async fn remove_secret(self: &Arc<Self>, order: &Order, name: &str) -> Result<Outcome, Status> {
        let (Place { project, environment }, name) = (&order.cause.place, parse(name)?);
        self.change(order, |transaction| {
            let (state, key) = (transaction.state.clone(), Key::secret(project, environment, &name));
            let Some(Kind::Secret(secret)) = state.get(&key) else { return refuse(no_such_secret(&name)) };
            if let Some((app, _)) = users_of_secret(&state, secret).next() {
                return refuse(format!("the secret {name} can't be removed: it is still used by {}", app.key()));
            }
            transaction.remove(&key);
            transaction.record("secret.removed", &name, "");
            Ok(vec![Change::new("remove", "secret", &name)])
        })
        .await
    }

    pub(super) async fn wrap_key(&self, passphrase: &str) -> Result<Recovery, Status> {
        crate::blocking(|| recovery::wrap(&self.seal, passphrase)).await.map_err(Status::invalid_argument)
    }

    pub(crate) async fn set_passphrase(self: &Arc<Self>, order: &Order, passphrase: &str) -> Result<Outcome, Status> {
        let wrapped = self.wrap_key(passphrase).await?;
        self.change(order, |transaction| {
            if transaction.state.recovery().is_some() {
                transaction
                    .warnings
                    .push("the backups that exist still open with the old passphrase, and only with that".into());
            }
            transaction.put(Kind::Recovery(wrapped));
            transaction.record("settings.changed", "recovery passphrase", "");
            Ok(vec![Change::new("update", "setting", "recovery passphrase")])
        })
        .await
    }
}
