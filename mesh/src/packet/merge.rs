//! Decrypted packets that wait for the device. A run of TCP segments becomes one write.

use std::ops::Range;

use super::{ACK, IP_HEADER, MAX_HEADERS, Offload, PSH, TCP, finish_header, fold, get32, is_fragment, pseudo_header};

const ARENA: usize = 256 << 10;
const MAX_FRAMES: usize = 256;
/// What one receive can bring.
const BATCH: (usize, usize) = (72 << 10, 128);
const FLAGS: usize = IP_HEADER + 13;

pub(crate) struct Frames {
    arena: Box<[u8]>,
    frames: Vec<Range<usize>>,
    /// The size of the header that the device wants before each.
    prefix: usize,
    run: Option<Run>,
}

/// The last frame, while more segments may join it.
struct Run {
    headers: usize,
    segment: usize,
    next_sequence: u32,
}

impl Frames {
    pub(crate) fn new(has_offloads: bool) -> Self {
        let prefix = if has_offloads { Offload::SIZE } else { 0 };
        Self { arena: vec![0; ARENA].into(), frames: Vec::with_capacity(MAX_FRAMES), prefix, run: None }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.end() + BATCH.0 <= ARENA && self.frames.len() + BATCH.1 <= MAX_FRAMES
    }

    fn end(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.end)
    }

    /// `fill` gets `most` bytes, and says how long the packet is that it has put there, if that is
    /// to be kept. Returns whether there was room.
    ///
    /// The packet is put where its payload would continue the run, so its headers cover the run's
    /// end for a moment. Only a packet that does not continue it is moved.
    pub(crate) fn push(&mut self, most: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        let (end, covered) = (self.end(), self.run.as_ref().map_or(0, |run| run.headers));
        if end + self.prefix + most > ARENA || self.frames.len() == MAX_FRAMES {
            return false;
        }
        let (at, mut saved) = (if covered > 0 { end - covered } else { end + self.prefix }, [0; MAX_HEADERS]);
        saved[..covered].copy_from_slice(&self.arena[end - covered..end]);
        let length = fill(&mut self.arena[at..at + most]);
        let flags = length.and_then(|length| self.continues(&self.arena[at..at + length]));
        if let (Some(length), None, 1..) = (length, flags, covered) {
            self.arena.copy_within(at..at + length, end + self.prefix);
        }
        self.arena[end - covered..end].copy_from_slice(&saved[..covered]);
        match (length, flags) {
            (Some(length), Some(flags)) => self.extend(length - covered, flags),
            (Some(length), None) => self.begin(length),
            (None, _) => {}
        }
        true
    }

    /// The packet's TCP flags, if it is the run's next segment.
    fn continues(&self, packet: &[u8]) -> Option<u8> {
        let (run, frame) = (self.run.as_ref()?, self.frames.last()?);
        let (first, payload) = (&self.arena[frame.start + self.prefix..frame.end], packet.get(run.headers..)?.len());
        // All but the lengths, the id, the sequence number, the flags and the checksums.
        let same = [0..2, 6..10, 12..24, 28..FLAGS, 34..36, 38..run.headers];
        let fits = (1..=run.segment).contains(&payload) && first.len() + payload <= u16::MAX.into();
        (fits
            && get32(packet, IP_HEADER + 4) == run.next_sequence
            && packet[FLAGS] & !PSH == ACK
            && same.into_iter().all(|part| packet[part.clone()] == first[part]))
        .then(|| packet[FLAGS])
    }

    fn extend(&mut self, payload: usize, flags: u8) {
        let (Some(run), Some(frame)) = (&mut self.run, self.frames.last_mut()) else { return };
        frame.end += payload;
        run.next_sequence = run.next_sequence.wrapping_add(payload as u32);
        self.arena[frame.start + self.prefix + FLAGS] = flags;
        if flags & PSH != 0 || payload < run.segment {
            self.end_run();
        }
    }

    fn begin(&mut self, length: usize) {
        self.end_run();
        let start = self.end();
        self.frames.push(start..start + self.prefix + length);
        let (prefix, packet) = self.arena[start..start + self.prefix + length].split_at_mut(self.prefix);
        prefix.fill(0);
        if self.prefix > 0 && length > 40 && (packet[0], packet[9], packet[FLAGS]) == (0x45, TCP, ACK) {
            let headers = IP_HEADER + usize::from(packet[IP_HEADER + 12] >> 4) * 4;
            // With less payload than that, the next packet would cover the headers that it is compared with.
            self.run = (headers >= 40 && length >= 2 * headers && !is_fragment(packet)).then(|| Run {
                headers,
                segment: length - headers,
                next_sequence: get32(packet, IP_HEADER + 4).wrapping_add((length - headers) as u32),
            });
        }
    }

    /// The tunnel has authenticated each segment, so their checksums are not looked at.
    fn end_run(&mut self) {
        let (Some(run), Some(frame)) = (self.run.take(), self.frames.last()) else { return };
        let (prefix, packet) = self.arena[frame.clone()].split_at_mut(self.prefix);
        if packet.len() > run.headers + run.segment {
            Offload::write_merged(prefix, run.headers, run.segment);
            finish_header(packet, IP_HEADER);
            let seed = fold(pseudo_header(packet, IP_HEADER));
            packet[IP_HEADER + 16..][..2].copy_from_slice(&seed.to_ne_bytes());
        }
    }

    /// Each is one write to the device.
    pub(crate) fn finish(&mut self) -> impl Iterator<Item = &[u8]> {
        self.end_run();
        self.frames.iter().map(|frame| &self.arena[frame.clone()])
    }

    pub(crate) fn clear(&mut self) {
        self.frames.clear();
        self.run = None;
    }

    /// All frames lie in this.
    pub(crate) fn arena(&mut self) -> &mut [u8] {
        &mut self.arena
    }
}
