//! Deletes the objects that no row names: what crashes, lost races and outages left behind.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use futures_util::TryStreamExt;

use super::blobs::{ORPHAN_AGE, named_objects};
use super::{Store, StoreError, damaged};

/// Whether Covey could have given an object this name. Anything else in a bucket is left alone.
fn is_ours(object: &str) -> bool {
    match object.split('/').collect::<Vec<_>>()[..] {
        [task, name] | [task, "sums", name] => is_random(task) && is_random(name),
        _ => false,
    }
}

fn is_random(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Store {
    /// Returns how many it found. It needs no lock: a writer names an object soon after writing it
    /// or never, and a name that a row has given up is not used again.
    pub async fn sweep(&self, now: SystemTime) -> Result<usize, StoreError> {
        if !self.is_paired().await? {
            return Err(damaged("the blob store no longer belongs to this database"));
        }
        let before = now - ORPHAN_AGE;
        let mut orphans = self.objects(|written| written < before).await?;
        for named in named_objects(&mut *self.database.acquire().await?).await? {
            orphans.remove(&named.object);
        }
        let found = orphans.len();
        self.discard(orphans.into_iter().collect()).await;
        if let Some(folder) = self.blob_folder.clone() {
            let tidy = tokio::task::spawn_blocking(move || tidy(&folder, "", before));
            if let Err(error) = tidy.await.expect("tidying does not panic") {
                tracing::warn!("cannot tidy the folder of blobs: {error}");
            }
        }
        Ok(found)
    }

    /// Lists objects, chosen by when they were written.
    pub(super) async fn objects(
        &self,
        is_wanted: impl Fn(SystemTime) -> bool,
    ) -> Result<HashSet<String>, StoreError> {
        let (mut objects, mut listing) = (HashSet::new(), self.blobs.list(None));
        while let Some(object) = listing.try_next().await? {
            if is_ours(object.location.as_ref()) && is_wanted(object.last_modified.into()) {
                objects.insert(object.location.into());
            }
        }
        Ok(objects)
    }
}

/// Removes what a folder has and no listing shows: half-written `NAME#1` files, and empty folders.
fn tidy(root: &Path, prefix: &str, before: SystemTime) -> io::Result<()> {
    for entry in fs::read_dir(root.join(prefix))? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        // It may have been renamed or deleted just now.
        let Ok(metadata) = entry.metadata() else { continue };
        let is_old = metadata.modified()? < before;
        if metadata.is_dir() && is_random(name.strip_suffix("/sums").unwrap_or(&name)) {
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
