//! What `zctl` asks of its user. A secret is never an argument, which other users of a machine could see.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, Result, ensure};

use crate::output;

const MAX_SIZE: u64 = 1 << 20;

fn is_person() -> bool {
    io::stdin().is_terminal()
}

/// From the terminal, unseen, or else the next line of standard input.
pub(crate) fn secret(what: &str) -> Result<String> {
    let mut line = String::new();
    if is_person() {
        line = rpassword::prompt_password(format!("Enter {what}: "))?;
    } else {
        io::stdin().lock().take(MAX_SIZE).read_line(&mut line).with_context(|| format!("can't read {what}"))?;
    }
    let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!line.is_empty(), "give {what} on standard input");
    Ok(line.to_owned())
}

/// Likewise, but a person types it twice.
pub(crate) fn new_secret(what: &str) -> Result<String> {
    let first = secret(what)?;
    ensure!(!is_person() || secret("it again")? == first, "the two differ, so nothing was changed");
    Ok(first)
}

/// Likewise, but all of standard input, less the end of its last line.
pub(crate) fn value(what: &str) -> Result<String> {
    if is_person() {
        return secret(what);
    }
    let text = text(io::stdin(), what)?;
    ensure!(!text.is_empty(), "give {what} on standard input");
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).to_owned())
}

pub(crate) fn text(source: impl Read, what: &str) -> Result<String> {
    let text =
        String::from_utf8(all(source)?).ok().with_context(|| format!("{what} is not UTF-8 text: give it in base64"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn all(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_SIZE, "the input is over 1 MiB");
    Ok(bytes)
}

/// Has a person type `name`.
pub(crate) fn confirm(name: &str) -> Result<()> {
    ensure!(is_person(), "nothing was removed: pass --yes if that is meant");
    output::note(format_args!("Type {name} to go on:"));
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    ensure!(line.trim() == name, "that is not its name, so nothing was removed");
    Ok(())
}
