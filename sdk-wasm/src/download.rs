//! Gets a version of a task's model: from the device's cache where it can, else from the server.

use std::time::Duration;

use bytes::Bytes;
use covey_engine::Graph;
use covey_shared::Digest;
use covey_shared::wire::ModelInfo;
use futures_util::future::try_join3;

use crate::platform::{hash, is_offline, within};
use crate::transport::{Endpoint, FIRST_PATIENCE};
use crate::{Client, Error, LocalModel};

/// How long the server may take to name its version when a cached one could stand in.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(2);

/// One version of a task's model, ready to predict.
pub struct SharedModel {
    pub model: LocalModel,
    pub version: u32,
    /// The task's `[data]`, as JSON.
    pub data: Bytes,
}

/// What stays the same from one version to the next.
pub(crate) struct Loaded {
    pub model: LocalModel,
    /// The task's `[data]`, as JSON.
    pub data: Bytes,
    /// Of the graph and of `[data]`.
    digests: [Digest; 2],
}

/// Why a version is wanted, which decides how long the cache keeps it.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Training,
    Latest,
    Numbered,
}

impl Client {
    /// Downloads that version, or the latest. With the server out of reach, gives a cached one.
    pub async fn model(&self, task: &str, version: Option<u32>) -> Result<SharedModel, Error> {
        let cached = match &self.cache {
            Some(cache) => cache.version(task, version).await,
            None => None,
        };
        let hurried = cached.is_some() || is_offline();
        let patience = Some(if hurried { Duration::ZERO } else { FIRST_PATIENCE });
        let endpoint = Endpoint { transport: &self.transport, task, patience, reporter: None };
        let purpose = if version.is_some() { Purpose::Numbered } else { Purpose::Latest };

        let limit = cached.is_some().then_some(PATIENCE_WITH_CACHE);
        let fresh = match within(limit, endpoint.model(version)).await {
            Some(Ok(info)) => self.shared(endpoint, &info, purpose).await,
            Some(Err(error)) => Err(error),
            None => Err(self.transport.unreachable("it does not answer".into())),
        };
        match (fresh, cached) {
            (Err(Error::Network { .. }), Some(info)) => self.shared(endpoint, &info, purpose).await,
            (fresh, _) => fresh,
        }
    }

    async fn shared(
        &self,
        endpoint: Endpoint<'_>,
        info: &ModelInfo,
        purpose: Purpose,
    ) -> Result<SharedModel, Error> {
        let mut loaded = None;
        self.load(endpoint, info, purpose, &mut loaded).await?;
        let Loaded { model, data, .. } = loaded.expect("it was just loaded");
        Ok(SharedModel { model, version: info.version, data })
    }

    /// Leaves that version in `slot`, reusing the graph that is there, and gives its weights.
    pub(crate) async fn load<'a>(
        &self,
        endpoint: Endpoint<'_>,
        info: &ModelInfo,
        purpose: Purpose,
        slot: &'a mut Option<Loaded>,
    ) -> Result<(&'a mut Loaded, Vec<f32>), Error> {
        let digests = [info.graph, info.data];
        slot.take_if(|loaded| loaded.digests != digests);
        let mut fresh = Vec::new();
        let mut note = |digest, (bytes, downloaded): (Bytes, bool)| {
            fresh.extend(downloaded.then(|| (digest, bytes.clone())));
            bytes
        };
        let weights = self.blob(endpoint, info.weights);
        let (loaded, weights) = match slot {
            Some(loaded) => (loaded, weights.await?),
            empty => {
                let (graph, data) =
                    (self.blob(endpoint, info.graph), self.blob(endpoint, info.data));
                let (graph, data, weights) = try_join3(graph, data, weights).await?;
                let data = note(info.data, data);
                let graph = Graph::from_skeleton(&note(info.graph, graph))?;
                let model = LocalModel::new(graph, self.backend).await?;
                (empty.insert(Loaded { model, data, digests }), weights)
            }
        };
        let weights = info.read_weights(&note(info.weights, weights));
        if let Some(cache) = &self.cache {
            let how = match purpose {
                Purpose::Training => "training",
                Purpose::Latest => "latest",
                Purpose::Numbered => "numbered",
            };
            cache.save(endpoint.task, info, &fresh, how);
        }
        loaded.model.set_weights(&weights).await?;
        Ok((loaded, weights))
    }

    /// Also says whether it came from the network. A cached blob that is damaged counts as missing.
    async fn blob(&self, endpoint: Endpoint<'_>, digest: Digest) -> Result<(Bytes, bool), Error> {
        if let Some(cache) = &self.cache
            && let Some(bytes) = cache.blob(digest).await
            && hash(&bytes).await == digest
        {
            return Ok((bytes, false));
        }
        Ok((endpoint.blob(digest).await?, true))
    }
}
