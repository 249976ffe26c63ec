//! The fault run: traffic, writes, reads, deploys and a sleeping app, while nodes come to harm.
//!
//! A seed fixes which faults come, in which order and for how long. The rest is up to the scheduler.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::sleep;

use super::faults::{Fault, NODES, Range, VOTERS};
use super::history::{History, REGISTERS, is_stored};
use super::{report, setting, visit};
use crate::support::Protocol::H1;
use crate::support::{Origin, PATIENCE, Ran, eventually, images, route, run, within, zctl};

/// The nodes of the app that is deployed again and again, and of the one that sleeps.
const DEPLOYED: usize = 3;
const SLEEPY: usize = 4;
const REDEPLOYED: [&str; 2] = ["deployed", "spread"];

/// A node as its clients know it.
struct Door {
    directory: PathBuf,
    http: SocketAddr,
    /// Counts each stop and each return of its edge, so it is even while that is healthy.
    outages: Cell<u32>,
    /// Likewise for faults of any kind.
    faults: Cell<u32>,
}

impl Door {
    async fn zctl(&self, arguments: &str) -> Ran {
        run(zctl().env("ZARPA_DATA_DIR", &self.directory).args(arguments.split(' '))).await
    }

    /// Whether it has answered. It must, if it is healthy throughout.
    async fn expect(&self, host: &str, word: &str) -> bool {
        let (before, answer) = (self.outages.get(), visit(self.http, host).await);
        let is_right = answer.as_ref().is_ok_and(|body| body.starts_with(word));
        assert!(is_right || before % 2 == 1 || before != self.outages.get(), "{host} at {}: {answer:?}", self.http);
        is_right
    }
}

/// What has succeeded.
#[derive(Debug, Default)]
struct Tally {
    reads: usize,
    writes: usize,
    /// Of each app of `REDEPLOYED`.
    deploys: [u64; 2],
    requests: usize,
    requests_across: usize,
}

struct Run {
    doors: Vec<Door>,
    history: History,
    acknowledged: RefCell<Vec<String>>,
    tally: RefCell<Tally>,
    is_over: Cell<bool>,
}

impl Run {
    async fn repeat(&self, seed: u64, pause_ms: u64, work: impl AsyncFn(&mut Rng)) {
        let mut rng = Rng::with_seed(seed);
        while !self.is_over.get() {
            work(&mut rng).await;
            sleep(Duration::from_millis(rng.u64(..pause_ms))).await;
        }
    }

    fn count(&self, has_succeeded: bool, add: impl FnOnce(&mut Tally)) {
        if has_succeeded {
            add(&mut self.tally.borrow_mut());
        }
    }

    async fn traffic(&self, seed: u64) {
        let all = (0..NODES).map(|node| (node, "busy.test", "hi", 40));
        let all = all.chain([(DEPLOYED, "deployed.test", "deployed", 40), (SLEEPY, "sleepy.test", "sleepy", 2000)]);
        let visit = async |(node, host, word, pause_ms): (usize, _, _, _)| {
            let once = async |_: &mut _| self.count(self.doors[node].expect(host, word).await, |it| it.requests += 1);
            self.repeat(seed, pause_ms, once).await;
        };
        join_all(all.map(visit)).await;
    }

    /// To an app on another node. Once that works, it must until a fault strikes one of the two.
    async fn traffic_across(&self, seed: u64, (edge, host): (usize, usize), app: &str, pause_ms: u64) {
        let (faults, worked) = (|| [edge, host].map(|it| self.doors[it].faults.get()), Cell::new(None));
        let once = async |_: &mut _| {
            let (before, answer) = (faults(), visit(self.doors[edge].http, &format!("{app}.test")).await);
            let is_right = answer.as_ref().is_ok_and(|body| body.starts_with(app));
            assert!(is_right || worked.get() != Some(faults()), "{app} through n{}: {answer:?}", edge + 1);
            worked.set(Some(before).filter(|all| is_right && all.iter().all(|it| it % 2 == 0)));
            self.count(is_right, |it| it.requests_across += 1);
        };
        self.repeat(seed, pause_ms, once).await;
    }

