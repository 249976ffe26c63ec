//! The histogram of how long requests have waited for a wake.

use std::fmt::Write;
use std::time::Duration;

use parking_lot::Mutex;

const NAME: &str = "zarpa_wake_duration_seconds";
const BOUNDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, f64::INFINITY];

/// From stopped, and from paused.
#[derive(Default)]
pub(crate) struct Wakes(Mutex<[Histogram; 2]>);

#[derive(Default)]
struct Histogram {
    /// Cumulative.
    counts: [u64; BOUNDS.len()],
    seconds: f64,
}

impl Wakes {
    pub(crate) fn count(&self, was_paused: bool, took: Duration) {
        let (histogram, seconds) = (&mut self.0.lock()[usize::from(was_paused)], took.as_secs_f64());
        histogram.counts.iter_mut().zip(BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        histogram.seconds += seconds;
    }

    pub(crate) fn render(&self) -> String {
        let mut text = format!(
            "# HELP {NAME} From a request at a sleeping instance to its being let in.\n# TYPE {NAME} histogram\n"
        );
        for (from, Histogram { counts, seconds }) in ["stopped", "paused"].into_iter().zip(&*self.0.lock()) {
            for (count, bound) in counts.iter().zip(BOUNDS) {
                let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".to_owned() };
                let _ = writeln!(text, "{NAME}_bucket{{from=\"{from}\",le=\"{bound}\"}} {count}");
            }
            let _ = writeln!(
                text,
                "{NAME}_sum{{from=\"{from}\"}} {seconds}\n{NAME}_count{{from=\"{from}\"}} {}",
                counts[BOUNDS.len() - 1]
            );
        }
        text
    }
}
