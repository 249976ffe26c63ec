//! A handshake for a name that may have a certificate if its app agrees: it asks, and waits.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use rustls::sign::CertifiedKey;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;

use crate::Shared;
use crate::balance::{App, ask};

/// Clients choose the names, so each of these bounds what they can make an app do.
const MAX_ASKING: usize = 32;
const MAX_REMEMBERED: usize = 10_000;
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MAX_UNSENT: usize = 256;

pub(crate) struct OnDemand {
    asking: Semaphore,
    answers: Cache<String, (bool, Instant)>,
    allowed: mpsc::Sender<String>,
}

impl OnDemand {
    /// The names that apps allow come out of the receiver.
    pub(crate) fn new() -> (Self, mpsc::Receiver<String>) {
        let (allowed, receiver) = mpsc::channel(MAX_UNSENT);
        (Self { asking: Semaphore::new(MAX_ASKING), answers: Cache::new(MAX_REMEMBERED), allowed }, receiver)
    }

    /// Ends only with the certificate or a no. The handshake's deadline bounds it.
    pub(super) async fn obtain(&self, shared: &Shared, host: &str, app: &App, path: &str) -> Option<Arc<CertifiedKey>> {
        self.answers.remove_if(host, |(_, given)| given.elapsed() > REMEMBERED_FOR);
        let answer = async {
            let _turn = self.asking.try_acquire().map_err(drop)?;
            let allowed = ask(app, path, host).await == Ok(true) && self.allowed.try_send(host.to_owned()).is_ok();
            Ok::<_, ()>((allowed, Instant::now()))
        };
        self.answers.get_or_insert_async(host, answer).await.ok().filter(|(allowed, _)| *allowed)?;
        loop {
            let changed = shared.changed.notified();
            if let Some(certificate) = shared.snapshot.load().held(host) {
                return Some(certificate);
            }
            changed.await;
        }
    }
}
