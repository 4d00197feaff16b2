//! A client that drives the protocol as the SDK does, with a one-hot input, and may fail.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::secagg::client::{Advertised, Policy};
use covey_shared::secagg::{Roster, Step, Terms};
use covey_shared::vector::Vector;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, ModelInfo, Ticket};
use rand::rngs::StdRng;
use rand::{Rng, RngExt};

use super::network::{Event, Post};
use super::{SESSION_TIME, STEP_TIMEOUT, World};

/// A dropout leaves just before a request to the route that its fault names, or just after.
pub const FAULTS: [&str; 6] = [
    "a dropout at advertise",
    "a dropout at poll",
    "a dropout at share",
    "a dropout at upload",
    "a dropout at unmask",
    "a corrupt upload",
];
/// Key agreement is what a schedule costs.
const MOST_COHORTS: usize = 2;

enum Stop {
    /// The round went on without this client.
    Missed,
    Gone,
}

pub struct Client<'a> {
    world: &'a World,
    index: usize,
    fault: Option<&'static str>,
    ticket: Ticket,
    rng: StdRng,
}

impl<'a> Client<'a> {
    /// `frailty` is the chance that it has one of the [`FAULTS`].
    pub fn new(world: &'a World, index: usize, frailty: f64, mut rng: StdRng) -> Self {
        let fault = rng.random_bool(frailty).then(|| FAULTS[rng.random_range(0..FAULTS.len())]);
        Self { world, index, fault, ticket: Ticket::random(&mut rng), rng }
    }

    pub async fn run_session(mut self) {
        self.pause(STEP_TIMEOUT).await;
        let mut cohorts = 0;
        while cohorts < MOST_COHORTS {
            match self.attempt().await {
                Ok(()) => (cohorts, self.ticket) = (cohorts + 1, Ticket::random(&mut self.rng)),
                Err(Stop::Missed) => self.pause(STEP_TIMEOUT / 10).await,
                Err(Stop::Gone) => break,
            }
        }
        if self.rng.random_bool(0.5) {
            self.leave();
        }
    }

    fn leave(&self) {
        self.send(&self.prepare(None, &Request::Leave { diverged: false }), false);
    }

    async fn attempt(&mut self) -> Result<(), Stop> {
        let model = self.train().await?;
        let (secrets, advert) = Advertised::new(&mut self.rng);
        let request = Request::Advertise { version: model.version, advert: Box::new(advert) };
        let Reply::Joined { cohort, .. } = self.post(None, &request).await? else {
            panic!("not a reply to advertise");
        };
        let Reply::Roster(roster, Some(encoding)) = self.poll(cohort, Step::Advertise).await?
        else {
            panic!("not a roster");
        };
        self.world.ledger.borrow_mut().note_member(cohort, self.index, &roster, self.now());
        let reply = match self.aggregate(cohort, model, encoding, &roster, secrets).await {
            Err(Stop::Missed) => self.poll(cohort, Step::Unmask).await,
            other => other,
        };
        match reply {
            Ok(Reply::Outcome(outcome)) => {
                self.world.ledger.borrow_mut().told(cohort, self.index, &outcome);
            }
            Err(Stop::Gone) => return Err(Stop::Gone),
            _ => panic!("a member got no outcome"),
        }
        Ok(())
    }

    /// Keeps its place for some heartbeats, and gives the model of the last plan.
    async fn train(&mut self) -> Result<ModelInfo, Stop> {
        let mut beats = [0, 0, 1, 1, 2, 5][self.rng.random_range(0..6)];
        while self.now() < SESSION_TIME {
            match self.post(None, &Request::CheckIn { schema: None }).await? {
                Reply::Plan(plan) => {
                    self.pause(plan.heartbeat).await;
                    if beats == 0 {
                        return Ok(plan.model);
                    }
                    beats -= 1;
                }
                Reply::ComeBack(after) => self.pause(after).await,
                Reply::Closed { .. } => break,
                other => panic!("{other:?} is no reply to a check-in"),
            }
        }
        Err(Stop::Gone)
    }

