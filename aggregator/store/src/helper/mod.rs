//! A helper's signing keys and batches, in a database of their own or in an aggregator's.

mod batches;
mod keys;
mod secrets;
mod store;

pub use self::batches::{
    Added, BatchName, BatchQuota, Held, HelperBatch, HelperBatchState, NewKeyPair,
};
pub use self::keys::{KeyRow, Retired};
pub use self::store::HelperStore;
