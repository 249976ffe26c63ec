//! What `docs/reliability.md` promises: under faults, under hard clients, and over time.

mod chaos;
mod faults;
mod hard_clients;
mod history;
mod soak;

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::PATIENCE;

/// The body of a 200, on a new connection. An error is whatever happened instead.
async fn visit(address: SocketAddr, host: &str) -> Result<String, String> {
    let exchange = async {
        let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
        stream.write_all(format!("GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").as_bytes()).await?;
        stream.read_to_string(&mut answer).await.map(|_| answer)
    };
    let answer =
        tokio::time::timeout(PATIENCE, exchange).await.map_err(|_| "no answer")?.map_err(|it| it.to_string())?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.starts_with("HTTP/1.1 200 ") => Ok(body.to_owned()),
        _ => Err(answer),
    }
}

fn setting<T: std::str::FromStr>(name: &str) -> Vec<T> {
    let text = std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: the Makefile runs this test"));
    text.split_whitespace().map(|word| word.parse().ok().expect(name)).collect()
}

/// The figures of a long run, which `--nocapture` shows.
#[allow(clippy::print_stderr)]
fn report(line: &str) {
    eprintln!("{line}");
}
