//! Packs a directory for a build. The same files always give the same archive, so its digest names them.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest;
use regex::Regex;
use tar::{Builder, Header, HeaderMode};

use crate::archive::check_link;
use crate::certificate::hex;
use crate::manifest::decode_text;

pub const MAX_SIZE: u64 = 512 << 20;
pub const TOO_LARGE: &str = "the source is over the limit of 512 MiB: leave more of it out in .dockerignore";
const IGNORE_FILE: &str = ".dockerignore";
const MAX_IGNORE_FILE: u64 = 64 << 10;
const MAX_RULES: usize = 1000;
const BLOCK: u64 = 512;

/// Counts and hashes what passes, up to the limit.
pub struct Digesting<W> {
    pub inner: W,
    hash: digest::Context,
    size: u64,
}

impl<W> Digesting<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, hash: digest::Context::new(&digest::SHA256), size: 0 }
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", hex(self.hash.clone().finish().as_ref()))
    }
}

impl<W: Write> Write for Digesting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        self.hash.update(&bytes[..length]);
        self.size += length as u64;
        if self.size > MAX_SIZE { Err(io::Error::other(TOO_LARGE)) } else { Ok(length) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// A line of `.dockerignore`. It matches a path, and all below that.
struct Rule {
    pattern: Regex,
    is_exception: bool,
    /// What comes before its first wildcard.
    start: String,
}

impl Rule {
    fn parse(line: &str) -> Result<Self, regex::Error> {
        let (mut parts, is_exception) = (Vec::new(), line.starts_with('!'));
        for part in line[is_exception.into()..].trim().split('/') {
            match part {
                "" | "." => {}
                ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
                part => parts.push(part),
            }
        }
        let (clean, mut pattern, mut is_in_class) = (parts.join("/"), String::new(), false);
        let mut rest = clean.chars().peekable();
        while let Some(next) = rest.next() {
            match next {
                '\\' => pattern += &regex::escape(&rest.next().unwrap_or(next).to_string()),
                '^' | '-' | ']' if is_in_class => pattern.push(next),
                _ if is_in_class => pattern += &regex::escape(&next.to_string()),
                '*' if rest.next_if_eq(&'*').is_none() => pattern += "[^/]*",
                '*' => pattern += if rest.next_if_eq(&'/').is_some() { "(?:.*/)?" } else { ".*" },
                '?' => pattern += "[^/]",
                '[' => pattern.push(next),
                _ => pattern += &regex::escape(&next.to_string()),
            }
            is_in_class = if is_in_class { next != ']' } else { next == '[' };
        }
        let start = clean.split(['*', '?', '[', '\\']).next().unwrap_or_default().to_owned();
        Ok(Self { pattern: Regex::new(&format!("(?s)^{pattern}(?:/|$)"))?, is_exception, start })
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Those of the Dockerfile's own file, or else of the directory's.
fn rules(root: &Path, dockerfile: &str) -> io::Result<Vec<Rule>> {
    let candidates = [format!("{dockerfile}{IGNORE_FILE}"), IGNORE_FILE.to_owned()].map(|name| root.join(name));
    let Some(path) = candidates.iter().find(|path| path.is_file()) else { return Ok(Vec::new()) };
    if !path.canonicalize()?.starts_with(root.canonicalize()?) {
        return Err(crate::archive::outside(path));
    }
    let (mut bytes, refuse) = (Vec::new(), |why: String| at(path)(io::Error::other(why)));
    if File::open(path).map_err(at(path))?.take(MAX_IGNORE_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_IGNORE_FILE {
        return Err(refuse("it is over 64 KiB".to_owned()));
    }
    let text = decode_text(bytes).map_err(|line| refuse(format!("line {line} is not UTF-8 text")))?;
    let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim).filter(|line| !line.is_empty());
    if lines.clone().count() > MAX_RULES {
        return Err(refuse(format!("it has over {MAX_RULES} patterns")));
    }
    lines.map(|line| Rule::parse(line).map_err(|_| refuse(format!("{line:?} is not a valid pattern")))).collect()
}

/// All that is not ignored, with each directory before what is in it. It stops as soon as that is too much.
fn select(root: &Path, dockerfile: &str) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let (rules, mut chosen, mut size) = (rules(root, dockerfile)?, Vec::new(), 0);
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        let whole = root.join(&directory);
        for entry in fs::read_dir(&whole).map_err(at(&whole))? {
            let (entry, path) =
                entry.map(|entry| (entry.file_name(), entry)).map(|(name, it)| (it, directory.join(name)))?;
            let (text, about) = (path.to_string_lossy(), entry.metadata().map_err(at(&entry.path()))?);
            // The engine needs these two, and leaves them out of the image if they are ignored.
            let is_needed = text == IGNORE_FILE || Path::new(dockerfile).starts_with(&path);
            let is_wanted =
                is_needed || rules.iter().rfind(|it| it.pattern.is_match(&text)).is_none_or(|it| it.is_exception);
            let below = format!("{text}/");
            let may_return =
                |it: &Rule| it.is_exception && (it.start.starts_with(&below) || below.starts_with(&it.start));
            if about.is_dir() && (is_wanted || rules.iter().any(may_return)) {
                directories.push(path.clone());
            }
            if is_wanted && (about.is_file() || about.is_dir() || about.is_symlink()) {
                size += BLOCK + if about.is_file() { about.len() } else { 0 };
                if size > MAX_SIZE {
                    return Err(io::Error::other(TOO_LARGE));
                }
                chosen.push((path, about));
            }
        }
    }
    chosen.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(chosen)
}

/// Which modes the files of an archive get.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Modes {
    Own,
    /// 644 and 755, which are all that git knows, whatever the umask of the checkout.
    Git,
}

