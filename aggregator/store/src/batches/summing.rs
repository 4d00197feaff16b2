//! Sums a closed batch's masked vectors, fixes its list of reports, and stores what the helper's
//! release makes of that sum.

use bytes::Bytes;
use covey_rounds::record::CohortStats;
use covey_rounds::{BatchSpec, Sum};
use covey_shared::Digest;
use covey_shared::batch::{BatchId, Part};
use covey_shared::vector::{BLOCK, Layout, Sign, Vector};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::report::{digest, read_part};
use super::states::swap_state;
use super::uploads::PACK_BYTES;
use super::verifying::reject;
use crate::columns::{from_json, timestamp, to_json};
use crate::error::damaged;
use crate::objects::{SUMS_FOLDER, sum_column, take_values};
use crate::{NewBlob, Store, StoreError, StoredTask, evaluations, ledger, windows};

const ROWS_AT_ONCE: i64 = 2000;
/// The memory for packs that are being read, unless one alone is larger.
const READ_AHEAD_BYTES: usize = 32 << 20;

/// What came of trying to fix a batch's list of reports.
pub enum Fixing {
    Fixed {
        /// The sum of the masked vectors.
        masked: Vector,
        /// In the same order every time.
        parts: Vec<Part>,
        rejected: u32,
    },
    /// Fewer are left than the terms allow, so the batch is open again.
    TooFew,
    /// The helper has not seen them all.
    Unverified,
    /// Why a list that was fixed before can no longer be summed.
    Lost(String),
}

/// A batch's sum as it was read, with the values of an update taken out as a blob.
pub struct NewSum {
    sum: Sum,
    stats: CohortStats,
    values: Vec<NewBlob>,
}

impl NewSum {
    pub fn new(mut sum: Sum, stats: CohortStats) -> Self {
        Self { values: take_values(&mut sum), sum, stats }
    }
}

/// Where a report's vector is.
struct Entry {
    serial: i64,
    part: Part,
    digest: Digest,
    start: usize,
}

/// What has been read of a batch so far.
struct Reading {
    masked: Vector,
    parts: Vec<Part>,
    /// The serials of the reports whose vectors are missing or altered.
    lost: Vec<i64>,
}

impl Reading {
    fn add(&mut self, id: BatchId, pack: &[u8], entries: Vec<Entry>) {
        let layout = self.masked.layout();
        for Entry { serial, part, digest: expected, start } in entries {
            let vector = pack.get(start..).and_then(|rest| rest.get(..layout.upload_bytes()));
            let Some(vector) = vector.filter(|vector| digest(id, &part, vector) == expected) else {
                self.lost.push(serial);
                continue;
            };
            let lanes = layout.unpack(vector);
            for mut segment in self.masked.segments(layout.bytes().next_multiple_of(BLOCK)) {
                segment.combine(&lanes[segment.offset..], Sign::Plus);
            }
            self.parts.push(part);
        }
    }
}

impl Store {
    /// The next of a batch's reports, by the objects that hold them.
    async fn entries(
        &self,
        id: BatchId,
        after: i64,
    ) -> Result<Vec<(String, Vec<Entry>)>, StoreError> {
        let select = "SELECT serial, part, digest, object, start FROM reports \
                      WHERE batch = $1 AND serial > $2 ORDER BY serial LIMIT $3";
        let select = sqlx::query_as(select).bind(id.to_string()).bind(after).bind(ROWS_AT_ONCE);
        let rows: Vec<(i64, String, String, String, i64)> =
            select.fetch_all(&self.database).await?;
        let mut packs: Vec<(String, Vec<Entry>)> = Vec::new();
        for (serial, part, digest, object, start) in rows {
            let (part, digest) = (read_part(&part)?, digest.parse().map_err(damaged)?);
            let entry = Entry { serial, part, digest, start: start as usize };
            match packs.last_mut().filter(|(last, _)| *last == object) {
                Some((_, entries)) => entries.push(entry),
                None => packs.push((object, vec![entry])),
            }
        }
        Ok(packs)
    }

