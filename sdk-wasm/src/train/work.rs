//! What a session contributes. The session gathers and sums, and knows no more of it than this.

use covey_shared::CohortId;
use covey_shared::encoding::Encoding;
use covey_shared::secagg::{Roster, Terms};
use covey_shared::vector::Vector;
use covey_shared::wire::{Reply, Request};

use super::evaluator::Evaluator;
use super::model_and_data::Source;
use super::statistics::StatisticsReporter;
use super::trainer::Trainer;
use crate::Error;
use crate::progress::Reporter;

/// What a cohort takes.
pub(super) struct Input {
    pub terms: Terms,
    pub vector: Vector,
    /// The start of the update, if the app asked to see it.
    pub preview: Option<Vec<f32>>,
}

/// Not a trait, for which the wasm module would hold a copy of the session for each kind.
#[allow(clippy::large_enum_variant, reason = "a session has one")]
pub(super) enum Work<'a, S: Source> {
    Train(Trainer<'a, S>),
    Evaluate(Evaluator<'a, S>),
    Report(StatisticsReporter<'a>),
}

impl<'a, S: Source> Work<'a, S> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Train(_) => "train",
            Self::Evaluate(_) => "evaluate",
            Self::Report(_) => "report",
        }
    }

    /// The request for a place, once a plan has named a version or before.
    pub async fn check_in(&self, schema: Option<&'a str>, planned: Option<u32>) -> Request<'a> {
        match self {
            Self::Train(_) => Request::CheckIn { schema },
            Self::Evaluate(evaluator) => evaluator.check_in(schema, planned).await,
            Self::Report(own) => {
                Request::Report { schema, dedup_tag: own.device.dedup_tag(planned).await }
            }
        }
    }

    /// Whether the client itself must find out if an upload counted, before it joins again.
    pub fn may_count_twice(&self) -> bool {
        matches!(self, Self::Train(_))
    }

    /// Does what the plan says. The future may be dropped at any await.
    pub async fn prepare(&mut self, plan: &Reply, reporter: &Reporter<'_>) -> Result<(), Error> {
        match (self, plan) {
            (Self::Train(trainer), Reply::Plan(plan)) => trainer.train(plan, reporter).await,
            (Self::Evaluate(evaluator), Reply::Plan(plan)) => evaluator.score(plan, reporter).await,
            (Self::Report(statistics), Reply::Survey(plan)) => statistics.answer(plan).await,
            _ => Err(Error::unexpected_reply("check-in")),
        }
    }

    /// Spends what was prepared on one cohort, whose roster came with the `encoding`.
    pub fn encode(
        &mut self,
        cohort: CohortId,
        encoding: Option<Encoding>,
        roster: &Roster,
    ) -> Result<Input, Error> {
        match (self, encoding) {
            (Self::Train(trainer), Some(encoding)) => trainer.encode(cohort, encoding, roster),
            (Self::Evaluate(evaluator), None) => Ok(evaluator.encode(cohort)),
            (Self::Report(statistics), noised) => statistics.encode(cohort, noised),
            _ => Err(Error::unexpected_reply("advertise")),
        }
    }
}
