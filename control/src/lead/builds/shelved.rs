//! Built images in backups. A project's share one repository, so a layer is stored once.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;
use zarpa_proto::v1::shelving::{Kind, Load, Save, Tidy};
use zarpa_proto::v1::{Item, Node, Sort};

use crate::lead::Leader;
use crate::lead::chores::refusal;
use crate::state::State;

fn repository(project: &str) -> String {
    format!("images/{project}")
}

/// By project: those of the releases that serve, that are on their way, and that a rollback would bring back.
fn wanted(state: &State) -> BTreeMap<String, BTreeSet<String>> {
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for it in state.deployments().filter(|it| !state.is_preview(&it.project, &it.environment)) {
        let numbers = [it.current, it.previous, it.under_way().map_or(0, |it| it.release)];
        let pins = numbers.into_iter().filter_map(|number| state.release(&it.app_key(), number)?.pin.as_ref());
        for pin in pins.filter(|pin| !pin.artifact.is_empty()) {
            wanted.entry(it.project.clone()).or_default().insert(pin.artifact.clone());
        }
    }
    wanted
}

impl Leader {
    /// Returns why each that is missing could not be saved.
    pub(in crate::lead) async fn back_up_images(&self) -> Vec<String> {
        let mut gaps = Vec::new();
        for (project, ids) in wanted(&self.state()) {
            let saved = self.shelve(self.control.node(), &repository(&project), None).await.unwrap_or_default();
            for id in ids.iter().filter(|id| saved.iter().all(|it| it.label != **id)) {
                let failure = self.save_image(&project, Item::new(Sort::Image, id)).await.err();
                gaps.extend(failure.map(|status| format!("an image of project {project}: {}", status.message())));
            }
        }
        gaps
    }

    async fn save_image(&self, project: &str, item: Item) -> Result<(), Status> {
        let holder = self.holders(&item).await.pop().ok_or_else(|| refusal("no node that answers has it"))?;
        self.shelve(&holder, &repository(project), Some(Kind::Save(Save { item: Some(item), ..Save::default() })))
            .await
            .map(drop)
    }

    /// After a backup. An image stays until the last backup that needs it has gone.
    pub(in crate::lead) async fn tidy_images(&self) {
        let wanted = wanted(&self.state());
        let backups = if wanted.is_empty() { return } else { self.list_backups().await.unwrap_or_default() };
        let before_ms = backups.first().map_or(0, |oldest| oldest.time_ms);
        for (project, ids) in wanted {
            let tidy = Kind::Tidy(Tidy { wanted: ids.into_iter().collect(), before_ms });
            if let Err(status) = self.shelve(self.control.node(), &repository(&project), Some(tidy)).await {
                tracing::warn!("can't remove old images of project {project} from the backups: {}", status.message());
            }
        }
    }

    pub(super) async fn load_image(&self, node: &Node, project: &str, item: Item) -> Result<(), Status> {
        let load = Kind::Load(Load { label: item.id.clone(), item: Some(item) });
        self.shelve(node, &repository(project), Some(load)).await.map(drop)
    }
}
