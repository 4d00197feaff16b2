//! A task's embedding tables on this device: the shards that it has of one version, and a model with
//! room for the rows that its data names.

use std::time::Duration;

use bytes::Bytes;
use covey_engine::{Graph, Values};
use covey_model::LocalModel;
use covey_shared::encoding::Rows;
use covey_shared::table::{MOST_WHOLE_BYTES, Manifest, Shard};
use covey_shared::{Digest, ModelInfo};
use futures_util::future::try_join3;

use crate::download::Purpose;
use crate::platform::is_offline;
use crate::transport::{Endpoint, FIRST_PATIENCE};
use crate::{Client, Error};

/// A download that is cut short loses no more than this.
const UNSAVED_BYTES: usize = 8 << 20;
const FEWEST_ROWS: usize = 16;

pub(crate) struct Tables {
    task: String,
    info: ModelInfo,
    manifest: Manifest,
    /// By table and shard.
    held: Vec<Vec<Option<Bytes>>>,
    /// With how many rows each of its tables has.
    sized: Option<(LocalModel, usize)>,
}

/// A model with the rows for some inputs.
pub(crate) struct Spread<'a> {
    pub model: &'a mut LocalModel,
    pub weights: Vec<f32>,
    /// The key of each place, for all tables alike.
    pub keys: Vec<u64>,
}

impl Tables {
    /// Takes over the shards that have not changed `since` an earlier version of the same graph.
    pub fn new(
        task: &str,
        info: &ModelInfo,
        graph: &Graph,
        manifest: &[u8],
        since: Option<Self>,
    ) -> Result<Self, Error> {
        let own = graph.tables();
        let fits = |Manifest(all): &Manifest| {
            all.iter().map(|each| each.dim).eq(own.iter().map(|each| each.dim))
        };
        let manifest = Manifest::from_bytes(manifest).filter(fits);
        let manifest =
            manifest.ok_or_else(|| Error::Protocol("its tables do not fit its graph".into()))?;
        let mut held = Vec::new();
        for (index, table) in manifest.0.iter().enumerate() {
            let kept = |shard: &Shard| {
                let Self { manifest, held, .. } = since.as_ref()?;
                let at = manifest.0[index].shard_of(shard.first);
                (manifest.0[index].shards.get(at)? == shard).then(|| held[index][at].clone())?
            };
            held.push(table.shards.iter().map(kept).collect());
        }
        Ok(Self {
            task: task.into(),
            info: *info,
            manifest,
            held,
            sized: since.and_then(|old| old.sized),
        })
    }

    /// Gets every shard, unless the app lets the server see which ones it needs. This depends on no
    /// data. `fresh` has the version's other blobs that came from the network.
    pub async fn download(
        &mut self,
        client: &Client,
        endpoint: Endpoint<'_>,
        fresh: &[(Digest, Bytes)],
        purpose: Purpose,
    ) -> Result<(), Error> {
        let (mut wanted, mut bytes) = (Vec::new(), 0u64);
        for (index, table) in self.manifest.0.iter().enumerate().filter(|_| !client.policy.shards) {
            wanted.extend((0..table.shards.len()).map(|at| (index, at)));
            bytes = bytes.saturating_add(table.bytes());
        }
        if bytes > MOST_WHOLE_BYTES {
            return Err(Error::InvalidOptions(format!(
                "the task's tables have {} MiB, and a client downloads at most {} whole; the \
                 policy must allow fetching by shard",
                bytes >> 20,
                MOST_WHOLE_BYTES >> 20
            )));
        }
        self.save(client, fresh, Vec::new(), Purpose::Part);
        self.fetch(client, endpoint, wanted).await?;
        self.save(client, &[], Vec::new(), purpose);
        Ok(())
    }

    async fn fetch(
        &mut self,
        client: &Client,
        endpoint: Endpoint<'_>,
        mut wanted: Vec<(usize, usize)>,
    ) -> Result<(), Error> {
        wanted.retain(|&(table, at)| self.held[table][at].is_none());
        let (mut shards, mut unsaved, mut rest) = (Vec::new(), 0, wanted.chunks(3));
        while let Some(few) = rest.next() {
            let tables = &self.manifest.0;
            let get = async |index: usize| {
                let Some(&(table, at)) = few.get(index) else { return Ok(None) };
                client.blob(endpoint, tables[table].shards[at].digest).await.map(Some)
            };
            let got: [_; 3] = try_join3(get(0), get(1), get(2)).await?.into();
            for (&(table, at), (bytes, downloaded)) in few.iter().zip(got.into_iter().flatten()) {
                if downloaded {
                    unsaved += bytes.len();
                    shards.push((tables[table].shards[at].digest, Some(bytes.clone())));
                }
                self.held[table][at] = Some(bytes);
            }
            if unsaved > if rest.len() == 0 { 0 } else { UNSAVED_BYTES } {
                unsaved = 0;
                self.save(client, &[], std::mem::take(&mut shards), Purpose::Part);
            }
        }
        Ok(())
    }

    /// Adds what came from the network to what the cache has of this version.
    fn save(
        &self,
        client: &Client,
        fresh: &[(Digest, Bytes)],
        mut shards: Vec<(Digest, Option<Bytes>)>,
        purpose: Purpose,
    ) {
        if let Some(cache) = &client.cache {
            let all = self.manifest.0.iter().flat_map(|table| &table.shards);
            shards.extend(all.map(|shard| (shard.digest, None)));
            cache.save(&self.task, (&self.info, None), fresh, &shards, purpose.name());
        }
    }