    async fn aggregate(
        &mut self,
        cohort: CohortId,
        model: ModelInfo,
        encoding: Encoding,
        roster: &Roster,
        secrets: Advertised,
    ) -> Result<Reply, Stop> {
        let (version, weights) = match &roster.window {
            Some(window) => {
                let staleness = window.staleness(&model).expect("its version is in the window");
                self.world
                    .ledger
                    .borrow_mut()
                    .seen
                    .extend((staleness > 0).then_some("a stale update"));
                (window.newest, window.digest())
            }
            None => (model.version, model.weights),
        };
        let binding = encoding.binding("t", version, model.graph, weights);
        let terms = Terms { cohort, binding, layout: encoding.layout() };
        let (shared, shares) =
            secrets.share(&terms, roster, &Policy::default(), &mut self.rng).unwrap();
        let reply = self.exchange(cohort, Step::Share, &Request::Share(shares)).await?;
        let Reply::Inbox(inbox) = reply else { return Ok(reply) };

        let one_hot = (0..).map(|lane| i64::from(lane == self.index));
        let input = Vector::new(terms.layout, one_hot, &[1]);
        let (uploaded, masked) = shared.mask(&inbox, input).unwrap().finish();
        let mut upload = masked.as_bytes().to_vec();
        if self.strikes("a corrupt upload") {
            self.rng.fill_bytes(&mut upload);
            self.world.ledger.borrow_mut().corrupted(cohort, self.index);
        }
        let reply = self.exchange(cohort, Step::Upload, &Request::Upload(&upload)).await?;
        let Reply::Dropouts(dropped) = reply else { return Ok(reply) };

        let reveal = uploaded.unmask(&dropped).unwrap();
        self.world.ledger.borrow_mut().revealed(cohort, &reveal, &dropped);
        self.exchange(cohort, Step::Unmask, &Request::Unmask(reveal)).await
    }

    async fn exchange(
        &mut self,
        cohort: CohortId,
        step: Step,
        request: &Request<'_>,
    ) -> Result<Reply, Stop> {
        assert_eq!(self.post(Some(cohort), request).await?, Reply::Accepted);
        self.poll(cohort, step).await
    }

    async fn poll(&mut self, cohort: CohortId, step: Step) -> Result<Reply, Stop> {
        loop {
            match self.post(Some(cohort), &Request::Poll(step)).await? {
                Reply::Pending { .. } if step == Step::Advertise && self.now() >= SESSION_TIME => {
                    return Err(Stop::Gone);
                }
                Reply::Pending { .. } => {}
                reply => return Ok(reply),
            }
        }
    }

    /// Tries until a reply comes. An honest client is refused only for having missed something.
    async fn post(
        &mut self,
        cohort: Option<CohortId>,
        request: &Request<'_>,
    ) -> Result<Reply, Stop> {
        let (post, is_upload) = (self.prepare(cohort, request), request.route() == "upload");
        // It polls many times, so it may leave at any of them.
        let is_due = request.route() != "poll" || self.rng.random_bool(0.2);
        if is_due && self.strikes(&format!("a dropout at {}", request.route())) {
            if self.rng.random_bool(0.3) {
                self.send(&post, is_upload);
            }
            return Err(Stop::Gone);
        }
        loop {
            let patience = self.send(&post, is_upload);
            let receive = || self.world.network.borrow_mut().receive(post.exchange);
            return match self.wait(patience, receive).await {
                None => continue,
                Some(Ok(bytes)) => Ok(Reply::decode(&bytes).unwrap()),
                Some(Err(Code::Late | Code::UnknownCohort | Code::UnknownTicket)) => {
                    Err(Stop::Missed)
                }
                // A stray copy of an earlier advert has made this ticket a member.
                Some(Err(Code::Conflict)) if cohort.is_none() => {
                    self.world
                        .network
                        .borrow_mut()
                        .faults
                        .insert("a member made by a stray advert");
                    self.leave();
                    self.ticket = Ticket::random(&mut self.rng);
                    Err(Stop::Missed)
                }
                Some(Err(code)) => panic!("an honest {} got {code:?}", request.route()),
            };
        }
    }

    fn prepare(&self, cohort: Option<CohortId>, request: &Request<'_>) -> Post {
        let exchange = self.world.network.borrow_mut().serial();
        let body = request.encode(&self.ticket).into();
        Post { client: self.index, exchange, cohort, body, loses_reply: false }
    }

    fn send(&self, post: &Post, is_upload: bool) -> Duration {
        self.world.network.borrow_mut().send(post.clone(), is_upload)
    }

    fn strikes(&self, fault: &str) -> bool {
        let own = self.fault.filter(|&own| own == fault);
        self.world.network.borrow_mut().faults.extend(own);
        own.is_some()
    }

    fn now(&self) -> Duration {
        self.world.network.borrow().now
    }

    async fn pause(&self, longest: Duration) {
        let pause = self.world.network.borrow_mut().up_to(longest);
        self.wait(pause, || None::<()>).await;
    }

    /// `None` if `find` has found nothing when the limit passes.
    async fn wait<T>(&self, limit: Duration, find: impl Fn() -> Option<T>) -> Option<T> {
        let until = self.now() + limit;
        self.world.network.borrow_mut().after(limit, Event::Wake(self.index));
        poll_fn(|_| match find() {
            None if self.now() < until => Poll::Pending,
            found => Poll::Ready(found),
        })
        .await
    }
}
