//! Hosts one task at one epoch: gives its rounds the clock, holds the polls of clients that are not
//! members yet, and hands sealed cohorts to nodes.

mod check_in;
mod commit;
mod evaluate;
mod report;
mod version;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use covey_rounds::record::ClientCounts;
use covey_rounds::statistics::StatisticsJob;
use covey_rounds::{
    CohortSpec, Event, Halt, OpenCohort, Purpose, Response, RoundCounts, Rounds, Topic, Workloads,
    unknown_cohort,
};
use covey_shared::evaluation::Scoring;
use covey_shared::secagg::Step;
use covey_shared::wire::Reply;
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};
use covey_store::StoredTask;
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, timeout_at};

pub use self::check_in::TokenSubject;
use self::commit::Committer;
pub use self::evaluate::Application;
use self::version::Version;
use crate::cluster::Cluster;
use crate::hold::{hold, lock};
use crate::retry::{Superseded, persist};

pub struct Coordinator {
    cluster: Arc<Cluster>,
    stored: Arc<StoredTask>,
    latest: Mutex<Version>,
    rounds: Mutex<Rounds>,
    /// Whoever needs both locks takes `rounds` first.
    workloads: Mutex<Workloads>,
    /// In a task that has no model.
    statistics: Option<Arc<StatisticsJob>>,
    /// By the digest of a graph.
    last_scoring: tokio::sync::Mutex<Option<(Digest, Scoring)>>,
    epoch: Instant,
    /// Wakes [`Self::run`] after a request.
    wake_up: Notify,
    /// Dropping a sender wakes the requests that are held for its topic.
    listeners: Mutex<HashMap<Topic, watch::Sender<()>>>,
    is_retired: AtomicBool,
}

/// What the clock leaves to the committer.
enum Work {
    Stalled { cause: String },
    Placed,
    Closed(RoundCounts),
}

impl Coordinator {
    /// Resumes the task from its latest version, and the cohorts that were sealed since.
    pub async fn load(cluster: Arc<Cluster>, stored: Arc<StoredTask>) -> Result<Self, Superseded> {
        let latest = persist!(Version::load(&cluster.store, &stored).await)?;
        latest.offer(&cluster, &stored);
        let open = persist!(cluster.store.open_cohorts().await)?;
        let open = open.iter().filter(|(_, cohort)| cohort.trains && cohort.task == stored.name());
        let open: Vec<_> = open.map(|(id, cohort)| (*id, cohort.clients)).collect();
        let rng = || StdRng::from_rng(&mut UnwrapErr(SysRng));
        let mut rounds = Rounds::new(stored.task.clone(), latest.base(&stored), &open, rng())
            .with_guarantee(stored.guarantee);
        if stored.paused {
            rounds.halt(Halt::Paused);
        }
        Ok(Self {
            workloads: Mutex::new(Workloads::new(stored.task.clone(), rng())),
            statistics: StatisticsJob::of(stored.task.clone(), latest.head.run).map(Arc::new),
            last_scoring: Default::default(),
            cluster,
            stored,
            latest: Mutex::new(latest),
            rounds: Mutex::new(rounds),
            epoch: Instant::now(),
            wake_up: Notify::new(),
            listeners: Mutex::default(),
            is_retired: AtomicBool::new(false),
        })
    }

    /// Drives the rounds for as long as the task is this node's at this epoch. Sealing goes on
    /// while sums are fetched and committed.
    pub async fn run(self: Arc<Self>) -> Result<Infallible, Superseded> {
        let (specs, sealed) = mpsc::unbounded_channel();
        let (work, queue) = mpsc::unbounded_channel();
        tokio::select! {
            never = self.keep_time(&specs, &work) => Ok(never),
            result = self.place(sealed, &work) => result,
            result = Committer::new(self.clone()).run(queue) => result,
        }
    }

    pub fn is_at(&self, task: &StoredTask) -> bool {
        self.stored.epoch >= task.epoch
    }

