//! A sealed cohort on the node that runs it, from its spec to its outcome.

use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::secagg::server::{Answer, Cohort, Timeouts};
use covey_shared::secagg::{Abort, Fraction, Recovery, Roster, Sizing, Step, Terms};
use covey_shared::staleness::VersionWindow;
use covey_shared::task::Task;
use covey_shared::vector::Layout;
use covey_shared::weights::Shape;
use covey_shared::wire::{Outcome, Reply};
use covey_shared::{Code, Digest, Refusal, Ticket};
use rand::CryptoRng;

use super::requests::left_out;
use super::{CohortSpec, EvaluationSpec, Member, Purpose, Response};
use crate::record::{CohortStats, seconds};
use crate::statistics::StatisticsSpec;

/// What a cohort's integers mean, which matters only once they are summed.
#[derive(Clone, Copy)]
pub enum Content {
    Update(Encoding),
    Scores(EvaluationSpec),
    Report(StatisticsSpec),
}

impl Content {
    fn layout(self) -> Layout {
        match self {
            Self::Update(encoding) => encoding.layout(),
            Self::Scores(evaluation) => evaluation.scoring.layout(),
            Self::Report(spec) => spec.layout(),
        }
    }

    /// What the roster must tell the members, beyond their plan.
    pub fn encoding(self) -> Option<Encoding> {
        match self {
            Self::Update(encoding) => Some(encoding),
            Self::Scores(_) => None,
            Self::Report(spec) => spec.encoding(),
        }
    }
}

/// A cohort whose protocol is over.
pub struct Ended {
    pub stats: CohortStats,
    pub uploaders: Vec<Member>,
    /// Those that did not upload, and are not to pay for it.
    pub dropouts: Vec<Member>,
    /// The receipts of those whose shares were found false before unmasking.
    pub false_dealers: Vec<Digest>,
    pub summed: Result<Summed, String>,
}

/// A sum that is ready to unmask.
pub struct Summed {
    pub sizing: Sizing,
    pub content: Content,
    pub recovery: Recovery,
}

pub struct Sealed {
    pub cohort: Cohort,
    content: Content,
    window: Option<VersionWindow>,
    /// Until it ends.
    members: Vec<Member>,
    stats: CohortStats,
    step_began: Duration,
    /// The version that it made, or why it made none.
    outcome: Option<Result<u32, String>>,
}

impl Sealed {
    /// `None` if the task has no graph or noise for a cohort of this size.
    pub fn open(
        CohortSpec { id, purpose, window, members }: CohortSpec,
        task: &Task,
        shape: &Shape,
        now: Duration,
        rng: &mut impl CryptoRng,
    ) -> Option<Self> {
        let size = members.len() as u32;
        let (content, binding, secure) = match purpose {
            Purpose::Train(base) => {
                let model = base.model;
                let revision = members.iter().map(|member| member.advert.revision).min()?;
                let encoding = task.encoding(shape, base.scale, id, size, revision).ok()?;
                let weights = window.as_ref().map_or(model.content(), VersionWindow::digest);
                let binding = encoding.binding(&task.name, model.version, model.graph, weights);
                (Content::Update(encoding), binding, task.secure)
            }
            Purpose::Evaluate(evaluation) => {
                (Content::Scores(evaluation), evaluation.binding, evaluation.secure)
            }
            Purpose::Report(spec) => (Content::Report(spec), spec.binding, spec.secure),
        };
        let sizing = secure.sizing(size)?;
        let terms = Terms { cohort: id, binding, layout: content.layout() };
        let timeouts = Timeouts {
            silence: task.round.step_timeout,
            step: task.round.deadline.max(task.round.step_timeout),
        };
        let clients = members.iter().map(|member| (member.receipt, member.advert)).collect();
        Some(Self {
            cohort: Cohort::seal(&terms, sizing, clients, timeouts, now, rng)
                .with_collusion(Fraction::new(secure.max_collusion)?),
            content,
            window,
            members,
            stats: CohortStats { seated: size, ..CohortStats::default() },
            step_began: now,
            outcome: None,
        })
    }

