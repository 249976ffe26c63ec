//! Reads a ClientHello, in however many pieces it comes.

use std::future::poll_fn;
use std::io;

use rustls::server::{Accepted, Acceptor};

use crate::wire::Wire;

/// Twice what a hello may hold, since it may come in many records.
const MAX_READ: usize = 128 << 10;

/// The result holds all that has been read. That also stays in the wire's input, for an app that ends TLS itself.
pub(crate) async fn read_hello(wire: &mut Wire) -> io::Result<Accepted> {
    let (mut acceptor, mut known) = (Acceptor::default(), 0);
    loop {
        let mut piece = &wire.input[std::mem::replace(&mut known, wire.input.len())..];
        while !piece.is_empty() && acceptor.read_tls(&mut piece)? > 0 {}
        match acceptor.accept() {
            Ok(Some(hello)) => return Ok(hello),
            Ok(None) if known <= MAX_READ && poll_fn(|cx| wire.poll_fill(cx)).await? > 0 => {}
            Ok(None) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err((error, mut alert)) => {
                alert.write_all(wire.output())?;
                poll_fn(|cx| wire.poll_flush(cx)).await?;
                return Err(io::Error::other(error));
            }
        }
    }
}
