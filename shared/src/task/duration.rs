//! Times as text, such as `"1m 30s"`.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// humantime panics on a sum that overflows by a whole second, which takes more text than this.
const MAX_LENGTH: usize = 26;
const DAY: u128 = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
pub struct Period(#[serde(with = "self")] pub Duration);

pub fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    // Whole milliseconds, and days in place of months, keep the text short enough to be read back.
    let (days, millis) = (time.as_millis() / DAY, time.as_millis() % DAY);
    let rest = humantime::format_duration(Duration::from_millis(millis as u64));
    match (days, millis) {
        (..=1, _) => serializer.collect_str(&humantime::format_duration(Duration::from_millis(
            time.as_millis() as u64,
        ))),
        (_, 0) => serializer.collect_str(&format_args!("{days}days")),
        _ => serializer.collect_str(&format_args!("{days}days {rest}")),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer).ok().filter(|text| text.len() <= MAX_LENGTH);
    let text =
        text.ok_or_else(|| D::Error::custom("expected a time in quotes, such as \"30s\""))?;
    humantime::parse_duration(&text).map_err(D::Error::custom)
}
