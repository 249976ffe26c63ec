//! The history on disk: for each hour a `.fine` file with a tick a minute, and once it is over a `.coarse` one with their sum.
//!
//! Both hold `Tick`s, each after its length. One that a crash has torn ends its file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use zarpa_kernel::files;
use zarpa_proto::v1::Tick;

use super::{HOUR_MS, MAX_APPS, keep_busiest};

const FOLDER: &str = "stats";
const FINE: &str = "fine";
const COARSE: &str = "coarse";
const FINE_HOURS: u64 = 25;
const COARSE_HOURS: u64 = 32 * 24;

fn path(directory: &Path, hour: u64, kind: &str) -> PathBuf {
    directory.join(FOLDER).join(format!("{hour}.{kind}"))
}

fn hours(directory: &Path) -> BTreeSet<u64> {
    let entries = fs::read_dir(directory.join(FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse().ok()).collect()
}

fn ticks(path: &Path) -> Vec<Tick> {
    let bytes = fs::read(path).unwrap_or_default();
    let mut rest = &bytes[..];
    std::iter::from_fn(|| Tick::decode_length_delimited(&mut rest).ok()).collect()
}

pub(super) fn append(directory: &Path, mut minute: Tick) -> io::Result<()> {
    let now = minute.time_ms / HOUR_MS;
    if !path(directory, now, FINE).exists() {
        fs::create_dir_all(directory.join(FOLDER))?;
        hours(directory).into_iter().filter(|hour| *hour < now).for_each(|hour| drop(age(directory, hour, now - hour)));
    }
    if !files::has_room(directory, 0) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    keep_busiest(std::slice::from_mut(&mut minute), MAX_APPS);
    let mut file = File::options().create(true).append(true).open(path(directory, now, FINE))?;
    file.write_all(&minute.encode_length_delimited_to_vec())
}

fn age(directory: &Path, hour: u64, age: u64) -> io::Result<()> {
    let (fine, coarse) = (path(directory, hour, FINE), path(directory, hour, COARSE));
    let mut sum = [Tick::at(hour * HOUR_MS)];
    if !coarse.exists() {
        ticks(&fine).iter().for_each(|tick| sum[0].extend(tick));
        keep_busiest(&mut sum, MAX_APPS);
        files::write_whole(&coarse, &sum[0].encode_length_delimited_to_vec())?;
    }
    for (file, _) in [(fine, FINE_HOURS), (coarse, COARSE_HOURS)].into_iter().filter(|(_, kept)| age >= *kept) {
        let _ = fs::remove_file(file);
    }
    Ok(())
}

pub(super) fn read(directory: &Path, from_ms: u64, is_coarse: bool, mut take: impl FnMut(Tick)) {
    for hour in hours(directory).split_off(&(from_ms / HOUR_MS)) {
        let coarse = Some(path(directory, hour, COARSE)).filter(|file| is_coarse && file.exists());
        ticks(&coarse.unwrap_or_else(|| path(directory, hour, FINE))).into_iter().for_each(&mut take);
    }
}

#[cfg(test)]
mod tests {
    use zarpa_proto::v1::Sample;

    use super::*;

    #[test]
    fn a_day_is_kept_by_the_minute_and_a_month_by_the_hour() {
        let directory = tempfile::tempdir().unwrap();
        for time_ms in (0..2 * 40 * 24).step_by(5).flat_map(|half| [half * HOUR_MS / 2, half * HOUR_MS / 2 + 60_000]) {
            let samples = [(String::new(), Sample { buckets: vec![1], ..Sample::default() })].into();
            append(directory.path(), Tick { time_ms, samples }).unwrap();
        }
        let requests = |is_coarse| {
            let mut all = Vec::new();
            read(directory.path(), 0, is_coarse, |tick| all.push(tick.samples[""].requests()));
            all
        };
        assert_eq!(requests(false), [1; 20]);
        let month = requests(true);
        assert_eq!((month[0], month.iter().sum::<u64>()), (2, 2 * 308));
    }
}
