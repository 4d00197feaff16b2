//! What a call leaves for the device's next one, in case it is cut off. Storage that fails loses
//! only the note.

use covey_shared::{CohortId, Ticket};

use super::device::Device;

/// `js/device-state.ts` knows these kinds of record. An empty one is as none.
const UPLOAD: &str = "upload";
const TICKET: &str = "ticket-";

impl Device<'_> {
    /// The cohort and ticket with which an earlier call uploaded, if it never heard the outcome.
    pub async fn last_upload(self) -> Option<(CohortId, Ticket)> {
        let stored = self.read(UPLOAD).await.and_then(|membership| {
            let (cohort, ticket) = membership.split_first_chunk()?;
            Some((CohortId(*cohort), Ticket(ticket.try_into().ok()?)))
        });
        stored.or(self.client.remember(self.task, |memory| memory.last_upload))
    }

    pub async fn note_upload(self, membership: Option<(CohortId, Ticket)>) {
        self.client.remember(self.task, |memory| memory.last_upload = membership);
        let bytes = membership.map(|(cohort, ticket)| [&cohort.0[..], &ticket.0].concat());
        self.write(UPLOAD, bytes).await;
    }

    /// The ticket with which an earlier call checked in for this work, and did not leave.
    pub async fn last_ticket(self, work: &str) -> Option<Ticket> {
        self.read(&[TICKET, work].concat()).await?.try_into().ok().map(Ticket)
    }

    pub async fn note_ticket(self, work: &str, ticket: Option<Ticket>) {
        self.write(&[TICKET, work].concat(), ticket.map(|ticket| ticket.0.into())).await;
    }

    async fn read(self, kind: &str) -> Option<Vec<u8>> {
        if self.is_device {
            self.client.device_state.read(self.task, kind).await.ok()?
        } else {
            None
        }
    }

    async fn write(self, kind: &str, bytes: Option<Vec<u8>>) {
        if self.is_device {
            let _ =
                self.client.device_state.write(self.task, kind, bytes.unwrap_or_default()).await;
        }
    }
}
