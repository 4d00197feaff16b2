//! Runs one task: gives its state machine the clock, and holds long polls until they have an answer.

mod commit;
mod version;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use covey_shared::secagg::Step;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_shared::wire::{ModelInfo, Outcome, Reply};
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, timeout_at};

use self::commit::{Committer, Tally};
pub use self::commit::{Unmasking, Watcher};
use self::version::{Blob, Version};
use crate::record::TaskStatus;
use crate::rounds::{Event, Lobby, Response, Rounds, Topic, hold_time};
use crate::store::{Head, Standing, Store, StoreError, StoredTask};

pub struct Coordinator {
    pub task: Arc<Task>,
    pub store: Store,
    pub shape: Arc<Shape>,
    /// Every admitted client downloads these three, so they are served from memory.
    pub graph: Blob,
    pub data: Blob,
    latest: Mutex<Version>,
    rounds: Mutex<Rounds>,
    /// What a restart found of the open round, until [`Self::run`] takes it.
    resumed: Mutex<Tally>,
    epoch: Instant,
    /// Wakes [`Self::run`] after a request.
    nudge: Notify,
    /// Dropping a sender wakes the requests that are held for its topic.
    listeners: Mutex<HashMap<Topic, watch::Sender<()>>>,
    /// Sees each cohort's sum, for `covey bench`.
    pub watcher: OnceLock<Watcher>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds a lock")
}

impl Coordinator {
    /// Resumes the task from its last committed version, and the sums stored since.
    pub async fn load(store: Store, stored: StoredTask) -> Result<Self, StoreError> {
        let (task, shape) = (Arc::new(stored.task), Arc::new(stored.shape));
        let graph =
            Blob { digest: stored.graph, bytes: store.blob(&task.name, stored.graph).await? };
        let data = Blob::new(task.data.to_json());
        let latest = Version::load(&store, &task, &shape).await?;
        // A task that new settings have ended has no round for stored sums to go into.
        let version = latest.head.version;
        let round = if task.has_ended(version) { u32::MAX } else { version + 1 };
        let resumed = Tally::load(&store, &task.name, round).await?;
        let (basis, rng) = (latest.basis(&graph, &data), StdRng::from_rng(&mut UnwrapErr(SysRng)));
        Ok(Self {
            rounds: Mutex::new(Rounds::new(
                task.clone(),
                shape.clone(),
                basis,
                resumed.seated(),
                rng,
            )),
            task,
            store,
            shape,
            graph,
            data,
            latest: Mutex::new(latest),
            resumed: Mutex::new(resumed),
            epoch: Instant::now(),
            nudge: Notify::new(),
            listeners: Mutex::default(),
            watcher: OnceLock::new(),
        })
    }

    /// Drives the rounds for as long as it is polled. Events are handled beside the clock, so other
    /// cohorts go on while one is unmasked.
    pub async fn run(self: Arc<Self>) {
        let (events, mut queue) = mpsc::unbounded_channel();
        let mut committer = Committer::new(self.clone(), std::mem::take(&mut lock(&self.resumed)));
        let handle = async {
            while let Some(event) = queue.recv().await {
                committer.handle(event).await;
            }
        };
        tokio::join!(self.keep_time(events), handle);
    }

    async fn keep_time(&self, events: mpsc::UnboundedSender<Event>) {
        loop {
            let deadline = {
                let mut rounds = self.rounds();
                while let Some(event) = rounds.advance(self.epoch.elapsed()) {
                    events.send(event).expect("the queue lives as long as this loop");
                }
                for topic in rounds.take_news() {
                    lock(&self.listeners).remove(&topic);
                }
                rounds.deadline()
            };
            match deadline {
                Some(time) => drop(timeout_at(self.epoch + time, self.nudge.notified()).await),
                None => self.nudge.notified().await,
            }
        }
    }

