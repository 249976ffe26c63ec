//! The flags for the edge's limits.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use zarpa_edge::Limits;
use zarpa_proto::units::{format_duration, format_size, parse_duration, parse_size};

use crate::commands::from_one_to;

const DEFAULT: Limits = Limits::DEFAULT;

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub(super) struct LimitFlags {
    /// A larger request head gets 431
    #[arg(long, env = "ZARPA_MAX_HEAD_SIZE", value_name = "SIZE", value_parser = parse_head_size)]
    #[arg(default_value = format_size(DEFAULT.head_size).replace(' ', ""))]
    max_head_size: usize,
    /// A request head with more fields gets 431
    #[arg(long, env = "ZARPA_MAX_HEAD_FIELDS", value_name = "N", value_parser = from_one_to(Limits::MAX_HEAD_FIELDS))]
    #[arg(default_value_t = DEFAULT.head_fields)]
    max_head_fields: usize,
    /// Requests being forwarded at once; more get 503
    #[arg(long, env = "ZARPA_MAX_REQUESTS", value_name = "N", value_parser = from_one_to(1 << 30))]
    #[arg(default_value_t = DEFAULT.requests)]
    max_requests: usize,
    /// Client connections open at once; more get 503, or are reset
    #[arg(long, env = "ZARPA_MAX_CONNECTIONS", value_name = "N", value_parser = from_one_to(1 << 30))]
    #[arg(default_value_t = DEFAULT.connections)]
    max_connections: usize,
    /// Likewise from one address, or one IPv6 /64, that is not a trusted proxy
    #[arg(long, env = "ZARPA_MAX_CLIENT_CONNECTIONS", value_name = "N", value_parser = from_one_to(1 << 30))]
    #[arg(default_value_t = DEFAULT.client_connections)]
    max_client_connections: usize,
    /// UDP flows open at once; a quiet one makes way for a new one
    #[arg(long, env = "ZARPA_MAX_FLOWS", value_name = "N", value_parser = from_one_to(1 << 24))]
    #[arg(default_value_t = DEFAULT.flows)]
    max_flows: usize,
    /// The memory near which load is shed [default: the limit of its control group, or else the machine's]
    #[arg(long, env = "ZARPA_MAX_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<usize>,
    /// This node refuses a larger list from a URL, which is then withdrawn; the leader fetches no more than the default
    #[arg(long, env = "ZARPA_MAX_LIST_SIZE", value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = format_size(DEFAULT.list_size).replace(' ', ""))]
    max_list_size: usize,
    /// Open streams on one HTTP/2 or HTTP/3 connection
    #[arg(long, env = "ZARPA_MAX_STREAMS", value_name = "N", value_parser = from_one_to(1 << 16))]
    #[arg(default_value_t = DEFAULT.streams as usize)]
    max_streams: usize,
    /// Streams that an HTTP/2 client may cancel in a burst before its connection is closed
    #[arg(long, env = "ZARPA_MAX_RESETS", value_name = "N", value_parser = from_one_to(1 << 20))]
    #[arg(default_value_t = DEFAULT.resets as usize)]
    max_resets: usize,
    /// For a TLS handshake or a request head, in all
    #[arg(long, env = "ZARPA_HEAD_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.head_timeout))]
    head_timeout: Duration,
    /// Until an idle client connection is closed
    #[arg(long, env = "ZARPA_IDLE_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.idle_timeout))]
    idle_timeout: Duration,
    /// For connecting to an upstream
    #[arg(long, env = "ZARPA_CONNECT_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.connect_timeout))]
    connect_timeout: Duration,
    /// Without progress in a request or its response
    #[arg(long, env = "ZARPA_UPSTREAM_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.upstream_timeout))]
    upstream_timeout: Duration,
    /// Without progress in a WebSocket, a gRPC call, a TCP connection or a response of unknown length
    #[arg(long, env = "ZARPA_STREAM_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.stream_timeout))]
    stream_timeout: Duration,
    /// For a sleeping app to wake
    #[arg(long, env = "ZARPA_WAKE_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.wake_timeout))]
    wake_timeout: Duration,
    /// Requests that may wait for one app to wake; more get 503
    #[arg(long, env = "ZARPA_MAX_PARKED", value_name = "N", value_parser = from_one_to(1 << 20))]
    #[arg(default_value_t = DEFAULT.parked)]
    max_parked: usize,
    /// For open work to end after SIGTERM
    #[arg(long, env = "ZARPA_DRAIN_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.drain_timeout))]
    drain_timeout: Duration,
    /// For open work to end in the old process after SIGUSR2
    #[arg(long, env = "ZARPA_HANDOVER_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.handover_timeout))]
    handover_timeout: Duration,
    /// Until a UDP flow without a datagram ends
    #[arg(long, env = "ZARPA_FLOW_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.flow_timeout))]
    flow_timeout: Duration,
}

impl From<&LimitFlags> for Limits {
    fn from(flags: &LimitFlags) -> Self {
        Self {
            head_size: flags.max_head_size,
            head_fields: flags.max_head_fields,
            head_timeout: flags.head_timeout,
            idle_timeout: flags.idle_timeout,
            connect_timeout: flags.connect_timeout,
            upstream_timeout: flags.upstream_timeout,
            stream_timeout: flags.stream_timeout,
            drain_timeout: flags.drain_timeout,
            wake_timeout: flags.wake_timeout,
            parked: flags.max_parked,
            streams: flags.max_streams as u32,
            resets: flags.max_resets as u32,
            requests: flags.max_requests,
            connections: flags.max_connections,
            client_connections: flags.max_client_connections,
            flows: flags.max_flows,
            list_size: flags.max_list_size,
            memory: flags.max_memory.map_or_else(zarpa_kernel::process::memory_limit, |bytes| bytes as u64),
            handover_timeout: flags.handover_timeout,
            flow_timeout: flags.flow_timeout,
        }
    }
}

fn parse_head_size(text: &str) -> Result<usize> {
    let size = parse_size(text)?;
    if size > Limits::MAX_HEAD_SIZE {
        bail!("the most is {}", format_size(Limits::MAX_HEAD_SIZE));
    }
    Ok(size)
}
