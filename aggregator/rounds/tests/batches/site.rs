//! Visitors who check in, work, ask for an offer and upload, each at its own pace.

use std::time::Duration;

use covey_rounds::Call;
use covey_shared::batch::{BatchId, Kind};
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, Digest};

use crate::world::{JUNK, TICK, World};

const HOLD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Conduct {
    Honest,
    /// It gets an offer, and never uploads.
    Leaves,
    Junk,
    /// It gets a plan, and never asks for an offer.
    Refuses,
}

#[derive(Clone, Copy)]
pub struct Visit {
    pub conduct: Conduct,
    pub origin: &'static str,
    pub works: Duration,
    pub uploads: Duration,
}

pub const QUICK: Visit =
    Visit { conduct: Conduct::Honest, origin: "local", works: TICK, uploads: TICK };

#[derive(Clone, Copy)]
enum State {
    Arrived,
    Worked(u32, Digest),
    Offered(BatchId),
}

struct Visitor {
    number: u32,
    visit: Visit,
    state: State,
    /// When it next acts, unless its held call is woken.
    next: Duration,
    held: Option<Call<'static>>,
}

pub struct Site {
    pub world: World,
    visitors: Vec<Visitor>,
    arrivals: u32,
    /// The honest visitors whose reports were stored.
    pub stored: Vec<u32>,
    /// How often an honest visitor had to work again, and how often it paid for nothing.
    pub retrained: u32,
    pub late: u32,
    /// The reasons and the codes with which visitors were sent away.
    pub refused: Vec<String>,
}

impl Site {
    pub fn new(settings: &str, seed: u64) -> Self {
        let (visitors, arrivals, stored, retrained, late, refused) = Default::default();
        Self {
            world: World::new(settings, seed),
            visitors,
            arrivals,
            stored,
            retrained,
            late,
            refused,
        }
    }

    pub fn arrive(&mut self, count: u32, visit: Visit) {
        let (state, next) = (State::Arrived, self.world.time);
        let numbers = self.arrivals..self.arrivals + count;
        self.visitors.extend(numbers.map(|number| Visitor {
            number,
            visit,
            state,
            next,
            held: None,
        }));
        self.arrivals += count;
    }

    /// Each comes when the one before has gone.
    pub fn one_by_one(&mut self, count: u32, visit: Visit) {
        for _ in 0..count {
            self.arrive(1, visit);
            self.until_empty();
        }
    }

    pub fn until_empty(&mut self) {
        for _ in 0..10_000 {
            if self.visitors.is_empty() {
                return;
            }
            self.tick();
        }
        panic!("{} visitors wait for ever", self.visitors.len());
    }

    pub fn wait(&mut self, time: Duration) {
        (0..time.div_duration_f64(TICK) as u32).for_each(|_| self.tick());
    }

    pub fn tick(&mut self) {
        let mut visitors = std::mem::take(&mut self.visitors);
        visitors.retain_mut(|visitor| {
            let is_woken = self.world.is_woken && visitor.held.is_some();
            self.world.time < visitor.next && !is_woken || self.act(visitor)
        });
        self.visitors = visitors;
        self.world.tick();
        assert!(self.world.rows.len() <= 32);
    }

    /// Returns whether the visitor stays.
    fn act(&mut self, visitor: &mut Visitor) -> bool {
        let (world, Visit { conduct, origin, works, uploads }) = (&mut self.world, visitor.visit);
        let (schema, reported, dedup_tag) = (None, None, None);
        let kind = if world.task.statistics.is_some() { Kind::Statistics } else { Kind::Training };
        let request = match visitor.state {
            State::Worked(..) if conduct == Conduct::Refuses => return false,
            State::Arrived if kind == Kind::Statistics => Request::Report { schema, dedup_tag },
            State::Arrived => Request::CheckIn { schema, origin: Some(origin), reported },
            State::Worked(version, plan) => {
                Request::Offer { origin, kind, version, plan, reported, dedup_tag }
            }
            State::Offered(id) => {
                match conduct {
                    Conduct::Honest if world.upload(id, visitor.number) => {
                        self.stored.push(visitor.number)
                    }
                    Conduct::Honest => self.late += 1,
                    Conduct::Junk => _ = world.upload(id, JUNK),
                    Conduct::Leaves | Conduct::Refuses => {}
                }
                return false;
            }
        };
        let mut call = visitor.held.take().unwrap_or_else(|| world.call(&request, HOLD));
        let Some(reply) = world.handle(&mut call) else {
            (visitor.next, visitor.held) = (call.until(), Some(call));
            return true;
        };
        let (state, pause) = match (reply, visitor.state) {
            (Ok(Reply::Plan(plan)), _) => (State::Worked(plan.model.version, plan.digest()), works),
            (Ok(Reply::Survey(plan)), _) => (State::Worked(plan.window, plan.digest()), works),
            (Ok(Reply::Offer(signed, accepts)), State::Worked(version, plan)) => {
                assert!(
                    accepts.staleness(version, plan).is_some(),
                    "the batch does not take the plan"
                );
                assert_eq!(
                    (&*signed.terms.origin, signed.terms.binding),
                    (origin, accepts.binding())
                );
                (State::Offered(signed.terms.batch), uploads)
            }
            (Ok(Reply::ComeBack(after)), state) => (state, after),
            (Err(refusal), _) if refusal.code == Code::Late => {
                self.retrained += u32::from(conduct == Conduct::Honest);
                (State::Arrived, TICK)
            }
            (Ok(Reply::Closed { reason, .. }), _) => return self.send_away(reason),
            (Err(refusal), _) => return self.send_away(refusal.code.as_str().into()),
            (Ok(other), _) => panic!("{other:?}"),
        };
        (visitor.state, visitor.next) = (state, world.time + pause);
        true
    }

    fn send_away(&mut self, reason: String) -> bool {
        self.refused.push(reason);
        false
    }

    /// Each sum's newest version or its window, and its size.
    pub fn sums(&self) -> Vec<(u32, usize)> {
        self.world.sums.iter().map(|(version, visitors)| (*version, visitors.len())).collect()
    }
}
