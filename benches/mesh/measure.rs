//! What iperf3 and ping find of one tunnel.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::support::{median, wait_for};
use crate::tunnel::Tunnel;

const PINGS: usize = 200;

#[derive(Clone)]
pub(crate) struct Sample {
    pub(crate) gigabits: f64,
    /// Of 64 bytes, that have arrived in a second.
    pub(crate) small_packets: f64,
    pub(crate) round_trip_us: f64,
}

impl Sample {
    pub(crate) fn take(tunnel: &Tunnel, seconds: u32) -> Result<Self> {
        let pinged = tunnel.hosts[0].run(&format!("taskset -c 0 ping -c {PINGS} -i 0.002 {}", tunnel.far_end))?;
        let times = pinged.split("time=").skip(1).filter_map(|rest| rest.split(' ').next()?.parse::<f64>().ok());
        let times: Vec<_> = times.collect();
        ensure!(times.len() > PINGS / 2, "most pings were lost:\n{pinged}");
        Ok(Self {
            round_trip_us: median(times) * 1e3,
            gigabits: received(tunnel, &format!("--time {seconds}"))? / 1e9,
            small_packets: received(tunnel, "--time 1 --udp --length 64 --bitrate 0")? / (64.0 * 8.0),
        })
    }
}

/// In bits a second. Each end of iperf3 shares its core with its end of the tunnel.
fn received(tunnel: &Tunnel, flags: &str) -> Result<f64> {
    let _server = tunnel.hosts[1].spawn("taskset -c 1 iperf3 --server --one-off")?;
    wait_for("iperf3 to listen", || tunnel.hosts[1].run("ss -Hltn sport 5201").is_ok_and(|found| !found.is_empty()))?;
    let report = tunnel.hosts[0].run(&format!("taskset -c 0 iperf3 --client {} --json {flags}", tunnel.far_end))?;
    let speed = serde_json::from_str::<Value>(&report)?["end"]["sum_received"]["bits_per_second"].as_f64();
    speed.with_context(|| format!("iperf3 has reported no speed:\n{report}"))
}
