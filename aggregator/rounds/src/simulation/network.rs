//! The virtual clock, and a network that loses, repeats, delays and so reorders messages.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use covey_shared::{Code, CohortId};
use rand::RngExt;
use rand::rngs::StdRng;

use super::{DEADLINE, STEP_TIMEOUT};

pub const FAULTS: [&str; 6] = [
    "a lost request",
    "a lost reply",
    "a repeated request",
    "a delayed message",
    "a reordered request",
    "a trickled upload",
];

/// One try of a request.
#[derive(Clone)]
pub struct Post {
    pub client: usize,
    /// The same for each try. It rises with each new request.
    pub exchange: u64,
    pub cohort: Option<CohortId>,
    pub body: Rc<[u8]>,
    pub loses_reply: bool,
}

pub type Answer = Result<Vec<u8>, Code>;

pub enum Event {
    Wake(usize),
    /// A part of an upload has arrived.
    Trickle(Post),
    Arrive(Post),
    /// The server has finished with the oldest of its state machine's events.
    Worked,
    /// A timer of the server's.
    Tick,
}

pub struct Network {
    pub now: Duration,
    /// The kinds of fault that this schedule has had.
    pub faults: BTreeSet<&'static str>,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    /// By exchange, the replies on their way and when each arrives.
    replies: HashMap<u64, BTreeMap<Duration, Answer>>,
    /// By client, the newest exchange that has reached the server.
    newest: HashMap<usize, u64>,
    /// The chance of each fault, for each message.
    rate: f64,
    rng: StdRng,
}

impl Network {
    pub fn new(mut rng: StdRng) -> Self {
        Self {
            now: Duration::ZERO,
            faults: BTreeSet::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            replies: HashMap::new(),
            newest: HashMap::new(),
            rate: [0.0, 0.01, 0.03, 0.1][rng.random_range(0..4)],
            rng,
        }
    }

    /// A number that has not been given before.
    pub fn serial(&mut self) -> u64 {
        self.scheduled += 1;
        self.scheduled
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        let key = (self.now + delay, self.serial());
        self.events.insert(key, event);
    }

    /// Jumps to the next event, or to the server's `deadline` if that comes first.
    pub fn next(&mut self, deadline: Option<Duration>) -> Option<Event> {
        let first = self.events.first_key_value().map(|((time, _), _)| *time);
        if let Some(deadline) = deadline.filter(|&due| first.is_none_or(|first| due < first)) {
            self.now = self.now.max(deadline);
            return Some(Event::Tick);
        }
        let ((time, _), event) = self.events.pop_first()?;
        self.now = time;
        if let Event::Arrive(post) = &event {
            let newest = self.newest.entry(post.client).or_default();
            self.faults.extend((post.exchange < *newest).then_some("a reordered request"));
            *newest = post.exchange.max(*newest);
        }
        Some(event)
    }

    fn strikes(&mut self, fault: &'static str) -> bool {
        let strikes = self.rng.random_bool(self.rate);
        self.faults.extend(strikes.then_some(fault));
        strikes
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.random())
    }

    fn latency(&mut self) -> Duration {
        let delayed = self.strikes("a delayed message");
        self.up_to(if delayed { 2 * STEP_TIMEOUT } else { Duration::from_millis(80) })
    }

    /// Returns how long the client waits for a reply before it tries again.
    pub fn send(&mut self, mut post: Post, is_upload: bool) -> Duration {
        if self.strikes("a repeated request") {
            let longest = [Duration::ZERO, STEP_TIMEOUT, DEADLINE][self.rng.random_range(0..3)];
            let delay = self.latency() + self.up_to(longest);
            self.after(delay, Event::Arrive(Post { loses_reply: true, ..post.clone() }));
        }
        let mut transfer = Duration::ZERO;
        if is_upload && self.strikes("a trickled upload") {
            for _ in 0..self.rng.random_range(1..16) {
                self.after(transfer, Event::Trickle(post.clone()));
                transfer += STEP_TIMEOUT / 2;
            }
        }
        let is_lost = self.strikes("a lost request");
        post.loses_reply = !is_lost && self.strikes("a lost reply");
        // A broken connection mostly shows at once, and else only by a time-out.
        let shows = (is_lost || post.loses_reply) && self.rng.random_bool(0.7);
        if !is_lost {
            let delay = transfer + self.latency();
            self.after(delay, Event::Arrive(post));
        }
        transfer + if shows { self.up_to(STEP_TIMEOUT / 5) } else { STEP_TIMEOUT }
    }

    pub fn reply(&mut self, post: &Post, answer: Answer) {
        if !post.loses_reply {
            let delay = self.latency();
            self.replies.entry(post.exchange).or_default().insert(self.now + delay, answer);
            self.after(delay, Event::Wake(post.client));
        }
    }

    /// The first reply that has arrived to any try of that exchange.
    pub fn receive(&mut self, exchange: u64) -> Option<Answer> {
        let first = self.replies.get_mut(&exchange)?.first_entry()?;
        (*first.key() <= self.now).then(|| first.remove())
    }
}
