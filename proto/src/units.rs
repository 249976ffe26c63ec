//! Durations and sizes as flags and manifests spell them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Keeps every deadline far from the end of `Instant`'s range.
pub const MAX_DURATION: Duration = Duration::from_secs(3650 * 24 * 3600);

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum UnitError {
    #[error("{0:?} is not a duration: give a number and a unit, as in 250ms, 30s, 5m, 1h or 7d")]
    Duration(String),
    #[error("{0:?} is out of range: a duration is from 1ms to 3650d")]
    Range(String),
    #[error("{0:?} is not a size: write it as in 64KiB or 10MB")]
    Size(String),
}

/// Milliseconds since 1970, as every stored time is.
pub fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let duration = humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .map_err(|_| UnitError::Duration(text.to_owned()))?;
    if !(Duration::from_millis(1)..=MAX_DURATION).contains(&duration) {
        return Err(UnitError::Range(text.to_owned()));
    }
    Ok(duration)
}

/// In the largest unit that divides it.
pub fn format_duration(duration: Duration) -> String {
    let ms = duration.as_millis();
    let (size, unit) = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")]
        .into_iter()
        .find(|&(size, _)| ms >= size && ms.is_multiple_of(size))
        .unwrap_or((1, "ms"));
    format!("{}{unit}", ms / size)
}

pub fn parse_size(text: &str) -> Result<usize, UnitError> {
    let size = text.trim().parse::<bytesize::ByteSize>().ok();
    size.and_then(|size| usize::try_from(size.0).ok())
        .filter(|&size| size > 0)
        .ok_or_else(|| UnitError::Size(text.to_owned()))
}

pub fn format_size(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).to_string().replace(".0 ", " ")
}
