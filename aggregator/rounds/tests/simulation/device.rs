//! A device that runs the real client. Its input is one-hot, and it may fail.

use std::sync::Arc;
use std::time::Duration;

use covey_client::platform::{Incoming, Outgoing, SendError, within};
use covey_client::{
    AbortHandle, Boxed, Client, ClientOptions, Context, DeviceState, Error, Job, Platform,
    Progress, SessionOptions, Tables, TokenSource, Trainer, Update, Version,
};
use covey_shared::Digest;
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::weights::Shape;
use covey_shared::wire::{Plan, Request};
use futures_util::FutureExt;
use futures_util::future::{Abortable, pending, ready};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::ledger::{Post, STEP_TIMEOUT, examples_of};
use crate::network::Network;
use crate::world::World;

/// A dropout's tab closes just before a request to the route that its fault names, or just after.
pub const FAULTS: [&str; 6] = [
    "a dropout at advertise",
    "a dropout at poll",
    "a dropout at share",
    "a dropout at upload",
    "a dropout at unmask",
    "a corrupt upload",
];
/// Key agreement is what a schedule costs, so the app stops a session after this many cohorts.
const MOST_COHORTS: u32 = 2;
const MAX_WAIT: Duration = Duration::from_secs(100);

#[derive(Clone, Copy)]
pub enum Work {
    Train,
    /// That version, or the one that the server names.
    Evaluate(Option<u32>),
    Report,
}

#[derive(Clone)]
pub struct Device {
    pub network: Arc<Network>,
    pub index: usize,
    /// How many devices there are.
    pub lanes: usize,
    pub work: Work,
    pub has_token: bool,
    pub state: DeviceState,
}

impl Device {
    /// Runs one session in a new tab, which closes for good if it has a dropout for its `fault`.
    pub async fn visit(&self, fault: Option<&'static str>) {
        let world = &self.network.world;
        let (session, (close, closed)) =
            (world.ledger().begin(self.index), AbortHandle::new_pair());
        let tab = Tab { network: self.network.clone(), session, fault, close };
        let name = format!("device {}", self.index);
        let token: TokenSource = Box::new(move || ready(Ok(name.clone())).boxed());
        let options =
            ClientOptions { token: self.has_token.then_some(token), ..Default::default() };
        let client = Client::on(Arc::new(tab), "http://localhost", options).unwrap();
        let client = client.with_device_state(self.state.clone());

        let (stop, stopped) = AbortHandle::new_pair();
        let mut cohorts = 0;
        let on_progress = |progress| {
            cohorts += u32::from(progress == Progress::Sharing);
            if let Progress::Committed { version, .. } = progress {
                world.ledger().app_heard(session, version);
            }
            if matches!(progress, Progress::Missed { .. } | Progress::Queued)
                && cohorts >= MOST_COHORTS
            {
                stop.abort();
            }
        };
        let rounds = if let Work::Train = self.work { world.pick(&[1, 2, 2]) } else { 1 };
        let options =
            SessionOptions { rounds: Some(rounds), max_wait: Some(MAX_WAIT), ..Default::default() };
        let running = client.run("t", self.job(), &options, stopped, on_progress);
        let has_stayed = match Abortable::new(running, closed).await {
            Ok(Ok(result)) => result.reason != "unconfirmed",
            Ok(Err(Error::Aborted | Error::Network { .. })) => true,
            Ok(Err(error)) => panic!("an honest client failed: {error}"),
            Err(_) => false,
        };
        world.ledger().end(session, has_stayed);
    }

    fn job(&self) -> Job<'static> {
        let (world, index, lanes) = (self.network.world.clone(), self.index, self.lanes);
        let one_hot = OneHot { world, index, lanes, version: 0 };
        match self.work {
            Work::Train => Job::train(one_hot, None),
            Work::Evaluate(version) => Job::evaluate(one_hot, version),
            Work::Report => Job::report(move |mut encoder| {
                encoder.add(0, &0.0, &(index as f64)).unwrap();
                one_hot.work().map(|()| Ok(encoder))
            }),
        }
    }
}

/// Fills only its device's lane, with a value that shows which version it worked on.
struct OneHot {
    world: Arc<World>,
    index: usize,
    lanes: usize,
    /// As the weights that it was given say.
    version: u32,
}

