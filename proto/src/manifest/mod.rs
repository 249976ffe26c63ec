//! The manifest, `zarpa.toml`: from a file to a checked [`Manifest`], and back.

mod app;
mod build;
mod error;
mod export;
mod policy;
mod reader;
mod route;
mod routines;
mod text;
mod workload;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::DeValue;

pub use self::error::ManifestError;
pub use self::export::export;
use self::reader::{Node, Reader, Table};
pub(crate) use self::text::decode as decode_text;
pub use self::text::{Limits, MAX_DEPTH};
use crate::name::{DEFAULT_ENVIRONMENT, RESERVED_OWNERS};
use crate::v1::{Manifest, Port, Problem};
use crate::{check, name};

const KEYS: &[&str] = &["project", "environment", "name", "apps", "routes", "ports", "environments"];
const ENVIRONMENT_KEYS: &[&str] = &["apps", "routes", "ports"];
const PORT_KEYS: &[&str] = &["listen", "app", "keep_port", "owner"];

/// The text of a manifest, and where it came from.
#[derive(PartialEq, Eq)]
pub struct Source {
    /// As the user named it.
    file: PathBuf,
    text: String,
    limits: Limits,
    /// The checkout that it is from, if that is not the reader's own.
    root: Option<PathBuf>,
}

/// The `--project` and `--environment` flags.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub project: Option<String>,
    pub environment: Option<String>,
}

/// A manifest that passed every offline check, for one environment.
pub struct Loaded {
    pub manifest: Manifest,
    /// The environments that the file has overrides for.
    pub environments: Vec<String>,
    pub places: Places,
    /// The certificates and keys that were read with it.
    pub files: BTreeSet<PathBuf>,
}

/// Where in the text each field of a manifest stands.
pub struct Places(HashMap<String, usize>);

impl Source {
    /// Reads `file`, or standard input for `-`.
    pub fn read(file: &Path, limits: Limits) -> Result<Self, ManifestError> {
        Ok(Self { file: file.into(), text: text::read(file, limits)?, limits, root: None })
    }

    /// Reads `file` of a checkout, for somebody who may read nothing outside `root`. The environment that it is
    /// loaded for takes the place of its own.
    pub fn read_within(root: &Path, file: &Path, limits: Limits) -> Result<Self, ManifestError> {
        let refuse = |message| ManifestError::whole(file, None, message);
        let (real, root) = (reader::within(root, &root.join(file)).map_err(refuse)?, Some(root.into()));
        let text =
            text::read(&real, limits).map_err(|error| ManifestError { file: file.display().to_string(), ..error })?;
        Ok(Self { file: file.into(), text, limits, root })
    }

    /// Reads the files that the manifest names too, so the result stands on its own.
    pub fn load(&self, scope: &Scope) -> Result<Loaded, ManifestError> {
        let document = text::parse(&self.text, self.limits).map_err(|finding| self.error(vec![finding]))?;
        let reader = Reader::new(self.directory(), self.root.clone());
        let (mut manifest, environments) = self.walk(&reader, &document, scope);
        let files = reader.files.take();
        let (mut findings, places, spoiled) = reader.finish();
        let places = Places(places);

        // What follows from a misread object would only repeat the first finding in other words.
        let problems = check::manifest(&mut manifest);
        let fresh = problems.iter().filter(|problem| !spoiled.contains(reader::object_of(&problem.place)));
        findings.extend(fresh.map(|problem| places.locate(problem)));
        if findings.is_empty() {
            Ok(Loaded { manifest, environments, places, files })
        } else {
            Err(self.error(findings))
        }
    }

    /// Gives file and line to the problems that a node found in this manifest.
    pub fn explain(&self, places: &Places, problems: &[Problem]) -> ManifestError {
        self.error(problems.iter().map(|problem| places.locate(problem)).collect())
    }

    fn error(&self, findings: Vec<error::Finding>) -> ManifestError {
        ManifestError::new(&self.file, &self.text, findings)
    }

    fn directory(&self) -> PathBuf {
        let directory = self.file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let whole = self.root.as_ref().map(|root| root.join(directory));
        whole.or_else(|| std::path::absolute(directory).ok()).unwrap_or_else(|| directory.into())
    }

