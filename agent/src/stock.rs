//! What this node holds for the cluster: sources, built images and the data of volumes. Only the leader has any of it removed.

use std::fs::{self, DirBuilder};
use std::io::{self, Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use zarpa_kernel::files;
use zarpa_proto::archive;
use zarpa_proto::source::{Digesting, MAX_SIZE};
use zarpa_proto::v1::{Item, Sort};

use crate::docker::built;
use crate::{Config, Shared, chores};

const SOURCES: &str = "sources";
pub(crate) const VOLUMES: &str = "volumes";
/// Starts the name of whatever is not whole yet.
pub(crate) const DRAFT: &str = "draft-";

/// An id becomes part of a path or a tag.
pub(crate) fn check_id(id: &str) -> io::Result<&str> {
    let is_valid = (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then_some(id).ok_or_else(|| io::Error::other("its id is not valid"))
}

/// Made if need be, and closed to other users.
pub(crate) fn folder(config: &Config, name: &str) -> io::Result<PathBuf> {
    let folder = std::path::absolute(config.directory.join(name))?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).map(|()| folder)
}

pub(crate) fn sources(config: &Config) -> io::Result<PathBuf> {
    folder(config, SOURCES)
}

pub(crate) fn ensure_room(directory: &Path, size: u64) -> io::Result<()> {
    files::has_room(directory, size.min(u64::MAX / 2))
        .then_some(())
        .ok_or_else(|| io::Error::other("the node's disk is full"))
}

fn names(config: &Config, folder: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(config.directory.join(folder)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Those that a crash has left.
pub(crate) fn clear_drafts(config: &Config) {
    let drafts = |folder| names(config, folder).filter(|name| name.starts_with(DRAFT)).map(move |name| (folder, name));
    for (folder, name) in drafts(SOURCES).chain(drafts(VOLUMES)) {
        let path = config.directory.join(folder).join(name);
        std::thread::spawn(move || fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)));
    }
}

/// Returns its digest.
pub(crate) fn receive_source(config: &Config, id: &str, mut input: impl Read) -> io::Result<String> {
    let folder = sources(config)?;
    ensure_room(&folder, MAX_SIZE / 8)?;
    let mut file = Digesting::new(tempfile::Builder::new().prefix(DRAFT).tempfile_in(&folder)?);
    io::copy(&mut input, &mut file)?;
    let (digest, mut file) = (file.digest(), file.inner);
    file.rewind()?;
    archive::read(io::BufReader::new(&file), false, |_, _| Ok(()))?;
    file.as_file().sync_all()?;
    file.persist(folder.join(check_id(id)?))?;
    Ok(digest)
}

/// The images of an engine that does not answer are left out.
pub(crate) async fn take(shared: &Shared) -> Vec<Item> {
    let held = |folder, sort| names(&shared.config, folder).map(move |id| (sort, id));
    let images = built::list(shared).await.unwrap_or_default().into_iter().map(|id| (Sort::Image, id));
    let all = held(SOURCES, Sort::Source).chain(held(VOLUMES, Sort::Volume)).chain(images);
    all.filter(|(_, id)| check_id(id).is_ok()).map(|(sort, id)| Item::new(sort, &id)).collect()
}

pub(crate) async fn discard(shared: &Shared, item: &Item) -> Result<(), String> {
    let (id, directory) = (check_id(&item.id).map_err(|error| error.to_string())?, &shared.config.directory);
    let removed = match item.sort() {
        Sort::Image => return built::remove(shared, id).await.map_err(|failure| failure.detail),
        Sort::Source => fs::remove_file(directory.join(SOURCES).join(id)),
        // Renamed first, so that half of it is never taken for the whole.
        Sort::Volume => {
            let [whole, doomed] = ["", DRAFT].map(|start| directory.join(VOLUMES).join(format!("{start}{id}")));
            chores::blocking(move || fs::rename(whole, &doomed).and_then(|()| fs::remove_dir_all(doomed))).await
        }
    };
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error.to_string()) })
}
