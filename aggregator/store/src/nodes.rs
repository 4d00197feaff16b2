//! Nodes, and the heartbeats by which they keep their leases.

use std::time::Duration;

use serde::Serialize;

use super::columns::{random_name, timestamp};
use super::pool::Pool;
use super::{Store, StoreError};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct NodeId(pub(super) String);

impl NodeId {
    pub fn random() -> Self {
        Self(random_name())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Debug)]
pub struct NodeRow {
    pub id: NodeId,
    pub url: String,
    /// It finishes its cohorts, and takes no new work.
    pub leaving: bool,
    pub beat: i64,
    pub lease: Duration,
    pub started: String,
    pub release: String,
    /// A key by which a proxy leads clients to it.
    pub via: Option<u16>,
}

impl Store {
    pub async fn add_node(&self, url: &str, lease: Duration) -> Result<NodeId, StoreError> {
        if self.lock.is_some() {
            // Any other row is of a process that has ended, so its lease need not run out.
            sqlx::query("DELETE FROM nodes").execute(&self.pulse).await?;
        }
        let id = NodeId::random();
        sqlx::query(
            "INSERT INTO nodes (id, url, state, beat, lease_ms, started, release) \
             VALUES ($1, $2, 'up', 0, $3, $4, $5)",
        )
        .bind(id.as_str())
        .bind(url)
        .bind(lease.as_millis() as i64)
        .bind(timestamp())
        .bind(env!("CARGO_PKG_VERSION"))
        .execute(&self.pulse)
        .await?;
        Ok(id)
    }

    /// Returns whether the node still has its lease.
    pub async fn beat(&self, node: &NodeId, leaving: bool) -> Result<bool, StoreError> {
        let update = sqlx::query("UPDATE nodes SET beat = beat + 1, state = $2 WHERE id = $1");
        let update = update.bind(node.as_str()).bind(if leaving { "leaving" } else { "up" });
        Ok(update.execute(&self.pulse).await?.rows_affected() == 1)
    }

    pub async fn set_via(&self, node: &NodeId, via: Option<u16>) -> Result<(), StoreError> {
        let update = sqlx::query("UPDATE nodes SET via = $2 WHERE id = $1").bind(node.as_str());
        update.bind(via.map(i64::from)).execute(&self.pulse).await?;
        Ok(())
    }

    /// Ends a node's lease, unless it has beaten since `row` was read.
    pub async fn expel(&self, row: &NodeRow) -> Result<bool, StoreError> {
        let delete = sqlx::query("DELETE FROM nodes WHERE id = $1 AND beat = $2");
        let deleted = delete.bind(row.id.as_str()).bind(row.beat).execute(&self.pulse).await?;
        Ok(deleted.rows_affected() == 1)
    }

    pub async fn remove_node(&self, node: &NodeId) -> Result<(), StoreError> {
        let delete = sqlx::query("DELETE FROM nodes WHERE id = $1");
        delete.bind(node.as_str()).execute(&self.pulse).await?;
        Ok(())
    }

    pub async fn nodes(&self) -> Result<Vec<NodeRow>, StoreError> {
        Self::read_nodes(&self.database).await
    }

    /// The same, on the heartbeat's own connection.
    pub async fn pulse(&self) -> Result<Vec<NodeRow>, StoreError> {
        Self::read_nodes(&self.pulse).await
    }

    async fn read_nodes(pool: &Pool) -> Result<Vec<NodeRow>, StoreError> {
        let select = "SELECT id, url, state, beat, lease_ms, started, release, via FROM nodes ORDER BY started";
        type Row = (String, String, String, i64, i64, String, String, Option<i64>);
        let rows: Vec<Row> = sqlx::query_as(select).fetch_all(pool).await?;
        Ok(rows
            .into_iter()
            .map(|(id, url, state, beat, lease, started, release, via)| NodeRow {
                id: NodeId(id),
                url,
                leaving: state == "leaving",
                beat,
                lease: Duration::from_millis(lease as u64),
                started,
                release,
                via: via.map(|key| key as u16),
            })
            .collect())
    }
}
