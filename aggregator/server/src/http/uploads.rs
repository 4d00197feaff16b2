//! Receives the masked updates of cohorts' members. An upload is read whole before it is added, so
//! one that is cut off adds nothing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use covey_shared::wire::{Reply, Request, UPLOAD_OVERHEAD};
use covey_shared::{Code, Refusal, Ticket};
use futures_util::TryFutureExt;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::app::App;
use super::body::BodyReader;
use super::budget::{Budget, Sender, too_slow};
use super::error::HttpError;
use super::forward::Here;
use super::waiting::answer_upload;
use crate::lock::lock;
use crate::runner::Running;

pub struct Uploads {
    budget: Arc<Budget>,
    /// A member's newer upload ends its older one by dropping the sender. Otherwise one member
    /// could hold the whole budget.
    under_way: Mutex<HashMap<Ticket, oneshot::Sender<()>>>,
}

impl Uploads {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, under_way: Mutex::default() }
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
    let work = add(app, uploads, destination.running()?.clone(), body, whole.clone());
    answer_upload(&headers, &whole, work.map_ok(|()| Reply::Accepted)).await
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
    running.expect_upload(&ticket)?;
    let (size, round) = (running.upload_bytes() + UPLOAD_OVERHEAD, &running.stored.task.round);
    reader.lower_limit(size)?;
    let sender = Sender {
        size,
        silence: round.step_timeout,
        time_limit: round.deadline.max(round.step_timeout),
        member: Some((&running, ticket)),
    };
    let mut turn = Turn::take(&uploads, ticket);
    let _reserved = tokio::select! {
        reserved = sender.read(&uploads.budget, reader, &mut bytes, &whole) => reserved?,
        _ = &mut turn.replaced => {
            return Err(Code::Timeout.because("a newer upload with this ticket took its place"));
        }
    };
    let add = tokio::task::spawn_blocking(move || running.upload(&bytes));
    add.await.expect("adding an upload does not panic")
}
