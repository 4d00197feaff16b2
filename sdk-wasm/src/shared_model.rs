//! One version of a task's model on the engine.

use bytes::Bytes;
use covey_client::{Client, DeviceState, Error as ClientError, Tables, Version};
use covey_engine::{Backend, Graph, Values};
use covey_model::LocalModel;
use covey_shared::training::Training;

use crate::error::Error;
use crate::local;
use crate::tables::RowModel;

/// A version that is ready to predict.
pub struct SharedModel {
    pub model: LocalModel,
    pub version: u32,
    /// The task's `[data]`, as JSON.
    pub data: Bytes,
    pub training: Option<Training>,
    /// With any, `model` has no rows, and [`Self::for_inputs`] gives one that has.
    pub(crate) tables: Option<TaskTables>,
}

/// A version's tables outside a session.
pub(crate) struct TaskTables {
    task: String,
    shards: Tables,
    pub rows: RowModel,
}

impl TaskTables {
    /// Gives a model with the rows for these inputs, and otherwise the weights of `dense`.
    pub async fn serve(
        &mut self,
        client: &Client,
        dense: &mut LocalModel,
        inputs: &mut [(String, Values)],
    ) -> Result<&mut LocalModel, Error> {
        let (weights, downloader) = (dense.weights().await?, client.downloader(&self.task));
        let spread =
            self.rows.spread(&mut self.shards, downloader, (dense.graph(), &weights), inputs);
        Ok(spread.await?.model)
    }
}

/// The model for a version that came with its graph.
pub(crate) async fn new_model(graph: &[u8], backend: Backend) -> Result<LocalModel, Error> {
    let graph = Graph::from_bytes(graph)?;
    #[cfg(not(target_arch = "wasm32"))]
    graph.check_runs()?;
    Ok(LocalModel::new(graph.with_local()?, backend).await?)
}

/// Gives the model that version's weights, with this device's local parameters among them, and
/// returns them.
pub(crate) async fn set_version(
    model: &mut LocalModel,
    version: &Version,
    device_state: &DeviceState,
    task: &str,
) -> Result<Vec<f32>, Error> {
    let own = model.graph().tables();
    match &version.manifest {
        Some(all) if !all.0.iter().map(|each| each.dim).eq(own.iter().map(|each| each.dim)) => {
            return Err(ClientError::unfitting_tables().into());
        }
        None if !own.is_empty() => {
            let fault = "its graph has tables, and its version has none";
            return Err(ClientError::Protocol(fault.into()).into());
        }
        _ => {}
    }
    let weights = local::add(device_state, task, model.graph(), version.weights()).await?;
    model.set_weights(&weights).await?;
    Ok(weights)
}

impl SharedModel {
    /// Downloads that version, or else the one that the server has for data of this schema.
    pub async fn download(
        client: &Client,
        backend: Backend,
        task: &str,
        version: Option<u32>,
        schema: Option<&str>,
    ) -> Result<Self, ClientError> {
        let load = async |version: &Version| Ok(Self::new(client, backend, task, version).await?);
        let (this, shards) = client.downloader(task).model(version, schema, load).await?;
        Ok(this.with_shards(task, shards, backend))
    }

    pub(crate) async fn new(
        client: &Client,
        backend: Backend,
        task: &str,
        version: &Version,
    ) -> Result<Self, Error> {
        let mut model = new_model(version.graph.as_deref().unwrap_or_default(), backend).await?;
        set_version(&mut model, version, &client.device_state, task).await?;
        let (data, training) = (version.data.clone(), version.training.clone());
        Ok(Self { model, version: version.info.version, data, training, tables: None })
    }

    pub(crate) fn with_shards(self, task: &str, shards: Option<Tables>, backend: Backend) -> Self {
        let tables =
            |shards| TaskTables { task: task.into(), shards, rows: RowModel::new(backend) };
        Self { tables: shards.map(tables), ..self }
    }

    /// The model that takes these inputs, in which this replaces any keys. Rows come through `client`.
    pub async fn for_inputs(
        &mut self,
        client: &Client,
        inputs: &mut [(String, Values)],
    ) -> Result<&mut LocalModel, ClientError> {
        match &mut self.tables {
            Some(tables) => Ok(tables.serve(client, &mut self.model, inputs).await?),
            None => Ok(&mut self.model),
        }
    }

    /// Gives the model that device's local values, in place of another's.
    pub async fn personalize(
        &mut self,
        device_state: &DeviceState,
        task: &str,
    ) -> Result<(), ClientError> {
        let model = &mut self.model;
        let all = model.weights().await.map_err(Error::from)?;
        let shared = local::part(model.graph(), &all, false);
        let own = local::add(device_state, task, model.graph(), shared).await?;
        Ok(model.set_weights(&own).await.map_err(Error::from)?)
    }
}
