use zarpa_proto::v1::route::Action;

use super::*;

/// A cluster that takes proposals one after another.
#[derive(Default)]
struct Cluster(State);

impl Cluster {
    /// The changes as `action name`, or the problems' messages.
    fn propose(&mut self, proposal: Proposal) -> Result<Vec<String>, String> {
        let mut plan = plan(&self.0, proposal, Author::default())
            .map_err(|problems| problems.into_iter().map(|problem| problem.message + "\n").collect::<String>())?;
        plan.delta.revision = self.0.revision() + u64::from(!plan.changes.is_empty());
        self.0.apply(&plan.delta);
        Ok(plan.changes.iter().map(|change| format!("{} {}", change.action, change.name)).collect())
    }

    fn apply(&mut self, manifest: Manifest) -> Result<Vec<String>, String> {
        self.propose(Proposal::Apply { manifest, prune: false, allow_empty_volumes: false, only_new_apps: false })
    }

    fn prune(&mut self, manifest: Manifest) -> Result<Vec<String>, String> {
        self.propose(Proposal::Apply { manifest, prune: true, allow_empty_volumes: false, only_new_apps: false })
    }

    fn add(&mut self, place: &str, upstream: &str) -> Result<Vec<String>, String> {
        let app = App { upstreams: vec![upstream.to_owned()], ..App::default() };
        self.propose(Proposal::AddRoute { route: Box::new(route(place)), app: Some(app) })
    }

    fn remove(&mut self, place: &str) -> Result<Vec<String>, String> {
        let Route { host, path, .. } = route(place);
        self.propose(Proposal::RemoveRoute(RemoveRouteRequest { host, path, ..RemoveRouteRequest::default() }))
    }
}

fn route(place: &str) -> Route {
    let (host, path) = place.split_at(place.find('/').unwrap_or(place.len()));
    Route { host: host.into(), path: path.into(), action: Some(Action::App("web".into())), ..Route::default() }
}

/// With the app `web`, and a route to it for each of `places`.
fn manifest(project: &str, places: &[&str]) -> Manifest {
    let web = App { name: "web".into(), upstreams: vec!["127.0.0.1:3000".into()], ..App::default() };
    let routes = places.iter().copied().map(route).collect();
    Manifest { project: project.into(), name: "main".into(), apps: vec![web], routes, ..Manifest::default() }
}

#[track_caller]
fn assert_refused(outcome: Result<Vec<String>, String>, cause: &str) {
    let message = outcome.unwrap_err();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn applying_twice_changes_nothing() {
    let mut cluster = Cluster::default();
    assert_eq!(cluster.apply(manifest("", &["a.test"])).unwrap(), ["add web", "add a.test/"]);
    assert_eq!(cluster.apply(manifest("", &["A.test./"])).unwrap(), [""; 0]);
    assert_eq!(cluster.0.revision(), 1);
}

#[test]
fn removing_an_app_or_most_routes_needs_prune() {
    let mut cluster = Cluster::default();
    cluster.apply(manifest("", &["a.test", "b.test", "c.test", "d.test"])).unwrap();
    assert_refused(cluster.apply(manifest("", &["a.test"])), "3 of the manifest's 4 routes");
    assert_eq!(cluster.apply(manifest("", &["a.test", "b.test"])).unwrap(), ["remove c.test/", "remove d.test/"]);
    cluster.prune(manifest("", &[])).unwrap();
    let empty = Manifest { apps: Vec::new(), ..manifest("", &[]) };
    assert_refused(cluster.apply(empty.clone()), "would remove app web");
    assert_eq!(cluster.prune(empty).unwrap(), ["remove web"]);
}

#[test]
fn what_another_owner_made_stays_and_cannot_be_claimed() {
    let mut cluster = Cluster::default();
    cluster.add("b.test", ":1").unwrap();
    cluster.prune(manifest("", &["a.test"])).unwrap();
    assert_eq!(cluster.0.route_count(), 2);
    assert_refused(cluster.prune(manifest("", &["a.test", "b.test"])), "belongs to `routes add`");
    assert_refused(cluster.add("a.test", ":1"), "the manifest \"main\"");
    assert_refused(cluster.remove("a.test"), "the manifest \"main\"");
    assert_refused(cluster.apply(Manifest { name: "other".into(), ..manifest("", &[]) }), "app web belongs to");
}

#[test]
fn an_app_that_is_still_used_cannot_be_removed() {
    let mut cluster = Cluster::default();
    cluster.apply(manifest("", &["a.test"])).unwrap();
    assert_refused(cluster.prune(Manifest { apps: Vec::new(), ..manifest("", &["a.test"]) }), "no app \"web\"");
    cluster.propose(Proposal::AddRoute { route: Box::new(route("b.test")), app: None }).unwrap();
    assert_refused(cluster.prune(Manifest { apps: Vec::new(), ..manifest("", &[]) }), "still used by route b.test/");
}

#[test]
fn a_host_has_one_project_and_a_path_one_environment() {
    let mut cluster = Cluster::default();
    cluster.apply(manifest("shop", &["a.test"])).unwrap();
    assert_refused(cluster.apply(manifest("blog", &["a.test/blog"])), "belongs to project \"shop\"");
    let staging = |places| Manifest { environment: "staging".into(), ..manifest("shop", places) };
    assert_refused(cluster.apply(staging(&["a.test"])), "shop/production");
    cluster.apply(staging(&["a.test/next"])).unwrap();
}

#[test]
fn a_wildcard_reserves_its_names_unless_it_is_shared() {
    let mut cluster = Cluster::default();
    let mut wildcard = manifest("shop", &["*.a.test", "own.a.test"]);
    cluster.apply(wildcard.clone()).unwrap();
    assert_refused(cluster.apply(manifest("blog", &["blog.a.test"])), "reserves");
    cluster.apply(manifest("deep", &["x.y.a.test"])).unwrap();
    wildcard.routes[0].shared = true;
    cluster.apply(wildcard.clone()).unwrap();
    cluster.apply(manifest("blog", &["blog.a.test"])).unwrap();
    wildcard.routes[0].shared = false;
    assert_refused(cluster.apply(wildcard), "project \"blog\" has a host under");
}

#[test]
fn a_route_added_by_hand_has_an_app_that_comes_and_goes_with_it() {
    let mut cluster = Cluster::default();
    assert_eq!(cluster.add("a.test/x", ":1").unwrap(), ["add a-test-x", "add a.test/x"]);
    assert_eq!(cluster.add("a-test.x", ":1").unwrap(), ["add a-test-x-2", "add a-test.x/"]);
    assert_eq!(cluster.add("a-test.x", ":2").unwrap(), ["update a-test-x-2"]);
    assert_eq!(cluster.remove("a.test/x/").unwrap(), ["remove a-test-x", "remove a.test/x"]);
    assert_refused(cluster.remove("a.test/x"), "there is no route a.test/x");
}
