//! Cuts what the device gives into packets that fit a path.
//!
//! TCP is cut into smaller segments and all else into fragments, so the device's MTU never has to change.

use super::{
    CWR, FIN, FRAGMENT_OFFSET, IP_HEADER, MAX_HEADERS, MORE_FRAGMENTS, Offload, PSH, TCP, UDP, finish_checksum,
    finish_header, fold, get16, get32, is_fragment, pseudo_header, put16,
};

/// Gives each packet to `emit`, and leaves `packet` in ruins. `None` if it is malformed.
pub(crate) fn split(packet: &mut [u8], offload: Offload, size: usize, emit: &mut impl FnMut(&[u8])) -> Option<()> {
    let ip = Some(usize::from(packet.first()? & 15) * 4).filter(|ip| (IP_HEADER..=packet.len()).contains(ip))?;
    let segment = Some(usize::from(offload.segment)).filter(|segment| *segment > 0);
    match (packet[9], segment) {
        (TCP, _) if (segment.is_some() || packet.len() > size) && !is_fragment(packet) => {
            let headers = Some(ip + usize::from(packet.get(ip + 12)? >> 4) * 4).filter(|it| *it >= ip + 20)?;
            let (id, sequence) = (get16(packet, 4), get32(packet.get(..headers)?, ip + 4));
            let step = segment.unwrap_or(size).min(size - headers);
            cut(packet, headers, step, |piece, index, is_last| {
                put16(piece, 4, id.wrapping_add(index as u16));
                piece[ip + 4..ip + 8].copy_from_slice(&sequence.wrapping_add((index * step) as u32).to_be_bytes());
                piece[ip + 13] &= !(if is_last { 0 } else { FIN | PSH } | if index == 0 { 0 } else { CWR });
                finish(piece, ip, 16);
                emit(piece);
            })
        }
        (UDP, Some(step)) => cut(packet, ip + 8, step, |piece, _, _| {
            put16(piece, ip + 4, (piece.len() - ip) as u16);
            finish(piece, ip, 6);
            fragment(piece, ip, size, emit);
        }),
        _ => {
            if let Some((start, at)) = offload.checksum {
                let at = usize::from(at);
                finish_checksum(packet.get_mut(start.into()..).filter(|summed| summed.len() >= at + 2)?, at);
            }
            fragment(packet, ip, size, emit)
        }
    }
}

fn finish(piece: &mut [u8], ip: usize, checksum_at: usize) {
    finish_header(piece, ip);
    let seed = fold(pseudo_header(piece, ip));
    piece[ip + checksum_at..][..2].copy_from_slice(&seed.to_ne_bytes());
    finish_checksum(&mut piece[ip..], checksum_at);
}

fn fragment(packet: &mut [u8], ip: usize, size: usize, emit: &mut impl FnMut(&[u8])) -> Option<()> {
    if packet.len() <= size {
        emit(packet);
        return Some(());
    }
    // A packet that was never to be fragmented may have no id of its own.
    if !is_fragment(packet) {
        put16(packet, 4, fastrand::u16(..));
    }
    let (before, step) = (get16(packet, 6), (size - ip) & !7);
    cut(packet, ip, step, |piece, index, is_last| {
        let more = if is_last { before & MORE_FRAGMENTS } else { MORE_FRAGMENTS };
        put16(piece, 6, more | ((before & FRAGMENT_OFFSET) + (index * step / 8) as u16));
        finish_header(piece, ip);
        emit(piece);
    })
}

/// Writes the headers before each piece of the payload, over the end of the piece before.
fn cut(packet: &mut [u8], headers: usize, step: usize, mut each: impl FnMut(&mut [u8], usize, bool)) -> Option<()> {
    let (mut saved, end) = ([0; MAX_HEADERS], packet.len());
    saved[..headers].copy_from_slice(packet.get(..headers)?);
    for (index, start) in (headers..end).step_by(step).enumerate() {
        let piece = &mut packet[start - headers..end.min(start + step)];
        piece[..headers].copy_from_slice(&saved[..headers]);
        each(piece, index, start + step >= end);
    }
    Some(())
}
