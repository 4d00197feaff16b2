//! Gets one blob.

use bytes::Bytes;
use covey_shared::Digest;

use crate::cache::Cache;
use crate::error::Error;
use crate::transport::Endpoint;

/// The way to one task's models.
#[derive(Clone, Copy)]
pub struct Downloader<'a> {
    pub(crate) endpoint: Endpoint<'a>,
    pub(crate) cache: Option<&'a Cache>,
    /// Whether the app lets the server see which shards of a table it needs.
    pub(crate) by_shard: bool,
}

impl Downloader<'_> {
    /// Also says whether it came from the network.
    pub(super) async fn blob(self, digest: Digest) -> Result<(Bytes, bool), Error> {
        if let Some(cache) = self.cache
            && let Some(bytes) = cache.blob(self.endpoint.platform(), digest).await
        {
            return Ok((bytes, false));
        }
        Ok((self.endpoint.blob(digest).await?, true))
    }
}
