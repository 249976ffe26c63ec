//! What a link carries: a datagram under a heading, and over QUIC the halves of one that is too large.

use bytes::Bytes;

use crate::peer::MAX_DATAGRAM;

pub(crate) const MAX_FRAME: usize = 9 + MAX_DATAGRAM;
const TO: u8 = 1;
const FROM: u8 = 2;
const FIRST_HALF: u8 = 3;
const SECOND_HALF: u8 = 4;
/// Halves that wait for their others.
const WAITING: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Heading {
    /// On its way to a relay, or to the node itself.
    To(u64),
    /// Passed on by a relay. It is never passed on again.
    From(u64),
}

impl Heading {
    pub(crate) fn frame(self, datagram: &[u8]) -> Bytes {
        let (kind, node) = match self {
            Self::To(node) => (TO, node),
            Self::From(node) => (FROM, node),
        };
        [&[kind][..], &node.to_be_bytes(), datagram].concat().into()
    }

    pub(crate) fn parse(frame: &[u8]) -> Option<(Self, &[u8])> {
        let (kind, rest) = frame.split_first().filter(|_| frame.len() <= MAX_FRAME)?;
        let (node, datagram) = rest.split_first_chunk().map(|(node, rest)| (u64::from_be_bytes(*node), rest))?;
        match *kind {
            TO => Some((Self::To(node), datagram)),
            FROM => Some((Self::From(node), datagram)),
            _ => None,
        }
    }
}

/// Any QUIC datagram holds half of any frame.
pub(crate) fn halve(frame: &[u8], number: u8) -> [Bytes; 2] {
    let (first, second) = frame.split_at(frame.len() / 2);
    [(FIRST_HALF, first), (SECOND_HALF, second)].map(|(kind, half)| [&[kind, number], half].concat().into())
}

/// Halves that do not belong together make a datagram that WireGuard drops.
#[derive(Default)]
pub(crate) struct Rejoiner([Option<Bytes>; WAITING]);

impl Rejoiner {
    /// The frame that this datagram is, or completes.
    pub(crate) fn take(&mut self, datagram: Bytes) -> Option<Bytes> {
        let [kind @ (FIRST_HALF | SECOND_HALF), number, ..] = datagram[..] else { return Some(datagram) };
        let place = &mut self.0[usize::from(number) % WAITING];
        let Some(other) = place.take_if(|other| other[0] != kind && other[1] == number) else {
            // A copy, as the datagram may hold on to a far larger buffer.
            *place = Some(Bytes::copy_from_slice(&datagram));
            return None;
        };
        let (first, second) = if kind == FIRST_HALF { (datagram, other) } else { (other, datagram) };
        Some([&first[2..], &second[2..]].concat().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_are_rejoined_in_either_order_and_a_lost_one_costs_only_its_frame() {
        let frame = |fill| Heading::To(7).frame(&[fill; MAX_DATAGRAM]);
        let ([a1, a2], [b1, b2], [c1, _]) = (halve(&frame(1), 0), halve(&frame(2), 1), halve(&frame(3), 16));
        let mut rejoiner = Rejoiner::default();
        let whole: Vec<_> = [c1, a1, b2, frame(4), a2, b1].into_iter().filter_map(|it| rejoiner.take(it)).collect();
        assert_eq!(whole, [frame(4), frame(1), frame(2)]);
        assert_eq!(Heading::parse(&whole[1]), Some((Heading::To(7), &[1; MAX_DATAGRAM][..])));
    }
}
