//! What each app's instances on this node have written, kept within a size.
//!
//! An app has up to two files of length-prefixed `LogLine`s. Each is named after the number of bytes that
//! came before it, so a position stays good when the older file goes.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{Answer, LogLine, ReadLog};

/// A longer line is kept as several.
pub(crate) const MAX_LINE: usize = 16 << 10;
/// After a failure the whole file is read again, which is too much for every line.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_ANSWER: usize = 1 << 20;

pub(crate) struct Logs {
    directory: PathBuf,
    file_size: u64,
    ends: Mutex<HashMap<Key, Newest>>,
}

/// Where an app's newest file starts and ends, or else when writing to it failed.
type Newest = Result<(u64, u64), Instant>;

fn starts(directory: &Path) -> Vec<u64> {
    let names = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut starts: Vec<_> = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    starts.sort_unstable();
    starts
}

/// Each whole line from `skip` bytes in, with the offset of its end.
fn lines(file: &Path, skip: u64) -> io::Result<impl Iterator<Item = (LogLine, u64)> + use<>> {
    let (mut bytes, mut read) = (Vec::new(), 0);
    match File::open(file) {
        Ok(mut file) => drop(file.seek(SeekFrom::Start(skip)).and_then(|_| file.read_to_end(&mut bytes))?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    Ok(std::iter::from_fn(move || {
        let mut rest = &bytes[read..];
        let line = LogLine::decode_length_delimited(&mut rest).ok()?;
        read = bytes.len() - rest.len();
        Some((line, skip + read as u64))
    }))
}

impl Logs {
    pub(crate) fn new(directory: PathBuf, size: u64) -> Self {
        Self { directory, file_size: size / 2, ends: Mutex::default() }
    }

    /// The names in a key hold no dots, so this stays inside.
    fn directory_of(&self, app: &str) -> PathBuf {
        self.directory.join(app.trim_start_matches(Key::APPS).replace('.', "").replace('/', "."))
    }

    /// An app runs on if its lines can't be kept.
    pub(crate) fn append(&self, app: &Key, lines: impl IntoIterator<Item = LogLine>) {
        let (mut ends, bytes) =
            (self.ends.lock(), lines.into_iter().flat_map(|line| line.encode_length_delimited_to_vec()));
        let known = match ends.get(app) {
            Some(Err(failed)) if failed.elapsed() < RETRY_AFTER => return,
            known => known.and_then(|known| known.ok()),
        };
        let written = self.write(&self.directory_of(app.as_str()), known, &bytes.collect::<Vec<_>>());
        ends.insert(app.clone(), written.map_err(|_| Instant::now()));
    }

    fn write(&self, directory: &Path, known: Option<(u64, u64)>, bytes: &[u8]) -> io::Result<(u64, u64)> {
        let path = |start: u64| directory.join(start.to_string());
        let open = |start| File::options().create(true).append(true).mode(0o600).open(path(start));
        let (mut start, end) = match known {
            Some(known) => known,
            // The last line may have been cut short.
            None => {
                DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
                let start = starts(directory).pop().unwrap_or(0);
                let whole = lines(&path(start), 0)?.last().map_or(0, |(_, end)| end);
                open(start)?.set_len(whole)?;
                (start, start + whole)
            }
        };
        if end > start && end - start + bytes.len() as u64 > self.file_size {
            starts(directory).into_iter().filter(|old| *old < start).try_for_each(|old| fs::remove_file(path(old)))?;
            start = end;
        }
        open(start)?.write_all(bytes).map(|()| (start, end + bytes.len() as u64))
    }

    fn scan(&self, app: &str, cursor: u64) -> io::Result<impl Iterator<Item = (LogLine, u64)> + use<>> {
        let (directory, mut files) = (self.directory_of(app), Vec::new());
        for start in starts(&directory) {
            files.push(
                lines(&directory.join(start.to_string()), cursor.saturating_sub(start))?
                    .map(move |(line, end)| (line, start + end)),
            );
        }
        Ok(files.into_iter().flatten())
    }

    pub(crate) fn read(&self, request: &ReadLog) -> io::Result<Answer> {
        let (mut kept, mut size, mut answer) =
            (VecDeque::new(), 0, Answer { cursor: request.cursor, ..Answer::default() });
        for (line, end) in self.scan(&request.app, request.cursor)? {
            if size >= MAX_ANSWER && request.tail == 0 {
                answer.more = true;
                break;
            }
            answer.cursor = end;
            let is_meant =
                [0, line.release].contains(&request.release) && (request.task == 0 || line.is_of_task(request.task));
            if line.time_ns / 1_000_000 >= request.since_ms && is_meant {
                size += line.encoded_len();
                kept.push_back(line);
            }
            while request.tail > 0 && (kept.len() > request.tail as usize || size > MAX_ANSWER) {
                size -= kept.pop_front().map_or(0, |line| line.encoded_len());
            }
        }
        Ok(Answer { lines: kept.into(), ..answer })
    }

    /// The time of the last line that is kept of `instance`; zero if there is none.
    pub(crate) fn resume_point(&self, app: &Key, instance: u64) -> u64 {
        let own = self.scan(app.as_str(), 0).into_iter().flatten().filter(|(line, _)| line.instance == instance);
        own.map(|(line, _)| line.time_ns).max().unwrap_or(0)
    }

    pub(crate) fn remove(&self, app: &Key) {
        self.ends.lock().remove(app);
        let _ = fs::remove_dir_all(self.directory_of(app.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_lines_go_and_a_torn_one_hides_none_that_follow() {
        let (directory, app) = (tempfile::tempdir().unwrap(), Key::app("p", "e", "a"));
        let logs = || Logs::new(directory.path().into(), 1000);
        let (first, line) =
            (logs(), |number: u64| [LogLine { time_ns: number, text: format!("{number:020}"), ..LogLine::default() }]);
        (1..=500).for_each(|number| first.append(&app, line(number)));
        let before = first.read(&ReadLog { app: app.as_str().into(), ..ReadLog::default() }).unwrap();
        assert!((19..40).contains(&before.lines.len()) && before.lines.last().unwrap().time_ns == 500);

        let own = first.directory_of(app.as_str());
        File::options().append(true).open(own.join(starts(&own)[1].to_string())).unwrap().write_all(&[30, 8]).unwrap();
        logs().append(&app, line(501));
        let after =
            first.read(&ReadLog { app: app.as_str().into(), cursor: before.cursor, ..ReadLog::default() }).unwrap();
        assert_eq!(after.lines, line(501));
    }
}
