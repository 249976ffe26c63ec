//! The links whose handshakes are under way. Anybody can begin one, so no one sender may fill it.

use std::net::IpAddr;

use parking_lot::Mutex;

use crate::handshake::sender;

const MAX_IN_ALL: usize = 1024;
const MAX_OF_ONE_SENDER: usize = 16;

#[derive(Default)]
pub(super) struct Lobby(Mutex<Vec<IpAddr>>);

pub(super) struct Place<'a>(&'a Lobby, IpAddr);

impl Lobby {
    pub(super) fn enter(&self, from: IpAddr) -> Option<Place<'_>> {
        let (from, mut inside) = (sender(from), self.0.lock());
        let has_room = inside.len() < MAX_IN_ALL && inside.iter().filter(|it| **it == from).count() < MAX_OF_ONE_SENDER;
        has_room.then(|| Place(self, *inside.push_mut(from)))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut inside = self.0.0.lock();
        inside.iter().position(|it| *it == self.1).map(|index| inside.swap_remove(index));
    }
}