    fn walk<'a>(
        &self,
        reader: &'a Reader,
        document: &'a Spanned<DeValue<'a>>,
        scope: &Scope,
    ) -> (Manifest, Vec<String>) {
        let top = reader.root(document).table(KEYS);
        let overrides: BTreeMap<String, Table<'_>> = top
            .get("environments")
            .map(Node::entries)
            .unwrap_or_default()
            .into_iter()
            .map(|(environment, node)| {
                node.parse_text(&environment, name::parse);
                (environment, node.table(ENVIRONMENT_KEYS))
            })
            .collect();

        let project = choose(&top, "project", scope.project.as_deref(), |_| false);
        let environment = choose(&top, "environment", scope.environment.as_deref(), |flag| {
            self.root.is_some() || overrides.contains_key(flag)
        });
        let file_name = self.file.file_name().map(|name| name.to_string_lossy().into_owned());
        let name = top.string("name").or(file_name).unwrap_or_default();
        if RESERVED_OWNERS.contains(&name.trim().to_ascii_lowercase().as_str()) {
            top.get("name").unwrap_or(top.node()).report(format!("the name {name:?} is reserved"));
        }

        // A slip in another environment's overrides is refused too, but its files may be elsewhere.
        let chosen = environment.as_deref().unwrap_or(DEFAULT_ENVIRONMENT);
        reader.rehearse(|| {
            for table in overrides.iter().filter(|(name, _)| *name != chosen).map(|(_, table)| table) {
                objects(table, None);
            }
            if overrides.get(chosen).is_some_and(|table| table.get("routes").or(table.get("ports")).is_some()) {
                objects(&top, None);
            }
        });
        let lists = objects(&top, overrides.get(chosen));
        let manifest = Manifest {
            project: project.unwrap_or_default(),
            environment: environment.unwrap_or_default(),
            name,
            ..lists
        };
        (manifest, overrides.into_keys().collect())
    }
}

/// The value of `key` or of its flag, which may differ only where `allowed` says so.
fn choose(top: &Table<'_>, key: &str, flag: Option<&str>, allowed: impl Fn(&str) -> bool) -> Option<String> {
    let fold = |text: &str| text.trim().to_ascii_lowercase();
    let (written, flag) = (top.string(key).as_deref().map(fold), flag.map(fold));
    if let (Some(node), Some(written), Some(flag)) = (top.get(key), &written, &flag)
        && written != flag
        && !allowed(flag)
    {
        node.report(format!("--{key} {flag} contradicts the manifest's {key}, {written:?}: drop one of them"));
    }
    flag.or(written)
}

/// The objects of `base`. An override changes an app key by key, and replaces the routes and the ports.
fn objects<'a>(base: &Table<'a>, overrides: Option<&Table<'a>>) -> Manifest {
    let declared = |table: &Table<'a>| table.get("apps").map(Node::entries).unwrap_or_default();
    let mut changes: BTreeMap<_, _> = overrides.map(declared).unwrap_or_default().into_iter().collect();
    let mut layers: Vec<_> = declared(base)
        .into_iter()
        .map(|(name, node)| {
            let change = changes.remove(&name);
            (name, node, change)
        })
        .collect();
    layers.extend(changes.into_iter().map(|(name, node)| (name, node, None)));

    let (app_keys, route_keys) = (policy::with_keys(app::KEYS), policy::with_keys(route::KEYS));
    let apps = layers.into_iter().enumerate().map(|(index, (name, node, change))| {
        let table = |node: Node<'a>| node.at(format!("apps[{index}]")).table(&app_keys);
        let mut merged = table(node);
        if let Some(change) = change {
            let change = table(change);
            // An environment may run an image where the others build one, and the other way round.
            if change.get("image").or(change.get("build")).is_some() {
                merged.remove(&["image", "build"]);
            }
            merged.overlay(change);
        }
        app::read(name, &merged)
    });
    let list = |key| {
        overrides
            .and_then(|table| table.get(key))
            .or(base.get(key))
            .map(Node::items)
            .unwrap_or_default()
            .into_iter()
            .enumerate()
    };
    let ports = list("ports").map(|(index, node)| port(&node.at(format!("ports[{index}]")).table(PORT_KEYS)));
    let mut certificates = route::Certificates::default();
    let routes = list("routes")
        .map(|(index, node)| route::read(&node.at(format!("routes[{index}]")).table(&route_keys), &mut certificates));
    Manifest { apps: apps.collect(), routes: routes.collect(), ports: ports.collect(), ..Manifest::default() }
}

fn port(table: &Table<'_>) -> Port {
    Port {
        owner: table.or_default("owner", Node::string),
        listen: table.or_default("listen", Node::scalar),
        app: table.or_default("app", Node::string),
        keep_port: table.or_default("keep_port", Node::boolean),
        ..Port::default()
    }
}

impl Loaded {
    /// The apps that it names but that neither it nor `assumed` declares.
    pub fn undeclared_apps(&self, assumed: &[String]) -> Vec<Problem> {
        let declared: HashSet<_> =
            self.manifest.apps.iter().map(|app| &app.name).chain(assumed).map(String::as_str).collect();
        let hint = "declare it under [apps], or pass --assume-app if another manifest does";
        check::missing_apps(
            &self.manifest,
            |app| declared.contains(app.as_str().rsplit('/').next().unwrap_or_default()),
            hint,
        )
    }
}

impl Places {
    /// A field that the file leaves out is reported at the nearest thing around it.
    fn locate(&self, problem: &Problem) -> error::Finding {
        let around = std::iter::successors(Some(problem.place.as_str()), |place| {
            place.rfind(['.', '[']).map(|end| &place[..end])
        });
        let offset = around.filter_map(|place| self.0.get(place)).next().copied();
        error::Finding { offset, message: problem.message.clone() }
    }
}

#[cfg(test)]
mod tests;
