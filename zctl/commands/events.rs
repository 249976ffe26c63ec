//! `zctl events`

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use zarpa_proto::v1::{Event, ListEventsRequest};

use super::Global;
use crate::output::{self, time};

const WAIT_MS: u64 = 20_000;

#[derive(Args)]
pub(super) struct Events {
    /// Keep printing events as they come; with --json, one a line
    #[arg(long)]
    follow: bool,
    /// Only those of later revisions
    #[arg(long, value_name = "REVISION")]
    after: Option<u64>,
    /// Only those after this event, which resumes exactly
    #[arg(long, value_name = "ID", conflicts_with = "after")]
    after_id: Option<u64>,
}

impl Events {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let mut request =
            ListEventsRequest { after_id: self.after_id, after_revision: self.after, ..ListEventsRequest::default() };
        let (mut client, mut documents) = (global.client()?, Vec::new());
        loop {
            let page = client.read(async |api| api.list_events(request).await).await?;
            if page.pruned {
                output::note(
                    "warning: some of the events asked for have been pruned, so this starts at the oldest that is kept",
                );
            }
            for event in &page.events {
                match (global.json, self.follow) {
                    (true, true) => output::raw(format!("{}\n", to_json(event))),
                    (true, false) => documents.push(to_json(event)),
                    (false, _) => output::line(output::plain(to_line(event).trim_end())),
                }
            }
            if page.events.is_empty() && !self.follow {
                break;
            }
            (request.after_id, request.wait_ms) = (Some(page.last_id), if self.follow { WAIT_MS } else { 0 });
        }
        if global.json {
            output::json(&documents.into());
        }
        Ok(())
    }
}

fn to_line(Event { id, revision, time_ms, r#type, actor, subject, message, .. }: &Event) -> String {
    let about = [subject.as_str(), message].into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join(": ");
    format!("{id:>5}  {}  revision {revision:<4}  {type:<19}  {actor}  {about}", time(*time_ms).unwrap_or_default())
}

fn to_json(event: &Event) -> Value {
    json!({
        "id": event.id,
        "revision": event.revision,
        "time": time(event.time_ms),
        "type": event.r#type,
        "actor": event.actor,
        "correlation_id": event.correlation_id,
        "causation_id": Some(event.causation_id).filter(|&id| id != 0),
        "subject": event.subject,
        "message": event.message,
        "project": output::some(&event.project),
        "environment": output::some(&event.environment),
    })
}
