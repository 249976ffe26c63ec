//! What is read from files.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;
use zarpa_proto::dotenv;
use zarpa_proto::manifest::{self, Limits, Scope, Source};

static ROOT: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// An empty directory.
fn scratch() -> PathBuf {
    let directory = ROOT.path().canonicalize().unwrap().join("scratch");
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir(&directory).map(|()| directory).unwrap()
}

/// An error can be shown, and what is valid can be exported and read again unchanged.
pub(crate) fn manifest(input: &[u8]) {
    let root = scratch();
    let load = |text: &[u8]| {
        fs::write(root.join("zarpa.toml"), text).unwrap();
        let loaded = Source::read_within(&root, Path::new("zarpa.toml"), Limits::default());
        loaded.and_then(|it| it.load(&Scope::default())).map(|it| it.manifest).map_err(|error| error.to_string())
    };
    if let Ok(first) = load(input) {
        let exported = manifest::export(&first);
        assert_eq!(load(exported.as_bytes()).map(|it| manifest::export(&it)).as_ref(), Ok(&exported));
    }
    let _ = dotenv::parse(input.to_vec());
}

/// An archive is unpacked whole or not at all, and nothing is written beside it.
pub(crate) fn archive(input: &[u8]) {
    // The fuzzer would seldom get a header's checksum right.
    let mut mended = input.to_vec();
    for header in mended.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..156].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
    for any_links in [false, true] {
        let root = scratch();
        let (folder, volume) = (root.join("volumes"), root.join("volumes/data"));
        fs::create_dir(&folder).unwrap();
        let is_whole = zarpa_agent::fuzz_unpack(&mended[..], volume.clone(), any_links).is_ok();
        let list = |path: &Path| fs::read_dir(path).unwrap().map(|it| it.unwrap().path()).collect::<Vec<_>>();
        assert_eq!((list(&root), list(&folder)), (vec![folder], Vec::from_iter(is_whole.then_some(volume))));
    }
}

pub(crate) fn snapshot(input: &[u8]) {
    zarpa_control::fuzz_files(&scratch(), input);
}
