//! Graphs and weights, each stored under its task and its hash.

use bytes::Bytes;
use covey_shared::Digest;
use object_store::path::Path;
use object_store::{GetResult, ObjectStoreExt};

use super::{Store, StoreError, damaged};

pub(super) fn folder(task: &str) -> Path {
    // A task's name need not be a valid file name everywhere, but its hash is.
    Digest::of(task.as_bytes()).to_string().into()
}

fn path(task: &str, digest: Digest) -> Path {
    folder(task).join(digest.to_string())
}

impl Store {
    pub async fn put_blob(
        &self,
        task: &str,
        digest: Digest,
        bytes: Bytes,
    ) -> Result<(), StoreError> {
        self.blobs.put(&path(task, digest), bytes.into()).await?;
        Ok(())
    }

    /// A blob that a row names, checked against its hash.
    pub async fn blob(&self, task: &str, digest: Digest) -> Result<Bytes, StoreError> {
        self.read(&path(task, digest), digest).await
    }

    pub(super) async fn read(&self, path: &Path, digest: Digest) -> Result<Bytes, StoreError> {
        let bytes = self.blobs.get(path).await?.bytes().await?;
        let intact = Digest::of(&bytes) == digest;
        intact
            .then_some(bytes)
            .ok_or_else(|| damaged(format!("blob {digest} does not match its hash")))
    }

    /// A blob to stream to a client, which checks the hash itself.
    pub async fn open_blob(
        &self,
        task: &str,
        digest: Digest,
    ) -> Result<Option<GetResult>, StoreError> {
        match self.blobs.get(&path(task, digest)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?)),
        }
    }
}
