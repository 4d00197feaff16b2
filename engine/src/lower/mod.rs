//! Lowers an ONNX graph to primitives for one batch size, folding whatever is known by then.
//!
//! Each submodule lists its operators in a table. A lowering describes the forward pass only.

mod batch;
mod constant;
mod elementwise;
mod linear;
mod node;
mod reduce;
mod shape;
mod window;

use std::collections::{HashMap, HashSet};

pub use batch::{Baked, Reshapes};
use node::{Node, Outputs, Value};

use crate::error::{Error, Result, ensure, invalid};
use crate::ir::{Id, Op, Tape};
use crate::onnx::tensor::Known;
use crate::onnx::{self, proto};
use crate::{Element, Parameter, Port, limits};

type Lowering = fn(&mut Node) -> Result<Outputs>;
type Table = &'static [(&'static str, Lowering)];

const TABLES: &[Table] = &[
    constant::OPERATORS,
    constant::FOLDED_ONLY,
    elementwise::OPERATORS,
    linear::OPERATORS,
    reduce::OPERATORS,
    shape::OPERATORS,
    window::OPERATORS,
];

fn find(tables: &[Table], node: &proto::Node) -> Option<Lowering> {
    let mut operators = tables.iter().copied().flatten();
    let (_, lowering) = operators.find(|(name, _)| *name == node.op_type)?;
    onnx::is_standard(&node.domain).then_some(*lowering)
}

/// A model without its weights: all that lowering needs.
pub struct Source {
    pub model: proto::Model,
    pub inputs: Vec<Port>,
    pub parameters: Vec<Parameter>,
    pub baked: Option<Baked>,
}

/// A forward pass. Input `i` is `Op::Feed(i)`, and parameter `i` is `Op::Shared(i)`.
pub struct Forward {
    pub tape: Tape,
    pub parameters: Vec<Id>,
    pub outputs: Vec<Id>,
    pub reshapes: Reshapes,
}

/// Refuses a graph with operators that have no lowering, and names them all.
pub fn check_operators(graph: &proto::Graph) -> Result<()> {
    const MOST_NAMED: usize = 200;
    let mut computed: HashSet<&str> = graph.input.iter().map(|i| i.name.as_str()).collect();
    for tensor in &graph.initializer {
        computed.remove(tensor.name.as_str());
    }
    let mut missing: Vec<String> = Vec::new();
    for node in &graph.node {
        let varies = node.input.iter().any(|name| computed.contains(name.as_str()));
        if varies && node.op_type != "Shape" {
            computed.extend(node.output.iter().map(String::as_str).filter(|name| !name.is_empty()));
        }
        let name = if !onnx::is_standard(&node.domain) {
            format!("{}.{}", node.domain, node.op_type)
        } else if find(TABLES, node).is_none() {
            node.op_type.clone()
        } else if varies && find(&[constant::FOLDED_ONLY], node).is_some() {
            constant::not_folded(&node.op_type)
        } else {
            continue;
        };
        if missing.len() < MOST_NAMED && !missing.contains(&name) {
            missing.push(name);
        }
    }
    if missing.is_empty() { Ok(()) } else { Err(Error::UnsupportedOperator(missing.join(", "))) }
}

pub fn forward(source: &Source, rows: usize) -> Result<Forward> {
    let graph = &source.model.graph;
    let mut tape = Tape::default();
    let mut values: HashMap<&str, Value> = HashMap::new();
    for (index, port) in source.inputs.iter().enumerate() {
        let id = tape.push(Op::Feed(index), &[], [&[rows], &port.row_shape[..]].concat())?;
        let value = if port.element == Element::F32 { Value::Float(id) } else { Value::Whole(id) };
        ensure!(values.insert(&port.name, value).is_none(), "\"{}\" is defined twice", port.name);
    }
    let mut parameters = Vec::new();
    for (index, parameter) in source.parameters.iter().enumerate() {
        let id = tape.push(Op::Shared(index), &[], parameter.shape.clone())?;
        values.insert(&parameter.name, Value::Float(id));
        parameters.push(id);
    }
    for tensor in &graph.initializer {
        if !values.contains_key(tensor.name.as_str()) {
            values.insert(&tensor.name, Value::Known(Known::read(tensor)?));
        }
    }

    let mut reshapes = Reshapes::new();
    let mut budget = limits::FOLDED;
    for (index, proto) in graph.node.iter().enumerate() {
        let operator = &proto.op_type;
        let lowering =
            find(TABLES, proto).ok_or_else(|| Error::UnsupportedOperator(operator.clone()))?;
        let lowered = arguments(proto, &values).and_then(|inputs| {
            lowering(&mut Node {
                proto,
                index,
                inputs,
                rows,
                baked: source.baked.as_ref(),
                tape: &mut tape,
                reshapes: &mut reshapes,
                budget: &mut budget,
            })
        });
        let Outputs(outputs) = lowered.map_err(|error| match error {
            Error::InvalidModel(cause) => {
                invalid!("in {operator} node \"{}\", {cause}", proto.name)
            }
            other => other,
        })?;
        for (name, value) in proto.output.iter().zip(outputs).filter(|(name, _)| !name.is_empty()) {
            ensure!(values.insert(name, value).is_none(), "\"{name}\" is defined twice");
        }
    }

    let mut outputs = Vec::new();
    for proto::ValueInfo { name, .. } in &graph.output {
        let Some(&Value::Float(id)) = values.get(name.as_str()) else {
            return Err(invalid!(
                "output \"{name}\" is not a float tensor that the graph computes"
            ));
        };
        let shape = tape.shape(id);
        ensure!(
            shape.first() == Some(&rows),
            "output \"{name}\" has shape {shape:?} for a batch of {rows}, and must start with the \
             batch axis"
        );
        outputs.push(id);
    }
    Ok(Forward { tape, parameters, outputs, reshapes })
}

/// ONNX orders nodes so that each follows its inputs, so a cycle shows as an undefined name.
fn arguments(node: &proto::Node, values: &HashMap<&str, Value>) -> Result<Vec<Option<Value>>> {
    let argument = |name: &String| match values.get(name.as_str()) {
        _ if name.is_empty() => Ok(None),
        Some(value) => Ok(Some(value.clone())),
        None => Err(invalid!("input \"{name}\" is not a supported output of any earlier node")),
    };
    node.input.iter().map(argument).collect()
}

#[cfg(test)]
mod tests {
    use super::TABLES;

    #[test]
    fn the_manual_lists_every_operator() {
        let manual = include_str!("../../../docs/engine.md");
        for (name, _) in TABLES.iter().copied().flatten() {
            assert!(manual.contains(&format!("`{name}`")), "docs/engine.md leaves out {name}");
        }
    }

    #[test]
    fn every_operator_is_compared_with_pytorch() {
        let covered = include_str!("../../tests/fixtures/operators.txt");
        for (name, _) in TABLES.iter().copied().flatten() {
            assert!(covered.lines().any(|line| line == *name), "no fixture uses {name}");
        }
    }
}
