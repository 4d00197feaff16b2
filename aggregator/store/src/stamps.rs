//! Notices a database and a blob store that do not belong together in time, and from then on keeps
//! what another copy of the database may need.
//!
//! After the database changes, a node adds a *stamp*: a row, and then an empty object of the same
//! name. A stamp without a row was written for another copy of the database, so this one is older
//! or is served beside that copy. A missing stamp means that the blob store is the older.
//! Either way the database begins a new [`Generation`].

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::TryStreamExt;

use super::columns::{from_json, to_json};
use super::generation::{Generation, STAMP_FOLDER};
use super::objects::{is_sum, named_objects};
use super::pool::Connection;
use super::store::add_setting;
use super::{METRICS, Store, StoreError};

/// The setting that holds the [`Generation`].
pub(super) const GENERATION: &str = "generation";
/// Rows outlive their objects by this many stamps, for a slow listing or a write that lands late.
const SPARE_ROWS: i64 = 1000;

/// What a blob store has refused to delete is tried again a few at a time.
const MOST_DELETED: usize = 32;
/// How often an idle node looks for another copy's stamps.
pub const COMPARE_PERIOD: Duration = Duration::from_secs(5);
/// Within this, a server that runs on another copy has seen a stamp and left one in answer.
const NOTICE_TIME: Duration = COMPARE_PERIOD.saturating_mul(2);

const OLDER_DATABASE: &str = "another copy of the database has used the blob store, so this one is \
                              older than its blobs or is served beside that copy";
const OLDER_BLOBS: &str = "the blob store is older than the database";

struct Stamp {
    name: String,
    number: i64,
    written: SystemTime,
}

/// What the two stores say of each other.
struct Comparison {
    generation: Generation,
    /// Those in the blob store that bear on this generation.
    stamps: Vec<Stamp>,
    /// The number of the last that the database knows to have been written, or 0.
    last: i64,
    difference: Option<&'static str>,
}

impl Store {
    /// As this process last read it.
    pub(super) fn generation(&self) -> Generation {
        self.pairing.generation.borrow().clone()
    }

    /// What an operator should hear if the two stores have been found to differ.
    pub fn mismatch(&self) -> Option<String> {
        self.generation().warning()
    }

    async fn read_generation(&self) -> Result<Generation, StoreError> {
        match self.setting(GENERATION).await? {
            Some(json) => from_json(&json),
            None => Ok(Generation::first(self.database_id().await?)),
        }
    }

    async fn stamps(&self) -> Result<Vec<Stamp>, StoreError> {
        let parse = |object: object_store::ObjectMeta| {
            let name = String::from(object.location);
            Some(Stamp {
                number: name.split('-').nth(1)?.parse().ok()?,
                name,
                written: object.last_modified.into(),
            })
        };
        let objects: Vec<_> = self.blobs.list(Some(&STAMP_FOLDER.into())).try_collect().await?;
        Ok(objects.into_iter().filter_map(parse).collect())
    }

    /// When the last stamp was written, by the blob store's own clock.
    pub async fn last_stamped(&self) -> Result<Option<SystemTime>, StoreError> {
        Ok(self.stamps().await?.into_iter().map(|stamp| stamp.written).max())
    }

    /// Other nodes go on stamping. So what must be listed is read before the listing, and what may
    /// be listed after it.
    async fn compare_once(&self) -> Result<Comparison, StoreError> {
        let generation = self.read_generation().await?;
        let select =
            "SELECT COALESCE(MAX(number), 0) FROM stamps WHERE written = 1 AND name LIKE $1";
        let select =
            sqlx::query_scalar(select).bind(format!("{STAMP_FOLDER}/{}-%", generation.prefix));
        let last: i64 = select.fetch_one(&self.database).await?;
        let mut stamps = self.stamps().await?;
        self.check_owner().await?;
        stamps.retain(|stamp| generation.may_delete(&stamp.name));
        let numbers = || stamps.iter().map(|stamp| stamp.number);
        let select = sqlx::query_scalar("SELECT name FROM stamps WHERE number >= $1");
        let select = select.bind(numbers().min().unwrap_or(i64::MAX));
        let known: HashSet<String> = select.fetch_all(&self.database).await?.into_iter().collect();
        // A backup that only ever adds objects brings back stamps whose rows are long gone.
        let select = sqlx::query_scalar("SELECT COALESCE(MIN(number), 0) FROM stamps");
        let forgotten = 1..select.fetch_one(&self.database).await?;
        let is_foreign =
            |stamp: &Stamp| !known.contains(&stamp.name) && !forgotten.contains(&stamp.number);
        let difference = if numbers().max().unwrap_or(0) < last {
            Some(OLDER_BLOBS)
        } else {
            stamps.iter().any(is_foreign).then_some(OLDER_DATABASE)
        };
        Ok(Comparison { generation, stamps, last, difference })
    }

    /// Gives a comparison without a difference, after a new generation has begun if need be.
    async fn reconcile(&self) -> Result<Comparison, StoreError> {
        loop {
            let mut found = self.compare_once().await?;
            if found.difference.is_some() {
                // A listing is not of one moment.
                found = self.compare_once().await?;
            }
            let Some(difference) = found.difference else {
                self.adopt_generation(&found.generation);
                return Ok(found);
            };
            self.begin_generation(&found.generation, difference).await?;
        }
    }

    fn adopt_generation(&self, generation: &Generation) {
        let before = self.pairing.generation.send_replace(generation.clone());
        METRICS.mismatch.set(generation.mismatch.is_some().into());
        if let Some(warning) = generation.warning().filter(|_| before.prefix != generation.prefix) {
            tracing::warn!("{warning}");
        }
    }

