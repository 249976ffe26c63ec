//! The rules for how an image is built. What passes them can't be taken for an option of git's.

use std::path::Path;

use super::{Findings, default_to};
use crate::archive;
use crate::v1::Build;

const MAX_LENGTH: usize = 1024;
const MAX_ARGS: usize = 16 << 10;

pub(super) fn check(build: &mut Build, findings: &mut Findings<'_>) {
    default_to(&mut build.dockerfile, Build::DOCKERFILE.to_owned());
    findings.rewrite("build.dockerfile", &mut build.dockerfile, inner_path);
    if !build.git.is_empty() {
        findings.rewrite("build.git", &mut build.git, git_url);
        findings.rewrite("build.ref", &mut build.r#ref, git_ref);
        findings.rewrite("build.context", &mut build.context, inner_path);
    }
    let is_digest = |text: &str| text.len() == 64 && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    let texts = || build.args.iter().flat_map(|(name, value)| [name, value]).chain([&build.target]);
    let fault = if build.git.is_empty() && !build.r#ref.is_empty() {
        "`ref` is for a build from `git`"
    } else if build.source.is_empty() == (build.git.is_empty() && build.context.is_empty()) {
        "a build has one of a directory, `git` and `source`"
    } else if !build.source.is_empty() && !build.source.strip_prefix("sha256:").is_some_and(is_digest) {
        "`source` is the digest of an upload, as `zctl export` writes it"
    } else if texts().map(String::len).sum::<usize>() > MAX_ARGS || texts().any(|text| text.contains('\0')) {
        "a build's `args` are at most 16 KiB, and hold no NUL"
    } else {
        return;
    };
    findings.add("build", fault);
}

/// One below a root, in its plainest spelling.
pub fn inner_path(text: &str) -> Result<String, String> {
    if text.len() > MAX_LENGTH || text.contains(char::is_control) {
        return Err(format!("a path has at most {MAX_LENGTH} characters, and no control character"));
    }
    archive::relative(Path::new(text.trim())).map(|path| path.display().to_string()).map_err(|error| error.to_string())
}

pub fn git_url(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_plain = text.len() <= MAX_LENGTH && !text.contains(char::is_control);
    let is_known = match text.split_once("://") {
        // It would be in every node's files, and in `export`.
        Some(("http" | "https", rest)) if rest.split('/').next().is_some_and(|host| host.contains('@')) => {
            return Err("a repository's URL holds no login: `zctl github add` takes one".to_owned());
        }
        Some((scheme, rest)) => ["http", "https", "ssh", "file"].contains(&scheme) && !rest.starts_with('-'),
        None => text.starts_with('/') || text.starts_with("git@"),
    };
    if is_plain && is_known {
        return Ok(text.to_owned());
    }
    Err(format!("{text:?} is not a repository: write it as in https://github.com/acme/shop.git"))
}

/// Empty for the default branch.
pub fn git_ref(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_odd = |c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c);
    if text.len() > MAX_LENGTH || text.starts_with(['-', '+', '/']) || text.contains(is_odd) || text.contains("..") {
        return Err(format!("{text:?} is not a branch, a tag or a commit"));
    }
    Ok(text.to_owned())
}
