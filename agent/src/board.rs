//! What the agent tells the leader. Each part of the agent writes its own lines.

use tokio::sync::watch;
use zarpa_proto::v1::{AgentReport, Found, InstanceReport};

use crate::machine;

pub(crate) struct Board(watch::Sender<AgentReport>);

impl Board {
    pub(crate) fn new(commands: bool) -> Self {
        let (cpu_millis, memory_bytes) = machine::capacity();
        Self(watch::Sender::new(AgentReport { commands, cpu_millis, memory_bytes, ..AgentReport::default() }))
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<AgentReport> {
        self.0.subscribe()
    }

    /// `found` is absent if the engine does not answer.
    pub(crate) fn set_engine(&self, found: Option<Vec<Found>>) {
        self.0.send_if_modified(|report| {
            let now = (machine::architecture().to_owned(), found.is_some(), found.unwrap_or_default());
            let is_news = (&report.architecture, report.docker, &report.found) != (&now.0, now.1, &now.2);
            (report.architecture, report.docker, report.found) = now;
            is_news
        });
    }

    pub(crate) fn edit(&self, id: u64, change: impl FnOnce(&mut InstanceReport)) {
        self.0.send_if_modified(|report| {
            let found = report.instances.binary_search_by_key(&id, |instance| instance.id);
            let index = found.unwrap_or_else(|index| {
                report.instances.insert(index, InstanceReport { id, ..InstanceReport::default() });
                index
            });
            let before = report.instances[index].clone();
            change(&mut report.instances[index]);
            found.is_err() || before != report.instances[index]
        });
    }

    pub(crate) fn erase(&self, id: u64) {
        self.0.send_modify(|report| report.instances.retain(|instance| instance.id != id));
    }
}
