//! Receives masked updates within a budget of memory. An upload is read whole before it is added,
//! so one that is cut off adds nothing.

use std::collections::HashMap;
use std::mem::take;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use covey_shared::wire::{Reply, Request, UPLOAD_OVERHEAD};
use covey_shared::{Code, Refusal, Ticket};
use tokio::sync::{Notify, Semaphore, SemaphorePermit, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::app::App;
use super::body::BodyReader;
use super::error::HttpError;
use super::forward::Here;
use super::spool::Spool;
use super::waiting::{preferred_wait, trickle};
use crate::lock::lock;
use crate::runner::Running;

/// After this long, an upload makes way for those that wait, and goes on into a file.
const SLOW: Duration = Duration::from_millis(500);
/// One that gets no memory for this long goes into a file too: a proxy takes a node that does not
/// read for frozen.
const LONGEST_UNREAD: Duration = Duration::from_secs(2);
const SPOOL_CHUNK: usize = 32 * 1024;

pub struct Uploads {
    /// A permit for each byte.
    budget: Semaphore,
    size: u32,
    /// A member's newer upload ends its older one by dropping the sender. Otherwise one member
    /// could hold the whole budget.
    under_way: Mutex<HashMap<Ticket, oneshot::Sender<()>>>,
}

impl Uploads {
    pub fn new(size: u32) -> Self {
        Self { budget: Semaphore::new(size as usize), size, under_way: Mutex::default() }
    }
}

/// One member's entry among the uploads that are under way.
struct Turn<'a> {
    uploads: &'a Uploads,
    ticket: Ticket,
    replaced: oneshot::Receiver<()>,
}

impl<'a> Turn<'a> {
    fn take(uploads: &'a Uploads, ticket: Ticket) -> Self {
        let (sender, replaced) = oneshot::channel();
        lock(&uploads.under_way).insert(ticket, sender);
        Self { uploads, ticket, replaced }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.replaced.close();
        let mut under_way = lock(&self.uploads.under_way);
        if under_way.get(&self.ticket).is_some_and(oneshot::Sender::is_closed) {
            under_way.remove(&self.ticket);
        }
    }
}

pub async fn receive(
    State(app): State<Arc<App>>,
    Extension(uploads): Extension<Arc<Uploads>>,
    Extension(Here(destination)): Extension<Here>,
    headers: HeaderMap,
    body: Body,
) -> Result<Body, HttpError> {
    let whole = Arc::new(Notify::new());
    let mut work = Box::pin(add(app, uploads, destination.running()?.clone(), body, whole.clone()));
    // An upload that has arrived may wait long for memory, in a crowd of large ones.
    let overdue = async {
        let pause = preferred_wait(&headers)? / 2;
        whole.notified().await;
        sleep(pause).await;
        Some(pause)
    };
    let reply = Reply::Accepted.encode();
    tokio::select! {
        added = &mut work => Ok(added.map(|()| reply.into())?),
        Some(pause) = overdue => Ok(trickle(reply.into(), pause, work)),
    }
}

/// Notifies `whole` once the whole body is read.
async fn add(
    app: Arc<App>,
    uploads: Arc<Uploads>,
    running: Arc<Running>,
    body: Body,
    whole: Arc<Notify>,
) -> Result<(), Refusal> {
    let mut reader = BodyReader::new(body, running.upload_bytes() + UPLOAD_OVERHEAD)?;
    let mut bytes = Vec::new();
    timeout(app.request_timeout, reader.fill(&mut bytes, Ticket::LEN))
        .await
        .map_err(too_slow)??;
    let (ticket, _) = Request::split_ticket(&bytes)?;

    // Memory is spent only on a member whose upload is due.
    let member = Member { running: &running, ticket };
    reader.lower_limit(member.heard()?)?;
    let mut turn = Turn::take(&uploads, ticket);
    let _reserved = tokio::select! {
        reserved = member.read(&uploads, reader, &mut bytes, &whole) => reserved?,
        _ = &mut turn.replaced => {
            return Err(Code::Timeout.because("a newer upload with this ticket took its place"));
        }
    };
    let add = tokio::task::spawn_blocking(move || running.upload(&bytes));
    add.await.expect("adding an upload does not panic")
}

