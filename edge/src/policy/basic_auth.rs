//! Names and passwords. A hash takes long to check, so that is done on another thread, and remembered.

use std::sync::atomic::AtomicUsize;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;
use zarpa_proto::certificate::sha256;
use zarpa_proto::policy::is_password;
use zarpa_proto::v1::BasicAuth;

use super::select::credentials;
use crate::answer::{Answer, Refusal};
use crate::attempt::InFlight;
use crate::message::RequestHead;

const MAX_REMEMBERED: usize = 1024;
const MAX_CREDENTIALS: usize = 1024;
/// Checks that wait, for each policy. So a stranger's guesses at one site leave the others their turn.
const MAX_WAITING: usize = 32;
static HASHERS: Semaphore = Semaphore::const_new(2);

pub(super) struct Users {
    spec: BasicAuth,
    /// The digests of credentials that have passed.
    passed: Cache<[u8; 32], ()>,
    waiting: AtomicUsize,
}

impl Users {
    pub(super) fn new(spec: &BasicAuth) -> Self {
        Self { spec: spec.clone(), passed: Cache::new(MAX_REMEMBERED), waiting: AtomicUsize::new(0) }
    }

    pub(super) async fn admit(&self, head: &mut RequestHead) -> Result<(), Box<Answer>> {
        let given = credentials(head, "basic").filter(|it| it.len() <= MAX_CREDENTIALS);
        let given = given.and_then(|it| STANDARD.decode(it).ok()).unwrap_or_default();
        let split =
            memchr::memchr(b':', &given).and_then(|at| Some((str::from_utf8(&given[..at]).ok()?, &given[at + 1..])));
        match split {
            Some((user, password)) if self.knows(sha256(&given), user, password).await? => {
                head.fields.set("X-Forwarded-User", user);
                Ok(())
            }
            _ => {
                let challenge = format!("Basic realm=\"{}\", charset=\"UTF-8\"", self.spec.realm);
                Err(Answer::from(Refusal::Unauthorized("this needs a name and a password"))
                    .with("WWW-Authenticate", challenge))
            }
        }
    }

    async fn knows(&self, digest: [u8; 32], user: &str, password: &[u8]) -> Result<bool, Refusal> {
        const BUSY: Refusal = Refusal::CannotCheck("too many passwords are waiting to be checked");
        if self.passed.get(&digest).is_some() {
            return Ok(true);
        }
        let (_counted, others) = InFlight::enter(&self.waiting);
        let turn = if others < MAX_WAITING { HASHERS.acquire().await.map_err(|_| BUSY)? } else { return Err(BUSY) };
        // A page's requests come together, and the first has answered for all.
        if self.passed.get(&digest).is_some() {
            return Ok(true);
        }
        // An unknown name takes as long as a known one.
        let own = self.spec.users.get(user);
        let (hash, password) =
            (own.or(self.spec.users.values().next()).cloned().unwrap_or_default(), password.to_vec());
        let checked = tokio::task::spawn_blocking(move || (is_password(&password, &hash), turn)).await;
        let has_passed = checked.map_err(|_| BUSY)?.0 && own.is_some();
        if has_passed {
            self.passed.insert(digest, ());
        }
        Ok(has_passed)
    }
}
