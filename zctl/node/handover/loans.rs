//! Keeps apps awake for the work that is left in the old process, and wakes them for it.
//!
//! Instances belong to the successor's agent. So the old process opens a gate of its own only while the successor holds
//! a pass to the real one.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;
use zarpa_kernel::estate::Estate;
use zarpa_proto::gate::{Barred, Closure, Gates};
use zarpa_proto::v1::Loan;
use zarpa_proto::v1::handover::Word;

use super::channel::Channel;

const REVIEW_EVERY: Duration = Duration::from_millis(10);
/// So that steady traffic does not borrow anew, and wait for that, even where a busy machine makes it stall.
const KEEP_FOR: Duration = Duration::from_secs(1);

/// The old process's side.
pub(super) struct Borrower<'a> {
    channel: &'a Channel,
    gates: &'a Gates,
    /// By instance: whether an answer is awaited.
    loans: HashMap<u64, bool>,
    /// When the successor became the node. Until then this process takes connections too, and closes no gate.
    replaced: Option<Instant>,
}

impl<'a> Borrower<'a> {
    pub(super) fn new(channel: &'a Channel, gates: &'a Gates) -> Self {
        Self { channel, gates, loans: HashMap::new(), replaced: None }
    }

    pub(super) async fn review(&mut self) -> io::Result<()> {
        let quiet_since = Instant::now().checked_sub(KEEP_FOR).unwrap_or_else(Instant::now);
        let may_close = self.replaced.is_some_and(|replaced| replaced < quiet_since);
        for gate in self.gates.all() {
            gate.admit();
            let is_open = gate.is_open() && !(may_close && gate.close_if_idle(quiet_since));
            let (is_awaited, is_used) = (!is_open && gate.parked() > 0, is_open || gate.in_flight() > 0);
            match self.loans.get(&gate.id) {
                None | Some(false) if is_awaited => {}
                None if is_used => {}
                Some(_) if !is_awaited && !is_used => {
                    self.loans.remove(&gate.id);
                    self.channel.say(Word::GiveBack(gate.id)).await?;
                    continue;
                }
                _ => continue,
            }
            self.loans.insert(gate.id, true);
            self.channel.say(Word::Borrow(gate.id)).await?;
        }
        Ok(())
    }

    /// Keeps at it until the successor says anything else.
    pub(super) async fn next_word(&mut self) -> io::Result<Word> {
        let mut reviews = tokio::time::interval(REVIEW_EVERY);
        loop {
            let (channel, nowhere) = (self.channel, Estate::default());
            tokio::select! {
                _ = reviews.tick() => self.review().await?,
                word = channel.hear(&nowhere) => match word? {
                    Word::Lent(loan) => self.take(&loan),
                    word @ Word::Done(_) => {
                        self.replaced = Some(Instant::now());
                        return Ok(word);
                    }
                    word => return Ok(word),
                },
            }
        }
    }

    fn take(&mut self, Loan { instance, address }: &Loan) {
        let (Some(is_awaited), gate) = (self.loans.get_mut(instance), self.gates.get(*instance)) else { return };
        *is_awaited = false;
        match address.parse() {
            Ok(address) => gate.open(address),
            Err(_) => [Closure::Barred(Barred::Retired), Closure::Asleep].into_iter().for_each(|it| gate.close(it)),
        }
    }
}

/// The successor's side: the pass is held until this is dropped. Its place in line is taken at once.
pub(super) fn lend(channel: Arc<Channel>, gates: &Gates, instance: u64) -> AbortOnDropHandle<()> {
    let gate = gates.get(instance);
    // A line at an open gate would hold up the requests behind it.
    let entered = gate.try_enter(true).ok_or_else(|| gate.park());
    AbortOnDropHandle::new(tokio::spawn(async move {
        let pass = match entered {
            Ok(pass) => Ok(pass),
            Err(parked) => async { parked?.await }.await,
        };
        let address = gate.address().filter(|_| pass.is_ok()).map(|it| it.to_string()).unwrap_or_default();
        let _ = channel.say(Word::Lent(Loan { instance, address })).await;
        std::future::pending::<()>().await;
    }))
}
