//! An aggregator that a helper serves, and its share of the helper.

use std::sync::Arc;

use covey_store::BatchQuota;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Aggregator {
    /// Its batches are stored under this.
    pub name: String,
    /// Those that its terms may name. `None`: any.
    pub(crate) origins: Option<Vec<String>>,
    pub(crate) quota: BatchQuota,
    turns: Arc<Semaphore>,
}

/// The right to have one list of reports in the helper's memory. It lasts until the work on the list
/// is over, even if its request is not there to see it.
pub struct Turn {
    _permit: OwnedSemaphorePermit,
}

impl Aggregator {
    pub fn new(name: String, origins: Option<Vec<String>>, quota: BatchQuota, turns: u16) -> Self {
        Self { name, origins, quota, turns: Arc::new(Semaphore::new(turns.into())) }
    }

    /// The one whose process the helper is in.
    pub(crate) fn embedding() -> Self {
        let quota = BatchQuota { batches: u64::MAX, bytes: u64::MAX };
        Self::new("embedded".into(), None, quota, u16::MAX)
    }

    pub async fn turn(&self) -> Turn {
        Turn { _permit: self.turns.clone().acquire_owned().await.expect("nothing closes it") }
    }
}
