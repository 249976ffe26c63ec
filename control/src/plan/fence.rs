//! Fences in what somebody other than an admin points at an address.
//!
//! An address is refused here, where the user is told. A name is judged wherever it is dialled.

use std::net::{Ipv4Addr, SocketAddr};

use zarpa_proto::fence::Grounds;
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::upstream::{self, Upstream};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, FencedList, Problem};

use super::Draft;
use crate::access::Trust;
use crate::state::{Owner, State};

/// The app as it is to be stored. It keeps its fence, or its lack of one, for as long as it points where it did.
pub(super) fn app(draft: &mut Draft<'_>, app: &App, index: usize) -> App {
    let aim = |app: &App| (app.upstreams.clone(), app.node.clone(), app.protocol);
    let state = draft.before;
    // A socket such as a Docker engine's gives a whole node away, so a worker may name only its own.
    let is_foreign_socket = draft.author.trust < Trust::Admin
        && draft.author.actor != format!("node:{}", app.node)
        && app.upstreams.iter().any(|it| upstream::socket_path(it).is_some());
    let fence = match state.app(&app.key()).filter(|old| aim(old) == aim(app)) {
        Some(old) => old.fence.clone(),
        None if app.upstreams.is_empty()
            || (draft.author.trust > Trust::Member && app.fence.is_none() && !is_foreign_socket) =>
        {
            None
        }
        None => {
            for text in &app.upstreams {
                let admitted = match Upstream::parse(text).map(|(upstream, _)| upstream) {
                    Ok(Upstream::Ip(address)) => admit(state, draft.author.grounds, &app.project, address),
                    Ok(Upstream::Name(name, port)) => {
                        admit_host(state, draft.author.grounds, &app.project, (&name, port))
                    }
                    _ => Err("a node's sockets take an admin of the cluster".to_owned()),
                };
                let problem = |why| Problem::new(format!("apps[{index}].upstreams"), format!("upstream {text}: {why}"));
                draft.problems.extend(admitted.err().map(problem));
            }
            Some(state.fence(&app.project).into())
        }
    };
    App { fence, ..app.clone() }
}

/// Likewise for the repository that it is built from, which is judged when it is fetched.
pub(super) fn build(draft: &mut Draft<'_>, app: &mut App, index: usize) {
    let old = draft.before.app(&app.key()).and_then(|it| it.workload.as_ref()?.build.as_ref());
    let Some(build) = app.workload.as_mut().and_then(|it| it.build.as_mut()) else { return };
    let is_admins = draft.author.trust == Trust::Admin && !build.git.is_empty();
    build.unfenced = old.filter(|old| old.git == build.git).map_or(is_admins, |old| old.unfenced);
    if !build.git.is_empty() && !build.unfenced && !["https://", "http://"].iter().any(|it| build.git.starts_with(it)) {
        let why = "only an admin of the cluster may name a repository other than by an https or http URL";
        draft.problems.push(Problem::new(format!("apps[{index}].build"), why));
    }
    if build.is_local() {
        let why = "a directory is built once it has been uploaded, as `zctl apply` does: give its `source`, or `git`";
        draft.problems.push(Problem::new(format!("apps[{index}].build"), why));
    }
}

/// A list is shared by all that name it, and is fenced as the first of them is.
pub(super) fn lists(draft: &mut Draft<'_>, object: &Kind) {
    let needs = match object {
        Kind::App(app) if app.policy.is_some() => app.needs(),
        Kind::Route(route) if route.policy.is_some() => route.needs(),
        _ => return,
    };
    let (state, project) = (draft.before, Owner::of(object).map(|owner| owner.project).unwrap_or_default());
    for list in needs.iter().filter(|key| key.as_str().starts_with(Key::LISTS) && !state.is_needed(key)) {
        if draft.author.trust > Trust::Member {
            draft.remove(&Key::of(Key::FENCED_LISTS, list.as_str()));
            continue;
        }
        let url = list.as_str().splitn(3, '/').last().and_then(|url| url.parse::<http::Uri>().ok()).unwrap_or_default();
        let place = (url.host().unwrap_or_default(), url.port_u16().unwrap_or(0));
        match admit_host(state, draft.author.grounds, &project, place) {
            Ok(()) => {
                draft.put(Kind::FencedList(FencedList { list: list.as_str().to_owned(), project: project.clone() }));
            }
            Err(why) => draft.problems.push(Problem::new("", format!("the list at {url}: {why}"))),
        }
    }
}

/// As far as can be told without looking a name up.
pub(crate) fn admit_host(
    state: &State,
    grounds: Grounds,
    project: &str,
    (name, port): (&str, u16),
) -> Result<(), String> {
    let is_local = Upstream::Name(name.to_ascii_lowercase(), port).is_local();
    let ip = host::ip_address(name).or(is_local.then_some(Ipv4Addr::LOCALHOST.into()));
    ip.map_or(Ok(()), |ip| admit(state, grounds, project, SocketAddr::new(ip, port)))
}

fn admit(state: &State, grounds: Grounds, project: &str, address: SocketAddr) -> Result<(), String> {
    state.fence(project).admit(address.ip(), grounds, || is_taken(state, project, address))
}

/// Whether another project has it as an upstream.
pub(crate) fn is_taken(state: &State, project: &str, address: SocketAddr) -> bool {
    let is_it = |text: &String| {
        text.parse::<SocketAddr>()
            .is_ok_and(|it| (it.ip().to_canonical(), it.port()) == (address.ip().to_canonical(), address.port()))
    };
    state.apps().any(|app| app.project != project && app.upstreams.iter().any(is_it))
}
