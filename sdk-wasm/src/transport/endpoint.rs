//! The routes of one task.

use std::time::Duration;

use bytes::Bytes;
use covey_shared::wire::{Reply, Request};
use covey_shared::{CohortId, Digest, Ticket};

use super::{MESSAGE_TIMEOUT, PendingRequest, TRANSFER_TIMEOUT, Transport, with_query};
use crate::Error;
use crate::download::Described;
use crate::platform::{self, Outgoing, PollSlot, Url};
use crate::progress::Reporter;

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

impl Endpoint<'_> {
    pub async fn post(
        self,
        cohort: Option<CohortId>,
        ticket: &Ticket,
        request: &Request<'_>,
    ) -> Result<Reply, Error> {
        let mut url = match cohort {
            Some(id) => self.transport.url(&[
                "tasks",
                self.task,
                "cohorts",
                &id.to_string(),
                request.route(),
            ]),
            None => self.transport.url(&["tasks", self.task, request.route()]),
        };
        let timeout =
            if matches!(request, Request::Upload(_)) { TRANSFER_TIMEOUT } else { MESSAGE_TIMEOUT };
        let body = Some(request.encode(ticket).into());
        let may_be_held = matches!(
            request,
            Request::CheckIn { .. } | Request::Evaluate { .. } | Request::Poll(_)
        );
        let slot =
            if may_be_held { PollSlot::take(self.transport.server.as_str()).await } else { None };
        let brief = may_be_held && slot.is_none();
        if brief {
            url = with_query(&url, "brief", "true");
        }
        let request = Outgoing { body, ..get(url, timeout) };
        let reply = decode(&self.exchange(request, cohort.is_none()).await?)?;
        if brief && matches!(reply, Reply::Pending { .. } | Reply::ComeBack(_) | Reply::Queued(..))
        {
            platform::sleep(BRIEF_PAUSE).await;
        }
        Ok(reply)
    }

    pub async fn model(
        self,
        version: Option<u32>,
        schema: Option<&str>,
    ) -> Result<Described, Error> {
        let mut url = self.transport.url(&["tasks", self.task, "model"]);
        if let Some(version) = version {
            url = with_query(&url, "version", &version.to_string());
        }
        if let Some(schema) = schema {
            url = with_query(&url, "schema", schema);
        }
        match decode(&self.exchange(get(url, MESSAGE_TIMEOUT), true).await?)? {
            Reply::Model(info, training) => Ok((info, training)),
            _ => Err(Error::unexpected_reply("a request for a model")),
        }
    }

    /// Checks the hash, so that the keys of a cohort bind the model that was really trained.
    pub async fn blob(self, digest: Digest) -> Result<Bytes, Error> {
        let url = self.transport.url(&["tasks", self.task, "blobs", &digest.to_string()]);
        // Only a call that takes part, and so has a reporter, has the app's `max_wait` for patience.
        let max_wait = self.reporter.and(self.patience).unwrap_or(MESSAGE_TIMEOUT);
        let silence = Some(max_wait.clamp(LEAST_SILENCE, MESSAGE_TIMEOUT));
        let bytes =
            self.exchange(Outgoing { silence, ..get(url, TRANSFER_TIMEOUT) }, false).await?;
        let intact = platform::hash(&bytes).await == digest;
        intact
            .then_some(bytes)
            .ok_or_else(|| Error::Protocol("a download does not match its hash".into()))
    }

    pub async fn authenticate(self) -> Result<(), Error> {
        self.transport.authenticate(self.patience, self.reporter).await
    }

    async fn exchange(self, request: Outgoing, needs_token: bool) -> Result<Bytes, Error> {
        let pending = Some(PendingRequest { request, needs_token });
        self.transport.exchange(pending, self.patience, self.reporter).await
    }
}

fn get(url: Url, timeout: Duration) -> Outgoing {
    Outgoing { url, body: None, token: None, timeout, silence: None }
}

fn decode(bytes: &[u8]) -> Result<Reply, Error> {
    Reply::decode(bytes).map_err(|refusal| Error::Protocol(refusal.message))
}
