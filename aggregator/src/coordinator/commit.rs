//! Turns an ended cohort into the next version, or into a recorded failure.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use covey_engine::Loss;
use covey_shared::encoding::Encoding;
use covey_shared::task::Task;
use covey_shared::{Digest, weights};

use super::Coordinator;
use crate::fedavg;
use crate::kernels::Kernels;
use crate::record::{Failure, RoundRecord, timestamp};
use crate::rounds::{Head, Summed};
use crate::store::{Commit, StoreError};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Why there is no new version, and the encoding with which to try again.
struct Setback {
    cause: String,
    encoding: Encoding,
}

impl Coordinator {
    pub(super) async fn conclude(self: &Arc<Self>, summed: Result<Box<Summed>, String>) {
        let (head, this) = (self.rounds().head(), self.clone());
        let next = tokio::task::spawn_blocking(move || {
            let summed = summed.map_err(|cause| Setback { cause, encoding: head.encoding })?;
            next_version(&this, *summed, head)
        });
        let (result, head) = match next.await.expect("unmasking does not panic") {
            Ok(commit) => self.commit(commit).await,
            Err(Setback { cause, encoding }) => (Err(cause), Head { encoding, ..head }),
        };
        if let Err(cause) = &result {
            self.record_failure(cause).await;
        }
        self.rounds().finish(result, head);
    }

    /// Retries the store, never the cohort: a second sum of nearly the same clients would show
    /// the difference between the two.
    async fn commit(&self, commit: Commit) -> (Result<(), String>, Head) {
        let name = &self.task.name;
        if persist(|| self.store.commit(name, &commit)).await {
            let RoundRecord { round, clients, loss, precision, .. } = commit.record;
            tracing::info!(task = name, round, clients, loss, ?precision, "committed");
            *self.latest_weights() = (commit.head.weights, commit.weights);
            return (Ok(()), commit.head);
        }
        let head = persist(|| self.store.head(name)).await;
        let weights = persist(|| self.store.blob(name, head.weights)).await;
        *self.latest_weights() = (head.weights, weights);
        (Err("another server on the same database committed this round first".into()), head)
    }

    pub(super) async fn record_failure(&self, cause: &str) {
        let round = self.rounds().head().version + 1;
        tracing::warn!(task = self.task.name, round, "{cause}");
        let failure = Failure { round, cause: cause.into(), time: timestamp() };
        if let Err(error) = self.store.record_failure(&self.task.name, &failure).await {
            tracing::error!("{error}");
        }
    }
}

fn next_version(coordinator: &Coordinator, summed: Summed, head: Head) -> Result<Commit, Setback> {
    let Coordinator { task, statistics, .. } = coordinator;
    let Summed { cohort, sizing, recovery, receipts } = summed;
    let sum = recovery
        .unmask(|vector, masks| Kernels::best().apply_masks(vector, masks))
        .map_err(|abort| Setback { cause: abort.to_string(), encoding: head.encoding })?;
    let clients = receipts.len() as u32;
    let aggregate = head.encoding.decode(&sum, sizing.clients(), clients, statistics);
    let encoding = aggregate.next;
    let old = coordinator.latest_weights().1.clone();
    let moved =
        fedavg::step(&weights::from_bytes(&old), &aggregate, task.server.learning_rate, statistics)
            .map_err(|error| Setback { cause: error.to_string(), encoding })?;

    let weights = Bytes::from(weights::to_bytes(&moved));
    let record = RoundRecord {
        round: head.version + 1,
        clients,
        dropped: sizing.clients() - clients,
        examples: aggregate.examples,
        loss: aggregate.loss,
        accuracy: has_classes(task).then_some(aggregate.accuracy),
        precision: aggregate.precision,
        saturated_clients: aggregate.saturated_clients,
        bits: sum.layout().width.bits(),
        time: timestamp(),
    };
    let head = Head { version: record.round, weights: Digest::of(&weights), encoding };
    Ok(Commit { head, weights, record, cohort, receipts })
}

fn has_classes(task: &Task) -> bool {
    let loss = covey_sdk::fit_options(&task.train, 0).map(|options| options.loss);
    matches!(loss, Ok(Loss::CrossEntropy | Loss::BinaryCrossEntropy | Loss::Hinge))
}

async fn persist<T, F: Future<Output = Result<T, StoreError>>>(attempt: impl Fn() -> F) -> T {
    let mut pause = Duration::from_millis(50);
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::error!("{error}; trying again"),
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
