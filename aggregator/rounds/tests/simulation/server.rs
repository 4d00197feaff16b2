//! Drives a [`Host`] and its cohorts as a node does. It decides nothing itself, and is slow to read,
//! store, unmask and commit.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use covey_rounds::record::CohortStats;
use covey_rounds::{
    Call, CohortSpec, Ended, Event, Host, Now, Response, RoundBase, RoundEvent, Sealed, Start, Sum,
    TokenSubject, Topic, hold_time, unknown_cohort,
};
use covey_shared::encoding::Scale;
use covey_shared::secagg::Step;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending, select};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::ledger::{Post, STEP_TIMEOUT};
use crate::store::{Row, State, Store};
use crate::world::{World, lock};

pub const FAULT: &str = "a failed read of the store";

struct Node {
    host: Host,
    store: Store,
    /// Those that are in memory.
    cohorts: Vec<(CohortId, Sealed)>,
    /// Dropping a sender wakes whoever waits. The driver waits for no topic.
    listeners: Vec<(Option<Topic>, oneshot::Sender<()>)>,
}

impl Node {
    fn sealed(&mut self, id: CohortId) -> Option<&mut Sealed> {
        self.cohorts.iter_mut().find(|(other, _)| *other == id).map(|(_, sealed)| sealed)
    }

    fn wake(&mut self, topic: Option<Topic>) {
        self.listeners.retain(|(own, listener)| *own != topic && !listener.is_canceled());
    }

    /// Writes how a cohort ended, and tells its members if that is their outcome.
    fn store(&mut self, id: CohortId, state: State) {
        let sealed = self.sealed(id).unwrap();
        match &state {
            State::Committed(version) => sealed.conclude(Ok(*version)),
            State::Failed(cause) => sealed.conclude(Err(cause.clone())),
            State::Running | State::Summed => {}
        }
        self.store.row(id).unwrap().state = state;
        self.wake(Some(Topic::Cohort(id)));
    }
}

pub struct Server {
    world: Arc<World>,
    task: Arc<Task>,
    shape: Shape,
    /// The chance that a read of the store fails.
    frailty: f64,
    node: Mutex<Node>,
}

impl Server {
    pub fn start(
        world: &Arc<World>,
        task: Task,
        devices: usize,
        scale: Scale,
        frailty: f64,
    ) -> Arc<Self> {
        let (task, store) = (Arc::new(task), Store { devices, latest: 0, rows: Vec::new() });
        let base = RoundBase { model: store.model(0), round: 0, scale };
        let start = match task.statistics {
            Some(_) => Start::Statistics { run: 1 },
            None => Start::Model { base, open: Vec::new() },
        };
        let host =
            Host::new("id".into(), task.clone(), None, start, StdRng::from_rng(&mut *world.rng()));
        let node = Mutex::new(Node { host, store, cohorts: Vec::new(), listeners: Vec::new() });
        let shape = Shape::flat(devices);
        let server = Arc::new(Self { world: world.clone(), task, shape, frailty, node });
        world.spawn(server.clone().keep_time());
        server
    }

    fn now(&self) -> Now {
        let steady = self.world.now();
        Now { steady, wall: SystemTime::UNIX_EPOCH + steady }
    }

