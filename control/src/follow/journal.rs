//! The served state on disk: a base file, and a journal of the deltas since.
//!
//! Both are runs of records: a length, a CRC-32 and a `Delta`. The base starts with `MAGIC` and ends
//! with an empty record. A journal may end in a torn record, which was never acknowledged.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use prost::Message;
use tokio_util::task::TaskTracker;
use zarpa_kernel::files;
use zarpa_proto::parts;
use zarpa_proto::v1::Delta;

use crate::StartError;
use crate::pki::Seal;
use crate::state::State;

/// Ends in the format's version.
const MAGIC: &[u8] = b"zarpa served 1\n";
const BASE: &str = "served.base";
const JOURNAL: &str = "served.journal";
/// The journal while a new base is being written.
const RETIRED: &str = "served.journal.old";
/// A journal is folded into the base once it is larger than this and than the base.
const COMPACT_FROM: u64 = 1 << 20;

pub(super) struct Journal {
    directory: PathBuf,
    file: Option<File>,
    /// Nothing may be appended until there is a new base.
    is_torn: bool,
    compaction: Option<JoinHandle<io::Result<()>>>,
    /// Lets others wait for that.
    pub(super) compactions: TaskTracker,
    /// Present where no key may be on disk in the clear.
    pub(super) seal: Option<Arc<Seal>>,
}

/// The state, and whether the journal ends as it should. `None` if the base is damaged.
pub(super) fn read(directory: &Path) -> Result<Option<(State, bool)>, StartError> {
    let read = |name| match fs::read(directory.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).map_err(|error| StartError::File(directory.join(name), error)),
    };
    let Some(base) = read(BASE)? else { return Ok(Some((State::default(), true))) };
    let Some(mut state) = read_base(&base) else { return Ok(None) };
    let mut tidy = true;
    for name in [RETIRED, JOURNAL] {
        let bytes = read(name)?;
        let mut rest = bytes.as_deref().unwrap_or_default();
        while let Some(delta) = next_record(&mut rest) {
            if delta.revision > state.revision() {
                state.apply(&delta);
            }
        }
        tidy &= bytes.is_none() || (name == JOURNAL && rest.is_empty());
        if !rest.is_empty() {
            break;
        }
    }
    Ok(Some((state, tidy)))
}

impl Journal {
    /// Files that are damaged are set aside, and the state is then empty.
    pub(super) fn open(directory: &Path) -> Result<(Self, State), StartError> {
        let (base, found) = (directory.join(BASE), read(directory)?);
        if found.is_none() {
            tracing::error!("{BASE} is damaged: it is set aside as {BASE}.corrupt, and will be fetched again");
            fs::rename(&base, base.with_added_extension("corrupt")).map_err(|error| StartError::File(base, error))?;
        }
        // Nothing is written yet, so that a node starts on a full disk too.
        let (state, tidy) = found.unwrap_or((State::default(), true));
        Ok((
            Self {
                directory: directory.into(),
                file: None,
                is_torn: !tidy,
                compaction: None,
                compactions: TaskTracker::new(),
                seal: None,
            },
            state,
        ))
    }

    /// `after` is the state with `delta` applied.
    pub(super) fn append(&mut self, delta: &Delta, after: &State) -> io::Result<()> {
        if self.is_torn {
            return self.replace(after);
        }
        let path = self.directory.join(JOURNAL);
        let mut file = match self.file.take() {
            Some(file) => file,
            None => {
                let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
                files::sync_directory_of(&path)?;
                file
            }
        };
        file.write_all(&self.seal.as_ref().map_or_else(|| record(delta), |seal| record(&closed(delta.clone(), seal))))?;
        file.sync_data()?;

        let size = file.metadata()?.len();
        if size < COMPACT_FROM || size < fs::metadata(self.directory.join(BASE))?.len() {
            self.file = Some(file);
            return Ok(());
        }
        self.finish_compaction()?;
        fs::rename(path, self.directory.join(RETIRED))?;
        let (directory, state, seal) = (self.directory.clone(), after.clone(), self.seal.clone());
        let compacting = self.compactions.token();
        let compact = move || {
            let _compacting = compacting;
            write_base(&directory.join(BASE), &state, seal.as_deref())
                .and_then(|()| fs::remove_file(directory.join(RETIRED)))
        };
        self.compaction = Some(std::thread::Builder::new().name("compact".to_owned()).spawn(compact)?);
        Ok(())
    }

