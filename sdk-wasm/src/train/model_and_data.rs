//! What training and evaluation both start from: a version of the model, and the client's data.

use std::pin::Pin;

use bytes::Bytes;
use covey_engine::{Dataset, FitOptions, Graph};
use covey_model::bind_inputs;
use covey_shared::wire::Plan;

use crate::download::{Loaded, Purpose};
use crate::progress::Reporter;
use crate::tables::Spread;
use crate::transport::Endpoint;
use crate::{Client, Error, Progress};

/// What a reader of files must know of a task.
pub struct Wanted {
    pub graph: Graph,
    /// Its `[data]`, as JSON.
    pub data: Bytes,
    pub options: FitOptions,
}

/// Gives a client's examples, once it is admitted.
pub trait Source: FnOnce(Wanted) -> Self::Reading {
    type Reading: Future<Output = Result<Dataset, Error>>;
}

impl<F: FnOnce(Wanted) -> R, R: Future<Output = Result<Dataset, Error>>> Source for F {
    type Reading = R;
}

/// Keeps what is worth keeping between rounds. Its futures may be dropped at any await.
pub(super) struct ModelAndData<'a, S: Source> {
    pub client: &'a Client,
    pub endpoint: Endpoint<'a>,
    source: Option<S>,
    reading: Option<Pin<Box<S::Reading>>>,
    data: Option<Dataset>,
    /// The data with places for its keys, in a task with tables.
    placed: Option<Dataset>,
    loaded: Option<Loaded>,
}

impl<S: Source> Drop for ModelAndData<'_, S> {
    fn drop(&mut self) {
        self.client.remember(self.endpoint.task, |memory| memory.loaded = self.loaded.take());
    }
}

impl<'a, S: Source> ModelAndData<'a, S> {
    pub fn new(client: &'a Client, endpoint: Endpoint<'a>, source: S) -> Self {
        let loaded = client.remember(endpoint.task, |memory| memory.loaded.take());
        Self {
            client,
            endpoint,
            source: Some(source),
            reading: None,
            data: None,
            placed: None,
            loaded,
        }
    }

    /// The last version's graph, once the data has been asked for.
    pub fn graph_with_data(&self) -> Option<&Graph> {
        self.loaded.as_ref().filter(|_| self.source.is_none()).map(|loaded| loaded.model.graph())
    }

    /// Downloads the plan's version, and the first time reads the data.
    pub async fn ready(
        &mut self,
        Plan { model: info, training, .. }: &Plan,
        purpose: Purpose,
        options: &FitOptions,
        reporter: &Reporter<'_>,
    ) -> Result<(Spread<'_>, &Dataset), Error> {
        reporter.report(Progress::Downloading { version: info.version }).await;
        let load =
            self.client.load(self.endpoint, (info, Some(training)), purpose, &mut self.loaded);
        let (Loaded { model, data: table, tables, .. }, weights) = load.await?;

        if let Some(source) = self.source.take() {
            let (graph, data) = (model.graph().clone(), table.clone());
            self.reading = Some(Box::pin(source(Wanted { graph, data, options: options.clone() })));
        }
        if let Some(reading) = &mut self.reading {
            let read = reading.await;
            self.reading = None;
            self.data = Some(read?);
        }
        let unread = || Error::Data("the data could not be read".into());
        let data = self.data.as_mut().ok_or_else(unread)?;
        bind_inputs(model.graph(), &mut data.inputs)?;
        let Some(tables) = tables else {
            return Ok((Spread { model, weights, keys: Vec::new() }, data));
        };
        let (placed, dense) = (self.placed.insert(data.clone()), (model.graph(), &weights[..]));
        Ok((tables.spread(self.client, self.endpoint, dense, &mut placed.inputs).await?, placed))
    }
}
