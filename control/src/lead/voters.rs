//! Keeps raft's membership true to the control nodes, with an odd number of voters.

use std::collections::BTreeSet;
use std::time::Duration;

use openraft::{ChangeMembers, EmptyNode};
use tonic::Status;
use zarpa_proto::v1::{Event, Role};

use super::Leader;

const MAX_VOTERS: usize = 5;
/// A learner this close to the end of the log is caught up.
const MAX_LAG: u64 = 8;
const LOOK_AGAIN: Duration = Duration::from_millis(200);
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

type Ids = BTreeSet<u64>;

struct Group {
    leader: u64,
    controls: Ids,
    voters: Ids,
    learners: Ids,
    /// Live, and caught up.
    fit: Ids,
}

#[derive(Debug, PartialEq, Eq)]
enum Step {
    AddLearner(u64),
    SetVoters(Ids),
    DropLearners(Ids),
    /// There are learners to promote once they are fit.
    Wait,
    Done,
}

fn next_step(group: &Group) -> Step {
    let Group { leader, controls, voters, learners, fit } = group;
    let mut wanted = voters & controls;
    let mut spare = learners.iter().filter(|id| controls.contains(id) && fit.contains(id));
    if wanted.len().is_multiple_of(2) {
        // After a removal: a learner takes the place, or else the least useful voter steps back.
        match (spare.next(), wanted.iter().filter(|id| *id != leader).min_by_key(|id| fit.contains(id)).copied()) {
            (Some(learner), _) => drop(wanted.insert(*learner)),
            (None, Some(voter)) => drop(wanted.remove(&voter)),
            (None, None) => {}
        }
    } else if let (true, Some(first), Some(second)) = (wanted.len() < MAX_VOTERS, spare.next(), spare.next()) {
        wanted.extend([first, second]);
    }
    if wanted != *voters {
        Step::SetVoters(wanted)
    } else if !learners.is_subset(controls) {
        Step::DropLearners(learners - controls)
    } else if let Some(new) = controls.iter().find(|id| !voters.contains(id) && !learners.contains(id)) {
        Step::AddLearner(*new)
    } else if learners.len() >= 2 && voters.len() < MAX_VOTERS {
        Step::Wait
    } else {
        Step::Done
    }
}

impl Leader {
    /// Returns when to look again, if there is more to come.
    pub(super) async fn settle_voters(self: &std::sync::Arc<Self>) -> Result<Option<Duration>, Status> {
        loop {
            let transaction = self.begin(self.own_cause()).await?;
            let raft = &self.core().raft;
            let membership =
                raft.with_raft_state(|state| state.membership_state.effective().membership().clone()).await;
            let (membership, metrics) =
                (membership.map_err(|error| Status::unavailable(error.to_string()))?, self.core().metrics());
            let end = metrics.last_log_index.unwrap_or(0);
            let matched = metrics.replication.unwrap_or_default().into_iter();
            let group = Group {
                leader: self.control.node().id,
                controls: transaction
                    .state
                    .nodes()
                    .filter(|node| node.role() == Role::Control)
                    .map(|node| node.id)
                    .collect(),
                voters: membership.voter_ids().collect(),
                learners: membership.learner_ids().collect(),
                fit: matched
                    .filter(|(id, at)| self.is_live(*id) && at.is_some_and(|at| at.index + MAX_LAG >= end))
                    .map(|(id, _)| id)
                    .collect(),
            };
            // A leader that died between the two halves of a change leaves both configurations in force.
            let step = match &membership.get_joint_config()[..] {
                [_, goal] => Step::SetVoters(goal.clone()),
                _ => next_step(&group),
            };
            let change = match &step {
                Step::AddLearner(id) => ChangeMembers::AddNodes([(*id, EmptyNode::default())].into()),
                Step::SetVoters(voters) => ChangeMembers::ReplaceAllVoters(voters.clone()),
                Step::DropLearners(learners) => ChangeMembers::RemoveNodes(learners.clone()),
                Step::Wait => return Ok(Some(LOOK_AGAIN)),
                Step::Done => return Ok(None),
            };
            match tokio::time::timeout(STEP_TIMEOUT, raft.change_membership(change, true)).await {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => return Err(Status::unavailable(error.to_string())),
                Err(_) => return Err(Status::unavailable("a change of voters is not confirmed yet")),
            }
            if let Step::SetVoters(voters) = step {
                let names =
                    transaction.state.nodes().filter(|node| voters.contains(&node.id)).map(|node| node.name.as_str());
                let message = names.collect::<Vec<_>>().join(", ");
                self.note(self.own_cause(), Event { r#type: "voters.changed".into(), message, ..Event::default() });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(controls: &[u64], voters: &[u64], learners: &[u64], fit: &[u64]) -> Step {
        let [controls, voters, learners, fit] =
            [controls, voters, learners, fit].map(|ids| ids.iter().copied().collect());
        next_step(&Group { leader: 1, controls, voters, learners, fit })
    }

    #[test]
    fn learners_are_promoted_in_pairs_once_both_are_fit() {
        assert_eq!(step(&[1, 2], &[1], &[], &[1]), Step::AddLearner(2));
        assert_eq!(step(&[1, 2], &[1], &[2], &[1, 2]), Step::Done);
        assert_eq!(step(&[1, 2, 3], &[1], &[2, 3], &[1, 2]), Step::Wait);
        assert_eq!(step(&[1, 2, 3], &[1], &[2, 3], &[1, 2, 3]), Step::SetVoters([1, 2, 3].into()));
        assert_eq!(step(&[1, 2, 3, 4, 5, 6, 7], &[1, 2, 3, 4, 5], &[6, 7], &[6, 7]), Step::Done);
    }

    #[test]
    fn the_voters_stay_odd_after_a_removal() {
        assert_eq!(step(&[1, 2, 4], &[1, 2, 3], &[4], &[1, 2, 4]), Step::SetVoters([1, 2, 4].into()));
        assert_eq!(step(&[1, 2], &[1, 2, 3], &[], &[1, 2]), Step::SetVoters([1].into()));
        assert_eq!(step(&[1, 2, 3, 4], &[1, 2, 3, 4, 5], &[], &[1, 2, 4]), Step::SetVoters([1, 2, 4].into()));
        assert_eq!(step(&[1, 2], &[1], &[2, 3], &[1, 2]), Step::DropLearners([3].into()));
    }
}
