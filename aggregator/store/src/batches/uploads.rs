//! Stores reports. Those that arrive together share a transaction, and their vectors share
//! objects, so they share the waits for the disk too.

use std::collections::HashMap;

use bytes::Bytes;
use covey_rounds::Declined;
use covey_shared::Digest;
use covey_shared::batch::BatchId;
use covey_shared::vector::{Layout, Width};
use sqlx::AssertSqlSafe;

use super::report::{NewReport, part_column};
use super::rules::{Intake, Stored};
use crate::columns::timestamp;
use crate::error::damaged;
use crate::objects::REPORTS_FOLDER;
use crate::pool::Transaction;
use crate::subjects::{self, list};
use crate::{Blob, NewBlob, Store, StoreError, StoredTask, evaluations};

/// The most that a pack holds, unless one vector is larger.
pub(super) const PACK_BYTES: usize = 2 << 20;

type Verdict = Result<Stored, Declined>;

/// A report that has passed the rules, and where its vector is among the packs.
struct Placed<'a> {
    report: &'a NewReport,
    pack: usize,
    start: usize,
}

async fn pack(groups: Vec<Vec<Bytes>>) -> Vec<NewBlob> {
    let pack = |vectors: Vec<Bytes>| match &vectors[..] {
        [one] => Blob::new(one.clone()).into(),
        several => Blob::new(several.concat()).into(),
    };
    let packs = tokio::task::spawn_blocking(move || groups.into_iter().map(pack).collect());
    packs.await.expect("hashing does not panic")
}

