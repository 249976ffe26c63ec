//! From a request to an open file. The kernel resolves each path, and lets none leave the directory, by a link either.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use http::{Method, StatusCode};
use percent_encoding::percent_decode;
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;
use zarpa_proto::v1::Files;

use crate::answer::{Answer, Refusal};
use crate::message::RequestHead;
use crate::policy::Coding;

const SUFFIXES: [(Coding, &str); 3] = [(Coding::Zstd, "zst"), (Coding::Brotli, "br"), (Coding::Gzip, "gz")];

pub(super) struct Found {
    pub(super) file: File,
    pub(super) about: Metadata,
    /// Without the suffix of any coding.
    pub(super) name: PathBuf,
    pub(super) coding: Option<Coding>,
    pub(super) has_codings: bool,
}

fn refusal(error: Errno) -> Refusal {
    match error {
        Errno::NOENT | Errno::NOTDIR | Errno::XDEV | Errno::LOOP | Errno::NAMETOOLONG | Errno::NXIO => Refusal::NoFile,
        Errno::ACCESS => Refusal::Forbidden("the file is not readable"),
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN => Refusal::Overloaded,
        _ => Refusal::Unreadable,
    }
}

fn beneath(root: &OwnedFd, name: &Path) -> Result<(File, Metadata), Refusal> {
    // Opening a named pipe would wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = openat2(root, name, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
    let file = File::from(opened.map_err(refusal)?);
    let about = file.metadata().map_err(|_| Refusal::Unreadable)?;
    Ok((file, about))
}

/// `None` for a hidden name, and for one that only seems to be a single segment.
fn to_name(path: &[u8]) -> Option<PathBuf> {
    let mut name = PathBuf::from(".");
    for segment in path.split(|byte| *byte == b'/').filter(|it| !it.is_empty()) {
        let segment: Vec<u8> = percent_decode(segment).collect();
        let is_hidden = segment.starts_with(b".") && segment != b".well-known";
        if is_hidden || segment.contains(&b'/') || segment.contains(&0) {
            return None;
        }
        name.push(OsStr::from_bytes(&segment));
    }
    Some(name)
}

pub(super) fn find(site: &Files, request: &RequestHead) -> Result<Found, Box<Answer>> {
    if !matches!(request.method, Method::GET | Method::HEAD) {
        return Err(Answer::from(Refusal::ReadOnly).with("Allow", "GET, HEAD"));
    }
    let (path, query) = request.target.split_at(memchr::memchr(b'?', &request.target).unwrap_or(request.target.len()));
    let mut name = to_name(path).ok_or(Refusal::NoFile)?;
    // Anew each time, since it may be a link that a deploy swaps.
    let root = open(&*site.root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map_err(refusal)?;
    // A script or an image that is missing must not be answered with a page.
    let is_page = name.extension().is_none() || request.accepts_html();
    if path.ends_with(b"/") {
        name.push(&site.index);
    }
    let opened = match beneath(&root, &name) {
        Ok((_, about)) if about.is_dir() && !path.ends_with(b"/") => {
            // Relative, so that it holds whatever prefix has been stripped.
            let last = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
            return Err(Answer::redirect(StatusCode::MOVED_PERMANENTLY, &[b"./", last, b"/", query].concat()).into());
        }
        Err(Refusal::NoFile) if is_page && !site.fallback.is_empty() => {
            name = site.fallback.clone().into();
            beneath(&root, &name)
        }
        opened => opened,
    };
    let (file, about) = Some(opened?).filter(|(_, about)| about.is_file()).ok_or(Refusal::NoFile)?;

    let packed = SUFFIXES.into_iter().filter_map(|(coding, suffix)| {
        Some((coding, beneath(&root, &name.with_added_extension(suffix)).ok().filter(|(_, about)| about.is_file())?))
    });
    let (codings, packed): (Vec<_>, Vec<_>) = packed.unzip();
    let coding = Coding::choose(&codings, request);
    let chosen = codings.iter().zip(packed).find(|(it, _)| Some(**it) == coding);
    let (file, about) = chosen.map_or((file, about), |(_, packed)| packed);
    Ok(Found { file, about, name, coding, has_codings: !codings.is_empty() })
}