    /// Sends held requests away, to find the task's next coordinator.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::SeqCst);
        lock(&self.listeners).clear();
    }

    async fn keep_time(
        &self,
        specs: &mpsc::UnboundedSender<CohortSpec>,
        work: &mpsc::UnboundedSender<Work>,
    ) -> Infallible {
        loop {
            let (latest, view) = (self.latest_version(), self.cluster.view());
            let deadline = {
                let mut rounds = self.rounds();
                // The receivers live as long as this loop.
                while let Some(event) = rounds.advance(self.epoch.elapsed()) {
                    match event {
                        Event::Sealed(spec) => _ = specs.send(*spec),
                        Event::Stalled { cause } => _ = work.send(Work::Stalled { cause }),
                        Event::Closed(counts) => _ = work.send(Work::Closed(counts)),
                    }
                }
                let (mut workloads, now) = (self.workloads(), self.epoch.elapsed());
                workloads.settle(|id| view.is_running(id));
                let (latest, left) = self
                    .statistics
                    .as_ref()
                    .map_or((latest, None), |own| own.window(SystemTime::now()));
                for spec in workloads.advance(latest, now) {
                    let _ = specs.send(spec);
                }
                for topic in rounds.take_wake_ups().into_iter().chain(workloads.take_wake_ups()) {
                    lock(&self.listeners).remove(&topic);
                }
                let window_ends = left.map(|left| now + left);
                [rounds.deadline(), workloads.deadline(now), window_ends]
                    .into_iter()
                    .flatten()
                    .min()
            };
            match deadline {
                Some(time) => drop(timeout_at(self.epoch + time, self.wake_up.notified()).await),
                None => self.wake_up.notified().await,
            }
        }
    }

    async fn place(
        &self,
        mut sealed: mpsc::UnboundedReceiver<CohortSpec>,
        work: &mpsc::UnboundedSender<Work>,
    ) -> Result<Infallible, Superseded> {
        loop {
            let spec = sealed.recv().await.ok_or(Superseded)?;
            self.cluster.place(&self.stored, &spec).await?;
            match spec.purpose {
                Purpose::Train(_) => self.apply(|rounds, _| rounds.placed(spec.id)),
                Purpose::Evaluate(_) | Purpose::Report(_) => {
                    self.apply_to_workloads(|all, _| all.placed(&spec))
                }
            }
            let _ = work.send(Work::Placed);
        }
    }

    pub fn rounds(&self) -> MutexGuard<'_, Rounds> {
        lock(&self.rounds)
    }

    pub fn client_counts(&self) -> ClientCounts {
        if self.statistics.is_some() {
            self.workloads().client_counts()
        } else {
            self.rounds().client_counts()
        }
    }

    /// Applies a request to the state machine, with the time.
    pub fn apply<T>(&self, request: impl FnOnce(&mut Rounds, Duration) -> T) -> T {
        let result = request(&mut self.rounds(), self.epoch.elapsed());
        self.wake_up.notify_one();
        result
    }

    /// `UnknownCohort` once the cohort is no longer with this coordinator.
    pub async fn poll(
        &self,
        cohort: CohortId,
        ticket: &Ticket,
        step: Step,
        wait: Duration,
    ) -> Result<Reply, Refusal> {
        let mut presence = Presence::new(self, cohort, ticket);
        let ask = |rounds: &mut Rounds, now| {
            if rounds.has_open_cohort(cohort) {
                rounds.poll(cohort, ticket, step, now)
            } else {
                self.workloads().poll(cohort, ticket, step, now)
            }
        };
        let reply = self.hold(Topic::OpenCohort(cohort), wait, ask).await;
        presence.answered = true;
        reply.inspect_err(|refusal| {
            if refusal.code == Code::UnknownCohort {
                lock(&self.listeners).remove(&Topic::OpenCohort(cohort));
            }
        })
    }

    async fn hold(
        &self,
        topic: Topic,
        wait: Duration,
        ask: impl Fn(&mut Rounds, Duration) -> Result<Response, Refusal>,
    ) -> Result<Reply, Refusal> {
        let listen = || {
            lock(&self.listeners).entry(topic).or_insert_with(|| watch::Sender::new(())).subscribe()
        };
        hold(wait, listen, || match (self.is_retired.load(Ordering::SeqCst), topic) {
            (true, Topic::Places) => Ok(Response::Now(Reply::ComeBack(Duration::ZERO))),
            (true, Topic::OpenCohort(_)) => Err(unknown_cohort()),
            (false, _) => ask(&mut self.rounds(), self.epoch.elapsed()),
        })
        .await
    }
}

/// Counts a client as present in the open cohort while its poll is open. The HTTP server drops the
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
        presence.tell(|cohort, _| cohort.poll_opened(ticket));
        presence
    }

    fn tell(&self, note: impl FnOnce(&mut OpenCohort, Duration)) {
        let (mut rounds, mut workloads) = (self.coordinator.rounds(), self.coordinator.workloads());
        if let Some(cohort) = rounds.open_cohort(self.cohort).or(workloads.open_cohort(self.cohort))
        {
            note(cohort, self.coordinator.epoch.elapsed());
            self.coordinator.wake_up.notify_one();
        }
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.tell(|cohort, now| cohort.poll_closed(self.ticket, self.answered, now));
    }
}
