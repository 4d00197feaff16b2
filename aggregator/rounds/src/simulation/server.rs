//! Drives [`Rounds`] and its cohorts as a node does: it holds polls, and is slow to store, unmask
//! and commit.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use covey_shared::encoding::Scale;
use covey_shared::secagg::Step;
use covey_shared::secagg::server::{Cohort, Upload};
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Digest, ModelInfo, Refusal, Ticket};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::network::{Event, Post};
use super::{STEP_TIMEOUT, World};
use crate::kernels::Kernels;
use crate::{
    Ended, OpenCohort, Response, RoundBase, Rounds, Sealed, Topic, hold_time, unknown_cohort,
};

struct Held {
    post: Post,
    first: Reply,
    until: Duration,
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
    rounds: Rounds,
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
        let rounds = Rounds::new(task.clone(), base, &[], StdRng::from_rng(&mut rng));
        let (cohorts, wake_ups, held, work, store) = Default::default();
        Self { world, task, shape, rounds, cohorts, wake_ups, hold, held, work, store, rng }
    }

    fn now(&self) -> Duration {
        self.world.network.borrow().now
    }

    pub fn deadline(&self) -> Option<Duration> {
        let cohorts = self.cohorts.iter().filter_map(|(_, sealed)| sealed.cohort.deadline());
        self.held.iter().map(|held| held.until).chain(self.rounds.deadline()).chain(cohorts).min()
    }

    fn sealed(&mut self, id: CohortId) -> Result<&mut Sealed, Refusal> {
        let found = self.cohorts.iter_mut().find(|(other, _)| *other == id);
        found.map(|(_, sealed)| sealed).ok_or_else(unknown_cohort)
    }

    fn cohort(&mut self, id: CohortId) -> Result<&mut Cohort, Refusal> {
        Ok(&mut self.sealed(id)?.cohort)
    }

    pub fn handle(&mut self, event: Event) {
        let now = self.now();
        match event {
            Event::Arrive(post) => {
                self.tell_open_cohort(&post, |cohort, ticket| cohort.poll_opened(ticket));
                match self.ask(&post) {
                    Ok(Response::Hold(first)) => {
                        self.held.push(Held { post, first, until: now + self.hold });
                    }
                    response => self.answer(&post, response),
                }
            }
            Event::Trickle(post) => {
                let (ticket, _) = Request::split_ticket(&post.body).unwrap();
                if let Ok(cohort) = self.cohort(post.cohort.unwrap())
                    && cohort.expect_upload(&ticket).is_ok()
                {
                    cohort.heard(&ticket, now);
                }
            }
            Event::Worked => self.work(),
            Event::Tick | Event::Wake(_) => {}
        }
        while self.advance(now) {}
    }

    /// Returns whether a held request was answered, which may change the open cohort in turn.
    fn advance(&mut self, now: Duration) -> bool {
        let mut due: Vec<_> =
            std::iter::from_fn(|| self.rounds.advance(now).map(Work::Host)).collect();
        for (id, sealed) in &mut self.cohorts {
            let step = sealed.cohort.step();
            if let Some(ended) = sealed.advance(now) {
                self.world.ledger.borrow_mut().ended(*id, now);
                due.push(Work::Cohort(*id, Box::new(ended)));
            }
            self.wake_ups.extend((sealed.cohort.step() != step).then_some(*id));
        }
        for work in due {
            self.work.push_back(work);
            let mut network = self.world.network.borrow_mut();
            let delay = network.up_to(STEP_TIMEOUT / 2);
            network.after(delay, Event::Worked);
        }
        let (mut wake_ups, before) = (self.rounds.take_wake_ups(), self.held.len());
        wake_ups.extend(self.wake_ups.drain().map(Topic::OpenCohort));
        for held in std::mem::take(&mut self.held) {
            let topic = held.post.cohort.map_or(Topic::Places, Topic::OpenCohort);
            let expired = now >= held.until;
            match (expired || wake_ups.contains(&topic)).then(|| self.ask(&held.post)) {
                None => self.held.push(held),
                Some(Ok(Response::Hold(same))) if same == held.first && !expired => {
                    self.held.push(held);
                }
                Some(response) => self.answer(&held.post, response),
            }
        }
        self.held.len() < before
    }

    fn ask(&mut self, post: &Post) -> Result<Response, Refusal> {
        let (now, rounds) = (self.now(), &mut self.rounds);
        let (ticket, request) = Request::decode(&post.body)?;
        match (request, post.cohort) {
            (Request::CheckIn { schema }, None) => {
                return rounds.check_in(&ticket, schema, None, now);
            }
            (Request::Advertise { version, advert }, None) => {
                return rounds.advertise(&ticket, version, &advert, now).map(Response::Now);
            }
            (Request::Poll(step), Some(id)) if rounds.has_open_cohort(id) => {
                return rounds.poll(id, &ticket, step, now);
            }
            (Request::Poll(step), Some(id)) => return self.sealed(id)?.poll(&ticket, step),
            (Request::Leave { .. }, None) => {
                if let Some(Ok(cohort)) = rounds.leave(&ticket).map(|id| self.cohort(id)) {
                    cohort.leave(&ticket);
                }
            }
            (Request::Share(shares), Some(id)) => self.cohort(id)?.share(&ticket, shares)?,
            (Request::Upload(masked), Some(id)) => {
                self.cohort(id)?.upload(&ticket, &Upload::new(masked), Kernels::best().add)?;
                self.world.ledger.borrow_mut().accepted(id, post.client, Step::Upload);
            }
            (Request::Unmask(reveal), Some(id)) => {
                self.cohort(id)?.unmask(&ticket, &reveal)?;
                self.world.ledger.borrow_mut().accepted(id, post.client, Step::Unmask);
            }
            (request, _) => panic!("{} went to the wrong route", request.route()),
        }
        Ok(Response::Now(Reply::Accepted))
    }

    fn answer(&mut self, post: &Post, response: Result<Response, Refusal>) {
        let now = self.now();
        self.tell_open_cohort(post, |cohort, ticket| {
            cohort.poll_closed(ticket, !post.loses_reply, now)
        });
        let mut reply = response.map(|(Response::Now(reply) | Response::Hold(reply))| reply);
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

    /// Only polls go to a cohort that has not sealed.
    fn tell_open_cohort(&mut self, post: &Post, note: impl FnOnce(&mut OpenCohort, &Ticket)) {
        if let Some(cohort) = post.cohort.and_then(|id| self.rounds.open_cohort(id)) {
            note(cohort, &Request::split_ticket(&post.body).unwrap().0);
        }
    }

    fn work(&mut self) {
        match self.work.pop_front().unwrap() {
            Work::Host(crate::Event::Stalled { .. }) => {}
            Work::Host(crate::Event::Sealed(spec)) => {
                let (id, now) = (spec.id, self.now());
                let stored = serde_json::from_value(serde_json::json!(spec)).unwrap();
                let sealed = Sealed::open(stored, &self.task, &self.shape, now, &mut self.rng);
                // Some members of earlier cohorts must get their outcomes from the store.
                self.cohorts.retain(|(_, old)| !old.is_concluded() || self.rng.random());
                self.cohorts.push((id, sealed.unwrap()));
                self.rounds.placed(id);
            }
            Work::Cohort(id, ended) => {
                let result = self.unmask(id, *ended);
                self.rounds.settle(id, result.is_ok());
                if let Err(cause) = result {
                    self.world.ledger.borrow_mut().aborted(id);
                    self.conclude(id, Err(cause));
                }
            }
            Work::Host(crate::Event::Closed(_)) => {
                let mut base = self.rounds.base();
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
                self.rounds.finish(RoundBase { round: base.model.version, ..base });
            }
        }
    }

    fn conclude(&mut self, id: CohortId, outcome: Result<u32, String>) {
        self.sealed(id).unwrap().conclude(outcome);
        self.wake_ups.insert(id);
    }

    fn unmask(&mut self, id: CohortId, ended: Ended) -> Result<(), String> {
        let sum = ended
            .summed?
            .recovery
            .unmask(|vector, masks| Kernels::best().apply_masks(vector, masks));
        self.world.ledger.borrow_mut().summed(id, &sum.map_err(|abort| abort.to_string())?);
        let receipts = ended.uploaders.iter().map(|member| member.receipt).collect();
        self.store.insert(id, Stored { receipts, version: None });
        Ok(())
    }
}
