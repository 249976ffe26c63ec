use super::*;

fn packet(protocol: u8, payload: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut packet = vec![0x45, 0, 0, 0, 0, 7, 0x40, 0, 64, protocol, 0, 0, 10, 207, 0, 1, 10, 207, 0, 2];
    packet.extend([0, 80, 4, 0, 255, 255, 255, 0, 0, 0, 0, 1, 0x80, ACK | PSH, 1, 0, 0, 0, 0, 0]);
    packet.extend(std::iter::repeat_with(|| rng.u8(..)).take(12 + payload));
    finish_header(&mut packet, IP_HEADER);
    packet
}

fn pieces(mut packet: Vec<u8>, segment: u16, size: usize) -> Vec<Vec<u8>> {
    let mut pieces = Vec::new();
    split(&mut packet, Offload { checksum: None, segment }, size, &mut |piece| pieces.push(piece.to_vec()));
    pieces
}

fn merged<'a>(pieces: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<Vec<u8>> {
    let mut frames = Frames::new(true);
    for piece in pieces {
        // One that fails to decrypt leaves no trace.
        frames.push(1500, |room| {
            room.fill(0xee);
            None
        });
        assert!(frames.push(1500, |room| {
            room[..piece.len()].copy_from_slice(piece);
            Some(piece.len())
        }));
    }
    frames.finish().map(|frame| frame[Offload::SIZE..].to_vec()).collect()
}

/// By the book, and so independent of `sum`.
fn adds_up(parts: &[&[u8]]) -> bool {
    let words =
        parts.concat().chunks(2).map(|it| u32::from(it[0]) << 8 | u32::from(*it.get(1).unwrap_or(&0))).sum::<u32>();
    words % 0xffff == 0
}

#[test]
fn segments_fit_have_checksums_and_merge_into_what_they_were() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (whole, size) = (packet(TCP, rng.usize(1400..65_000), rng), rng.usize(1200..=1420));
        let pieces = pieces(whole.clone(), 1368, size);
        for piece in &pieces {
            let length = (piece.len() as u16 - 20).to_be_bytes();
            assert!(piece.len() <= size && adds_up(&[&piece[..20]]));
            assert!(adds_up(&[&piece[12..20], &[0, TCP], &length, &piece[20..]]));
        }
        let [again] = &merged(&pieces)[..] else { panic!("not one frame") };
        assert_eq!((&again[..36], &again[38..]), (&whole[..36], &whole[38..]));
    }
}

#[test]
fn segments_out_of_order_or_of_another_flow_stay_as_they_are() {
    let mut pieces = pieces(packet(TCP, 6000, &mut fastrand::Rng::with_seed(2)), 1000, 1420);
    pieces.swap(1, 2);
    pieces[4][21] = 81;
    assert_eq!(merged(&pieces), pieces);
}

#[test]
fn other_protocols_are_fragmented() {
    let whole = packet(UDP, 1368, &mut fastrand::Rng::with_seed(3));
    let [first, second] = &pieces(whole.clone(), 0, 1200)[..] else { panic!("not two fragments") };
    assert_eq!((get16(first, 6), get16(second, 6), get16(first, 4)), (MORE_FRAGMENTS, 1176 / 8, get16(second, 4)));
    assert_eq!([&first[20..], &second[20..]].concat(), whole[20..]);
}

#[test]
fn no_packet_makes_either_panic() {
    let rng = &mut fastrand::Rng::with_seed(4);
    let good = pieces(packet(TCP, 3000, rng), 1000, 1420);
    for _ in 0..20_000 {
        let mut bad = good[1][..if rng.bool() { rng.usize(..140) } else { good[1].len() }].to_vec();
        for _ in 0..3 {
            bad.get_mut(rng.usize(..40)).into_iter().for_each(|byte| *byte = rng.u8(..));
        }
        assert!(pieces(bad.clone(), rng.u16(..3) * 400, 600).iter().all(|piece| piece.len() <= 600));
    }
    let mut frames = Frames::new(true);
    for _ in 0..50_000 {
        let mut bad = good[rng.usize(..3)].clone();
        bad[rng.usize(..40)] = rng.u8(..);
        bad.truncate(if rng.bool() { rng.usize(..140) } else { 1500 });
        if !frames.push(1500, |room| room.iter_mut().zip(&bad).map(|(to, from)| *to = *from).count().into()) {
            assert!(frames.finish().all(|frame| frame.len() <= Offload::SIZE + 65_535));
            frames.clear();
        }
    }
}
