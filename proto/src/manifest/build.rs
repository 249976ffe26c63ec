//! Reads an app's `build`: a directory, the URL of a repository, or a table.

use super::reader::Node;
use crate::v1::Build;

const KEYS: &[&str] = &["context", "dockerfile", "target", "args", "git", "ref", "source"];

pub(super) fn read(node: &Node<'_>) -> Build {
    let mut build = match node.value().as_str().map(str::trim) {
        Some(url) if is_url(url) => Build { git: url.to_owned(), ..Build::default() },
        Some(directory) => Build { context: directory.to_owned(), ..Build::default() },
        None => from_table(node),
    };
    // As Docker writes it: `URL#REF:DIRECTORY`.
    if let Some((git, fragment)) = build.git.clone().split_once('#').filter(|_| build.r#ref.is_empty()) {
        let (name, context) =
            fragment.split_once(':').map_or((fragment, build.context.clone()), |it| (it.0, it.1.into()));
        (build.git, build.r#ref, build.context) = (git.to_owned(), name.to_owned(), context);
    }
    if !build.git.is_empty() && !is_url(&build.git) {
        build.git = node.path(&build.git).unwrap_or_default().display().to_string();
    } else if build.is_local()
        && let Some(directory) = node.readable(&build.context)
    {
        let dockerfile = Some(build.dockerfile.trim()).filter(|it| !it.is_empty()).unwrap_or(Build::DOCKERFILE);
        // A path that leads outside is refused as such, whatever is there.
        if crate::check::inner_path(dockerfile).is_ok() && directory.join(dockerfile).symlink_metadata().is_err() {
            node.report(format!("there is no {dockerfile:?} to build in {:?}", build.context));
        }
        build.context = directory.display().to_string();
    }
    build
}

fn is_url(text: &str) -> bool {
    text.contains("://") || text.trim().starts_with("git@")
}

fn from_table(node: &Node<'_>) -> Build {
    let table = node.table(KEYS);
    let [context, dockerfile, target, git, r#ref, source] =
        ["context", "dockerfile", "target", "git", "ref", "source"].map(|key| table.or_default(key, Node::string));
    let args = table.get("args").map(Node::entries_as_spelled).unwrap_or_default();
    let args = args.into_iter().filter_map(|(name, node)| Some((name, node.scalar()?))).collect();
    Build { context, dockerfile, target, git, r#ref, source, args, unfenced: false }
}