    pub fn upload_bytes(&self) -> usize {
        self.content.layout().upload_bytes()
    }

    /// Closes the steps that are due. Returns how the cohort ended, exactly once.
    pub fn advance(&mut self, now: Duration) -> Option<Ended> {
        let step = self.cohort.step();
        let ending = self.cohort.advance(now);
        if ending.is_some() || self.cohort.step() != step {
            let times = &mut self.stats.seconds;
            *match step {
                Step::Advertise | Step::Share => &mut times.share,
                Step::Upload => &mut times.upload,
                Step::Unmask => &mut times.unmask,
            } = seconds(now - std::mem::replace(&mut self.step_began, now));
        }
        let (cohort, content) = (&self.cohort, self.content);
        let summed = |recovery| Summed { sizing: cohort.sizing(), content, recovery };
        let abort = ending.as_ref()?.as_ref().err().cloned();
        let summed = ending?.map(summed).map_err(|abort| match content {
            Content::Update(_) | Content::Report(_) => abort.to_string(),
            Content::Scores(evaluation) => {
                format!("evaluating version {}: {abort}", evaluation.version)
            }
        });

        let (mut stats, last) = (self.stats, cohort.step());
        let [shared, uploaded, revealed] =
            [Step::Share, Step::Upload, Step::Unmask].map(|step| cohort.senders(step));
        let dropped = &mut stats.dropped_by_step;
        dropped.share = stats.seated - shared;
        dropped.upload = if last >= Step::Upload { shared - uploaded } else { 0 };
        dropped.unmask =
            if last == Step::Unmask && summed.is_err() { uploaded - revealed } else { 0 };
        stats.uploaded = uploaded;
        stats.received_bytes = u64::from(uploaded) * content.layout().upload_bytes() as u64;
        let (uploaders, mut dropouts): (Vec<_>, Vec<_>) =
            self.members.drain(..).partition(|member| cohort.has_survived(member.receipt));
        let mut false_dealers = Vec::new();
        match abort {
            Some(Abort::FalseShares { dealers }) => false_dealers = dealers,
            // Else one member could spend the others' budgets for free, by leaving after its shares.
            Some(_) if uploaded > 0 => {
                dropouts.retain(|member| !cohort.has_sent(member.receipt, Step::Share));
            }
            _ => {}
        }
        Some(Ended { stats, uploaders, dropouts, false_dealers, summed })
    }

    /// Gives the members their outcome. A cohort that is still running stops.
    pub fn conclude(&mut self, outcome: Result<u32, String>) {
        self.cohort.abandon();
        self.outcome = Some(outcome);
    }

    pub fn is_concluded(&self) -> bool {
        self.outcome.is_some()
    }

    pub fn poll(&self, ticket: &Ticket, step: Step) -> Result<Response, Refusal> {
        let answer = match self.cohort.answer(ticket, step) {
            Err(refusal) if refusal.code == Code::UnknownTicket => return Err(left_out()),
            answer => answer?,
        };
        Ok(Response::Now(match (answer, &self.outcome) {
            (Answer::Roster(roster), _) => Reply::Roster(
                Roster { window: self.window.clone(), ..roster },
                self.content.encoding(),
            ),
            (Answer::Inbox(inbox), _) => Reply::Inbox(inbox),
            (Answer::Dropouts(ids), _) => Reply::Dropouts(ids),
            (Answer::Pending, Some(Ok(version))) => {
                let counted = self.cohort.has_survived(ticket.receipt());
                Reply::Outcome(Outcome::Committed { version: *version, counted })
            }
            (Answer::Pending, Some(Err(cause))) => {
                Reply::Outcome(Outcome::Aborted { cause: cause.clone() })
            }
            (Answer::Pending, None) => return Ok(Response::full(self.stats.seated)),
        }))
    }
}
