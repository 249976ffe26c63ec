//! The socket between a node's process and its successor, whose standard input it is.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use prost::Message;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use zarpa_kernel::estate::Estate;
use zarpa_kernel::socket::watch;
use zarpa_proto::v1::Handover;
use zarpa_proto::v1::handover::Word;

/// In one message. The kernel takes 253.
const MAX_DESCRIPTORS: usize = 128;
const MAX_MESSAGE: usize = 4096;

pub(super) struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    /// And the other end of it.
    pub(super) fn new() -> io::Result<(Self, OwnedFd)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        Ok((Self(watch(ours)?), theirs))
    }

    /// `None` if standard input is no such socket.
    pub(super) fn from_stdin() -> Option<Self> {
        rustix::net::sockopt::socket_type(io::stdin()).ok().filter(|kind| *kind == SocketType::SEQPACKET)?;
        let socket = io::stdin().as_fd().try_clone_to_owned().ok()?;
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null").ok()?).ok()?;
        watch(socket).ok().map(Self)
    }

    pub(super) async fn say(&self, word: Word) -> io::Result<()> {
        self.send(word, &[]).await
    }

    /// Copies of all that it holds.
    pub(super) async fn send_estate(&self, estate: &Estate) -> io::Result<()> {
        for name in estate.names() {
            for descriptors in estate.copies_of(&name)?.chunks(MAX_DESCRIPTORS) {
                self.send(Word::Heirloom(name.clone()), descriptors).await?;
            }
        }
        Ok(())
    }

    async fn send(&self, word: Word, descriptors: &[OwnedFd]) -> io::Result<()> {
        let bytes = Handover { word: Some(word) }.encode_to_vec();
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let send = |socket: &OwnedFd| {
            let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut extra = SendAncillaryBuffer::new(&mut room);
            extra.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(sendmsg(socket, &[IoSlice::new(&bytes)], &mut extra, SendFlags::NOSIGNAL).map(drop)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await
    }

    /// The next word that this version knows. Heirlooms before it go into `estate`.
    pub(super) async fn hear(&self, estate: &Estate) -> io::Result<Word> {
        let receive = |socket: &OwnedFd| {
            let (mut bytes, mut room) =
                ([0; MAX_MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))]);
            let mut extra = RecvAncillaryBuffer::new(&mut room);
            let got = recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut extra, RecvFlags::CMSG_CLOEXEC)?;
            if got.bytes == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other process has gone"));
            }
            if got.flags.contains(ReturnFlags::CTRUNC) {
                return Err(io::Error::other("there is no room for the descriptors"));
            }
            let word = Handover::decode(&bytes[..got.bytes]).ok().and_then(|it| it.word);
            let Some(Word::Heirloom(name)) = word else { return Ok(word) };
            for message in extra.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    estate.put(&name, descriptors);
                }
            }
            Ok(None)
        };
        loop {
            if let Some(word) = self.0.async_io(Interest::READABLE, receive).await? {
                return Ok(word);
            }
        }
    }
}
