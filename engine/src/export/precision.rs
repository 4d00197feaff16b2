//! Refuses a model that needs float64, which the engine computes as float32.
//!
//! The difference is only rounding, until a value is made whole. A hash then gives another number.

use std::collections::HashSet;

use super::findings::label;
use crate::error::{Result, ensure};
use crate::onnx::proto;

pub fn check(graph: &proto::Graph) -> Result<()> {
    // What depends on the values of the inputs, and which of that is float64.
    let mut data: HashSet<&str> = graph.input.iter().map(|port| &port.name[..]).collect();
    let mut doubles = HashSet::new();
    for node in &graph.node {
        let operator = node.op_type.as_str();
        let reads = |set: &HashSet<&str>| node.input.iter().any(|name| set.contains(&name[..]));
        if matches!(operator, "Shape" | "Size") || !reads(&data) {
            continue;
        }
        let to = node.attribute.iter().find(|one| one.name == "to").map(|to| to.i() as i32);
        let rounds = matches!(operator, "Mod" | "Floor" | "Ceil" | "Round")
            || to.is_some_and(|to| proto::INTEGERS.contains(&to));
        ensure!(
            !(rounds && reads(&doubles)),
            "\"{}\" rounds a float64 value, which Covey holds as float32; compute it with integers, \
             which are exact, or in float32",
            label(node)
        );
        let is_double = match operator {
            "Cast" => to == Some(proto::DOUBLE),
            "CastLike" => node.input.last().is_some_and(|like| doubles.contains(&like[..])),
            "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => false,
            "IsNaN" | "IsInf" | "ArgMax" | "ArgMin" => false,
            _ => reads(&doubles),
        };
        for name in &node.output {
            data.insert(name);
            if is_double {
                doubles.insert(name);
            }
        }
    }
    Ok(())
}
