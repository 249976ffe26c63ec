//! The figures of one kind of work, as a Markdown table.

use std::fmt::Write;

use crate::load::{Sample, Work};
use crate::proxy::Kind;

/// `samples` holds the rounds of each of `proxies`.
pub(crate) fn table(work: Work, proxies: &[Kind], samples: &[Vec<Sample>]) -> String {
    let rivals = || proxies.iter().zip(samples).filter(|(kind, _)| matches!(kind, Kind::Nginx | Kind::Haproxy));
    let mut text = format!(
        "### {}\n\n| Proxy | CPU a request, µs | Range | Ratio | Requests a second | p50, ms | p99, ms | Memory, MiB |\n\
         |---|--:|--:|--:|--:|--:|--:|--:|\n",
        work.title()
    );
    for (kind, rounds) in proxies.iter().zip(samples) {
        let typical = |figure: fn(&Sample) -> f64| median(rounds.iter().map(figure));
        let costs = || rounds.iter().map(|sample| sample.cpu_per_request);
        // Round by round, since a shared machine's speed changes more between rounds than within one.
        let against = |rival: &[Sample]| median(costs().zip(rival).map(|(cost, other)| cost / other.cpu_per_request));
        let ratio = rivals().map(|(_, rival)| against(rival)).reduce(f64::max);
        let _ = writeln!(
            text,
            "| {} | {:.1} | {:.0}–{:.0} | {} | {:.0} | {:.1} | {:.1} | {:.0} |",
            kind.name(),
            median(costs()),
            costs().fold(f64::INFINITY, f64::min),
            costs().fold(0.0, f64::max),
            ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}")),
            typical(|sample| sample.per_second),
            typical(|sample| sample.p50) / 1e3,
            typical(|sample| sample.p99) / 1e3,
            typical(|sample| sample.memory as f64) / f64::from(1 << 20),
        );
    }
    text
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
