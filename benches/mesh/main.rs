//! The mesh beside other WireGuard implementations, by the method in `docs/performance.md`. It needs root.

mod measure;
#[path = "../../tests/hosts/namespace.rs"]
#[expect(dead_code, reason = "no socket is made here")]
mod namespace;
#[path = "../support/mod.rs"]
#[expect(dead_code, reason = "these nodes are not on loopback")]
mod support;
mod tunnel;

use std::io::Write;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use self::measure::Sample;
use self::support::median;
use self::tunnel::{Kind, Tunnel};

#[derive(Parser)]
struct Flags {
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// Of each round's stream
    #[arg(long, default_value_t = 3)]
    seconds: u32,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    tunnels: Vec<Kind>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Flags { rounds, seconds, tunnels, .. } = Flags::parse();
    ensure!(rounds > 0 && seconds > 0, "there must be a round, of a second or more");
    let is_wanted = |kind: &&Kind| **kind == Kind::Bare || tunnels.is_empty() || tunnels.contains(kind);
    let tunnels = Kind::value_variants().iter().filter(is_wanted).map(|kind| Tunnel::start(*kind));
    let tunnels = tunnels.collect::<Result<Vec<_>>>()?;
    let mut samples = vec![Vec::new(); tunnels.len()];
    for round in 0..rounds {
        for index in (0..tunnels.len()).map(|turn| (turn + round) % tunnels.len()) {
            samples[index].push(Sample::take(&tunnels[index], seconds)?);
        }
    }

    let mut out = std::io::stdout();
    writeln!(out, "Medians of {rounds} interleaved rounds. Ratio: to the best other WireGuard, round by round.\n")?;
    writeln!(out, "| Tunnel | One stream, Gbit/s | Range | Ratio | Small packets a second | Added round trip, µs |")?;
    writeln!(out, "|---|--:|--:|--:|--:|--:|")?;
    let rivals = || tunnels.iter().zip(&samples).filter(|(tunnel, _)| tunnel.kind.program().is_some());
    for (tunnel, rounds) in tunnels.iter().zip(&samples) {
        let speeds = || rounds.iter().map(|sample| sample.gigabits);
        let against = |rival: &[Sample]| median(speeds().zip(rival).map(|(speed, other)| speed / other.gigabits));
        let ratio = rivals().map(|(_, rival)| against(rival)).reduce(f64::min);
        writeln!(
            out,
            "| {} | {:.2} | {:.2}–{:.2} | {} | {:.0} | {:.0} |",
            tunnel.title()?,
            median(speeds()),
            speeds().fold(f64::INFINITY, f64::min),
            speeds().fold(0.0, f64::max),
            ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}")),
            median(rounds.iter().map(|sample| sample.small_packets)),
            median(rounds.iter().zip(&samples[0]).map(|(sample, bare)| sample.round_trip_us - bare.round_trip_us)),
        )?;
    }
    Ok(())
}
