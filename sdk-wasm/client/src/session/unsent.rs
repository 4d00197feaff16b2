//! A report from the moment that it is sealed until the aggregator has answered.
//!
//! It is stored, then paid for, then sent, then removed. The ledger knows a payment that it has
//! already, and so does the aggregator a report. So a later page or process can repeat the last three
//! steps, wherever the first was cut off.

use std::time::Duration;

use bytes::Bytes;
use covey_shared::batch::BatchId;
use covey_shared::privacy::{DpGuarantee, Mechanism};
use covey_shared::wire::Reply;
use covey_shared::{Code, Digest};
use futures_util::future::{AbortRegistration, Abortable};
use wasm_split_helpers::wasm_split;

use super::budget::{Budget, Payment};
use super::state::Session;
use crate::client::Client;
use crate::error::Error;
use crate::platform::{Boxed, Entered, UNSENT};
use crate::progress::Progress;
use crate::transport::Endpoint;

/// The first byte of the note.
const FORMAT: u8 = 1;
/// The notes of all tasks are under this one, so that they can be listed.
const ANY_TASK: &str = "";
const WHILE_ANOTHER_SENDS: Duration = Duration::from_millis(20);

pub(super) struct Unsent {
    pub task: String,
    pub batch: BatchId,
    pub payment: Payment,
    pub guarantee: Option<DpGuarantee>,
    /// The version that was trained. Only an update counts as a round of a later call.
    pub round: Option<u32>,
    /// The whole request, which holds nothing unmasked.
    pub body: Bytes,
}

pub(super) enum Sent {
    Stored,
    /// The aggregator will take it after this long. It is kept.
    Later(Duration),
    /// It never left: the budget does not cover it, or else the batch has another of this device.
    Unpaid(Option<Error>),
    /// The aggregator has seen it, and will never take it.
    Refused(Error),
}

/// The start of the names of a task's notes.
fn prefix(task: &str) -> String {
    format!("{UNSENT}{}", Digest::of(task.as_bytes()))
}

pub(super) async fn remove(client: &Client, name: &str) {
    // A note that stays is sent again, which is harmless.
    let _ = client.device_state.write(ANY_TASK, name, Vec::new()).await;
}

impl Unsent {
    pub fn name(&self) -> String {
        format!("{}-{}", prefix(&self.task), self.payment.nonce())
    }

    fn to_bytes(&self) -> Vec<u8> {
        let (delta, most) =
            self.guarantee.map_or((0.0, 0), |own| (own.delta, own.max_participations));
        let numbers = [most, self.round.unwrap_or(0), self.task.len() as u32].map(u32::to_le_bytes);
        let parts: [&[u8]; _] = [
            &[FORMAT, self.round.is_some().into()],
            &self.batch.0,
            &self.payment.0,
            &delta.to_le_bytes(),
            numbers.as_flattened(),
            self.task.as_bytes(),
            &self.body,
        ];
        parts.concat()
    }

    fn from_bytes(bytes: Bytes) -> Option<Self> {
        let (&[FORMAT, is_round], rest) = bytes.split_first_chunk()? else { return None };
        let (&batch, rest) = rest.split_first_chunk()?;
        let (&payment, rest) = rest.split_first_chunk()?;
        let (&delta, rest) = rest.split_first_chunk()?;
        let (&most, rest) = rest.split_first_chunk()?;
        let (&version, rest) = rest.split_first_chunk()?;
        let (&length, rest) = rest.split_first_chunk()?;
        let (task, body) = rest.split_at_checked(u32::from_le_bytes(length) as usize)?;
        let payment = Payment(payment);
        Some(Self {
            task: str::from_utf8(task).ok()?.into(),
            batch: BatchId(batch),
            payment,
            guarantee: payment.cost().map(|cost| DpGuarantee {
                mechanism: Mechanism::Helper,
                cost,
                delta: f64::from_le_bytes(delta),
                max_participations: u32::from_le_bytes(most),
            }),
            round: (is_round != 0).then_some(u32::from_le_bytes(version)),
            body: bytes.slice_ref(body),
        })
    }

    /// Storage that fails loses only the chance to send it from another page.
    pub async fn store(&self, client: &Client) {
        let _ = client.device_state.write(ANY_TASK, &self.name(), self.to_bytes()).await;
    }

    /// Pays for it, unless that has been done, and uploads it.
    pub async fn send(&self, client: &Client, endpoint: Endpoint<'_>) -> Result<Sent, Error> {
        let budget = Budget { client, task: &self.task, guarantee: self.guarantee };
        match budget.pay(self.payment).await {
            Ok(true) => self.submit(endpoint).await,
            Ok(false) => Ok(Sent::Unpaid(None)),
            Err(error @ (Error::BudgetSpent | Error::Violation(_))) => {
                Ok(Sent::Unpaid(Some(error)))
            }
            Err(error) => Err(error),
        }
    }