    /// Compares the two stores, and gives the generation that says what may be deleted now.
    pub(super) async fn current_generation(&self) -> Result<Generation, StoreError> {
        Ok(self.reconcile().await?.generation)
    }

    /// Looks for another copy's stamps.
    pub async fn compare(&self) -> Result<(), StoreError> {
        self.reconcile().await.map(drop)
    }

    /// It does nothing if another node has ended `old` already.
    async fn begin_generation(&self, old: &Generation, difference: &str) -> Result<(), StoreError> {
        let new = Generation::after(difference);
        let mut transaction = self.database.begin().await?;
        let swap = "INSERT INTO settings (name, value) VALUES ($1, $2) \
                    ON CONFLICT (name) DO UPDATE SET value = $2 WHERE settings.value LIKE $3";
        let swap = sqlx::query(swap).bind(GENERATION).bind(to_json(&new));
        let swapped = swap.bind(format!("%{}%", old.prefix)).execute(&mut *transaction).await?;
        if swapped.rows_affected() == 1 {
            // No database has a row for this one, so every copy that is left behind will notice.
            self.put(&old.new_stamp(0), Bytes::new()).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Resolves once there is a change to stamp.
    pub async fn changed(&self) {
        self.database.committed().await;
    }

    /// Leaves a trace in the blob store that no earlier copy of the database has a row for.
    pub async fn stamp(&self) -> Result<(), StoreError> {
        let Comparison { generation, stamps, last, .. } = self.reconcile().await?;
        let select = sqlx::query_scalar("SELECT COALESCE(MAX(number), 0) + 1 FROM stamps");
        let number: i64 = select.fetch_one(&self.database).await?;
        let name = generation.new_stamp(number);
        let insert = sqlx::query("INSERT INTO stamps (name, number) VALUES ($1, $2)");
        insert.bind(&name).bind(number).execute(&self.database).await?;
        self.put(&name, Bytes::new()).await?;
        self.check_owner().await?;
        let oldest = stamps.iter().map(|stamp| stamp.number).min().unwrap_or(number);
        let mut transaction = self.database.begin().await?;
        let update = sqlx::query("UPDATE stamps SET written = 1 WHERE name = $1");
        update.bind(&name).execute(&mut *transaction).await?;
        let delete = sqlx::query("DELETE FROM stamps WHERE number < $1");
        delete.bind(oldest - SPARE_ROWS).execute(&mut *transaction).await?;
        transaction.commit_unstamped().await?;
        // A database that had no stamp yet has no copy that is being served.
        let wait = if last > 0 { NOTICE_TIME } else { Duration::ZERO };
        self.pairing.noticed.get_or_init(|| Instant::now() + wait);

        let old = stamps.into_iter().filter(|stamp| stamp.number < last).take(MOST_DELETED);
        self.delete_objects(old.map(|stamp| stamp.name).collect()).await;
        Ok(())
    }

    /// Waits until a server that runs on another copy of the database must have noticed this one.
    /// A copy of an idle database lacks no stamp, so until then it passes for the original.
    pub(super) async fn until_noticed(&self) {
        if let Some(&noticed) = self.pairing.noticed.get() {
            tokio::time::sleep_until(noticed.into()).await;
        }
    }

    /// Stores the first generation, which says that stamps tell the database's whole story.
    pub(super) async fn begin_stamps(&self, connection: &mut Connection) -> Result<(), StoreError> {
        let first = to_json(&Generation::first(self.database_id().await?));
        add_setting(connection, GENERATION, &first).await.map(drop)
    }

    /// For data of format 1, which has no stamps. Blobs that no row names and that were written
    /// after the database's last version are then the only sign of a newer copy. Each start does
    /// this until one has finished it.
    pub(super) async fn compare_unstamped(&self) -> Result<(), StoreError> {
        if self.setting(GENERATION).await?.is_some() {
            return Ok(());
        }
        let first = Generation::first(self.database_id().await?);
        let select = sqlx::query_scalar("SELECT COALESCE(MAX(time), '') FROM versions");
        let last: String = select.fetch_one(&self.database).await?;
        let last = humantime::parse_rfc3339(&last).unwrap_or(SystemTime::UNIX_EPOCH);
        let mut later = self.objects(|written| written > last).await?;
        for named in named_objects(&mut self.database.acquire().await?).await? {
            later.remove(&named.object);
        }
        // A node that started at the same time may be writing already.
        if later.iter().any(|object| !is_sum(object) && !first.has_written(object)) {
            return self.begin_generation(&first, OLDER_DATABASE).await;
        }
        let mut transaction = self.database.begin().await?;
        self.begin_stamps(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Makes this database the only one that matters, so that it may delete any object again.
    /// If the two stores differed, it sweeps, and gives how many objects that deleted.
    pub async fn reclaim(&self, now: SystemTime) -> Result<Option<usize>, StoreError> {
        // The operator has heard the warning.
        self.pairing.generation.send_replace(self.read_generation().await?);
        let mut generation = self.current_generation().await?;
        if generation.mismatch.take().is_none() {
            return Ok(None);
        }
        for stamp in self.stamps().await? {
            if !generation.has_written(&stamp.name) {
                self.delete_object(&stamp.name).await?;
            }
        }
        let update =
            sqlx::query("UPDATE settings SET value = $2 WHERE name = $1 AND value LIKE $3");
        let update = update.bind(GENERATION).bind(to_json(&generation));
        update.bind(format!("%{}%", generation.prefix)).execute(&self.database).await?;
        // Objects are dated by the blob store's clock, which a fresh stamp shows.
        self.stamp().await?;
        let now = self.last_stamped().await?.map_or(now, |stamped| stamped.min(now));
        Ok(Some(self.sweep(now).await?))
    }
}
