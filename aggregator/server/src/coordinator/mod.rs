//! Drives one task's [`Host`] at one epoch. The host owns the state and makes every decision. This
//! gives it the clock, holds its calls, and does what it asks of the store.

mod batches;
mod commit;
mod queries;
mod version;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use covey_rounds::record::ClientCounts;
use covey_rounds::{
    BatchStart, Batches, Call, CohortSpec, Event, Host, Now, OpeningEvent, Response, RoundEvent,
    Start, StepEvent, StepOutcome, Topic,
};
use covey_shared::wire::Reply;
use covey_shared::{CohortId, Refusal};
use covey_store::StoredTask;
use futures_util::future::Either::{Left, Right};
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, watch};

use self::batches::BatchDriver;
pub use self::batches::discard;
use self::commit::Committer;
use self::queries::Queries;
use self::version::Version;
use crate::clock::{now, wait_until};
use crate::cluster::Cluster;
use crate::lock::lock;
use crate::metrics::METRICS;
use crate::retry::{Superseded, persist};
use crate::runner::Unmasker;

pub struct Coordinator {
    cluster: Arc<Cluster>,
    stored: Arc<StoredTask>,
    state: Mutex<State>,
    queries: Queries,
    /// Wakes [`Self::keep_time`] after a change.
    wake_up: Notify,
    batches: BatchDriver,
    /// Wakes [`Self::count_reports`].
    arrivals: Notify,
    /// Held from reading the batches' counts until the host has them, so that they come in order.
    counting: tokio::sync::Mutex<()>,
}

/// Where the host's events go. Each has a loop of its own, so that none waits for another's work.
struct Queues {
    specs: UnboundedSender<Box<CohortSpec>>,
    rounds: UnboundedSender<RoundEvent>,
    openings: UnboundedSender<OpeningEvent>,
    steps: UnboundedSender<StepEvent>,
    warnings: UnboundedSender<String>,
}

struct State {
    host: Host,
    /// Dropping a sender wakes the calls that are held for its topic.
    listeners: HashMap<Topic, watch::Sender<()>>,
}

impl Coordinator {
    /// Resumes the task from the store, gives `publish` its coordinator, and drives it for as long as
    /// the task is this node's at this epoch. Sealing goes on while sums are fetched and committed.
    pub async fn run(
        cluster: Arc<Cluster>,
        stored: Arc<StoredTask>,
        unmasker: Arc<Unmasker>,
        publish: impl FnOnce(Arc<Self>),
    ) -> Result<Infallible, Superseded> {
        let batches = BatchDriver::new(cluster.clone(), stored.clone(), unmasker);
        let (start, committer) = Box::pin(resume(&cluster, &stored, &batches)).await?;
        let (id, rng) = (stored.id.clone(), StdRng::from_rng(&mut UnwrapErr(SysRng)));
        let mut host = Host::new(id, stored.task.clone(), stored.guarantee, start, rng);
        if stored.paused {
            host.pause();
        }
        let state = Mutex::new(State { host, listeners: HashMap::new() });
        let queries = Queries::new(cluster.clone(), stored.clone());
        let (wake_up, arrivals, counting) = Default::default();
        let this = Self { cluster, stored, state, queries, wake_up, batches, arrivals, counting };
        let this = Arc::new(this);
        publish(this.clone());

        let ((specs, sealed), (rounds, events)) = (unbounded_channel(), unbounded_channel());
        let ((openings, drafts), (steps, due)) = (unbounded_channel(), unbounded_channel());
        let (warnings, causes) = unbounded_channel();
        let queues = Queues { specs, rounds, openings, steps, warnings };
        // These futures are large, and each level that holds one in place adds it to the stack.
        let commit = async {
            match committer {
                Some(committer) if this.stored.task.helper.is_none() => {
                    Box::pin(this.commit(committer, events)).await
                }
                committer => Box::pin(this.take_steps(committer, due)).await,
            }
        };
        tokio::select! {
            never = this.keep_time(&queues) => Ok(never),
            result = this.place(sealed) => result,
            result = Box::pin(this.open_batches(drafts)) => result,
            result = this.count_reports() => result,
            result = this.record_warnings(causes) => result,
            result = commit => result,
        }
    }

