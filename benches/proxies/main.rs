//! Zarpa beside other proxies and beside its targets, by the method in `docs/performance.md`.

mod client;
mod footprint;
mod growth;
mod http3;
mod load;
mod process;
mod proxy;
mod report;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::load::Work;
use self::proxy::{Bench, Kind};
use self::report::Race;

/// Without --work, --footprint or --growth, it measures all three.
#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    schedule: Schedule,
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// Idle connections, and an idle node
    #[arg(long)]
    footprint: bool,
    /// Many routes, and changes under load
    #[arg(long)]
    growth: bool,
    /// [default: all that are installed]
    #[arg(long, value_delimiter = ',')]
    proxies: Vec<Kind>,
    /// Draw the ratios into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Args, Clone, Copy)]
struct Schedule {
    #[arg(long, default_value_t = 15)]
    rounds: usize,
    /// Of each round
    #[arg(long, default_value_t = 1)]
    seconds: u32,
}

fn main() -> Result<()> {
    let Flags { schedule, mut work, mut footprint, mut growth, mut proxies, chart, .. } = Flags::parse();
    ensure!(schedule.rounds > 0 && schedule.seconds > 0, "there must be a round, of a second or more");
    if work.is_empty() && !footprint && !growth {
        (work, footprint, growth) = (Work::value_variants().into(), true, true);
    }
    if proxies.is_empty() {
        proxies = Kind::ALL.into_iter().filter(|&kind| kind != Kind::Traefik || kind.version().is_ok()).collect();
    }
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let mut out = std::io::stdout();
    let versions = proxies.iter().map(|kind| kind.version()).collect::<Result<Vec<_>>>()?;
    writeln!(out, "{}\n{}", versions.join(", "), process::machine())?;
    writeln!(out, "Medians of {} interleaved rounds of {} s.", schedule.rounds, schedule.seconds)?;

    let (bench, mut scores) = (Bench::start()?, Vec::new());
    for work in work {
        let race = race(&bench, work, &proxies, schedule)?;
        write!(out, "\n{}", race.table())?;
        scores.extend(race.score());
    }
    chart.map_or(Ok(()), |path| std::fs::write(path, report::chart(&scores)))?;
    if footprint {
        scores.extend(footprint::measure(&bench, &proxies)?);
    }
    if growth {
        scores.extend(growth::measure(&bench, schedule)?);
    }
    Ok(write!(out, "\n{}", report::targets(&scores))?)
}

fn race(bench: &Bench, work: Work, proxies: &[Kind], Schedule { rounds, seconds }: Schedule) -> Result<Race> {
    let kinds = || proxies.iter().copied().filter(|&kind| work.is_done_by(kind));
    // Started afresh for each kind of work, so that the memory is that of this one.
    let running = kinds().map(|kind| bench.launch(kind)).collect::<Result<Vec<_>>>()?;
    let (warm_up, mut rate) = (if work == Work::Latency { Work::Http1 } else { work }, f64::INFINITY);
    for proxy in &running {
        rate = rate.min(warm_up.measure(bench, proxy, 0.0, 1)?.per_second / 2.0);
    }
    let samples = interleave(rounds, &running, |proxy| work.measure(bench, proxy, rate, seconds))?;
    Ok(Race { work, entrants: kinds().zip(samples).collect() })
}

/// The rounds of each subject. Each round begins with another, so that drift in the machine favours none.
fn interleave<S, T>(rounds: usize, subjects: &[S], measure: impl Fn(&S) -> Result<T>) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<Vec<T>> = subjects.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for index in (0..subjects.len()).map(|turn| (turn + round) % subjects.len()) {
            samples[index].push(measure(&subjects[index])?);
        }
    }
    Ok(samples)
}