    /// Nothing is removed until the new base is on disk, and the journals never meet it.
    pub(super) fn replace(&mut self, state: &State) -> io::Result<()> {
        let _ = self.finish_compaction();
        let next = self.directory.join(BASE).with_added_extension("next");
        write_base(&next, state, self.seal.as_deref())?;
        self.file = None;
        for name in [JOURNAL, RETIRED] {
            match fs::remove_file(self.directory.join(name)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        fs::rename(&next, self.directory.join(BASE))?;
        self.is_torn = false;
        files::sync_directory_of(&next)
    }

    fn finish_compaction(&mut self) -> io::Result<()> {
        self.compaction.take().map_or(Ok(()), |thread| thread.join().map_err(|_| io::ErrorKind::Other)?)
    }
}

fn closed(mut delta: Delta, seal: &Seal) -> Delta {
    delta.put.iter_mut().filter_map(|object| object.kind.as_mut()).for_each(|object| seal.close(object));
    delta
}

fn write_base(path: &Path, state: &State, seal: Option<&Seal>) -> io::Result<()> {
    files::write_whole(path, &base_of(state, seal))
}

fn base_of(state: &State, seal: Option<&Seal>) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    parts::split_delta(seal.into_iter().fold(state.everything(), closed))
        .iter()
        .chain([&Delta::default()])
        .for_each(|part| bytes.extend(record(part)));
    bytes
}

fn read_base(bytes: &[u8]) -> Option<State> {
    let (mut rest, mut state) = (bytes.strip_prefix(MAGIC)?, State::default());
    loop {
        match next_record(&mut rest)? {
            end if end == Delta::default() => return rest.is_empty().then_some(state),
            part => state.apply(&part),
        }
    }
}

fn record(delta: &Delta) -> Vec<u8> {
    let content = delta.encode_to_vec();
    [&(content.len() as u32).to_le_bytes()[..], &checksum(&content).to_le_bytes(), &content].concat()
}

/// Not zero for empty content, so that a run of zeros is no record.
fn checksum(content: &[u8]) -> u32 {
    !crc32fast::hash(content)
}

fn next_record(bytes: &mut &[u8]) -> Option<Delta> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let (content, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    let delta = Delta::decode(content).ok().filter(|_| checksum(content) == u32::from_le_bytes(*sum))?;
    *bytes = rest;
    Some(delta)
}

/// Takes `input` for a base, for a journal, for the content of a record, and for a backup. What is read can be written again.
#[cfg(feature = "fuzzing")]
pub fn fuzz_files(directory: &Path, input: &[u8]) {
    let whole = Delta::decode(input).map_or_else(|_| input.to_vec(), |delta| record(&delta));
    let base = [MAGIC, &whole, &record(&Delta::default())].concat();
    for (name, content) in [(BASE, &base), (JOURNAL, &whole)] {
        fs::write(directory.join(name), content).expect("the directory can be written");
    }
    if let Ok(Some((state, _))) = read(directory) {
        let again = read_base(&base_of(&state, None)).map(|again| again.digest());
        assert!(state.revision() == 0 || again == Some(state.digest()));
    }
    let _ = (read_base(input), crate::backup::unpack(input.to_vec(), |_| Seal::new(&[7; 32]).ok()));
}

#[cfg(test)]
mod tests {
    use zarpa_proto::v1::Route;
    use zarpa_proto::v1::object::Kind;

    use super::*;

    #[test]
    fn compaction_and_a_torn_tail_lose_nothing_that_was_appended() {
        let directory = tempfile::tempdir().unwrap();
        let (mut journal, mut state) = Journal::open(directory.path()).unwrap();
        for revision in 1..60 {
            let route = Route {
                host: format!("h{}", revision % 7),
                owner: revision.to_string().repeat(30_000),
                ..Route::default()
            };
            let delta = Delta { revision, put: vec![Kind::Route(route).into()], removed: Vec::new() };
            state.apply(&delta);
            if revision == 1 { journal.replace(&state) } else { journal.append(&delta, &state) }.unwrap();
        }
        journal.finish_compaction().unwrap();
        let path = directory.path().join(JOURNAL);
        assert!(fs::metadata(&path).map_or(0, |file| file.len()) < COMPACT_FROM);
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap()
            .write_all(&record(&state.everything())[..100])
            .unwrap();

        for _ in 0..2 {
            let (_, read) = Journal::open(directory.path()).unwrap();
            assert_eq!((read.revision(), read.digest()), (59, state.digest()));
        }
    }
}
