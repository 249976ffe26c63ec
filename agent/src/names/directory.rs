//! The address of each app. It follows from the app's name, so it is the same on every node and after a restart.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use zarpa_proto::certificate::sha256;
use zarpa_proto::key::Key;

/// Reserved and routed nowhere, so these hide no real host.
pub(super) const ADDRESSES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 0), 5);

#[derive(Clone)]
pub(crate) struct Environment {
    pub(crate) project: String,
    pub(crate) name: String,
}

#[derive(Default)]
pub(super) struct Directory {
    addresses: HashMap<Key, Ipv4Addr>,
    apps: HashMap<Ipv4Addr, Key>,
}

impl Environment {
    fn app(&self, name: &str) -> Key {
        Key::app(&self.project, &self.name, name)
    }
}

impl Directory {
    /// Of two apps with the same hash, the later gets the next address that is free.
    pub(super) fn add(&mut self, app: Key) {
        let [a, b, c, d, ..] = sha256(app.as_str().as_bytes());
        let hash = u32::from_be_bytes([a, b, c, d]);
        let nth = |step| ADDRESSES.network() | (Ipv4Addr::from(hash.wrapping_add(step)) & ADDRESSES.hostmask());
        if !self.addresses.contains_key(&app)
            && let Some(address) = (0..).map(nth).find(|address| !self.apps.contains_key(address))
        {
            self.apps.insert(address, app.clone());
            self.addresses.insert(app, address);
        }
    }

    pub(super) fn remove(&mut self, app: &str) {
        self.addresses.remove(app).and_then(|address| self.apps.remove(&address));
    }

    /// `labels` are those of a name in lower case, as a container of `asker` has asked for it.
    pub(super) fn resolve(&self, asker: &Environment, labels: &[&str]) -> Option<Ipv4Addr> {
        let app = match *labels {
            [app, "internal"] => app,
            [app, environment, project, "internal"] if project == asker.project && environment == asker.name => app,
            _ => return None,
        };
        self.addresses.get(&asker.app(app)).copied()
    }

    pub(super) fn app_at(&self, caller: &Environment, address: Ipv4Addr) -> Option<Key> {
        self.apps.get(&address).filter(|app| app.as_str().starts_with(caller.app("").as_str())).cloned()
    }
}
