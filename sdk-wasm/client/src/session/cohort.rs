//! Carries the steps of secure aggregation between the client's state machine and the aggregator.

use covey_shared::secagg::client::Advertised;
use covey_shared::secagg::{Roster, Step, Terms};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{CohortId, Ticket};

use super::budget::Budget;
use crate::context::Context;
use crate::error::Error;
use crate::job::Input;
use crate::platform::{Eligibility, secure_rng};
use crate::progress::{Preview, Progress};

/// A client as a member of one cohort.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    cx: Context<'a>,
    pub cohort: CohortId,
    pub ticket: Ticket,
    /// Whether the aggregator may have the upload, and any privacy that it costs is spent.
    pub has_uploaded: bool,
}

impl<'a> Member<'a> {
    pub fn new(cx: Context<'a>, cohort: CohortId, ticket: Ticket) -> Self {
        Self { cx, cohort, ticket, has_uploaded: false }
    }

    /// Runs Share, Upload and Unmask. Returns only once it is certain whether the input counted,
    /// so that the client never counts twice.
    pub async fn aggregate(
        &mut self,
        mut secrets: Advertised,
        roster: &Roster,
        budget: Budget<'_>,
        Input { binding, layout, vector, preview }: Input,
        eligibility: &Eligibility,
        notes_upload: bool,
    ) -> Result<Outcome, Error> {
        let Context { platform, reporter, .. } = self.cx;
        let terms = Terms { cohort: self.cohort, binding, layout };
        let steps = async {
            reporter.report(Progress::Sharing).await;
            secrets.agree_ahead(roster, |agreements| platform.agree(agreements)).await;
            let policy = &budget.client.policy;
            let (shared, shares) =
                secrets.share(&terms, roster, policy, &mut secure_rng(platform))?;
            let reply = self.exchange(Step::Share, &Request::Share(shares)).await?;
            let Reply::Inbox(inbox) = reply else { return Ok(reply) };

            let (uploaded, masked) =
                platform.apply_masks(shared.mask(&inbox, vector.await)?).await?;
            let preview = preview.map(|update| Preview::new(update, masked.as_bytes()));
            reporter.report(Progress::Uploading { preview }).await;
            eligibility.heard().await;
            // A tab that was frozen may wake to find another in this round in its place.
            if !eligibility.take_turn().await {
                let cause = "another tab took over".into();
                return Ok(Reply::Outcome(Outcome::Aborted { cause }));
            }
            if notes_upload {
                self.cx.note_upload(Some((self.cohort, self.ticket))).await;
            }
            budget.spend().await?;
            self.has_uploaded = true;
            let upload = self.exchange(Step::Upload, &Request::Upload(masked.as_bytes()));
            drop(masked);
            let reply = upload.await?;
            let Reply::Dropouts(dropped) = reply else { return Ok(reply) };

            reporter.report(Progress::Unmasking).await;
            self.exchange(Step::Unmask, &Request::Unmask(uploaded.unmask(&dropped)?)).await
        };
        let steps: Result<Reply, Error> = steps.await;
        match steps {
            Err(error) if error.is_miss() => self.outcome().await,
            other => into_outcome(other?),
        }
    }

    pub async fn outcome(&self) -> Result<Outcome, Error> {
        into_outcome(self.poll(Step::Unmask, |_, _| ()).await?)
    }

    fn exchange(
        self,
        step: Step,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Reply, Error>> + use<'a> {
        let (reply, route) =
            (self.cx.endpoint.post(Some(self.cohort), &self.ticket, request), request.route());
        async move {
            match reply.await? {
                Reply::Accepted => self.poll(step, |_, _| ()).await,
                _ => Err(Error::unexpected_reply(route)),
            }
        }
    }

    /// Long-polls for a step's answer, and tells `on_pending` how many have joined and are needed.
    pub async fn poll(
        &self,
        step: Step,
        mut on_pending: impl FnMut(u32, u32),
    ) -> Result<Reply, Error> {
        let endpoint = self.cx.endpoint;
        loop {
            match endpoint.post(Some(self.cohort), &self.ticket, &Request::Poll(step)).await? {
                Reply::Pending { joined, needed } => on_pending(joined, needed),
                reply => return Ok(reply),
            }
        }
    }
}

fn into_outcome(reply: Reply) -> Result<Outcome, Error> {
    match reply {
        Reply::Outcome(outcome) => Ok(outcome),
        _ => Err(Error::unexpected_reply("a step of the cohort")),
    }
}
