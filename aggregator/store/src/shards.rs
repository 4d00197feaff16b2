//! Which versions name each blob of a task's embedding tables. A version shares most of them with
//! the one before, so a row holds a span of versions, and a commit writes rows only for what changed.

use covey_shared::Digest;

use super::objects::insert_blobs;
use super::pool::Transaction;
use super::{Blob, Head, NewBlob, Store, StoreError};

/// How a version's tables differ from those of the version before.
pub struct TableChange {
    /// Of the two `indexes`, which its [`Head`] names.
    pub manifest: Digest,
    pub slots: Digest,
    pub indexes: [NewBlob; 2],
    /// The blobs of rows and of slots that are new, and those that it no longer has.
    pub shards: Vec<NewBlob>,
    pub old_rows: Vec<Digest>,
    pub old_slots: Vec<Digest>,
    /// Blobs that were made again, with the bytes that they had.
    pub unchanged: Vec<Blob>,
}

impl TableChange {
    pub fn onto(&self, head: Head) -> Head {
        Head { tables: Some(self.manifest), slots: Some(self.slots), ..head }
    }

    pub(super) async fn write(&mut self, store: &Store, folder: &str) -> Result<(), StoreError> {
        store.write(folder, &mut self.shards).await?;
        store.write(folder, &mut self.indexes).await
    }

    pub(super) async fn insert(
        &self,
        transaction: &mut Transaction,
        task: &str,
        version: u32,
    ) -> Result<(), StoreError> {
        insert_blobs(transaction, task, &self.indexes).await?;
        insert_blobs(transaction, task, &self.shards).await?;
        let new = Vec::from_iter(self.shards.iter().map(|new| new.blob.digest));
        for (statement, digests) in [
            ("INSERT INTO shards (task, digest, since) VALUES ($1, $2, $3)", &new),
            (
                "UPDATE shards SET until = $3 WHERE task = $1 AND digest = $2 AND until IS NULL",
                &self.old_rows,
            ),
            // Only the latest version has a use for slots.
            (
                "DELETE FROM shards WHERE task = $1 AND digest = $2 AND since < $3 AND until IS NULL",
                &self.old_slots,
            ),
        ] {
            for digest in digests {
                let query = sqlx::query(statement).bind(task).bind(digest.to_string());
                query.bind(i64::from(version)).execute(&mut **transaction).await?;
            }
        }
        Ok(())
    }
}

/// For the first version of a run, whose tables are empty.
pub(super) async fn end_all(
    transaction: &mut Transaction,
    task: &str,
    version: u32,
) -> Result<(), StoreError> {
    let update = sqlx::query("UPDATE shards SET until = $2 WHERE task = $1 AND until IS NULL");
    update.bind(task).bind(i64::from(version)).execute(&mut **transaction).await?;
    Ok(())
}
