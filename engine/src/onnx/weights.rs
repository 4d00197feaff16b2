//! Moves the values of the trained parameters between a graph and the flat weights.

use super::{proto, tensor};
use crate::Parameter;
use crate::error::Result;

/// Pairs each parameter with its tensor.
fn tensors<'a>(
    graph: &'a mut proto::Graph,
    parameters: &'a [Parameter],
) -> impl Iterator<Item = (&'a mut proto::Tensor, &'a Parameter)> {
    let mut parameters = parameters.iter().peekable();
    graph.initializer.iter_mut().filter_map(move |tensor| {
        let parameter = parameters.next_if(|parameter| parameter.name == tensor.name)?;
        Some((tensor, parameter))
    })
}

/// Moves the parameters' values out of the graph, which is stored without them.
pub fn take(graph: &mut proto::Graph, parameters: &[Parameter]) -> Result<Vec<f32>> {
    let mut weights = Vec::new();
    for (tensor, _) in tensors(graph, parameters) {
        weights.extend_from_slice(&tensor::floats(tensor)?);
        tensor.raw_data = Vec::new();
        tensor.float_data = Vec::new();
    }
    weights.shrink_to_fit();
    Ok(weights)
}

/// The reverse of [`take`].
pub fn put(graph: &mut proto::Graph, parameters: &[Parameter], weights: &[f32]) {
    for (tensor, parameter) in tensors(graph, parameters) {
        tensor.raw_data = tensor::bytes(&weights[parameter.range.clone()]);
        tensor.float_data = Vec::new();
    }
}
