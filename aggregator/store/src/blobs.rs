//! Graphs, weights and sums: bytes that are known by their hashes, and kept as objects.

use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_shared::Digest;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt};
use object_store::ObjectStoreExt;
use sha2::{Digest as _, Sha256};

use super::damage::{Fault, loss};
use super::{Connection, Store, StoreError, StoredSum, Transaction, damaged, from_json, in_time};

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

/// Makes written blobs the task's. If it has one already, the new object takes the place of the old
/// one, which may be damaged, and leaves that an orphan.
pub(super) async fn insert_blobs(
    transaction: &mut Transaction,
    task: &str,
    blobs: &[NewBlob],
) -> Result<(), StoreError> {
    for new in blobs {
        sqlx::query(
            "INSERT INTO blobs (task, digest, object, bytes) VALUES ($1, $2, $3, $4) \
             ON CONFLICT (task, digest) DO UPDATE SET object = $3, bytes = $4, damage = NULL",
        )
        .bind(task)
        .bind(new.blob.digest.to_string())
        .bind(new.object())
        .bind(new.blob.bytes.len() as i64)
        .execute(&mut **transaction)
        .await?;
    }
    Ok(())
}

/// An object that a row names: a blob's, or a sum's.
#[derive(Clone)]
pub(super) struct NamedObject {
    pub task: String,
    pub object: String,
    pub digest: Digest,
    /// Not known of a sum, or of a blob from format 1.
    pub bytes: Option<u64>,
    /// What a read has found wrong with it.
    pub damage: Option<String>,
}

type BlobRow = (String, String, String, Option<i64>, Option<String>);

impl NamedObject {
    fn from_row((task, object, digest, bytes, damage): BlobRow) -> Result<Self, StoreError> {
        let (digest, bytes) = (digest.parse().map_err(damaged)?, bytes.map(|bytes| bytes as u64));
        Ok(Self { task, object, digest, bytes, damage })
    }
}

/// Of every task, with the short-lived sums first. Any other object is an orphan.
pub(super) async fn named_objects(
    connection: &mut Connection,
) -> Result<Vec<NamedObject>, StoreError> {
    connection.allow_slow_queries();
    let mut named = Vec::new();
    let sums = sqlx::query_as::<_, (String, String)>(
        "SELECT task, sum FROM cohorts WHERE sum IS NOT NULL",
    );
    for (task, sum) in sums.fetch_all(&mut *connection).await? {
        let StoredSum { object, digest, .. } = from_json(&sum)?;
        named.push(NamedObject { task, object, digest, bytes: None, damage: None });
    }
    let blobs = sqlx::query_as("SELECT task, object, digest, bytes, damage FROM blobs");
    for row in blobs.fetch_all(connection).await? {
        named.push(NamedObject::from_row(row)?);
    }
    Ok(named)
}

/// A round of a table may change a thousand shards.
const WRITES_AT_ONCE: usize = 16;
/// S3's time limit is on a whole reply, so a slow client gets a larger blob from several.
const PART_BYTES: u64 = 4 << 20;
/// A network disk can hang. S3 has a time limit of its own, which the operator can raise.
const FOLDER_READ_LIMIT: Duration = Duration::from_secs(2 * 60);

impl Store {
    /// Writes the objects, in a `folder` that is or begins with a task's id.
    pub(super) async fn write(
        &self,
        folder: &str,
        blobs: &mut [NewBlob],
    ) -> Result<(), StoreError> {
        if blobs.is_empty() {
            return Ok(());
        }
        // A folder whose disk is unmounted takes writes too, and hides them once the disk is back.
        if self.blob_folder.is_some() {
            self.check_owner().await?;
        }
        let mut written = Ok(());
        for few in blobs.chunks_mut(WRITES_AT_ONCE) {
            let mut writes = Vec::new();
            for new in few {
                writes.push(self.write_one(folder, new));
            }
            written = join_all(writes).await.into_iter().collect();
            if written.is_err() {
                break;
            }
        }
        match self.check_owner().await {
            Err(StoreError::WrongBlobStore) => {
                blobs.iter_mut().for_each(|new| new.written = None);
                Err(StoreError::WrongBlobStore)
            }
            checked => written.and(checked),
        }
    }

    async fn write_one(&self, folder: &str, new: &mut NewBlob) -> Result<(), StoreError> {
        if new.written.as_ref().is_none_or(|(_, time)| time.elapsed() > ORPHAN_AGE / 4) {
            let (object, began) =
                (format!("{folder}/{}", self.generation().new_name()), Instant::now());
            self.put(&object, new.blob.bytes.clone()).await?;
            new.written = Some((object, began));
        }
        Ok(())
    }

    async fn limit_read<T>(
        &self,
        read: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        if self.blob_folder.is_some() { in_time(FOLDER_READ_LIMIT, read).await } else { read.await }
    }

