//! Warnings that follow from the graph itself, whichever tool wrote it.

use std::collections::HashMap;

use super::ports::Ports;
use crate::lower;
use crate::onnx::{DYNAMIC_ADVICE, EXPORT_LINE, proto};

/// A baked batch size that the module used as a number looks like any other constant.
pub fn baked_batch(ports: &Ports) -> Option<String> {
    let rows = ports.baked.as_ref()?.rows;
    let sign = if ports.joins_rows || ports.has_rows.contains(&false) {
        ", and the model combines the rows of a batch"
    } else if rows == 1 {
        ""
    } else {
        return None;
    };
    Some(format!(
        "A batch size of {rows} is baked in{sign}. If the module computes with the batch size, as \
         in x.size(0), arange, eye or std, export with {EXPORT_LINE}, {DYNAMIC_ADVICE}."
    ))
}

/// Logits laid out for PyTorch's `cross_entropy` can have a shape that fits Covey's by chance.
pub fn class_axis(graph: &proto::Graph, ports: &Ports) -> Option<String> {
    // The axis of each tensor's channels. Those that are not listed have them last.
    let mut channels: HashMap<&str, usize> = HashMap::new();
    for node in &graph.node {
        let before = node.input.iter().find_map(|name| channels.get(name.as_str()).copied());
        let axis = match node.op_type.as_str() {
            "Conv" => Some(1),
            "Transpose" => node.attribute.iter().find(|one| one.name == "perm").and_then(|order| {
                let from = before.unwrap_or(order.ints.len().saturating_sub(1));
                order.ints.iter().position(|&axis| axis == from as i64)
            }),
            _ => before.filter(|_| lower::keeps_axes(node)),
        };
        channels.extend(node.output.first().map(String::as_str).zip(axis));
    }
    let port = ports.outputs.iter().find(|port| {
        let last = port.row_shape.len();
        channels.get(port.name.as_str()).is_some_and(|axis| (1..last).contains(axis))
    })?;
    Some(format!(
        "Output \"{}\" seems to have its channels before its last axis. Covey's cross-entropy takes \
         classes on the last axis, and PyTorch's on axis 1. If these are class logits, return \
         logits.movedim(1, -1).",
        port.name
    ))
}
