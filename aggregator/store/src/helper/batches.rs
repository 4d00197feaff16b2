//! The queries on a helper's batches. Each names the aggregator, so none can reach another's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use covey_shared::Digest;
use zeroize::Zeroizing;

use super::secrets;
use super::store::HelperStore;
use crate::error::{StoreError, damaged};

const HELD: &str = "
    SELECT aggregator, COUNT(*), CAST(SUM(bytes) AS BIGINT) FROM helper_batches GROUP BY aggregator";
const HELD_BY_ONE: &str =
    "SELECT COUNT(*), CAST(SUM(bytes) AS BIGINT) FROM helper_batches WHERE aggregator = $1";

/// A batch that was discarded and opened again has another key, which this release did not use.
const RELEASE: &str = "
    UPDATE helper_batches SET list = $4, answer = $5, secret = NULL
    WHERE aggregator = $1 AND digest = $2 AND key = $3 AND list IS NULL";

const EXPIRED: &str = "
    SELECT 1 FROM helper_batches WHERE expiry <= $1 AND (list IS NULL OR expiry <= $2) LIMIT 1";
const EXPIRE: &str =
    "DELETE FROM helper_batches WHERE expiry <= $1 AND (list IS NULL OR expiry <= $2)";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BatchName {
    pub aggregator: String,
    /// Of the terms.
    pub digest: Digest,
}

pub struct HelperBatch {
    pub signed: Vec<u8>,
    pub state: HelperBatchState,
}

pub enum HelperBatchState {
    Open { secret: Zeroizing<Vec<u8>> },
    Released,
}

/// What opens a batch.
pub struct NewKeyPair<'a> {
    pub key: &'a [u8],
    pub secret: &'a [u8],
    pub signed: &'a [u8],
    pub expiry: u64,
    /// Of the batch's answer.
    pub bytes: u64,
}

/// The most that one aggregator's batches may take, open or released.
#[derive(Clone, Copy, Debug)]
pub struct BatchQuota {
    pub batches: u64,
    pub bytes: u64,
}

pub enum Added {
    Now,
    Already,
    OverQuota,
}

pub struct Held {
    pub aggregator: String,
    pub batches: i64,
    pub bytes: i64,
}

fn clamped(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl HelperStore {
    pub async fn batch(&self, name: &BatchName) -> Result<Option<HelperBatch>, StoreError> {
        let select =
            "SELECT signed, list, secret FROM helper_batches WHERE aggregator = $1 AND digest = $2";
        let select = sqlx::query_as(select).bind(&name.aggregator).bind(name.digest.to_string());
        let row: Option<(String, Option<String>, Option<String>)> =
            select.fetch_optional(&self.database).await?;
        let Some((signed, list, secret)) = row else { return Ok(None) };
        let state = match (list, secret) {
            (Some(_), _) => HelperBatchState::Released,
            (None, Some(secret)) => {
                HelperBatchState::Open { secret: secrets::from_column(secret)? }
            }
            (None, None) => return Err(damaged("an open batch has no key")),
        };
        Ok(Some(HelperBatch { signed: BASE64.decode(signed).map_err(damaged)?, state }))
    }

    pub async fn add_batch(
        &self,
        name: &BatchName,
        pair: NewKeyPair<'_>,
        quota: BatchQuota,
    ) -> Result<Added, StoreError> {
        let mut transaction = self.begin_alone().await?;
        let insert = sqlx::query(
            "INSERT INTO helper_batches (aggregator, digest, expiry, bytes, key, signed, secret)
             VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
        )
        .bind(&name.aggregator)
        .bind(name.digest.to_string())
        .bind(clamped(pair.expiry))
        .bind(clamped(pair.bytes))
        .bind(hex::encode(pair.key))
        .bind(BASE64.encode(pair.signed))
        .bind(secrets::to_column(pair.secret));
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(Added::Already);
        }
        let held = sqlx::query_as(HELD_BY_ONE).bind(&name.aggregator);
        let (batches, bytes): (i64, i64) = held.fetch_one(&mut *transaction).await?;
        if batches > clamped(quota.batches) || bytes > clamped(quota.bytes) {
            return Ok(Added::OverQuota);
        }
        secrets::commit(&self.database, transaction).await?;
        Ok(Added::Now)
    }

    /// Stores the answer and erases the private key, if the batch is still open with this public
    /// key. Only after `true` may the answer be shown.
    pub async fn release_batch(
        &self,
        name: &BatchName,
        key: &[u8],
        list: Digest,
        answer: &[u8],
    ) -> Result<bool, StoreError> {
        let update = sqlx::query(RELEASE)
            .bind(&name.aggregator)
            .bind(name.digest.to_string())
            .bind(hex::encode(key))
            .bind(list.to_string())
            .bind(BASE64.encode(answer));
        let mut transaction = secrets::begin(&self.database).await?;
        if update.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        self.commit_erasure(transaction).await?;
        Ok(true)
    }

    /// `None` unless the batch was released with this list.
    pub async fn answer(
        &self,
        name: &BatchName,
        list: Digest,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let select =
            "SELECT answer FROM helper_batches WHERE aggregator = $1 AND digest = $2 AND list = $3";
        let select = sqlx::query_scalar::<_, String>(select).bind(&name.aggregator);
        let select = select.bind(name.digest.to_string()).bind(list.to_string());
        let answer = select.fetch_optional(&self.database).await?;
        answer.map(|answer| BASE64.decode(answer).map_err(damaged)).transpose()
    }

    /// Returns whether it was there.
    pub async fn discard_batch(&self, name: &BatchName) -> Result<bool, StoreError> {
        let mut transaction = secrets::begin(&self.database).await?;
        let delete = "DELETE FROM helper_batches WHERE aggregator = $1 AND digest = $2";
        let delete = sqlx::query(delete).bind(&name.aggregator).bind(name.digest.to_string());
        if delete.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        self.commit_erasure(transaction).await?;
        Ok(true)
    }

    /// Deletes the open batches whose expiry is at most `open`, and the released ones whose expiry
    /// is at most `released`, which is no later. Returns how many.
    pub async fn expire(&self, open: u64, released: u64) -> Result<u64, StoreError> {
        let (open, released) = (clamped(open), clamped(released));
        let any = sqlx::query(EXPIRED).bind(open).bind(released);
        if any.fetch_optional(&self.database).await?.is_none() {
            self.remove_remains().await;
            return Ok(0);
        }
        let mut transaction = secrets::begin(&self.database).await?;
        let delete = sqlx::query(EXPIRE).bind(open).bind(released);
        let deleted = delete.execute(&mut *transaction).await?.rows_affected();
        self.commit_erasure(transaction).await?;
        Ok(deleted)
    }

    /// For a database whose batches live on in another.
    pub(crate) async fn forget_batches(&self) -> Result<(), StoreError> {
        self.expire(u64::MAX, u64::MAX).await.map(drop)
    }

    pub async fn held(&self) -> Result<Vec<Held>, StoreError> {
        let rows = sqlx::query_as(HELD).fetch_all(&self.database).await?.into_iter();
        Ok(rows.map(|(aggregator, batches, bytes)| Held { aggregator, batches, bytes }).collect())
    }
}
