//! Join tokens and bearer tokens. Each is shown once, and only its hash is stored.

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    Change, CreateJoinTokenRequest, CreateTokenRequest, Invitation, JoinToken, Outcome, Receipt, Role, Token,
};
use zarpa_proto::{name, token};

use super::change::refuse;
use super::transaction::Transaction;
use super::{Leader, Order};
use crate::access::{Place, Rank};
use crate::state::State;
use crate::{now_ms, pki};

const SECRET_SIZE: usize = 24;
const DEFAULT_JOIN_TTL_MS: u64 = 3_600_000;
/// A token's last use is recorded to within this, so that using it is not a write each time.
const LAST_USE_PRECISION_MS: u64 = 60_000;

pub(super) fn after(now: u64, ttl_ms: u64) -> u64 {
    now + ttl_ms.min(MAX_DURATION.as_millis() as u64)
}

impl Leader {
    /// The secret that `order` makes, and whether it is new. A repeat of the order gets the same one,
    /// which follows from the receipt's salt and from the idempotency key, and that is not stored.
    pub(super) fn secret_of(
        &self,
        order: &Order,
        transaction: &mut Transaction<'_>,
    ) -> Result<(Vec<u8>, bool), Status> {
        let key = order.options.idempotency_key.as_bytes();
        let derive = |salt: &[u8]| self.seal.derive(&[b"token", salt, key].concat())[..SECRET_SIZE].to_vec();
        if let Some(receipt) = order.receipt(&transaction.state)? {
            return Ok((derive(&receipt.salt), false));
        }
        let salt = pki::random::<SECRET_SIZE>();
        if !key.is_empty() {
            transaction.put(Kind::Receipt(Receipt {
                correlation_id: order.cause.correlation.clone(),
                request_hash: order.request_hash.clone(),
                salt: salt.into(),
                ..Receipt::default()
            }));
        }
        Ok((derive(&salt), true))
    }

    pub(crate) async fn create_join_token(
        &self,
        order: &Order,
        request: &CreateJoinTokenRequest,
    ) -> Result<String, Status> {
        if request.no_ingress && request.role() == Role::Control {
            return Err(Status::invalid_argument(
                "a control node holds every key, so only a worker can be without ingress",
            ));
        }
        let mut transaction = self.begin(order.cause.clone()).await?;
        let invitation = self.invitation(&transaction.state)?;

        let ((secret, is_new), role) = (self.secret_of(order, &mut transaction)?, request.role().into());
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
        transaction.audit(order.command, &format!("for a {} node", request.role().word()));
        if is_new {
            transaction.commit().await?;
        }
        Ok(Invitation { secret, role, ..invitation }.to_token())
    }

    /// Where the cluster is, and how it is recognised.
    pub(super) fn invitation(&self, state: &State) -> Result<Invitation, Status> {
        let mut controls: Vec<_> =
            state.nodes().filter(|node| node.role() == Role::Control && !node.address.is_empty()).collect();
        if controls.is_empty() {
            return Err(Status::failed_precondition(
                "nobody could reach the cluster: start this node with an --api port",
            ));
        }
        controls.sort_by_key(|node| !self.is_live(node.id));
        let (ids, addresses) = controls.into_iter().map(|node| (node.id, node.address.clone())).unzip();
        Ok(Invitation {
            ids,
            addresses,
            ca_fingerprint: self.control.credentials.fingerprint.into(),
            ..Invitation::default()
        })
    }

    pub(crate) async fn create_token(&self, order: &Order, request: &CreateTokenRequest) -> Result<String, Status> {
        let name = name::parse(&request.name).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let (rank, Place { project, environment }) = (Rank::parse(&request.role)?, order.cause.place.clone());
        order.rights.outranks(&project, rank)?;
        if project.is_empty() && (request.domains_only || !environment.is_empty()) {
            return Err(Status::invalid_argument(
                "a token for an environment, or for domains alone, needs a --project",
            ));
        }
        let (role, domains_only) = (rank.word().to_owned(), request.domains_only);
        let mut transaction = self.begin(order.cause.clone()).await?;
        let (secret, is_new) = self.secret_of(order, &mut transaction)?;
        let secret = token::bearer_token(&self.control.credentials.fingerprint, &secret);
        if !is_new {
            return Ok(secret);
        }
        if transaction.state.tokens().any(|token| token.name == name) {
            return Err(Status::already_exists(format!(
                "there is a token named {name:?}: remove it first, with `zctl tokens rm`"
            )));
        }
        let (created_ms, hash) = (transaction.now, hex(&sha256(secret.as_bytes())));
        let expires_ms = if request.ttl_ms == 0 { 0 } else { after(created_ms, request.ttl_ms) };
        transaction.record(
            "token.created",
            &name,
            format!("as {role} of {}", if project.is_empty() { "the cluster" } else { &project }),
        );
        transaction.audit(order.command, &format!("token {name}, as {role}"));
        let token =
            Token { name, hash, role, project, environment, domains_only, created_ms, expires_ms, ..Token::default() };
        transaction.put(Kind::Token(token));
        transaction.commit().await.map(|_| secret)
    }

    pub(crate) async fn remove_token(self: &Arc<Self>, order: &Order, name: &str) -> Result<Outcome, Status> {
        self.change(order, |transaction| {
            let is_in_reach = |it: &Token| {
                order.rights.reaches(&it.project, &it.environment)
                    && order.rights.rank_in(&it.project) >= Rank::of(&it.role)
            };
            let token = transaction.state.tokens().find(|it| it.name == name && it.user.is_empty() && is_in_reach(it));
            let Some(Token { hash, project, environment, .. }) = token.cloned() else {
                return refuse(format!("there is no token {name:?}: `zctl tokens` lists them"));
            };
            transaction.remove(&Key::of(Key::TOKENS, &hash));
            transaction.cause.place = Place { project, environment };
            transaction.record("token.removed", name, "");
            transaction.is_urgent = true;
            Ok(vec![Change::new("remove", "token", name)])
        })
        .await
    }

    pub(crate) async fn record_use(&self, token: &Token) {
        let is_due = |token: &Token| token.user.is_empty() && token.last_used_ms + LAST_USE_PRECISION_MS < now_ms();
        if is_due(token)
            && let Ok(mut transaction) = self.begin(self.own_cause()).await
            && let Some(Kind::Token(token)) = transaction.state.get(&Key::of(Key::TOKENS, &token.hash)).cloned()
            && is_due(&token)
        {
            transaction.put(Kind::Token(Token { last_used_ms: transaction.now, ..token }));
            let _ = transaction.commit().await;
        }
    }

    /// Drops the join tokens, logins, fences and events that have run out. Returns when to look again.
    pub(super) async fn expire(&self) -> Result<Option<Duration>, Status> {
        /// An expired token stays a while, so that its user is told that it has expired.
        const KEPT_MS: u64 = 3_600_000;
        let mut transaction = self.begin(self.own_cause()).await?;
        let state = transaction.state.clone();
        for object in
            [Key::JOIN_TOKENS, Key::TOKENS, Key::FENCED_LISTS].into_iter().flat_map(|kind| state.under(kind, ""))
        {
            let is_over = match object {
                Kind::JoinToken(token) => token.expires_ms + KEPT_MS < transaction.now,
                Kind::Token(token) => !token.user.is_empty() && token.expires_ms < transaction.now,
                Kind::FencedList(it) => !state.is_needed(&it.list.as_str().into()),
                _ => false,
            };
            if is_over {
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
