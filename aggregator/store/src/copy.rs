//! Copies all data to another store, for `covey move` and `covey backup`. One of the two is SQLite.
//!
//! Objects go first, and the rows follow in one transaction. So a copy that is cut short leaves no
//! task behind, and running it again takes up the objects that are there.
//!
//! A blob that the source has lost does not stop it. The copy records the loss, as a server would.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use covey_shared::Digest;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use sqlx::Executor;

use super::Store;
use super::bucket::{OWNER, PAIRED};
use super::damage::{self, Fault};
use super::objects::{NamedObject, is_blob, named_objects};
use super::pool::Transaction;
use super::stamps::GENERATION;
use super::store::add_setting;
use super::tables::{self, Checksum};
use super::tasks::note_change;

/// The setting by which a copy knows that it has been made before: a hash of the rows copied.
const ORIGIN: &str = "copied-from";
/// A batch that two databases held could be released twice. So a backup has none of the embedded
/// helper's, and a move takes them from its source.
const HELPER_BATCHES: &str = "helper_batches";
const OBJECTS_AT_ONCE: usize = 4;
/// A source in use gains objects while they are copied. Passes go on until one is this short.
const SHORT_PASS: Duration = Duration::from_secs(2);
const MOST_PASSES: usize = 10;

#[derive(Serialize)]
pub struct Copied {
    pub tasks: u64,
    pub rows: u64,
    pub blobs: usize,
    /// The target had this very copy, so no task was written.
    pub already: bool,
    /// The blobs that could not be copied, each with its task and version.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<String>,
}

fn origin(checksums: &[Checksum]) -> String {
    Digest::of(format!("{checksums:?}").as_bytes()).to_string()
}

impl Store {
    /// Whether it is a copy that no server has run on.
    pub async fn is_backup(&self) -> Result<bool> {
        let is_served =
            self.database.fetch_optional("SELECT name FROM stamps LIMIT 1").await?.is_some();
        Ok(!is_served && self.setting(ORIGIN).await?.is_some())
    }

    pub async fn copy_to(&self, target: &Store) -> Result<Copied> {
        // A backup's source is open to its server, and so is not locked.
        let is_move = self.lock.is_some();
        let sqlite = if is_move { self } else { target };
        let mut tables = tables::list(&mut sqlite.database.acquire().await?).await?;
        let batches = tables.extract_if(.., |table| table.name == HELPER_BATCHES).next();
        let already = !target.epochs().await?.is_empty();
        let mut verified = HashSet::new();
        for _ in 0..if already { 0 } else { MOST_PASSES } {
            let began = Instant::now();
            let named = named_objects(&mut self.database.acquire().await?).await?;
            self.copy_objects(target, named, &mut verified).await?;
            if began.elapsed() < SHORT_PASS {
                break;
            }
        }

        let (mut from, mut to) = (self.begin_long().await?, target.begin_long().await?);
        let mut named = named_objects(&mut from).await?;
        let mut checksums = Vec::new();
        for table in &tables {
            let checksum = match already {
                true => table.checksum(&mut from).await,
                false => table.copy(&mut from, &mut to).await,
            };
            checksums.push(checksum.with_context(|| format!("cannot copy `{}`", table.name))?);
        }
        let tasks = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM tasks");
        let mut copied = Copied {
            tasks: tasks.fetch_one(&mut *from).await? as u64,
            rows: checksums.iter().map(|checksum| checksum.rows).sum(),
            blobs: named.len(),
            already,
            lost: Vec::new(),
        };
        if already {
            let is_same = target.setting(ORIGIN).await? == Some(origin(&checksums));
            ensure!(is_same, "the target has tasks already, and nothing is overwritten");
            // The source may have got back what was lost the first time.
            named = named_objects(&mut target.database.acquire().await?).await?;
            named.retain(|named| named.damage.is_some());
        } else {
            if let Some(batches) = batches.filter(|_| is_move) {
                batches.copy(&mut from, &mut to).await?;
            }
            copy_settings(&mut from, &mut to, origin(&checksums)).await?;
            // A node that is up on the target may have taken early objects for orphans.
            let present = target.objects(|_| true).await?;
            verified.retain(|object| present.contains(object));
        }
        from.rollback().await?;

        let suspects: Vec<_> =
            named.iter().filter(|named| named.damage.is_some()).cloned().collect();
        let mut faults = self.copy_objects(target, named, &mut verified).await?;
        // Sums and reports are deleted as soon as their round commits. The copy goes on without them.
        faults.retain(|(named, _)| is_blob(&named.object));
        self.confirm_lost(&faults).await?;
        for named in suspects.iter().filter(|named| verified.contains(&named.object)) {
            damage::clear(&mut to, named).await?;
        }
        copied.blobs -= faults.len();
        copied.lost = damage::record(&mut to, faults).await?;
        target.check_owner().await?;
        if !already {
            note_change(&mut to).await?;
        }
        to.commit().await?;
        if is_move {
            self.helper().forget_batches().await?;
        }
        Ok(copied)
    }

