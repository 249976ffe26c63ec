//! A repository's files, by way of the leader. So no node but that one has the destination's keys, or needs a way there.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use bytes::Bytes;
use parking_lot::Mutex;
use rustic_core::{BytesList, ErrorKind, FileType, Id, ReadBackend, RusticError, RusticResult, WriteBackend};
use zarpa_proto::v1::shelf_call::Verb;
use zarpa_proto::v1::{ShelfCall, frame};
use zarpa_proto::visit::End;

/// Small files lie side by side in a pack, so a read of one fetches those that follow.
const READ_AHEAD: u32 = 2 << 20;
const WINDOWS_KEPT: usize = 8;

pub(super) struct Shelf {
    end: Mutex<End>,
    /// The pack, the offset, and what is there.
    windows: Mutex<VecDeque<(Id, u32, Bytes)>>,
}

fn name(kind: FileType, id: &Id) -> String {
    format!("{}/{}", kind.dirname(), if kind == FileType::Config { Id::default() } else { *id }.to_hex().as_str())
}

impl Shelf {
    pub(super) fn new(end: End) -> Self {
        Self { end: end.into(), windows: Mutex::default() }
    }

    fn call(&self, verb: Verb, name: String, (offset, length): (u32, u32), content: &[Bytes]) -> RusticResult<Bytes> {
        let End { inbox, outbox } = &mut *self.end.lock();
        let call = ShelfCall { verb: verb.into(), name, offset: offset.into(), length: length.into() };
        let exchange = || {
            outbox.blocking_send(frame::Kind::Shelf(call))?;
            content.iter().try_for_each(|piece| (&*outbox).write_all(piece))?;
            outbox.blocking_send(frame::Kind::End(true))?;
            let mut answer = Vec::new();
            inbox.reader().read_to_end(&mut answer).map(|_| answer.into())
        };
        exchange()
            .map_err(|error: io::Error| RusticError::with_source(ErrorKind::Backend, "the leader has left", error))
    }
}

impl ReadBackend for Shelf {
    fn location(&self) -> String {
        "the backup destination".to_owned()
    }

    fn list_with_size(&self, kind: FileType) -> RusticResult<Vec<(Id, u32)>> {
        let listing = self.call(Verb::List, kind.dirname().to_owned(), (0, 0), &[])?;
        let file = |line: &str| line.split_once(' ').and_then(|(id, size)| id.parse().ok().zip(size.parse().ok()));
        Ok(String::from_utf8_lossy(&listing).lines().filter_map(file).collect())
    }

    fn read_full(&self, kind: FileType, id: &Id) -> RusticResult<Bytes> {
        self.call(Verb::Get, name(kind, id), (0, 0), &[])
    }

    fn read_partial(&self, kind: FileType, id: &Id, _: bool, offset: u32, length: u32) -> RusticResult<Bytes> {
        let part = |(pack, start, window): &(Id, u32, Bytes)| {
            let from = offset.checked_sub(*start).filter(|_| pack == id)? as usize;
            window.get(from..from + length as usize).map(|part| window.slice_ref(part))
        };
        let mut windows = self.windows.lock();
        if let Some(part) = windows.iter().find_map(part) {
            return Ok(part);
        }
        windows.truncate(WINDOWS_KEPT - 1);
        windows.push_front((*id, offset, self.call(Verb::Get, name(kind, id), (offset, length.max(READ_AHEAD)), &[])?));
        part(&windows[0])
            .ok_or_else(|| RusticError::new(ErrorKind::Backend, "a file at the destination has been cut short"))
    }

    fn warmup_path(&self, kind: FileType, id: &Id) -> String {
        name(kind, id)
    }
}

impl WriteBackend for Shelf {
    fn write_bytes(&self, kind: FileType, id: &Id, _: bool, content: BytesList) -> RusticResult<()> {
        self.call(Verb::Put, name(kind, id), (0, 0), content.slice()).map(drop)
    }

    fn remove(&self, kind: FileType, id: &Id, _: bool) -> RusticResult<()> {
        self.call(Verb::Remove, name(kind, id), (0, 0), &[]).map(drop)
    }
}
