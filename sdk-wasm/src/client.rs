//! A client of one aggregator.

use std::collections::HashMap;
use std::sync::Mutex;

use covey_engine::{Backend, Dataset, Graph};
use covey_shared::data::Data;
use covey_shared::secagg::client::Policy;
use covey_shared::wire::Reply;
use covey_shared::{CohortId, Digest, Ticket};
use futures_util::future::{AbortRegistration, try_join};

use crate::train::{self, TrainOptions, TrainResult};
use crate::transport::{Endpoint, FIRST_PATIENCE, Transport};
use crate::{Error, LocalModel, Progress, TokenSource};

pub struct ClientOptions {
    pub token: Option<TokenSource>,
    pub backend: Backend,
    pub policy: Policy,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { token: None, backend: Backend::Auto, policy: Policy::default() }
    }
}

/// One version of a task's model, ready to predict.
pub struct SharedModel {
    pub model: LocalModel,
    pub version: u32,
    pub classes: Vec<String>,
}

pub struct Client {
    pub(crate) transport: Transport,
    pub(crate) backend: Backend,
    pub(crate) policy: Policy,
    /// By task, a cohort that may have counted this client while the server was out of reach.
    pub(crate) unconfirmed: Mutex<HashMap<String, (CohortId, Ticket)>>,
}

impl Client {
    /// Makes no request.
    pub fn connect(server: &str, options: ClientOptions) -> Result<Self, Error> {
        let ClientOptions { token, backend, policy } = options;
        Ok(Self {
            transport: Transport::new(server, token)?,
            backend,
            policy,
            unconfirmed: Mutex::default(),
        })
    }

    /// Contributes to rounds of `task` until the options are met or the task takes no more.
    /// `data` is first polled once the client is admitted.
    pub async fn train(
        &self,
        task: &str,
        data: impl Future<Output = Result<Dataset, Error>>,
        options: &TrainOptions,
        stop: AbortRegistration,
        on_progress: impl FnMut(Progress),
    ) -> Result<TrainResult, Error> {
        train::run(self, task, data, options, stop, on_progress).await
    }

    /// Downloads that version, or the latest.
    pub async fn model(&self, task: &str, version: Option<u32>) -> Result<SharedModel, Error> {
        let endpoint =
            Endpoint { transport: &self.transport, task, patience: Some(FIRST_PATIENCE) };
        let Reply::Model(info) = endpoint.model(version).await? else {
            return Err(Error::unexpected_reply("a request for a model"));
        };
        let (mut model, bytes) =
            try_join(self.load_graph(endpoint, info.graph), endpoint.blob(info.weights)).await?;
        model.set_weights(&info.read_weights(&bytes)).await?;
        let data = Data::from_json(&endpoint.blob(info.data).await?)
            .map_err(|error| Error::Protocol(format!("its `[data]` cannot be read: {error}")))?;
        Ok(SharedModel { model, version: info.version, classes: data.classes.unwrap_or_default() })
    }

    pub(crate) async fn load_graph(
        &self,
        endpoint: Endpoint<'_>,
        graph: Digest,
    ) -> Result<LocalModel, Error> {
        let graph = Graph::from_skeleton(&endpoint.blob(graph).await?)?;
        LocalModel::new(graph, self.backend).await
    }
}
