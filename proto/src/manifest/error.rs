//! What is wrong with a manifest, each thing with its file and line.

use std::fmt;
use std::path::Path;

/// More than a screen of errors helps nobody; `--json` has them all.
const MAX_SHOWN: usize = 50;
const MAX_MESSAGE: usize = 600;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Finding {
    pub(super) offset: Option<usize>,
    pub(super) message: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct ManifestError {
    pub file: String,
    /// Each message with its line, if it has one, in the order of the file.
    pub problems: Vec<(Option<usize>, String)>,
}

impl ManifestError {
    pub(super) fn new(file: &Path, text: &str, mut findings: Vec<Finding>) -> Self {
        findings.sort();
        findings.dedup();
        let (mut line, mut counted) = (1, 0);
        let problems = findings.into_iter().map(|Finding { offset, message }| {
            let line = offset.map(|offset| {
                let offset = offset.min(text.len());
                line += text.as_bytes()[counted..offset].iter().filter(|&&b| b == b'\n').count();
                counted = offset;
                line
            });
            (line, shorten(message))
        });
        Self { file: file.display().to_string(), problems: problems.collect() }
    }

    /// A problem of the whole file.
    pub(super) fn whole(file: &Path, line: Option<usize>, message: String) -> Self {
        Self { file: file.display().to_string(), problems: vec![(line, message)] }
    }
}

/// A message quotes the value at fault, which may be huge. Its cause comes last, so both ends stay.
fn shorten(message: String) -> String {
    if message.len() <= MAX_MESSAGE {
        return message;
    }
    let head = message.floor_char_boundary(MAX_MESSAGE / 2);
    let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE / 2);
    format!("{}…{}", &message[..head], &message[tail..])
}

impl fmt::Display for ManifestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (line, message)) in self.problems.iter().take(MAX_SHOWN).enumerate() {
            let separator = if index == 0 { "" } else { "\n" };
            match line {
                Some(line) => write!(f, "{separator}{}:{line}: {message}", self.file)?,
                None => write!(f, "{separator}{}: {message}", self.file)?,
            }
        }
        match self.problems.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            more => write!(f, "\n{}: and {more} more problems", self.file),
        }
    }
}
