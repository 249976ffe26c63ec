//! `.env` files as people write them. Nothing is expanded: a `$` in a password is a `$`.
//!
//! An error never repeats the file's text, which may be a secret.

use std::collections::BTreeMap;

use crate::manifest::decode_text;
use crate::name;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("line {line}: {fault}")]
pub struct DotenvError {
    line: usize,
    fault: String,
}

/// The values, by the stored spelling of their names.
pub fn parse(bytes: Vec<u8>) -> Result<BTreeMap<String, String>, DotenvError> {
    let text = decode_text(bytes).map_err(|line| DotenvError { line, fault: "this is not UTF-8 text".into() })?;
    let (mut values, mut rest) = (BTreeMap::new(), text.as_str());
    loop {
        rest = rest.trim_start();
        let entry = rest;
        let error = |fault: &str| {
            let line = 1 + text[..text.len() - entry.len()].matches('\n').count();
            DotenvError { line, fault: fault.to_owned() }
        };
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        if line.is_empty() {
            return Ok(values);
        } else if line.starts_with('#') {
            rest = after;
            continue;
        }
        let (spelled, _) = line.split_once('=').ok_or_else(|| error("write NAME=VALUE"))?;
        let bare = spelled.split_once([' ', '\t']).filter(|(word, _)| *word == "export").map_or(spelled, |it| it.1);
        let name =
            name::parse_secret(bare).map_err(|_| error("a name has up to 63 letters, digits, '_', '-' and '.'"))?;
        let value;
        (value, rest) = read_value(&rest[spelled.len() + 1..]).map_err(error)?;
        if values.insert(name.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
            return Err(error(&format!("{name} has been given another value before: keep one")));
        }
    }
}

/// Also returns what follows its line.
fn read_value(text: &str) -> Result<(String, &str), &'static str> {
    let start = text.trim_start_matches(|it: char| it.is_whitespace() && it != '\n');
    let Some(quote) = start.chars().next().filter(|first| matches!(first, '"' | '\'' | '`')) else {
        let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
        let mut hashes = line.match_indices('#').map(|(at, _)| at);
        let end = hashes.find(|at| line[..*at].ends_with(char::is_whitespace)).unwrap_or(line.len());
        return Ok((line[..end].trim().to_owned(), rest));
    };
    let (mut value, mut characters) = (String::new(), start[1..].chars());
    loop {
        match characters.next().ok_or("its quote is never closed")? {
            end if end == quote => break,
            '\\' if quote == '"' => match characters.next() {
                Some('n') => value.push('\n'),
                Some('r') => value.push('\r'),
                Some('t') => value.push('\t'),
                Some(plain @ ('"' | '\\' | '$')) => value.push(plain),
                other => value.extend(['\\'].into_iter().chain(other)),
            },
            plain => value.push(plain),
        }
    }
    let (line, rest) = characters.as_str().split_once('\n').unwrap_or((characters.as_str(), ""));
    match line.trim_start().chars().next() {
        None | Some('#') => Ok((value, rest)),
        Some(_) => Err("text follows its closing quote"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_read() {
        let text = "\u{feff}# Keys\r\nexport A = one two\u{a0}# note\r\n\nB=p#ss$w=rd\nC='x\\n #'\nD=\"a\\n\\\"b\nc\" # d\n_E=\n";
        let wanted = [("_e", ""), ("a", "one two"), ("b", "p#ss$w=rd"), ("c", "x\\n #"), ("d", "a\n\"b\nc")];
        assert_eq!(parse(text.into()), Ok(wanted.map(|(name, value)| (name.into(), value.into())).into()));
    }

    #[test]
    fn a_slip_is_refused_by_its_line_without_its_text() {
        for (text, line) in [("A=1\nhunter2", 2), ("\nA='hunter2\n", 2), ("A='a'hunter2", 1), ("A=1\na=hunter2", 2)] {
            let error = parse(text.into()).unwrap_err();
            assert_eq!((error.line, error.fault.contains("hunter2")), (line, false), "{text}");
        }
    }
}
