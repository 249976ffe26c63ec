//! Everything that `zctl` prints: results on stdout, and all else on stderr.
//!
//! A reader that has closed its pipe has seen enough. Any other failure to write a result ends the
//! process with an error, so that a script never takes half a document for the whole.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};

pub(crate) const BOLD: Style = Style::new().bold();
const ERROR: Style = AnsiColor::Red.on_default().bold();

/// Exactly these bytes.
pub(crate) fn raw(text: impl AsRef<[u8]>) {
    let mut stdout = io::stdout().lock();
    check(stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()));
}

/// Styles in `text` are dropped unless stdout is a terminal that wants them.
pub(crate) fn line(text: impl Display) {
    check(writeln!(anstream::stdout(), "{text}"));
}

fn check(written: io::Result<()>) {
    if let Err(cause) =
        written.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
    {
        error(&anyhow::Error::new(cause).context("can't write to stdout"));
        std::process::exit(1);
    }
}

pub(crate) fn json(document: &serde_json::Value) {
    raw(format!("{document:#}\n"));
}

pub(crate) fn note(text: impl Display) {
    let _ = writeln!(anstream::stderr(), "{text}");
}

pub(crate) fn error(error: &anyhow::Error) {
    for line in format!("{error:#}").lines() {
        note(format_args!("{ERROR}error:{ERROR:#} {}", plain(line)));
    }
}

/// `text` with its control characters spelled out, so that it can't steer a terminal.
pub(crate) fn plain(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

/// `1 route`, `2 routes`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Columns under a heading.
pub(crate) fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let lines = align([heading.map(str::to_owned)].into_iter().chain(rows));
    line(format_args!("{BOLD}{}{BOLD:#}", lines[0]));
    raw(lines[1..].iter().flat_map(|row| [row, "\n"]).collect::<String>());
}

/// Labels beside their values. An empty value is left out.
pub(crate) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) {
    let rows = facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(label, value)| [label.to_owned(), value]);
    align(rows).into_iter().for_each(line);
}

fn align<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = rows.map(|row| row.map(|cell| plain(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let pad = |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count());
    rows.iter().map(|row| row.iter().zip(widths).map(pad).collect::<String>().trim_end().to_owned()).collect()
}

/// Milliseconds since 1970 as a time in UTC; `None` for zero, which means never.
pub(crate) fn time(ms: u64) -> Option<String> {
    // The end of the year 9999, past which the format has no spelling. A file may have any time.
    const LATEST_MS: u64 = 253_402_300_799_999;
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_millis(ms.min(LATEST_MS));
    (ms != 0).then(|| humantime::format_rfc3339_millis(time).to_string())
}

/// The same items for either kind of reader.
pub(crate) fn listing<T, const N: usize>(
    as_json: bool,
    items: &[T],
    document: impl Fn(&T) -> serde_json::Value,
    heading: [&str; N],
    row: impl Fn(&T) -> [String; N],
) {
    if as_json { json(&items.iter().map(document).collect()) } else { table(heading, items.iter().map(row)) }
}

/// Before a table is shown again.
pub(crate) fn clear() {
    if io::stdout().is_terminal() {
        raw("\x1b[H\x1b[2J");
    }
}

/// A secret alone on stdout, so that a shell can capture it.
pub(crate) fn secret(token: &str, as_json: bool) {
    if as_json { json(&serde_json::json!({ "token": token })) } else { raw(format!("{token}\n")) }
}

/// A user's text alone on stdout: exactly for a program, and so that it can't steer a terminal.
pub(crate) fn value(text: &str) {
    if io::stdout().is_terminal() { text.split('\n').map(plain).for_each(line) } else { raw(format!("{text}\n")) }
}

/// For JSON, where an empty text stands for none.
pub(crate) fn some(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
