//! The routes of one task.

use std::time::Duration;

use bytes::Bytes;
use covey_shared::batch::BatchId;
use covey_shared::wire::{Described, Reply, Request};
use covey_shared::{CohortId, Digest, ModelInfo, Refusal, Ticket};

use super::retry::{PendingRequest, Transport};
use crate::error::Error;
use crate::platform::{Outgoing, Platform, PollSlot, Url, route, with_query};
use crate::progress::Reporter;

/// Well above the longest poll.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(45);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Between polls that the server may not hold.
const BRIEF_PAUSE: Duration = Duration::from_millis(150);
/// A download may be silent for this long, however impatient the client.
const LEAST_SILENCE: Duration = Duration::from_secs(2);

/// A transport, bound to one task and one degree of patience.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    pub transport: &'a Transport,
    pub task: &'a str,
    pub patience: Option<Duration>,
    /// Hears when requests fail, and when they get through again.
    pub reporter: Option<&'a Reporter<'a>>,
}

impl<'a> Endpoint<'a> {
    pub fn platform(self) -> &'a dyn Platform {
        &*self.transport.platform
    }

    fn url(self, segments: &[&str]) -> Url {
        route(&self.transport.server, &[&["tasks", self.task], segments].concat())
    }

    /// The request is encoded at once, so the caller need not keep a large one while it is sent.
    pub fn post(
        self,
        cohort: Option<CohortId>,
        ticket: &Ticket,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Reply, Error>> + use<'a> {
        let url = match cohort {
            Some(id) => self.url(&["cohorts", &id.to_string(), request.route()]),
            None => self.url(&[request.route()]),
        };
        let timeout =
            if matches!(request, Request::Upload(_)) { TRANSFER_TIMEOUT } else { MESSAGE_TIMEOUT };
        let may_be_held = matches!(
            request,
            Request::CheckIn { .. }
                | Request::Evaluate { .. }
                | Request::Offer { .. }
                | Request::Poll(_)
        );
        let mut request =
            Outgoing { body: Some(request.encode(ticket).into()), ..get(url, timeout) };
        async move {
            let slot = if may_be_held {
                PollSlot::take(self.transport.server.as_str()).await
            } else {
                None
            };
            let brief = may_be_held && slot.is_none();
            if brief {
                request.url = with_query(&request.url, "brief", "true");
            }
            let reply = self.exchange(request, cohort.is_none()).await?;
            let reply = Reply::decode(&reply).map_err(malformed)?;
            if brief
                && matches!(reply, Reply::Pending { .. } | Reply::ComeBack(_) | Reply::Queued(..))
            {
                self.platform().sleep(BRIEF_PAUSE).await;
            }
            Ok(reply)
        }
    }

    /// Sends a request that holds a report.
    pub async fn submit(self, batch: BatchId, body: Bytes) -> Result<Reply, Error> {
        let url = self.url(&["batches", &batch.to_string(), "reports"]);
        let request = Outgoing { body: Some(body), ..get(url, TRANSFER_TIMEOUT) };
        Reply::decode(&self.exchange(request, true).await?).map_err(malformed)
    }

    pub async fn status(self) -> Result<Bytes, Error> {
        self.exchange(get(self.url(&["status"]), TRANSFER_TIMEOUT), true).await
    }

    pub async fn model(
        self,
        version: Option<u32>,
        schema: Option<&str>,
    ) -> Result<Described, Error> {
        let mut url = self.url(&["model"]);
        if let Some(version) = version {
            url = with_query(&url, "version", &version.to_string());
        }
        if let Some(schema) = schema {
            url = with_query(&url, "schema", schema);
        }
        let reply = ModelInfo::decode(&self.exchange(get(url, MESSAGE_TIMEOUT), true).await?);
        reply.map_err(malformed)?.ok_or_else(|| Error::unexpected_reply("a request for a model"))
    }

    /// Checks the hash, so that the keys of a cohort bind the model that was really trained.
    pub async fn blob(self, digest: Digest) -> Result<Bytes, Error> {
        let url = self.url(&["blobs", &digest.to_string()]);
        // Only a call that takes part, and so has a reporter, has the app's `max_wait` for patience.
        let max_wait = self.reporter.and(self.patience).unwrap_or(MESSAGE_TIMEOUT);
        let silence = Some(max_wait.clamp(LEAST_SILENCE, MESSAGE_TIMEOUT));
        let bytes =
            self.exchange(Outgoing { silence, ..get(url, TRANSFER_TIMEOUT) }, false).await?;
        let intact = self.platform().hash(&bytes).await == digest;
        intact
            .then_some(bytes)
            .ok_or_else(|| Error::Protocol("a download does not match its hash".into()))
    }

    /// Gets a token if there is none, and retries as a request does.
    pub async fn authenticate(self) -> Result<(), Error> {
        self.transport.exchange(None, self.patience, self.reporter).await.map(drop)
    }

    async fn exchange(self, request: Outgoing, needs_token: bool) -> Result<Bytes, Error> {
        let pending = Some(PendingRequest { request, needs_token });
        self.transport.exchange(pending, self.patience, self.reporter).await
    }
}

fn get(url: Url, timeout: Duration) -> Outgoing {
    Outgoing { url, body: None, token: None, timeout, silence: None }
}

fn malformed(refusal: Refusal) -> Error {
    Error::Protocol(refusal.message)
}
