//! A network that loses, repeats, delays and so reorders messages, and trickles uploads.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_client::platform::{Incoming, SendError};
use covey_shared::{Code, Digest, Refusal};
use futures_channel::oneshot;
use futures_util::future::{Either, pending, select};

use crate::ledger::{DEADLINE, Post, STEP_TIMEOUT};
use crate::server::Server;
use crate::world::{World, lock};

pub const FAULTS: [&str; 6] = [
    "a lost request",
    "a lost reply",
    "a repeated request",
    "a delayed message",
    "a reordered request",
    "a trickled upload",
];

type Answer = Result<Vec<u8>, Refusal>;

pub struct Network {
    pub world: Arc<World>,
    server: Arc<Server>,
    /// The chance of each fault, for each message.
    rate: f64,
    /// By session, when the newest request that has reached the server was sent.
    newest: Mutex<HashMap<usize, Duration>>,
}

impl Network {
    pub fn new(world: Arc<World>, server: Arc<Server>, rate: f64) -> Arc<Self> {
        Arc::new(Self { world, server, rate, newest: Mutex::default() })
    }

    fn strikes(&self, fault: &'static str) -> bool {
        self.world.strikes(self.rate, fault)
    }

    async fn travel(&self) {
        let is_delayed = self.strikes("a delayed message");
        let longest = if is_delayed { 2 * STEP_TIMEOUT } else { Duration::from_millis(80) };
        self.world.sleep_up_to(longest).await;
    }

    /// A broken connection mostly shows at once, and else only by the client's time-out.
    async fn break_connection(&self) -> Result<Incoming, SendError> {
        if self.world.chance(0.3) {
            pending::<()>().await;
        }
        self.world.sleep_up_to(STEP_TIMEOUT / 5).await;
        Err(SendError::Network("the connection broke".into()))
    }

    pub async fn get(&self, digest: Digest) -> Result<Incoming, SendError> {
        if self.strikes("a lost request") {
            return self.break_connection().await;
        }
        self.travel().await;
        Ok(incoming(Ok(self.server.blob(digest))))
    }

    /// The request is on its way once this is called. Dropping the future hangs up.
    pub fn post(
        self: &Arc<Self>,
        post: Post,
    ) -> impl Future<Output = Result<Incoming, SendError>> + use<> {
        let (sent, (reply, replied)) = (self.world.now(), oneshot::channel());
        if self.strikes("a repeated request") {
            let (this, post) = (self.clone(), post.clone());
            self.world.spawn(async move {
                let longest = this.world.pick(&[Duration::ZERO, STEP_TIMEOUT, DEADLINE]);
                this.world.sleep_up_to(longest).await;
                this.carry(&post, sent).await;
                let _ = this.serve(&post, false).await;
            });
        }
        if !self.strikes("a lost request") {
            self.world.spawn(self.clone().exchange(post, sent, reply));
        }
        let this = self.clone();
        async move {
            let Ok(answer) = replied.await else { return this.break_connection().await };
            this.travel().await;
            Ok(incoming(answer))
        }
    }

    async fn exchange(
        self: Arc<Self>,
        post: Post,
        sent: Duration,
        mut reply: oneshot::Sender<Answer>,
    ) {
        if post.route == "upload" && self.strikes("a trickled upload") {
            for _ in 0..self.world.pick(&[1, 2, 3, 5, 7, 9, 12, 15]) {
                self.server.expect_upload(post.cohort.unwrap(), &post.ticket());
                self.world.sleep(STEP_TIMEOUT / 2).await;
            }
        }
        self.carry(&post, sent).await;
        let is_heard = !self.strikes("a lost reply");
        let serving = pin!(self.serve(&post, is_heard));
        // As in the aggregator, only leaving goes on after its client has hung up.
        let answer = match select(serving, reply.cancellation()).await {
            Either::Left((answer, _)) => answer,
            Either::Right((_, serving)) if post.route == "leave" => serving.await,
            Either::Right(_) => return,
        };
        if is_heard {
            let _ = reply.send(answer);
        }
    }

    async fn carry(&self, post: &Post, sent: Duration) {
        self.travel().await;
        let mut newest = lock(&self.newest);
        let newest = newest.entry(post.session).or_default();
        self.world.ledger().note(sent < *newest, "a reordered request");
        *newest = sent.max(*newest);
    }

    async fn serve(&self, post: &Post, is_heard: bool) -> Answer {
        let reply = self.server.serve(post, is_heard).await;
        self.world.ledger().replied(post, &reply, self.world.now());
        reply.map(|reply| reply.encode())
    }
}

/// A client tells refusals apart by their codes, and by the status only whether to try again.
fn incoming(answer: Answer) -> Incoming {
    let (status, body) = match answer {
        Ok(bytes) => (200, bytes),
        Err(Refusal { code, message }) => {
            let json = serde_json::json!({ "code": code.as_str(), "message": message });
            (if code == Code::Unavailable { 503 } else { 409 }, json.to_string().into())
        }
    };
    Incoming { status, headers: Default::default(), body: body.into() }
}