    pub fn rounds(&self) -> MutexGuard<'_, Rounds> {
        lock(&self.rounds)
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
        self.hold(Topic::Places, brief, |rounds, now| rounds.check_in(ticket, schema, now)).await
    }

    pub async fn poll(
        &self,
        cohort: CohortId,
        ticket: &Ticket,
        step: Step,
        brief: bool,
    ) -> Result<Reply, Refusal> {
        let mut presence = Presence::new(self, cohort, ticket);
        let ask = |rounds: &mut Rounds, now| rounds.poll(cohort, ticket, step, now);
        let reply = self.hold(Topic::Cohort(cohort), brief, ask).await;
        presence.answered = true;
        match reply {
            Err(refusal) if refusal.code == Code::UnknownCohort && step == Step::Unmask => {
                self.stored_outcome(cohort, ticket, brief, refusal.message).await
            }
            reply => reply,
        }
    }

    /// For a cohort that is no longer in memory.
    async fn stored_outcome(
        &self,
        cohort: CohortId,
        ticket: &Ticket,
        brief: bool,
        cause: String,
    ) -> Result<Reply, Refusal> {
        let mut next_round = self.listen(Topic::NextRound);
        Ok(match self.store.standing(&self.task.name, cohort, ticket.receipt()).await? {
            Standing::Unknown => Reply::Outcome(Outcome::Aborted { cause }),
            Standing::Committed { version, counted } => {
                Reply::Outcome(Outcome::Committed { version, counted })
            }
            Standing::Summed { clients } => {
                if !brief {
                    let _ = timeout_at(self.hold_until(), next_round.changed()).await;
                }
                Reply::Pending { joined: clients, needed: clients }
            }
        })
    }

    fn hold_until(&self) -> Instant {
        Instant::now() + hold_time(&self.task.round)
    }

    fn listen(&self, topic: Topic) -> watch::Receiver<()> {
        lock(&self.listeners).entry(topic).or_insert_with(|| watch::Sender::new(())).subscribe()
    }

    /// Asks until there is an answer or news, or the request has been held for long enough.
    async fn hold(
        &self,
        topic: Topic,
        brief: bool,
        ask: impl Fn(&mut Rounds, Duration) -> Result<Response, Refusal>,
    ) -> Result<Reply, Refusal> {
        let (until, mut first, mut expired) = (self.hold_until(), None, brief);
        loop {
            // It listens under the state machine's lock, so no news comes in between.
            let mut news = {
                let mut rounds = self.rounds();
                if first.is_none() && topic == Topic::Places {
                    self.nudge.notify_one();
                }
                match ask(&mut rounds, self.epoch.elapsed())? {
                    Response::Hold(reply)
                        if !expired && *first.get_or_insert_with(|| reply.clone()) == reply =>
                    {
                        self.listen(topic)
                    }
                    Response::Hold(reply) | Response::Now(reply) => return Ok(reply),
                }
            };
            expired = timeout_at(until, news.changed()).await.is_err();
        }
    }

    /// Where to find a version in full precision.
    pub fn model_info(&self, head: Head) -> ModelInfo {
        head.model_info(self.graph.digest, self.data.digest)
    }

    /// A blob, if it is one of those that are kept in memory.
    pub fn cached_blob(&self, digest: Digest) -> Option<Bytes> {
        let latest = lock(&self.latest);
        let blobs = [&self.graph, &self.data].into_iter().chain(&latest.quantized);
        let found = blobs.into_iter().find(|blob| blob.digest == digest).map(|blob| &blob.bytes);
        found.or((digest == latest.head.weights).then_some(&latest.weights)).cloned()
    }

    pub async fn status(&self) -> Result<TaskStatus, StoreError> {
        let name = self.task.name.clone();
        let (history, failures) =
            (self.store.history(&name, 1).await?, self.store.failures(&name).await?);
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
        let presence = Self { coordinator, cohort, ticket, answered: false };
        presence.tell(|lobby, _| lobby.poll_opened(ticket));
        presence
    }

    fn tell(&self, note: impl FnOnce(&mut Lobby, Duration)) {
        if let Some(lobby) = self.coordinator.rounds().open_lobby(self.cohort) {
            note(lobby, self.coordinator.epoch.elapsed());
            self.coordinator.nudge.notify_one();
        }
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.tell(|lobby, now| lobby.poll_closed(self.ticket, self.answered, now));
    }
}
