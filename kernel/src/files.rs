//! Files that a crash can't leave half-written.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// What ordinary writes leave free on the disk.
const RESERVE: u64 = 8 << 20;

pub fn has_room(directory: &Path, size: u64) -> bool {
    let free = rustix::fs::statvfs(directory).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    free >= RESERVE + size
}

/// As `df` counts it.
pub fn percent_used(directory: &Path) -> u32 {
    let Ok(disk) = rustix::fs::statvfs(directory) else { return 0 };
    let used = disk.f_blocks.saturating_sub(disk.f_bfree);
    (100 * used).div_ceil((used + disk.f_bavail).max(1)) as u32
}

/// After a crash the file is either as it was or whole. Only its owner can read it.
pub fn write_whole(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(content).and_then(|()| file.sync_all()).inspect_err(|_| drop(fs::remove_file(&draft)))?;
    fs::rename(draft, path)?;
    sync_directory_of(path)
}

pub fn sync_directory_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
}