    /// [`Self::spread`] outside a session, for the model that the version was loaded into.
    pub async fn serve(
        &mut self,
        client: &Client,
        dense: &mut LocalModel,
        inputs: &mut [(String, Values)],
    ) -> Result<&mut LocalModel, Error> {
        let patience = Some(if is_offline() { Duration::ZERO } else { FIRST_PATIENCE });
        let (task, weights) = (&self.task.clone(), dense.weights().await?);
        let endpoint = Endpoint { transport: &client.transport, task, patience, reporter: None };
        Ok(self.spread(client, endpoint, (dense.graph(), &weights), inputs).await?.model)
    }

    /// The model that had the rows for the last inputs.
    #[cfg(target_arch = "wasm32")]
    pub fn last_model(&self) -> Option<&LocalModel> {
        self.sized.as_ref().map(|(model, _)| model)
    }

    /// Puts places for the keys in `inputs`, and gives a model that has their rows there, and
    /// otherwise the `weights` of the model that the version was loaded into.
    pub async fn spread(
        &mut self,
        client: &Client,
        endpoint: Endpoint<'_>,
        (graph, weights): (&Graph, &[f32]),
        inputs: &mut [(String, Values)],
    ) -> Result<Spread<'_>, Error> {
        let (keys, used) = place_keys(graph, inputs)?;
        let mut wanted = Vec::new();
        for (index, (table, used)) in self.manifest.0.iter().zip(&used).enumerate() {
            let shards = (0..keys.len()).filter(|&place| used[place] && !table.shards.is_empty());
            wanted.extend(shards.map(|place| (index, table.shard_of(keys[place]))));
        }
        wanted.dedup();
        self.fetch(client, endpoint, wanted).await?;

        self.sized.take_if(|(_, rows)| *rows < keys.len());
        let (model, _) = match &mut self.sized {
            Some(sized) => sized,
            empty => {
                let rows = keys.len().next_power_of_two().max(FEWEST_ROWS);
                empty.insert((LocalModel::new(graph.with_rows(rows)?, client.backend).await?, rows))
            }
        };
        let (own, mut dense) = (graph.tables(), weights.iter());
        let mut all = vec![0.0; model.graph().parameter_count()];
        for parameter in model.graph().parameters() {
            let values = &mut all[parameter.range.clone()];
            let Some(index) = own.iter().position(|table| table.name == parameter.name) else {
                values.iter_mut().zip(dense.by_ref()).for_each(|(to, from)| *to = *from);
                continue;
            };
            let table = &self.manifest.0[index];
            for ((row, &key), &is_used) in values.chunks_mut(table.dim).zip(&keys).zip(&used[index])
            {
                if is_used {
                    let blob = self.held[index].get(table.shard_of(key)).and_then(Option::as_deref);
                    table.look_up(blob.unwrap_or_default(), key, row);
                }
            }
        }
        model.set_weights(&all).await?;
        Ok(Spread { model, weights: all, keys })
    }
}

/// Gives the keys in ascending order, and for each table which of them its inputs have.
fn place_keys(
    graph: &Graph,
    inputs: &mut [(String, Values)],
) -> Result<(Vec<u64>, Vec<Vec<bool>>), Error> {
    let (mut keys, mut columns) = (Vec::new(), Vec::new());
    for (name, values) in inputs {
        let port = graph.inputs().iter().position(|port| port.name == *name);
        let Some(port) = port.filter(|&port| graph.takes_keys(port)) else { continue };
        let start = keys.len();
        match values {
            Values::I64(all) => keys.extend(all.iter().map(|&key| key as u64)),
            Values::I32(all) => keys.extend(all.iter().map(|&key| key as u64)),
            // A float past 2²⁴ may have been another key before it was rounded.
            Values::F32(all)
                if all.iter().all(|key| key.fract() == 0.0 && key.abs() < 16_777_216.0) =>
            {
                keys.extend(all.iter().map(|&key| key as i32 as u64));
            }
            Values::F32(_) => {
                return Err(Error::Data(format!(
                    "input \"{name}\" takes keys, so give it whole numbers in a BigInt64Array or an Int32Array"
                )));
            }
        }
        columns.push((port, values, start..keys.len()));
    }
    // A heap sorts in far less code than a slice does, and a page downloads it.
    let mut sorted = std::collections::BinaryHeap::from(keys.clone()).into_sorted_vec();
    sorted.dedup();
    let tables = graph.tables();
    let mut used = vec![vec![false; sorted.len()]; tables.len()];
    for (port, values, range) in columns {
        let places =
            keys[range].iter().map(|&key| sorted.partition_point(|&other| other < key) as i32);
        let places: Vec<i32> = places.collect();
        for (_, used) in
            tables.iter().zip(&mut used).filter(|(table, _)| table.inputs.contains(&port))
        {
            places.iter().for_each(|&place| used[place as usize] = true);
        }
        *values = Values::I32(places);
    }
    Ok((sorted, used))
}

/// Each table's rows that differ between `old` and `new`, which are laid out as the graph's weights.
pub(crate) fn changed_rows(
    graph: &Graph,
    keys: &[u64],
    old: &[f32],
    new: &[f32],
    divisor: f32,
) -> Vec<Rows> {
    let mut all = Vec::new();
    for table in graph.tables() {
        let (dim, capacity) = (table.dim, keys.len());
        let mut rows = Rows {
            dim,
            keys: Vec::with_capacity(capacity).into(),
            values: Vec::with_capacity(capacity * dim).into(),
        };
        for parameter in graph.parameters().iter().filter(|each| each.name == table.name) {
            let [old, new] = [old, new].map(|weights| weights[parameter.range.clone()].chunks(dim));
            for ((&key, old), new) in
                keys.iter().zip(old).zip(new).filter(|((_, old), new)| old != new)
            {
                rows.keys.push(key);
                rows.values.extend(old.iter().zip(new).map(|(old, new)| (new - old) / divisor));
            }
        }
        all.push(rows);
    }
    all
}
