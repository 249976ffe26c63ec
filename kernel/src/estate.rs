//! Descriptors that pass from a node's process to its successor, by name.
//!
//! The two may be of any versions, so a name and the order of its descriptors never change.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;

/// Clones share their content.
#[derive(Clone, Debug, Default)]
pub struct Estate(Arc<Mutex<BTreeMap<String, Vec<OwnedFd>>>>);

impl Estate {
    /// After any that the name has already.
    pub fn put(&self, name: &str, descriptors: impl IntoIterator<Item = OwnedFd>) {
        self.0.lock().entry(name.to_owned()).or_default().extend(descriptors);
    }

    pub fn put_copies(&self, name: &str, descriptors: impl IntoIterator<Item = impl AsFd>) -> io::Result<()> {
        let copies =
            descriptors.into_iter().map(|it| it.as_fd().try_clone_to_owned()).collect::<io::Result<Vec<_>>>()?;
        self.put(name, copies);
        Ok(())
    }

    /// Empty if there is no such name.
    pub fn take<T: From<OwnedFd>>(&self, name: &str) -> Vec<T> {
        self.0.lock().remove(name).into_iter().flatten().map(T::from).collect()
    }

    /// Those whose names start with `prefix`, each with the rest of its name.
    pub fn take_all(&self, prefix: &str) -> Vec<(String, Vec<OwnedFd>)> {
        let mut all = self.0.lock();
        let taken = all.extract_if(.., |name, _| name.starts_with(prefix));
        taken.map(|(name, descriptors)| (name[prefix.len()..].to_owned(), descriptors)).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    pub fn copies_of(&self, name: &str) -> io::Result<Vec<OwnedFd>> {
        self.0.lock().get(name).into_iter().flatten().map(OwnedFd::try_clone).collect()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
