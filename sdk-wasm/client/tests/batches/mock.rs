//! An aggregator that signs whatever terms a test wants, on virtual time.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use covey_client::platform::{Incoming, Outgoing, SendError};
use covey_client::{
    AbortHandle, Boxed, Client, ClientOptions, Context, Destination, DeviceState, Error, Input,
    Job, Platform, SessionOptions, SessionResult, Work, lock,
};
use covey_shared::batch::{
    Accepts, BatchId, BatchKey, Kind, PROTOCOL, Part, SignedTerms, SigningKey, Terms,
};
use covey_shared::encoding::{Encoding, Sketch};
use covey_shared::policy::PolicyOptions;
use covey_shared::privacy::{DpGuarantee, Mechanism, Noise};
use covey_shared::training::Training;
use covey_shared::vector::Vector;
use covey_shared::wire::{Plan, Reply, Request};
use covey_shared::{Digest, ModelInfo};

/// Nothing is sent there. The name only makes it a server that is not local.
const SERVER: &str = "https://fl.test";
pub const VALUES: [i64; 4] = [3, -1, 4, -1];

pub fn helper() -> SigningKey {
    SigningKey::from_bytes(&[1; 32]).unwrap()
}

fn batch_key() -> BatchKey {
    BatchKey::from_bytes(&[2; 32]).unwrap()
}

/// B is 97 + √4 + 1 = 100, so a report costs 5,000 ⁄ σ².
pub fn encoding(sigma: f64) -> Encoding {
    let noise =
        Noise { mechanism: Mechanism::Helper, steps: 97.0, variance: sigma * sigma, votes: false };
    let sketch = Sketch { seed: [0; 16], kept: 4, statistics: 0 };
    Encoding::new(32, 1.0, 4, Some(sketch)).unwrap().with_noise(noise).unwrap()
}

pub enum Answer {
    Accepted,
    Late,
    /// The report arrives, and no answer does.
    Lost,
}

pub struct Mock {
    pub plan: Plan,
    pub encoding: Encoding,
    /// Alter an offer before it is signed, and after.
    pub before: fn(&mut Terms, &mut Accepts),
    pub after: fn(&mut SignedTerms, &mut Accepts),
    /// The batch of the offer of that number.
    pub batch: fn(u8) -> u8,
    /// The answer to the upload of that number.
    pub answer: fn(usize) -> Answer,
    pub date: Option<&'static str>,
    pub seen: Mutex<Seen>,
}

#[derive(Default)]
pub struct Seen {
    pub routes: Vec<&'static str>,
    pub uploads: Vec<Vec<u8>>,
    offers: Vec<Terms>,
    now: Duration,
    wake: Option<Duration>,
}

impl Default for Mock {
    fn default() -> Self {
        let any = Digest::of(b"");
        let model = ModelInfo {
            version: 7,
            graph: any,
            weights: any,
            data: any,
            quantized: false,
            tables: None,
        };
        // A server may promise any cost, and this is far less than its batches'.
        let privacy = DpGuarantee {
            mechanism: Mechanism::Helper,
            cost: 1e-9,
            delta: 1e-6,
            max_participations: 100,
        };
        let plan = Plan {
            model,
            training: Training::default(),
            max_weight: None,
            heartbeat: Duration::from_millis(25),
            scoring: None,
            privacy: Some(privacy),
            sizes: None,
            helper: Some(helper().public()),
        };
        Self {
            plan,
            encoding: encoding(1000.0),
            before: |_, _| (),
            after: |_, _| (),
            batch: |number| number,
            answer: |_| Answer::Accepted,
            date: None,
            seen: Mutex::default(),
        }
    }
}

impl Mock {
    fn offer(&self, seen: &mut Seen) -> Reply {
        let (encoding, plans) = (Some(self.encoding), vec![self.plan.digest()]);
        let mut accepts = Accepts { kind: Kind::Training, encoding, newest: 7, plans };
        let (bound, sigma) = accepts.bound_and_sigma();
        let mut terms = Terms {
            protocol: PROTOCOL,
            batch: BatchId([(self.batch)(seen.offers.len() as u8); 16]),
            origin: SERVER.into(),
            task: "t".into(),
            helper: helper().public(),
            layout: self.encoding.layout(),
            bound,
            sigma,
            min_reports: 20,
            max_reports: 100,
            // In September 2001, which is long past by this machine's clock.
            expiry: 1_000_000_000,
            binding: accepts.binding(),
        };
        (self.before)(&mut terms, &mut accepts);
        terms.binding = accepts.binding();
        seen.offers.push(terms.clone());
        let mut signed = helper().sign(terms, batch_key().public());
        (self.after)(&mut signed, &mut accepts);
        Reply::Offer(Box::new(signed), accepts)
    }

