//! The versions of models that a device has downloaded. Nothing here fails: what a full or damaged
//! store lacks is downloaded again.

mod index;
#[cfg_attr(target_arch = "wasm32", path = "browser.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "folder.rs")]
mod store;

use std::sync::Mutex;

use bytes::Bytes;
use covey_shared::training::Training;
use covey_shared::wire::Described;
use covey_shared::{Digest, ModelInfo};

use self::index::{Change, Entry};
pub use self::store::CacheStore;
use crate::lock::lock;
use crate::platform::Platform;

const SHARD_BYTES: usize = 128 << 20;

/// Why a version is wanted, which decides how long the cache keeps it.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Training,
    /// By the app, to predict with or to score.
    Asked,
    /// Some of its shards, which changes nothing else.
    Part,
}

pub struct Cache {
    store: CacheStore,
    shard_bytes: usize,
    /// What the server has said of versions that are still being downloaded.
    served: Mutex<Vec<Served>>,
}

struct Served {
    task: String,
    version: u32,
    schema: String,
}

impl Cache {
    pub fn new(store: CacheStore, shard_bytes: Option<usize>) -> Self {
        Self { store, shard_bytes: shard_bytes.unwrap_or(SHARD_BYTES), served: Mutex::default() }
    }

    /// A blob that is damaged counts as missing.
    pub async fn blob(&self, platform: &dyn Platform, digest: Digest) -> Option<Bytes> {
        let bytes = self.store.blob(digest).await?;
        (platform.hash(&bytes).await == digest).then_some(bytes)
    }

    /// That version, or else the one that the server last gave for the schema.
    pub async fn version(
        &self,
        task: &str,
        version: Option<u32>,
        schema: &str,
    ) -> Option<Described> {
        let is_wanted = |each: &&Entry| {
            let is_served = || each.served.iter().any(|served| served == schema);
            each.task == task && version.map_or_else(is_served, |version| each.version == version)
        };
        ModelInfo::decode(&self.store.entries().await.iter().find(is_wanted)?.info).ok()?
    }

    /// Makes this version the schema's, once it has been saved whole.
    pub fn serve(&self, task: &str, version: u32, schema: &str) {
        let mut served = lock(&self.served);
        served.retain(|each| each.task != task || each.schema != schema);
        served.push(Served { task: task.into(), version, schema: schema.into() });
    }

    /// `fresh` has the blobs that came from the network, and `shards` the bytes of those that did.
    pub async fn save(
        &self,
        task: &str,
        (info, training): (&ModelInfo, Option<&Training>),
        fresh: &[(Digest, Bytes)],
        shards: &[(Digest, Option<Bytes>)],
        purpose: Purpose,
    ) {
        let (version, is_whole) = (info.version, purpose != Purpose::Part);
        let (info_bytes, asked) = (info.encode(training), purpose == Purpose::Asked);
        let entry =
            Entry { task: task.into(), version, info: info_bytes, asked, ..Entry::default() };
        let (blobs, shard_bytes) = (Vec::new(), self.shard_bytes);
        let mut change = Change { entry, blobs, shards: Vec::new(), is_whole, shard_bytes };
        lock(&self.served).retain(|each| {
            let is_due = is_whole && each.task == task && each.version == version;
            change.entry.served.extend(is_due.then(|| each.schema.clone()));
            !is_due
        });
        let mut downloads = fresh.to_vec();
        for digest in [info.graph, info.weights, info.data].into_iter().chain(info.tables) {
            let bytes = fresh.iter().find(|(each, _)| *each == digest);
            change.blobs.push((digest.to_string(), bytes.map(|(_, bytes)| bytes.len())));
        }
        for (digest, bytes) in shards {
            change.shards.push((digest.to_string(), bytes.as_ref().map(Bytes::len)));
            downloads.extend(bytes.clone().map(|bytes| (*digest, bytes)));
        }
        self.store.save(change, downloads).await;
    }
}
