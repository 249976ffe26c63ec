//! Rotates the keys of TLS session tickets. Each makes tickets for one period, and takes them for another.

use std::time::Duration;

use tonic::Status;
use zarpa_proto::certificate::hex;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Hidden, TicketKey};

use super::Leader;
use super::transaction::Transaction;
use crate::pki;

/// A key reaches the nodes this long before any uses it.
const NOTICE_MS: u64 = 60_000;

impl Leader {
    /// Returns when to look again.
    pub(super) async fn rotate_ticket_keys(&self) -> Result<Duration, Status> {
        let mut transaction = self.begin(self.own_cause()).await?;
        let again = self.plan_ticket_keys(&mut transaction);
        if !transaction.is_empty() {
            transaction.commit().await?;
        }
        Ok(again)
    }

    pub(super) fn plan_ticket_keys(&self, transaction: &mut Transaction<'_>) -> Duration {
        let (state, now) = (transaction.state.clone(), transaction.now);
        let period = self.control.config.ticket_key_rotation.as_millis() as u64;
        let (notice, mut newest) = (NOTICE_MS.min(period / 4), None);
        for object in state.under(Key::TICKET_KEYS, "") {
            match object {
                Kind::TicketKey(key) if key.until_ms > now => newest = Some(key.from_ms),
                _ => transaction.remove(&object.key()),
            }
        }
        let from_ms = match newest {
            Some(from_ms) if now < from_ms + period => return Duration::from_millis(from_ms + period - now),
            Some(_) => now + notice,
            None => now - notice,
        };
        let secret = Hidden::of(hex(&pki::random::<32>()));
        transaction.put(Kind::TicketKey(TicketKey { from_ms, until_ms: from_ms + 2 * period, secret }));
        Duration::from_millis(from_ms + period - now)
    }
}
