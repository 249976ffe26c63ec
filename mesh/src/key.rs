//! This node's WireGuard key. It is made here, and only its public half leaves.

use std::io;
use std::path::Path;

use boringtun::x25519::StaticSecret;

const FILE: &str = "mesh.key";

pub(crate) fn exists(directory: &Path) -> bool {
    directory.join(FILE).exists()
}

/// A key that is lost or damaged is replaced, and the cluster learns the new one.
pub(crate) fn load_or_make(directory: &Path) -> io::Result<StaticSecret> {
    let path = directory.join(FILE);
    match std::fs::read(&path).map(<[u8; 32]>::try_from) {
        Ok(Ok(key)) => return Ok(key.into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut key = [0; 32];
    aws_lc_rs::rand::fill(&mut key).map_err(io::Error::other)?;
    zarpa_kernel::files::write_whole(&path, &key)?;
    Ok(key.into())
}
