//! The TUN device, and the rule that keeps containers off it.

use std::io;
use std::io::ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkUnreachable};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use ipnet::Ipv4Net;
use tun_rs::DeviceBuilder;
use zarpa_kernel::estate::Estate;
use zarpa_kernel::netfilter::{Hook, Protocol, Step, Table};
use zarpa_kernel::routes;

use crate::Fault;
use crate::path::MTU;

/// The kernel adds the first number that is free.
pub(crate) const NAME: &str = "zarpa";

/// It goes, with its address and its route, when this is dropped. A fence round its range stays.
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) queues: Vec<OwnedFd>,
    pub(crate) has_offloads: bool,
    guard: Option<Table>,
}

impl Device {
    pub(crate) fn open(ip: Ipv4Addr, range: Ipv4Net, queues: usize, try_offloads: bool) -> Result<Self, Fault> {
        let clash = routes::local().into_iter().find(|(route, _)| routes::overlap(route, &range));
        if let Some((route, device)) = clash {
            return Err(if device.starts_with(NAME) {
                Fault::Taken(device)
            } else {
                Fault::Clash { range, route, device }
            });
        }
        let build = |offloads| {
            let builder = DeviceBuilder::new().name(format!("{NAME}%d")).mtu(MTU).enable(false);
            builder.multi_queue(true).offload(offloads).build_sync().map(|first| (first, offloads))
        };
        let (first, has_offloads) = build(try_offloads).or_else(|_| build(false)).map_err(Fault::of_device)?;
        let (name, index) = (first.name().map_err(Fault::Device)?, first.if_index().map_err(Fault::Device)?);
        let guard = guard(&name, index)?;
        routes::fence(Some(range)).map_err(Fault::of_device)?;
        let finish = || {
            first.set_network_address(ip, range.prefix_len(), None)?;
            first.enabled(true)?;
            let mut all = (1..queues).map(|_| first.try_clone()).collect::<io::Result<Vec<_>>>()?;
            all.push(first);
            all.iter()
                .map(|queue| queue.set_nonblocking(true).and(queue.as_fd().try_clone_to_owned()))
                .collect::<io::Result<_>>()
        };
        Ok(Self { queues: finish().map_err(Fault::of_device)?, name, has_offloads, guard })
    }

    /// The one in `estate`, if that has this address. Any other is closed.
    pub(crate) fn inherit(estate: &Estate, ip: Ipv4Addr, range: Ipv4Net) -> Option<Self> {
        let guard = estate.take("mesh guard").pop().map(Table);
        let (about, queues) = estate.take_all("mesh device ").pop()?;
        let (name, offloads) = about.strip_prefix(&format!("{ip} {range} "))?.split_once(' ')?;
        Some(Self { name: name.to_owned(), queues, has_offloads: offloads == "true", guard })
    }

    pub(crate) fn bequeath(&self, estate: &Estate, ip: Ipv4Addr, range: Ipv4Net) -> io::Result<()> {
        estate.put_copies("mesh guard", self.guard.iter().map(|table| &table.0))?;
        estate.put_copies(&format!("mesh device {ip} {range} {} {}", self.name, self.has_offloads), &self.queues)
    }
}

/// Whether the machine has this address, and a route from it to that one. A network manager may take either away.
pub(crate) fn check(own: Ipv4Addr, peer: Ipv4Addr) -> io::Result<()> {
    match UdpSocket::bind((own, 0)).and_then(|socket| socket.connect((peer, 9))) {
        Err(error) if matches!(error.kind(), AddrNotAvailable | HostUnreachable | NetworkUnreachable) => {
            Err(io::Error::other("something has taken its device down, or its address away"))
        }
        _ => Ok(()),
    }
}

/// Docker gives a container's packets the host's address, so they can be told apart only while they are forwarded.
/// A published TCP port may still answer. Telling UDP answers apart would turn connection tracking on for the machine.
fn guard(name: &str, index: u32) -> Result<Option<Table>, Fault> {
    let leaves = Step::LeavesBy(index);
    let rules: [&[Step]; 2] = [&[leaves, Step::Is(Protocol::Tcp), Step::IsNoSyn, Step::Accept], &[leaves, Step::Drop]];
    let forwards = || std::fs::read("/proc/sys/net/ipv4/ip_forward").is_ok_and(|setting| setting.starts_with(b"1"));
    match Table::new(name, Hook::Forward, &rules) {
        Err(error) if forwards() => Err(Fault::Guard(error)),
        table => Ok(table.ok()),
    }
}

impl Fault {
    fn of_device(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::PermissionDenied { Self::NoRight } else { Self::Device(error) }
    }
}
