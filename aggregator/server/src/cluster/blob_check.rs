//! Makes a node give up its lease while the blob store fails for it alone, so that the others take
//! its tasks and cohorts. An outage that all nodes share is waited out, which loses no cohort.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use covey_store::in_time;
use futures_util::future::join_all;
use tokio::time::{MissedTickBehavior, interval};

use super::Cluster;

/// Nodes notice the start and the end of a shared outage at different moments. So a node gives way
/// only after this many failures in a row, between each two of which another node has written.
const FAILURES: u32 = 3;

impl Cluster {
    pub async fn check_blob_store(&self) -> Infallible {
        let (mut checks, mut failures) = (interval(self.check_time()), 0);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            checks.tick().await;
            let checked = match self.view().others().all(|node| node.leaving) {
                // Nobody could take its place.
                true => Ok(()),
                false => in_time(self.check_time(), self.store.check_blobs()).await,
            };
            let Err(error) = checked else {
                failures = 0;
                self.lacks_blobs.store(false, Ordering::SeqCst);
                continue;
            };
            if self.lacks_blobs() {
                continue;
            }
            failures += 1;
            if failures == FAILURES {
                tracing::error!(
                    "{error}; this node leaves its work to others until that is mended"
                );
                self.lacks_blobs.store(true, Ordering::SeqCst);
                self.leave().await;
            } else if !self.another_writes().await {
                failures = 0;
            }
        }
    }

    async fn another_writes(&self) -> bool {
        let view = self.view();
        let others = view.others().filter(|node| !node.leaving);
        let answers = others.map(|node| self.peers.writes_blobs(node, self.check_time()));
        join_all(answers).await.contains(&true)
    }

    /// The pause between checks, and the time that one may take.
    fn check_time(&self) -> Duration {
        self.membership.lease / 5
    }
}
