//! The app that tests and benchmarks deploy. It needs only the standard library, so that `rustc` links it statically.
//!
//! It answers with `$SAY` and a number that is new at each start. `$FAULT` makes it a bad release. With `$UDP` it answers datagrams.
//! It locks the file `$LOCK`, and notes there if that was locked already.

#![allow(clippy::print_stdout, clippy::print_stderr)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{env, process, thread};

static AT_WORK: AtomicUsize = AtomicUsize::new(0);
static MOST_AT_WORK: AtomicUsize = AtomicUsize::new(0);
static IS_SICK: AtomicBool = AtomicBool::new(false);

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn main() -> io::Result<()> {
    if let Some(status) = env::args().nth(1) {
        process::exit(status.parse().unwrap_or(2));
    }
    let (say, fault) = (setting("SAY"), setting("FAULT"));
    println!("{say} is starting");
    if fault == "crash" || Path::new(&setting("CRASH_IF")).exists() {
        eprintln!("{say} has no database");
        process::exit(3);
    }
    let lock = File::options().create(true).append(true).open(setting("LOCK"));
    if let Ok(mut file) = lock.as_ref() {
        writeln!(file, "{}", if file.try_lock().is_ok() { &say } else { "two writers" })?;
    }
    while Path::new(&setting("WAIT_WHILE")).exists() {
        thread::sleep(Duration::from_millis(2));
    }
    IS_SICK.store(fault == "sick", SeqCst);
    let port = if fault == "port" { "9999".to_owned() } else { env::var("PORT").unwrap_or("8080".to_owned()) };
    let address = format!("{}:{port}", env::var("LISTEN").unwrap_or("127.0.0.1".to_owned()));
    let name = format!("{say} {}", SystemTime::now().duration_since(UNIX_EPOCH).map_err(io::Error::other)?.as_nanos());
    if !setting("UDP").is_empty() {
        let socket = UdpSocket::bind(address)?;
        loop {
            socket.send_to(name.as_bytes(), socket.recv_from(&mut [0])?.1)?;
        }
    }
    let listener = TcpListener::bind(address)?;
    loop {
        let (stream, name) = (listener.accept()?.0, name.clone());
        thread::spawn(move || serve(&stream, &name));
    }
}

fn resolve(name: &str) -> io::Result<String> {
    Ok((name, 0).to_socket_addrs()?.map(|address| address.ip().to_string()).collect::<Vec<_>>().join(" "))
}

/// The body at `HOST:PORT`.
fn fetch(address: &str) -> io::Result<String> {
    let found = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
    let (mut stream, mut response) = (TcpStream::connect_timeout(&found, Duration::from_secs(3))?, String::new());
    stream.write_all(format!("GET / HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    Ok(response.split_once("\r\n\r\n").ok_or(io::ErrorKind::ConnectionReset)?.1.to_owned())
}

fn serve(mut stream: &TcpStream, name: &str) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    loop {
        let lines = reader.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = lines.collect::<io::Result<Vec<_>>>()?;
        let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let received = io::copy(&mut reader.by_ref().take(length.unwrap_or(0)), &mut io::sink())?;
        let (number, mut status, mut body) = (query.parse().unwrap_or(0), 200, name.to_owned());
        match path {
            "/socket" => {
                stream.write_all(
                    b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
                )?;
                return io::copy(&mut reader, &mut stream).map(drop);
            }
            "/download" => {
                stream.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")?;
                return io::copy(&mut reader, &mut io::sink()).map(drop);
            }
            "/work" => {
                MOST_AT_WORK.fetch_max(AT_WORK.fetch_add(1, SeqCst) + 1, SeqCst);
                thread::sleep(Duration::from_millis(number));
                AT_WORK.fetch_sub(1, SeqCst);
            }
            "/burn" => {
                let until = Instant::now() + Duration::from_millis(number);
                while Instant::now() < until {}
            }
            "/print" => (0..number.max(1)).for_each(|line| println!("{query} {line}")),
            "/resolve" => body = resolve(query).unwrap_or_else(|error| error.to_string()),
            "/fetch" => body = fetch(query).unwrap_or_else(|error| error.to_string()),
            "/variable" => body = setting(query),
            "/most" => body = MOST_AT_WORK.load(SeqCst).to_string(),
            "/upload" => body = received.to_string(),
            "/up" if IS_SICK.load(SeqCst) => status = 500,
            "/sicken" => IS_SICK.store(true, SeqCst),
            _ => {}
        }
        stream.write_all(format!("HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
        if path == "/exit" {
            process::exit(1);
        }
        if head.iter().any(|line| line == "Connection: close") {
            return Ok(());
        }
    }
}
