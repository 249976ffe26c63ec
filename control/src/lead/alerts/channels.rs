//! Each channel follows the notices by itself, from a checkpoint of its own, so one that is down delays no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{AlertChannel, Event};

use super::{ACTOR, BUILT_IN, FIRED, RESOLVED};
use crate::lead::Leader;
use crate::now_ms;
use crate::state::State;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const GIVE_UP_AFTER_MS: u64 = 86_400_000;

pub(in crate::lead) fn checkpoint_of(channel: &Key) -> String {
    channel.as_str().replacen('/', " ", 1)
}

/// The owner and the name of the rule, if the event is a notice.
pub(super) fn rule_of(event: &Event) -> Option<(&str, &str)> {
    event.actor.strip_prefix(ACTOR).filter(|_| [FIRED, RESOLVED].contains(&event.r#type.as_str()))?.split_once('/')
}

fn is_for(channel: &AlertChannel, event: &Event, state: &State) -> bool {
    match rule_of(event) {
        Some(("", rule)) if BUILT_IN.contains(&rule) => ["", &event.project].contains(&channel.project.as_str()),
        Some((owner, rule)) if owner == channel.project => {
            state.alert_rule(owner, rule).is_none_or(|it| it.channels.is_empty() || it.channels.contains(&channel.name))
        }
        _ => false,
    }
}

pub(super) async fn keep(leader: Arc<Leader>) {
    let (mut states, mut tasks) = (leader.core().applied.latest.subscribe(), HashMap::new());
    loop {
        let state = states.borrow_and_update().clone();
        tasks.retain(|key, _| state.get(key).is_some());
        leader.channel_faults.lock().retain(|key, _| state.get(key).is_some());
        for key in state.under(Key::ALERT_CHANNELS, "").map(Kind::key) {
            let start = |key: &Key| AbortOnDropHandle::new(tokio::spawn(follow(leader.clone(), key.clone())));
            tasks.entry(key).or_insert_with_key(start);
        }
        let Ok(()) = states.changed().await else { return };
    }
}

async fn follow(leader: Arc<Leader>, key: Key) {
    let (mut states, name) = (leader.core().applied.latest.subscribe(), checkpoint_of(&key));
    let (mut seen, mut pause) = (0, FIRST_RETRY);
    loop {
        let state = states.borrow_and_update().clone();
        let Some(Kind::AlertChannel(channel)) = state.get(&key) else { return };
        seen = state.checkpoint(&name).max(seen);
        let is_due = |event: &&Event| event.time_ms + GIVE_UP_AFTER_MS > now_ms() && is_for(channel, event, &state);
        let Some(event) = state.events(seen).find(is_due) else {
            seen = state.last_event_id();
            let Ok(()) = states.changed().await else { return };
            continue;
        };
        if let Err(why) = leader.deliver_notice(&key, event).await {
            if leader.channel_faults.lock().insert(key.clone(), why.clone()).is_none() {
                tracing::warn!("{key} takes no notice, and will be tried again: {why:?}");
            }
            sleep(pause).await;
            pause = LONGEST_RETRY.min(2 * pause);
            continue;
        }
        leader.channel_faults.lock().remove(&key);
        (seen, pause) = (event.id, FIRST_RETRY);
        // It is carried through even if this task is ended.
        let _ = tokio::spawn(note_delivery(leader.clone(), key.clone(), seen)).await;
    }
}

async fn note_delivery(leader: Arc<Leader>, key: Key, event: u64) {
    if let Ok(mut transaction) = leader.begin(leader.own_cause()).await
        && transaction.state.get(&key).is_some()
    {
        transaction.set_checkpoint(&checkpoint_of(&key), event);
        transaction.is_urgent = true;
        let _ = transaction.commit().await;
    }
}
