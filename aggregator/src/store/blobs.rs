//! Graphs, weights and sums: bytes that are known by their hashes, and kept as objects.

use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_shared::Digest;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use sqlx::AnyConnection;

use super::{Store, StoreError, StoredSum, Transaction, damaged, from_json, random_name};

/// An object that no row names for this long after it was written will never be named.
pub const ORPHAN_AGE: Duration = Duration::from_secs(60 * 60);

#[derive(Clone)]
pub struct Blob {
    pub digest: Digest,
    pub bytes: Bytes,
}

impl Blob {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { digest: Digest::of(&bytes), bytes }
    }
}

/// A blob on its way into the store. It remembers its object, so a retry does not write it again.
pub struct NewBlob {
    pub(super) blob: Blob,
    written: Option<(String, Instant)>,
}

impl From<Blob> for NewBlob {
    fn from(blob: Blob) -> Self {
        Self { blob, written: None }
    }
}

impl NewBlob {
    pub(super) fn object(&self) -> &str {
        &self.written.as_ref().expect("a blob is written before a row names it").0
    }
}

/// Makes written blobs the task's. One that it has already leaves an orphan.
pub(super) async fn insert_blobs(
    transaction: &mut Transaction,
    task: &str,
    blobs: &[NewBlob],
) -> Result<(), StoreError> {
    for new in blobs {
        sqlx::query(
            "INSERT INTO blobs (task, digest, object) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        )
        .bind(task)
        .bind(new.blob.digest.to_string())
        .bind(new.object())
        .execute(&mut **transaction)
        .await?;
    }
    Ok(())
}

/// An object that a row names.
pub(super) struct NamedObject {
    pub object: String,
    pub digest: Digest,
    pub is_sum: bool,
}

/// Of every task, with the short-lived sums first. Any other object is an orphan.
pub(super) async fn named_objects(
    connection: &mut AnyConnection,
) -> Result<Vec<NamedObject>, StoreError> {
    let mut named = Vec::new();
    let sums = sqlx::query_scalar::<_, String>("SELECT sum FROM cohorts WHERE sum IS NOT NULL");
    for sum in sums.fetch_all(&mut *connection).await? {
        let StoredSum { object, digest, .. } = from_json(&sum)?;
        named.push(NamedObject { object, digest, is_sum: true });
    }
    let blobs = sqlx::query_as::<_, (String, String)>("SELECT object, digest FROM blobs");
    for (object, digest) in blobs.fetch_all(connection).await? {
        named.push(NamedObject { object, digest: digest.parse().map_err(damaged)?, is_sum: false });
    }
    Ok(named)
}

/// A round of a table may change a thousand shards.
const WRITES_AT_ONCE: usize = 16;
/// S3's time limit is on a whole reply, so a slow client gets a larger blob from several.
const PART_BYTES: usize = 4 << 20;

impl Store {
    /// Writes the objects, in a `folder` that is or begins with a task's id.
    pub(super) async fn write(
        &self,
        folder: &str,
        blobs: &mut [NewBlob],
    ) -> Result<(), StoreError> {
        for few in blobs.chunks_mut(WRITES_AT_ONCE) {
            let mut writes = Vec::new();
            for new in few {
                writes.push(self.write_one(folder, new));
            }
            join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    async fn write_one(&self, folder: &str, new: &mut NewBlob) -> Result<(), StoreError> {
        if new.written.as_ref().is_none_or(|(_, time)| time.elapsed() > ORPHAN_AGE / 4) {
            let (object, began) = (format!("{folder}/{}", random_name()), Instant::now());
            self.blobs.put(&object.as_str().into(), new.blob.bytes.clone().into()).await?;
            new.written = Some((object, began));
        }
        Ok(())
    }

    pub(super) async fn read(&self, object: &str, digest: Digest) -> Result<Blob, StoreError> {
        let bytes = self.blobs.get(&object.into()).await?.bytes().await?;
        let hash = tokio::task::spawn_blocking(|| Blob::new(bytes));
        Some(hash.await.expect("hashing does not panic"))
            .filter(|blob| blob.digest == digest)
            .ok_or_else(|| damaged(format!("object {object} does not match its hash")))
    }

    /// `None` if there is no such object.
    pub(super) async fn get(&self, object: &str) -> Result<Option<Bytes>, StoreError> {
        match self.blobs.get(&object.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?)),
        }
    }

    /// Deletes objects that no row names any more. What it cannot delete stays as an orphan.
    pub(super) async fn discard(&self, objects: Vec<String>) {
        for object in objects {
            if let Err(error) = self.blobs.delete(&object.into()).await {
                tracing::warn!("{error}");
            }
        }
    }

    /// A blob that a version names, checked against its hash.
    pub async fn blob(&self, task: &str, digest: Digest) -> Result<Blob, StoreError> {
        let missing = || damaged(format!("task {task:?} has no blob {digest}"));
        let select = sqlx::query_scalar("SELECT object FROM blobs WHERE task = $1 AND digest = $2");
        let object: Option<String> =
            select.bind(task).bind(digest.to_string()).fetch_optional(&self.database).await?;
        self.read(&object.ok_or_else(missing)?, digest).await
    }

    /// A blob to stream to a client, which checks the hash itself. It is never the test set.
    pub async fn open_blob(
        &self,
        task: &str,
        digest: Digest,
    ) -> Result<Option<BoxStream<'static, object_store::Result<Bytes>>>, StoreError> {
        let select = "SELECT object FROM blobs JOIN tasks ON name = task \
                      WHERE task = $1 AND digest = $2 AND digest <> COALESCE(test, '')";
        let select = sqlx::query_scalar::<_, String>(select).bind(task).bind(digest.to_string());
        let Some(object) = select.fetch_optional(&self.database).await? else { return Ok(None) };
        let (blobs, object) = (self.blobs.clone(), Path::from(object));
        let found = blobs.get(&object).await?;
        let size = found.meta.size;
        if size <= PART_BYTES as u64 {
            return Ok(Some(stream::iter([Ok(found.bytes().await?)]).boxed()));
        }
        let read = move |start: u64| {
            let (blobs, object) = (blobs.clone(), object.clone());
            async move { blobs.get_range(&object, start..size.min(start + PART_BYTES as u64)).await }
        };
        Ok(Some(stream::iter((0..size).step_by(PART_BYTES)).then(read).boxed()))
    }
}
