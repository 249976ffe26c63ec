//! The rules for an app's jobs.

use super::workload::bound;
use super::{Findings, default_to};
use crate::name;
use crate::schedule::{Schedule, ScheduleError};
use crate::units::now_ms;
use crate::v1::{App, Job, Overlap, Routines};

const MAX_JOBS: usize = 32;
const MAX_COMMAND: usize = 16 << 10;

pub(super) fn check(app: &mut App, findings: &mut Findings<'_>) {
    app.routines.take_if(|it| **it == Routines::default());
    let Some(routines) = &mut app.routines else { return };
    if routines.jobs.len() > MAX_JOBS {
        return findings.add("jobs", format!("an app has at most {MAX_JOBS} jobs"));
    }
    for (mut name, mut it) in std::mem::take(&mut routines.jobs) {
        let place = format!("jobs.{name}");
        findings.rewrite(&place, &mut name, name::parse);
        if let Err((key, fault)) = job(&mut it) {
            findings.add(&format!("{place}.{key}"), fault);
        }
        routines.jobs.insert(name, it);
    }
}

pub(super) fn command_fault(words: &[String]) -> Option<&'static str> {
    if words.first().is_none_or(|program| program.trim().is_empty()) {
        Some("a command is needed, and starts with its program")
    } else if words.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND || words.concat().contains('\0') {
        Some("such a command is at most 16 KiB, and holds no NUL")
    } else {
        None
    }
}

/// Fills in the defaults. An error comes with the key that is at fault.
pub fn job(job: &mut Job) -> Result<(), (&'static str, String)> {
    default_to(&mut job.timeout_ms, Job::DEFAULT_TIMEOUT_MS);
    bound(&mut job.timeout_ms);
    job.schedule = job.schedule.split_whitespace().collect::<Vec<_>>().join(" ");
    job.timezone = job.timezone.trim().to_owned();
    if let Some(fault) = command_fault(&job.command) {
        return Err(("command", fault.to_owned()));
    } else if job.retries > Job::MAX_RETRIES {
        return Err(("retries", format!("a job has at most {} retries", Job::MAX_RETRIES)));
    } else if Overlap::try_from(job.overlap).is_err() {
        return Err(("overlap", "`overlap` is forbid, replace or allow".to_owned()));
    } else if job.schedule.is_empty() {
        return if job.timezone.is_empty() {
            Ok(())
        } else {
            Err(("timezone", "`timezone` needs a `schedule`".to_owned()))
        };
    }
    match Schedule::parse(&job.schedule, &job.timezone) {
        Ok(schedule) if schedule.next_after(now_ms()).is_some() => Ok(()),
        Ok(_) => Err(("schedule", format!("the schedule {:?} is never due", job.schedule))),
        Err(error @ ScheduleError::Zone(_)) => Err(("timezone", error.to_string())),
        Err(error) => Err(("schedule", error.to_string())),
    }
}
