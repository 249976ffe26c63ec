//! Zarpa beside other proxies, by the method in `docs/performance.md`.

mod load;
mod process;
mod proxy;
mod report;

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Parser;

use self::load::{Sample, Work};
use self::proxy::{Bench, Kind};

#[derive(Parser)]
struct Flags {
    #[arg(long, default_value_t = 15)]
    rounds: usize,
    /// Of each round
    #[arg(long, default_value_t = 2)]
    seconds: u32,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// [default: all that are installed]
    #[arg(long, value_delimiter = ',')]
    proxies: Vec<Kind>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Flags { rounds, seconds, mut work, mut proxies, .. } = Flags::parse();
    ensure!(rounds > 0 && seconds > 0, "there must be a round, of a second or more");
    if work.is_empty() {
        work = Work::ALL.into();
    }
    if proxies.is_empty() {
        proxies = Kind::ALL.into_iter().filter(|&kind| kind != Kind::Traefik || kind.version().is_ok()).collect();
    }
    let mut out = std::io::stdout();
    let versions = proxies.iter().map(|kind| kind.version()).collect::<Result<Vec<_>>>()?;
    writeln!(out, "{}\n{}", versions.join(", "), process::machine())?;
    writeln!(out, "Medians of {rounds} interleaved rounds of {seconds} s.")?;
    writeln!(out, "Ratio: CPU a request, to the better of nginx and HAProxy, compared round by round.")?;

    let bench = Bench::start()?;
    for work in work {
        // Started afresh for each kind of work, so that the memory is that of this one.
        let running = proxies.iter().map(|&kind| bench.launch(kind)).collect::<Result<Vec<_>>>()?;
        let mut samples: Vec<Vec<Sample>> = running.iter().map(|_| Vec::new()).collect();
        for proxy in &running {
            work.measure(&bench, proxy, 1)?;
        }
        for round in 0..rounds {
            // Each round begins with another proxy, so that drift in the machine favours none.
            for index in (0..running.len()).map(|turn| (turn + round) % running.len()) {
                samples[index].push(work.measure(&bench, &running[index], seconds)?);
            }
        }
        write!(out, "\n{}", report::table(work, &proxies, &samples))?;
    }
    Ok(())
}
