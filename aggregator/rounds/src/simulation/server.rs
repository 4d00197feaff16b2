//! Drives a [`Host`] and its cohorts as a node does: it holds polls, and is slow to store, unmask
//! and commit.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use covey_shared::encoding::Scale;
use covey_shared::secagg::Step;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Digest, ModelInfo, Refusal, Ticket};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::network::{Event, Post};
use super::{STEP_TIMEOUT, World};
use crate::{
    Call, Ended, Host, Now, Response, RoundBase, RoundEvent, Sealed, Start, Topic, hold_time,
    unknown_cohort,
};

struct Held {
    post: Post,
    call: Call<'static>,
    topic: Topic,
}

/// What the database knows of a summed cohort.
struct Stored {
    receipts: Vec<Digest>,
    version: Option<u32>,
}

#[allow(clippy::large_enum_variant, reason = "a schedule has few")]
enum Work {
    Host(crate::Event),
    Cohort(CohortId, Box<Ended>),
}

pub struct Server<'a> {
    world: &'a World,
    task: Arc<Task>,
    shape: Shape,
    host: Host,
    /// In the order of their sealing.
    cohorts: Vec<(CohortId, Sealed)>,
    /// The cohorts whose members may have a new answer.
    wake_ups: HashSet<CohortId>,
    hold: Duration,
    held: Vec<Held>,
    work: VecDeque<Work>,
    store: HashMap<CohortId, Stored>,
    rng: StdRng,
}

impl<'a> Server<'a> {
    /// The model has a weight for each of the `population`.
    pub fn new(world: &'a World, task: Task, population: usize, mut rng: StdRng) -> Self {
        let (blob, hold) = (Digest::of(b"blob"), hold_time(&task.round));
        let model = ModelInfo {
            version: 0,
            graph: blob,
            weights: blob,
            data: blob,
            quantized: false,
            tables: None,
        };
        let scale = if rng.random() { Scale::FIRST } else { Scale::SETTLED };
        let (task, shape) = (Arc::new(task), Shape::flat(population));
        let base = RoundBase { model, round: 0, scale };
        let start = Start::Model { base, open: Vec::new() };
        let host = Host::new("id".into(), task.clone(), None, start, StdRng::from_rng(&mut rng));
        let (cohorts, wake_ups, held, work, store) = Default::default();
        Self { world, task, shape, host, cohorts, wake_ups, hold, held, work, store, rng }
    }

    fn now(&self) -> Duration {
        self.world.network.borrow().now
    }

    pub fn deadline(&self) -> Option<Duration> {
        let cohorts = self.cohorts.iter().filter_map(|(_, sealed)| sealed.deadline());
        self.held
            .iter()
            .map(|held| held.call.until())
            .chain(self.host.deadline(self.time()))
            .chain(cohorts)
            .min()
    }

    fn sealed(&mut self, id: CohortId) -> Result<&mut Sealed, Refusal> {
        let found = self.cohorts.iter_mut().find(|(other, _)| *other == id);
        found.map(|(_, sealed)| sealed).ok_or_else(unknown_cohort)
    }

    fn time(&self) -> Now {
        Now { steady: self.now(), wall: SystemTime::UNIX_EPOCH }
    }

    pub fn handle(&mut self, event: Event) {
        let now = self.now();
        match event {
            Event::Arrive(post) => {
                let body = Vec::leak(post.body.to_vec());
                let route = Request::decode(body).unwrap().1.route();
                let call = Call::decode(body, route, post.cohort, now + self.hold).unwrap();
                self.ask(post, call);
            }
            Event::Trickle(post) => {
                let (ticket, _) = Request::split_ticket(&post.body).unwrap();
                let _ =
                    self.sealed(post.cohort.unwrap()).map(|own| own.expect_upload(&ticket, now));
            }
            Event::Worked => self.work(),
            Event::Tick | Event::Wake(_) => {}
        }
        while self.advance(now) {}
    }

    /// Returns whether a held request was answered, which may change the open cohort in turn.
    fn advance(&mut self, now: Duration) -> bool {
        let mut due: Vec<_> = self.host.advance(self.time()).into_iter().map(Work::Host).collect();
        for (id, sealed) in &mut self.cohorts {
            let step = sealed.step();
            if let Some(ended) = sealed.advance(now) {
                self.world.ledger.borrow_mut().ended(*id, now);
                due.push(Work::Cohort(*id, Box::new(ended)));
            }
            self.wake_ups.extend((sealed.step() != step).then_some(*id));
        }
        for work in due {
            self.work.push_back(work);
            let mut network = self.world.network.borrow_mut();
            let delay = network.up_to(STEP_TIMEOUT / 2);
            network.after(delay, Event::Worked);
        }
        let (mut wake_ups, before) = (self.host.take_wake_ups(), self.held.len());
        wake_ups.extend(self.wake_ups.drain().map(Topic::Cohort));
        for held in std::mem::take(&mut self.held) {
            if now >= held.call.until() || wake_ups.contains(&held.topic) {
                self.ask(held.post, held.call);
            } else {
                self.held.push(held);
            }
        }
        self.held.len() < before
    }

