//! Gets a version of a task's model: from the device's cache where it can, else from the server.

use std::time::Duration;

use bytes::Bytes;
use covey_engine::{Graph, Values};
use covey_model::{LocalModel, data};
use covey_shared::training::Training;
use covey_shared::{Digest, ModelInfo};
use futures_util::future::{join, try_join3};

use crate::platform::{hash, is_offline, within};
use crate::tables::Tables;
use crate::transport::{Endpoint, FIRST_PATIENCE};
use crate::{Client, Error};

/// How long the server may take to name its version when a cached one could stand in.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(2);

/// Where to find a version, and how its run trains if the server has said so.
pub(crate) type Described = (ModelInfo, Option<Box<Training>>);

/// One version of a task's model, ready to predict.
pub struct SharedModel {
    pub model: LocalModel,
    pub version: u32,
    /// The task's `[data]`, as JSON.
    pub data: Bytes,
    /// The task's `[train]`, unless a server or a cache of the first release gave the version.
    pub training: Option<Training>,
    /// With any, `model` has no rows, and [`Self::for_inputs`] gives one that has.
    pub(crate) tables: Option<Tables>,
}

impl SharedModel {
    /// The model that takes these inputs, in which this replaces any keys. Rows come through `client`.
    pub async fn for_inputs(
        &mut self,
        client: &Client,
        inputs: &mut [(String, Values)],
    ) -> Result<&mut LocalModel, Error> {
        match &mut self.tables {
            Some(tables) => tables.serve(client, &mut self.model, inputs).await,
            None => Ok(&mut self.model),
        }
    }
}

/// What stays the same from one version to the next.
pub(crate) struct Loaded {
    pub model: LocalModel,
    /// The task's `[data]`, as JSON.
    pub data: Bytes,
    /// These follow the version, but keep the shards that it left alone.
    pub tables: Option<Tables>,
    /// Of the graph and of `[data]`.
    digests: [Digest; 2],
}

/// Why a version is wanted, which decides how long the cache keeps it.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Training,
    /// By the app, to predict with or to score.
    Asked,
    /// Some of its shards, which changes nothing else.
    Part,
}

impl Purpose {
    /// As `js/cache.ts` knows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Training => "training",
            Self::Asked => "asked",
            Self::Part => "part",
        }
    }
}

impl Client {
    /// Downloads that version, or else the one that the server has for data of this schema. With
    /// the server out of reach, gives a cached one.
    pub async fn model(
        &self,
        task: &str,
        version: Option<u32>,
        schema: Option<&str>,
    ) -> Result<SharedModel, Error> {
        let cached = self.cached(task, version, schema).await;
        let hurried = cached.is_some() || is_offline();
        let patience = Some(if hurried { Duration::ZERO } else { FIRST_PATIENCE });
        let endpoint = Endpoint { transport: &self.transport, task, patience, reporter: None };

        let limit = cached.is_some().then_some(PATIENCE_WITH_CACHE);
        let fresh = match within(limit, endpoint.model(version, schema)).await {
            Some(Ok(found)) => {
                if let (Some(cache), None) = (&self.cache, version) {
                    cache.serve(task, found.0.version, schema.unwrap_or_default());
                }
                self.shared(endpoint, found).await
            }
            Some(Err(error)) => Err(error),
            None => Err(self.transport.unreachable("it does not answer".into())),
        };
        match (fresh, cached) {
            (Err(Error::Network { .. }), Some(found)) => self.shared(endpoint, found).await,
            (fresh, _) => fresh,
        }
    }

    /// The cached version that can stand in for the server's answer.
    async fn cached(
        &self,
        task: &str,
        version: Option<u32>,
        schema: Option<&str>,
    ) -> Option<Described> {
        let cache = self.cache.as_ref()?;
        let found = cache.version(task, version, schema.unwrap_or_default()).await;
        if schema.is_none() || version.is_none() && found.is_some() {
            return found;
        }
        // The server has not said that this one suits the schema, so its own `[data]` must.
        let found = cache.version(task, version, "").await?;
        let own = data::parse(&cache.blob(found.0.data).await?).ok()?.schema;
        (own.as_deref() == schema || version.is_some() && own.is_none()).then_some(found)
    }

