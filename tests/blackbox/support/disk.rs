//! A disk that a test can fill.

use std::path::PathBuf;
use std::process::Command;

/// Unmounted when dropped.
pub(crate) struct SmallDisk(pub(crate) PathBuf);

impl SmallDisk {
    pub(crate) const SIZE: usize = 32 << 20;

    pub(crate) fn mount(path: PathBuf) -> Self {
        std::fs::create_dir(&path).unwrap();
        let size = format!("size={}", Self::SIZE);
        assert!(
            Command::new("mount").args(["-t", "tmpfs", "-o", &size, "tmpfs"]).arg(&path).status().unwrap().success()
        );
        Self(path)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