fn too_slow<E>(_: E) -> Refusal {
    Code::Timeout.because("the upload stalled, or took longer than the round's deadline")
}

struct Member<'a> {
    running: &'a Running,
    ticket: Ticket,
}

impl Member<'_> {
    /// Tells the cohort that the member is not silent. Gives the most that its request may hold.
    fn heard(&self) -> Result<usize, Refusal> {
        self.running.expect_upload(&self.ticket)?;
        Ok(self.running.upload_bytes() + UPLOAD_OVERHEAD)
    }

    fn interval(&self) -> Duration {
        self.running.stored.task.round.step_timeout / 8
    }

    /// Time for which the member is held back is not its silence.
    async fn reserve<'a>(&self, uploads: &'a Uploads) -> Result<SemaphorePermit<'a>, Refusal> {
        // An upload that is larger than the whole budget waits until it is alone.
        let bytes = self.heard()?.min(uploads.size as usize) as u32;
        let mut reservation = pin!(uploads.budget.acquire_many(bytes));
        loop {
            match timeout(self.interval(), &mut reservation).await {
                Ok(reserved) => return Ok(reserved.expect("the semaphore is never closed")),
                Err(_) => self.heard()?,
            };
        }
    }

    /// Appends the rest of the body to `bytes`, which the permit then covers.
    async fn read<'a>(
        &self,
        uploads: &'a Uploads,
        mut reader: BodyReader,
        bytes: &mut Vec<u8>,
        whole: &Notify,
    ) -> Result<SemaphorePermit<'a>, Refusal> {
        let (round, size) = (&self.running.stored.task.round, self.heard()?);
        let mut place = match timeout(LONGEST_UNREAD, self.reserve(uploads)).await {
            Ok(reserved) => {
                bytes.reserve_exact(size - bytes.len());
                Staging::Memory(reserved?)
            }
            Err(_) => Staging::Disk(Spool::new(take(bytes)).await?),
        };
        let began = Instant::now();
        let (mut heard, mut arrived) = (began, began);
        loop {
            match timeout(SLOW.min(self.interval()), reader.next()).await {
                Ok(chunk) => {
                    let Some(chunk) = chunk? else { break };
                    bytes.extend_from_slice(&chunk);
                    arrived = Instant::now();
                    if arrived - heard >= self.interval() {
                        self.heard()?;
                        heard = arrived;
                    }
                }
                Err(pause) if arrived.elapsed() >= round.step_timeout => {
                    return Err(too_slow(pause));
                }
                Err(_) => {}
            }
            if began.elapsed() >= round.deadline.max(round.step_timeout) {
                return Err(too_slow(()));
            }
            // The semaphore gives all that is free to the first in its queue.
            let is_in_the_way = began.elapsed() >= SLOW && uploads.budget.available_permits() == 0;
            place = match place {
                Staging::Memory(_reserved) if is_in_the_way => {
                    Staging::Disk(Spool::new(take(bytes)).await?)
                }
                Staging::Disk(spool) if bytes.len() >= SPOOL_CHUNK => {
                    Staging::Disk(spool.append(take(bytes)).await?)
                }
                place => place,
            };
        }
        whole.notify_one();
        match place {
            Staging::Memory(reserved) => Ok(reserved),
            Staging::Disk(spool) => {
                let spool = spool.append(take(bytes)).await?;
                let reserved = self.reserve(uploads).await?;
                *bytes = spool.read().await?;
                Ok(reserved)
            }
        }
    }
}

enum Staging<'a> {
    Memory(SemaphorePermit<'a>),
    Disk(Spool),
}
