//! Marks the nodes whose gradient at a tie depends on the call that they came from, which only the
//! default exporter's notes tell.

use crate::onnx::notes::{self, Call};
use crate::onnx::proto;

pub fn mark_ties(graph: &mut proto::Graph) {
    for node in &mut graph.node {
        let Some(call) = Call::of(node) else { continue };
        let goes_first = match (node.op_type.as_str(), call.function) {
            ("Max" | "Min", function) => function.starts_with("clamp"),
            // With one bound it can be nothing else, and needs no mark.
            ("Clip", "clamp") => node.input.len() == 3 && !node.input[1].is_empty(),
            // Without an axis, equal values share the gradient.
            ("ReduceMax" | "ReduceMin", "max" | "min") => {
                call.arguments().nth(1).is_some_and(|axis| !axis.is_empty())
            }
            // An adaptive pool down to one value is written as `amax`.
            ("ReduceMax", "amax") => {
                let mut all = node.metadata_props.iter().map(|note| &note.value);
                all.any(|text| {
                    text.contains("AdaptiveMaxPool") || text.contains("adaptive_max_pool")
                })
            }
            _ => false,
        };
        if goes_first {
            notes::set(node, notes::FIRST, String::new());
        }
    }
}