/// Writes the rows of reports and of their packs, and counts them.
async fn insert(
    transaction: &mut Transaction,
    id: BatchId,
    intake: &Intake<'_>,
    reports: &[Placed<'_>],
    packs: &[NewBlob],
) -> Result<(), StoreError> {
    // Every value is hex, a number or a name of Covey's own, so it is safe in a statement.
    let text = |name: Option<Digest>| name.map_or("NULL".into(), |name| format!("'{name}'"));
    let numbered = Vec::from_iter((intake.last_serial + 1..).zip(reports));
    let report_rows = list(&numbered, |(serial, Placed { report, pack, start })| {
        let (nonce, part) = (report.part.nonce, part_column(&report.part));
        let (names, digest, object) =
            (intake.names_of(report), report.digest, packs[*pack].object());
        let [subject, device] =
            [names.subject.filter(|_| intake.charges()), names.device].map(text);
        format!(
            "($1, {serial}, '{nonce}', '{part}', '{digest}', '{object}', {start}, {subject}, {device})"
        )
    });
    let by_pack = Vec::from_iter(numbered.chunk_by(|(_, a), (_, b)| a.pack == b.pack));
    let pack_rows = list(&by_pack, |reports| {
        let ((first, placed), (last, _)) = (reports[0], reports[reports.len() - 1]);
        let pack = &packs[placed.pack];
        format!("($1, {first}, {last}, '{}', '{}')", pack.object(), pack.blob.digest)
    });
    for insert in [
        format!(
            "INSERT INTO reports (batch, serial, nonce, part, digest, object, start, subject, \
             device) VALUES {report_rows}"
        ),
        format!(
            "INSERT INTO packs (batch, first_serial, last_serial, object, digest) VALUES {pack_rows}"
        ),
    ] {
        let insert = sqlx::query(AssertSqlSafe(insert)).persistent(false).bind(id.to_string());
        insert.execute(&mut **transaction).await?;
    }
    let update = "UPDATE batches SET last_serial = last_serial + $2, reports = reports + $2, \
                  unverified = unverified + $2, first_report = COALESCE(first_report, $3) \
                  WHERE id = $1";
    let update = sqlx::query(update).bind(id.to_string()).bind(reports.len() as i64);
    update.bind(timestamp()).execute(&mut **transaction).await?;
    Ok(())
}

/// A sender counts from the moment that its report is stored, since it will not be back to hear more.
async fn note_senders(
    transaction: &mut Transaction,
    task: &str,
    id: BatchId,
    intake: &Intake<'_>,
    reports: &[Placed<'_>],
) -> Result<(), StoreError> {
    let names = || reports.iter().map(|placed| intake.names_of(placed.report));
    let in_subjects = Vec::from_iter(names().filter_map(|names| names.subject));
    if intake.charges() {
        subjects::add_members(transaction, task, id.into(), &in_subjects).await?;
    }
    if intake.trains() {
        return subjects::count(transaction, task, &in_subjects).await;
    }
    let names = Vec::from_iter(names().flat_map(|names| names.in_evaluators()));
    evaluations::add_names(transaction, task, id.into(), intake.version, &names, true).await
}

impl Store {
    /// That of the batch's vectors. `None` if it has failed, or the task has no such batch.
    pub async fn batch_layout(
        &self,
        task: &str,
        id: BatchId,
    ) -> Result<Option<Layout>, StoreError> {
        let select = "SELECT bits, lanes, totals FROM batches WHERE id = $1 AND task = $2 AND state <> 'failed'";
        let select = sqlx::query_as::<_, (i64, i64, i64)>(select).bind(id.to_string()).bind(task);
        let Some((bits, values, totals)) = select.fetch_optional(&self.database).await? else {
            return Ok(None);
        };
        let width = Width::from_bits(bits as u8).ok_or_else(|| damaged("a batch has no ring"))?;
        Ok(Some(Layout { width, values: values as usize, totals: totals as usize }))
    }

    /// Stores those of the reports that the batch takes, and says what became of each. Their vectors
    /// must have [`Self::batch_layout`]. Any node may call it, and it is safe to repeat.
    pub async fn add_reports(
        &self,
        task: &StoredTask,
        id: BatchId,
        reports: &[NewReport],
    ) -> Result<Vec<Verdict>, StoreError> {
        let mut verdicts = HashMap::new();
        let is_first =
            |report: &&NewReport| verdicts.insert(report.digest, Err(Declined::Late)).is_none();
        let mut new = Vec::from_iter(reports.iter().filter(is_first));
        // They are judged twice, so that no vector is written for what is plainly refused.
        let mut connection = self.database.acquire().await?;
        if let Some(mut intake) = Intake::read(&mut connection, task, id).await? {
            let judged = intake.judge(&mut connection, &new).await?;
            verdicts.extend(new.iter().map(|report| report.digest).zip(judged));
        }
        drop(connection);
        new.retain(|report| verdicts[&report.digest] == Ok(Stored::Now));
        if !new.is_empty() {
            let judged = self.write_reports(task, id, &new).await?;
            verdicts.extend(new.iter().map(|report| report.digest).zip(judged));
        }
        let take = |report: &NewReport| {
            let verdict = verdicts[&report.digest];
            verdicts.insert(report.digest, verdict.map(|_| Stored::Before));
            verdict
        };
        Ok(reports.iter().map(take).collect())
    }

    async fn write_reports(
        &self,
        task: &StoredTask,
        id: BatchId,
        reports: &[&NewReport],
    ) -> Result<Vec<Verdict>, StoreError> {
        let length = reports[0].masked.len();
        let per_pack = (PACK_BYTES / length.max(1)).max(1);
        let vectors = |few: &[&NewReport]| few.iter().map(|report| report.masked.clone()).collect();
        let mut packs = pack(reports.chunks(per_pack).map(vectors).collect()).await;
        self.write(&format!("{}/{REPORTS_FOLDER}", task.id), &mut packs).await?;

        let mut transaction = self.begin_on(task).await?;
        let intake = Intake::read(&mut transaction, task, id).await?;
        let mut intake = intake.ok_or(StoreError::Superseded)?;
        let verdicts = intake.judge(&mut transaction, reports).await?;
        let taken = (0..reports.len()).filter(|&i| verdicts[i] == Ok(Stored::Now));
        let place = |i: usize| Placed {
            report: reports[i],
            pack: i / per_pack,
            start: i % per_pack * length,
        };
        let placed = Vec::from_iter(taken.map(place));
        if placed.is_empty() {
            transaction.rollback().await?;
        } else {
            insert(&mut transaction, id, &intake, &placed, &packs).await?;
            note_senders(&mut transaction, task.name(), id, &intake, &placed).await?;
            transaction.commit().await?;
        }
        let unused = (0..packs.len()).filter(|&pack| placed.iter().all(|each| each.pack != pack));
        self.delete_objects(unused.map(|pack| packs[pack].object().into()).collect()).await;
        Ok(verdicts)
    }
}