    /// What the helper and the aggregator together make of each upload.
    pub fn unmasked(&self) -> Vec<Vec<i64>> {
        let seen = lock(&self.seen);
        let unmask = |body: &Vec<u8>| {
            let Ok((_, Request::Submit { nonce, sealed, masked, .. })) = Request::decode(body)
            else {
                panic!("an upload is no report");
            };
            let layout = self.encoding.layout();
            let part = Part::new(nonce, sealed, layout, masked).unwrap();
            let open = |terms: &Terms| batch_key().open(terms.digest(), layout, &part);
            let mask = seen.offers.iter().find_map(open).expect("it was sealed to an offer");
            let mask = mask.applied_to(Vector::zeros(layout));
            let lanes = masked.as_chunks().0.iter().map(|&lane| i32::from_le_bytes(lane));
            lanes
                .zip(mask.values())
                .map(|(lane, mask)| lane.wrapping_sub(mask as i32).into())
                .collect()
        };
        seen.uploads.iter().map(unmask).collect()
    }

    pub fn uploads(&self) -> usize {
        lock(&self.seen).uploads.len()
    }

    /// One call of a new client of that device, which gives up after two minutes.
    pub fn visit(
        self: &Arc<Self>,
        device: &DeviceState,
        policy: PolicyOptions,
        rounds: u32,
    ) -> Result<SessionResult, Error> {
        let client = Client::on(self.clone(), SERVER, ClientOptions { token: None, policy })?;
        let client = client.with_device_state(device.clone());
        let max_wait = Some(Duration::from_secs(120));
        let options =
            SessionOptions { rounds: Some(rounds), max_wait, ..SessionOptions::default() };
        let stop = AbortHandle::new_pair().1;
        let mut session = pin!(client.run("t", Job(Box::new(Fixed)), &options, stop, |_| ()));
        for _ in 0..10_000 {
            let polled = session.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop()));
            if let Poll::Ready(result) = polled {
                return result;
            }
            let mut seen = lock(&self.seen);
            seen.now = seen.wake.take().expect("a session waits only for the clock");
        }
        panic!("the session does not end");
    }
}

impl Platform for Mock {
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>> {
        let (body, mut seen) = (request.body.unwrap(), lock(&self.seen));
        let (_, request) = Request::decode(&body).unwrap();
        seen.routes.push(request.route());
        let ok = |reply: Reply| Some((200, reply.encode()));
        let answer = match request {
            Request::CheckIn { .. } => ok(Reply::Plan(Box::new(self.plan.clone()))),
            Request::Offer { .. } => ok(self.offer(&mut seen)),
            Request::Submit { .. } => {
                seen.uploads.push(body.to_vec());
                match (self.answer)(seen.uploads.len() - 1) {
                    Answer::Accepted => ok(Reply::Accepted),
                    Answer::Late => Some((409, br#"{"code":"late","message":"late"}"#.into())),
                    Answer::Lost => None,
                }
            }
            _ => ok(Reply::Accepted),
        };
        let headers = [None, None, self.date.map(String::from), None];
        let answer = answer.map(|(status, body)| Incoming { status, headers, body: body.into() });
        Box::pin(async { answer.ok_or(SendError::Network("the answer was lost".into())) })
    }

    fn now(&self) -> Duration {
        lock(&self.seen).now
    }

    fn sleep(&self, duration: Duration) -> Boxed<'_, ()> {
        let end = self.now() + duration;
        Box::pin(std::future::poll_fn(move |_| {
            let mut seen = lock(&self.seen);
            if seen.now >= end {
                return Poll::Ready(());
            }
            seen.wake = Some(seen.wake.map_or(end, |wake| wake.min(end)));
            Poll::Pending
        }))
    }
}

/// Takes a second, which is many heartbeats, and always comes to [`VALUES`].
struct Fixed;

impl Work for Fixed {
    fn name(&self) -> &'static str {
        "train"
    }

    fn check_in<'a>(
        &self,
        _: Context<'a>,
        schema: Option<&'a str>,
        _: Option<u32>,
    ) -> Boxed<'a, Request<'a>> {
        Box::pin(async move { Request::CheckIn { schema, origin: None, reported: None } })
    }

    fn may_count_twice(&self) -> bool {
        true
    }

    fn prepare<'a>(&'a mut self, cx: Context<'a>, _: &'a Reply) -> Boxed<'a, Result<(), Error>> {
        Box::pin(async move {
            cx.platform.sleep(Duration::from_secs(1)).await;
            Ok(())
        })
    }

    fn encode(&mut self, _: Context<'_>, _: Destination<'_>) -> Result<Input, Error> {
        let layout = encoding(1.0).layout();
        let vector = Box::pin(async move { Vector::new(layout, VALUES, &[]) });
        Ok(Input { binding: Digest::of(b""), layout, vector, preview: None })
    }
}
