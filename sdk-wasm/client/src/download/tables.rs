//! The shards that this device has of one version's embedding tables.

use bytes::Bytes;
use covey_shared::table::{MOST_WHOLE_BYTES, Manifest, Shard};
use covey_shared::{Digest, ModelInfo};
use futures_util::future::try_join3;

use super::blobs::Downloader;
use crate::cache::Purpose;
use crate::error::Error;

/// A download that is cut short loses no more than this.
const UNSAVED_BYTES: usize = 8 << 20;

pub struct Tables {
    info: ModelInfo,
    manifest: Manifest,
    /// By table and shard.
    held: Vec<Vec<Option<Bytes>>>,
}

impl Tables {
    /// Takes over the shards that have not changed `since` an earlier version.
    pub(super) fn new(info: ModelInfo, manifest: Manifest, since: Option<Self>) -> Self {
        let mut held = Vec::new();
        for (index, table) in manifest.0.iter().enumerate() {
            let kept = |shard: &Shard| {
                let Self { manifest, held, .. } = since.as_ref()?;
                let earlier = manifest.0.get(index)?;
                let at = earlier.shard_of(shard.first);
                (earlier.shards.get(at)? == shard).then(|| held[index][at].clone())?
            };
            held.push(table.shards.iter().map(kept).collect());
        }
        Self { info, manifest, held }
    }

    /// Gets every shard, unless the app lets the server see which ones it needs. This depends on no
    /// data. `fresh` has the version's other blobs that came from the network.
    pub(super) async fn download(
        &mut self,
        downloader: Downloader<'_>,
        fresh: &[(Digest, Bytes)],
        purpose: Purpose,
    ) -> Result<(), Error> {
        let (mut wanted, mut bytes) = (Vec::new(), 0u64);
        for (index, table) in self.manifest.0.iter().enumerate().filter(|_| !downloader.by_shard) {
            wanted.extend((0..table.shards.len()).map(|at| (index, at)));
            bytes = bytes.saturating_add(table.bytes());
        }
        if bytes > MOST_WHOLE_BYTES {
            return Err(Error::InvalidOptions(format!(
                "the task's tables have {} MiB, and a client downloads at most {} whole; the \
                 policy must allow fetching by shard",
                bytes >> 20,
                MOST_WHOLE_BYTES >> 20
            )));
        }
        self.save(downloader, fresh, Vec::new(), Purpose::Part).await;
        self.fetch(downloader, wanted).await?;
        self.save(downloader, &[], Vec::new(), purpose).await;
        Ok(())
    }

    /// Gets any missing shard that has one of these `keys`, which ascend. `used` says for each table
    /// which of them it needs.
    pub async fn fetch_keys(
        &mut self,
        downloader: Downloader<'_>,
        keys: &[u64],
        used: &[Vec<bool>],
    ) -> Result<(), Error> {
        let mut wanted = Vec::new();
        for (index, (table, used)) in self.manifest.0.iter().zip(used).enumerate() {
            let needed = (0..keys.len()).filter(|&at| used[at] && !table.shards.is_empty());
            wanted.extend(needed.map(|at| (index, table.shard_of(keys[at]))));
        }
        wanted.dedup();
        self.fetch(downloader, wanted).await
    }

    /// Fills `row` from the table at `index`. The key must have been fetched.
    pub fn look_up(&self, index: usize, key: u64, row: &mut [f32]) {
        let table = &self.manifest.0[index];
        let blob = self.held[index].get(table.shard_of(key)).and_then(Option::as_deref);
        table.look_up(blob.unwrap_or_default(), key, row);
    }

    async fn fetch(
        &mut self,
        downloader: Downloader<'_>,
        mut wanted: Vec<(usize, usize)>,
    ) -> Result<(), Error> {
        wanted.retain(|&(table, at)| self.held[table][at].is_none());
        let (mut shards, mut unsaved, mut rest) = (Vec::new(), 0, wanted.chunks(3));
        while let Some(few) = rest.next() {
            let tables = &self.manifest.0;
            let get = async |index: usize| {
                let Some(&(table, at)) = few.get(index) else { return Ok(None) };
                downloader.blob(tables[table].shards[at].digest).await.map(Some)
            };
            let got: [_; 3] = try_join3(get(0), get(1), get(2)).await?.into();
            for (&(table, at), (bytes, downloaded)) in few.iter().zip(got.into_iter().flatten()) {
                if downloaded {
                    unsaved += bytes.len();
                    shards.push((tables[table].shards[at].digest, Some(bytes.clone())));
                }
                self.held[table][at] = Some(bytes);
            }
            if unsaved > if rest.len() == 0 { 0 } else { UNSAVED_BYTES } {
                unsaved = 0;
                self.save(downloader, &[], std::mem::take(&mut shards), Purpose::Part).await;
            }
        }
        Ok(())
    }

    /// Adds what came from the network to what the cache has of this version.
    async fn save(
        &self,
        downloader: Downloader<'_>,
        fresh: &[(Digest, Bytes)],
        mut shards: Vec<(Digest, Option<Bytes>)>,
        purpose: Purpose,
    ) {
        if let Some(cache) = downloader.cache {
            let all = self.manifest.0.iter().flat_map(|table| &table.shards);
            shards.extend(all.map(|shard| (shard.digest, None)));
            cache.save(downloader.endpoint.task, (&self.info, None), fresh, &shards, purpose).await;
        }
    }
}