    fn ask(&mut self, post: Post, mut call: Call<'static>) {
        let now = self.time();
        let id = match call.cohort.filter(|&id| !self.host.has_cohort(id)) {
            Some(id) => id,
            None => match self.host.handle(&mut call, now) {
                Response::Hold(topic) => return self.held.push(Held { post, call, topic }),
                Response::Moved => call.cohort.unwrap(),
                Response::Read(_) => panic!("no client has a token"),
                Response::Done(reply) => {
                    self.host.hang_up(&call, !post.loses_reply, now.steady);
                    return self.answer(&post, reply);
                }
            },
        };
        match self.sealed(id).and_then(|own| own.handle(&mut call, now.steady)).transpose() {
            None => self.held.push(Held { post, call, topic: Topic::Cohort(id) }),
            Some(reply) => {
                let step = match call.request {
                    Request::Upload(_) => Some(Step::Upload),
                    Request::Unmask(_) => Some(Step::Unmask),
                    _ => None,
                };
                if let Some(step) = step.filter(|_| reply.is_ok()) {
                    self.world.ledger.borrow_mut().accepted(id, post.client, step);
                }
                self.answer(&post, reply);
            }
        }
    }

    fn answer(&mut self, post: &Post, mut reply: Result<Reply, Refusal>) {
        self.world.ledger.borrow_mut().answered(post, &reply);
        if let (Err(Refusal { code: Code::UnknownCohort, .. }), Some(id)) = (&reply, post.cohort)
            && let Ok((ticket, Request::Poll(Step::Unmask))) = Request::decode(&post.body)
        {
            reply = Ok(self.stored_outcome(id, &ticket));
        }
        let answer = reply.map(|reply| reply.encode()).map_err(|refusal| refusal.code);
        self.world.network.borrow_mut().reply(post, answer);
    }

    fn stored_outcome(&self, id: CohortId, ticket: &Ticket) -> Reply {
        Reply::Outcome(match self.store.get(&id) {
            Some(Stored { receipts, version }) => Outcome::Committed {
                version: version.expect("a cohort of the open round is in memory"),
                counted: receipts.contains(&ticket.receipt()),
            },
            None => Outcome::Aborted { cause: "forgotten".into() },
        })
    }

    fn work(&mut self) {
        match self.work.pop_front().unwrap() {
            Work::Host(
                crate::Event::Round(RoundEvent::Stalled { .. } | RoundEvent::Ended(_))
                | crate::Event::Diverged,
            ) => {}
            Work::Host(crate::Event::Sealed(spec)) => {
                let (id, now) = (spec.id, self.now());
                let stored = serde_json::from_value(serde_json::json!(spec)).unwrap();
                let sealed = Sealed::open(stored, &self.task, &self.shape, now, &mut self.rng);
                // Some members of earlier cohorts must get their outcomes from the store.
                self.cohorts.retain(|(_, old)| !old.is_concluded() || self.rng.random());
                self.cohorts.push((id, sealed.unwrap()));
                self.host.placed(&spec);
            }
            Work::Cohort(id, ended) => {
                let result = self.unmask(id, *ended);
                self.host.settle(id, &Default::default(), result.is_ok());
                if let Err(cause) = result {
                    self.world.ledger.borrow_mut().aborted(id);
                    self.conclude(id, Err(cause));
                }
            }
            Work::Host(crate::Event::Round(RoundEvent::Closed(base, _))) => {
                let mut base = *base;
                let version = self.rng.random_bool(0.95).then_some(base.model.version + 1);
                let open = self.store.iter().filter(|(_, stored)| stored.version.is_none());
                for id in open.map(|(id, _)| *id).collect::<Vec<_>>() {
                    self.conclude(id, version.ok_or("the sum makes no model".into()));
                }
                self.store.retain(|_, stored| {
                    stored.version = stored.version.or(version);
                    stored.version.is_some()
                });
                self.world.ledger.borrow_mut().committed(version);
                base.model.version = version.unwrap_or(base.model.version);
                self.host.finish(RoundBase { round: base.model.version, ..base });
            }
        }
    }

    fn conclude(&mut self, id: CohortId, outcome: Result<u32, String>) {
        self.sealed(id).unwrap().conclude(outcome);
        self.wake_ups.insert(id);
    }

    fn unmask(&mut self, id: CohortId, ended: Ended) -> Result<(), String> {
        let mut is_summed = false;
        let ended = ended.unmask(&self.task, &self.shape, |unmasked| {
            self.world.ledger.borrow_mut().summed(id, unmasked.sum);
            is_summed = true;
            Duration::ZERO
        });
        if !is_summed {
            return Err("the cohort aborted".into());
        }
        let receipts = ended.uploaders.iter().map(|member| member.receipt).collect();
        self.store.insert(id, Stored { receipts, version: None });
        Ok(())
    }
}
