//! The data of volumes: a directory each, which is listed, packed and unpacked here.
//!
//! An app decides what is in there, and may change it at any moment. So it is read only through `tree`, and
//! written only as a `draft` that nothing has mounted yet.

mod draft;
mod tree;

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tar::{Builder, EntryType, Header};
use zarpa_proto::archive;
use zarpa_proto::v1::{Browse, Done, FileEntry};

pub(crate) use self::draft::{Attributes, Draft};
pub(crate) use self::tree::{Content, Found, Tree};
use crate::{Config, stock};

const PAGE: usize = 500;
const GZIP: [u8; 2] = [0x1f, 0x8b];

pub(crate) fn directory(config: &Config, data: &str) -> io::Result<PathBuf> {
    Ok(stock::folder(config, stock::VOLUMES)?.join(stock::check_id(data)?))
}

pub(crate) fn open(config: &Config, data: &str) -> io::Result<Tree> {
    Tree::open(&directory(config, data)?)
        .map_err(|error| io::Error::other(format!("its files can't be found: {error}")))
}

/// A page of a directory, or a single file.
pub(crate) fn list(tree: &Tree, browse: &Browse) -> io::Result<Done> {
    let mut all = tree.list(Path::new(&browse.path), OsStr::new(&browse.after))?;
    let describe = |Found { path, about, content }| {
        let (kind, target) = match content {
            Content::Directory => ("directory", PathBuf::new()),
            Content::File(_) => ("file", PathBuf::new()),
            Content::Link(target) => ("link", target),
            Content::Other => ("other", PathBuf::new()),
        };
        FileEntry {
            name: path.file_name().unwrap_or_default().display().to_string(),
            kind: kind.to_owned(),
            size: about.len(),
            mode: about.mode() & 0o7777,
            uid: about.uid(),
            gid: about.gid(),
            modified_ms: about.mtime().max(0).cast_unsigned().saturating_mul(1000),
            target: target.display().to_string(),
        }
    };
    let files = all.by_ref().take(PAGE).map(|found| found.map(describe)).collect::<io::Result<_>>()?;
    Ok(Done { files, has_more: all.next().is_some(), ..Done::default() })
}

/// As a tar archive of its files, directories and links.
pub(crate) fn pack(tree: Tree, output: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(output);
    for found in tree.walk() {
        let (Found { path, about, content }, mut header) = (found?, Header::new_gnu());
        header.set_metadata(&about);
        let path = Path::new(".").join(path);
        match content {
            Content::Directory => archive.append_data(&mut header, path, io::empty())?,
            Content::Link(target) => {
                header.set_size(0);
                archive.append_link(&mut header, path, target)?;
            }
            // It has the length that its header says, whatever has become of it since.
            Content::File(file) => {
                archive.append_data(&mut header, path, file.read()?.chain(io::repeat(0)).take(about.len()))?;
            }
            Content::Other => {}
        }
    }
    archive.finish()
}

/// Makes `directory` from a tar archive, which may be gzipped: whole, or not at all.
pub(crate) fn unpack(input: impl Read, directory: PathBuf, any_links: bool) -> io::Result<()> {
    let (mut input, mut draft) = (BufReader::new(input), Draft::new(directory)?);
    let input: Box<dyn Read> =
        if input.fill_buf()?.starts_with(&GZIP) { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) };
    archive::read(input, any_links, |entry, path| {
        let (header, size, target) =
            (entry.header(), entry.size(), entry.link_name()?.unwrap_or_default().into_owned());
        let [uid, gid] = [header.uid(), header.gid()].map(|id| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0));
        let attributes = Attributes { mode: header.mode()?, uid, gid, modified: (header.mtime()?.cast_signed(), 0) };
        match header.entry_type() {
            EntryType::Directory => draft.directory(path, attributes),
            EntryType::Symlink => draft.link(path, attributes, &target),
            EntryType::Link => draft.hard_link(path, &target),
            _ => draft.file(path, attributes, size, |file| io::copy(entry, file).map(drop)),
        }
    })?;
    draft.finish()
}

#[cfg(feature = "fuzzing")]
pub fn fuzz_unpack(input: &[u8], directory: PathBuf, any_links: bool) -> io::Result<()> {
    unpack(input, directory, any_links)
}