    async fn shared(
        &self,
        endpoint: Endpoint<'_>,
        (info, training): Described,
    ) -> Result<SharedModel, Error> {
        let mut loaded = None;
        self.load(endpoint, (&info, training.as_deref()), Purpose::Asked, &mut loaded).await?;
        let Loaded { model, data, tables, .. } = loaded.expect("it was just loaded");
        Ok(SharedModel {
            model,
            version: info.version,
            data,
            training: training.map(|training| *training),
            tables,
        })
    }

    /// Whether a version that is trained on is also the one that pages get, and so may stand in for
    /// the server. It is not while another is published.
    async fn is_served(&self, endpoint: Endpoint<'_>, info: &ModelInfo, purpose: Purpose) -> bool {
        if !matches!((purpose, &self.cache), (Purpose::Training, Some(cache)) if cache.works()) {
            return false;
        }
        let endpoint = Endpoint { patience: Some(Duration::ZERO), reporter: None, ..endpoint };
        let answer = within(Some(PATIENCE_WITH_CACHE), endpoint.model(None, None)).await;
        matches!(answer, Some(Ok((served, _))) if served.version == info.version)
    }

    /// Leaves that version in `slot`, reusing the graph that is there, and gives its weights,
    /// with this device's local parameters among them.
    pub(crate) async fn load<'a>(
        &self,
        endpoint: Endpoint<'_>,
        (info, training): (&ModelInfo, Option<&Training>),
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
        let weights = async {
            let is_served = self.is_served(endpoint, info, purpose);
            let (weights, is_served) = join(self.blob(endpoint, info.weights), is_served).await;
            Ok::<_, Error>((weights?, is_served))
        };
        let (loaded, (weights, is_served)) = match slot {
            Some(loaded) => (loaded, weights.await?),
            empty => {
                let (graph, data) =
                    (self.blob(endpoint, info.graph), self.blob(endpoint, info.data));
                let (graph, data, weights) = try_join3(graph, data, weights).await?;
                let data = note(info.data, data);
                let graph = Graph::from_bytes(&note(info.graph, graph))?.with_local()?;
                let model = LocalModel::new(graph, self.backend).await?;
                (empty.insert(Loaded { model, data, tables: None, digests }), weights)
            }
        };
        if let (Some(cache), true) = (&self.cache, is_served) {
            for schema in ["", &data::parse(&loaded.data)?.schema.unwrap_or_default()] {
                cache.serve(endpoint.task, info.version, schema);
            }
        }
        let weights = info.read_weights(&note(info.weights, weights));
        if let Some(digest) = info.tables {
            let manifest = note(digest, self.blob(endpoint, digest).await?);
            let tables = Tables::new(
                endpoint.task,
                info,
                loaded.model.graph(),
                &manifest,
                loaded.tables.take(),
            )?;
            loaded.tables.insert(tables).download(self, endpoint, &fresh, purpose).await?;
        } else if !loaded.model.graph().tables().is_empty() {
            return Err(Error::Protocol("its graph has tables, and its version has none".into()));
        } else if let Some(cache) = &self.cache {
            cache.save(endpoint.task, (info, training), &fresh, &[], purpose.name());
        }
        let weights =
            self.device_state.add_local(endpoint.task, loaded.model.graph(), weights).await?;
        loaded.model.set_weights(&weights).await?;
        Ok((loaded, weights))
    }

    /// Also says whether it came from the network. A cached blob that is damaged counts as missing.
    pub(crate) async fn blob(
        &self,
        endpoint: Endpoint<'_>,
        digest: Digest,
    ) -> Result<(Bytes, bool), Error> {
        if let Some(cache) = &self.cache
            && let Some(bytes) = cache.blob(digest).await
            && hash(&bytes).await == digest
        {
            return Ok((bytes, false));
        }
        Ok((endpoint.blob(digest).await?, true))
    }
}