    async fn keep_time(&self, queues: &Queues) -> Infallible {
        let mut views = self.cluster.watch();
        loop {
            let (deadline, is_waiting) = {
                let State { host, listeners } = &mut *lock(&self.state);
                // Read under the lock, so that it has every cohort that the host knows as placed.
                let (view, now) = (views.borrow_and_update().clone(), now());
                let is_waiting = host.note_running(|id| view.is_running(id));
                // The receivers live as long as this loop.
                for event in host.advance(now) {
                    match event {
                        Event::Sealed(spec) => _ = queues.specs.send(spec),
                        Event::Round(event) => _ = queues.rounds.send(event),
                        Event::Opening(event) => _ = queues.openings.send(event),
                        Event::Step(event) => _ = queues.steps.send(event),
                        Event::Warning(cause) => _ = queues.warnings.send(cause),
                        Event::Diverged => METRICS.count_diverged(self.stored.name(), 1),
                    }
                }
                host.take_wake_ups().iter().for_each(|topic| _ = listeners.remove(topic));
                (host.deadline(now), is_waiting)
            };
            tokio::select! {
                () = wait_until(deadline, self.wake_up.notified()) => {}
                // An idle task must not wake for the views that other tasks' rounds bring.
                _ = views.changed(), if is_waiting => {}
            }
        }
    }

    async fn place(
        &self,
        mut sealed: UnboundedReceiver<Box<CohortSpec>>,
    ) -> Result<Infallible, Superseded> {
        loop {
            let spec = sealed.recv().await.ok_or(Superseded)?;
            self.cluster.place(&self.stored, &spec).await?;
            self.apply(|host, _| host.placed(&spec));
        }
    }

    async fn commit(
        &self,
        mut committer: Committer,
        mut queue: UnboundedReceiver<RoundEvent>,
    ) -> Result<Infallible, Superseded> {
        let Self { cluster, stored, .. } = self;
        loop {
            match queue.recv().await.ok_or(Superseded)? {
                RoundEvent::Stalled { cause } => self.warn(&cause).await?,
                RoundEvent::Ended(id) => {
                    let (stats, is_summed) = committer.collect(id).await?;
                    self.apply(|host, _| host.settle(id, &stats, is_summed));
                }
                RoundEvent::Closed(base, counts) => {
                    let next = committer.close(*base, counts).await?;
                    self.apply(|host, _| host.committed(next.model.version));
                    cluster.announce().await;
                    cluster.rebalance(stored).await;
                    self.apply(|host, _| host.finish(next));
                }
            }
        }
    }

    async fn warn(&self, cause: &str) -> Result<(), Superseded> {
        tracing::warn!(task = self.stored.name(), "{cause}");
        persist!(self.cluster.store.record_failure(&self.stored, cause).await)
    }

    async fn record_warnings(
        &self,
        mut causes: UnboundedReceiver<String>,
    ) -> Result<Infallible, Superseded> {
        loop {
            self.warn(&causes.recv().await.ok_or(Superseded)?).await?;
        }
    }

    async fn open_batches(
        &self,
        mut queue: UnboundedReceiver<OpeningEvent>,
    ) -> Result<Infallible, Superseded> {
        loop {
            match queue.recv().await.ok_or(Superseded)? {
                OpeningEvent::Check(draft) => {
                    let result = self.batches.check(&draft).await;
                    self.tell_batches(|batches, now| batches.checked(result, now));
                }
                OpeningEvent::Open(draft) => {
                    let origin = draft.terms.origin.clone();
                    let result = self.batches.open(*draft).await?;
                    self.tell_batches(|batches, now| batches.opened(&origin, result, now));
                }
            }
        }
    }

    async fn take_steps(
        &self,
        mut committer: Option<Committer>,
        mut queue: UnboundedReceiver<StepEvent>,
    ) -> Result<Infallible, Superseded> {
        loop {
            let event = queue.recv().await.ok_or(Superseded)?;
            let id = event.spec.id();
            let outcome = Box::pin(self.batches.step(event, committer.as_mut())).await?;
            if let StepOutcome::Committed(next) = &outcome {
                self.apply(|host, _| host.committed(next.model.version));
                self.cluster.announce().await;
                self.cluster.rebalance(&self.stored).await;
            }
            self.recount().await?;
            self.tell_batches(|batches, now| batches.stepped(id, outcome, now));
        }
    }

    /// Says that some node has stored reports for the task.
    pub fn reports_arrived(&self) {
        self.arrivals.notify_one();
    }

    async fn count_reports(&self) -> Result<Infallible, Superseded> {
        loop {
            self.arrivals.notified().await;
            self.recount().await?;
        }
    }