    /// One client for each node, so that one which hangs holds no other up.
    async fn commands(&self, seed: u64) {
        let command = async |door: &Door, rng: &mut Rng| {
            let zctl = async |arguments: &str| door.zctl(arguments).await;
            match rng.u8(..10) {
                0..4 => self.count(self.history.read(zctl).await, |it| it.reads += 1),
                4..8 => self.count(self.history.write(rng.usize(..REGISTERS), zctl).await, |it| it.writes += 1),
                8 => {
                    let host = format!("{:x}.test", rng.u64(..));
                    if is_stored(&zctl(&format!("routes add {host} --app web --tls off --timeout 3s")).await) {
                        self.acknowledged.borrow_mut().push(host);
                    }
                }
                _ => {
                    let app = rng.usize(..REDEPLOYED.len());
                    let ran = zctl(&format!("deploy {} --force --detach", REDEPLOYED[app])).await;
                    self.count(is_stored(&ran), |it| it.deploys[app] += 1);
                }
            }
        };
        let client = async |(number, door): (u64, _)| {
            self.repeat(seed << 8 | number, 300, async |rng| command(door, rng).await).await;
        };
        join_all((0..).zip(&self.doors).map(client)).await;
    }

    fn has_done_enough(&self, faults: usize) -> bool {
        let Tally { reads, writes, deploys, requests, requests_across } = *self.tally.borrow();
        let rare = self.acknowledged.borrow().len().min(deploys.iter().sum::<u64>() as usize);
        reads.min(writes).min(4 * rare) > faults && requests.min(requests_across) > 5 * faults
    }

    /// Each kind comes once before any comes again. Half strike the leader, and a third come with a second.
    /// On a slow machine there are more than `count`, until enough has happened between them.
    async fn harm(&self, range: &mut Range, seed: u64, count: usize) {
        let (mut rng, mut kinds) = (Rng::with_seed(seed), Vec::new());
        for round in (0..).take_while(|round| *round < count || !self.has_done_enough(count)) {
            assert!(round < 4 * count, "too little succeeds: {:?}", self.tally);
            if kinds.is_empty() {
                kinds = Fault::ALL.to_vec();
                rng.shuffle(&mut kinds);
            }
            let (leader, any) = (range.cluster.leader(rng.usize(..VOTERS)).await, rng.usize(..NODES));
            let first = (if rng.bool() { leader } else { any }, kinds.pop().unwrap());
            let second = ((first.0 + rng.usize(1..NODES)) % NODES, Fault::ALL[rng.usize(..Fault::ALL.len())]);
            let faults = &[first, second][..if rng.u8(..3) == 0 { 2 } else { 1 }];
            let lasting = Duration::from_millis(rng.u64(500..7000));
            report(&format!(
                "seed {seed}: {:?} for {lasting:?}",
                Vec::from_iter(faults.iter().map(|(at, it)| (at + 1, it)))
            ));
            let count_outage = |(index, fault): (usize, Fault)| {
                self.doors[index].outages.update(|it| it + u32::from(fault.stops_the_edge()));
                self.doors[index].faults.update(|it| it + 1);
            };
            for &(index, fault) in faults {
                count_outage((index, fault));
                range.begin(index, fault);
            }
            sleep(lasting).await;
            for &(index, fault) in faults {
                range.end(index, fault).await;
                count_outage((index, fault));
            }
        }
        self.is_over.set(true);
    }
}

