//! Typed access to a TOML document that goes on after a mistake, so that one run finds them all.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::DeValue;

use super::error::Finding;
use crate::{name, units};

pub(super) struct Reader {
    directory: PathBuf,
    /// No file outside it is read.
    root: Option<PathBuf>,
    rehearsing: Cell<bool>,
    findings: RefCell<Vec<Finding>>,
    places: RefCell<HashMap<String, usize>>,
    /// The places of the objects that have a finding.
    spoiled: RefCell<HashSet<String>>,
    /// Those whose content is part of the manifest.
    pub(super) files: RefCell<BTreeSet<PathBuf>>,
}

/// A value, with its key and with the place that it takes in the resulting manifest.
#[derive(Clone)]
pub(super) struct Node<'a> {
    reader: &'a Reader,
    value: &'a Spanned<DeValue<'a>>,
    key: &'a str,
    offset: usize,
    place: String,
}

/// A table with a fixed set of keys.
pub(super) struct Table<'a> {
    node: Node<'a>,
    fields: Vec<(&'static str, Node<'a>)>,
}

/// `routes[3]`, for `routes[3].host`.
pub(super) fn object_of(place: &str) -> &str {
    place.split('.').next().unwrap_or(place)
}

/// Where `path` really is. What is outside `root` is refused in the same words as what is missing.
pub(super) fn within(root: &Path, path: &Path) -> Result<PathBuf, String> {
    let real = path.canonicalize().ok().filter(|real| real.starts_with(root));
    real.ok_or_else(|| format!("the repository has no {}", path.strip_prefix(root).unwrap_or(path).display()))
}

impl Reader {
    pub(super) fn new(directory: PathBuf, root: Option<PathBuf>) -> Self {
        Self {
            directory,
            root,
            rehearsing: Cell::new(false),
            findings: RefCell::default(),
            places: RefCell::default(),
            spoiled: RefCell::default(),
            files: RefCell::default(),
        }
    }

    pub(super) fn root<'a>(&'a self, value: &'a Spanned<DeValue<'a>>) -> Node<'a> {
        Node { reader: self, value, key: "the manifest", offset: 0, place: String::new() }
    }

    /// Runs `read` for its findings alone: it opens no file and takes no place.
    pub(super) fn rehearse(&self, read: impl FnOnce()) {
        self.rehearsing.set(true);
        read();
        self.rehearsing.set(false);
    }

    pub(super) fn finish(self) -> (Vec<Finding>, HashMap<String, usize>, HashSet<String>) {
        (self.findings.into_inner(), self.places.into_inner(), self.spoiled.into_inner())
    }
}

impl<'a> Node<'a> {
    pub(super) fn report(&self, message: impl Display) {
        self.reader.findings.borrow_mut().push(Finding { offset: Some(self.offset), message: message.to_string() });
        if !self.reader.rehearsing.get() {
            self.reader.spoiled.borrow_mut().insert(object_of(&self.place).to_owned());
        }
    }

    /// The same value, as the one at `place`.
    pub(super) fn at(self, place: String) -> Self {
        if !self.reader.rehearsing.get() {
            self.reader.places.borrow_mut().insert(place.clone(), self.offset);
        }
        Self { place, ..self }
    }

    pub(super) fn value(&self) -> &'a DeValue<'a> {
        self.value.get_ref()
    }

    pub(super) fn expected<T>(&self, what: &str) -> Option<T> {
        let found = self.value().type_str();
        let article = if found.starts_with(['a', 'i']) { "an" } else { "a" };
        self.report(format!("`{}` must be {what}, not {article} {found}", self.key.escape_debug()));
        None
    }

    /// `text` as a path that counts from the manifest; `None` while files are not to be read.
    pub(super) fn path(&self, text: &str) -> Option<PathBuf> {
        (!self.reader.rehearsing.get()).then(|| self.reader.directory.join(text.trim()).components().collect())
    }

    /// Likewise, of something that is going to be read.
    pub(super) fn readable(&self, text: &str) -> Option<PathBuf> {
        let path = self.path(text)?;
        let Some(root) = &self.reader.root else { return Some(path) };
        within(root, &path).inspect_err(|error| self.report(error)).ok()
    }

    /// The path of a file that is about to be read.
    pub(super) fn file(&self, text: &str) -> Option<PathBuf> {
        self.readable(text).inspect(|path| self.reader.files.borrow_mut().extend([path.clone()]))
    }

    /// The entries of a table of named things, each at a place of its own.
    pub(super) fn named(&self) -> impl Iterator<Item = (String, Node<'a>)> {
        self.entries().into_iter().map(|(name, node)| (name.clone(), node.at(format!("{}.{name}", self.place))))
    }

    pub(super) fn string(&self) -> Option<String> {
        self.value().as_str().map(str::to_owned).or_else(|| self.expected("a string in quotes"))
    }

