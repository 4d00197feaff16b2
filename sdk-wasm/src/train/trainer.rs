//! Turns a plan into this client's contribution: downloads the model, loads the data and trains.

use std::pin::Pin;

use covey_engine::Dataset;
use covey_shared::encoding::{Contribution, Encoding};
use covey_shared::secagg::Terms;
use covey_shared::vector::Vector;
use covey_shared::wire::Plan;
use covey_shared::{CohortId, Digest};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::model::{LocalModel, bind_inputs, fit_options};
use crate::progress::report;
use crate::transport::Endpoint;
use crate::{Client, Error, Progress};

/// Keeps what is worth keeping between rounds. Its futures may be dropped at any await.
pub(super) struct Trainer<'a, D> {
    client: &'a Client,
    endpoint: Endpoint<'a>,
    source: Pin<Box<D>>,
    data: Option<Dataset>,
    model: Option<(Digest, LocalModel)>,
    /// Until a cohort takes it. A restart of the server then costs no second training.
    trained: Option<(Plan, Contribution)>,
    shuffle_seed: Option<u64>,
    rng: StdRng,
}

impl<'a, D: Future<Output = Result<Dataset, Error>>> Trainer<'a, D> {
    pub fn new(
        client: &'a Client,
        endpoint: Endpoint<'a>,
        source: D,
        shuffle_seed: Option<u64>,
        rng: StdRng,
    ) -> Self {
        let source = Box::pin(source);
        Self { client, endpoint, source, data: None, model: None, trained: None, shuffle_seed, rng }
    }

    pub async fn train(
        &mut self,
        plan: &Plan,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<(), Error> {
        if self.trained.as_ref().is_some_and(|(done, _)| done == plan) {
            return Ok(());
        }
        let options =
            fit_options(&plan.training, self.shuffle_seed.unwrap_or_else(|| self.rng.random()))?;
        report(on_progress, Progress::Downloading { version: plan.model.version }).await;
        let model = match &mut self.model {
            Some((graph, model)) if *graph == plan.model.graph => model,
            other => {
                let model = self.client.load_graph(self.endpoint, plan.model.graph).await?;
                &mut other.insert((plan.model.graph, model)).1
            }
        };
        let data = match &mut self.data {
            Some(data) => data,
            empty => empty.insert(self.source.as_mut().await?),
        };
        bind_inputs(model.graph(), &mut data.inputs)?;
        let old = plan.model.read_weights(&self.endpoint.blob(plan.model.weights).await?);
        model.set_weights(&old).await?;

        let result = model.fit(data, &options, on_progress).await?;
        let mut update = model.weights().await?;
        update.iter_mut().zip(&old).for_each(|(new, old)| *new -= old);
        let contribution = Contribution::new(
            update,
            result.examples,
            plan.max_weight,
            result.loss,
            result.accuracy.unwrap_or(0.0),
        )?;
        self.trained = Some((plan.clone(), contribution));
        Ok(())
    }

    /// Spends the contribution on one cohort.
    pub fn encode(
        &mut self,
        cohort: CohortId,
        encoding: Encoding,
        clients: u32,
    ) -> Result<(Terms, Vector), Error> {
        let (Plan { model, .. }, contribution) =
            self.trained.take().expect("a client trains before it joins");
        let layout = encoding.layout();
        if encoding.parameters() != contribution.parameters() {
            return Err(Error::Protocol("its encoding does not have the model's length".into()));
        }
        let subject =
            encoding.subject(self.endpoint.task, model.version, model.graph, model.weights);
        Ok((
            Terms { cohort, subject, layout },
            encoding.encode(&contribution, clients, &mut self.rng),
        ))
    }
}
