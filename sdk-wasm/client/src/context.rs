//! What all parts of one session share, and the notes that it keeps in the device's state.

use covey_shared::evaluation::DedupTag;
use covey_shared::{CohortId, Ticket};
use rand::RngExt;

use crate::client::Client;
use crate::download::Downloader;
use crate::platform::{Platform, secure_rng};
use crate::progress::Reporter;
use crate::transport::Endpoint;

/// `js/device-state.ts` knows these kinds of record. An empty note is as none.
const SECRET: &str = "device";
const UPLOAD: &str = "upload";
const TICKET: &str = "ticket-";

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub client: &'a Client,
    pub task: &'a str,
    pub platform: &'a dyn Platform,
    pub reporter: &'a Reporter<'a>,
    pub(crate) endpoint: Endpoint<'a>,
    /// Whether the client counts as one with all others that share its device state.
    pub(crate) is_device: bool,
}

impl<'a> Context<'a> {
    /// Gets blobs with the session's patience.
    pub fn downloader(self) -> Downloader<'a> {
        Downloader { endpoint: self.endpoint, ..self.client.downloader(self.task) }
    }

    /// By this the aggregator counts a client once for a version, or in a time window.
    pub(crate) async fn dedup_tag(self, version: Option<u32>) -> Option<DedupTag> {
        let secret = self.secret().await;
        version.map(|version| DedupTag::new(&secret, self.task, version))
    }

    /// Where storage is denied, as a browser may, the secret lasts as long as the client.
    async fn secret(self) -> Vec<u8> {
        let Self { client, task, is_device, .. } = self;
        let is_missing = is_device
            && match client.device_state.read(task, SECRET).await {
                Ok(Some(stored)) => return stored,
                // One that cannot be read just now must not be replaced.
                read => read.is_ok(),
            };
        let draw = || secure_rng(self.platform).random::<[u8; 32]>().to_vec();
        let secret = client.remember(task, |memory| memory.secret.get_or_insert_with(draw).clone());
        if is_missing {
            self.write(SECRET, Some(secret.clone())).await;
        }
        secret
    }

    /// The cohort and ticket with which an earlier session uploaded, if it never heard the outcome.
    pub(crate) async fn last_upload(self) -> Option<(CohortId, Ticket)> {
        let stored = self.read(UPLOAD).await.and_then(|membership| {
            let (cohort, ticket) = membership.split_first_chunk()?;
            Some((CohortId(*cohort), Ticket(ticket.try_into().ok()?)))
        });
        stored.or(self.client.remember(self.task, |memory| memory.last_upload))
    }

    pub(crate) async fn note_upload(self, membership: Option<(CohortId, Ticket)>) {
        self.client.remember(self.task, |memory| memory.last_upload = membership);
        let bytes = membership.map(|(cohort, ticket)| [&cohort.0[..], &ticket.0].concat());
        self.write(UPLOAD, bytes).await;
    }

    /// The ticket with which an earlier session checked in for this work, and did not leave.
    pub(crate) async fn last_ticket(self, work: &str) -> Option<Ticket> {
        self.read(&[TICKET, work].concat()).await?.try_into().ok().map(Ticket)
    }

    pub(crate) async fn note_ticket(self, work: &str, ticket: Option<Ticket>) {
        self.write(&[TICKET, work].concat(), ticket.map(|ticket| ticket.0.into())).await;
    }

    async fn read(self, kind: &str) -> Option<Vec<u8>> {
        if self.is_device {
            self.client.device_state.read(self.task, kind).await.ok()?
        } else {
            None
        }
    }

    /// Storage that fails loses only the note.
    async fn write(self, kind: &str, bytes: Option<Vec<u8>>) {
        if self.is_device {
            let _ =
                self.client.device_state.write(self.task, kind, bytes.unwrap_or_default()).await;
        }
    }
}