    /// A string, or a number or a truth value as text.
    pub(super) fn scalar(&self) -> Option<String> {
        match self.value() {
            DeValue::Integer(integer) => Some(integer.to_string()),
            DeValue::Float(float) => Some(float.to_string()),
            DeValue::Boolean(truth) => Some(truth.to_string()),
            _ => self.string(),
        }
    }

    pub(super) fn parse_text<T, E: Display>(&self, text: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        parse(text).inspect_err(|error| self.report(error)).ok()
    }

    /// One of a few words, which `choices` lists for the message.
    pub(super) fn word<T>(&self, parse: impl FnOnce(&str) -> Option<T>, choices: &str) -> Option<T> {
        self.parse_text(&self.string()?, |word| {
            parse(word).ok_or_else(|| format!("`{}` can't be {word:?}: use {choices}", self.key))
        })
    }

    pub(super) fn boolean(&self) -> Option<bool> {
        let quoted = self.value().as_str().and_then(|text| text.trim().to_ascii_lowercase().parse().ok());
        self.value().as_bool().or(quoted).or_else(|| self.expected("true or false"))
    }

    pub(super) fn number(&self) -> Option<u32> {
        let number = match self.value() {
            DeValue::Integer(integer) => u32::from_str_radix(integer.as_str(), integer.radix()),
            DeValue::String(text) => text.trim().parse(),
            _ => return self.expected("a whole number"),
        };
        number
            .inspect_err(|_| self.report(format!("`{}` must be a whole number, 0 or more", self.key.escape_debug())))
            .ok()
    }

    pub(super) fn milliseconds(&self) -> Option<u64> {
        let text = self.value().as_str().or_else(|| self.expected("a duration with its unit, such as \"5s\""))?;
        self.parse_text(text, units::parse_duration).map(|duration| duration.as_millis() as u64)
    }

    /// The items of an array. A lone value is a list of one.
    pub(super) fn items(&self) -> Vec<Node<'a>> {
        let Some(array) = self.value().as_array() else { return vec![self.clone()] };
        let item = |(index, value): (usize, &'a Spanned<DeValue<'a>>)| {
            Self { value, offset: value.span().start, ..self.clone() }.at(format!("{}[{index}]", self.place))
        };
        array.iter().enumerate().map(item).collect()
    }

    /// The entries of a table, by their keys in lower case.
    pub(super) fn entries(&self) -> Vec<(String, Node<'a>)> {
        self.entries_by(str::to_lowercase)
    }

    pub(super) fn entries_as_spelled(&self) -> Vec<(String, Node<'a>)> {
        self.entries_by(str::to_owned)
    }

    fn entries_by(&self, fold: fn(&str) -> String) -> Vec<(String, Node<'a>)> {
        let Some(table) = self.value().as_table().or_else(|| self.expected("a table")) else { return Vec::new() };
        let mut seen = HashSet::new();
        let mut entries = Vec::new();
        for (key, value) in table {
            let node = Self { value, key: key.get_ref(), offset: key.span().start, ..self.clone() };
            let folded = fold(node.key.trim());
            if seen.insert(folded.clone()) {
                entries.push((folded, node));
            } else {
                node.report(format!("{folded:?} is given twice, in different spellings: keep one"));
            }
        }
        entries
    }

    pub(super) fn table(&self, keys: &[&'static str]) -> Table<'a> {
        let mut table = Table { node: self.clone(), fields: Vec::new() };
        for (key, node) in self.entries() {
            let key = key.replace('-', "_");
            match keys.iter().find(|known| **known == key) {
                Some(known) if table.get(known).is_some() => node.report(format!("`{known}` is given twice: keep one")),
                Some(known) => {
                    let place = if self.place.is_empty() { key } else { format!("{}.{key}", self.place) };
                    table.fields.push((known, node.at(place)));
                }
                None => node.report(match name::nearest(&key, keys.iter().copied()) {
                    Some(near) => format!("unknown key `{}`: did you mean `{near}`?", node.key.escape_debug()),
                    None => format!("unknown key `{}`: the keys here are {}", node.key.escape_debug(), keys.join(", ")),
                }),
            }
        }
        table
    }
}

impl<'a> Table<'a> {
    pub(super) fn node(&self) -> &Node<'a> {
        &self.node
    }

    pub(super) fn get(&self, key: &str) -> Option<&Node<'a>> {
        self.fields.iter().find(|(known, _)| *known == key).map(|(_, node)| node)
    }

    pub(super) fn string(&self, key: &str) -> Option<String> {
        self.get(key)?.string()
    }

    /// The value of `key`, or the type's default where it is absent or wrong.
    pub(super) fn or_default<T: Default>(&self, key: &str, read: impl FnOnce(&Node<'a>) -> Option<T>) -> T {
        self.get(key).and_then(read).unwrap_or_default()
    }

    pub(super) fn remove(&mut self, keys: &[&str]) {
        self.fields.retain(|(key, _)| !keys.contains(key));
    }

    pub(super) fn overlay(&mut self, other: Self) {
        self.fields.retain(|(key, _)| other.get(key).is_none());
        self.fields.extend(other.fields);
    }
}
