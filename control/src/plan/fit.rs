//! Whether what a manifest declares suits the apps and ports of other owners, and theirs still suit its apps.

use std::collections::HashSet;

use zarpa_proto::check::misfits;
use zarpa_proto::key::Key;
use zarpa_proto::name::CLUSTER_DOMAIN;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Manifest, Port, Problem};

use crate::state::State;

pub(super) fn problems(before: &State, after: &State, manifest: &Manifest) -> Vec<Problem> {
    let judge = |part: &Manifest| {
        let own: HashSet<Key> = part.ports.iter().map(Port::key).collect();
        let others: Vec<_> =
            after.ports("").take_while(|_| !own.is_empty()).filter(|it| !own.contains(&it.key())).collect();
        misfits(part, &others, |key| after.app(key))
    };
    let mut problems = judge(manifest);
    // Finding an app's users reads every route, so it is done only where its kind has changed.
    let kind = |app: &App| {
        (app.protocol, app.files.is_some(), app.policy.as_ref().and_then(|it| it.only_for_http()).is_some())
    };
    for (index, app) in manifest.apps.iter().enumerate() {
        let key = app.key();
        if !problems.is_empty() || !after.is_needed(&key) || before.app(&key).is_none_or(|old| kind(old) == kind(app)) {
            continue;
        }
        let mut users = Manifest::default();
        for user in after.users_of(&key) {
            match after.get(&user).cloned() {
                Some(Kind::Route(route)) if route.owner != CLUSTER_DOMAIN => users.routes.push(route),
                Some(Kind::App(app)) => users.apps.push(app),
                Some(Kind::Port(port)) => users.ports.push(port),
                _ => {}
            }
        }
        let first = judge(&users).into_iter().next();
        problems.extend(first.map(|it| {
            Problem::new(format!("apps[{index}]"), format!("this would not suit what uses {key}: {}", it.message))
        }));
    }
    problems
}
