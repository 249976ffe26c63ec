//! The access log: one JSON line a request, written by a thread of its own.
//!
//! When the writer falls behind, lines are dropped and counted. A request never waits for it.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, SystemTime};

use http::Version;
use serde::Serialize;
use tokio::sync::oneshot;
use zarpa_proto::v1::Protocol;

use super::Record;
use crate::balance::App;
use crate::connection::Client;
use crate::message::{Kind, RequestHead};
use crate::provenance;
use crate::worker::Worker;

/// At most about 8 MiB of lines wait for the writer.
const BATCH_SIZE: usize = 32 << 10;
const MAX_BATCHES: usize = 256;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AccessLog {
    queue: SyncSender<Job>,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    dropped: AtomicU64,
    reopen: AtomicBool,
}

enum Job {
    Write(Vec<u8>),
    Report(oneshot::Sender<()>),
}

impl AccessLog {
    /// Appends to `path`, or writes to standard output for `-`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let (queue, jobs) = sync_channel(MAX_BATCHES);
        let state = Arc::<State>::default();
        let writer = Writer { out: open(path)?, path: path.into(), state: state.clone() };
        std::thread::Builder::new().name("access-log".to_owned()).spawn(|| writer.run(jobs))?;
        Ok(Self { queue, state })
    }

    /// Opens the file again before the next write, for after it has been rotated.
    pub fn reopen(&self) {
        self.state.reopen.store(true, Relaxed);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.state.dropped.load(Relaxed)
    }

    /// Waits a moment for what is queued to be written.
    pub(crate) async fn settle(&self) {
        let (report, written) = oneshot::channel();
        if self.queue.try_send(Job::Report(report)).is_ok() {
            let _ = tokio::time::timeout(SETTLE_TIMEOUT, written).await;
        }
    }
}

impl State {
    fn count_dropped(&self, batch: &[u8]) {
        self.dropped.fetch_add(memchr::memchr_iter(b'\n', batch).count() as u64, Relaxed);
    }
}

fn open(path: &Path) -> io::Result<Box<dyn Write + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdout()));
    }
    Ok(Box::new(OpenOptions::new().create(true).append(true).mode(0o640).open(path)?))
}

struct Writer {
    out: Box<dyn Write + Send>,
    path: PathBuf,
    state: Arc<State>,
}

impl Writer {
    fn run(mut self, jobs: Receiver<Job>) {
        let mut failing = false;
        for job in jobs {
            match job {
                Job::Report(report) => drop(report.send(())),
                Job::Write(batch) => {
                    let written = self.write(&batch);
                    if let Err(error) = &written {
                        self.state.count_dropped(&batch);
                        if !failing {
                            tracing::warn!("can't write the access log {}: {error}", self.path.display());
                        }
                    }
                    failing = written.is_err();
                }
            }
        }
    }

    fn write(&mut self, batch: &[u8]) -> io::Result<()> {
        if self.state.reopen.swap(false, Relaxed) {
            match open(&self.path) {
                Ok(out) => self.out = out,
                Err(error) => tracing::warn!("can't reopen the access log {}: {error}", self.path.display()),
            }
        }
        self.out.write_all(batch)
    }
}

/// The lines that one thread has not yet handed to the writer.
#[derive(Default)]
pub(crate) struct LogBuffer(RefCell<Vec<u8>>);

impl LogBuffer {
    pub(super) fn add(&self, log: &AccessLog, line: &Line<'_>) {
        let mut batch = self.0.borrow_mut();
        let _ = serde_json::to_writer(&mut *batch, line);
        batch.push(b'\n');
        if batch.len() >= BATCH_SIZE {
            drop(batch);
            self.flush(log);
        }
    }

    pub(crate) fn flush(&self, log: &AccessLog) {
        use std::sync::mpsc::TrySendError::{Disconnected, Full};
        let batch = self.0.take();
        if !batch.is_empty()
            && let Err(Full(Job::Write(batch)) | Disconnected(Job::Write(batch))) =
                log.queue.try_send(Job::Write(batch))
        {
            log.state.count_dropped(&batch);
        }
    }
}

/// Every line has every key; what a request did not have is `null`.
#[derive(Serialize)]
pub(super) struct Line<'a> {
    time: String,
    request_id: Option<Cow<'a, str>>,
    client: Cow<'a, str>,
    scheme: &'static str,
    protocol: Option<&'static str>,
    method: Option<&'a str>,
    host: Option<Cow<'a, str>>,
    path: Option<Cow<'a, str>>,
    status: Option<u16>,
    duration_ms: f64,
    bytes_in: u64,
    bytes_out: u64,
    project: Option<&'a str>,
    environment: Option<&'a str>,
    app: Option<&'a str>,
    upstream: Option<String>,
    retries: u64,
    aborted: bool,
    error: Option<&'static str>,
    user_agent: Option<Cow<'a, str>>,
    referer: Option<Cow<'a, str>>,
}

impl<'a> Line<'a> {
    pub(super) fn new(
        worker: &Worker,
        client: &'a Client,
        head: Option<&'a RequestHead>,
        app: Option<&'a App>,
        record: &'a Record,
        took: Duration,
    ) -> Self {
        let text = String::from_utf8_lossy;
        let named = |name| head.and_then(|head| head.fields.named(name)).map(text);
        let behind_proxy = head.filter(|_| client.trusted).map(|head| provenance::address(worker, client, head));
        Self {
            time: humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string(),
            request_id: head.and_then(|head| head.fields.get(Kind::RequestId)).map(text),
            client: behind_proxy.map_or(Cow::Borrowed(&*client.address), |address| address.to_string().into()),
            scheme: if client.secure { "https" } else { "http" },
            protocol: head.map(|head| match head.version {
                Version::HTTP_10 => "HTTP/1.0",
                Version::HTTP_2 => "HTTP/2",
                Version::HTTP_3 => "HTTP/3",
                _ => "HTTP/1.1",
            }),
            method: head.map(|head| head.method.as_str()),
            host: head.map(|head| text(head.authority())),
            path: head.map(|head| text(record.original_target.as_ref().unwrap_or(&head.target))),
            status: Some(record.status()),
            duration_ms: took.as_micros() as f64 / 1000.0,
            bytes_in: record.progress.upload.received,
            bytes_out: record.progress.sent,
            project: app.map(|app| app.spec.project.as_str()),
            environment: app.map(|app| app.spec.environment.as_str()),
            app: app.map(|app| app.spec.name.as_str()),
            upstream: record.upstream.as_ref().map(ToString::to_string),
            retries: record.retries,
            aborted: record.aborted,
            error: record.refusal.map(|refusal| refusal.wording().details),
            user_agent: named("user-agent"),
            referer: named("referer"),
        }
    }

    /// For a TCP connection or a UDP flow.
    pub(super) fn of_stream(self, client: &'a Client, app: &App) -> Self {
        let scheme = if app.spec.protocol() == Protocol::Udp { "udp" } else { "tcp" };
        Self { scheme, status: None, host: client.server_name.as_deref().map(Cow::Borrowed), ..self }
    }
}