    /// Removes the note, unless another try may succeed.
    pub async fn settle(&self, client: &Client, sent: &Result<Sent, Error>) {
        if !matches!(sent, Ok(Sent::Later(_)) | Err(_)) {
            remove(client, &self.name()).await;
        }
    }

    async fn submit(&self, endpoint: Endpoint<'_>) -> Result<Sent, Error> {
        let is_of_access = |code: &str| {
            [Code::Unauthorized, Code::ForbiddenOrigin].map(Code::as_str).contains(&code)
        };
        match endpoint.submit(self.batch, self.body.clone()).await {
            Ok(Reply::Accepted) => Ok(Sent::Stored),
            Ok(Reply::ComeBack(after)) => Ok(Sent::Later(after)),
            Ok(Reply::Closed { reason, .. }) => Ok(Sent::Refused(Error::Over(reason))),
            Ok(_) => Err(Error::unexpected_reply("a report")),
            Err(error @ Error::Refused { .. }) if !is_of_access(error.code()) => {
                Ok(Sent::Refused(error))
            }
            Err(error) => Err(error),
        }
    }
}

/// The right to send a task's reports, so that a client does not send one twice at once.
pub(super) struct Sending<'a> {
    client: &'a Client,
    task: &'a str,
}

impl<'a> Sending<'a> {
    pub async fn begin(client: &'a Client, task: &'a str) -> Self {
        while client.remember(task, |memory| std::mem::replace(&mut memory.is_sending, true)) {
            client.transport.platform.sleep(WHILE_ANOTHER_SENDS).await;
        }
        Self { client, task }
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.client.remember(self.task, |memory| memory.is_sending = false);
    }
}

/// Sends the report of that name, unless it has been sent meanwhile.
async fn resend(
    client: &Client,
    name: &str,
    endpoint: Endpoint<'_>,
) -> Result<Option<Sent>, Error> {
    let read = async || client.device_state.read(ANY_TASK, name).await.ok().flatten();
    let Some(bytes) = read().await else { return Ok(None) };
    let Some(report) = Unsent::from_bytes(bytes.into()) else {
        remove(client, name).await;
        return Ok(None);
    };
    let _sending = Sending::begin(client, &report.task).await;
    if !client.device_state.unsent().await.iter().any(|left| left == name) {
        return Ok(None);
    }
    let endpoint = Endpoint { task: &report.task, ..endpoint };
    endpoint.reporter.inspect(|app| app.tell(Progress::Uploading { preview: None }));
    let sent = report.send(client, endpoint).await;
    // Before the note goes, so that a session that begins meanwhile finds one or the other.
    if let (Ok(Sent::Stored), Some(version)) = (&sent, report.round) {
        client.remember(&report.task, |memory| memory.resent = Some(version));
    }
    report.settle(client, &sent).await;
    sent.map(Some)
}

/// The names of the reports that earlier sessions left of this one's task.
pub(super) async fn left_for(session: &mut Session<'_>) -> Vec<String> {
    let mut names = session.cx.client.device_state.unsent().await;
    let prefix = prefix(session.cx.task);
    names.retain(|name| name.starts_with(&prefix));
    names
}

/// Returns once the aggregator has given each of them its last answer.
#[wasm_split(batch, fallible)]
pub(super) fn resend_in<'a, 'b>(
    session: &'a mut Session<'b>,
    names: Vec<String>,
) -> Entered<'a, ()> {
    let work: Boxed<'a, _> = Box::pin(async move {
        let cx = session.cx;
        for name in names {
            session.unsent = Some(name.clone());
            while let Some(Sent::Later(after)) = resend(cx.client, &name, cx.endpoint).await? {
                session.wait.sleep(after).await?;
            }
        }
        Ok(())
    });
    Ok(work)
}

#[wasm_split(batch, fallible)]
fn resend_all(client: &Client) -> Entered<'_, ()> {
    Ok(Box::pin(async move {
        client.authenticate().await?;
        let endpoint = client.endpoint(ANY_TASK, client.transport.call_patience());
        for name in client.device_state.unsent().await {
            resend(client, &name, endpoint).await?;
        }
        Ok(())
    }))
}

impl Client {
    /// Sends the reports that earlier sessions of this device sealed and could not send, whatever
    /// their task. A session does the same for its own task.
    pub async fn resend(&self, stop: AbortRegistration) -> Result<(), Error> {
        let all = async { resend_all(self).await?.await };
        Abortable::new(all, stop).await.unwrap_or(Err(Error::Aborted))
    }
}
