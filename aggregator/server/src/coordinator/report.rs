//! Lets a client in to report, unless it has counted in the open window or spent its budget.

use std::time::SystemTime;

use covey_rounds::statistics::no_statistics;
use covey_rounds::{Who, Workload, check_schema};
use covey_shared::wire::Reply;
use covey_shared::{Code, Refusal, Ticket};

use super::evaluate::Application;
use super::{Coordinator, TokenSubject};
use crate::hold::lock;

impl Coordinator {
    pub async fn report(
        &self,
        ticket: &Ticket,
        application: Application<'_>,
    ) -> Result<Reply, Refusal> {
        let task = &self.stored.task;
        let job = self.statistics.as_ref().ok_or_else(|| no_statistics(task))?;
        check_schema(task, application.schema)?;
        let (open, _) = job.window(SystemTime::now());
        if self.stored.paused {
            return Ok(Reply::Closed { reason: "paused".into(), version: open });
        }
        if self.cluster.is_leaving() {
            return Err(Code::Unavailable.because("the server is stopping"));
        }
        let admitted = self.apply_to_workloads(|all, now| {
            let window = all.admit(ticket, Some(open), open, now)?;
            window.inspect(|&window| all.open(window, Workload::Report(job.clone())));
            Ok::<_, Refusal>(window)
        });
        let Some(window) = admitted? else { return Ok(self.rounds().subject_is_busy()) };
        match self.vet_reporter(ticket, window, application).await.transpose() {
            None => Ok(Reply::Survey(Box::new(job.plan(window)))),
            Some(reply) => {
                self.workloads().leave(ticket);
                reply
            }
        }
    }

    /// The reply for a client that may not report now. One that has no dedup tag yet only learns
    /// the window.
    async fn vet_reporter(
        &self,
        ticket: &Ticket,
        window: u32,
        Application { dedup_tag, subject, .. }: Application<'_>,
    ) -> Result<Option<Reply>, Refusal> {
        let is_new = !self.workloads().is_cleared(ticket);
        let Some(dedup_tag) = dedup_tag.filter(|dedup_tag| is_new && dedup_tag.version == window)
        else {
            return Ok(None);
        };
        let (task, run) = (self.stored.name(), lock(&self.latest).head.run);
        if self.cluster.store.is_window_closed(task, run, window).await? {
            tracing::warn!(task, window, "refused a report: the clock is back in a closed window");
            return Ok(Some(Reply::Closed { reason: "window-closed".into(), version: window }));
        }
        // A subject's budget outlasts the window, so it has the name that it has in rounds.
        let subject = subject.map(|subject: &TokenSubject| self.name_of(subject));
        let who = Who { dedup_tag: self.device(dedup_tag), subject };
        let mut reply = self.vet(ticket, window, who, "already-reported").await?;
        if let (None, Some(subject)) = (&reply, subject) {
            reply = self.turn_away(subject, window).await?;
        }
        if reply.is_none() {
            self.workloads().clear(ticket);
        }
        Ok(reply)
    }
}
