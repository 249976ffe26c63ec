//! What to do with an instance next: a plain function of what is known of it, and the time.

use std::time::{Duration, Instant};

use zarpa_proto::v1::{Condition, Duty, Sleep};

/// Every edge has the change that retired it, but a request of theirs may still be on its way here.
const LINGER: Duration = Duration::from_millis(200);
/// While it waits for requests to end, of which nothing tells it.
pub(crate) const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// However often requests ask for an instance that does not start.
const MIN_BETWEEN_STARTS: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Running,
    Paused { reclaim_at: Option<Instant> },
    Stopped,
}

#[derive(Clone)]
pub(crate) struct Facts {
    pub(crate) stage: Stage,
    pub(crate) duty: Duty,
    pub(crate) duty_since: Instant,
    pub(crate) drain: Duration,
    pub(crate) sleep: Option<Sleep>,
    /// Paused or stopped, if a user has asked for that and nothing has woken it since.
    pub(crate) asked: Option<Condition>,
    /// A request or a user is waiting for it.
    pub(crate) is_wanted: bool,
    pub(crate) in_flight: u64,
    pub(crate) last_active: Instant,
    /// In a row, and the time of the last.
    pub(crate) failures: Option<(u32, Instant)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Wake,
    /// Only if its gate can be closed with nothing inside.
    Pause,
    Reclaim,
    Stop,
    Remove,
    /// Until then, or until something happens.
    Rest(Option<Instant>),
}