/// Nodes reach each other's apps over the mesh, or with an odd seed over the API port.
async fn fault_run(seed: u64, faults: usize) {
    let (Some(mut range), programs) = (Range::start(seed.is_multiple_of(2)).await, tempfile::tempdir().unwrap()) else {
        return;
    };
    let origin = Origin::bind(&format!("{}:0", range.cluster.own_address()), H1).await.saying("hi");
    let server = images::install_server(programs.path()).unwrap();
    let app = |name: &str, keys: &str| {
        format!("[apps.{name}]\ncommand = [{server:?}]\nenv.SAY = '{name}'\n{keys}\n")
            + &route(&format!("{name}.test"), &format!("app = '{name}'"))
    };
    let apps = [
        origin.app("web") + &route("busy.test", "app = 'web'"),
        app("deployed", &format!("node = 'n{}'", DEPLOYED + 1)),
        app("sleepy", &format!("node = 'n{}'\nsleep = {{ after = '200ms', stop_after = '600ms' }}", SLEEPY + 1)),
        app("spread", "replicas = 2"),
    ];
    range.cluster.nodes[0].apply(&apps.concat()).await;
    let doors = range.cluster.nodes.iter().map(|it| Door {
        directory: it.path("data"),
        http: it.address("http"),
        outages: Cell::new(0),
        faults: Cell::new(0),
    });
    let (tally, is_over, acknowledged) = Default::default();
    let run = Run { doors: doors.collect(), history: History::new(), acknowledged, tally, is_over };
    tokio::join!(
        run.traffic(seed),
        run.traffic_across(seed, (0, DEPLOYED), "deployed", 100),
        run.traffic_across(seed, (SLEEPY, DEPLOYED), "deployed", 100),
        run.traffic_across(seed + 1, (1, SLEEPY), "sleepy", 2000),
        run.commands(seed),
        run.harm(&mut range, seed, faults)
    );

    // All converge, on a state that has whatever was acknowledged.
    let is_calm = |apps: &Vec<Value>| {
        apps.iter().all(|it| it["rollout"].as_str().is_none_or(|it| ["done", "failed"].contains(&it)))
    };
    within(3 * PATIENCE, async || range.cluster.nodes[0].listed("apps").await, is_calm).await;
    range.cluster.converges(0).await;
    range.cluster.voters_become(0, VOTERS).await;
    let (first, acknowledged, tally) = (&range.cluster.nodes[0], run.acknowledged.take(), run.tally.take());
    eventually(async || first.listed("ps sleepy").await, |it| it[0]["state"] == "stopped").await;
    for (app, deploys) in REDEPLOYED.iter().zip(tally.deploys) {
        let latest = first.listed(&format!("releases {app}")).await.iter().map(|it| it["release"].as_u64()).max();
        assert!(latest.flatten() > Some(deploys), "{app} is at {latest:?} after {deploys} deploys");
    }
    for door in &run.doors {
        eventually(async || run.history.read(async |it| door.zctl(it).await).await, |counts| *counts).await;
        for host in &acknowledged {
            door.expect(host, "hi").await;
        }
        for name in ["deployed", "sleepy", "spread"] {
            drop(eventually(async || visit(door.http, &format!("{name}.test")).await, Result::is_ok).await);
        }
    }
    run.history.check().unwrap_or_else(|history| panic!("seed {seed}: this is not linearizable:\n{history}"));
    report(&format!("seed {seed} has passed: {} new routes, {tally:?}", acknowledged.len()));
}

#[tokio::test]
async fn one_fault_of_each_kind_breaks_no_promise() {
    fault_run(0, Fault::ALL.len()).await;
}

#[tokio::test]
#[ignore = "`make chaos` runs it"]
async fn many_seeds_break_no_promise() {
    for seed in setting("SEEDS") {
        fault_run(seed, setting("FAULTS")[0]).await;
    }
}

/// The planted fault is a node that has lost its cluster, and does not say so.
#[tokio::test]
async fn the_checker_finds_a_stale_read() {
    let (mut cluster, history) = (crate::support::Cluster::start("", &["--role worker"]).await, History::new());
    history.write(0, async |it| cluster.nodes[0].zctl(it).await).await;
    cluster.nodes[1].kill();
    history.write(0, async |it| cluster.nodes[0].zctl(it).await).await;
    history.read(async |it| cluster.nodes[0].zctl(it).await).await;
    cluster.nodes[0].kill();
    cluster.nodes[1].launch().await;
    history.read(async |it| cluster.nodes[1].zctl(it).await).await;
    assert_eq!(history.check(), Ok(()));
    history.read(async |it| Ran { stderr: String::new(), ..cluster.nodes[1].zctl(it).await }).await;
    assert!(history.check().is_err());
}
