//! How domains stand: the listing, the progress of `--wait`, and `domains check`.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use zarpa_proto::units::{format_duration, now_ms};
use zarpa_proto::v1::{CheckDomainRequest, DomainStatus, ListDomainsRequest};

use crate::client::{Api, Client};
use crate::commands::Global;
use crate::output::{self, some, time};

const LOOK_EVERY: Duration = Duration::from_millis(200);

async fn fetch(client: &mut Client, request: &ListDomainsRequest) -> Result<Vec<DomainStatus>> {
    let page = async |api: &mut Api, page_token| {
        let page = api.domains.list_domains(ListDomainsRequest { page_token, ..request.clone() }).await?;
        Ok(page.map(|page| (page.domains, page.next_page_token)))
    };
    client.list(page).await
}

pub(super) async fn list(global: &Global, request: ListDomainsRequest) -> Result<()> {
    let mut domains = fetch(&mut global.client()?, &request).await?;
    domains.sort_by(|a, b| a.host.cmp(&b.host));
    if global.json {
        output::json(&domains.iter().map(to_json).collect());
    } else if domains.is_empty() {
        output::note("There are no such domains. Add one with `zctl domains add HOST --app APP`.");
    } else {
        let row = |it: DomainStatus| {
            let (expires, note) = (time(it.not_after_ms).map(|time| time[..10].to_owned()), note(&it));
            [it.host, it.status, it.issuer, expires.unwrap_or_default(), note]
        };
        output::table(["HOST", "STATUS", "ISSUER", "EXPIRES", "NOTE"], domains.into_iter().map(row));
    }
    Ok(())
}

fn to_json(it: &DomainStatus) -> Value {
    json!({
        "host": it.host,
        "status": it.status,
        "issuer": some(&it.issuer),
        "not_after": time(it.not_after_ms),
        "reason": some(&it.reason),
        "source": it.source,
        "project": some(&it.project),
        "environment": some(&it.environment),
        "app": some(&it.app),
        "like": some(&it.like),
        "next_try": time(it.next_try_ms),
        "queue_position": Some(it.queue_position).filter(|position| *position > 0),
        "expected": time(it.expected_ms),
    })
}

/// The reason, and what comes next.
fn note(it: &DomainStatus) -> String {
    let next = match it {
        DomainStatus { queue_position: 1.., .. } => {
            format!("number {} in line, expected in {}", it.queue_position, until(it.expected_ms))
        }
        DomainStatus { next_try_ms: 0, .. } => String::new(),
        _ if it.reason.is_empty() => format!("renewed in {}", until(it.next_try_ms)),
        _ => format!("next try in {}", until(it.next_try_ms)),
    };
    [it.reason.as_str(), &next].into_iter().filter_map(some).collect::<Vec<_>>().join("; ")
}

/// To the nearest whole unit.
fn until(ms: u64) -> String {
    let seconds = ms.saturating_sub(now_ms()).div_ceil(1000).max(1);
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
    format_duration(Duration::from_secs((seconds + unit / 2) / unit * unit))
}

pub(super) async fn wait(global: &Global, hosts: Vec<String>, patience: Duration) -> Result<()> {
    let (mut client, started) = (global.client()?, Instant::now());
    let (request, mut said) = (ListDomainsRequest { hosts, ..ListDomainsRequest::default() }, HashMap::new());
    loop {
        let domains = fetch(&mut client, &request).await?;
        for it in domains.iter().filter(|it| it.status != "failed") {
            let now = (it.status.clone(), it.reason.clone());
            if said.insert(it.host.clone(), now.clone()) != Some(now) {
                let by = some(&it.issuer).map(|issuer| format!("issued by {issuer}"));
                let told = [by.unwrap_or_default(), note(it)];
                let told: Vec<_> = told.iter().filter_map(|part| some(part)).collect();
                output::note(output::plain(&format!("{}: {}", it.host, told.join("; "))));
            }
        }
        let is_late = started.elapsed() >= patience;
        if is_late || domains.iter().all(|it| it.status != "pending") {
            let lacking = domains.iter().filter(|it| it.status != "issued");
            let lines: Vec<_> =
                lacking.map(|it| format!("{} is added, but has no certificate yet: {}", it.host, note(it))).collect();
            if !lines.is_empty() {
                bail!(lines.join("\n"));
            }
            return Ok(());
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub(super) async fn check(global: &Global, request: CheckDomainRequest) -> Result<ExitCode> {
    let found = global.client()?.read(async |api| api.domains.check_domain(request.clone()).await).await?;
    if global.json {
        let findings = found.findings.iter().map(|it| json!({ "check": it.check, "ok": it.ok, "detail": it.detail }));
        output::json(&json!({ "host": found.host, "ok": found.ok, "findings": findings.collect::<Value>() }));
    } else {
        let rows =
            found.findings.into_iter().map(|it| [it.check, if it.ok { "ok" } else { "failed" }.to_owned(), it.detail]);
        output::table(["CHECK", "RESULT", "DETAIL"], rows);
    }
    if !found.ok {
        bail!("a CA could not issue a certificate for {} now", found.host);
    }
    Ok(ExitCode::SUCCESS)
}
