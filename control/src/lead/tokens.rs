//! Join tokens and bearer tokens. Each is shown once, and only its hash is stored.

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    Change, CreateJoinTokenRequest, CreateTokenRequest, Invitation, JoinToken, Outcome, Role, Token,
};
use zarpa_proto::{name, trust};

use super::change::refuse;
use super::{Cause, Leader, Order};
use crate::api::Rank;
use crate::{now_ms, pki};

const DEFAULT_JOIN_TTL_MS: u64 = 3_600_000;
/// A token's last use is recorded to within this, so that using it is not a write each time.
const LAST_USE_PRECISION_MS: u64 = 60_000;

fn after(now: u64, ttl_ms: u64) -> u64 {
    now + ttl_ms.min(MAX_DURATION.as_millis() as u64)
}

impl Leader {
    pub(crate) async fn create_join_token(
        &self,
        cause: Cause,
        request: &CreateJoinTokenRequest,
    ) -> Result<String, Status> {
        if request.no_ingress && request.role() == Role::Control {
            return Err(Status::invalid_argument(
                "a control node holds every key, so only a worker can be without ingress",
            ));
        }
        let mut transaction = self.begin(cause).await?;
        let mut controls: Vec<_> =
            transaction.state.nodes().filter(|node| node.role() == Role::Control && !node.address.is_empty()).collect();
        controls.sort_by_key(|node| !self.is_live(node.id));
        let addresses: Vec<_> = controls.into_iter().map(|node| node.address.clone()).collect();
        if addresses.is_empty() {
            return Err(Status::failed_precondition("no node could join: start this one with an --api port"));
        }
        let (secret, role) = (pki::random::<24>().to_vec(), request.role().into());
        let ttl_ms = if request.ttl_ms == 0 { DEFAULT_JOIN_TTL_MS } else { request.ttl_ms };
        let (hash, expires_ms) = (hex(&sha256(&secret)), after(transaction.now, ttl_ms));
        transaction.put(Kind::JoinToken(JoinToken {
            hash,
            role,
            ingress: !request.no_ingress,
            reusable: request.reusable,
            expires_ms,
        }));
        transaction.record("join-token.created", "", format!("for a {} node", request.role().word()));
        transaction.commit().await?;
        Ok(Invitation { addresses, ca_fingerprint: self.control.credentials.fingerprint.into(), secret, role }
            .to_token())
    }

    pub(crate) async fn create_token(&self, cause: Cause, request: &CreateTokenRequest) -> Result<String, Status> {
        let parse = |text: &str| name::parse(text).map_err(|error| Status::invalid_argument(error.to_string()));
        let (name, role) = (parse(&request.name)?, parse(&request.role)?);
        Rank::of(&role).ok_or_else(|| Status::invalid_argument("a role is viewer, developer, admin or owner"))?;
        let project = if request.project.is_empty() { String::new() } else { parse(&request.project)? };
        let mut transaction = self.begin(cause).await?;
        if transaction.state.tokens().any(|token| token.name == name) {
            return Err(Status::already_exists(format!(
                "there is a token named {name:?}: remove it first, with `zctl tokens rm`"
            )));
        }
        let secret = trust::bearer_token(&self.control.credentials.fingerprint, &pki::random::<24>());
        let (created_ms, hash) = (transaction.now, hex(&sha256(secret.as_bytes())));
        let expires_ms = if request.ttl_ms == 0 { 0 } else { after(created_ms, request.ttl_ms) };
        transaction.record(
            "token.created",
            &name,
            format!("as {role} of {}", if project.is_empty() { "the cluster" } else { &project }),
        );
        transaction.put(Kind::Token(Token { name, hash, role, project, created_ms, expires_ms, last_used_ms: 0 }));
        transaction.commit().await.map(|_| secret)
    }

    pub(crate) async fn remove_token(self: &Arc<Self>, order: &Order, name: &str) -> Result<Outcome, Status> {
        self.change(order, |transaction| {
            let hash = transaction.state.tokens().find(|token| token.name == name).map(|token| token.hash.clone());
            let Some(hash) = hash else {
                return refuse(format!("there is no token {name:?}: `zctl tokens` lists them"));
            };
            transaction.remove(&Key::of(Key::TOKENS, &hash));
            transaction.record("token.removed", name, "");
            Ok(vec![Change::new("remove", "token", name)])
        })
        .await
    }

    pub(crate) async fn record_use(&self, token: &Token) {
        let is_due = |token: &Token| token.last_used_ms + LAST_USE_PRECISION_MS < now_ms();
        if is_due(token)
            && let Ok(mut transaction) = self.begin(self.own_cause()).await
            && let Some(Kind::Token(token)) = transaction.state.get(&Key::of(Key::TOKENS, &token.hash)).cloned()
            && is_due(&token)
        {
            transaction.put(Kind::Token(Token { last_used_ms: transaction.now, ..token }));
            let _ = transaction.commit().await;
        }
    }

    /// Drops the join tokens and events that have run out. Returns when to look again.
    pub(super) async fn expire(&self) -> Result<Option<Duration>, Status> {
        /// An expired token stays a while, so that its user is told that it has expired.
        const KEPT_MS: u64 = 3_600_000;
        let mut transaction = self.begin(self.own_cause()).await?;
        let state = transaction.state.clone();
        for object in state.under(Key::JOIN_TOKENS, "") {
            if matches!(object, Kind::JoinToken(token) if token.expires_ms + KEPT_MS < transaction.now) {
                transaction.remove(&object.key());
            }
        }
        transaction.prune_events();
        if !transaction.is_empty() {
            transaction.commit().await?;
        }
        Ok(Some((self.control.config.max_event_age / 4).clamp(Duration::from_secs(1), Duration::from_secs(600))))
    }
}
