//! What finding a route and building a snapshot cost, as the table grows.

use std::hint::black_box;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use zarpa_edge::{Edge, Settings};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{Delta, Object, Route};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SIZES: [usize; 3] = [10, 1000, 100_000];

fn host(number: usize) -> String {
    format!("site-{number}.example.com")
}

fn route(number: usize, path: &str) -> Object {
    let action = Some(Action::App("web".to_owned()));
    Kind::Route(Route { host: host(number), path: path.to_owned(), action, ..Route::default() }).into()
}

fn table(hosts: usize) -> Delta {
    Delta { revision: 1, put: (0..hosts).map(|number| route(number, "/")).collect(), removed: Vec::new() }
}

fn edge_with(delta: &Delta) -> Edge {
    let edge = Edge::new(Settings::default(), None).expect("an edge starts");
    assert!(edge.apply(delta).is_empty());
    edge
}

fn lookup(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lookup");
    for hosts in SIZES {
        let snapshot = edge_with(&table(hosts)).snapshot();
        // The same number of busy hosts in every table, so that the cache treats them alike.
        let busy: Vec<_> = (0..10).map(|tenth| host(tenth * hosts / 10)).collect();
        let mut next = busy.iter().cycle();
        group.bench_function(BenchmarkId::from_parameter(hosts), |bencher| {
            bencher.iter(|| {
                next.next().and_then(|host| snapshot.lookup(host, black_box(b"/api/cart/42"))).expect("routed")
            });
        });
    }
}

fn build(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("build_whole");
    for hosts in SIZES {
        let delta = table(hosts);
        group.sample_size(10).throughput(Throughput::Elements(hosts as u64));
        group.bench_function(BenchmarkId::from_parameter(hosts), |bencher| {
            bencher.iter_batched_ref(
                || edge_with(&Delta::default()),
                |edge| edge.apply(&delta),
                BatchSize::PerIteration,
            );
        });
    }
}

fn change(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("change_one_route");
    for hosts in SIZES {
        let edge = edge_with(&table(hosts));
        let delta = Delta { revision: 2, put: vec![route(hosts / 2, "/api")], removed: Vec::new() };
        group.bench_function(BenchmarkId::from_parameter(hosts), |bencher| bencher.iter(|| edge.apply(&delta)));
    }
}

criterion_group!(benches, lookup, build, change);
criterion_main!(benches);
