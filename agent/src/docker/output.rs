//! Copies a container's output into the node's logs. The engine keeps it meanwhile, so none is missed.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::query_parameters::LogsOptions;
use futures_util::StreamExt;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use zarpa_proto::key::Key;
use zarpa_proto::v1::LogLine;

use crate::Shared;
use crate::logs::MAX_LINE;

const LINES_AT_ONCE: usize = 256;
/// Of a container that had been running before it was first followed.
const BACKLOG: &str = "100000";
const FINISH_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Output {
    shared: Arc<Shared>,
    app: Key,
    /// What each line says besides its time and text.
    blank: LogLine,
    /// It ends when the container does, with the time of its last line.
    copying: Option<JoinHandle<u64>>,
}

impl Output {
    pub(super) fn new(shared: Arc<Shared>, app: Key, blank: LogLine) -> Self {
        Self { shared, app, blank, copying: None }
    }

    pub(super) fn is_copying(&self) -> bool {
        self.copying.as_ref().is_some_and(|task| !task.is_finished())
    }

    /// Goes on from wherever the last copy ends.
    pub(super) fn follow(&mut self, docker: &Docker, container: &str) {
        let (shared, app, blank, earlier) =
            (self.shared.clone(), self.app.clone(), self.blank.clone(), self.copying.take());
        let (docker, container) = (docker.clone(), container.to_owned());
        self.copying = Some(tokio::spawn(async move {
            let (logs, key, instance) = (shared.clone(), app.clone(), blank.instance);
            let from = match earlier {
                Some(earlier) => earlier.await,
                None => tokio::task::spawn_blocking(move || logs.logs.resume_point(&key, instance)).await,
            };
            let from = from.unwrap_or_default();
            let (since, tail, mut last) = ((from / 1_000_000_000) as i32, BACKLOG.to_owned(), from);
            let options =
                LogsOptions { follow: true, stdout: true, stderr: true, timestamps: true, since, until: 0, tail };
            let mut batches = pin!(docker.logs(&container, Some(options)).ready_chunks(LINES_AT_ONCE));
            while let Some(batch) = batches.next().await {
                let is_broken = batch.iter().any(Result::is_err);
                let lines = batch
                    .iter()
                    .flatten()
                    .filter_map(|output| parse(output, &blank))
                    .filter(|line| line.time_ns > from);
                shared.logs.append(&app, lines.inspect(|line| last = last.max(line.time_ns)));
                if is_broken {
                    break;
                }
            }
            last
        }));
    }

    /// Waits for the last lines of a container that has stopped.
    pub(super) async fn finish(&mut self) {
        if let Some(mut copying) = self.copying.take() {
            let _ = timeout(FINISH_PATIENCE, &mut copying).await;
            copying.abort();
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.copying.iter().for_each(JoinHandle::abort);
    }
}

fn parse(output: &LogOutput, blank: &LogLine) -> Option<LogLine> {
    let whole = String::from_utf8_lossy(output.as_ref());
    let (time, text) = whole.split_once(' ')?;
    Some(LogLine {
        time_ns: humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64,
        stderr: matches!(output, LogOutput::StdErr { .. }),
        text: text[..text.floor_char_boundary(MAX_LINE)].trim_end_matches(['\r', '\n']).to_owned(),
        ..blank.clone()
    })
}
