//! Seeded runs of changes, held against a naive model and against a table that is built at once.

use std::collections::BTreeMap;

use fastrand::Rng;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{App, Conditions, Delta, ExplainRouteRequest, Object, Policy, Respond, Route, TlsMode};

use crate::{Edge, Settings};

const HOSTS: [&str; 6] = ["a.test", "b.test", "x.a.test", "*.a.test", "*.test", "*"];
const PATHS: [&str; 6] = ["/", "/a", "/ab", "/a/b", "/a/b/c", "/b"];
const ASKED_HOSTS: [&str; 7] = ["a.test", "b.test", "c.test", "x.a.test", "y.a.test", "z.x.a.test", "other"];
const ASKED_PATHS: [&str; 8] = ["/", "/a", "/a/", "/abc", "/a/b", "/a/bc", "/a/b/c/d", "/b/a"];

/// Few statuses, so that hosts often have the same routes and share them.
fn any_route(rng: &mut Rng) -> Route {
    Route {
        host: HOSTS[rng.usize(..HOSTS.len())].into(),
        path: PATHS[rng.usize(..PATHS.len())].into(),
        conditions: (rng.u8(..4) == 0)
            .then(|| Conditions { methods: vec!["POST".into()], ..Conditions::default() }.into()),
        action: Some(Action::Respond(Respond { status: rng.u32(200..203), ..Respond::default() })),
        tls: TlsMode::Off.into(),
        ..Route::default()
    }
}

/// The manual's rule: an exact host, then a wildcard, then `*`; within a host the longest path, then the most conditions.
fn naively(routes: &BTreeMap<Key, Route>, method: &str, host: &str, path: &str) -> (u32, Option<Key>) {
    let patterns = ["*".to_owned(), format!("*.{}", host.split_once('.').unwrap_or_default().1), host.to_owned()];
    let rank = |route: &Route| {
        let is_under = route.path == "/" || format!("{path}/").starts_with(&format!("{}/", route.path));
        let precedence = patterns.iter().position(|it| *it == route.host)?;
        (is_under && (route.conditions.is_none() || method == "POST"))
            .then(|| (precedence, route.path.len(), route.conditions.is_some()))
    };
    match routes.values().filter(|it| rank(it).is_some()).max_by_key(|it| rank(it)) {
        Some(route @ Route { action: Some(Action::Respond(it)), .. }) => (it.status, Some(route.key())),
        _ => (404, None),
    }
}

#[test]
fn deltas_route_as_a_naive_model_does_and_as_a_table_that_is_built_at_once() {
    for seed in 0..12 {
        let (mut rng, mut routes) = (Rng::with_seed(seed), BTreeMap::new());
        let [changed, rebuilt] = [(); 2].map(|()| Edge::new(Settings::default(), None).unwrap());
        let check = |edge: &Edge, routes: &BTreeMap<Key, Route>, method: &str, host: &str, path: &str| {
            let asked = ExplainRouteRequest {
                url: format!("http://{host}{path}"),
                method: method.into(),
                ..Default::default()
            };
            let (explanation, key) = edge.explain(&asked).unwrap();
            assert_eq!((explanation.status, key), naively(routes, method, host, path), "seed {seed}: {asked:?}");
            assert_eq!(edge.snapshot().route_count(), routes.len(), "seed {seed}");
        };
        for revision in 1..80 {
            let mut delta = Delta { revision, ..Delta::default() };
            let touched: BTreeMap<_, _> =
                (0..rng.usize(1..5)).map(|_| any_route(&mut rng)).map(|it| (it.key(), it)).collect();
            for (key, route) in touched {
                if rng.u64(..16) <= seed {
                    delta.removed.extend(routes.remove(&key).map(|_| key.as_str().to_owned()));
                } else {
                    delta.put.push(Kind::Route(route.clone()).into());
                    routes.insert(key, route);
                }
            }
            assert!(changed.apply(&delta).is_empty());
            for host in ASKED_HOSTS {
                check(
                    &changed,
                    &routes,
                    ["GET", "POST"][rng.usize(..2)],
                    host,
                    ASKED_PATHS[rng.usize(..ASKED_PATHS.len())],
                );
            }
        }
        let put = routes.values().map(|route| Kind::Route(route.clone()).into()).collect();
        assert!(rebuilt.apply(&Delta { revision: 1, put, removed: Vec::new() }).is_empty());
        for (edge, method) in [(&changed, "GET"), (&changed, "POST"), (&rebuilt, "GET"), (&rebuilt, "POST")] {
            ASKED_HOSTS
                .iter()
                .for_each(|host| ASKED_PATHS.iter().for_each(|path| check(edge, &routes, method, host, path)));
        }
    }
}

/// Few kinds of each, as equal ones are shared.
fn any_policy(rng: &mut Rng) -> Option<Box<Policy>> {
    let policy =
        Policy { deny: vec!["192.0.2.0/24".into(); rng.usize(..2)], max_body: rng.u64(..2), ..Policy::default() };
    rng.bool().then(|| policy.into())
}

#[test]
fn deltas_leave_no_trace_of_earlier_apps_and_policies() {
    for seed in 0..6 {
        let (mut rng, mut objects) = (Rng::with_seed(seed), BTreeMap::new());
        let changed = Edge::new(Settings::default(), None).unwrap();
        for revision in 1..=60 {
            let name = ["a", "b", "c"][rng.usize(..3)].to_owned();
            let (policy, tls) = (any_policy(&mut rng), [TlsMode::Off, TlsMode::Internal][rng.usize(..2)].into());
            let object = if rng.bool() {
                Kind::App(App { name, upstreams: vec!["127.0.0.1:1".into()], policy, ..App::default() })
            } else {
                let strip_prefix = rng.bool();
                Kind::Route(Route { action: Some(Action::App(name)), policy, tls, strip_prefix, ..any_route(&mut rng) })
            };
            let (key, mut delta) = (object.key(), Delta { revision, ..Delta::default() });
            if rng.u8(..4) == 0 && objects.remove(&key).is_some() {
                delta.removed.push(key.as_str().to_owned());
            } else {
                delta.put.push(object.clone().into());
                objects.insert(key, object);
            }
            assert!(changed.apply(&delta).is_empty());
            if revision % 20 == 0 {
                let rebuilt = Edge::new(Settings::default(), None).unwrap();
                assert!(
                    rebuilt
                        .apply(&Delta {
                            revision,
                            put: objects.values().cloned().map(Object::from).collect(),
                            removed: Vec::new()
                        })
                        .is_empty()
                );
                for url in ASKED_HOSTS.iter().flat_map(|host| ASKED_PATHS.map(|path| format!("{host}{path}"))) {
                    let asked = ExplainRouteRequest { url, ..Default::default() };
                    assert_eq!(changed.explain(&asked).unwrap(), rebuilt.explain(&asked).unwrap(), "seed {seed}");
                }
            }
        }
    }
}