    /// The driver runs again after whatever is done with this.
    fn change(&self) -> MutexGuard<'_, Node> {
        let mut node = lock(&self.node);
        node.wake(None);
        node
    }

    fn wait(&self, topic: Option<Topic>, until: Option<Duration>) -> BoxFuture<'static, ()> {
        let (listener, woken) = oneshot::channel();
        lock(&self.node).listeners.push((topic, listener));
        let sleep = |until: Duration| self.world.sleep(until.saturating_sub(self.world.now()));
        select(woken, until.map_or(pending().boxed(), sleep)).map(drop).boxed()
    }

    fn delay(&self) -> BoxFuture<'static, ()> {
        self.world.sleep_up_to(self.world.pick(&[STEP_TIMEOUT / 100, STEP_TIMEOUT / 2]))
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            let deadline = self.advance();
            self.wait(None, deadline).await;
        }
    }

    fn advance(self: &Arc<Self>) -> Option<Duration> {
        let (node, now) = (&mut *lock(&self.node), self.now());
        let rows = &node.store.rows;
        node.host.note_running(|id| {
            rows.iter().any(|row| row.spec.id == id && row.state == State::Running)
        });
        for event in node.host.advance(now) {
            let this = self.clone();
            match event {
                Event::Sealed(spec) => {
                    self.world.ledger().sealed(&self.task, &spec, now.steady);
                    self.world.spawn(this.place(*spec));
                }
                Event::Round(RoundEvent::Ended(id)) => self.world.spawn(this.collect(id)),
                Event::Round(RoundEvent::Closed(base, _)) => self.world.spawn(this.commit(*base)),
                Event::Round(RoundEvent::Stalled { .. }) | Event::Diverged => {}
                Event::Opening(_) | Event::Step(_) | Event::Warning(_) => {
                    panic!("the task has no helper")
                }
            }
        }
        let mut wake_ups = node.host.take_wake_ups();
        for (id, sealed) in &mut node.cohorts {
            let step = sealed.step();
            if let Some(ended) = sealed.advance(now.steady) {
                self.world.ledger().ended(*id, now.steady);
                self.world.spawn(self.clone().unmask(*id, ended));
            }
            wake_ups.extend((sealed.step() != step).then_some(Topic::Cohort(*id)));
        }
        node.listeners.retain(|(topic, _)| topic.is_none_or(|topic| !wake_ups.contains(&topic)));
        let deadlines = node.cohorts.iter().filter_map(|(_, sealed)| sealed.deadline());
        deadlines.chain(node.host.deadline(now)).min()
    }

    async fn place(self: Arc<Self>, spec: CohortSpec) {
        self.delay().await;
        let stored = || serde_json::from_value(serde_json::json!(spec)).unwrap();
        let sealed = Sealed::open(
            stored(),
            &self.task,
            &self.shape,
            self.world.now(),
            &mut *self.world.rng(),
        );
        self.world.ledger().started(spec.id, self.world.now());
        {
            let mut node = self.change();
            // Some members of earlier cohorts must get their outcomes from the store.
            node.cohorts.retain(|(_, old)| !old.is_concluded() || self.world.chance(0.5));
            node.cohorts.push((spec.id, sealed.unwrap()));
            node.store.rows.push(Row {
                spec: stored(),
                state: State::Running,
                uploaders: Vec::new(),
            });
        }
        self.world.sleep_up_to(STEP_TIMEOUT / 50).await;
        self.change().host.placed(&spec);
    }

    async fn unmask(self: Arc<Self>, id: CohortId, ended: Ended) {
        self.delay().await;
        let mut encoding = None;
        let ending = ended.unmask(&self.task, &self.shape, |unmasked| {
            encoding = unmasked.encoding;
            Duration::ZERO
        });
        let state = match &ending.sum {
            Ok(Sum::Train(_)) => State::Summed,
            Ok(Sum::Evaluate(spec, _)) => State::Committed(spec.version),
            Ok(Sum::Report(spec, _)) => State::Committed(spec.window),
            Err((cause, _)) => State::Failed(cause.clone()),
        };
        match &ending.sum {
            Ok(sum) => self.world.ledger().summed(&self.task, id, sum, encoding),
            Err(_) => self.world.ledger().aborted(id),
        }
        let mut node = self.change();
        node.store.row(id).unwrap().uploaders = ending.uploaders;
        node.store(id, state);
    }

    async fn collect(self: Arc<Self>, id: CohortId) {
        self.delay().await;
        let mut node = self.change();
        let is_summed = node.store.row(id).unwrap().state == State::Summed;
        node.host.settle(id, &CohortStats::default(), is_summed);
    }

    async fn commit(self: Arc<Self>, base: RoundBase) {
        self.delay().await;
        let version = self.world.chance(0.9).then_some(base.model.version + 1);
        self.world.ledger().committed(version);
        let model = {
            let mut node = self.change();
            let summed = node.store.rows.iter().filter(|row| row.state == State::Summed);
            let failed = || State::Failed("the sum makes no model".into());
            for id in Vec::from_iter(summed.map(|row| row.spec.id)) {
                node.store(id, version.map_or_else(failed, State::Committed));
            }
            let latest = version.unwrap_or(base.model.version);
            node.store.latest = latest;
            node.host.committed(latest);
            node.store.model(latest)
        };
        self.world.sleep_up_to(STEP_TIMEOUT / 50).await;
        self.change().host.finish(RoundBase { model, round: model.version, ..base });
    }

    pub fn blob(&self, digest: Digest) -> Vec<u8> {
        lock(&self.node).store.blob(digest)
    }

    /// A part of an upload has arrived.
    pub fn expect_upload(&self, id: CohortId, ticket: &Ticket) {
        let _ =
            self.change().sealed(id).map(|sealed| sealed.expect_upload(ticket, self.world.now()));
    }

    /// Dropping the future is hanging up. So is losing the reply, unless `is_heard`.
    pub async fn serve(&self, post: &Post, is_heard: bool) -> Result<Reply, Refusal> {
        let limit = self.world.now() + hold_time(&self.task.round);
        let subject = post.token.clone().map(TokenSubject);
        let mut call = Call::decode(&post.body, &post.route, post.cohort, limit)?;
        call.subject = subject.as_ref();
        let is_at_host = |id| {
            let mut node = lock(&self.node);
            node.host.has_cohort(id) && node.store.row(id).is_none()
        };
        let id = match post.cohort.filter(|&id| !is_at_host(id)) {
            Some(id) => id,
            None => match self.at_host(&mut call, is_heard).await {
                Ok(reply) => return reply,
                Err(id) => id,
            },
        };
        loop {
            let reply = self.change().sealed(id).map(|own| own.handle(&mut call, self.world.now()));
            let Some(reply) = reply else { break };
            if let Some(reply) = reply.transpose() {
                self.world.ledger().answered(post, &reply);
                return reply;
            }
            self.wait(Some(Topic::Cohort(id)), Some(call.until())).await;
        }
        match call.request {
            Request::Leave { .. } => Ok(Reply::Accepted),
            Request::Poll(Step::Unmask) => {
                let outcome = lock(&self.node).store.outcome(id, &call.ticket);
                Ok(Reply::Outcome(outcome.expect("a cohort of the open round is in memory")))
            }
            _ => Err(unknown_cohort()),
        }
    }

    /// The error is the cohort that the call has moved to.
    async fn at_host(
        &self,
        call: &mut Call<'_>,
        is_heard: bool,
    ) -> Result<Result<Reply, Refusal>, CohortId> {
        let mut open = OpenCall { server: self, call, is_answered: false };
        let handled = loop {
            let call = &mut *open.call;
            let response = self.change().host.handle(call, self.now());
            match response {
                Response::Done(reply) => break Ok(reply),
                Response::Moved => break Err(call.cohort.unwrap()),
                Response::Hold(topic) => self.wait(Some(topic), Some(call.until())).await,
                Response::Read(_) if self.world.strikes(self.frailty, FAULT) => {
                    call.facts.failure = Some(Code::Unavailable.because("the store is away"));
                }
                // Much can happen between the store's answer and its use.
                Response::Read(query) => {
                    lock(&self.node).store.answer(query, &mut call.facts);
                    let longest = if self.world.chance(0.1) { 2 } else { 200 };
                    self.world.sleep_up_to(STEP_TIMEOUT / longest).await;
                }
            }
        };
        open.is_answered = is_heard;
        handled
    }
}

struct OpenCall<'a, 'b> {
    server: &'a Server,
    call: &'a mut Call<'b>,
    is_answered: bool,
}

impl Drop for OpenCall<'_, '_> {
    fn drop(&mut self) {
        self.server.change().host.hang_up(self.call, self.is_answered, self.server.world.now());
    }
}
