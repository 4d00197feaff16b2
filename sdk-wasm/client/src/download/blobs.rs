//! Gets one blob.

use bytes::Bytes;
use covey_shared::Digest;

use crate::error::Error;
use crate::platform::Cache;
use crate::transport::Endpoint;

/// Why a version is wanted, which decides how long the cache keeps it.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Training,
    /// By the app, to predict with or to score.
    Asked,
    /// Some of its shards, which changes nothing else.
    Part,
}

impl Purpose {
    /// As `js/cache.ts` knows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Training => "training",
            Self::Asked => "asked",
            Self::Part => "part",
        }
    }
}

/// The way to one task's models.
#[derive(Clone, Copy)]
pub struct Downloader<'a> {
    pub(crate) endpoint: Endpoint<'a>,
    pub(crate) cache: Option<&'a Cache>,
    /// Whether the app lets the server see which shards of a table it needs.
    pub(crate) by_shard: bool,
}

impl Downloader<'_> {
    /// Also says whether it came from the network. A cached blob that is damaged counts as missing.
    pub(super) async fn blob(self, digest: Digest) -> Result<(Bytes, bool), Error> {
        if let Some(cache) = self.cache
            && let Some(bytes) = cache.blob(digest).await
            && self.endpoint.platform().hash(&bytes).await == digest
        {
            return Ok((bytes, false));
        }
        Ok((self.endpoint.blob(digest).await?, true))
    }
}
