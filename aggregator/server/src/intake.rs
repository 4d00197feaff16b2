//! Stores the reports that arrive at this node, and tells their task's host. Those that arrive
//! while a batch's last group is being written make its next group, so no report waits for a timer.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_rounds::Declined;
use covey_shared::batch::BatchId;
use covey_shared::{Code, Refusal};
use covey_store::{NewReport, StoreError, Stored, StoredTask, in_time};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::JoinHandle;

use crate::lock::lock;
use crate::node::Node;

/// Bounds the time for which a group has the task's row locked.
const MOST_IN_GROUP: usize = 500;
/// After this long, a group gives its memory back, and its clients send their reports again.
const WRITE_LIMIT: Duration = Duration::from_secs(2 * 60);

type Verdict = Result<Stored, Declined>;

pub struct Intake {
    node: Arc<Node>,
    /// A batch has an entry for as long as it has a writer.
    waiting: Mutex<HashMap<BatchId, Vec<(NewReport, Caller)>>>,
}

struct Caller {
    task: Arc<StoredTask>,
    answer: oneshot::Sender<Result<Verdict, Refusal>>,
    /// A report stays in memory even if its client hangs up.
    _reserved: OwnedSemaphorePermit,
}

impl Intake {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, waiting: Mutex::default() }
    }

    /// Returns once the report is durable, or has been declined.
    pub async fn store(
        self: Arc<Self>,
        task: Arc<StoredTask>,
        batch: BatchId,
        report: NewReport,
        reserved: OwnedSemaphorePermit,
    ) -> Result<Verdict, Refusal> {
        let (answer, answered) = oneshot::channel();
        let caller = Caller { task, answer, _reserved: reserved };
        match lock(&self.waiting).entry(batch) {
            Entry::Occupied(mut waiting) => waiting.get_mut().push((report, caller)),
            Entry::Vacant(none) => {
                none.insert(vec![(report, caller)]);
                tokio::spawn(self.clone().write(batch));
            }
        }
        answered.await.unwrap_or_else(|_| Err(Code::Unavailable.because("the server is stopping")))
    }

    fn next_group(&self, batch: BatchId) -> Option<(Vec<NewReport>, Vec<Caller>)> {
        let mut all = lock(&self.waiting);
        let waiting = all.get_mut(&batch)?;
        if waiting.is_empty() {
            all.remove(&batch);
            return None;
        }
        Some(waiting.drain(..waiting.len().min(MOST_IN_GROUP)).unzip())
    }

    async fn write(self: Arc<Self>, batch: BatchId) {
        let mut waking: Option<JoinHandle<()>> = None;
        while let Some((reports, callers)) = self.next_group(batch) {
            let task = callers[callers.len() - 1].task.clone();
            let stored =
                in_time(WRITE_LIMIT, self.node.store().add_reports(&task, batch, &reports));
            let verdicts = match stored.await {
                // The task has been deleted.
                Err(StoreError::Superseded) => Ok(vec![Err(Declined::Late); reports.len()]),
                stored => stored.map_err(Refusal::from),
            };
            drop(reports);
            for (i, caller) in callers.into_iter().enumerate() {
                let verdict = verdicts.as_ref().map(|verdicts| verdicts[i]).map_err(Refusal::clone);
                let _ = caller.answer.send(verdict);
            }
            if !verdicts.is_ok_and(|verdicts| verdicts.contains(&Ok(Stored::Now))) {
                continue;
            }
            match self.node.other_host(&task) {
                None => self.node.note_reports(&task),
                // What one call misses, the host finds at its next tick.
                Some(_) if waking.as_ref().is_some_and(|call| !call.is_finished()) => {}
                Some(host) => {
                    let cluster = self.node.cluster.clone();
                    waking = Some(tokio::spawn(async move { cluster.peers.wake(&host).await }));
                }
            }
        }
    }
}
