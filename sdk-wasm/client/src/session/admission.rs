//! Asks to be admitted to a round, and stays admitted.

use std::time::Duration;

use covey_shared::Ticket;
use covey_shared::wire::{Reply, Request};

use super::budget::Budget;
use crate::error::Error;
use crate::progress::Progress;
use crate::transport::{Backoff, Endpoint};

const FASTEST_HEARTBEAT: Duration = Duration::from_millis(25);
const PAUSED: &str = "paused";

pub(super) struct Admission<'a> {
    pub endpoint: Endpoint<'a>,
    pub ticket: Ticket,
    pub check_in: Request<'a>,
    pub budget: Budget<'a>,
}

impl Admission<'_> {
    /// Checks in until the answer is more than "come back".
    pub async fn request(&self) -> Result<Reply, Error> {
        let mut judged = None;
        loop {
            match self.endpoint.post(None, &self.ticket, &self.check_in).await? {
                Reply::ComeBack(after) => self.endpoint.platform().sleep(after).await,
                Reply::Queued(after, guarantee) => {
                    let budget = Budget { guarantee: Some(guarantee), ..self.budget };
                    // Any other fault shows again with the plan, which says all that is amiss.
                    if judged.replace(guarantee) != Some(guarantee)
                        && let Err(Error::BudgetSpent) = budget.check().await
                    {
                        return Err(Error::BudgetSpent);
                    }
                    self.endpoint.platform().sleep(after).await;
                }
                reply => return Ok(reply),
            }
        }
    }

    /// Gives the first answer after a pause of the task, or `reply` if that tells of none.
    pub async fn outlast_pause(&self, mut reply: Reply) -> Result<Reply, Error> {
        let (mut backoff, mut reporter) = (Backoff::new(), self.endpoint.reporter);
        while matches!(&reply, Reply::Closed { reason, .. } if reason == PAUSED) {
            reporter.take().inspect(|app| app.tell(Progress::Held { cause: PAUSED.into() }));
            backoff.pause(self.endpoint.platform()).await?;
            reply = self.endpoint.post(None, &self.ticket, &self.check_in).await?;
            if let Reply::ComeBack(_) | Reply::Queued(..) = reply {
                reporter = self.endpoint.reporter.inspect(|app| app.tell(Progress::Queued));
                reply = self.request().await?;
            }
        }
        Ok(reply)
    }

    /// Keeps the client admitted. Returns only with a reply that makes `plan` obsolete.
    pub async fn heartbeat(&self, plan: &Reply, pace: Duration) -> Result<Reply, Error> {
        loop {
            self.endpoint.platform().sleep(pace.max(FASTEST_HEARTBEAT)).await;
            match (self.request().await?, plan) {
                (Reply::Plan(current), Reply::Plan(plan)) if current == *plan => {}
                (Reply::Survey(current), Reply::Survey(plan)) if current == *plan => {}
                (newer, _) => return Ok(newer),
            }
        }
    }
}
