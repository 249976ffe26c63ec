//! Passwords, and the tokens that they are exchanged for.

use std::collections::HashMap;
use std::time::Duration;

use argon2::Argon2;
use argon2::password_hash::PasswordHasher;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{LoginRequest, Token, User};
use zarpa_proto::{name, policy, token};

use super::transaction::Transaction;
use super::{Cause, Leader};
use crate::access::Rank;
use crate::{now_ms, pki};

const LENGTHS: std::ops::RangeInclusive<usize> = 8..=1024;
const LOGIN_MS: u64 = 30 * 86_400_000;
const READ_ONLY_MS: u64 = 12 * 3_600_000;
const MAX_LOGINS: usize = 32;
/// After these, each failure doubles the wait for the next try.
const FREE_TRIES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// Of the names that are no user's. They are slowed down too, or the difference would give the users away.
const MAX_STRANGERS: usize = 10_000;
const MAX_WAITING: usize = 32;

pub(super) struct Throttle {
    /// By name: the failures in a row, and the time of the last.
    failures: Mutex<HashMap<String, (u32, Instant)>>,
    line: Semaphore,
    /// One hash at a time, so that strangers can take only one core, and little memory.
    hasher: tokio::sync::Mutex<()>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { failures: Mutex::default(), line: Semaphore::new(MAX_WAITING), hasher: Default::default() }
    }
}

fn too_soon(wait: Duration) -> Status {
    let seconds = wait.as_secs() + 1;
    let mut status = Status::resource_exhausted(format!("there have been too many tries: try again in {seconds} s"));
    status.metadata_mut().insert("retry-after", seconds.into());
    status
}

impl Throttle {
    /// A try counts as a failure until it has succeeded, so many at once gain nothing.
    fn try_as(&self, name: &str, is_user: impl Fn(&str) -> bool) -> Result<(), Status> {
        let mut failures = self.failures.lock();
        let (count, last) =
            failures.get(name).filter(|it| it.1.elapsed() < FORGET_AFTER).copied().unwrap_or((0, Instant::now()));
        let wait = count.checked_sub(FREE_TRIES).map(|over| LONGEST_WAIT.min(Duration::from_secs(2 << over.min(16))));
        if let Some(left) = wait.and_then(|wait| wait.checked_sub(last.elapsed())) {
            return Err(too_soon(left));
        }
        if failures.len() >= MAX_STRANGERS {
            // The older half of the strangers go at once, so that this is seldom done.
            let mut times: Vec<_> = failures.iter().filter(|(name, _)| !is_user(name)).map(|(_, it)| it.1).collect();
            times.sort_unstable();
            let middle = times.get(times.len() / 2).copied();
            failures.retain(|name, (_, last)| last.elapsed() < FORGET_AFTER && (is_user(name) || Some(*last) > middle));
        }
        failures.insert(name.to_owned(), (count + 1, Instant::now()));
        Ok(())
    }

    async fn in_turn<T>(&self, work: impl FnOnce() -> T) -> Result<T, Status> {
        let _place = self.line.try_acquire().map_err(|_| too_soon(Duration::ZERO))?;
        let _turn = self.hasher.lock().await;
        Ok(crate::blocking(work).await)
    }
}

/// By argon2id, with the costs that OWASP gives.
fn hash(password: &str) -> Option<String> {
    Some(Argon2::default().hash_password_with_salt(password.as_bytes(), &pki::random::<16>()).ok()?.to_string())
}

fn cause(user: &str) -> Cause {
    Cause::new(&format!("user:{user}"), "")
}

/// All but the latest few.
pub(super) fn end_logins(transaction: &mut Transaction<'_>, user: &str, kept: usize) {
    let state = transaction.state.clone();
    let mut logins: Vec<_> = state.tokens().filter(|token| token.user == user).collect();
    logins.sort_by_key(|token| token.created_ms);
    logins.iter().rev().skip(kept).for_each(|token| transaction.remove(&Key::of(Key::TOKENS, &token.hash)));
}

