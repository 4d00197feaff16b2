//! Which reports a batch takes. A group of them is judged with a fixed number of queries, each of
//! which goes by an index, so a report costs the same in a batch of any size.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::time::SystemTime;

use covey_rounds::{Declined, TokenSubject, names};
use covey_shared::Digest;
use covey_shared::batch::BatchId;
use covey_shared::evaluation::DedupTag;
use covey_shared::privacy::DpGuarantee;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, FromRow};

use super::report::{NewReport, receipt};
use crate::columns::from_json;
use crate::error::damaged;
use crate::pool::Connection;
use crate::subjects::list;
use crate::{Store, StoreError, StoredTask};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    Now,
    /// These very bytes were stored before. Their batch may have committed since.
    Before,
}

/// The names under which the sender of a report counts.
#[derive(Clone, Copy)]
pub(super) struct Names {
    /// In `subjects`.
    pub subject: Option<Digest>,
    pub device: Option<Digest>,
    /// The subject's in `evaluators`.
    pub evaluator: Option<Digest>,
}

impl Names {
    pub fn in_evaluators(self) -> impl Iterator<Item = Digest> {
        self.device.into_iter().chain(self.evaluator)
    }
}

/// What a batch's row says about the reports that it takes.
pub(super) struct Intake<'a> {
    task: &'a StoredTask,
    id: BatchId,
    kind: String,
    pub version: u32,
    has_failed: bool,
    room: u32,
    guarantee: Option<DpGuarantee>,
    pub last_serial: i64,
}

/// What the store has of a group's senders.
#[derive(Default)]
struct Senders {
    subjects: HashMap<String, Subject>,
    /// The names that have a report in a training batch, or count for another's version or window.
    taken: HashSet<String>,
}

struct Subject {
    uploads: i64,
    is_barred: bool,
    counted_at: Option<SystemTime>,
}

/// Runs `select`, which ends in `IN`, for values that are hex. `$1` is `first`.
async fn among<Row: for<'r> FromRow<'r, AnyRow> + Send + Unpin>(
    connection: &mut Connection,
    select: &str,
    first: Option<&str>,
    values: impl Iterator<Item = impl Display>,
) -> Result<Vec<Row>, StoreError> {
    let values = list(&Vec::from_iter(values), |value| format!("'{value}'"));
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let select = sqlx::query_as(AssertSqlSafe(format!("{select} ({values})"))).persistent(false);
    let select = first.into_iter().fold(select, |select, first| select.bind(first));
    Ok(select.fetch_all(connection).await?)
}

