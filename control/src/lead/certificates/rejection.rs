//! Ending an order without a certificate: what is cleared up, and when the name may try again.

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Authority, Issuance, Method};

use super::bucket::Bucket;
use super::gate::ROUNDS_A_CA;
use super::step::{self, DAY_MS};
use super::tools::Tools;
use crate::acme::{Ca, Edit};
use crate::lead::Leader;
use crate::lead::transaction::Transaction;

/// After a round of failures. It grows fourfold with each.
const FIRST_BACKOFF_MS: u64 = 15_000;
const LONGEST_BACKOFF_MS: u64 = 6 * 3_600_000;
/// Whatever a CA says: its longest limits last a week.
const MAX_BAR_MS: u64 = 7 * DAY_MS;

/// A failure that is stored, so that no leader repeats it too soon.
#[derive(Default)]
pub(super) struct Rejection {
    pub(super) reason: String,
    /// The one that failed, where another might not, and all that the name has.
    pub(super) method: Option<Method>,
    pub(super) methods: Vec<Method>,
    /// Whether it counts towards the CA's limit on failed validations.
    pub(super) counts: bool,
    /// Until when the CA will take no order for the name.
    pub(super) until_ms: u64,
}

impl Rejection {
    pub(super) fn new(reason: String) -> Self {
        Self { reason, ..Self::default() }
    }

    /// The next method is tried at once. A round ends when there is none, and then the name waits.
    fn applied_to(
        self,
        mut issuance: Issuance,
        ca: &Authority,
        longest_wait: u64,
        has_other_ca: bool,
        now: u64,
    ) -> Issuance {
        let is_same_round = !issuance.failed_methods.is_empty();
        issuance.reason = if is_same_round { format!("{}; {}", issuance.reason, self.reason) } else { self.reason };
        issuance.failed_methods.extend(self.method.map(i32::from));

        let mut bucket =
            Bucket::new(ca.failures, if issuance.directory == ca.directory { issuance.full_ms } else { 0 });
        if self.counts {
            bucket = bucket.taken_from(now);
        }
        (issuance.full_ms, issuance.barred_ms) =
            (bucket.full_ms, bucket.gives(1, now).max(self.until_ms.min(now + MAX_BAR_MS)));
        (issuance.next_try_ms, issuance.directory) = (issuance.barred_ms, ca.directory.clone());
        if self.methods.iter().all(|method| issuance.failed_methods.contains(&(*method).into())) {
            issuance.failed_methods.clear();
            let wait = (FIRST_BACKOFF_MS << (2 * issuance.rounds.min(8))).min(longest_wait);
            issuance.next_try_ms = issuance.next_try_ms.max(now + wait);
            issuance.rounds += 1;
            if has_other_ca && self.until_ms > 0 && issuance.rounds <= ROUNDS_A_CA {
                (issuance.rounds, issuance.next_try_ms) = (ROUNDS_A_CA, now);
            }
        }
        issuance
    }
}

impl Leader {
    /// `ca` is absent where none was asked.
    pub(super) async fn reject(
        &self,
        tools: &Tools,
        host: &str,
        ca: Option<&Ca>,
        rejection: Rejection,
    ) -> Result<(), Status> {
        self.remove_record(tools, host).await;
        let mut transaction = self.begin(self.own_cause()).await?;
        let Some(ca) = ca.or(tools.cas.first()) else { return Ok(()) };
        transaction.record("certificate.failed", host, &rejection.reason);
        tracing::warn!("no certificate for {host}: {:?}", rejection.reason);
        // A short-lived certificate must get many tries before it expires. One that has expired has most likely left.
        let longest_wait = match transaction.state.held(host) {
            Some(held) if held.not_after_ms > transaction.now => LONGEST_BACKOFF_MS.min(step::lifetime(held) / 30),
            Some(_) => DAY_MS,
            None => LONGEST_BACKOFF_MS,
        };
        let issuance = Issuance { settings_ms: tools.changed_ms, ..without_order(&mut transaction, host) };
        let issuance = rejection.applied_to(issuance, &ca.settings, longest_wait, tools.cas.len() > 1, transaction.now);
        transaction.put(Kind::Issuance(issuance));
        transaction.commit().await.map(drop)
    }

    pub(super) async fn abandon(&self, tools: &Tools, host: &str) -> Result<(), Status> {
        self.remove_record(tools, host).await;
        let mut transaction = self.begin(self.own_cause()).await?;
        let issuance = without_order(&mut transaction, host);
        transaction.put(Kind::Issuance(issuance));
        transaction.commit().await.map(drop)
    }

    /// A record that stays does no harm, so a failure holds nothing up.
    pub(super) async fn remove_record(&self, tools: &Tools, host: &str) {
        let order = self.state().issuance(host).and_then(|it| it.order.clone());
        if let Some((order, writer)) = order.filter(|order| !order.record_name.is_empty()).zip(tools.writer.as_ref())
            && let Err(why) = writer.edit(Edit::CleanUp, &order.record_name, &order.record_value).await
        {
            tracing::warn!("a TXT record may be left over: {why:?}");
        }
    }
}

/// Withdraws the challenge, and gives the name's record for the caller to store.
fn without_order(transaction: &mut Transaction<'_>, host: &str) -> Issuance {
    let challenge = Key::of(Key::CHALLENGES, host);
    if transaction.state.get(&challenge).is_some() {
        transaction.remove(&challenge);
    }
    Issuance { host: host.to_owned(), order: None, ..transaction.state.issuance(host).cloned().unwrap_or_default() }
}

#[cfg(test)]
mod tests {
    use zarpa_proto::v1::Rate;

    use super::*;

    #[test]
    fn a_name_that_always_fails_stays_within_five_failures_an_hour() {
        let ca = Authority { failures: Some(Rate { count: 5, period_ms: 3_600_000 }), ..Authority::default() };
        let (mut issuance, start, methods) =
            (Issuance::default(), 20_000 * DAY_MS, vec![Method::TlsAlpn, Method::Http]);
        let seconds = (0..8).map(|attempt| {
            let now = issuance.next_try_ms.max(start);
            let rejection = Rejection {
                method: Some(methods[attempt % 2]),
                methods: methods.clone(),
                counts: true,
                ..Rejection::default()
            };
            issuance = rejection.applied_to(issuance.clone(), &ca, u64::MAX, false, now);
            (now - start) / 1000
        });
        assert_eq!(seconds.collect::<Vec<_>>(), [0, 0, 15, 15, 75, 720, 1440, 2160]);
    }
}
