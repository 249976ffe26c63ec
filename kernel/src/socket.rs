//! What no crate does safely with a socket.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{c_int, sock_filter};
use tokio::io::unix::AsyncFd;

/// Has the runtime tell when it is ready. It may be any descriptor that can be polled.
pub fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned, and no caller replaces it.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

pub fn set<T>(socket: &impl AsRawFd, level: c_int, option: c_int, value: &T) -> io::Result<()> {
    let (pointer, size) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `size` bytes of `value`, and checks any pointer in them itself.
    let failed = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, size) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Lets large datagrams be fragmented again, as they are by default.
pub fn allow_fragments(socket: &impl AsRawFd) {
    use libc::{IPPROTO_IP, IPPROTO_IPV6};
    let options = [
        (IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_WANT),
        (IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_WANT),
        (IPPROTO_IPV6, libc::IPV6_DONTFRAG, 0),
    ];
    // An IPv4 socket refuses those of IPv6.
    options.into_iter().for_each(|(level, option, value)| drop(set(socket, level, option, &value)));
}

/// Has the kernel give each datagram to the one of a port's sockets whose place, in the order of binding, `program` returns.
pub fn sort_by(socket: &impl AsRawFd, program: &[sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    set(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

/// By the first byte of a QUIC packet's connection id, whose place depends on the header's form.
pub fn sort_by_connection_id(socket: &impl AsRawFd, sockets: u32) -> io::Result<()> {
    use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JA, BPF_JMP, BPF_JSET, BPF_LD, BPF_MOD, BPF_RET};
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |at| step(BPF_LD | BPF_B | BPF_ABS, at);
    let skip_if_long = sock_filter { jt: 2, ..step(BPF_JMP | BPF_JSET, 0x80) };
    let (skip, pick) = (step(BPF_JMP | BPF_JA, 1), step(BPF_ALU | BPF_MOD, sockets));
    sort_by(socket, &[load(0), skip_if_long, load(1), skip, load(6), pick, step(BPF_RET | BPF_A, 0)])
}
