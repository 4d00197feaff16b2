//! The task file's `[helper]`, with which clients upload once and leave.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use super::TaskError;
use super::duration::{self, Period};
use super::error::require;
use crate::batch::{HelperKey, is_loopback};
use crate::policy::CohortSizes;

/// The default of `round.clients`, and the fewest reports that a helper releases by default.
pub const USUAL_BATCH: u32 = 100;
/// The most reports that a batch takes beyond those that fill it.
const MAX_SPARE: u32 = 10_000;
const MAX_URL_BYTES: usize = 2048;
const DAY: u64 = 86_400;
const EXPIRIES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(366 * DAY);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct HelperSettings {
    /// With neither this nor `key`, the aggregator runs a helper in its own process.
    pub url: Option<String>,
    #[schema(value_type = Option<String>)]
    pub key: Option<HelperKey>,
    /// The aggregator's origin, as clients reach it. `None`: whichever they name.
    pub origin: Option<String>,
    /// How long a batch may stay open.
    #[serde(with = "duration")]
    #[schema(value_type = Period, default = json!(Period(HelperSettings::default().expiry)))]
    pub expiry: Duration,
    /// Whether `url` may be `http://` for a host that is not local.
    pub allow_http: bool,
}

impl Default for HelperSettings {
    fn default() -> Self {
        let expiry = Duration::from_secs(30 * DAY);
        Self { url: None, key: None, origin: None, expiry, allow_http: false }
    }
}

impl HelperSettings {
    /// `None` for an embedded helper.
    pub fn remote(&self) -> Option<(&str, HelperKey)> {
        self.url.as_deref().zip(self.key)
    }

    /// Spells a valid `origin` as a client does, which compares it letter by letter.
    pub(super) fn fill(&mut self) {
        let url = self.origin.as_deref().and_then(|origin| Url::parse(origin).ok());
        self.origin = url.map(|url| url.origin().ascii_serialization());
    }

    pub(super) fn validate(&self) -> Result<(), TaskError> {
        let or_neither = "or leave out both, for a helper inside the aggregator";
        let problem = format!(
            "is required with `helper.url`: give the key that `covey helper` prints, {or_neither}"
        );
        require(self.url.is_none() || self.key.is_some(), "helper.key", problem)?;
        let problem =
            format!("is required with `helper.key`: say where the helper listens, {or_neither}");
        require(self.key.is_none() || self.url.is_some(), "helper.url", problem)?;
        match &self.url {
            Some(url) => {
                let url = parse_url("helper.url", url)?;
                require(
                    url.scheme() == "https"
                        || self.allow_http
                        || url.host_str().is_some_and(is_loopback),
                    "helper.url",
                    "must begin with https://, because the server sends its token there; on a \
                     private network, set `helper.allow_http = true`",
                )?;
            }
            None => {
                require(!self.allow_http, "helper.allow_http", "applies only with `helper.url`")?
            }
        }
        if let Some(origin) = &self.origin {
            let problem = "must have no path, as in \"https://covey.example.org\"";
            require(parse_url("helper.origin", origin)?.path() == "/", "helper.origin", problem)?;
        }
        let problem = "must be between \"1s\" and \"366days\"";
        require(EXPIRIES.contains(&self.expiry), "helper.expiry", problem)
    }
}

fn parse_url(key: &str, text: &str) -> Result<Url, TaskError> {
    require(text.len() <= MAX_URL_BYTES, key, format!("must have at most {MAX_URL_BYTES} bytes"))?;
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url =
        url.ok_or_else(|| TaskError::value(key, "must be a URL that begins with https://"))?;
    // A task's settings are logged, and shown to whoever may read them.
    let is_bare = url.username().is_empty()
        && url.password().is_none()
        && url.query().is_none()
        && url.fragment().is_none();
    require(is_bare, key, "must have no user, password, query or fragment").map(|()| url)
}

/// How many reports a batch has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchSizes {
    /// Enough at the deadline. The helper releases no fewer.
    pub least: u32,
    /// This many close it at once.
    pub full: u32,
    /// What its encoding has room for, so that the offers that are out when it fills are not late.
    pub most: u32,
}

impl BatchSizes {
    /// `limit` is the most inputs that the work's lanes can sum.
    pub(super) fn new(CohortSizes { least, most: full, .. }: CohortSizes, limit: u32) -> Self {
        Self { least, full, most: (full + full.min(MAX_SPARE)).min(limit) }
    }
}