impl Leader {
    pub(crate) async fn log_in(&self, request: &LoginRequest) -> Result<String, Status> {
        let sets_password = !request.invitation.is_empty() || !request.new_password.is_empty();
        if sets_password && !LENGTHS.contains(&request.new_password.chars().count()) {
            return Err(Status::invalid_argument("a password has from 8 to 1,024 characters"));
        }
        let known =
            if request.invitation.is_empty() { self.check_password(request).await? } else { self.invited(request)? };
        let new_hash = if sets_password { self.throttle.in_turn(|| hash(&request.new_password)).await? } else { None };

        let mut transaction = self.begin(cause(&known.name)).await?;
        let is_unchanged =
            |it: &&User| (&it.password_hash, &it.invitation_hash) == (&known.password_hash, &known.invitation_hash);
        let user = transaction.state.user(&known.name).filter(is_unchanged).cloned();
        let mut user = user.ok_or_else(|| Status::unauthenticated("the password has just been changed"))?;
        end_logins(&mut transaction, &user.name, if sets_password { 0 } else { MAX_LOGINS - 1 });
        if let Some(hash) = new_hash {
            (user.password_hash, user.invitation_hash, user.invitation_expires_ms) = (hash, String::new(), 0);
        }
        let (secret, now) =
            (token::bearer_token(&self.control.credentials.fingerprint, &pki::random::<24>()), transaction.now);
        let (role, lifetime) = if request.read_only { (Rank::Viewer.word(), READ_ONLY_MS) } else { ("", LOGIN_MS) };
        transaction.put(Kind::Token(Token {
            hash: hex(&sha256(secret.as_bytes())),
            user: user.name.clone(),
            role: role.to_owned(),
            created_ms: now,
            expires_ms: now + lifetime,
            ..Token::default()
        }));
        transaction.audit("login", if sets_password { "with a new password" } else { "" });
        transaction.put(Kind::User(User { last_login_ms: now, ..user }));
        transaction.commit().await.map(|_| secret)
    }

    fn invited(&self, request: &LoginRequest) -> Result<User, Status> {
        let (hash, state) = (hex(&sha256(&request.invitation)), self.state());
        let user = state.users().find(|it| it.invitation_hash == hash && it.invitation_expires_ms > now_ms()).cloned();
        user.ok_or_else(|| {
            Status::unauthenticated("the invitation has been used, has expired or is unknown: ask for another")
        })
    }

    async fn check_password(&self, request: &LoginRequest) -> Result<User, Status> {
        const WRONG: &str = "the name or the password is wrong";
        let name = name::parse_user(&request.user).map_err(|_| Status::unauthenticated(WRONG))?;
        let state = self.state();
        let user = state.user(&name).filter(|user| !user.password_hash.is_empty()).cloned();
        self.throttle.try_as(&name, |name| state.user(name).is_some())?;
        let check = || match &user {
            Some(user) => policy::is_password(request.password.as_bytes(), &user.password_hash),
            None => {
                // So that it takes as long.
                std::hint::black_box(hash(&request.password));
                false
            }
        };
        let is_right = self.throttle.in_turn(check).await?;
        match user {
            Some(user) if is_right => {
                self.throttle.failures.lock().remove(&name);
                return Ok(user);
            }
            Some(_) => self.audit_later(&cause(&name), "login", "", ("denied", "the password is wrong")),
            None => {}
        }
        Err(Status::unauthenticated(WRONG))
    }

    pub(crate) async fn log_out(&self, token: &Token) -> Result<(), Status> {
        let mut transaction = self.begin(cause(&token.user)).await?;
        transaction.remove(&Key::of(Key::TOKENS, &token.hash));
        transaction.audit("logout", "");
        transaction.is_urgent = true;
        transaction.commit().await.map(drop)
    }
}