/// Returns the digest. `dockerfile` is a path within `root`.
pub fn pack(root: &Path, dockerfile: &str, modes: Modes, output: impl Write) -> io::Result<String> {
    let chosen = select(root, dockerfile)?;
    if !chosen.iter().any(|(path, _)| path == Path::new(dockerfile)) {
        return Err(io::Error::other(format!("it has no file {dockerfile}")));
    }
    let mut archive = Builder::new(Digesting::new(BufWriter::new(output)));
    for (path, about) in chosen {
        let (mut header, whole) = (Header::new_gnu(), root.join(&path));
        header.set_metadata_in_mode(&about, HeaderMode::Deterministic);
        if modes == Modes::Own {
            header.set_mode(about.mode() & 0o777);
        }
        if about.is_symlink() {
            let target = fs::read_link(&whole)?;
            check_link(&path, &target)
                .map_err(|error| io::Error::other(format!("{error}: list it in {IGNORE_FILE}")))?;
            archive.append_link(&mut header, &path, target)?;
        } else if about.is_dir() {
            archive.append_data(&mut header, &path, io::empty())?;
        } else {
            let mut content = File::open(&whole).map_err(at(&whole))?.take(about.len());
            archive.append_data(&mut header, &path, &mut content)?;
            if content.limit() > 0 {
                return Err(at(&whole)(io::Error::other("it changed while it was read")));
            }
        }
    }
    let mut output = archive.into_inner()?;
    output.flush().map(|()| output.digest())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        for (line, matching, other) in [
            ("target", "target/debug/x", "src/target"),
            ("/a/./b/", "a/b", "a/bc"),
            ("*.md", "README.md", "docs/a.md"),
            ("**/*.log", "a/b/c.log", "a/b/c.logs"),
            ("**/node_modules", "node_modules/x", "my_node_modules"),
            ("*/temp?", "a/temp1", "a/b/temp1"),
            ("file[^0-9]", "filex", "file1"),
            ("a+{b}\\*", "a+{b}*", "aa{b}c"),
        ] {
            let pattern = Rule::parse(line).unwrap().pattern;
            assert!(pattern.is_match(matching) && !pattern.is_match(other), "{line}");
        }
        assert!(Rule::parse("file[").is_err());
    }
}
