//! The transaction that ends a round, and adds its version.

use covey_rounds::record::RoundRecord;
use covey_shared::CohortId;

use super::cohorts::commit_cohorts;
use super::objects::insert_blobs;
use super::retention::mark_blobs;
use super::tasks::adopt_settings;
use super::versions::{Origin, insert_version, require_version};
use super::{Head, NewBlob, Store, StoreError, StoredTask, TableChange};

/// Everything that a round changes. It is stored whole or not at all.
pub struct Commit {
    pub head: Head,
    /// Those that `head` names and the version before does not.
    pub blobs: Vec<NewBlob>,
    pub tables: Option<TableChange>,
    pub record: RoundRecord,
    pub cohorts: Vec<CohortId>,
}

impl Store {
    /// It is safe to repeat after any failure: within an epoch only the host adds versions, so one
    /// that is there already is this commit's.
    pub async fn commit(&self, task: &StoredTask, commit: &mut Commit) -> Result<(), StoreError> {
        self.write(&task.id, &mut commit.blobs).await?;
        let Commit { head, blobs, tables, record, cohorts } = commit;
        if let Some(tables) = tables {
            tables.write(self, &task.id).await?;
        }
        let mut transaction = self.begin_as_host(task).await?;
        require_version(&mut transaction, task.name(), head.version - 1).await?;
        if !insert_version(&mut transaction, task.name(), head, Origin::Round(record)).await? {
            return Ok(());
        }
        insert_blobs(&mut transaction, task.name(), blobs).await?;
        if let Some(tables) = tables {
            tables.insert(&mut transaction, task.name(), head.version).await?;
        }
        mark_blobs(&mut transaction, task.name(), head).await?;
        let sums = commit_cohorts(&mut transaction, cohorts, head.version).await?;
        adopt_settings(&mut transaction, task.name()).await?;
        transaction.commit().await?;
        self.discard(sums).await;
        self.clear_reports(task).await;
        Ok(())
    }
}
