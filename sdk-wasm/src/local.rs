//! A task's local parameters, which are trained on this device and stay in its state.

use covey_engine::{Graph, Parameter};
use covey_model::LocalModel;
use covey_shared::{Digest, weights};

use crate::{DeviceState, Error};

/// The kind of record: [`layout`], and then the values as little-endian `f32`s.
const KIND: &str = "local";

fn local(graph: &Graph) -> impl Iterator<Item = &Parameter> {
    graph.parameters().iter().filter(|each| each.local)
}

/// Stands for the local parameters' names, shapes and initial values. Trained ones outlast any other
/// change.
fn layout(graph: &Graph) -> Digest {
    let mut bytes = weights::to_bytes(&part(graph, graph.initial_weights(), true));
    for Parameter { name, shape, .. } in local(graph) {
        for &number in [name.len(), shape.len()].iter().chain(shape) {
            bytes.extend((number as u32).to_le_bytes());
        }
        bytes.extend(name.as_bytes());
    }
    Digest::of(&bytes)
}

/// Of values laid out as the graph's weights, those of the shared or of the local parameters.
pub(crate) fn part(graph: &Graph, values: &[f32], local: bool) -> Vec<f32> {
    let mut part = Vec::new();
    for each in graph.parameters().iter().filter(|each| each.local == local && !each.table) {
        part.extend_from_slice(&values[each.range.clone()]);
    }
    part
}

impl DeviceState {
    /// Gives one of the task's models this device's local values, in place of another's.
    pub async fn personalize(&self, task: &str, model: &mut LocalModel) -> Result<(), Error> {
        let all = model.weights().await?;
        let own = self.add_local(task, model.graph(), part(model.graph(), &all, false)).await?;
        Ok(model.set_weights(&own).await?)
    }

    /// A version's weights with this device's local values among them, or else the initial ones.
    pub(crate) async fn add_local(
        &self,
        task: &str,
        graph: &Graph,
        shared: Vec<f32>,
    ) -> Result<Vec<f32>, Error> {
        if local(graph).next().is_none() {
            return Ok(shared);
        }
        let mut own = part(graph, graph.initial_weights(), true);
        if shared.len() + own.len() != graph.parameter_count() {
            return Err(Error::Protocol("its weights do not fit its graph".into()));
        }
        let record = self.read(task, KIND).await?.unwrap_or_default();
        if let Some(bytes) = record.strip_prefix(&layout(graph).0)
            && bytes.len() == 4 * own.len()
        {
            own = weights::from_bytes(bytes);
        }
        let mut parts = [shared.into_iter(), own.into_iter()];
        let mut all = Vec::with_capacity(graph.parameter_count());
        for each in graph.parameters() {
            all.extend(parts[usize::from(each.local)].by_ref().take(each.range.len()));
        }
        Ok(all)
    }

    /// Stores the local values among all these weights.
    pub(crate) async fn keep_local(
        &self,
        task: &str,
        graph: &Graph,
        all: &[f32],
    ) -> Result<(), Error> {
        if local(graph).next().is_none() {
            return Ok(());
        }
        let values = weights::to_bytes(&part(graph, all, true));
        self.write(task, KIND, [&layout(graph).0[..], &values].concat()).await
    }
}