    async fn read_reports(&self, id: BatchId, layout: Layout) -> Result<Reading, StoreError> {
        let at_once = (READ_AHEAD_BYTES / layout.upload_bytes().max(PACK_BYTES)).max(1);
        let mut reading = Reading { masked: Vector::zeros(layout), parts: vec![], lost: vec![] };
        let mut after = 0;
        loop {
            let packs = self.entries(id, after).await?;
            let Some(last) = packs.last().and_then(|(_, entries)| entries.last()) else { break };
            after = last.serial;
            let read = |(object, entries): (String, Vec<Entry>)| async move {
                let pack: Bytes = self.get(&object).await?.unwrap_or_default();
                Ok::<_, StoreError>((pack, entries))
            };
            let mut packs = stream::iter(packs).map(read).buffered(at_once);
            while let Some((pack, entries)) = packs.try_next().await? {
                // On a disk that is unmounted everything is missing, and nothing is lost.
                if pack.is_empty() {
                    self.check_owner().await?;
                }
                let add = tokio::task::spawn_blocking(move || {
                    reading.add(id, &pack, entries);
                    reading
                });
                reading = add.await.expect("adding vectors does not panic");
            }
        }
        Ok(reading)
    }

    /// Reads every vector of a closed batch, and rejects those that are lost. Only then does it fix
    /// the list, so a loss costs no other report. For a batch that is fixed it gives the same again.
    pub async fn fix_batch(&self, task: &StoredTask, id: BatchId) -> Result<Fixing, StoreError> {
        let select = "SELECT spec, state, last_serial, unverified, rejected FROM batches \
                      WHERE id = $1 AND state IN ('open', 'closed', 'fixed')";
        let row: Option<(String, String, i64, i64, i64)> =
            sqlx::query_as(select).bind(id.to_string()).fetch_optional(&self.database).await?;
        let (spec, state, last_serial, unverified, rejected) = row.ok_or(StoreError::Superseded)?;
        if state == "open" {
            return Ok(Fixing::TooFew);
        }
        if unverified > 0 {
            return Ok(Fixing::Unverified);
        }
        let spec: BatchSpec = from_json(&spec)?;
        let terms = &spec.signed.terms;
        let Reading { masked, parts, lost } = self.read_reports(id, terms.layout).await?;
        let is_enough = parts.len() >= terms.min_reports as usize;
        let fixed = Fixing::Fixed { masked, parts, rejected: rejected as u32 + lost.len() as u32 };
        let loss = format!("the blob store has lost {} of a batch's reports", lost.len());
        if state == "fixed" {
            return Ok(if lost.is_empty() { fixed } else { Fixing::Lost(loss) });
        }

        let mut transaction = self.begin_as_host(task).await?;
        // An earlier call, which was given up, may have got here since this one began to read.
        let update = "UPDATE batches SET state = $4 WHERE id = $1 AND state = 'closed' \
                      AND last_serial = $2 AND rejected = $3";
        let update = sqlx::query(update).bind(id.to_string()).bind(last_serial).bind(rejected);
        let update = update.bind(if is_enough { "fixed" } else { "open" });
        if update.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(Fixing::Unverified);
        }
        let objects = reject(&mut transaction, task.name(), id, &lost).await?;
        if is_enough {
            ledger::enter(&mut transaction, task.name(), spec.guarantee).await?;
        }
        transaction.commit().await?;
        if !lost.is_empty() {
            tracing::error!(task = task.name(), "{loss}; the others still count");
            self.discard(objects).await;
        }
        Ok(if is_enough { fixed } else { Fixing::TooFew })
    }

    /// Stores the sum of a fixed batch, once. That of an update waits for its commit, as the sum of
    /// a cohort with the batch's id. Any other is committed here. It is safe to repeat.
    pub async fn end_batch(
        &self,
        task: &StoredTask,
        id: BatchId,
        NewSum { sum, stats, values }: &mut NewSum,
    ) -> Result<(), StoreError> {
        self.write(&format!("{}/{SUMS_FOLDER}", task.id), values).await?;
        let mut transaction = self.begin_as_host(task).await?;
        let state = if matches!(sum, Sum::Train(_)) { "summed" } else { "committed" };
        if !swap_state(&mut transaction, id, "fixed", state).await? {
            return Ok(());
        }
        match sum {
            Sum::Train(totals) => {
                let insert = "INSERT INTO cohorts (id, task, kind, state, node, clients, sealed, \
                              report, sum) SELECT $1, name, 'train', 'summed', host, $3, $4, $5, $6 \
                              FROM tasks WHERE name = $2";
                sqlx::query(insert)
                    .bind(id.to_string())
                    .bind(task.name())
                    .bind(i64::from(totals.clients))
                    .bind(timestamp())
                    .bind(to_json(stats))
                    .bind(sum_column(&values[0], totals))
                    .execute(&mut *transaction)
                    .await?;
            }
            Sum::Evaluate(evaluation, totals) => {
                evaluations::add(&mut transaction, task.name(), evaluation, totals).await?;
            }
            Sum::Report(spec, totals) => windows::add(&mut transaction, task, spec, totals).await?,
        }
        transaction.commit().await?;
        self.clear_reports(task).await;
        Ok(())
    }
}
