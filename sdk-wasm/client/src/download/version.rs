//! Gets a version's blobs, and has the cache keep them once they have loaded.

use std::time::Duration;

use bytes::Bytes;
use covey_shared::data::Data;
use covey_shared::table::Manifest;
use covey_shared::training::Training;
use covey_shared::wire::Described;
use covey_shared::{Digest, ModelInfo};
use futures_util::future::{join, try_join, try_join3};

use super::blobs::Downloader;
use super::tables::Tables;
use crate::cache::Purpose;
use crate::error::Error;
use crate::platform::within;
use crate::transport::Endpoint;

/// How long the server may take to name its version when a cached one could stand in.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(2);

/// One version of a task's model, as the server has it.
pub struct Version {
    pub info: ModelInfo,
    /// The task's `[train]`, unless a server or a cache of the first release gave the version.
    pub training: Option<Training>,
    /// `None` if the trainer has it already.
    pub graph: Option<Bytes>,
    /// The task's `[data]`, as JSON.
    pub data: Bytes,
    /// The task's embedding tables, if it has any.
    pub manifest: Option<Manifest>,
    weights: Bytes,
    /// The blobs that came from the network.
    fresh: Vec<(Digest, Bytes)>,
    purpose: Purpose,
    is_served: bool,
}

impl Version {
    /// The shared parameters, in the graph's order.
    pub fn weights(&self) -> Vec<f32> {
        self.info.read_weights(&self.weights)
    }
}

/// What the next version may have in common with the last, apart from its graph.
#[derive(Default)]
pub(crate) struct Retained {
    data: Option<(Digest, Bytes)>,
    pub tables: Option<Tables>,
}

fn schema_of(data: &[u8]) -> Option<Option<String>> {
    Data::from_json(data).ok().map(|data| data.schema)
}

impl Downloader<'_> {
    /// Downloads that version, or else the one that the server has for data of this schema, and
    /// gives what `load` makes of it. With the server out of reach, it takes a cached one.
    pub async fn model<T>(
        mut self,
        version: Option<u32>,
        schema: Option<&str>,
        load: impl AsyncFn(&Version) -> Result<T, Error>,
    ) -> Result<(T, Option<Tables>), Error> {
        let cached = self.cached(version, schema).await;
        if cached.is_some() {
            self.endpoint.patience = Some(Duration::ZERO);
        }
        let get = async |described| {
            let mut retained = Retained::default();
            let version = self.version(described, Purpose::Asked, false, &retained).await?;
            let loaded = load(&version).await?;
            self.keep(version, &mut retained).await?;
            Ok((loaded, retained.tables))
        };
        let (endpoint, limit) = (self.endpoint, cached.is_some().then_some(PATIENCE_WITH_CACHE));
        let fresh = match within(endpoint.platform(), limit, endpoint.model(version, schema)).await
        {
            Some(Ok(found)) => {
                if let (Some(cache), None) = (self.cache, version) {
                    cache.serve(endpoint.task, found.0.version, schema.unwrap_or_default());
                }
                get(found).await
            }
            Some(Err(error)) => Err(error),
            None => Err(endpoint.transport.unreachable("it does not answer".into())),
        };
        match (fresh, cached) {
            (Err(Error::Network { .. }), Some(found)) => get(found).await,
            (fresh, _) => fresh,
        }
    }

    /// The cached version that can stand in for the server's answer.
    async fn cached(self, version: Option<u32>, schema: Option<&str>) -> Option<Described> {
        let (cache, task) = (self.cache?, self.endpoint.task);
        let found = cache.version(task, version, schema.unwrap_or_default()).await;
        if schema.is_none() || version.is_none() && found.is_some() {
            return found;
        }
        // The server has not said that this one suits the schema, so its own `[data]` must.
        let found = cache.version(task, version, "").await?;
        let own = schema_of(&cache.blob(self.endpoint.platform(), found.0.data).await?)?;
        (own.as_deref() == schema || version.is_some() && own.is_none()).then_some(found)
    }

    /// What the cache needs of a version that is trained on. One is whether pages get it too, so
    /// that it may stand in for the server, which they do not while another is published. The other
    /// is the task's own `[train]`, since a round's has the scheduled learning rate.
    async fn for_cache(self, version: u32, purpose: Purpose) -> (bool, Option<Box<Training>>) {
        if purpose != Purpose::Training || self.cache.is_none() {
            return (false, None);
        }
        let endpoint = Endpoint { patience: Some(Duration::ZERO), reporter: None, ..self.endpoint };
        for number in [None, Some(version)] {
            let answer = endpoint.model(number, None);
            match within(endpoint.platform(), Some(PATIENCE_WITH_CACHE), answer).await {
                Some(Ok((info, own))) if info.version == version => return (number.is_none(), own),
                None => break,
                _ => {}
            }
        }
        (false, None)
    }

    /// Gets all of a version but its shards. [`Self::keep`] must follow, once it has loaded.
    pub(crate) async fn version(
        self,
        (info, training): Described,
        purpose: Purpose,
        has_graph: bool,
        retained: &Retained,
    ) -> Result<Version, Error> {
        let known = retained.data.as_ref().filter(|(digest, _)| has_graph && *digest == info.data);
        let graph_and_data = async {
            let Some((_, data)) = known else {
                let (graph, data) = try_join(self.blob(info.graph), self.blob(info.data)).await?;
                return Ok((Some(graph), data));
            };
            Ok((None, (data.clone(), false)))
        };
        let weights = async {
            let (weights, for_cache) =
                join(self.blob(info.weights), self.for_cache(info.version, purpose)).await;
            Ok::<_, Error>((weights?, for_cache))
        };
        let manifest = async {
            let Some(digest) = info.tables else { return Ok(None) };
            Ok(Some((digest, self.blob(digest).await?)))
        };
        let ((graph, data), (weights, (is_served, own)), manifest) =
            try_join3(graph_and_data, weights, manifest).await?;
        let mut fresh = Vec::new();
        let mut note = |digest, (bytes, downloaded): (Bytes, bool)| {
            fresh.extend(downloaded.then(|| (digest, bytes.clone())));
            bytes
        };
        let manifest = manifest.map(|(digest, blob)| {
            Manifest::from_bytes(&note(digest, blob)).ok_or_else(Error::unfitting_tables)
        });
        Ok(Version {
            info,
            training: own.or(training).map(|training| *training),
            manifest: manifest.transpose()?,
            graph: graph.map(|graph| note(info.graph, graph)),
            data: note(info.data, data),
            weights: note(info.weights, weights),
            fresh,
            purpose,
            is_served,
        })
    }

    /// Gets the version's tables, and has the cache keep it. A version that cannot be loaded must
    /// not take the place of one that can.
    pub(crate) async fn keep(self, version: Version, retained: &mut Retained) -> Result<(), Error> {
        let Version { info, training, data, manifest, fresh, purpose, is_served, .. } = version;
        let task = self.endpoint.task;
        if let (Some(cache), true) = (self.cache, is_served) {
            for schema in ["", &schema_of(&data).flatten().unwrap_or_default()] {
                cache.serve(task, info.version, schema);
            }
        }
        retained.data = Some((info.data, data));
        let since = retained.tables.take();
        if let Some(manifest) = manifest {
            let tables = retained.tables.insert(Tables::new(info, manifest, since));
            tables.download(self, &fresh, purpose).await?;
        } else if let Some(cache) = self.cache {
            cache.save(task, (&info, training.as_ref()), &fresh, &[], purpose).await;
        }
        Ok(())
    }
}
