//! Turns a plan into this client's tally: how a version of the model does on held-out data.

use covey_model::fit_options;
use covey_shared::CohortId;
use covey_shared::secagg::Terms;
use covey_shared::vector::Vector;
use covey_shared::wire::{Plan, Request};

use super::device::Device;
use super::model_and_data::{ModelAndData, Source};
use super::work::Input;
use crate::download::Purpose;
use crate::progress::Reporter;
use crate::tables::Spread;
use crate::{Error, Progress};

/// What to evaluate, and as whom.
#[derive(Clone, Copy, Debug)]
pub struct Evaluation {
    /// `None`: the one that the aggregator names.
    pub version: Option<u32>,
    /// Whether the client counts as one with all others that share its device state.
    pub is_device: bool,
}

pub(super) struct Evaluator<'a, S: Source> {
    model_and_data: ModelAndData<'a, S>,
    wanted: Evaluation,
    /// Until a cohort takes it.
    scored: Option<(Plan, Vector)>,
}

impl<'a, S: Source> Evaluator<'a, S> {
    pub fn new(model_and_data: ModelAndData<'a, S>, wanted: Evaluation) -> Self {
        Self { model_and_data, wanted, scored: None }
    }

    pub async fn check_in(&self, schema: Option<&'a str>, planned: Option<u32>) -> Request<'a> {
        let Evaluation { version, is_device } = self.wanted;
        let ModelAndData { client, endpoint, .. } = self.model_and_data;
        let dedup_tag =
            Device { client, task: endpoint.task, is_device }.dedup_tag(version.or(planned)).await;
        Request::Evaluate { schema, version, dedup_tag }
    }

    pub async fn score(&mut self, plan: &Plan, reporter: &Reporter<'_>) -> Result<(), Error> {
        if self.scored.as_ref().is_some_and(|(done, _)| done == plan) {
            return Ok(());
        }
        let wrong = || Error::Protocol("its plan is not for this evaluation".into());
        let is_wanted = self.wanted.version.is_none_or(|version| version == plan.model.version);
        // A guarantee of noise would satisfy the policy, and a tally has none.
        let scoring =
            plan.scoring.filter(|_| is_wanted && plan.privacy.is_none()).ok_or_else(wrong)?;
        let options = fit_options(&plan.training, 0)?;
        let (Spread { model, .. }, data) =
            self.model_and_data.ready(plan, Purpose::Asked, &options, reporter).await?;
        if scoring != covey_model::scoring(model.graph(), &options, scoring.bins())? {
            return Err(wrong());
        }
        let report = |examples, total| reporter.report(Progress::Evaluating { examples, total });
        let tally = model.tally(data, &options, scoring, report).await?;
        self.scored = Some((plan.clone(), tally.finish()?));
        Ok(())
    }

    /// Spends the tally on one cohort.
    pub fn encode(&mut self, cohort: CohortId) -> Input {
        let (plan, vector) = self.scored.take().expect("a client scores before it joins");
        let scoring = plan.scoring.expect("it was scored by that");
        let binding =
            scoring.binding(self.model_and_data.endpoint.task, &plan.model, &plan.training);
        Input { terms: Terms { cohort, binding, layout: vector.layout() }, vector, preview: None }
    }
}
