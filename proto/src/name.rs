//! Names of projects, environments, apps and nodes, and the owners of objects.

pub const DEFAULT_PROJECT: &str = "default";
pub const DEFAULT_ENVIRONMENT: &str = "production";

/// The owner of what `zctl routes add` makes.
pub const ROUTES_ADD: &str = "routes add";
pub const DOMAINS_ADD: &str = "domains add";
/// The owner of the routes that give each app a name under the cluster domain.
pub const CLUSTER_DOMAIN: &str = "cluster domain";
/// The owner of what the labels of containers ask for.
pub const LABELS: &str = "container labels";
/// No manifest has one of these names.
pub const RESERVED_OWNERS: [&str; 4] = [ROUTES_ADD, DOMAINS_ADD, CLUSTER_DOMAIN, LABELS];

/// One DNS label, so that a name can be part of a host name.
pub const MAX_NAME: usize = 63;
const MAX_OWNER: usize = 255;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum NameError {
    #[error("a name can't be empty")]
    Empty,
    #[error("the name is longer than {0} characters")]
    TooLong(usize),
    #[error("{0:?} is not a valid name: use letters, digits, '-' and '_', starting with a letter or digit")]
    Characters(String),
    #[error("{0:?} holds a control character")]
    Control(String),
    #[error("a repository is named as in acme/shop")]
    Repository,
}

/// The stored spelling of a name: trimmed and in lower case.
pub fn parse(text: &str) -> Result<String, NameError> {
    parse_with(text, |c| matches!(c, '-' | '_'))
}

/// Like [`parse`], with dots allowed, since a node is named after its host by default.
pub fn parse_node(text: &str) -> Result<String, NameError> {
    parse_with(text, |c| matches!(c, '-' | '_' | '.'))
}

/// Likewise, so that an e-mail address will do.
pub fn parse_user(text: &str) -> Result<String, NameError> {
    parse_with(text, |c| matches!(c, '-' | '_' | '.' | '@' | '+'))
}

/// Likewise, so that the name of a variable will do.
pub fn parse_secret(text: &str) -> Result<String, NameError> {
    let rest = text.trim().trim_start_matches('_');
    let name = "_".repeat(text.trim().len() - rest.len()) + &parse_node(rest)?;
    if name.len() > MAX_NAME { Err(NameError::TooLong(MAX_NAME)) } else { Ok(name) }
}

/// One on GitHub, as `OWNER/NAME` in lower case. Its URL will do.
pub fn parse_repository(text: &str) -> Result<String, NameError> {
    let name = text.trim().to_ascii_lowercase();
    let name = name.trim_start_matches("https://github.com/").trim_end_matches('/').trim_end_matches(".git");
    let is_word = |word: &str| {
        word.len() <= 100
            && !word.trim_matches('.').is_empty()
            && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it))
    };
    let is_valid = name.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name));
    is_valid.then(|| name.to_owned()).ok_or(NameError::Repository)
}

fn parse_with(text: &str, also: impl Fn(char) -> bool) -> Result<String, NameError> {
    let name = text.trim().to_ascii_lowercase();
    let first = name.chars().next().ok_or(NameError::Empty)?;
    if name.len() > MAX_NAME {
        return Err(NameError::TooLong(MAX_NAME));
    }
    if !first.is_ascii_alphanumeric() || !name.chars().all(|c| c.is_ascii_alphanumeric() || also(c)) {
        return Err(NameError::Characters(text.to_owned()));
    }
    Ok(name)
}

/// An owner is a manifest's name, which is a file name by default, so nearly any text will do.
pub fn parse_owner(text: &str) -> Result<String, NameError> {
    let owner = text.trim().to_lowercase();
    if owner.is_empty() {
        Err(NameError::Empty)
    } else if owner.len() > MAX_OWNER {
        Err(NameError::TooLong(MAX_OWNER))
    } else if owner.contains(char::is_control) {
        Err(NameError::Control(text.to_owned()))
    } else {
        Ok(owner)
    }
}

/// The candidate that `word` is most likely a slip for, if any is close.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(word, candidate), candidate))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
