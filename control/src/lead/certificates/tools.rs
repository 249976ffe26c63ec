//! The clients that the ACME settings describe, and the cluster's accounts.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Account, Acme, Hidden};

use super::job::Setback;
use crate::acme::{Ca, Dns, Session, TxtWriter, new_account_key, parse_server};
use crate::lead::Leader;
use crate::state::State;

pub(super) struct Tools {
    pub(super) changed_ms: u64,
    email: String,
    /// The first is preferred.
    pub(super) cas: Vec<Ca>,
    pub(super) dns: Dns,
    pub(super) writer: Option<TxtWriter>,
    registering: tokio::sync::Mutex<()>,
}

impl Tools {
    pub(super) fn ca(&self, directory: &str) -> Option<&Ca> {
        self.cas.iter().find(|ca| ca.settings.directory == directory)
    }
}

impl Leader {
    pub(super) fn open_settings(&self, state: &State) -> Result<Option<Acme>, Status> {
        Ok(if let Some(Kind::Acme(acme)) = self.open(state, &Key::ACME.into())? { Some(acme) } else { None })
    }

    /// Made anew whenever the settings have changed.
    pub(super) fn tools(&self) -> Result<Arc<Tools>, Status> {
        let (mut latest, state) = (self.office.tools.lock(), self.state());
        if let Some(tools) =
            latest.as_ref().filter(|tools| tools.changed_ms == state.acme().map_or(0, |acme| acme.changed_ms))
        {
            return Ok(tools.clone());
        }
        let acme = self.open_settings(&state)?.unwrap_or_default();
        let cas = acme.primary.into_iter().chain(acme.fallback).map(|authority| Ca::new(*authority));
        let resolvers: Vec<_> = acme.resolvers.iter().filter_map(|text| parse_server(text)).collect();
        let tools = Tools {
            changed_ms: acme.changed_ms,
            email: acme.email,
            cas: cas.collect::<Result<_, _>>().map_err(|error| Status::internal(error.to_string()))?,
            dns: Dns::new(&resolvers),
            writer: acme.dns.map(|access| TxtWriter::new(*access)),
            registering: tokio::sync::Mutex::default(),
        };
        Ok(latest.insert(Arc::new(tools)).clone())
    }

    /// The cluster's one account with `ca`. Its key is stored before the CA hears of it, since a
    /// binding may work only once.
    pub(super) async fn session<'a>(&self, tools: &Tools, ca: &'a Ca) -> Result<Session<'a>, Setback> {
        let directory = &ca.settings.directory;
        let trouble = |error| Setback::of_ca(ca, &error);
        // Outside the lock, so that a CA that is down keeps no other waiting.
        ca.directory().await.map_err(trouble)?;
        let _turn = tools.registering.lock().await;
        let mut account = match self.open(&self.state(), &Key::of(Key::ACCOUNTS, directory))? {
            Some(Kind::Account(account)) => account,
            _ => {
                let account =
                    Account { directory: directory.clone(), key: Hidden::of(new_account_key()), ..Account::default() };
                self.store(Kind::Account(account.clone())).await?;
                account
            }
        };
        if account.url.is_empty() {
            account.url = ca.register(Hidden::text(&account.key), &tools.email).await.map_err(trouble)?;
            self.store(Kind::Account(account.clone())).await?;
        }
        ca.session(Hidden::text(&account.key), &account.url).await.map_err(trouble)
    }

    pub(super) async fn store(&self, object: Kind) -> Result<(), Status> {
        let mut transaction = self.begin(self.own_cause()).await?;
        transaction.put(object);
        transaction.commit().await.map(drop)
    }
}
