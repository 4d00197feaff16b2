//! A task's local parameters, which are trained on this device and stay in its state.

use covey_client::{DeviceState, Error, LOCAL_RECORD};
use covey_engine::{Graph, Parameter};
use covey_shared::{Digest, weights};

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

/// A version's weights with this device's local values among them, or else the initial ones.
pub async fn add(
    device_state: &DeviceState,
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
    let record = device_state.read(task, LOCAL_RECORD).await?.unwrap_or_default();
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

/// What to store of all these weights: `layout`, and then the local values as little-endian `f32`s.
pub fn record(graph: &Graph, all: &[f32]) -> Option<Vec<u8>> {
    local(graph).next()?;
    Some([&layout(graph).0[..], &weights::to_bytes(&part(graph, all, true))].concat())
}
