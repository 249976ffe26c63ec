//! The figures, as Markdown tables and as a chart.

use std::fmt::Write;

use crate::load::{Sample, Work};
use crate::proxy::Kind;

/// One of Zarpa's figures, beside the most that it should be.
pub(crate) struct Score {
    pub(crate) what: String,
    pub(crate) figure: f64,
    pub(crate) target: f64,
    /// What the figure comes from.
    pub(crate) detail: String,
}

/// One kind of work, with the rounds of each proxy.
pub(crate) struct Race {
    pub(crate) work: Work,
    pub(crate) entrants: Vec<(Kind, Vec<Sample>)>,
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Round by round, since a shared machine's speed changes more between rounds than within one.
pub(crate) fn ratio<T>(rounds: &[T], others: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    median(rounds.iter().zip(others).map(|(own, other)| figure(own) / figure(other)))
}

impl Race {
    fn ratio(&self, rounds: &[Sample]) -> Option<f64> {
        let rivals = self.entrants.iter().filter(|(kind, _)| self.work.rivals().contains(kind));
        rivals.map(|(_, rival)| ratio(rounds, rival, |sample| self.work.figure(sample))).reduce(f64::max)
    }

    pub(crate) fn score(&self) -> Option<Score> {
        let (what, target) = self.work.target();
        let figure = self.ratio(&self.entrants.iter().find(|(kind, _)| *kind == Kind::Zarpa)?.1)?;
        let each = self.entrants.iter().map(|(kind, rounds)| {
            let typical = median(rounds.iter().map(|sample| self.work.figure(sample)));
            format!("{} {typical:.*}", kind.name(), usize::from(typical < 100.0))
        });
        Some(Score { what: what.to_owned(), figure, target, detail: each.collect::<Vec<_>>().join(", ") + " µs" })
    }

    pub(crate) fn table(&self) -> String {
        let mut text = format!(
            "### {}\n\n| Proxy | CPU a request, µs | Range | Ratio | Requests a second | p50, ms | p99, ms | Memory, MiB |\n\
             |---|--:|--:|--:|--:|--:|--:|--:|\n",
            self.work.target().0
        );
        for (kind, rounds) in &self.entrants {
            let typical = |figure: fn(&Sample) -> f64| median(rounds.iter().map(figure));
            let costs = || rounds.iter().map(|sample| sample.cpu_per_request);
            let _ = writeln!(
                text,
                "| {} | {:.1} | {:.0}–{:.0} | {} | {:.0} | {:.2} | {:.2} | {:.0} |",
                kind.name(),
                median(costs()),
                costs().fold(f64::INFINITY, f64::min),
                costs().fold(0.0, f64::max),
                self.ratio(rounds).map_or_else(String::new, |ratio| format!("{ratio:.2}")),
                typical(|sample| sample.per_second),
                typical(|sample| sample.p50) / 1e3,
                typical(|sample| sample.p99) / 1e3,
                typical(|sample| sample.memory as f64) / f64::from(1 << 20),
            );
        }
        text
    }
}

pub(crate) fn targets(scores: &[Score]) -> String {
    let rows = scores.iter().map(|Score { what, figure, target, detail }| {
        let verdict = if figure <= target { "met" } else { "missed" };
        format!("| {what} | {figure:.2} | {target:.2} | {verdict} | {detail} |\n")
    });
    "### Targets\n\n| What | Zarpa | At most | | From |\n|---|--:|--:|---|---|\n".to_owned() + &rows.collect::<String>()
}

/// An SVG with a bar for each ratio, and a line where the better peer stands.
pub(crate) fn chart(scores: &[Score]) -> String {
    const LEFT: f64 = 290.0;
    const PEER: f64 = 340.0;
    const ROW: usize = 26;
    let (bottom, line) = (ROW * (scores.len() + 1) + 8, LEFT + PEER);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 {}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='{LEFT}' y='22' font-weight='bold'>Zarpa's cost; shorter is better</text>\n\
         <text x='{line}' y='22' text-anchor='middle'>the better peer</text>\n",
        bottom + 10
    );
    for (row, Score { what, figure, .. }) in scores.iter().enumerate() {
        let (top, width) = (ROW * (row + 1) + 8, PEER * figure.min(1.25));
        let _ = writeln!(
            svg,
            "<text x='{}' y='{y}' text-anchor='end'>{what}</text>\
             <rect x='{LEFT}' y='{top}' width='{width:.0}' height='19' fill='#1f6f8b'/>\
             <text x='{}' y='{y}' fill='#fff'>{figure:.2}</text>",
            LEFT - 10.0,
            LEFT + 6.0,
            y = top + 14,
        );
    }
    svg + &format!("<path d='M{line} 28V{bottom}' stroke='#b3261e' stroke-dasharray='4 3'/>\n</svg>\n")
}
