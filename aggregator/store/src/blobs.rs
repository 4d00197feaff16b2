//! Writes blobs to objects, and reads them back against their hashes.

use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_shared::Digest;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt};
use object_store::ObjectStoreExt;
use sha2::{Digest as _, Sha256};

use super::damage::{Fault, loss};
use super::error::damaged;
use super::objects::{Blob, NamedObject, NewBlob, ORPHAN_AGE};
use super::{Store, StoreError, in_time};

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
