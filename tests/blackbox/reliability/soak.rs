//! A node under traffic and route churn for a long time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::{report, setting, visit};
use crate::support::Protocol::{H1, H2, H3};
use crate::support::{Node, Origin, get, route};

const SAMPLE_EVERY: Duration = Duration::from_secs(5);

#[tokio::test]
#[ignore = "`make soak` runs it"]
async fn memory_and_descriptors_stay_flat_under_route_churn() {
    // At their default bounds these two logs would still be filling when the run ends, and hide a leak.
    let node = Node::start("--max-events 500 --max-audit-entries 500").await;
    let origin = Origin::start(H1).await.saying("hi");
    let until = Instant::now() + Duration::from_mins(setting("MINUTES")[0]);
    let (changes, requests) = (Cell::new(0), Cell::new(0));
    // Each change replaces a tenth of the hosts and their apps with ones that have never been.
    let manifest = |change: usize| {
        let site = |it| {
            origin.app(&format!("a{it}"))
                + &route(&format!("s{it}.test"), &format!("app = 'a{it}'\nrate_limit = '1000/s'"))
        };
        let fixed = route("plain.test", "app = 'web'") + &route("secure.test", "app = 'web'\ntls = 'internal'");
        origin.app("web") + &fixed + &(5 * change..5 * change + 50).map(site).collect::<String>()
    };
    node.apply(&manifest(0)).await;
    let churn = async {
        while Instant::now() < until {
            changes.update(|count| count + 1);
            node.apply(&manifest(changes.get())).await;
            for host in ["plain.test".to_owned(), format!("s{}.test", 5 * changes.get() + 49)] {
                assert_eq!(visit(node.address("http"), &host).await.as_deref(), Ok("hi"));
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    let traffic = [H1, H2, H3].map(async |protocol| {
        while Instant::now() < until {
            let client = node.secure_client(protocol, "secure.test").await;
            for _ in 0..50 {
                assert_eq!(client.fetch(get("secure.test", "/")).await.body, "hi");
                requests.update(|count| count + 1);
                sleep(Duration::from_millis(20)).await;
            }
        }
    });
    let watch = async {
        let mut samples = Vec::new();
        while Instant::now() < until {
            samples.push([node.memory(), node.descriptors() as u64]);
            sleep(SAMPLE_EVERY).await;
        }
        samples
    };
    let ((), _, samples) = tokio::join!(churn, join_all(traffic), watch);

    let median = |sixth: &[[u64; 2]], which: usize| {
        let mut values: Vec<_> = sixth.iter().map(|sample| sample[which]).collect();
        *values.select_nth_unstable(sixth.len() / 2).1
    };
    let [memory, descriptors] =
        [0, 1].map(|which| Vec::from_iter(samples.chunks_exact(samples.len() / 6).map(|it| median(it, which))));
    report(&format!(
        "{} changes, {} requests. By sixths: {memory:?} MiB, {descriptors:?} descriptors",
        changes.get(),
        requests.get()
    ));
    // The first half fills what is bounded: history, events, the audit log and ten minutes of stats.
    assert!(memory[5] <= memory[3] + memory[3] / 10 && descriptors[5] <= descriptors[3] + 10);
}
