//! Runs one task: gives its state machine the clock, and holds long polls until they have an answer.

mod commit;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use covey_engine::Graph;
use covey_shared::secagg::Step;
use covey_shared::task::Task;
use covey_shared::wire::{Outcome, Reply};
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use crate::record::TaskStatus;
use crate::rounds::{Event, Response, Rounds, hold_time};
use crate::store::{Store, StoreError, StoredTask};

pub struct Coordinator {
    pub task: Arc<Task>,
    pub graph: Digest,
    pub store: Store,
    /// Where the running statistics lie among the weights.
    statistics: Vec<Range<usize>>,
    rounds: Mutex<Rounds>,
    epoch: Instant,
    /// Wakes [`Self::run`] after a request.
    nudge: Notify,
    /// Wakes held requests.
    revision: watch::Sender<u64>,
    /// Every admitted client downloads these, so they are served from memory.
    graph_bytes: Bytes,
    data: (Digest, Bytes),
    latest_weights: Mutex<(Digest, Bytes)>,
}

impl Coordinator {
    /// Resumes the task from its last committed version.
    pub async fn load(
        store: Store,
        StoredTask { task, graph }: StoredTask,
    ) -> Result<Self, StoreError> {
        let head = store.head(&task.name).await?;
        let graph_bytes = store.blob(&task.name, graph).await?;
        let model = Graph::from_skeleton(&graph_bytes)
            .map_err(|error| StoreError::Damaged(error.to_string()))?;
        let statistics = model.parameters().iter().filter(|parameter| parameter.statistic);
        let data = Bytes::from(task.data.to_json());
        let task = Arc::new(task);
        Ok(Self {
            graph,
            graph_bytes,
            data: (Digest::of(&data), data),
            statistics: statistics.map(|parameter| parameter.range.clone()).collect(),
            latest_weights: Mutex::new((head.weights, store.blob(&task.name, head.weights).await?)),
            rounds: Mutex::new(Rounds::new(task.clone(), graph, head)),
            epoch: Instant::now(),
            nudge: Notify::new(),
            revision: watch::Sender::new(0),
            task,
            store,
        })
    }

    /// Drives the rounds for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        loop {
            let (event, deadline) = {
                let mut rounds = self.rounds();
                let event = rounds.advance(self.epoch.elapsed());
                self.revision.send_if_modified(|seen| {
                    std::mem::replace(seen, rounds.revision()) != rounds.revision()
                });
                (event, rounds.deadline())
            };
            match (event, deadline) {
                (Some(Event::Overdue { cause }), _) => self.record_failure(&cause).await,
                (Some(Event::Ended(summed)), _) => self.conclude(summed).await,
                (None, Some(deadline)) => {
                    drop(timeout_at(self.epoch + deadline, self.nudge.notified()).await)
                }
                (None, None) => self.nudge.notified().await,
            }
        }
    }

    pub fn rounds(&self) -> MutexGuard<'_, Rounds> {
        self.rounds.lock().expect("the state machine does not panic")
    }

    /// Applies a request to the state machine, with the time.
    pub fn apply<T>(&self, request: impl FnOnce(&mut Rounds, Duration) -> T) -> T {
        let result = request(&mut self.rounds(), self.epoch.elapsed());
        self.nudge.notify_one();
        result
    }

    pub async fn check_in(
        &self,
        ticket: &Ticket,
        schema: Option<&str>,
        brief: bool,
    ) -> Result<Reply, Refusal> {
        self.hold(brief, |rounds, now| rounds.check_in(ticket, schema, now)).await
    }

    pub async fn poll(
        &self,
        cohort: CohortId,
        ticket: &Ticket,
        step: Step,
        brief: bool,
    ) -> Result<Reply, Refusal> {
        let mut presence = Presence::new(self, cohort, ticket);
        let reply = self.hold(brief, |rounds, now| rounds.poll(cohort, ticket, step, now)).await;
        presence.answered = true;
        match reply {
            Err(refusal) if refusal.code == Code::UnknownCohort && step == Step::Unmask => {
                let stored = self.store.outcome(&self.task.name, cohort, ticket.receipt()).await?;
                Ok(Reply::Outcome(stored.unwrap_or(Outcome::Aborted { cause: refusal.message })))
            }
            reply => reply,
        }
    }

    /// Notes that a member's upload is under way. Returns its size, or why it is of no use.
    pub fn hear_upload(&self, cohort: CohortId, ticket: &Ticket) -> Result<usize, Refusal> {
        let mut rounds = self.rounds();
        let cohort = rounds.cohort(cohort)?;
        let size = cohort.expect_upload(ticket)?;
        cohort.heard(ticket, self.epoch.elapsed());
        Ok(size)
    }

    /// Asks until there is an answer or news, or the request has been held for long enough.
    async fn hold(
        &self,
        brief: bool,
        ask: impl Fn(&mut Rounds, Duration) -> Result<Response, Refusal>,
    ) -> Result<Reply, Refusal> {
        let until = Instant::now() + hold_time(&self.task.round);
        let mut revision = self.revision.subscribe();
        let first = match self.apply(&ask)? {
            Response::Hold(reply) if !brief => reply,
            Response::Hold(reply) | Response::Now(reply) => return Ok(reply),
        };
        loop {
            let expired = timeout_at(until, revision.changed()).await.is_err();
            let response = ask(&mut self.rounds(), self.epoch.elapsed())?;
            match response {
                Response::Hold(reply) if reply == first && !expired => {}
                Response::Hold(reply) | Response::Now(reply) => return Ok(reply),
            }
        }
    }

    /// A blob, if it is one of those that are kept in memory.
    pub fn cached_blob(&self, digest: Digest) -> Option<Bytes> {
        let blobs = [
            (self.graph, self.graph_bytes.clone()),
            self.data.clone(),
            self.latest_weights().clone(),
        ];
        blobs.into_iter().find_map(|(name, bytes)| (name == digest).then_some(bytes))
    }

    fn latest_weights(&self) -> MutexGuard<'_, (Digest, Bytes)> {
        self.latest_weights.lock().expect("nothing panics while it holds the weights")
    }

    pub async fn status(&self) -> Result<TaskStatus, StoreError> {
        let name = self.task.name.clone();
        let (history, failures) =
            (self.store.history(&name).await?, self.store.failures(&name).await?);
        let round = history.last().map_or(0, |record| record.round);
        let state = if self.task.has_ended(round) { "ended" } else { "running" }.into();
        let (queued, admitted, joined) = self.rounds().crowd();
        Ok(TaskStatus {
            name,
            state,
            round,
            queued,
            admitted,
            joined,
            history,
            failures,
            task: (*self.task).clone(),
        })
    }
}

/// Counts a client as present in the lobby while its poll is open. The HTTP server drops the
/// request's future when the connection closes, which is how a closed tab shows at once.
struct Presence<'a> {
    coordinator: &'a Coordinator,
    cohort: CohortId,
    ticket: &'a Ticket,
    answered: bool,
}

impl<'a> Presence<'a> {
    fn new(coordinator: &'a Coordinator, cohort: CohortId, ticket: &'a Ticket) -> Self {
        if let Some(lobby) = coordinator.rounds().open_lobby(cohort) {
            lobby.poll_opened(ticket);
        }
        Self { coordinator, cohort, ticket, answered: false }
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.coordinator.apply(|rounds, now| {
            if let Some(lobby) = rounds.open_lobby(self.cohort) {
                lobby.poll_closed(self.ticket, self.answered, now);
            }
        });
    }
}
