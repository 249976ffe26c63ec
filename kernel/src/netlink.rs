//! Requests to the kernel over netlink.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

/// The flags of a request that is to be acknowledged, and of one that also makes something, or adds to it.
pub(crate) const ACKNOWLEDGED: u16 = 0x5;
pub(crate) const CREATE: u16 = ACKNOWLEDGED | 0xc00;

/// Sends `messages`, of which this many are to be acknowledged. Without a `protocol` they are about routing.
pub(crate) fn ask(protocol: Option<Protocol>, messages: &[u8], acknowledged: usize) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    send(&socket, messages, SendFlags::empty())?;
    // The kernel has answered each by the time that `send` returns.
    for _ in 0..acknowledged {
        let mut answer = [0; 20];
        recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
        let [.., a, b, c, d] = answer;
        if let error @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
            return Err(io::Error::from_raw_os_error(-error));
        }
    }
    Ok(socket)
}

pub(crate) fn message(kind: u16, flags: u16, body: Vec<u8>) -> Vec<u8> {
    let length = 16 + body.len() as u32;
    length
        .to_ne_bytes()
        .into_iter()
        .chain(kind.to_ne_bytes())
        .chain(flags.to_ne_bytes())
        .chain([0; 8])
        .chain(body)
        .collect()
}

pub(crate) fn attribute(kind: u16, content: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + content.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), content].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
