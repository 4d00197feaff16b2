//! Turns a plan into this client's tally: how a version of the model does on held-out data.

use covey_shared::encoding::{Contribution, Failure};
use covey_shared::evaluation::{Scoring, cohort_binding};
use covey_shared::policy::Offer;
use covey_shared::vector::Vector;
use covey_shared::wire::{Plan, Reply, Request};

use super::trainer::{Loaded, Trainer};
use super::work::{Destination, Input, Work};
use crate::cache::Purpose;
use crate::context::Context;
use crate::error::Error;
use crate::platform::{Boxed, fast_rng};
use crate::progress::Progress;

pub(super) struct Evaluation<'a> {
    trainer: Box<dyn Trainer + 'a>,
    /// `None`: the one that the aggregator names.
    version: Option<u32>,
    /// Until a sum takes it.
    scored: Option<(Plan, Scored)>,
    failure: Option<Error>,
}

enum Scored {
    Exact(Vector),
    /// Yet to be clipped and noised, as an update is.
    Limited(Contribution),
}

impl<'a> Evaluation<'a> {
    pub fn new(trainer: Box<dyn Trainer + 'a>, version: Option<u32>) -> Self {
        Self { trainer, version, scored: None, failure: None }
    }

    async fn score(&mut self, cx: Context<'_>, plan: &Plan) -> Result<Scored, Error> {
        let is_wanted = self.version.is_none_or(|version| version == plan.model.version);
        let is_noised = plan.privacy.is_some();
        // A guarantee of noise satisfies the policy, so it must go with a tally that can have noise.
        // The shards of a table that the client fetched would show the server its keys.
        let is_sound = |scoring: &Scoring| {
            scoring.limits().is_some() == is_noised && !(is_noised && plan.model.tables.is_some())
        };
        let scoring = plan.scoring.filter(|scoring| is_wanted && is_sound(scoring));
        let scoring = scoring.ok_or_else(Error::wrong_evaluation)?;
        let (mut loaded, _) = Loaded::new(cx, &mut *self.trainer, plan, Purpose::Asked).await?;
        let tally = self.trainer.score(cx, plan, scoring, loaded.tables()).await;
        let Some(limits) = scoring.limits() else { return Ok(Scored::Exact(tally?.finish()?)) };

        // As in training, the server could make scoring fail for just the data that it is curious about.
        Ok(Scored::Limited(match tally.and_then(|tally| Ok(tally.finish_within(limits)?)) {
            Err(error) if error.may_depend_on_data() => {
                cx.reporter.interrupt(Progress::Failed { cause: error.to_string() });
                self.failure.get_or_insert(error);
                Contribution::failed(scoring.noised_values(), Failure::Other)
            }
            values => values?,
        }))
    }
}

impl Work for Evaluation<'_> {
    fn name(&self) -> &'static str {
        "evaluate"
    }

    fn check_in<'a>(
        &self,
        cx: Context<'a>,
        schema: Option<&'a str>,
        planned: Option<u32>,
    ) -> Boxed<'a, Request<'a>> {
        let version = self.version;
        Box::pin(async move {
            Request::Evaluate {
                schema,
                version,
                dedup_tag: cx.dedup_tag(version.or(planned)).await,
            }
        })
    }

    fn offer(&self, plan: &Plan) -> Offer {
        plan.offer(true)
    }

    fn prepare<'a>(&'a mut self, cx: Context<'a>, plan: &'a Reply) -> Boxed<'a, Result<(), Error>> {
        Box::pin(async move {
            let Reply::Plan(plan) = plan else { return Err(Error::unexpected_reply("check-in")) };
            let plan: &Plan = plan;
            if self.scored.as_ref().is_none_or(|(done, _)| done != plan) {
                self.scored = Some((plan.clone(), self.score(cx, plan).await?));
            }
            Ok(())
        })
    }

    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error> {
        let (plan, scored) = self.scored.take().expect("a client scores before it joins");
        let vector = match (scored, to.encoding) {
            (Scored::Exact(vector), None) => vector,
            (Scored::Limited(values), Some(encoding))
                if encoding.noise().is_some() && encoding.suits(&values) =>
            {
                encoding.encode_noised(&values, to.draw, &mut fast_rng(cx.platform)?)
            }
            _ => return Err(Error::wrong_evaluation()),
        };
        let scoring = plan.scoring.expect("it was scored by that");
        let binding = scoring.binding(cx.task, &plan.model, &plan.training);
        Ok(Input::new(cohort_binding(cx.task, plan.model.version, binding, to.encoding), vector))
    }

    fn hidden_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}
