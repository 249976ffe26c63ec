//! A queue in which the more urgent go first, and among equals the projects take turns.

use std::collections::{BTreeMap, HashMap};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Urgency {
    /// The CA has its order already.
    Begun,
    Renewal,
    New,
    /// It has failed so often that it has most likely left, and must not use up the orders of others.
    Hopeless,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    urgency: Urgency,
    /// A project has one name in each round.
    round: u64,
    number: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<Ticket, String>,
    last_rounds: HashMap<(Urgency, String), u64>,
    issued: u64,
}

impl Queue {
    pub(super) fn join(&mut self, host: &str, project: &str, urgency: Urgency) -> Ticket {
        if self.waiting.is_empty() {
            self.last_rounds.clear();
        }
        let first = self.waiting.range(Ticket { urgency, round: 0, number: 0 }..).next();
        let current = first.filter(|(ticket, _)| ticket.urgency == urgency).map_or(0, |(ticket, _)| ticket.round);
        let last = self.last_rounds.entry((urgency, project.to_owned())).or_default();
        (*last, self.issued) = (current.max(*last + 1), self.issued + 1);
        let ticket = Ticket { urgency, round: *last, number: self.issued };
        self.waiting.insert(ticket, host.to_owned());
        ticket
    }

    pub(super) fn leave(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
    }

    /// First to last.
    pub(super) fn hosts(&self) -> impl ExactSizeIterator<Item = &str> {
        self.waiting.values().map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewals_go_first_and_one_projects_backlog_does_not_hold_up_another() {
        let mut queue = Queue::default();
        let tickets = ["a1", "a2", "a3", "a4"].map(|host| queue.join(host, "a", Urgency::New));
        queue.leave(tickets[0]);
        for (host, project, urgency) in
            [("b1", "b", Urgency::New), ("b2", "b", Urgency::New), ("a0", "a", Urgency::Renewal)]
        {
            queue.join(host, project, urgency);
        }
        assert_eq!(queue.hosts().collect::<Vec<_>>(), ["a0", "a2", "b1", "a3", "b2", "a4"]);
    }
}
