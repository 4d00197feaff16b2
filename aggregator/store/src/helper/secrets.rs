//! Writes private keys so that erasing one leaves no copy, as far as the database allows.
//!
//! PostgreSQL keeps a row's old version until it vacuums, and in its log. Nothing here changes that.

use std::time::Duration;

use sqlx::{Executor, Row};
use zeroize::Zeroizing;

use crate::error::{StoreError, damaged};
use crate::pool::{Pool, Transaction};

/// More than a page of SQLite's. The end of such a row lies on an overflow page, which is zeroed
/// when it is freed. A shorter row would leave copies behind as the tree's pages split and merge.
const PADDED: usize = 4200;

/// A release that a failover could undo could be made a second time.
const SYNCHRONOUS: &str = "SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') IN ('off', 'local', 'remote_write')";

/// Other writers wait while a checkpoint waits for readers, so it must soon give up.
const CHECKPOINT_PATIENCE: Duration = Duration::from_millis(200);

/// For a table's last column.
pub fn to_column(secret: &[u8]) -> String {
    format!("{:>PADDED$}", *Zeroizing::new(hex::encode(secret)))
}

pub fn from_column(column: String) -> Result<Zeroizing<Vec<u8>>, StoreError> {
    let bytes = hex::decode(Zeroizing::new(column).trim_start());
    bytes.map(Zeroizing::new).map_err(|_| damaged("a private key is not hex"))
}

/// Every write to a helper's tables goes between this and [`commit`].
pub async fn begin(pool: &Pool) -> Result<Transaction, StoreError> {
    let mut transaction = pool.begin().await?;
    let setting = if pool.is_postgres() { SYNCHRONOUS } else { "PRAGMA secure_delete = ON" };
    transaction.execute(setting).await?;
    Ok(transaction)
}

/// Returns once the change is durable.
pub async fn commit(pool: &Pool, mut transaction: Transaction) -> Result<(), StoreError> {
    if !pool.is_postgres() {
        // An aggregator's other tables share the connection, and need not pay for it.
        transaction.execute("PRAGMA secure_delete = OFF").await?;
    }
    Ok(transaction.commit_unstamped().await?)
}

/// Empties SQLite's log, which holds the pages as they were. Returns `false` if a reader is in the way.
pub async fn empty_log(pool: Pool) -> Result<bool, StoreError> {
    if pool.is_postgres() {
        return Ok(true);
    }
    let mut connection = pool.acquire().await?;
    let wait = |millis: u128| sqlx::AssertSqlSafe(format!("PRAGMA busy_timeout = {millis}"));
    let usual: i64 = connection.fetch_one("PRAGMA busy_timeout").await?.try_get(0)?;
    connection.execute(wait(CHECKPOINT_PATIENCE.as_millis())).await?;
    let checkpoint = connection.fetch_one("PRAGMA wal_checkpoint(TRUNCATE)").await;
    connection.execute(wait(usual as u128)).await?;
    Ok(checkpoint?.try_get::<i64, _>(0)? == 0)
}
