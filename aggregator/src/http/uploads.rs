//! Receives masked updates within a budget of memory. An upload is read whole before it is added,
//! so one that is cut off adds nothing.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use covey_shared::secagg::server::Upload;
use covey_shared::wire::{Reply, Request, UPLOAD_OVERHEAD};
use covey_shared::{Code, CohortId, Refusal, Ticket};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::body::BodyReader;
use super::error::HttpError;
use super::messages::{cohort_id, misrouted};
use super::{App, Target};
use crate::coordinator::{Coordinator, lock};
use crate::kernels::Kernels;

/// The memory that uploads may fill while they are being read.
const BUDGET: u32 = 192 << 20;

pub struct Uploads {
    budget: Semaphore,
    /// A member's newer upload ends its older one by dropping the sender. Otherwise one member
    /// could hold the whole budget.
    under_way: Mutex<HashMap<Ticket, oneshot::Sender<()>>>,
}

impl Uploads {
    pub fn new() -> Self {
        Self { budget: Semaphore::new(BUDGET as usize), under_way: Mutex::default() }
    }

    /// An upload that is larger than the whole budget waits until it is alone.
    async fn reserve(&self, bytes: usize) -> SemaphorePermit<'_> {
        let bytes = bytes.min(BUDGET as usize) as u32;
        self.budget.acquire_many(bytes).await.expect("the semaphore is never closed")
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
    target: Target,
    body: Body,
) -> Result<Vec<u8>, HttpError> {
    let (id, coordinator) = (cohort_id(&target)?, target.coordinator);
    // No upload is longer than this, whatever the cohort.
    let mut reader = BodyReader::new(body, 8 * coordinator.shape.len() + 2 * UPLOAD_OVERHEAD)?;
    let mut bytes = Vec::new();
    timeout(app.request_timeout, reader.fill(&mut bytes, Ticket::LEN))
        .await
        .map_err(too_slow)??;
    let (ticket, _) = Request::split_ticket(&bytes)?;

    // Memory is spent only on a member whose upload is due.
    let member = Member { coordinator: &coordinator, cohort: id, ticket };
    reader.lower_limit(member.heard()?)?;
    let mut turn = Turn::take(&app.uploads, ticket);
    let _reserved = tokio::select! {
        reserved = member.read(&app.uploads, reader, &mut bytes) => reserved?,
        _ = &mut turn.replaced => {
            return Err(Code::Timeout.because("a newer upload with this ticket took its place").into());
        }
    };
    let add = tokio::task::spawn_blocking(move || match Request::decode(&bytes)? {
        (ticket, Request::Upload(masked)) => {
            let upload = Upload::new(masked);
            coordinator
                .apply(|rounds, _| rounds.cohort(id)?.upload(&ticket, &upload, Kernels::best().add))
        }
        (_, other) => Err(misrouted(&other)),
    });
    add.await.expect("adding an upload does not panic")?;
    Ok(Reply::Accepted.encode())
}

fn too_slow<E>(_: E) -> Refusal {
    Code::Timeout.because("the upload stalled, or took longer than the round's deadline")
}

struct Member<'a> {
    coordinator: &'a Coordinator,
    cohort: CohortId,
    ticket: Ticket,
}

impl Member<'_> {
    /// Tells the cohort that the member is not silent. Gives the most that its request may hold.
    fn heard(&self) -> Result<usize, Refusal> {
        self.coordinator.apply(|rounds, now| {
            let cohort = rounds.cohort(self.cohort)?;
            let size = cohort.expect_upload(&self.ticket)?;
            cohort.heard(&self.ticket, now);
            Ok(size + UPLOAD_OVERHEAD)
        })
    }

    /// The member is heard for as long as it is held back or its bytes are arriving.
    async fn read<'a>(
        &self,
        uploads: &'a Uploads,
        mut reader: BodyReader,
        bytes: &mut Vec<u8>,
    ) -> Result<SemaphorePermit<'a>, Refusal> {
        let round = &self.coordinator.task.round;
        let (size, interval): (usize, Duration) = (self.heard()?, round.step_timeout / 8);
        let mut reservation = pin!(uploads.reserve(size));
        let reserved = loop {
            tokio::select! {
                reserved = &mut reservation => break reserved,
                () = sleep(interval) => self.heard()?,
            };
        };
        bytes.reserve_exact(size - bytes.len());
        let mut heard = Instant::now();
        let end = heard + round.deadline.max(round.step_timeout);
        // A stalled upload gives its memory up in time for those that are held back.
        let next_due = || end.min(Instant::now() + round.step_timeout);
        while let Some(chunk) = timeout_at(next_due(), reader.next()).await.map_err(too_slow)?? {
            bytes.extend_from_slice(&chunk);
            if heard.elapsed() >= interval {
                self.heard()?;
                heard = Instant::now();
            }
        }
        Ok(reserved)
    }
}