impl<'a> Intake<'a> {
    /// `None` if the task has no such batch.
    pub async fn read(
        connection: &mut Connection,
        task: &'a StoredTask,
        id: BatchId,
    ) -> Result<Option<Self>, StoreError> {
        let select = "SELECT kind, version, state, max_reports - reports, expiry, promise, \
                      last_serial FROM batches WHERE id = $1 AND task = $2";
        let select = sqlx::query_as(select).bind(id.to_string()).bind(task.name());
        let row: Option<(String, i64, String, i64, i64, String, i64)> =
            select.fetch_optional(connection).await?;
        let Some((kind, version, state, room, expiry, guarantee, last_serial)) = row else {
            return Ok(None);
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let is_open = state == "open" && now < expiry as u64;
        Ok(Some(Self {
            task,
            id,
            kind,
            version: version as u32,
            has_failed: state == "failed",
            room: if is_open { room as u32 } else { 0 },
            guarantee: from_json(&guarantee)?,
            last_serial,
        }))
    }

    pub fn trains(&self) -> bool {
        self.kind == "train"
    }

    /// Whether a report costs its subject a participation. Only an exact evaluation is free.
    pub fn charges(&self) -> bool {
        self.kind != "evaluate" || self.guarantee.is_some()
    }

    fn names(&self, subject: Option<&TokenSubject>, dedup_tag: Option<DedupTag>) -> Names {
        let (task, version) = (&self.task.id, self.version);
        let dedup_tag = dedup_tag.filter(|tag| self.trains() || tag.version == version);
        let in_subjects = subject.map(|subject| names::subject(task, subject));
        Names {
            subject: in_subjects,
            device: dedup_tag.map(|tag| names::device(task, tag.version, &tag.digest)),
            evaluator: match self.charges() {
                true => in_subjects.filter(|_| !self.trains()),
                false => subject.map(|subject| names::evaluator(task, version, subject)),
            },
        }
    }

    pub fn names_of(&self, report: &NewReport) -> Names {
        self.names(report.subject.as_ref(), report.dedup_tag)
    }

    /// Those that may have only one report, in the batch or for its version or window.
    fn exclusive(&self, names: Names) -> impl Iterator<Item = String> + use<> {
        let subject = if self.trains() { names.subject } else { names.evaluator };
        names.device.into_iter().chain(subject).map(|name| name.to_string())
    }

    async fn senders(
        &self,
        connection: &mut Connection,
        names: &[Names],
    ) -> Result<Senders, StoreError> {
        let (task, id) = (Some(self.task.name()), self.id.to_string());
        let mut senders = Senders::default();
        let subjects = || names.iter().filter_map(|names| names.subject);
        let select = "SELECT subject, uploads, barred, counted_at, seated_in FROM subjects \
                      WHERE task = $1 AND subject IN";
        let rows: Vec<(String, i64, i64, Option<String>, String)> =
            among(connection, select, task, subjects()).await?;
        for (name, uploads, barred, time, last) in rows {
            // Its report may have been rejected, which leaves no other trace.
            if self.trains() && last == id {
                senders.taken.insert(name.clone());
            }
            let counted_at = time.as_deref().map(humantime::parse_rfc3339).transpose();
            let (is_barred, counted_at) = (barred != 0, counted_at.map_err(damaged)?);
            senders.subjects.insert(name, Subject { uploads, is_barred, counted_at });
        }
        if self.trains() {
            let select = "SELECT subject, batch FROM reports WHERE subject IN";
            let mut rows: Vec<(String, String)> =
                among(connection, select, None, subjects()).await?;
            let select = "SELECT device, batch FROM reports WHERE device IN";
            let devices = Vec::from_iter(names.iter().filter_map(|names| names.device));
            rows.extend(among(connection, select, None, devices.iter()).await?);
            rows.retain(|(_, batch)| *batch == id);
            senders.taken.extend(rows.into_iter().map(|(name, _)| name));
        } else {
            let select =
                "SELECT name, version FROM evaluators WHERE task = $1 AND counted = 1 AND name IN";
            let wanted = Vec::from_iter(names.iter().flat_map(|names| names.in_evaluators()));
            let mut rows: Vec<(String, i64)> =
                among(connection, select, task, wanted.iter()).await?;
            rows.retain(|&(_, version)| version == i64::from(self.version));
            senders.taken.extend(rows.into_iter().map(|(name, _)| name));
        }
        Ok(senders)
    }

    /// What holds in every batch comes first, so that nobody is sent on to the next one in vain.
    fn admit(&mut self, senders: &mut Senders, names: Names) -> Result<(), Declined> {
        let subject = names.subject.and_then(|name| senders.subjects.get(&name.to_string()));
        let is_taken = self.exclusive(names).any(|name| senders.taken.contains(&name));
        if subject.is_some_and(|subject| subject.is_barred) {
            return Err(Declined::Barred);
        }
        if !self.trains() && names.device.is_none() {
            return Err(Declined::NoDedupTag);
        }
        if !self.trains() && is_taken {
            let evaluates = self.kind == "evaluate";
            return Err(if evaluates {
                Declined::AlreadyEvaluated
            } else {
                Declined::AlreadyReported
            });
        }
        if let Some((subject, guarantee)) = subject.zip(self.guarantee)
            && subject.uploads >= i64::from(guarantee.max_participations)
        {
            return Err(Declined::BudgetSpent);
        }
        if self.room == 0 {
            return Err(Declined::Late);
        }
        if is_taken {
            return Err(Declined::InBatch);
        }
        if let Some(time) = subject.and_then(|subject| subject.counted_at).filter(|_| self.trains())
        {
            let age = time.elapsed().unwrap_or_default();
            let wait = self.task.task.round.min_interval.saturating_sub(age);
            if !wait.is_zero() {
                return Err(Declined::TooSoon(wait));
            }
        }
        self.room -= 1;
        senders.taken.extend(self.exclusive(names));
        Ok(())
    }

    /// What would become of each of the reports, which must differ, if they were stored in turn.
    pub async fn judge(
        &mut self,
        connection: &mut Connection,
        reports: &[&NewReport],
    ) -> Result<Vec<Result<Stored, Declined>>, StoreError> {
        if self.has_failed {
            return Ok(vec![Err(Declined::Late); reports.len()]);
        }
        let names = Vec::from_iter(reports.iter().map(|report| self.names_of(report)));
        let (id, mut senders) = (self.id.to_string(), self.senders(connection, &names).await?);
        // These come last and in this order, so that without a lock they still find a report that
        // is stored or committed meanwhile, and its own traces are not held against it.
        let select = "SELECT nonce, digest, batch FROM reports WHERE nonce IN";
        let nonces = Vec::from_iter(reports.iter().map(|report| report.part.nonce.to_string()));
        let mut rows: Vec<(String, String, String)> =
            among(connection, select, None, nonces.iter()).await?;
        rows.retain(|(.., batch)| *batch == id);
        let mut held: HashMap<_, _> =
            rows.into_iter().map(|(nonce, digest, _)| (nonce, digest)).collect();
        let select = "SELECT receipt FROM receipts WHERE batch = $1 AND receipt IN";
        let wanted = Vec::from_iter(reports.iter().map(|report| receipt(report.digest)));
        let receipts: HashSet<(String,)> =
            among(connection, select, Some(&id), wanted.iter()).await?.into_iter().collect();

        let judge = |((report, names), nonce): ((&&NewReport, Names), String)| {
            let digest = report.digest.to_string();
            if held.get(&nonce) == Some(&digest) || receipts.contains(&(receipt(report.digest),)) {
                return Ok(Stored::Before);
            }
            if held.contains_key(&nonce) {
                return Err(Declined::NonceTaken);
            }
            self.admit(&mut senders, names)?;
            held.insert(nonce, digest);
            Ok(Stored::Now)
        };
        Ok(reports.iter().zip(names).zip(nonces).map(judge).collect())
    }
}

impl Store {
    /// Whether the batch would take a report from this sender just now. It only reads.
    pub async fn may_report(
        &self,
        task: &StoredTask,
        id: BatchId,
        subject: Option<&TokenSubject>,
        dedup_tag: Option<DedupTag>,
    ) -> Result<Result<(), Declined>, StoreError> {
        let mut connection = self.database.acquire().await?;
        let Some(mut intake) = Intake::read(&mut connection, task, id).await? else {
            return Ok(Err(Declined::Late));
        };
        let names = intake.names(subject, dedup_tag);
        let mut senders = intake.senders(&mut connection, &[names]).await?;
        Ok(intake.admit(&mut senders, names))
    }
}
