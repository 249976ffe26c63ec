//! Both ends of plain TCP and UDP.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use tokio::task::JoinHandle;

use super::network::next_number;
use super::soon;

/// An address that no other test uses, so that any port of it is free.
pub(crate) fn loopback() -> String {
    let number = next_number();
    format!("127.{}.{}.200", 64 + (number >> 8 & 127), number & 255)
}

/// A manifest's entry.
pub(crate) fn port(listen: &str, app: &str) -> String {
    format!("[[ports]]\nlisten = '{listen}'\napp = '{app}'\n")
}

/// It speaks first, with its name, and then sends back what it gets. It stops listening when it is dropped.
pub(crate) struct Echo {
    pub(crate) address: SocketAddr,
    task: JoinHandle<()>,
}

impl Echo {
    pub(crate) async fn start(address: &str, name: &'static str) -> Self {
        Self::on(TcpListener::bind(address).await.unwrap(), name)
    }

    pub(crate) fn on(listener: TcpListener, name: &'static str) -> Self {
        let address = listener.local_addr().unwrap();
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (mut from, mut to) = stream.into_split();
                tokio::spawn(async move {
                    to.write_all(name.as_bytes()).await.and(tokio::io::copy(&mut from, &mut to).await)
                });
            }
        });
        Self { address, task }
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Sends `text`, closes the sending side, and returns all that comes back; `None` if the connection fails or is reset.
pub(crate) async fn speak(address: impl ToSocketAddrs, text: impl AsRef<[u8]>) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await.ok()?, Vec::new());
    let (mut from, mut to) = stream.split();
    let sent = async { to.write_all(text.as_ref()).await.and(to.shutdown().await) };
    let (sent, read) = soon("the connection to end", async { tokio::join!(sent, from.read_to_end(&mut answer)) }).await;
    sent.and(read).ok().map(|_| String::from_utf8_lossy(&answer).into_owned())
}

/// Sends `text`, and expects `back`.
pub(crate) async fn bounce(stream: &mut TcpStream, text: &str, back: &str) {
    let mut answer = vec![0; back.len()];
    stream.write_all(text.as_bytes()).await.unwrap();
    soon(back, stream.read_exact(&mut answer)).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&answer), back);
}

/// It answers each datagram with its name, the sender's port and the datagram.
pub(crate) async fn datagram_echo(address: &str, name: &'static str) -> Echo {
    let (socket, mut room) = (UdpSocket::bind(address).await.unwrap(), vec![0; 1 << 16]);
    let address = socket.local_addr().unwrap();
    let task = tokio::spawn(async move {
        while let Ok((length, from)) = socket.recv_from(&mut room).await {
            let _ =
                socket.send_to(&[format!("{name} {} ", from.port()).as_bytes(), &room[..length]].concat(), from).await;
        }
    });
    Echo { address, task }
}

/// The words of the answer to one datagram on a connected socket; none if it does not come within `patience`.
pub(crate) async fn ask(socket: &UdpSocket, text: &str, patience: Duration) -> Vec<String> {
    let mut room = vec![0; 1 << 16];
    let asked = async { socket.send(text.as_bytes()).await.and(socket.recv(&mut room).await) };
    let Ok(Ok(length)) = tokio::time::timeout(patience, asked).await else { return Vec::new() };
    String::from_utf8_lossy(&room[..length]).split(' ').map(str::to_owned).collect()
}