impl OneHot {
    fn values<T: Copy + Default>(&self, value: T) -> Vec<T> {
        (0..self.lanes).map(|lane| if lane == self.index { value } else { T::default() }).collect()
    }

    /// Takes the time of a few heartbeats.
    fn work(&self) -> Boxed<'static, ()> {
        self.world.sleep_up_to(STEP_TIMEOUT / 3 * self.world.pick(&[1, 1, 1, 2, 2, 5]))
    }
}

impl Trainer for OneHot {
    fn load<'a>(
        &'a mut self,
        _: Context<'a>,
        version: &'a Version,
    ) -> Boxed<'a, Result<Shape, Error>> {
        self.version = version.weights()[self.index] as u32;
        ready(Ok(Shape::flat(self.lanes))).boxed()
    }

    fn train<'a>(
        &'a mut self,
        _: Context<'a>,
        _: &'a Plan,
        _: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Update, Error>> {
        let (values, examples) =
            (self.values(1.0 / (self.version + 1) as f32), examples_of(self.index));
        self.work()
            .map(move |()| Ok(Update { values, examples, steps: 1, ..Update::default() }))
            .boxed()
    }

    /// All labels are of the device's own class, and are taken for the first.
    fn score<'a>(
        &'a mut self,
        _: Context<'a>,
        _: &'a Plan,
        scoring: Scoring,
        _: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Tally, Error>> {
        let mut tally = Tally::new(scoring, examples_of(self.index) as usize);
        let weight = f64::from(self.version + 1);
        tally.add(weight, 0.0);
        tally.classify(weight, self.index, &vec![0.0; self.lanes]);
        self.work().map(|()| Ok(tally)).boxed()
    }
}

/// The platform of one session.
struct Tab {
    network: Arc<Network>,
    session: usize,
    fault: Option<&'static str>,
    close: AbortHandle,
}

impl Tab {
    fn has(&self, fault: &str) -> bool {
        let own = self.fault.filter(|&own| own == fault);
        own.inspect(|own| self.network.world.ledger().note(true, own)).is_some()
    }

    async fn exchange(&self, request: Outgoing) -> Result<Incoming, SendError> {
        let world = &self.network.world;
        let path = Vec::from_iter(request.url.path().split('/').skip(4));
        let (cohort, route) = match path[..] {
            ["blobs", digest] => return self.network.get(digest.parse().unwrap()).await,
            ["cohorts", id, route] => (Some(id.parse().unwrap()), route),
            [route] => (None, route),
            _ => panic!("{} is no route", request.url),
        };
        let (session, body) = (self.session, request.body.unwrap()[..].into());
        let mut post = Post { session, cohort, route: route.into(), body, token: request.token };
        if route == "upload" && self.has("a corrupt upload") {
            post.body = corrupt(&post.body).into();
            world.ledger().corrupted(&post);
        }
        world.ledger().sent(&post);
        // It polls many times, so it may close at any of them.
        if (route != "poll" || world.chance(0.2)) && self.has(&format!("a dropout at {route}")) {
            world.chance(0.3).then(|| drop(self.network.post(post)));
            self.close.abort();
            return pending().await;
        }
        self.network.post(post).await
    }
}

/// The same upload is always spoiled in the same way, so that a retry is still a repeat.
fn corrupt(body: &[u8]) -> Vec<u8> {
    let Ok((ticket, Request::Upload(masked))) = Request::decode(body) else { panic!("no upload") };
    let mut noise = masked.to_vec();
    StdRng::from_seed(Digest::of(body).0).fill_bytes(&mut noise);
    Request::Upload(&noise).encode(&ticket)
}

impl Platform for Tab {
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>> {
        // The system gives up on a dead connection long before a transfer may time out.
        let limit = request.silence.unwrap_or(request.timeout).min(MAX_WAIT);
        let timed_out = || Err(SendError::Network("the request timed out".into()));
        within(self, Some(limit), self.exchange(request))
            .map(move |done| done.unwrap_or_else(timed_out))
            .boxed()
    }

    fn now(&self) -> Duration {
        self.network.world.now()
    }

    fn sleep(&self, duration: Duration) -> Boxed<'_, ()> {
        self.network.world.sleep(duration)
    }

    fn random(&self, bytes: &mut [u8]) -> Result<(), Error> {
        self.network.world.rng().fill_bytes(bytes);
        Ok(())
    }
}
