//! When a job is due: a cron expression in a time zone.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MAX_LENGTH: usize = 256;

pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum ScheduleError {
    #[error("{0:?} is not a schedule ({1}): write minute, hour, day, month and weekday, as in \"30 3 * * *\"")]
    Expression(String, String),
    #[error("{0:?} is not a time zone: write it as in \"Europe/Madrid\" or \"UTC\"")]
    Zone(String),
}

impl Schedule {
    /// An empty zone is UTC.
    pub fn parse(expression: &str, zone: &str) -> Result<Self, ScheduleError> {
        let refuse = |why: String| ScheduleError::Expression(expression.to_owned(), why);
        if expression.len() > MAX_LENGTH || !expression.is_ascii() {
            return Err(refuse(format!("it has up to {MAX_LENGTH} characters, all of them ASCII")));
        }
        let parser =
            CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed).sloppy_ranges(true).build();
        let cron = parser.parse(expression).map_err(|error| refuse(error.to_string()))?;
        let zone = match zone {
            "" => TimeZone::UTC,
            name => TimeZone::get(name).map_err(|_| ScheduleError::Zone(name.to_owned()))?,
        };
        Ok(Self { cron, zone })
    }

    /// In milliseconds since 1970. `None` if that day never comes.
    pub fn next_after(&self, ms: u64) -> Option<u64> {
        let time = Timestamp::from_second((ms / 1000).cast_signed()).ok()?.to_zoned_datetime(self.zone.clone());
        let next = self.cron.find_next_occurrence(&time, false).ok()?;
        Some(next.timestamp().as_millisecond().cast_unsigned()).filter(|next| *next > ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(expression: &str, from: &str) -> Vec<String> {
        let schedule = Schedule::parse(expression, "Europe/Madrid").unwrap();
        let from = from.parse::<Timestamp>().unwrap().as_millisecond() as u64;
        let all = std::iter::successors(schedule.next_after(from), |last| schedule.next_after(*last));
        all.take(3).map(|ms| Timestamp::from_millisecond(ms as i64).unwrap().to_string()).collect()
    }

    #[test]
    fn a_daily_job_runs_once_on_the_days_when_the_clocks_change() {
        let spring = ["2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"];
        assert_eq!(slots("30 2 * * *", "2027-03-27T00:00:00Z"), spring);
        let autumn = ["2027-10-30T00:30:00Z", "2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"];
        assert_eq!(slots("30 2 * * *", "2027-10-30T00:00:00Z"), autumn);
    }

    #[test]
    fn an_hourly_job_runs_in_both_of_a_doubled_hour() {
        let hours = ["2027-10-31T00:00:00Z", "2027-10-31T01:00:00Z", "2027-10-31T02:00:00Z"];
        assert_eq!(slots("@hourly", "2027-10-30T23:30:00.5Z"), hours);
    }
}
