//! The figures of one kind of work, as a Markdown table.

use std::fmt::Write;

use crate::load::{Sample, Work};
use crate::proxy::Kind;

/// `samples` holds the rounds of each of `proxies`.
pub(crate) fn table(work: Work, proxies: &[Kind], samples: &[Vec<Sample>]) -> String {
    let sorted = |rounds: &[Sample], figure: fn(&Sample) -> f64| {
        let mut values: Vec<_> = rounds.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let median = |rounds: &[Sample], figure| sorted(rounds, figure)[rounds.len() / 2];
    let cpu = |sample: &Sample| sample.cpu_per_request;
    let rivals = proxies.iter().zip(samples).filter(|(kind, _)| matches!(kind, Kind::Nginx | Kind::Haproxy));
    let best = rivals.map(|(_, rounds)| median(rounds, cpu)).min_by(f64::total_cmp);

    let mut text = format!(
        "### {}\n\n| Proxy | CPU a request, µs | Range | Ratio | Requests a second | p50, ms | p99, ms | Memory, MiB |\n\
         |---|--:|--:|--:|--:|--:|--:|--:|\n",
        work.title()
    );
    for (kind, rounds) in proxies.iter().zip(samples) {
        let costs = sorted(rounds, cpu);
        let _ = writeln!(
            text,
            "| {:7} | {:5.1} | {:.1}–{:.1} | {} | {:6.0} | {:5.2} | {:5.2} | {:5.1} |",
            kind.name(),
            median(rounds, cpu),
            costs[0],
            costs[costs.len() - 1],
            best.map_or_else(String::new, |best| format!("{:.2}", median(rounds, cpu) / best)),
            median(rounds, |sample| sample.per_second),
            median(rounds, |sample| sample.p50) / 1e3,
            median(rounds, |sample| sample.p99) / 1e3,
            median(rounds, |sample| sample.memory as f64) / f64::from(1 << 20),
        );
    }
    text + "\nRatio: CPU a request, to the better of nginx and HAProxy.\n"
}
