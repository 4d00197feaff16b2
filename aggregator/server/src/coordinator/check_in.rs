//! Lets a client in, unless its token's subject is barred, or has contributed too lately or too often.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use covey_rounds::statistics::need_model;
use covey_rounds::{Pass, Rounds, Topic};
use covey_shared::wire::Reply;
use covey_shared::{Digest, Refusal, Ticket};

use super::Coordinator;

/// A client that must wait longer asks again after this long, and so hears of a change of settings.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10 * 60);

/// Whom a verified token names.
#[derive(Clone)]
pub struct TokenSubject(pub String);

pub(super) fn barred(version: u32) -> Reply {
    Reply::Closed { reason: "barred".into(), version }
}

impl Coordinator {
    pub async fn check_in(
        &self,
        ticket: &Ticket,
        schema: Option<&str>,
        subject: Option<&TokenSubject>,
        wait: Duration,
    ) -> Result<Reply, Refusal> {
        need_model(&self.stored.task)?;
        let pass = subject.map(|subject| Pass {
            subject: self.name_of(subject),
            cleared: self.rounds().stamp(ticket),
        });
        if let Some(Pass { subject, cleared: Some(_) }) = pass
            && let Some(reply) = self.turn_away(subject, self.latest_version()).await?
        {
            return Ok(reply);
        }
        let is_first = AtomicBool::new(true);
        let ask = |rounds: &mut Rounds, now| {
            if is_first.swap(false, Ordering::Relaxed) {
                self.wake_up.notify_one();
            }
            rounds.check_in(ticket, schema, pass, now)
        };
        self.hold(Topic::Places, wait, ask).await
    }

    /// By which the store counts a subject's contributions.
    pub(super) fn name_of(&self, TokenSubject(name): &TokenSubject) -> Digest {
        Digest::of_parts("covey subject", &[self.stored.id.as_bytes(), name.as_bytes()])
    }

    /// The reply for a subject that may not contribute now, to this version or window.
    pub(super) async fn turn_away(
        &self,
        subject: Digest,
        version: u32,
    ) -> Result<Option<Reply>, Refusal> {
        let record = self.cluster.store.subject(self.stored.name(), subject).await?;
        if record.is_barred {
            return Ok(Some(barred(version)));
        }
        let limit = self.stored.guarantee.map(|guarantee| guarantee.max_participations);
        // A member of the open round may yet turn out not to count.
        if limit.is_some_and(|limit| record.uploads >= limit) && !record.is_in_round {
            return Ok(Some(Reply::Closed { reason: "budget-spent".into(), version }));
        }
        let interval = self.stored.task.round.min_interval;
        let wait = record.since_counted.filter(|&age| age < interval).map(|age| interval - age);
        Ok(match wait {
            // Times on the wire are whole milliseconds.
            Some(wait) => {
                Some(Reply::ComeBack(wait.min(LONGEST_ABSENCE) + Duration::from_millis(1)))
            }
            None => record.is_in_round.then(|| self.rounds().subject_is_busy()),
        })
    }
}
