//! The one instance of an app with volumes.
//!
//! A volume's data is given to an instance only while no other has it, and an instance lets go of it only by its
//! own node's word. A new release does not get an instance of its own: it takes this one over, so that requests
//! wait at the same gate while the node stops the old container and starts the new.

use zarpa_proto::key::Key;
use zarpa_proto::v1::{Condition, Deployment, Duty, Instance, Mounted, Phase, Volume};

use super::fleet::Need;
use super::reconcile::Planner;
use crate::pki;

impl Planner<'_> {
    /// Leaves out a volume that has other data by now, as after a restore.
    pub(super) fn mounted_by(&self, instance: &Instance) -> impl Iterator<Item = &Volume> {
        let key = |name: &String| Key::volume(&self.deployment.project, &self.deployment.environment, name);
        instance.volumes.keys().filter_map(move |name| self.state.volume(&key(name))).filter(|it| instance.mounts(it))
    }

    /// Whether the writer is the rollout's to plan.
    pub(super) fn is_trying_a_writer(&self) -> bool {
        let rollout = self.deployment.under_way().filter(|it| it.phase() == Phase::Starting);
        rollout.and_then(|it| it.workload.as_ref()).is_some_and(|it| !it.volumes.is_empty())
    }

    /// Once it runs, its directories exist, and what only an earlier release mounted is free.
    pub(super) fn settle_writer(&mut self) {
        let is_up = |it: &Instance| self.fleet.report(it).is_some_and(|it| it.condition() == Condition::Running);
        for mut writer in self.instances(|it| !it.volumes.is_empty() && it.duty().is_active() && is_up(it)) {
            let Some(workload) = self.state.release(&self.key, writer.release).and_then(|it| it.workload.as_ref())
            else {
                continue;
            };
            writer.volumes.retain(|name, _| workload.volumes.contains_key(name));
            writer.volumes.values_mut().for_each(|it| it.is_new = false);
            let made: Vec<_> = self.mounted_by(&writer).filter(|it| !it.exists).cloned().collect();
            self.volumes.extend(made.into_iter().map(|it| Volume { exists: true, ..it }));
            self.update(writer);
        }
    }

    fn update(&mut self, instance: Instance) {
        match self.deployment.instances.iter_mut().find(|it| it.id == instance.id) {
            Some(old) => *old = instance,
            None => self.deployment.instances.push(instance),
        }
    }

    /// It is no error to be waiting for the last writer to go.
    pub(super) fn fill_writer(&mut self, need: Need<'_>, is_wanted: bool) -> Result<(), String> {
        let volumes = self.fleet.volumes(need)?;
        let is_wanted = is_wanted && !volumes.iter().any(|it| self.fleet.is_held(it));
        let writer = self.instances(|it| it.duty().is_active() && !it.volumes.is_empty()).pop();
        let fits = |writer: &Instance| {
            let is_at_hand = |it: &Volume| match writer.volumes.get(&it.name) {
                Some(_) => writer.mounts(it),
                None => ["", &writer.node].contains(&it.node.as_str()),
            };
            // One that has no traffic is no loss, and may be of a rollout that has just ended.
            volumes.iter().all(is_at_hand) && (writer.release == need.release || writer.duty() == Duty::Serving)
        };
        if let Some(writer) = writer.as_ref().filter(|it| !is_wanted || !fits(it)) {
            self.retire(writer);
            return if is_wanted { self.place(need).map(drop) } else { Ok(()) };
        }
        let is_free = |volume: &Volume| {
            let mut all = self.state.deployments().flat_map(Deployment::placed);
            writer.as_ref().is_some_and(|it| it.mounts(volume))
                || (!self.fleet.taken.contains(&volume.key()) && !all.any(|it| it.mounts(volume)))
        };
        if !is_wanted || writer.as_ref().is_some_and(|it| it.release == need.release) || !volumes.iter().all(is_free) {
            return Ok(());
        }
        let mut writer = match writer {
            Some(old) => {
                Instance { release: need.release, revision: self.revision(), protocol: need.workload.protocol, ..old }
            }
            // With the traffic from the start, requests wait for it and are not refused.
            None if need.release == self.deployment.current => {
                Instance { duty: Duty::Serving.into(), ..self.place(need)? }
            }
            None => self.place(need)?,
        };
        for mut volume in volumes {
            if !volume.is_used() {
                (volume.node, volume.data) = (writer.node.clone(), pki::random_id());
                self.volumes.push(volume.clone());
            }
            self.fleet.taken.insert(volume.key());
            writer.volumes.insert(volume.name, Mounted { data: volume.data, is_new: !volume.exists });
        }
        self.fleet.claim(&writer.node, need);
        self.update(writer);
        Ok(())
    }
}
