//! A bound on the API port's connections, or on its calls. When it is reached, the address that holds
//! most gives up its oldest, so that nobody can keep others out.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Whoever has one IPv6 address has its whole /64.
const IPV6_NETWORK: u128 = !0 << 64;

pub(super) struct Seats {
    most: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    /// Each address's seats, oldest first.
    by_address: HashMap<IpAddr, BTreeMap<u64, CancellationToken>>,
    count: usize,
    next: u64,
}

/// Given up when dropped.
pub(super) struct Seat {
    seats: Arc<Seats>,
    pub(super) address: IpAddr,
    number: u64,
    pub(super) lost: CancellationToken,
}

impl Seats {
    pub(super) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, taken: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>, address: IpAddr) -> Seat {
        let address = match address.to_canonical() {
            IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() & IPV6_NETWORK).into()),
            ip => ip,
        };
        let mut taken = self.taken.lock();
        if taken.count >= self.most {
            let greediest = taken.by_address.iter().max_by_key(|(_, seats)| seats.len());
            let oldest = greediest.and_then(|(address, seats)| Some((*address, *seats.first_key_value()?.0)));
            oldest.into_iter().for_each(|(address, number)| taken.clear(address, number));
        }
        let (number, lost) = (taken.next, CancellationToken::new());
        taken.by_address.entry(address).or_default().insert(number, lost.clone());
        (taken.count, taken.next) = (taken.count + 1, number + 1);
        Seat { seats: self.clone(), address, number, lost }
    }
}

impl Taken {
    fn clear(&mut self, address: IpAddr, number: u64) {
        let Some(seats) = self.by_address.get_mut(&address) else { return };
        if let Some(lost) = seats.remove(&number) {
            lost.cancel();
            self.count -= 1;
        }
        if seats.is_empty() {
            self.by_address.remove(&address);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.taken.lock().clear(self.address, self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_from_one_address_pushes_out_only_its_own() {
        const MAX_SEATS: usize = 1024;
        let seats = Seats::new(MAX_SEATS);
        let user = seats.take([192, 0, 2, 1].into());
        let crowd: Vec<_> =
            (0..2 * MAX_SEATS as u16).map(|n| seats.take([0x2001, 0xdb8, 0, 0, 0, 0, 0, n].into())).collect();
        assert!(!user.lost.is_cancelled() && !seats.take([192, 0, 2, 2].into()).lost.is_cancelled());
        assert_eq!(crowd.iter().filter(|seat| !seat.lost.is_cancelled()).count(), MAX_SEATS - 2);
    }
}
