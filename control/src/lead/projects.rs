//! A project's settings, and the removal of a project or an environment with all that is in it.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::fence::parse_range;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Change, Fence, Outcome, Project, SetProjectRequest, Volume};

use super::change::refuse;
use super::propose::enact;
use super::transaction::Transaction;
use super::{Leader, Order, alerts, volumes};
use crate::access::Place;
use crate::plan::Proposal;

const MAX_RANGES: usize = 64;

fn ranges(texts: &[String]) -> Result<Vec<String>, Status> {
    let range = |text: &String| parse_range(text).map_err(|why| Status::invalid_argument(format!("{text:?}: {why}")));
    texts.iter().map(|text| Ok(range(text)?.trunc().to_string())).collect()
}

impl Leader {
    pub(crate) async fn set_project(
        self: &Arc<Self>,
        order: &Order,
        request: &SetProjectRequest,
    ) -> Result<Outcome, Status> {
        let (name, allow, disallow) = (&order.cause.place.project, ranges(&request.allow)?, ranges(&request.disallow)?);
        self.change(order, |transaction| {
            let (state, mut allowed) = (transaction.state.clone(), transaction.state.fence(name).allowed);
            if let Some(range) = disallow.iter().find(|range| !allowed.contains(range)) {
                return refuse(format!(
                    "project {name} has not been allowed {range}: `zctl projects` lists what it has"
                ));
            }
            allowed.retain(|range| !disallow.contains(range));
            allowed.extend(allow);
            allowed.sort();
            allowed.dedup();
            if allowed.len() > MAX_RANGES {
                return refuse(format!("a project is allowed at most {MAX_RANGES} ranges"));
            } else if state.project(name).is_some_and(|it| it.allowed == allowed) {
                return Ok(Vec::new());
            }
            let fence = Some(Box::new(Fence { allowed: allowed.clone() }));
            for app in state.apps().filter(|app| app.project == *name && app.fence.is_some() && app.fence != fence) {
                transaction.put(Kind::App(App { fence: fence.clone(), ..app.clone() }));
            }
            let listed = if allowed.is_empty() { String::new() } else { format!(", allowed {}", allowed.join(" ")) };
            transaction.record("project.updated", name, listed.trim_start_matches(", "));
            transaction.put(Kind::Project(Project { name: name.clone(), allowed }));
            let action = if state.project(name).is_some() { "update" } else { "add" };
            Ok(vec![Change::new(action, "project", &format!("{name}{listed}"))])
        })
        .await
    }

    /// That of the order.
    pub(crate) async fn remove_place(self: &Arc<Self>, order: &Order, is_confirmed: bool) -> Result<Outcome, Status> {
        let (place @ Place { project, environment }, mut pending) = (&order.cause.place, Vec::new());
        let (kind, name) = if environment.is_empty() {
            ("project", project.clone())
        } else {
            ("environment", format!("{project}/{environment}"))
        };
        let outcome = self.change(order, |transaction| {
            let is_in = |it: &Volume| it.project == *project && ["", &it.environment].contains(&environment.as_str());
            if let Some(why) = volumes::remaining(&transaction.state, is_in) {
                return refuse(format!("{kind} {name} {why}: only `zctl volumes rm` deletes data"));
            }
            let mut changes;
            (changes, pending) = enact(transaction, order, Proposal::Clear(place.clone()))?;
            changes.extend(remove_the_rest(transaction, place));
            if changes.is_empty() {
                return refuse(format!("there is no {kind} {name}: `zctl {kind}s` lists them"));
            } else if !is_confirmed && !order.options.dry_run {
                return refuse(format!(
                    "this would remove {kind} {name} with all that is in it: confirm that it is meant"
                ));
            }
            transaction.record(&format!("{kind}.removed"), &name, "");
            Ok(changes)
        });
        let outcome = outcome.await?;
        Ok(Outcome { pending, ..outcome })
    }
}

/// All but apps, routes and ports.
pub(super) fn remove_the_rest(transaction: &mut Transaction<'_>, place: &Place) -> Vec<Change> {
    let (state, mut changes) = (transaction.state.clone(), Vec::new());
    let is_in =
        |project: &str, environment: &str| project == place.project && ["", environment].contains(&&*place.environment);
    let kinds = [
        Key::SECRETS,
        Key::REGISTRIES,
        Key::TOKENS,
        Key::ALERT_RULES,
        Key::ALERT_CHANNELS,
        Key::USERS,
        Key::PROJECTS,
        Key::REPOSITORIES,
    ];
    for object in kinds.into_iter().flat_map(|kind| state.under(kind, "")) {
        let (kind, name) = match object {
            Kind::Secret(it) if is_in(&it.project, &it.environment) => ("secret", &it.name),
            Kind::Registry(it) if is_in(&it.project, "") => ("registry", &it.host),
            Kind::Repository(it) if is_in(&it.project, "") => ("repository", &it.name),
            Kind::Token(it) if is_in(&it.project, &it.environment) => ("token", &it.name),
            Kind::AlertRule(it) if is_in(&it.project, &it.environment) => ("alert rule", &it.name),
            Kind::AlertChannel(it) if is_in(&it.project, "") => {
                transaction.remove(&Key::checkpoint(&alerts::checkpoint_of(&object.key())));
                ("alert channel", &it.name)
            }
            Kind::Project(it) if is_in(&it.name, "") => ("project", &it.name),
            Kind::User(user) if user.projects.keys().any(|project| is_in(project, "")) => {
                let mut user = user.clone();
                user.projects.remove(&place.project);
                changes.push(Change::new("remove", "member", &user.name));
                transaction.put(Kind::User(user));
                continue;
            }
            _ => continue,
        };
        changes.push(Change::new("remove", kind, name));
        transaction.remove(&object.key());
    }
    changes
}
