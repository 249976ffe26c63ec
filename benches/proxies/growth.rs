//! Zarpa beside itself: with few routes and with many, and with and without changes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tonic::transport::Channel;
use zarpa_proto::trust;
use zarpa_proto::v1::control_client::ControlClient;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{AddRouteRequest, Route, TlsMode};

use crate::client::{at_fixed_rate, browse};
use crate::footprint::SETTLE;
use crate::load::{Sample, Work};
use crate::process::on_load_core;
use crate::proxy::{Bench, Kind, Proxy, Routes};
use crate::report::{Score, median, ratio};
use crate::{Schedule, interleave};

const FEW: usize = 10;
const SOME: usize = 100;
const MANY: usize = 100_000;
const CHANGES_A_ROUND: usize = 10;
const CHANGE_EVERY: Duration = Duration::from_millis(10);

pub(crate) fn measure(bench: &Bench, schedule: Schedule) -> Result<Vec<Score>> {
    let Schedule { rounds, seconds } = schedule;
    let (_, distinct) = many_routes(bench, schedule, Routes::Distinct)?;
    let (many, alike) = many_routes(bench, schedule, Routes::Alike)?;
    let some = bench.launch_with(Kind::Zarpa, SOME, Routes::Alike)?;
    let changes = interleave(rounds, &[&many, &some], |proxy| {
        with_api(proxy, async |api| {
            let mut times = Vec::new();
            for _ in 0..CHANGES_A_ROUND {
                times.push(change(api.clone()).await?.as_micros() as f64);
            }
            Ok(median(times))
        })
    })?;
    let rate = Work::Http1.measure(bench, &many, 0.0, seconds)?.per_second / 2.0;
    let latencies = interleave(rounds, &[true, false], |&is_changing| {
        let load = || Ok(Sample::take(&many, seconds, || at_fixed_rate(&many, rate, seconds))?.p99);
        if is_changing { while_changing(&many, load) } else { load() }
    })?;
    let changing = [
        compare("A change at 100,000 routes, to one at 100", &changes, 2.0),
        compare("p99 with 100 changes a second, to none", &latencies, 1.1),
    ];
    Ok([alike, distinct, changing].into_iter().flatten().collect())
}

/// A node with them, and what they cost: for a request, and in memory.
fn many_routes(bench: &Bench, Schedule { rounds, seconds }: Schedule, routes: Routes) -> Result<(Proxy, [Score; 2])> {
    let (few, many) = (bench.launch_with(Kind::Zarpa, FEW, routes)?, bench.launch_with(Kind::Zarpa, MANY, routes)?);
    let table = if routes == Routes::Alike { "100,000 like routes" } else { "100,000 distinct routes" };
    std::thread::sleep(SETTLE);
    let (least, most) = (few.process.memory()? as f64 / 1024.0, many.process.memory()? as f64 / 1024.0);
    let memory = Score {
        what: format!("KiB a route, at {table}"),
        figure: (most - least) / MANY as f64,
        target: 2.0,
        detail: format!("{:.0} MiB, and {:.0} with 10", most / 1024.0, least / 1024.0),
    };
    let requests = interleave(rounds, &[(&many, MANY), (&few, FEW)], |(proxy, hosts)| {
        Ok(Sample::take(proxy, seconds, || browse(proxy, *hosts, seconds))?.cpu_per_request)
    })?;
    Ok((many, [compare(&format!("A request at {table}, to one at 10"), &requests, 1.05), memory]))
}

/// `rounds` holds two series, in microseconds.
fn compare(what: &str, rounds: &[Vec<f64>], target: f64) -> Score {
    let [own, other] = [0, 1].map(|index| median(rounds[index].iter().copied()));
    let figure = ratio(&rounds[0], &rounds[1], |figure| *figure);
    Score { what: what.into(), figure, target, detail: format!("{own:.1} and {other:.1} µs") }
}

fn with_api<T: Send>(proxy: &Proxy, work: impl AsyncFnOnce(ControlClient<Channel>) -> Result<T> + Send) -> Result<T> {
    on_load_core(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let socket = UnixStream::connect(proxy.data_dir.join("zctl.sock")).await?;
            work(ControlClient::new(trust::channel_over(TokioIo::new(socket)).await?)).await
        })
    })
}

/// Adds a route, and returns how long it took until that was served.
async fn change(mut api: ControlClient<Channel>) -> Result<Duration> {
    let route = Route {
        host: format!("changed-{}.test", fastrand::u64(..)),
        action: Some(Action::App("origin".into())),
        tls: TlsMode::Off.into(),
        ..Route::default()
    };
    let started = Instant::now();
    let outcome =
        api.add_route(AddRouteRequest { route: Some(route), ..AddRouteRequest::default() }).await?.into_inner();
    let is_served = outcome.nodes.first().is_some_and(|node| node.status == "serving");
    ensure!(is_served && !outcome.changes.is_empty(), "a change was not served: {outcome:?}");
    Ok(started.elapsed())
}

fn while_changing(proxy: &Proxy, load: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let is_over = AtomicBool::new(false);
    let keep_changing = async |api: ControlClient<Channel>| {
        let (mut ticks, mut changes) = (tokio::time::interval(CHANGE_EVERY), JoinSet::new());
        while !is_over.load(Relaxed) {
            ticks.tick().await;
            changes.spawn(change(api.clone()));
        }
        let times = changes.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        ensure!(times.iter().all(|time| *time < Duration::from_secs(1)), "the node does not keep up with the changes");
        Ok(())
    };
    std::thread::scope(|scope| {
        let changing = scope.spawn(|| with_api(proxy, keep_changing));
        let figure = load();
        is_over.store(true, Relaxed);
        changing.join().ok().context("the changes have panicked")?.and(figure)
    })
}
