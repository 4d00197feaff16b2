//! One report: the hash by which it is known, and the column that holds its part for the helper.

use bytes::Bytes;
use covey_rounds::TokenSubject;
use covey_shared::Digest;
use covey_shared::batch::{BatchId, Part};
use covey_shared::evaluation::DedupTag;

use crate::StoreError;
use crate::error::damaged;

/// How many hex digits of a report's digest its receipt keeps.
pub(super) const RECEIPT_DIGITS: usize = 32;

/// A report on its way into a batch.
pub struct NewReport {
    pub(super) part: Part,
    pub(super) masked: Bytes,
    pub(super) digest: Digest,
    pub(super) subject: Option<TokenSubject>,
    pub(super) dedup_tag: Option<DedupTag>,
}

impl NewReport {
    /// It hashes the vector, which is heavy work for a large one.
    pub fn new(
        batch: BatchId,
        part: Part,
        masked: Bytes,
        subject: Option<TokenSubject>,
        dedup_tag: Option<DedupTag>,
    ) -> Self {
        Self { digest: digest(batch, &part, &masked), part, masked, subject, dedup_tag }
    }
}

pub(super) fn digest(batch: BatchId, part: &Part, masked: &[u8]) -> Digest {
    Digest::of_parts("covey stored report", &[&batch.0, &part.to_bytes(), masked])
}

pub(super) fn receipt(digest: Digest) -> String {
    hex::encode(&digest.0[..RECEIPT_DIGITS / 2])
}

pub(super) fn part_column(part: &Part) -> String {
    hex::encode(part.to_bytes())
}

pub(super) fn read_part(column: &str) -> Result<Part, StoreError> {
    let bytes = hex::decode(column).map_err(damaged)?;
    Part::from_bytes(&bytes).ok_or_else(|| damaged("a report's part has another length"))
}
