//! Drives one task's [`Host`] at one epoch. The host owns the state and makes every decision. This
//! gives it the clock, holds its calls, and does what it asks of the store.

mod commit;
mod queries;
mod version;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use covey_rounds::record::ClientCounts;
use covey_rounds::{Call, CohortSpec, Event, Host, Now, Response, RoundEvent, Start, Topic};
use covey_shared::wire::Reply;
use covey_shared::{CohortId, Refusal};
use covey_store::StoredTask;
use futures_util::future::Either::{Left, Right};
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, watch};

use self::commit::Committer;
use self::queries::Queries;
use self::version::Version;
use crate::clock::{now, wait_until};
use crate::cluster::Cluster;
use crate::lock::lock;
use crate::metrics::METRICS;
use crate::retry::{Superseded, persist};

pub struct Coordinator {
    cluster: Arc<Cluster>,
    stored: Arc<StoredTask>,
    state: Mutex<State>,
    queries: Queries,
    /// Wakes [`Self::keep_time`] after a change.
    wake_up: Notify,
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
        publish: impl FnOnce(Arc<Self>),
    ) -> Result<Infallible, Superseded> {
        let (start, committer) = resume(&cluster, &stored).await?;
        let (id, rng) = (stored.id.clone(), StdRng::from_rng(&mut UnwrapErr(SysRng)));
        let mut host = Host::new(id, stored.task.clone(), stored.guarantee, start, rng);
        if stored.paused {
            host.pause();
        }
        let state = Mutex::new(State { host, listeners: HashMap::new() });
        let queries = Queries::new(cluster.clone(), stored.clone());
        let this = Arc::new(Self { cluster, stored, state, queries, wake_up: Notify::new() });
        publish(this.clone());

        let ((specs, sealed), (events, queue)) = (unbounded_channel(), unbounded_channel());
        tokio::select! {
            never = this.keep_time(&specs, &events) => Ok(never),
            result = this.place(sealed) => result,
            Some(result) = async { Some(this.commit(committer?, queue).await) } => result,
        }
    }

    async fn keep_time(
        &self,
        specs: &UnboundedSender<Box<CohortSpec>>,
        events: &UnboundedSender<RoundEvent>,
    ) -> Infallible {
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
                        Event::Sealed(spec) => _ = specs.send(spec),
                        Event::Round(event) => _ = events.send(event),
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
                RoundEvent::Stalled { cause } => {
                    tracing::warn!(task = stored.name(), "{cause}");
                    persist!(cluster.store.record_failure(stored, &cause).await)?;
                }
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
                    call.facts.failure = self.queries.answer(query, &mut call.facts).await.err();
                }
                Right(mut changes) => wait_until(Some(call.until()), changes.changed()).await,
            }
        };
        open.is_answered = true;
        handled
    }

    pub fn reports_arrived(&self) {
        self.wake_up.notify_one();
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

/// A task with a model goes on from its latest version, and the cohorts that were sealed since.
async fn resume(
    cluster: &Arc<Cluster>,
    stored: &Arc<StoredTask>,
) -> Result<(Start, Option<Committer>), Superseded> {
    if stored.task.statistics.is_some() {
        let run = persist!(cluster.store.head(stored.name()).await)?.run;
        cluster.note_version(stored);
        return Ok((Start::Statistics { run }, None));
    }
    let latest = persist!(Version::load(&cluster.store, stored).await)?;
    latest.offer(cluster, stored);
    let open = persist!(cluster.store.open_cohorts().await)?;
    let open = open.iter().filter(|(_, cohort)| cohort.trains && cohort.task == stored.name());
    let open = open.map(|(id, cohort)| (*id, cohort.clients)).collect();
    let start = Start::Model { base: latest.base(stored), open };
    Ok((start, Some(Committer::new(cluster.clone(), stored.clone(), latest))))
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
