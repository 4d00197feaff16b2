//! Turns a plan into this client's update.

use covey_model::fit_options;
use covey_shared::CohortId;
use covey_shared::encoding::{Contribution, ContributionError, Encoding, Failure, allowance};
use covey_shared::secagg::{Roster, Terms};
use covey_shared::staleness::discount;
use covey_shared::wire::Plan;
use rand::RngExt;
use rand::rngs::StdRng;

use super::TrainOptions;
use super::model_and_data::{ModelAndData, Source};
use super::update::{Update, effective_steps};
use super::work::Input;
use crate::download::Purpose;
use crate::progress::Reporter;
use crate::tables::{Spread, changed_rows};
use crate::{Error, Progress};

pub(super) struct Trainer<'a, S: Source> {
    model_and_data: ModelAndData<'a, S>,
    options: &'a TrainOptions,
    /// Until a cohort takes it. A restart of the server then costs no second training.
    trained: Option<(Plan, Contribution, Option<Vec<f32>>)>,
    rng: StdRng,
    /// The first failure that zeros stood in for.
    pub failure: Option<Error>,
}

impl<'a, S: Source> Trainer<'a, S> {
    pub fn new(
        model_and_data: ModelAndData<'a, S>,
        options: &'a TrainOptions,
        rng: StdRng,
    ) -> Self {
        Self { model_and_data, options, trained: None, rng, failure: None }
    }

    pub async fn train(&mut self, plan: &Plan, reporter: &Reporter<'_>) -> Result<(), Error> {
        if self.trained.as_ref().is_some_and(|(done, ..)| done == plan) {
            return Ok(());
        }
        let (contribution, preview) = match self.fit(plan, reporter).await {
            Ok(trained) => trained,
            Err(error) => (self.stand_in(plan, error, reporter)?, None),
        };
        self.trained = Some((plan.clone(), contribution, preview));
        Ok(())
    }

    /// The server chooses the model and how the data is read, so it could make training fail for
    /// just the data that it is curious about. Under noise the client therefore goes on as any
    /// other does, with zeros, and only its app hears why.
    fn stand_in(
        &mut self,
        plan: &Plan,
        error: Error,
        reporter: &Reporter<'_>,
    ) -> Result<Contribution, Error> {
        let is_hidden = plan.privacy.is_some() && error.may_depend_on_data();
        let Some(graph) = self.model_and_data.graph_with_data().filter(|_| is_hidden) else {
            return Err(error);
        };
        // It must suit just the encodings that a true update would.
        let weights = graph.initial_weights();
        let Update { values, statistics } = Update::between(graph, weights, weights, 1.0);
        let failure = if error.code() == "diverged" { Failure::Diverged } else { Failure::Other };
        reporter.interrupt(Progress::Failed { cause: error.to_string() });
        self.failure.get_or_insert(error);
        Ok(Contribution::failed(values.len(), failure)
            .with_statistics(statistics)
            .with_steps(plan.training.normalize_steps.then_some(1.0)))
    }

    /// Also gives the start of the update, if the app asked to see it.
    async fn fit(
        &mut self,
        plan: &Plan,
        reporter: &Reporter<'_>,
    ) -> Result<(Contribution, Option<Vec<f32>>), Error> {
        let seed = self.options.shuffle_seed.unwrap_or_else(|| self.rng.random());
        let options = fit_options(&plan.training, seed)?;
        let ModelAndData { client, endpoint, .. } = self.model_and_data;
        if plan.model.tables.is_some() && plan.privacy.is_some() {
            return Err(Error::Protocol("its plan has tables, which cannot have noise".into()));
        }
        let (Spread { model, weights: old, keys }, data) =
            self.model_and_data.ready(plan, Purpose::Training, &options, reporter).await?;

        if plan.privacy.is_some() {
            // An error would be hidden behind zeros.
            model.allow_cpu();
        }

        let result = model.fit(data, &options, |done| reporter.report(done.into())).await?;
        let new = model.weights().await?;
        if !new.iter().all(|weight| weight.is_finite()) {
            return Err(ContributionError::NotFinite.into());
        }
        let steps = plan.training.normalize_steps.then(|| effective_steps(&options, result.steps));
        let Update { values: update, statistics } =
            Update::between(model.graph(), &old, &new, steps.unwrap_or(1.0));
        let preview = self.options.preview.map(|count| update[..count.min(update.len())].to_vec());
        let contribution = Contribution::new(
            update,
            result.examples,
            plan.max_weight,
            result.loss,
            result.accuracy.unwrap_or(0.0),
        )?;
        let rows = changed_rows(model.graph(), &keys, &old, &new, steps.unwrap_or(1.0));
        let contribution = (contribution.with_statistics(statistics).with_steps(steps))
            .with_allowance(allowance(&plan.training, result.steps))
            .with_rows(rows)?;
        client.device_state.keep_local(endpoint.task, model.graph(), &new).await?;
        Ok((contribution, preview))
    }

    /// Spends the contribution on one cohort.
    pub fn encode(
        &mut self,
        cohort: CohortId,
        encoding: Encoding,
        roster: &Roster,
    ) -> Result<Input, Error> {
        let (Plan { model, .. }, contribution, preview) =
            self.trained.take().expect("a client trains before it joins");
        let layout = encoding.layout();
        if !encoding.suits(&contribution) {
            return Err(Error::Protocol("its encoding does not have the model's length".into()));
        }
        let (version, weights, contribution) = match &roster.window {
            None => (model.version, model.content(), contribution),
            Some(window) => {
                let staleness = window.staleness(&model).ok_or_else(|| {
                    Error::Protocol("its cohort does not list the model that it gave".into())
                })?;
                (window.newest, window.digest(), contribution.discounted(discount(staleness)))
            }
        };
        let binding =
            encoding.binding(self.model_and_data.endpoint.task, version, model.graph, weights);
        let vector = encoding.encode(&contribution, roster.sizing.clients(), &mut self.rng);
        Ok(Input { terms: Terms { cohort, binding, layout }, vector, preview })
    }
}
