//! Reads a tar archive that a user has made, and refuses one that leads outside its root.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Entry, EntryType};

/// Of what stands between two files: headers, long names and attributes, which are read into memory.
const MAX_HEADERS: u64 = 1 << 20;
/// Of the paths of all directories and links, which are remembered, with `NAME_COST` for each.
const MAX_NAMES: usize = 128 << 20;
const NAME_COST: usize = 64;

/// Fails once it has given as many bytes as are left.
pub struct Rationed<'a>(&'a mut dyn Read, &'a Cell<u64>);

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry of the archive has over 1 MiB of headers"))?);
        Ok(length)
    }
}

pub fn outside(path: &Path) -> io::Error {
    io::Error::other(format!("{path:?} leads outside its root"))
}

/// Without `.`; empty for the root itself.
pub fn relative(path: &Path) -> io::Result<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| if let Component::Normal(name) = part { Ok(name) } else { Err(outside(path)) }).collect()
}

/// A `..` after a name could come back through another link, so it may stand only in front.
pub fn check_link(link: &Path, target: &Path) -> io::Result<()> {
    let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
    let ups = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    if ups < link.components().count() && parts.all(|part| matches!(part, Component::Normal(_))) {
        return Ok(());
    }
    Err(io::Error::other(format!("the link {link:?} to {target:?} leads outside its root")))
}

/// Hands `take` each file, directory and link, with its path. None of those lies behind a link.
pub fn read(
    mut input: impl Read,
    any_links: bool,
    mut take: impl FnMut(&mut Entry<'_, Rationed<'_>>, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let (left, mut links, mut count, mut names) = (Cell::new(MAX_HEADERS), HashSet::new(), 0, 0);
    let mut archive = Archive::new(Rationed(&mut input, &left));
    for entry in archive.entries()? {
        let mut entry = entry.map_err(|error| {
            // The library quotes whatever it took for a header.
            let why: String =
                error.to_string().chars().take_while(|c| *c != ':' && !c.is_control()).take(100).collect();
            io::Error::other(format!("it is not a whole tar archive: {why}"))
        })?;
        left.set(entry.size().saturating_add(MAX_HEADERS));
        let (kind, target) = (entry.header().entry_type(), entry.link_name()?.unwrap_or_default().into_owned());
        let direct = |path: &Path| {
            let path = relative(path)?;
            match path.ancestors().find(|it| links.contains(*it)) {
                Some(link) => {
                    Err(io::Error::other(format!("{path:?} may lead outside its root, by the link {link:?}")))
                }
                None => Ok(path),
            }
        };
        let path = direct(&entry.path()?)?;
        names += if kind.is_dir() || kind.is_symlink() { path.as_os_str().len() + NAME_COST } else { 0 };
        if names > MAX_NAMES {
            return Err(io::Error::other("the names of the archive's directories and links are over 128 MiB"));
        }
        match kind {
            EntryType::XGlobalHeader | EntryType::Fifo => continue,
            EntryType::Directory => {}
            _ if path.as_os_str().is_empty() => return Err(outside(&entry.path()?)),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {}
            EntryType::Link => drop(direct(&target)?),
            EntryType::Symlink => {
                if !any_links {
                    check_link(&path, &target)?;
                }
                links.insert(path.clone());
            }
            _ => return Err(io::Error::other(format!("{path:?} is no file, directory or link"))),
        }
        take(&mut entry, &path)?;
        io::copy(&mut entry, &mut io::sink())?;
        left.set(MAX_HEADERS);
        count += 1;
    }
    // A whole archive ends in two blocks of zeros, and only the first has been read.
    match io::copy(&mut input, &mut io::sink())? {
        0 if count == 0 => Err(io::Error::other("the archive is empty")),
        0 => Err(io::Error::other("the archive has been cut short")),
        _ => Ok(()),
    }
}
