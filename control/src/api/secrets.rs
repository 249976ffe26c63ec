//! The service for secrets, and for the key that seals them.

use std::sync::Arc;

use tonic::{Request, Response};
use zarpa_proto::key::Key;
use zarpa_proto::v1::{self, Outcome, SecretStatus, StoredSecret, secrets_server};

use super::call::{Call, Reply, keyed_page, ordered, passes};
use crate::Control;
use crate::lead::users_of_secret;
use crate::pki::vault;

pub(super) struct Service(pub(super) Arc<Control>);

#[tonic::async_trait]
impl secrets_server::Secrets for Service {
    async fn list_secrets(&self, request: Request<v1::ListSecretsRequest>) -> Reply<v1::ListSecretsReply> {
        let (Call { rights, message: asked, .. }, state) = (Call::new(request)?, self.0.whole_state()?);
        let wanted = state.secrets(&asked.page_token).filter(|it| {
            rights.reaches(&it.project, &it.environment)
                && passes(&asked.project, &it.project)
                && passes(&asked.environment, &it.environment)
        });
        let listed = wanted.map(|secret| {
            let StoredSecret { project, environment, name, updated_ms, actor, .. } = secret.clone();
            let users = |all: bool| {
                users_of_secret(&state, secret).filter(|it| all || it.1).map(|(app, _)| app.name.clone()).collect()
            };
            let key = Key::secret(&project, &environment, &name);
            (
                key,
                SecretStatus { project, environment, name, updated_ms, actor, apps: users(true), stale: users(false) },
            )
        });
        let (secrets, next_page_token) = keyed_page(listed, asked.page_size);
        Ok(Response::new(v1::ListSecretsReply { secrets, next_page_token }))
    }

    async fn set_secrets(&self, request: Request<v1::SetSecretsRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "secrets set", in place);
        self.0.leading()?.set_secrets(&order, &call.message).await.map(Response::new)
    }

    async fn reveal_secret(&self, request: Request<v1::RevealSecretRequest>) -> Reply<v1::RevealSecretReply> {
        let call @ Call { rights, message, .. } = &Call::new(request)?;
        let order =
            call.order("secrets reveal", None, message).within(rights.place(&message.project, &message.environment)?);
        Ok(Response::new(v1::RevealSecretReply { value: self.0.leading()?.reveal(&order, &message.name).await? }))
    }

    async fn remove_secret(&self, request: Request<v1::RemoveSecretRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "secrets rm", in place);
        self.0.leading()?.remove_secret(&order, &call.message.name).await.map(Response::new)
    }

    async fn set_passphrase(&self, request: Request<v1::SetPassphraseRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "secrets passphrase");
        self.0.leading()?.set_passphrase(&order, &call.message.passphrase).await.map(Response::new)
    }

    async fn unseal(&self, request: Request<v1::UnsealRequest>) -> Reply<v1::UnsealReply> {
        Ok(Response::new(v1::UnsealReply { was_sealed: vault::unseal(&self.0, &request.get_ref().passphrase).await? }))
    }
}
