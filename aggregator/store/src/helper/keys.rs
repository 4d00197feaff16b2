//! The queries on a helper's signing keys.

use serde::Serialize;
use zeroize::Zeroizing;

use super::secrets;
use super::store::HelperStore;
use crate::columns::timestamp;
use crate::error::StoreError;

/// A key that was retired signs again. It adds nothing if `$4` is 1 and there is a key.
const ADD: &str = "
    INSERT INTO helper_keys (key, number, added, secret)
    SELECT $1, (SELECT COALESCE(MAX(number), 0) + 1 FROM helper_keys), $2, $3
    WHERE $4 = 0 OR NOT EXISTS (SELECT 1 FROM helper_keys)
    ON CONFLICT (key) DO UPDATE SET retired = NULL, secret = excluded.secret";

#[derive(Debug, Serialize)]
pub struct KeyRow {
    pub key: String,
    pub added: String,
    pub retired: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Retired {
    Done,
    Unknown,
    /// Nothing was changed, since no other key signs.
    Last,
}

impl HelperStore {
    /// Oldest first.
    pub async fn keys(&self) -> Result<Vec<KeyRow>, StoreError> {
        let select = sqlx::query_as("SELECT key, added, retired FROM helper_keys ORDER BY number");
        let rows = select.fetch_all(&self.database).await?.into_iter();
        Ok(rows.map(|(key, added, retired)| KeyRow { key, added, retired }).collect())
    }

    /// `None` if the key is unknown or retired.
    pub async fn key_secret(&self, key: &str) -> Result<Option<Zeroizing<Vec<u8>>>, StoreError> {
        let select = "SELECT secret FROM helper_keys WHERE key = $1 AND secret IS NOT NULL";
        let column = sqlx::query_scalar(select).bind(key).fetch_optional(&self.database).await?;
        column.map(secrets::from_column).transpose()
    }

    pub async fn add_key(&self, key: &str, secret: &[u8]) -> Result<(), StoreError> {
        self.insert_key(key, secret, false).await
    }

    /// Of processes that start together, only one adds its key.
    pub async fn add_first_key(&self, key: &str, secret: &[u8]) -> Result<(), StoreError> {
        self.insert_key(key, secret, true).await
    }

    async fn insert_key(&self, key: &str, secret: &[u8], first: bool) -> Result<(), StoreError> {
        let mut transaction = self.begin_alone().await?;
        let insert = sqlx::query(ADD).bind(key).bind(timestamp()).bind(secrets::to_column(secret));
        insert.bind(i64::from(first)).execute(&mut *transaction).await?;
        secrets::commit(&self.database, transaction).await
    }

    /// Erases the private key. Batches that it has signed can still be released.
    pub async fn retire_key(&self, key: &str) -> Result<Retired, StoreError> {
        let mut transaction = self.begin_alone().await?;
        let update =
            "UPDATE helper_keys SET retired = COALESCE(retired, $2), secret = NULL WHERE key = $1";
        let update = sqlx::query(update).bind(key).bind(timestamp());
        if update.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(Retired::Unknown);
        }
        let other = sqlx::query("SELECT 1 FROM helper_keys WHERE retired IS NULL");
        if other.fetch_optional(&mut *transaction).await?.is_none() {
            return Ok(Retired::Last);
        }
        self.commit_erasure(transaction).await?;
        Ok(Retired::Done)
    }
}
