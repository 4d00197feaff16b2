//! Turns a plan into this client's contribution: downloads the model, loads the data and trains.

use std::pin::Pin;

use bytes::Bytes;
use covey_engine::{Dataset, FitOptions, Graph};
use covey_shared::CohortId;
use covey_shared::encoding::{Contribution, Encoding};
use covey_shared::secagg::Terms;
use covey_shared::vector::Vector;
use covey_shared::wire::Plan;
use rand::RngExt;
use rand::rngs::StdRng;

use super::TrainOptions;
use crate::data::{self, Reader};
use crate::download::{Loaded, Purpose};
use crate::model::{bind_inputs, fit_options};
use crate::progress::Reporter;
use crate::transport::Endpoint;
use crate::{Client, Error, Progress};

/// What a reader of files must know of a task.
pub struct Wanted {
    pub graph: Graph,
    /// Its `[data]`, as JSON.
    pub data: Bytes,
    pub options: FitOptions,
}

impl Wanted {
    pub fn reader(&self) -> Result<Reader, Error> {
        Reader::new(&data::parse(&self.data)?, &self.graph, Some(&self.options))
    }
}

/// Gives a client's examples, once it is admitted.
pub trait Source: FnOnce(Wanted) -> Self::Reading {
    type Reading: Future<Output = Result<Dataset, Error>>;
}

impl<F: FnOnce(Wanted) -> R, R: Future<Output = Result<Dataset, Error>>> Source for F {
    type Reading = R;
}

/// What a cohort takes.
pub(super) struct Input {
    pub terms: Terms,
    pub vector: Vector,
    /// The start of the update, if the app asked to see it.
    pub preview: Option<Vec<f32>>,
}

/// Keeps what is worth keeping between rounds. Its futures may be dropped at any await.
pub(super) struct Trainer<'a, S: Source> {
    client: &'a Client,
    endpoint: Endpoint<'a>,
    options: &'a TrainOptions,
    source: Option<S>,
    reading: Option<Pin<Box<S::Reading>>>,
    data: Option<Dataset>,
    loaded: Option<Loaded>,
    /// Until a cohort takes it. A restart of the server then costs no second training.
    trained: Option<(Plan, Contribution, Option<Vec<f32>>)>,
    rng: StdRng,
}

impl<S: Source> Drop for Trainer<'_, S> {
    fn drop(&mut self) {
        self.client.remember(self.endpoint.task, |memory| memory.loaded = self.loaded.take());
    }
}

impl<'a, S: Source> Trainer<'a, S> {
    pub fn new(
        client: &'a Client,
        endpoint: Endpoint<'a>,
        source: S,
        options: &'a TrainOptions,
        rng: StdRng,
    ) -> Self {
        Self {
            client,
            endpoint,
            options,
            source: Some(source),
            reading: None,
            data: None,
            loaded: client.remember(endpoint.task, |memory| memory.loaded.take()),
            trained: None,
            rng,
        }
    }

    pub async fn train(&mut self, plan: &Plan, reporter: &Reporter<'_>) -> Result<(), Error> {
        if self.trained.as_ref().is_some_and(|(done, ..)| done == plan) {
            return Ok(());
        }
        let seed = self.options.shuffle_seed.unwrap_or_else(|| self.rng.random());
        let options = fit_options(&plan.training, seed)?;
        reporter.report(Progress::Downloading { version: plan.model.version }).await;
        let load =
            self.client.load(self.endpoint, &plan.model, Purpose::Training, &mut self.loaded);
        let (Loaded { model, data: table, .. }, old) = load.await?;

        if let Some(source) = self.source.take() {
            let (graph, data) = (model.graph().clone(), table.clone());
            self.reading = Some(Box::pin(source(Wanted { graph, data, options: options.clone() })));
        }
        if let Some(reading) = &mut self.reading {
            self.data = Some(reading.await?);
            self.reading = None;
        }
        let data = self.data.as_mut().expect("a visit ends if its data cannot be read");
        bind_inputs(model.graph(), &mut data.inputs)?;

        let result = model.fit(data, &options, reporter).await?;
        let mut update = model.weights().await?;
        update.iter_mut().zip(&old).for_each(|(new, old)| *new -= old);
        let preview = self.options.preview.map(|count| update[..count.min(update.len())].to_vec());
        let contribution = Contribution::new(
            update,
            result.examples,
            plan.max_weight,
            result.loss,
            result.accuracy.unwrap_or(0.0),
        )?;
        let statistics = model.graph().parameters().iter().filter(|each| each.statistic);
        let contribution =
            contribution.with_statistics(statistics.map(|each| each.range.clone()).collect());
        self.trained = Some((plan.clone(), contribution, preview));
        Ok(())
    }

    /// Spends the contribution on one cohort.
    pub fn encode(
        &mut self,
        cohort: CohortId,
        encoding: Encoding,
        clients: u32,
    ) -> Result<Input, Error> {
        let (Plan { model, .. }, contribution, preview) =
            self.trained.take().expect("a client trains before it joins");
        let layout = encoding.layout();
        if !encoding.suits(&contribution) {
            return Err(Error::Protocol("its encoding does not have the model's length".into()));
        }
        let subject =
            encoding.subject(self.endpoint.task, model.version, model.graph, model.weights);
        let vector = encoding.encode(&contribution, clients, &mut self.rng);
        Ok(Input { terms: Terms { cohort, subject, layout }, vector, preview })
    }
}
