//! The names of container images: `[REGISTRY/]NAME[:TAG][@DIGEST]`, or an engine's `sha256:ID`.

const MAX_REFERENCE: usize = 512;
const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not an image: write it as in shop/api:1.4, with its name in lower case")]
pub struct ImageError(String);

/// It becomes part of URLs, so nothing else gets through.
pub fn parse(text: &str) -> Result<String, ImageError> {
    let text = text.trim();
    let (tagged, digest) = text.split_once('@').map_or((text, None), |(tagged, digest)| (tagged, Some(digest)));
    let name = repository(tagged);
    let is_word = |word: &str, also: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c))
    };
    let path = name.strip_prefix(registry(name)).and_then(|rest| rest.strip_prefix('/')).unwrap_or(name);
    let is_valid = text.len() <= MAX_REFERENCE
        && is_word(registry(name), ".-:")
        && path.split('/').all(|part| is_word(part, "._-") && part == part.to_ascii_lowercase())
        && tagged[name.len()..].strip_prefix(':').is_none_or(|tag| is_word(tag, "._-"))
        && digest.is_none_or(|digest| digest.contains(':') && is_word(digest, ":"));
    if is_valid { Ok(text.to_owned()) } else { Err(ImageError(text.chars().take(MAX_REFERENCE).collect())) }
}

/// Without its tag and digest.
pub fn repository(reference: &str) -> &str {
    let tagged = reference.split('@').next().unwrap_or_default();
    tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(name, _)| name)
}

/// The host that it is pulled from.
pub fn registry(reference: &str) -> &str {
    let first = reference.split_once('/').map(|(first, _)| first);
    first.filter(|host| host.contains(['.', ':']) || *host == "localhost").unwrap_or(DOCKER_HUB)
}

/// Whether it names an image of one engine, which can't be pulled.
pub fn is_id(reference: &str) -> bool {
    reference.starts_with("sha256:")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_told_from_a_tag_and_nothing_odd_gets_through() {
        for (text, host, name) in [
            ("nginx", "docker.io", "nginx"),
            ("shop/api:V1.4", "docker.io", "shop/api"),
            ("localhost:5000/api", "localhost:5000", "localhost:5000/api"),
            ("r.example/a/b:1@sha256:ab", "r.example", "r.example/a/b"),
        ] {
            assert_eq!((parse(text).as_deref(), registry(text), repository(text)), (Ok(text), host, name));
        }
        for bad in ["", "Shop/api", "a b", "a/../b", "a?x=1", "a:", "a@b", "/a", "a//b", "-a", "https://r.example/a"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
