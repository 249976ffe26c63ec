//! Looks up the names of upstreams, honouring the records' lifetimes.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Resolver, TokioResolver};
use tokio::time::Instant;

/// Between look-ups of one name. Most are answered from the cache; the upper bound is how soon an
/// edit of `/etc/hosts` shows.
const MIN_WAIT: Duration = Duration::from_millis(500);
const MAX_WAIT: Duration = Duration::from_secs(2);
/// A name that is being created should not stay missing for the hour that many zones allow.
const MAX_NEGATIVE_TTL: Duration = Duration::from_secs(5);
const MAX_ADDRESSES: usize = 256;

const SYSTEM_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];

pub(super) enum Lookup {
    Found(Vec<IpAddr>),
    /// The name has no address.
    Absent,
    /// Nothing was learnt, so known addresses stay.
    Failed(String),
}

pub(super) struct Names {
    servers: Vec<SocketAddr>,
    /// With the times of the system's files when it read them.
    resolver: RefCell<Option<(TokioResolver, [Option<SystemTime>; 2])>>,
}

impl Names {
    pub(super) fn new(servers: Vec<SocketAddr>) -> Self {
        Self { servers, resolver: RefCell::new(None) }
    }

    /// Also returns when to ask again.
    pub(super) async fn lookup(&self, name: &str) -> (Lookup, Instant) {
        let found = async { self.resolver()?.lookup_ip(name).await }.await;
        let now = Instant::now();
        match found {
            Ok(found) => {
                let mut addresses: Vec<_> = found.iter().collect();
                addresses.sort_unstable();
                addresses.dedup();
                addresses.truncate(MAX_ADDRESSES);
                // Just past the record's end, so that the cache has let go of it.
                let expiry = Instant::from_std(found.valid_until()) + Duration::from_millis(1);
                let soonest = if expiry > now + Duration::from_millis(1) { now } else { now + MIN_WAIT };
                (Lookup::Found(addresses), expiry.clamp(soonest, now + MAX_WAIT))
            }
            Err(error) if error.is_no_records_found() => (Lookup::Absent, now + MIN_WAIT),
            Err(error) => (Lookup::Failed(error.to_string()), now + MAX_WAIT),
        }
    }

    fn resolver(&self) -> Result<TokioResolver, NetError> {
        let times = SYSTEM_FILES.map(|file| std::fs::metadata(file).and_then(|about| about.modified()).ok());
        if let Some((resolver, read_at)) = &*self.resolver.borrow()
            && *read_at == times
        {
            return Ok(resolver.clone());
        }
        let system = self.servers.is_empty().then(Resolver::builder_tokio).and_then(Result::ok);
        // With no name server at all, `/etc/hosts` still answers.
        let mut builder = system.unwrap_or_else(|| {
            let servers = self.servers.iter().map(|address| {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server.connections.iter_mut().for_each(|connection| connection.port = address.port());
                server
            });
            Resolver::builder_with_config(
                ResolverConfig::from_name_servers(servers.collect()),
                TokioRuntimeProvider::new(),
            )
        });
        builder.options_mut().negative_max_ttl = Some(MAX_NEGATIVE_TTL);
        let resolver = builder.build()?;
        self.resolver.replace(Some((resolver.clone(), times)));
        Ok(resolver)
    }
}
