//! Drives [`Rounds`] as the coordinator does: it holds polls, and is slow to unmask and commit.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use covey_shared::encoding::Scale;
use covey_shared::secagg::Step;
use covey_shared::secagg::server::Upload;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_shared::wire::{ModelInfo, Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::network::{Event, Post};
use super::{STEP_TIMEOUT, World};
use crate::kernels::Kernels;
use crate::rounds::{self, Basis, Lobby, Response, Rounds, Summed, Topic, hold_time};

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

pub struct Server<'a> {
    world: &'a World,
    rounds: Rounds,
    hold: Duration,
    held: Vec<Held>,
    work: VecDeque<rounds::Event>,
    store: HashMap<CohortId, Stored>,
    rng: StdRng,
}

impl<'a> Server<'a> {
    /// The model has a weight for each of the `population`.
    pub fn new(world: &'a World, task: Task, population: usize, mut rng: StdRng) -> Self {
        let (blob, hold) = (Digest::of(b"blob"), hold_time(&task.round));
        let model =
            ModelInfo { version: 0, graph: blob, weights: blob, data: blob, quantized: false };
        let scale = if rng.random() { Scale::FIRST } else { Scale::SETTLED };
        let (task, shape) = (Arc::new(task), Arc::new(Shape::flat(population)));
        let rounds =
            Rounds::new(task, shape, Basis { model, scale }, 0, StdRng::from_rng(&mut rng));
        let (held, work, store) = Default::default();
        Self { world, rounds, hold, held, work, store, rng }
    }

    fn now(&self) -> Duration {
        self.world.network.borrow().now
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.held.iter().map(|held| held.until).chain(self.rounds.deadline()).min()
    }

    pub fn handle(&mut self, event: Event) {
        let now = self.now();
        match event {
            Event::Arrive(post) => {
                self.tell_lobby(&post, |lobby, ticket| lobby.poll_opened(ticket));
                match self.ask(&post) {
                    Ok(Response::Hold(first)) => {
                        self.held.push(Held { post, first, until: now + self.hold });
                    }
                    response => self.answer(&post, response),
                }
            }
            Event::Trickle(post) => {
                let (ticket, _) = Request::split_ticket(&post.body).unwrap();
                if let Ok(cohort) = self.rounds.cohort(post.cohort.unwrap())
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

    /// Returns whether a held request was answered, which may change the lobby in turn.
    fn advance(&mut self, now: Duration) -> bool {
        while let Some(event) = self.rounds.advance(now) {
            if let rounds::Event::Ended(id, _) = &event {
                self.world.ledger.borrow_mut().ended(*id, now);
            }
            self.work.push_back(event);
            let mut network = self.world.network.borrow_mut();
            let delay = network.up_to(STEP_TIMEOUT / 2);
            network.after(delay, Event::Worked);
        }
        let (news, before) = (self.rounds.take_news(), self.held.len());
        for held in std::mem::take(&mut self.held) {
            let topic = held.post.cohort.map_or(Topic::Places, Topic::Cohort);
            let expired = now >= held.until;
            match (expired || news.contains(&topic)).then(|| self.ask(&held.post)) {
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
            (Request::CheckIn { schema }, None) => return rounds.check_in(&ticket, schema, now),
            (Request::Advertise { version, advert }, None) => {
                return rounds.advertise(&ticket, version, &advert, now).map(Response::Now);
            }
            (Request::Poll(step), Some(id)) => return rounds.poll(id, &ticket, step, now),
            (Request::Leave, None) => rounds.leave(&ticket),
            (Request::Share(shares), Some(id)) => rounds.cohort(id)?.share(&ticket, shares)?,
            (Request::Upload(masked), Some(id)) => {
                rounds.cohort(id)?.upload(&ticket, &Upload::new(masked), Kernels::best().add)?;
                self.world.ledger.borrow_mut().accepted(id, post.client, Step::Upload);
            }
            (Request::Unmask(reveal), Some(id)) => {
                rounds.cohort(id)?.unmask(&ticket, &reveal)?;
                self.world.ledger.borrow_mut().accepted(id, post.client, Step::Unmask);
            }
            (request, _) => panic!("{} went to the wrong route", request.route()),
        }
        Ok(Response::Now(Reply::Accepted))
    }

    fn answer(&mut self, post: &Post, response: Result<Response, Refusal>) {
        let now = self.now();
        self.tell_lobby(post, |lobby, ticket| lobby.poll_closed(ticket, !post.loses_reply, now));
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
    fn tell_lobby(&mut self, post: &Post, note: impl FnOnce(&mut Lobby, &Ticket)) {
        if let Some(lobby) = post.cohort.and_then(|id| self.rounds.open_lobby(id)) {
            note(lobby, &Request::split_ticket(&post.body).unwrap().0);
        }
    }

    fn work(&mut self) {
        match self.work.pop_front().unwrap() {
            rounds::Event::Overdue { .. } => {}
            rounds::Event::Ended(id, summed) => {
                let result = summed.and_then(|summed| self.unmask(id, *summed));
                if result.is_err() {
                    self.world.ledger.borrow_mut().aborted(id);
                }
                self.rounds.settle(id, result);
            }
            rounds::Event::Closed => {
                let mut basis = self.rounds.basis();
                let version = self.rng.random_bool(0.95).then_some(basis.model.version + 1);
                self.store.retain(|_, stored| {
                    stored.version = stored.version.or(version);
                    stored.version.is_some()
                });
                self.world.ledger.borrow_mut().committed(version);
                basis.model.version = version.unwrap_or(basis.model.version);
                self.rounds.finish(version.map(drop).ok_or("the sum makes no model".into()), basis);
            }
        }
    }

    fn unmask(&mut self, id: CohortId, summed: Summed) -> Result<(), String> {
        let sum =
            summed.recovery.unmask(|vector, masks| Kernels::best().apply_masks(vector, masks));
        self.world.ledger.borrow_mut().summed(id, &sum.map_err(|abort| abort.to_string())?);
        self.store.insert(id, Stored { receipts: summed.receipts, version: None });
        Ok(())
    }
}