    /// `None` if there is no such object.
    pub(super) async fn get(&self, object: &str) -> Result<Option<Bytes>, StoreError> {
        let read = async {
            match self.blobs.get(&object.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => Ok(Some(found?.bytes().await?)),
            }
        };
        self.limit_read(read).await
    }

    /// The inner error is the object's, and the outer one the blob store's.
    pub(super) async fn fetch(
        &self,
        object: &str,
        digest: Digest,
    ) -> Result<Result<Blob, Fault>, StoreError> {
        let Some(bytes) = self.get(object).await? else { return Ok(Err(Fault::Missing)) };
        let hash = tokio::task::spawn_blocking(|| Blob::new(bytes));
        let blob = hash.await.expect("hashing does not panic");
        Ok(if blob.digest == digest { Ok(blob) } else { Err(Fault::Altered) })
    }

    pub(super) async fn read(&self, object: &str, digest: Digest) -> Result<Blob, StoreError> {
        self.fetch(object, digest).await?.map_err(|fault| damaged(fault.of(object)))
    }

    pub(super) async fn named(
        &self,
        task: &str,
        digest: Digest,
    ) -> Result<Option<NamedObject>, StoreError> {
        let select =
            "SELECT task, object, digest, bytes, damage FROM blobs WHERE task = $1 AND digest = $2";
        let select = sqlx::query_as(select).bind(task).bind(digest.to_string());
        select.fetch_optional(&self.database).await?.map(NamedObject::from_row).transpose()
    }

    /// Records a blob's fault, and gives the error for whoever wanted the blob.
    async fn lost(&self, named: NamedObject, fault: Fault) -> StoreError {
        if let Some(damage) = &named.damage {
            return StoreError::Lost(loss(&named.task, damage));
        }
        let replaced = damaged(format!("object {} was given up as it was read", named.object));
        match self.note_faults(vec![(named, fault)]).await {
            Ok(mut losses) => losses.pop().map_or(replaced, StoreError::Lost),
            Err(error) => error,
        }
    }

    async fn read_blob(&self, named: NamedObject) -> Result<Blob, StoreError> {
        match self.fetch(&named.object, named.digest).await? {
            Ok(blob) => self.note_whole(&named).await.map(|()| blob),
            Err(fault) => Err(self.lost(named, fault).await),
        }
    }

    /// A blob that a version names, checked against its hash.
    pub async fn blob(&self, task: &str, digest: Digest) -> Result<Blob, StoreError> {
        let missing = || damaged(format!("task {task:?} has no blob {digest}"));
        self.read_blob(self.named(task, digest).await?.ok_or_else(missing)?).await
    }

    /// A blob to stream to a client. It is never the test set. A cache may keep it for good, so
    /// the stream fails before its last part unless the whole has the right hash.
    pub async fn open_blob(
        &self,
        task: &str,
        digest: Digest,
    ) -> Result<Option<BoxStream<'static, Result<Bytes, StoreError>>>, StoreError> {
        let select = "SELECT task, object, digest, bytes, damage FROM blobs JOIN tasks ON name = task \
                      WHERE task = $1 AND digest = $2 AND digest <> COALESCE(test, '')";
        let select = sqlx::query_as(select).bind(task).bind(digest.to_string());
        let Some(row) = select.fetch_optional(&self.database).await? else { return Ok(None) };
        let named = NamedObject::from_row(row)?;
        let size = match named.bytes {
            Some(size) if size <= PART_BYTES => size,
            // An object that is missing or has another size is read whole, to say what is wrong.
            recorded => {
                let head = async { Ok(self.blobs.head(&named.object.as_str().into()).await.ok()) };
                let found = self.limit_read(head).await?.map(|object| object.size);
                found.filter(|&found| recorded.is_none_or(|size| size == found)).unwrap_or(0)
            }
        };
        if size <= PART_BYTES {
            return Ok(Some(stream::iter([Ok(self.read_blob(named).await?.bytes)]).boxed()));
        }
        let next = move |(store, named, start, mut hash): (Store, NamedObject, u64, Sha256)| async move {
            let (object, end) = (named.object.as_str().into(), size.min(start + PART_BYTES));
            if start == end {
                return Ok(None);
            }
            let read = async { Ok(store.blobs.get_range(&object, start..end).await?) };
            let part = store.limit_read(read).await?;
            hash.update(&part);
            if end == size && Digest(hash.clone().finalize().into()) != digest {
                return Err(store.lost(named, Fault::Altered).await);
            }
            Ok(Some((part, (store, named, end, hash))))
        };
        Ok(Some(stream::try_unfold((self.clone(), named, 0, Sha256::new()), next).boxed()))
    }
}
