//! Durable state: a database, which is the only authority, and objects that its rows name. An
//! object is always written before the row that names it.
//!
//! Every transaction that changes a task begins by locking the task's row. That orders them, and on
//! SQLite it takes the write lock before anything is read.

mod batches;
mod blobs;
mod bucket;
mod changes;
mod cohorts;
mod columns;
mod commit;
mod copy;
mod damage;
mod database;
mod error;
mod evaluations;
mod failures;
mod folder;
mod generation;
mod helper;
mod history;
mod ledger;
mod metrics;
mod nodes;
mod objects;
mod open;
mod orphans;
mod pool;
mod postgres;
mod proposal;
mod retention;
mod rows;
mod runs;
mod shards;
mod stamps;
mod store;
mod subjects;
mod tables;
mod tasks;
#[cfg(test)]
mod tests;
mod versions;
mod windows;

pub use batches::{BatchRow, BatchState, Fixing, NewReport, NewSum, Stored, Unverified};
pub use changes::Setup;
pub use cohorts::{CohortState, NewEnding, Placement};
pub use columns::timestamp;
pub use commit::Commit;
pub use copy::Copied;
pub use error::{StoreError, in_time};
pub use helper::{
    Added, BatchName, BatchQuota, Held, HelperBatch, HelperBatchState, HelperStore, KeyRow,
    NewKeyPair, Retired,
};
pub use history::Page;
pub use metrics::METRICS;
pub use nodes::{NodeId, NodeRow};
pub use objects::{Blob, NewBlob, StoredSum};
pub use open::Location;
pub use proposal::{Fingerprint, Proposal, Provenance, empty_tables};
pub use retention::Unneeded;
pub use rows::{Notes, Round, Served, Summary, TaskState, TestScore, Version};
pub use runs::Chosen;
pub use shards::TableChange;
pub use stamps::COMPARE_PERIOD;
pub use store::Store;
pub use tasks::StoredTask;
pub use versions::Head;