    async fn recount(&self) -> Result<(), Superseded> {
        let _counting = self.counting.lock().await;
        let all = self.batches.list().await?;
        self.tell_batches(|batches, now| {
            all.iter().for_each(|(spec, _, counts)| batches.note_counts(spec.id(), *counts, now));
        });
        Ok(())
    }

    fn tell_batches(&self, news: impl FnOnce(&mut Batches, Now)) {
        self.apply(|host, now| host.batches.as_mut().map(|batches| news(batches, now)));
    }

    fn apply<T>(&self, change: impl FnOnce(&mut Host, Now) -> T) -> T {
        let result = change(&mut lock(&self.state).host, now());
        self.wake_up.notify_one();
        result
    }

    /// `None` if the call has moved on, to the node that runs its cohort.
    pub async fn handle(&self, call: &mut Call<'_>) -> Result<Option<Reply>, Refusal> {
        let mut open = OpenCall { coordinator: self, call, is_answered: false };
        let handled = loop {
            let call = &mut *open.call;
            call.facts.is_stopping = self.cluster.is_leaving();
            let next = {
                let State { host, listeners } = &mut *lock(&self.state);
                // Many held calls are woken at once, and asking again changes little.
                if !call.is_held() {
                    self.wake_up.notify_one();
                }
                match host.handle(call, now()) {
                    Response::Done(answer) => break answer.map(Some),
                    Response::Moved => break Ok(None),
                    Response::Read(query) => Left(query),
                    Response::Hold(topic) => Right(listeners.entry(topic).or_default().subscribe()),
                }
            };
            match next {
                Left(query) => {
                    let answered = self.queries.answer(query, call.subject, &mut call.facts).await;
                    call.facts.failure = answered.err();
                }
                Right(mut changes) => wait_until(Some(call.until()), changes.changed()).await,
            }
        };
        open.is_answered = true;
        handled
    }

    pub fn is_at(&self, task: &StoredTask) -> bool {
        self.stored.epoch >= task.epoch
    }

    pub fn has_cohort(&self, id: CohortId) -> bool {
        lock(&self.state).host.has_cohort(id)
    }

    pub fn client_counts(&self) -> ClientCounts {
        lock(&self.state).host.client_counts()
    }

    /// Seals no more of the round's cohorts. Returns whether nothing is left to commit.
    pub fn stop(&self) -> bool {
        self.apply(|host, _| host.stop())
    }

    /// Sends held calls away, to find the task's next coordinator.
    pub fn retire(&self) {
        let mut state = lock(&self.state);
        state.host.retire();
        state.listeners.clear();
    }
}

/// A task goes on from its latest version, and the cohorts or batches that are unfinished.
async fn resume(
    cluster: &Arc<Cluster>,
    stored: &Arc<StoredTask>,
    driver: &BatchDriver,
) -> Result<(Start, Option<Committer>), Superseded> {
    let (run, latest) = if stored.task.statistics.is_some() {
        let run = persist!(cluster.store.head(stored.name()).await)?.run;
        cluster.note_version(stored);
        (run, None)
    } else {
        let latest = persist!(Version::load(&cluster.store, stored).await)?;
        latest.offer(cluster, stored);
        (latest.head.run, Some(latest))
    };
    let base = latest.as_ref().map(|latest| latest.base(stored));
    let committer = latest.map(|latest| Committer::new(cluster.clone(), stored.clone(), latest));
    if let Some(settings) = &stored.task.helper {
        let (key, batches) = (driver.key(settings).await, driver.list().await?);
        let start = BatchStart { shape: stored.shape.clone(), key, run, base, batches, now: now() };
        return Ok((Start::Batches(start), committer));
    }
    driver.fail_all().await?;
    let Some(base) = base else { return Ok((Start::Statistics { run }, None)) };
    let open = persist!(cluster.store.open_cohorts().await)?;
    let open = open.iter().filter(|(_, cohort)| cohort.trains && cohort.task == stored.name());
    let open = open.map(|(id, cohort)| (*id, cohort.clients)).collect();
    Ok((Start::Model { base, open }, committer))
}

/// The HTTP server drops a request's future when its connection closes, which is how the host hears
/// of a closed tab at once.
struct OpenCall<'a, 'b> {
    coordinator: &'a Coordinator,
    call: &'a mut Call<'b>,
    is_answered: bool,
}

impl Drop for OpenCall<'_, '_> {
    fn drop(&mut self) {
        if self.call.cohort.is_some() {
            self.coordinator
                .apply(|host, now| host.hang_up(self.call, self.is_answered, now.steady));
        }
    }
}
