//! Runs a graph with embedding tables, on a model that holds just the rows that its data names.

use covey_client::{Downloader, Tables};
use covey_engine::{Backend, Graph, Values};
use covey_model::LocalModel;
use covey_shared::encoding::Rows;

use crate::error::Error;

const FEWEST_ROWS: usize = 16;

pub(crate) struct RowModel {
    backend: Backend,
    /// The model for the last inputs, with how many rows each of its tables has.
    pub sized: Option<(LocalModel, usize)>,
}

/// A model with the rows for some inputs.
pub(crate) struct Spread<'a> {
    pub model: &'a mut LocalModel,
    pub weights: Vec<f32>,
    /// The key of each row, for all tables alike.
    pub keys: Vec<u64>,
}

impl RowModel {
    pub fn new(backend: Backend) -> Self {
        Self { backend, sized: None }
    }

    /// Puts indices for the keys in `inputs`, and gives a model that has their rows there, and
    /// otherwise the `weights` of the model that the version was loaded into.
    pub async fn spread(
        &mut self,
        tables: &mut Tables,
        downloader: Downloader<'_>,
        (graph, weights): (&Graph, &[f32]),
        inputs: &mut [(String, Values)],
    ) -> Result<Spread<'_>, Error> {
        let (keys, used) = index_keys(graph, inputs)?;
        tables.fetch_keys(downloader, &keys, &used).await?;

        self.sized.take_if(|(_, rows)| *rows < keys.len());
        let (model, _) = match &mut self.sized {
            Some(sized) => sized,
            empty => {
                let rows = keys.len().next_power_of_two().max(FEWEST_ROWS);
                empty.insert((LocalModel::new(graph.with_rows(rows)?, self.backend).await?, rows))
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
            let rows = values.chunks_mut(own[index].dim).zip(&keys).zip(&used[index]);
            for ((row, &key), _) in rows.filter(|&(_, &is_used)| is_used) {
                tables.look_up(index, key, row);
            }
        }
        model.set_weights(&all).await?;
        Ok(Spread { model, weights: all, keys })
    }
}

/// Gives the keys in ascending order, and for each table which of them its inputs have.
fn index_keys(
    graph: &Graph,
    inputs: &mut [(String, Values)],
) -> Result<(Vec<u64>, Vec<Vec<bool>>), covey_model::Error> {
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
                return Err(covey_model::Error::Data(format!(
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
        let indices =
            keys[range].iter().map(|&key| sorted.partition_point(|&other| other < key) as i32);
        let indices: Vec<i32> = indices.collect();
        for (_, used) in
            tables.iter().zip(&mut used).filter(|(table, _)| table.inputs.contains(&port))
        {
            indices.iter().for_each(|&index| used[index as usize] = true);
        }
        *values = Values::I32(indices);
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