    /// Fails if another attempt would find these blobs, or would not need them.
    async fn confirm_lost(&self, faults: &[(NamedObject, Fault)]) -> Result<()> {
        self.check_owner().await?;
        for (NamedObject { task, object, digest, .. }, _) in faults {
            ensure!(
                self.named(task, *digest).await?.is_some_and(|now| now.object == *object),
                "a server has deleted object {object} meanwhile; try again, or raise its --blob-grace"
            );
        }
        Ok(())
    }

    /// A transaction that sees one moment, and may take its time.
    async fn begin_long(&self) -> Result<Transaction> {
        let mut transaction = self.database.begin().await?;
        transaction.allow_slow_queries();
        if self.database.is_postgres() {
            transaction.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
            transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0").await?;
        }
        Ok(transaction)
    }

    /// Gives those that the source does not have whole.
    async fn copy_objects(
        &self,
        target: &Store,
        mut named: Vec<NamedObject>,
        verified: &mut HashSet<String>,
    ) -> Result<Vec<(NamedObject, Fault)>> {
        named.retain(|named| !verified.contains(&named.object));
        let copy = async |named: NamedObject| {
            let copied = self.copy_object(target, &named).await;
            anyhow::Ok((copied.with_context(|| format!("cannot copy {}", named.object))?, named))
        };
        let mut copies = stream::iter(named).map(copy).buffer_unordered(OBJECTS_AT_ONCE);
        let mut faults = Vec::new();
        while let Some((fault, named)) = copies.try_next().await? {
            match fault {
                None => _ = verified.insert(named.object),
                Some(fault) => faults.push((named, fault)),
            }
        }
        Ok(faults)
    }

    /// Without a fault, the target has it now, as read back and checked against its hash.
    async fn copy_object(&self, target: &Store, named: &NamedObject) -> Result<Option<Fault>> {
        let NamedObject { object, digest, .. } = named;
        if target.get(object).await?.is_none() {
            match self.fetch(object, *digest).await {
                Ok(Ok(blob)) => target.put(object, blob.bytes).await?,
                Ok(Err(fault)) => return Ok(Some(fault)),
                Err(error) => {
                    // It is the object's fault only if the rest of the blob store works.
                    self.check_owner().await?;
                    tracing::warn!("{error}");
                    return Ok(Some(Fault::Unreadable));
                }
            }
        }
        target.read(object, *digest).await.context("at the target")?;
        Ok(None)
    }
}

/// The target keeps its own identity, so the two can never share a blob store.
async fn copy_settings(from: &mut Transaction, to: &mut Transaction, origin: String) -> Result<()> {
    let select = sqlx::query_as("SELECT name, value FROM settings");
    let mut settings: Vec<(String, String)> = select.fetch_all(&mut **from).await?;
    settings.retain(|(name, _)| ![OWNER, PAIRED, GENERATION, ORIGIN].contains(&name.as_str()));
    settings.push((ORIGIN.into(), origin));
    for (name, value) in settings {
        add_setting(&mut **to, &name, &value).await?;
    }
    Ok(())
}
