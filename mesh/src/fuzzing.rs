//! Feeds any bytes to all that reads a frame or a packet.

use bytes::Bytes;

use crate::packet::{self, Frames, Offload};
use crate::path::MTU;
use crate::probe::Echo;
use crate::relay::frame::{Heading, Rejoiner, halve};

/// `input` is a run of datagrams, each after its length in two bytes.
pub fn fuzz_frames(mut input: &[u8]) {
    let (mut rejoiner, mut frames) = (Rejoiner::default(), Frames::new(true));
    while let Some((length, rest)) = input.split_first_chunk() {
        let datagram;
        (datagram, input) = rest.split_at(rest.len().min(u16::from_be_bytes(*length).into()));
        let frame = rejoiner.take(Bytes::copy_from_slice(datagram)).unwrap_or_default();
        if let Some((heading, carried)) = Heading::parse(&frame) {
            let ([first, second], mut far) = (halve(&heading.frame(carried), 0), Rejoiner::default());
            assert_eq!((far.take(second), far.take(first)), (None, Some(frame.clone())));
        }
        if let Some(echo) = Echo::parse(datagram).filter(|it| it.size <= MTU) {
            let (mut room, ip) = ([0; MTU as usize], [10, 0, 0, 1].into());
            assert!(Echo::parse(echo.write(ip, ip, &mut room)).is_some_and(|it| it.sent_us == echo.sent_us));
        }
        frames.push(datagram.len(), |room| {
            room.copy_from_slice(datagram);
            packet::addresses(room).map(|_| room.len())
        });
        let Some((offload, packet)) = datagram.split_first_chunk() else { continue };
        if packet::addresses(packet).is_some() {
            packet::split(&mut packet.to_vec(), Offload::parse(offload), 1200, &mut |piece| {
                assert!(piece.len() <= 1200);
            });
        }
    }
    assert!(frames.finish().all(|frame| frame.len() <= Offload::SIZE + usize::from(u16::MAX)));
}
