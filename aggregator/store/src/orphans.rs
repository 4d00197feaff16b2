//! Deletes the objects that no row names: those that rows have given up, and what crashes, lost
//! races and outages left behind.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectMeta, ObjectStoreExt};

use super::objects::{ORPHAN_AGE, REPORTS_FOLDER, SUMS_FOLDER, is_blob, is_sum, named_objects};
use super::{METRICS, Store, StoreError};

const DELETES_AT_ONCE: usize = 16;

/// Whether Covey could have given an object this name. Anything else in a bucket is left alone.
fn is_ours(object: &str) -> bool {
    object.rsplit_once('/').is_some_and(|(folder, name)| is_our_folder(folder) && is_random(name))
}

fn is_our_folder(folder: &str) -> bool {
    match folder.split('/').collect::<Vec<_>>()[..] {
        [task] | [task, SUMS_FOLDER | REPORTS_FOLDER] => is_random(task),
        _ => false,
    }
}

fn is_random(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Store {
    /// Deletes objects that no row names any more, but for those that another copy of the database
    /// may name. What it cannot delete stays as an orphan. Returns how many it deleted.
    pub(super) async fn discard(&self, mut objects: Vec<String>) -> usize {
        // A sum only waits for its round, so a round need not compare the stores to be rid of it.
        let generation = match objects.iter().all(|object| is_sum(object)) {
            true => Ok(self.generation()),
            false => self.current_generation().await,
        };
        match generation {
            Ok(generation) => {
                objects.retain(|object| generation.may_delete(object));
                self.delete_objects(objects).await
            }
            Err(error) => {
                count_failed_deletes(objects.len(), &error);
                0
            }
        }
    }

    pub(super) async fn delete_objects(&self, objects: Vec<String>) -> usize {
        let (mut deleted, mut failed, mut cause) = (0, 0, None);
        let delete = |object: String| async move { self.delete_object(&object).await };
        let mut results = stream::iter(objects).map(delete).buffer_unordered(DELETES_AT_ONCE);
        while let Some(result) = results.next().await {
            match result {
                Ok(()) => deleted += 1,
                Err(error) => (failed, cause) = (failed + 1, Some(error)),
            }
        }
        cause.inspect(|cause| count_failed_deletes(failed, cause));
        deleted
    }

    pub(super) async fn delete_object(&self, object: &str) -> Result<(), StoreError> {
        match self.blobs.delete(&object.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }

    /// Returns how many it deleted. It needs no lock: a writer names an object soon after writing
    /// it or never, and a name that a row has given up is not used again.
    ///
    /// Its listing also shows which blobs are lost or cut short, and it records those.
    pub async fn sweep(&self, now: SystemTime) -> Result<usize, StoreError> {
        self.check_owner().await?;
        let (before, mut listed) = (now - ORPHAN_AGE, self.listing().await?);
        let mut suspects = named_objects(&mut self.database.acquire().await?).await?;
        suspects.retain(|named| {
            let size = listed.remove(&named.object).map(|object| object.size);
            let seems_whole = size.is_some() && named.bytes.is_none_or(|bytes| size == Some(bytes));
            is_blob(&named.object) && seems_whole == named.damage.is_some()
        });
        listed.retain(|_, object| SystemTime::from(object.last_modified) < before);
        let deleted = self.discard(listed.into_keys().collect()).await;
        if let Some(folder) = self.blob_folder.clone() {
            let tidy = tokio::task::spawn_blocking(move || tidy(&folder, "", before));
            if let Err(error) = tidy.await.expect("tidying does not panic") {
                tracing::warn!("cannot tidy the folder of blobs: {error}");
            }
        }
        self.examine(suspects).await?;
        Ok(deleted)
    }

    /// Lists objects, chosen by when they were written.
    pub(super) async fn objects(
        &self,
        is_wanted: impl Fn(SystemTime) -> bool,
    ) -> Result<HashSet<String>, StoreError> {
        let listed = self.listing().await?.into_iter();
        let wanted = listed.filter(|(_, object)| is_wanted(object.last_modified.into()));
        Ok(wanted.map(|(name, _)| name).collect())
    }

    async fn listing(&self) -> Result<HashMap<String, ObjectMeta>, StoreError> {
        let (mut objects, mut listing) = (HashMap::new(), self.blobs.list(None));
        while let Some(object) = listing.try_next().await? {
            if is_ours(object.location.as_ref()) {
                objects.insert(object.location.to_string(), object);
            }
        }
        Ok(objects)
    }
}

fn count_failed_deletes(objects: usize, cause: &StoreError) {
    METRICS.failed_deletes.inc_by(objects as u64);
    tracing::warn!(objects, "cannot delete; a later sweep will try again: {cause}");
}

/// Removes what a folder has and no listing shows: half-written `NAME#1` files, and empty folders.
fn tidy(root: &Path, prefix: &str, before: SystemTime) -> io::Result<()> {
    for entry in fs::read_dir(root.join(prefix))? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        // It may have been renamed or deleted just now.
        let Ok(metadata) = entry.metadata() else { continue };
        let is_old = metadata.modified()? < before;
        if metadata.is_dir() && is_our_folder(&name) {
            tidy(root, &format!("{name}/"), before)?;
            if is_old && fs::read_dir(entry.path())?.next().is_none() {
                fs::remove_dir(entry.path())?;
            }
        } else if is_old && name.split_once('#').is_some_and(|(object, _)| is_ours(object)) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
