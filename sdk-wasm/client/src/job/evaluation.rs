//! Turns a plan into this client's tally: how a version of the model does on held-out data.

use covey_shared::policy::Offer;
use covey_shared::vector::Vector;
use covey_shared::wire::{Plan, Reply, Request};

use super::trainer::{Loaded, Trainer};
use super::work::{Destination, Input, Work};
use crate::cache::Purpose;
use crate::context::Context;
use crate::error::Error;
use crate::platform::Boxed;

pub(super) struct Evaluation<'a> {
    pub trainer: Box<dyn Trainer + 'a>,
    /// `None`: the one that the aggregator names.
    pub version: Option<u32>,
    /// Until a cohort takes it.
    pub scored: Option<(Plan, Vector)>,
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
            if self.scored.as_ref().is_some_and(|(done, _)| done == plan) {
                return Ok(());
            }
            let is_wanted = self.version.is_none_or(|version| version == plan.model.version);
            // A guarantee of noise would satisfy the policy, and a tally has none.
            let scoring = plan.scoring.filter(|_| is_wanted && plan.privacy.is_none());
            let scoring = scoring.ok_or_else(Error::wrong_evaluation)?;
            let (mut loaded, _) = Loaded::new(cx, &mut *self.trainer, plan, Purpose::Asked).await?;
            let tally = self.trainer.score(cx, plan, scoring, loaded.tables()).await?;
            self.scored = Some((plan.clone(), tally.finish()?));
            Ok(())
        })
    }

    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error> {
        let None = to.encoding else { return Err(Error::unexpected_reply("advertise")) };
        let (plan, vector) = self.scored.take().expect("a client scores before it joins");
        let scoring = plan.scoring.expect("it was scored by that");
        Ok(Input::new(scoring.binding(cx.task, &plan.model, &plan.training), vector))
    }
}
