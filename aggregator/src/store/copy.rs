//! Copies all data to another store, for `covey move` and `covey backup`. One of the two is SQLite.
//!
//! Objects go first, and the rows follow in one transaction. So a copy that is cut short leaves no
//! task behind, and running it again takes up the objects that are there.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use covey_shared::Digest;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use serde::Serialize;
use sqlx::Executor;

use super::blobs::{NamedObject, named_objects};
use super::bucket::{OWNER, PAIRED};
use super::tables::{self, Checksum};
use super::{Store, Transaction};

/// The setting by which a copy knows that it has been made before: a hash of the rows copied.
const ORIGIN: &str = "copied-from";
const OBJECTS_AT_ONCE: usize = 4;
/// A source in use gains objects while they are copied. Passes go on until one is this short.
const SHORT_PASS: Duration = Duration::from_secs(2);
const MOST_PASSES: usize = 10;

#[derive(Clone, Copy, Serialize)]
pub struct Copied {
    pub tasks: u64,
    pub rows: u64,
    pub blobs: usize,
    /// The target had this very copy, so nothing was written.
    pub already: bool,
}

fn origin(checksums: &[Checksum]) -> String {
    Digest::of(format!("{checksums:?}").as_bytes()).to_string()
}

impl Store {
    pub async fn copy_to(&self, target: &Store) -> Result<Copied> {
        let sqlite = if self.lock.is_some() { self } else { target };
        let tables = tables::list(&mut *sqlite.database.acquire().await?).await?;
        let already = !target.epochs().await?.is_empty();
        let mut verified = HashSet::new();
        for _ in 0..if already { 0 } else { MOST_PASSES } {
            let began = Instant::now();
            let named = named_objects(&mut *self.database.acquire().await?).await?;
            self.copy_objects(target, named, &mut verified).await?;
            if began.elapsed() < SHORT_PASS {
                break;
            }
        }

        let (mut from, mut to) = (self.begin_long().await?, target.begin_long().await?);
        let named = named_objects(&mut from).await?;
        let mut checksums = Vec::new();
        for table in &tables {
            let checksum = match already {
                true => table.checksum(&mut from).await,
                false => table.copy(&mut from, &mut to).await,
            };
            checksums.push(checksum.with_context(|| format!("cannot copy `{}`", table.name))?);
        }
        let tasks = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM tasks");
        let copied = Copied {
            tasks: tasks.fetch_one(&mut *from).await? as u64,
            rows: checksums.iter().map(|checksum| checksum.rows).sum(),
            blobs: named.len(),
            already,
        };
        if already {
            let is_same = target.setting(ORIGIN).await? == Some(origin(&checksums));
            ensure!(is_same, "the target has tasks already, and nothing is overwritten");
            return Ok(copied);
        }

        // The target keeps its own identity, so the two can never share a blob store.
        let select = "SELECT name, value FROM settings WHERE name NOT IN ($1, $2, $3)";
        let select = sqlx::query_as(select).bind(OWNER).bind(PAIRED).bind(ORIGIN);
        let mut settings: Vec<(String, String)> = select.fetch_all(&mut *from).await?;
        settings.push((ORIGIN.into(), origin(&checksums)));
        from.rollback().await?;
        for (name, value) in settings {
            let insert =
                "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING";
            sqlx::query(insert).bind(name).bind(value).execute(&mut *to).await?;
        }

        // A node that is up on the target may have taken early objects for orphans.
        let present = target.objects(|_| true).await?;
        verified.retain(|object| present.contains(object));
        let missing = self.copy_objects(target, named, &mut verified).await?;
        // A sum is deleted as soon as its round commits. Without it, the copy runs that round again.
        if let Some(NamedObject { object, .. }) = missing.iter().find(|named| !named.is_sum) {
            anyhow::bail!(
                "the blob store has no object {object}. If a server deleted it just now, try again \
                 or raise its --blob-grace"
            );
        }
        to.commit().await?;
        Ok(copied)
    }

    /// A transaction that sees one moment, and may take its time.
    async fn begin_long(&self) -> Result<Transaction> {
        let mut transaction = self.database.begin().await?;
        if transaction.backend_name() == "PostgreSQL" {
            transaction.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
            transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0").await?;
        }
        Ok(transaction)
    }

    /// Gives those that the source does not have.
    async fn copy_objects(
        &self,
        target: &Store,
        mut named: Vec<NamedObject>,
        verified: &mut HashSet<String>,
    ) -> Result<Vec<NamedObject>> {
        named.retain(|named| !verified.contains(&named.object));
        let copy = async |named: NamedObject| {
            let copied = self.copy_object(target, &named).await;
            anyhow::Ok((copied.with_context(|| format!("cannot copy {}", named.object))?, named))
        };
        let mut copies = stream::iter(named).map(copy).buffer_unordered(OBJECTS_AT_ONCE);
        let mut missing = Vec::new();
        while let Some((is_there, named)) = copies.try_next().await? {
            if is_there { _ = verified.insert(named.object) } else { missing.push(named) }
        }
        Ok(missing)
    }

    /// Returns whether the target has it now, as read back and checked against its hash.
    async fn copy_object(&self, target: &Store, named: &NamedObject) -> Result<bool> {
        let NamedObject { object, digest, .. } = named;
        if target.get(object).await?.is_none() {
            let Some(bytes) = self.get(object).await? else { return Ok(false) };
            ensure!(Digest::of(&bytes) == *digest, "the source does not match its hash");
            target.blobs.put(&object.as_str().into(), bytes.into()).await?;
        }
        target.read(object, *digest).await.context("at the target")?;
        Ok(true)
    }
}