pub(crate) fn next(facts: &Facts, now: Instant) -> Step {
    let Facts { stage, duty, is_wanted, in_flight, last_active, .. } = *facts;
    let at = |due: Instant, step| if now >= due { step } else { Step::Rest(Some(due)) };
    let (is_retired, is_drained) =
        (matches!(duty, Duty::Standby | Duty::Leaving), now >= facts.duty_since + facts.drain);
    if duty == Duty::Leaving && is_drained {
        return Step::Remove;
    } else if duty == Duty::Leaving && stage != Stage::Running && !is_wanted {
        return at(facts.duty_since + LINGER, Step::Remove);
    }
    let after = |ms: u64| last_active + Duration::from_millis(ms);
    let sleep = facts.sleep.as_ref().filter(|_| duty != Duty::Starting);
    let pause_at = match sleep {
        _ if is_retired => Some(facts.duty_since + LINGER),
        _ if facts.asked.is_some() => Some(now),
        sleep => sleep.map(|sleep| after(sleep.after_ms)),
    };
    if stage == Stage::Running {
        return match pause_at {
            None => Step::Rest(None),
            // A pause would leave its open streams hanging.
            Some(_) if is_retired && in_flight > 0 && is_drained => Step::Stop,
            Some(due) if now >= due && (in_flight > 0 || is_wanted) => {
                // The end of a request counts as activity, so an ordinary sleep can't be due any sooner.
                let idle = sleep.filter(|_| !is_retired && facts.asked.is_none()).map_or(0, |sleep| sleep.after_ms);
                Step::Rest(Some(now + LOOK_AGAIN.max(Duration::from_millis(idle))))
            }
            Some(due) => at(due, if duty == Duty::Leaving { Step::Remove } else { Step::Pause }),
        };
    }

    // An app that may sleep and has failed is tried again by its next request.
    if is_wanted || pause_at.is_none() {
        return match facts.failures {
            None | Some((1, _)) => Step::Wake,
            Some((_, last)) if is_wanted => at(last + MIN_BETWEEN_STARTS, Step::Wake),
            Some((count, last)) => {
                at(last + MAX_BACKOFF.min(MIN_BETWEEN_STARTS * (1 << (count - 2).min(16))), Step::Wake)
            }
        };
    }
    let Stage::Paused { reclaim_at } = stage else { return Step::Rest(None) };
    let stop_at = match sleep {
        _ if facts.asked == Some(Condition::Stopped) => Some(now),
        sleep => sleep.filter(|sleep| sleep.stop_after_ms > 0).map(|sleep| after(sleep.stop_after_ms)),
    };
    match (stop_at, reclaim_at) {
        (Some(stop), reclaim) if reclaim.is_none_or(|reclaim| stop <= reclaim) => at(stop, Step::Stop),
        (_, Some(reclaim)) => at(reclaim, Step::Reclaim),
        (_, None) => Step::Rest(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn serving(now: Instant) -> Facts {
        let sleep = Some(Sleep { after_ms: 5000, stop_after_ms: 60_000, ..Sleep::default() });
        let (stage, duty, drain) = (Stage::Running, Duty::Serving, 30 * SECOND);
        Facts {
            stage,
            duty,
            duty_since: now,
            drain,
            sleep,
            asked: None,
            is_wanted: false,
            in_flight: 0,
            last_active: now,
            failures: None,
        }
    }

    #[test]
    fn pause_and_stop_both_count_from_the_last_activity() {
        let (now, facts) = (Instant::now(), serving);
        assert_eq!(next(&facts(now), now), Step::Rest(Some(now + 5 * SECOND)));
        assert_eq!(next(&facts(now), now + 5 * SECOND), Step::Pause);
        assert!(matches!(next(&Facts { in_flight: 1, ..facts(now) }, now + 99 * SECOND), Step::Rest(_)));
        let paused = Facts { stage: Stage::Paused { reclaim_at: None }, ..facts(now) };
        assert_eq!(next(&paused, now + 6 * SECOND), Step::Rest(Some(now + 60 * SECOND)));
        assert_eq!(next(&Facts { is_wanted: true, ..paused }, now + 60 * SECOND), Step::Wake);
    }

    #[test]
    fn whatever_is_known_no_request_is_frozen_or_left_waiting() {
        let now = Instant::now() + 100 * SECOND;
        for seed in 0..100_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let [duty_since, last_active, failed, reclaim] = [(); 4]
                .map(|()| now - Duration::from_millis(rng.choice([0, 100, 1000, 5000, 40_000, 70_000]).unwrap()));
            let paused = Stage::Paused { reclaim_at: rng.bool().then_some(reclaim + 10 * SECOND) };
            let facts = Facts {
                stage: rng.choice([Stage::Running, paused, Stage::Stopped]).unwrap(),
                duty: Duty::try_from(rng.i32(0..6)).unwrap(),
                duty_since,
                sleep: serving(now).sleep.filter(|_| rng.bool()),
                asked: rng.choice([None, None, Some(Condition::Paused), Some(Condition::Stopped)]).unwrap(),
                is_wanted: rng.bool(),
                in_flight: rng.u64(..2),
                last_active,
                failures: rng.bool().then(|| (rng.u32(1..40), failed)),
                ..serving(now)
            };
            let (is_running, is_busy) = (facts.stage == Stage::Running, facts.in_flight > 0 || facts.is_wanted);
            let is_retired = matches!(facts.duty, Duty::Standby | Duty::Leaving);
            let is_overdue = is_retired && now >= duty_since + facts.drain;
            let may_rest =
                is_retired || facts.asked.is_some() || (facts.sleep.is_some() && now >= last_active + 5 * SECOND);
            let is_awaited = facts.is_wanted && !is_running;
            let holds = match next(&facts, now) {
                Step::Wake => !is_running,
                Step::Pause => is_running && !is_busy && may_rest,
                Step::Reclaim => !is_running && !is_awaited,
                Step::Stop => may_rest && !is_awaited && (!is_running || is_overdue),
                Step::Remove => facts.duty == Duty::Leaving && (is_overdue || !(is_awaited || (is_running && is_busy))),
                Step::Rest(Some(until)) => until > now && (!is_awaited || until <= now + MIN_BETWEEN_STARTS),
                Step::Rest(None) => !is_awaited && facts.duty != Duty::Leaving,
            };
            assert!(holds, "seed {seed}: {:?}", next(&facts, now));
        }
    }

    #[test]
    fn restarts_back_off_unless_a_request_is_waiting() {
        let now = Instant::now();
        let failed = |count| Facts { stage: Stage::Stopped, sleep: None, failures: Some((count, now)), ..serving(now) };
        assert_eq!(next(&failed(1), now), Step::Wake);
        for (count, ms) in [(2, 200), (3, 400), (4, 800), (99, 30_000)] {
            assert_eq!(next(&failed(count), now), Step::Rest(Some(now + Duration::from_millis(ms))));
        }
        assert_eq!(next(&Facts { is_wanted: true, ..failed(99) }, now + SECOND), Step::Wake);
    }

    #[test]
    fn a_retired_instance_finishes_its_requests_but_not_for_ever() {
        let now = Instant::now();
        for (duty, idle, overdue) in
            [(Duty::Standby, Step::Pause, Step::Stop), (Duty::Leaving, Step::Remove, Step::Remove)]
        {
            let busy = Facts { duty, in_flight: 1, ..serving(now) };
            assert!(matches!(next(&busy, now + 29 * SECOND), Step::Rest(_)));
            assert_eq!(next(&busy, now + 30 * SECOND), overdue);
            assert_eq!(next(&Facts { in_flight: 0, ..busy }, now + SECOND), idle);
        }
    }
}
