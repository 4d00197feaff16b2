//! Graphs, weights and sums: bytes that are known by their hashes, and the rows that name the
//! objects in which they are kept.

use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_rounds::Sum;
use covey_shared::Digest;
use covey_shared::encoding::Aggregate;
use serde::{Deserialize, Serialize};

use super::StoreError;
use super::columns::{from_json, to_json};
use super::error::damaged;
use super::pool::{Connection, Transaction};

/// An object that no row names for this long after it was written will never be named.
pub const ORPHAN_AGE: Duration = Duration::from_secs(60 * 60);

/// These two are within a task's folder, for the objects that only wait for a commit.
pub(super) const SUMS_FOLDER: &str = "sums";
pub(super) const REPORTS_FOLDER: &str = "reports";

#[derive(Clone)]
pub struct Blob {
    pub digest: Digest,
    pub bytes: Bytes,
}

impl Blob {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { digest: Digest::of(&bytes), bytes }
    }
}

/// A blob on its way into the store. It remembers its object, so a retry does not write it again.
pub struct NewBlob {
    pub(super) blob: Blob,
    pub(super) written: Option<(String, Instant)>,
}

impl From<Blob> for NewBlob {
    fn from(blob: Blob) -> Self {
        Self { blob, written: None }
    }
}

impl NewBlob {
    pub(super) fn object(&self) -> &str {
        &self.written.as_ref().expect("a blob is written before a row names it").0
    }
}

/// Makes written blobs the task's. If it has one already, the new object takes the place of the old
/// one, which may be damaged, and leaves that an orphan.
pub(super) async fn insert_blobs(
    transaction: &mut Transaction,
    task: &str,
    blobs: &[NewBlob],
) -> Result<(), StoreError> {
    for new in blobs {
        sqlx::query(
            "INSERT INTO blobs (task, digest, object, bytes) VALUES ($1, $2, $3, $4) \
             ON CONFLICT (task, digest) DO UPDATE SET object = $3, bytes = $4, damage = NULL",
        )
        .bind(task)
        .bind(new.blob.digest.to_string())
        .bind(new.object())
        .bind(new.blob.bytes.len() as i64)
        .execute(&mut **transaction)
        .await?;
    }
    Ok(())
}

/// The `sum` column. The values are an object, from [`Aggregate::take_values`].
#[derive(Serialize, Deserialize)]
pub struct StoredSum {
    pub(super) object: String,
    pub(super) digest: Digest,
    pub(super) totals: Aggregate,
}

/// Takes the values out of an update's sum, to be written as an object. No other sum has any.
pub(super) fn take_values(sum: &mut Sum) -> Vec<NewBlob> {
    match sum {
        Sum::Train(totals) => vec![Blob::new(totals.take_values()).into()],
        _ => Vec::new(),
    }
}

pub(super) fn sum_column(values: &NewBlob, totals: &Aggregate) -> String {
    let (object, digest) = (values.object().into(), values.blob.digest);
    to_json(&StoredSum { object, digest, totals: totals.clone() })
}

/// An object that a row names: a blob's, a sum's, or a pack of reports.
#[derive(Clone)]
pub(super) struct NamedObject {
    pub task: String,
    pub object: String,
    pub digest: Digest,
    /// Known only of a blob, and not of one from format 1.
    pub bytes: Option<u64>,
    /// What a read has found wrong with it.
    pub damage: Option<String>,
}

type BlobRow = (String, String, String, Option<i64>, Option<String>);

impl NamedObject {
    pub fn from_row((task, object, digest, bytes, damage): BlobRow) -> Result<Self, StoreError> {
        let (digest, bytes) = (digest.parse().map_err(damaged)?, bytes.map(|bytes| bytes as u64));
        Ok(Self { task, object, digest, bytes, damage })
    }
}

/// Of every task, with the short-lived sums and reports first. Any other object is an orphan.
pub(super) async fn named_objects(
    connection: &mut Connection,
) -> Result<Vec<NamedObject>, StoreError> {
    connection.allow_slow_queries();
    let mut named = Vec::new();
    let sums = sqlx::query_as::<_, (String, String)>(
        "SELECT task, sum FROM cohorts WHERE sum IS NOT NULL",
    );
    for (task, sum) in sums.fetch_all(&mut *connection).await? {
        let StoredSum { object, digest, .. } = from_json(&sum)?;
        named.push(NamedObject { task, object, digest, bytes: None, damage: None });
    }
    let packs = "SELECT task, object, digest FROM packs JOIN batches ON id = batch";
    for (task, object, digest) in sqlx::query_as(packs).fetch_all(&mut *connection).await? {
        named.push(NamedObject::from_row((task, object, digest, None, None))?);
    }
    let blobs = sqlx::query_as("SELECT task, object, digest, bytes, damage FROM blobs");
    for row in blobs.fetch_all(connection).await? {
        named.push(NamedObject::from_row(row)?);
    }
    Ok(named)
}

pub(super) fn is_sum(object: &str) -> bool {
    object.split('/').nth(1) == Some(SUMS_FOLDER)
}

/// Otherwise it is a sum or a pack of reports, whose loss shows when its round reads it.
pub(super) fn is_blob(object: &str) -> bool {
    object.split('/').count() == 2
}
